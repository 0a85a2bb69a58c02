"""Run one rank's compiled programs for a call, and join them to autograd."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.frontend.torch.aten.layouts import TORCH_DTYPES, Layout, as_pairs, conformer
from axloom.frontend.torch.sharding import dtensors, processes
from axloom.frontend.torch.sharding.accumulation import is_accumulating
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.links import communicating
from axloom.frontend.torch.sharding.planning import PlanningJob, Port, RankPlan
from axloom.frontend.torch.sharding.processes import agree, checksum
from axloom.frontend.torch.sharding.turns import turn
from axloom.options import Options
from axloom.sharding.exchanges import exchanges_in

_BACKWARD_SEEDS = 1 << 32
"""Added to the forward pass's seed, so that the two passes count through different seeds."""
_agreed_calls = itertools.count(1)
"""Numbers the forward passes alike on every rank, so that all go back through the same one."""


class RankCall:
    """One rank's compiled programs for one traced call, joined to autograd."""

    def __init__(
        self, job: PlanningJob, mesh: DeviceMesh, options: Options, plan: RankPlan | None = None
    ) -> None:
        self.traced, self._mesh, self._device = job.traced, mesh, processes.coordinates_in(mesh)
        self._plan = plan = plan or job.for_rank(self._device)
        self._host = processes.host_of(mesh)
        self._programs = [pipeline.compile_for_device(g, options, self._host) for g in plan.graphs]
        self._exchanges = list(map(exchanges_in, plan.graphs))
        given = {tensor: position for position, tensor in enumerate(plan.graphs[0].inputs)}
        self._kept_inputs = [given[t] for t in plan.graphs[-1].inputs if t in given]
        later = (tensor for graph in plan.graphs[1:] for tensor in graph.inputs)
        self._conformers = [conformer(Layout(t.shape, t.dtype, t.layout)) for t in later]
        self._checksums = collections.defaultdict[int, Any](processes.BufferChecksum)
        self._job, self._options, self._twins = job, options, list[RankCall]()

    def suiting(self, call: ModelCall) -> RankCall:
        """This, or its twin for the same trace that does or does not reduce the gradients."""
        accumulates = bool(self.traced.outline.differentiated) and is_accumulating(call.state)
        if accumulates == self._job.accumulates:
            return self
        if not self._twins:
            job = replace(self._job, accumulates=accumulates)
            self._twins.append(RankCall(job, self._mesh, self._options))
        twin = copy.copy(self._twins[0])
        twin.traced = self.traced
        return twin

    @property
    def plan(self) -> RankPlan:
        return self._plan

    def at(self, numbers: Sequence[Any], everyone: Sequence[Sequence[Any]]) -> RankCall | None:
        """The same programs for one call's sizes, or None. See `RankPlan.at`."""
        if not (plan := self._plan.at(numbers, everyone)):
            return None
        if plan is self._plan:
            return self
        bound = copy.copy(self)
        bound._plan = plan
        return bound

    @torch.no_grad()
    def prepare(self, call: ModelCall) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The call's tensors as they are before it, and this rank's part of each."""
        if forward_ad._current_level >= 0:
            raise ShardingError("a sharded model has no forward-mode derivative")
        if self._mesh.device_type == "cuda" and torch.is_autocast_enabled("cuda"):
            raise ShardingError(
                "a sharded model does not follow CUDA's autocast. Cast its weights."
            )
        given = call.inputs(self.traced.outline.updated)
        return given, list(map(self._part, given, self._plan.inputs))

    def __call__(self, call: ModelCall, given: list[torch.Tensor], parts: list[Any]) -> Any:
        run = functools.partial(self._forward, call, given, parts)
        if self.traced.outline.differentiated:
            outputs = _Differentiable.apply(self, run, *call.tensors)  # type: ignore
        else:
            with torch.no_grad():
                outputs, _ = run()
        return self.traced.outline.returned(call, outputs)

    def _forward(
        self, call: ModelCall, given: list[torch.Tensor], parts: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        """The results, and what the backward pass needs."""
        traced, outline = self.traced, self.traced.outline
        own_seed = int(torch.randint(1 << 62, (), device="cpu")) if traced.is_random else 0
        buffers = [
            self._checksums[position].of(tensor)
            for position, tensor in enumerate(call.state)
            if not isinstance(tensor, DTensor) and position not in outline.updated
        ]
        shared = hash((checksum([*call.arguments, *traced.constants]), *buffers))
        seed, number = agree(self._plan.fingerprint, shared, own_seed), next(_agreed_calls)
        seeds = torch.tensor([seed + n for n, _ in traced.seeds], dtype=torch.int64, device="cpu")
        inputs = [*parts, *seeds.unbind(), *map(as_pairs, traced.constants)]
        outputs, given_back = self._run(0, inputs, seed), outline.results + len(outline.updated)
        outputs, saved = outline.as_given(outputs[:given_back]), outputs[given_back:]
        call.store(given, dict(zip(outline.updated, outputs[outline.results :])))
        results = list(map(self._returned, outputs[: outline.results], self._plan.outputs))
        if not outline.differentiated:
            return results, []
        # DTensors are saved whole: autograd notices a write to one, but not to its local part.
        for position, tensor in enumerate(call.tensors):
            if isinstance(tensor, DTensor) and position not in outline.updated:
                inputs[position] = tensor
        kept = (inputs[position] for position in self._kept_inputs)
        return results, [(seed + _BACKWARD_SEEDS, number), *kept, *saved]

    def backward(
        self, saved: list[Any], tangents: Sequence[Any], are_dtensors: Sequence[bool]
    ) -> list[torch.Tensor | None]:
        """A gradient for each of the call's tensors, which is a DTensor if that tensor is one.

        It empties `saved`, so that each value is freed after its last use.
        """
        outline, plan, count = self.traced.outline, self._plan, len(are_dtensors)
        given = [tangents[position] for position in outline.differentiable]
        present = sum(1 << k for k, tangent in enumerate(given) if tangent is not None)
        seed, number = saved.pop(0)
        with processes.reporting_failure():
            self.traced.guards.require_for_backward()
            shared = checksum(given)
            # A hook on saved tensors may give them back with other strides.
            saved[:] = (
                conformed(_local_pairs(value) if isinstance(value, DTensor) else value, plan.sizes)
                for conformed, value in zip(self._conformers, saved)
            )
        agree(plan.fingerprint + number, shared)
        parts = self._run(1, saved, seed, map(self._tangent, given, plan.inputs[count:]))
        parts = outline.as_given(parts, outline.results + len(outline.updated))
        gradients: list[torch.Tensor | None] = [None] * count
        for output, (k, part) in enumerate(zip(outline.differentiated, parts), -len(parts)):
            # As in eager, a parameter that only unused results depend on has no gradient.
            if plan.tangents_read[output] & present or not plan.tangents_read[output]:
                gradients[k] = self._returned(part, plan.outputs[output], are_dtensors[k])
        return gradients

    def _run(
        self, number: int, inputs: list[Any], seed: int, more: Iterable[Any] = ()
    ) -> Sequence[Any]:
        """`more` are further inputs, which a rank may fail to make."""
        links, sizes = processes.links_along(self._mesh), self._plan.sizes
        exchanges = (each.at(sizes) for each in self._exchanges[number])
        transport = processes.ProcessTransport(links, self._host, exchanges, seed)
        with torch.autocast("cpu", enabled=False), transport.running():
            inputs += more
            if self._mesh.device_type != "cpu":  # Seeds and constants are made on the CPU.
                inputs[:] = processes.moved(inputs, self._host.torch_device)
            return self._programs[number](inputs, tuple(sizes.values()))

    def _part(self, given: torch.Tensor, port: Port) -> torch.Tensor:
        if isinstance(given, DTensor):
            # Native code trusts shapes, and `DTensor.from_local` checks none.
            part = as_pairs(given._local_tensor)
            shape = port.local_shape(self._device)
            if part.shape != shape and port.dtype in TORCH_DTYPES:
                found = tuple(part.shape)
                raise ShardingError(f"this rank's part of {port.name} is {found}, not {shape}")
            return part.contiguous()
        if not port.placement.is_whole:
            given = given[port.placement.local_slices(given.shape, self._device)]
        return as_pairs(given).resolve_neg().contiguous()

    def _tangent(self, given: torch.Tensor | None, port: Port) -> torch.Tensor:
        if given is None:
            shape = port.placement.local_shape(port.shape, self._device)
            return torch.zeros(shape, dtype=TORCH_DTYPES[port.dtype], device="cpu")
        wanted = dtensors.torch_placements(port.placement)
        if isinstance(given, DTensor) and given.placements != wanted:
            with communicating():
                given = given.redistribute(placements=wanted)
        return self._part(given, port)

    def _returned(self, part: torch.Tensor, port: Port, as_dtensor: bool = False) -> torch.Tensor:
        if port.placement.is_whole and not as_dtensor:
            return part
        # An opaque port has no shape, and that of a complex one has a further axis.
        shape = part.shape if port.placement.is_whole else port.shape[: part.ndim]
        return dtensors.as_dtensor(part, shape, port.placement, self._mesh)


def _local_pairs(tensor: DTensor) -> torch.Tensor:
    return as_pairs(tensor._local_tensor.contiguous())


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RankCall, run: Any, *tensors: torch.Tensor) -> Any:
        results, saved = run()
        ctx.call, ctx.are_dtensors = call, [isinstance(tensor, DTensor) for tensor in tensors]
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
        ctx.maybe_clear_saved_tensors()
        with turn:
            return None, None, *ctx.call.backward(saved, tangents, ctx.are_dtensors)
