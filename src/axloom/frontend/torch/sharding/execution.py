"""One rank's compiled programs for one signature of a call, joined to autograd."""

from __future__ import annotations

import collections
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.frontend.torch.aten.layouts import TORCH_DTYPES
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.sharding.calls import ModelCall, store_changes, with_snapshots
from axloom.frontend.torch.sharding.processes import (
    BufferChecksum,
    ProcessTransport,
    agree,
    as_dtensor,
    checksum,
    exchanges_in,
    telling_of_failure,
    torch_placements,
)
from axloom.frontend.torch.sharding.tracing import TracedCall
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.sharding.partition import Move, Partition
from axloom.sharding.placement import Placement, is_whole, local_shape, local_slices, shape_of
from axloom.sharding.programs import device_program, training_programs

_BACKWARD_SEEDS = 1 << 32
"""Beyond the seeds that the forward pass counts through."""


def fingerprint(traced: TracedCall, partition: Partition) -> int:
    """Equal on ranks that compute and communicate alike, whatever their file names."""
    request = partition.request
    steps = [
        (step.reshard.tensor.name, step.reshard.after)
        if isinstance(step, Move)
        else [division.result for division in step.divisions]
        for step in (*partition.forward, *partition.backward)
    ]
    inputs = [(t.shape, t.dtype, partition.placements[t]) for t in request.graph.inputs]
    text = repr((request.mesh, traced.code, inputs, steps))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


class Prepared(NamedTuple):
    given: list[torch.Tensor]
    """The call's tensors, as they were before it."""
    parts: list[torch.Tensor]
    """This rank's part of each."""


