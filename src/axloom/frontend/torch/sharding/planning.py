"""Planning a PyTorch model or function for a mesh."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.explanation.plan import Plan
from axloom.frontend.torch.aten.randomness import seed_source
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.sharding.calls import ModelCall, store_changes, with_snapshots
from axloom.frontend.torch.sharding.processes import checksum, placement_of
from axloom.frontend.torch.sharding.reads import Ran
from axloom.frontend.torch.sharding.tracing import TracedCall, trace
from axloom.ir.dtype import DType
from axloom.options import Options
from axloom.sharding.annotations import MeshDims, Pin, pin_by_name, require_matches
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Partition, Request
from axloom.sharding.placement import REPLICATED, is_whole


class Planner:
    def __init__(self, mesh: Mesh, shardings: Mapping[str, MeshDims], options: Options) -> None:
        self.mesh, self.options, self._shardings = mesh, options, shardings
        self._whole = Pin((REPLICATED,) * len(mesh.shape), ("",) * len(mesh.shape))
        self._unsettled: Ran = {}

    def trace(self, call: ModelCall, backward: bool) -> TracedCall:
        return trace(call, backward, self._unsettled)

    def first(self, call: ModelCall) -> tuple[TracedCall, Partition]:
        """The forward pass of the example call, which decides where the state goes."""
        require_matches(self._shardings, [name for names in call.names() for name in names])
        with torch.no_grad():
            pins, traced = self._pins(call, 0), self._rehearsed(call)
            return traced, self._plan(call, traced, pins)

    def later(self, call: ModelCall, traced: TracedCall, state: Sequence[Pin] = ()) -> Partition:
        """The state stays where it is, or where `state` says that it would be."""
        pins = self._pins(call, len(call.state))
        placed = state or [pin or self._whole for pin in pins[: len(call.state)]]
        return self._plan(call, traced, [*placed, *pins[len(call.state) :]])

    def _rehearsed(self, call: ModelCall) -> TracedCall:
        """Eager would not run the example call, so its effects must not alter the next one."""
        first = self.trace(call, backward=False)
        if not first.guarded.effect:
            return first
        values, second = checksum(first.constants), self.trace(call, backward=False)
        if second.computes_as(first) and checksum(second.constants) == values:
            return second
        raise ShardingError(
            f"the call computes something else each time, as it {first.guarded.effect}\n"
            "Do that outside the model, or keep the value in a buffer and change that in place."
        )

    def _pins(self, call: ModelCall, placed: int) -> list[Pin | None]:
        """The globs have had their say on the first `placed` tensors."""
        pins: list[Pin | None] = []
        for position, (tensor, names) in enumerate(zip(call.tensors, call.names())):
            shardings = self._shardings if position >= placed else {}
            pin = pin_by_name(shardings, names, tensor.shape, self.mesh)
            if isinstance(tensor, DTensor):
                placement = placement_of(tensor, names[0], self.mesh)
                if pin and pin.placement != placement and not pin.notes:
                    raise ShardingError(
                        f"{names[0]} is a DTensor placed as {tensor.placements}, but "
                        f"{pin.annotations[0]} asks for another placement."
                    )
                pin = Pin(placement, (f"the DTensor {names[0]}",) * len(placement))
            pins.append(pin)
        return pins

    def _plan(self, call: ModelCall, traced: TracedCall, pins: Sequence[Pin | None]) -> Partition:
        graph, outline = traced.graph, traced.outline
        names = {tensor: each[0] for tensor, each in zip(graph.inputs, call.names())}
        pinned = {tensor: pin for tensor, pin in zip(graph.inputs, pins) if pin}
        for tensor, real in zip(graph.inputs, call.tensors):
            is_cut = not is_whole(pinned.get(tensor, self._whole).placement)
            if is_cut and tensor.dtype is DType.OPAQUE:
                raise ShardingError(f"{names[tensor]} is of {real.dtype}, and cannot be cut")
        results, rest = graph.outputs[: outline.results], graph.outputs[outline.results :]
        names |= {tensor: f"output {number}" for number, tensor in enumerate(results)}
        subjects = [(k, "the new") for k in outline.updated]
        subjects += [(k, "the gradient of") for k in outline.differentiated]
        for tensor, (position, phrase) in zip(rest, subjects, strict=True):
            names[tensor] = f"{phrase} {names[graph.inputs[position]]}"
            if position >= len(call.state) and not isinstance(call.tensors[position], DTensor):
                pinned[tensor] = self._whole  # As the caller holds it.
            elif pin := pins[position]:
                pinned[tensor] = pin
        differentiable = [results[k] for k in outline.differentiable]
        request = Request(
            graph,
            self.mesh,
            names,
            pinned,
            gradients=rest[len(outline.updated) :],
            tangents=dict(zip(graph.inputs[len(call.tensors) :], differentiable)),
            strict=self.options.strict,
        )
        return pipeline.shard(request)


def state_pins(call: ModelCall, partition: Partition) -> list[Pin]:
    tensors = partition.request.graph.inputs[: len(call.state)]
    return [Pin(partition.placements[t], partition.annotations[t]) for t in tensors]


def plan_torch(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    planner: Planner,
    backward: bool,
) -> Plan:
    owner = getattr(function, "__self__", function)
    model = owner if isinstance(owner, torch.nn.Module) else None
    call = ModelCall(model, function, args, kwargs)
    traced, partition = planner.first(call)
    shown = partition
    if backward:
        shown = planner.later(call, planner.trace(call, True), state_pins(call, partition))
    simulation = functools.cache(
        lambda: pipeline.simulation(partition, planner.options, TorchHost())
    )
    with torch.no_grad():
        signature = call.signature(devices=False), _backward_hooks(model)

    def require_planned(now: ModelCall) -> None:
        """Much that the code reads, such as a registry of classes, may change to no effect."""
        nonlocal traced
        change = "a shape, a dtype, a hook, or an argument that is no tensor"
        if (now.signature(devices=False), _backward_hooks(model)) == signature:
            if traced.fits(now.tensors):
                return
            change = traced.guarded.first_change(now.tensors) or "something that the code reads"
            if (again := planner.trace(now, backward=False)).computes_as(traced):
                traced = again
                return
        raise ShardingError(
            f"the plan is for another call: {change} has changed.\nMake a plan for this call."
        )

    @torch.no_grad()
    def simulate(*args: Any, **kwargs: Any) -> Any:
        now = ModelCall(model, function, args, kwargs)
        require_values(now, allow_dtensors=False)
        require_planned(now)
        now.require_unshared(traced.outline.updated)
        seeds = seed_source(traced.seeds)() if traced.seeds else ()
        given = with_snapshots(now.tensors, traced.outline.updated)
        inputs = [
            *(t.detach().resolve_neg().contiguous() for t in given),
            *seeds,
            *traced.constants,
        ]
        outputs, outline = simulation()(inputs), traced.outline
        for position, value in zip(outline.updated, outputs[outline.results :]):
            store_changes(now.tensors[position], given[position], value)
        return outline.structure.filled(outputs)

    return Plan(shown, simulate)


def _backward_hooks(model: torch.nn.Module | None) -> list[int]:
    """They are part of the plan, though the forward pass does not show them."""
    modules = model.modules() if model is not None else ()
    return [key for m in modules for key in (*m._backward_hooks, *m._backward_pre_hooks)]


def require_values(call: ModelCall, allow_dtensors: bool) -> None:
    for position, tensor in enumerate(call.tensors):
        if tensor.is_meta:
            raise ShardingError(
                f"{call.names()[position][0]} is on the meta device, so it has no values.\n"
                "Assign it a real tensor. No checkpoint holds a buffer that is not persistent."
            )
        if isinstance(tensor, DTensor) and not allow_dtensors:
            raise ShardingError(f"simulate needs whole tensors; {call.names()[position][0]} is not")