class RankCall:
    def __init__(
        self, traced: TracedCall, partition: Partition, mesh: DeviceMesh, options: Options
    ) -> None:
        self.traced, self._partition, self._mesh = traced, partition, mesh
        self._device = device = tuple(mesh.get_coordinate() or ())
        self._transport = transport = ProcessTransport(mesh)
        self._fingerprint = fingerprint(traced, partition)
        request = partition.request
        graphs: Sequence[Graph] = (
            training_programs(partition, device, transport)
            if request.gradients
            else [device_program(partition, device, transport)]
        )
        self._programs = [pipeline.compile_for_device(g, options, TorchHost()) for g in graphs]
        self._exchanges = list(map(exchanges_in, graphs))
        given = {tensor: position for position, tensor in enumerate(graphs[0].inputs)}
        self._kept_inputs = [given[t] for t in graphs[-1].inputs if t in given]
        self._tangents_read = _tangents_read(request.graph, list(request.tangents))
        self._buffers: dict[int, BufferChecksum] = collections.defaultdict(BufferChecksum)

    @torch.no_grad()
    def prepare(self, call: ModelCall) -> Prepared:
        outline = self.traced.outline
        if forward_ad._current_level >= 0:
            raise ShardingError("a sharded model has no forward-mode derivative")
        if outline.updated:
            call.require_unshared(outline.updated)
        given = with_snapshots(call.tensors, outline.updated)
        return Prepared(given, [self._part(*p) for p in zip(given, self.traced.graph.inputs)])

    def __call__(self, call: ModelCall, prepared: Prepared) -> Any:
        outline = self.traced.outline
        if outline.differentiated:
            run = functools.partial(self._forward, call, prepared)
            outputs = _Differentiable.apply(self, run, *call.tensors)  # type: ignore
        else:
            with torch.no_grad():
                outputs, _ = self._forward(call, prepared)
        return outline.structure.filled(outputs)

    def _forward(self, call: ModelCall, prepared: Prepared) -> tuple[list[torch.Tensor], list[Any]]:
        """The results, and what the backward pass needs."""
        traced, graph, outline = self.traced, self.traced.graph, self.traced.outline
        own_seed = int(torch.randint(1 << 62, (), device="cpu")) if traced.is_random else 0
        buffers = [
            self._buffers[position].of(tensor)
            for position, tensor in enumerate(call.state)
            if not isinstance(tensor, DTensor) and position not in outline.updated
        ]
        alike = hash((checksum([*call.arguments, *traced.constants]), *buffers))
        seed = agree(self._fingerprint, alike, own_seed)
        seeds = torch.tensor([seed + n for n, _ in traced.seeds], dtype=torch.int64, device="cpu")
        inputs = [*prepared.parts, *seeds.unbind(), *traced.constants]
        outputs = self._run(0, inputs, seed)
        count = outline.results + len(outline.updated)
        for position, value in zip(outline.updated, outputs[outline.results : count]):
            store_changes(_local(call.tensors[position]), _local(prepared.given[position]), value)
        results = [self._handed_over(*p) for p in zip(outputs[: outline.results], graph.outputs)]
        if not outline.differentiated:
            return results, []
        # Autograd can tell that a DTensor has been written to, but not that its part has.
        for position, tensor in enumerate(call.tensors):
            if isinstance(tensor, DTensor) and position not in outline.updated:
                inputs[position] = tensor
        kept = (inputs[position] for position in self._kept_inputs)
        return results, [seed + _BACKWARD_SEEDS, *kept, *outputs[count:]]

    def backward(
        self, saved: Sequence[Any], tangents: Sequence[torch.Tensor | None], placed: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """A gradient for each of the call's tensors. `placed` says which of those are DTensors."""
        outline, request = self.traced.outline, self._partition.request
        given = [tangents[position] for position in outline.differentiable]
        present = sum(1 << k for k, tangent in enumerate(given) if tangent is not None)
        with telling_of_failure():
            self.traced.guarded.require_for_backward()
        agree(self._fingerprint + 1, checksum(given))
        seed, *saved = saved
        inputs = [_local(v).contiguous() if isinstance(v, DTensor) else v for v in saved]
        inputs += [self._tangent(*pair) for pair in zip(given, request.tangents)]
        gradients: list[torch.Tensor | None] = [None] * len(placed)
        computed = zip(outline.differentiated, self._run(1, inputs, seed), request.gradients)
        for position, part, tensor in computed:
            # As in eager, a parameter that only unused results depend on has no gradient.
            if self._tangents_read.get(tensor, 0) & present or not self._tangents_read.get(tensor):
                gradients[position] = self._handed_over(part, tensor, placed[position])
        return gradients

    def _run(self, number: int, inputs: Sequence[Any], seed: int) -> Sequence[Any]:
        program = self._programs[number]
        with torch.autocast("cpu", enabled=False):
            return self._transport.run(lambda: program(inputs), self._exchanges[number], seed)

    def _part(self, given: torch.Tensor, tensor: Tensor) -> torch.Tensor:
        placement = self._partition.placements[tensor]
        if isinstance(given, DTensor):
            return self._checked(given.to_local(), tensor, placement).contiguous()
        if not is_whole(placement):
            given = given[local_slices(given.shape, placement, self._device)]
        return given.resolve_neg().contiguous()

    def _checked(self, part: torch.Tensor, tensor: Tensor, placement: Placement) -> torch.Tensor:
        """Native code trusts shapes, and `DTensor.from_local` checks none."""
        shape = local_shape(shape_of(tensor), placement, self._device)
        if part.shape != shape and tensor.dtype in TORCH_DTYPES:
            name = self._partition.request.names.get(tensor, "a gradient")
            raise ShardingError(f"this rank's part of {name} is {tuple(part.shape)}, not {shape}")
        return part

    def _tangent(self, given: torch.Tensor | None, tensor: Tensor) -> torch.Tensor:
        placement = self._partition.placements[tensor]
        if given is None:
            shape = local_shape(shape_of(tensor), placement, self._device)
            return torch.zeros(shape, dtype=TORCH_DTYPES[tensor.dtype], device="cpu")
        if isinstance(given, DTensor):
            given = given.redistribute(placements=torch_placements(placement))
        return self._part(given, tensor)

    def _handed_over(
        self, part: torch.Tensor, tensor: Tensor, placed: bool = False
    ) -> torch.Tensor:
        placement = self._partition.deliveries[tensor].placement
        if is_whole(placement):
            return as_dtensor(part, part.shape, placement, self._mesh) if placed else part
        return as_dtensor(part, shape_of(tensor), placement, self._mesh)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RankCall, run: Any, *tensors: torch.Tensor) -> Any:
        results, saved = run()
        ctx.call, ctx.placed = call, [isinstance(tensor, DTensor) for tensor in tensors]
        ctx.others = {k: v for k, v in enumerate(saved) if not isinstance(v, torch.Tensor)}
        ctx.save_for_backward(*(None if k in ctx.others else v for k, v in enumerate(saved)))
        ctx.set_materialize_grads(False)
        differentiable = call.traced.outline.differentiable
        ctx.mark_non_differentiable(*(r for k, r in enumerate(results) if k not in differentiable))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise ShardingError("a sharded model has no second derivative. Drop create_graph=True.")
        saved = [ctx.others.get(k, value) for k, value in enumerate(ctx.saved_tensors)]
        return None, None, *ctx.call.backward(saved, tangents, ctx.placed)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _tangents_read(graph: Graph, tangents: Sequence[Tensor]) -> dict[Tensor, int]:
    """For each tensor, a bit for each tangent that it depends on."""
    bits = {tangent: 1 << number for number, tangent in enumerate(tangents)}
    for node in graph.nodes:
        read = 0
        for tensor in node.inputs:
            read |= bits.get(tensor, 0)
        bits.update(dict.fromkeys(node.results, read))
    return {tensor: bits[tensor] for tensor in graph.outputs if tensor in bits}
