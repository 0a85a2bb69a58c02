"""`axloom.parallelize`: put a model's state on the mesh, and its calls through the compiler."""

from __future__ import annotations

import collections
import copy
import functools
import math
import warnings
import zlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.execution import RankCall, fingerprint
from axloom.frontend.torch.sharding.holders import CutBuffer, Optimisers, forward_to
from axloom.frontend.torch.sharding.planning import Planner, require_values, state_pins
from axloom.frontend.torch.sharding.processes import as_dtensor
from axloom.frontend.torch.sharding.reads import Guarded
from axloom.progress import progress
from axloom.sharding.placement import Placement, is_whole, local_shape, local_slices

_MOST_TRACES = 64
_MOST_ALIKE = 4
"""Of traces that compute the same, and differ only in what they are guarded by."""


def parallelize(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    planner: Planner,
    given_mesh: object,
) -> torch.nn.Module:
    if isinstance(model.forward, ShardedForward):
        raise ShardingError("the model is on a mesh already, and can be on one only")
    mesh = given_mesh if isinstance(given_mesh, DeviceMesh) else None
    if mesh:
        _require_usable(mesh)
    processes.require_world(planner.mesh)
    call = ModelCall(model, model.forward, args, kwargs)
    traced, partition = planner.first(call)
    names = [each[0] for each in call.names()]
    moving = {
        id(tensor): name
        for tensor, name in zip(call.state, names)
        if not isinstance(tensor, DTensor) and isinstance(tensor, torch.nn.Parameter)
    }
    optimisers = Optimisers(moving)
    processes.join_world()
    on_meta = [tensor for tensor in call.state if tensor.is_meta]
    broadcasts = (
        len(on_meta),
        optimisers.state,
        [t.grad is None for t in call.state if id(t) in moving],
    )
    processes.agree(fingerprint(traced, partition) + zlib.crc32(repr(broadcasts).encode()))
    mesh = mesh or processes.device_mesh_for(planner.mesh)
    _require_on(mesh, call)
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    placements = {id(t): pin.placement for t, pin in zip(call.state, state_pins(call, partition))}
    placed = {id(t): _placed(t, placements[id(t)], mesh, id(t) in stored) for t in call.state}
    optimisers.move(placed, lambda state, owner: _distributed(state, placements[owner], mesh))
    call.set_state(list(placed.values()))
    buffers = []
    for position, old in enumerate(call.state):
        if (new := placed[id(old)]) is old:
            continue
        if id(old) in moving or position in traced.outline.updated:
            forward_to(old, new)
        else:
            buffers.append(CutBuffer(names[position], old, new))
    blanks = [placed[id(old)] for old in on_meta if not placed[id(old)].is_meta]
    model.forward = ShardedForward(model, planner, mesh, blanks, buffers)
    return model


class ShardedForward:
    """Stands in for a model's `forward`. Each new signature is traced and compiled."""

    is_on_a_mesh = True
    """For `explain`, which need not import `torch.distributed` to tell."""

    def __init__(
        self,
        model: torch.nn.Module,
        planner: Planner,
        mesh: DeviceMesh,
        blanks: Sequence[torch.Tensor],
        buffers: Sequence[CutBuffer],
    ) -> None:
        """`blanks` are the tensors that came from the meta device, and await their values."""
        functools.update_wrapper(self, model.forward, updated=())
        self._model, self._planner, self._mesh = model, planner, mesh
        self._forward: Callable[..., Any] = model.forward
        self._blanks = [(blank, _version(blank)) for blank in blanks]
        self._buffers = buffers
        self._compiled: dict[Hashable, list[RankCall]] = {}
        self._by_age: collections.deque[Hashable] = collections.deque()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It is being planned again, or is part of another model.
            return self._forward(*args, **kwargs)
        with processes.telling_of_failure():
            call = ModelCall(self._model, self._forward, args, kwargs)
            compiled = self._compiled_for(call)
            for buffer in self._buffers:
                buffer.follow(call.tensors[k] for k in compiled.traced.outline.updated)
            inputs = compiled.prepare(call)
        return compiled(call, inputs)

    def __reduce__(self) -> Any:
        raise ShardingError("a sharded model cannot be copied or pickled. Use its state_dict.")

    def _compiled_for(self, call: ModelCall) -> RankCall:
        for compiled in reversed(self._compiled.get(call.signature(), ())):
            if compiled.traced.fits(call.tensors):
                return compiled
        return self._compile(call)

    @progress("compiling a sharded call")
    def _compile(self, call: ModelCall) -> RankCall:
        require_values(call, allow_dtensors=True)
        if self._blanks:
            _require_loaded(call, self._blanks)
            self._blanks = []
        traced = self._planner.trace(call, torch.is_grad_enabled())
        known = self._compiled.get(signature := call.signature(), [])
        if alike := [each for each in known if traced.computes_as(each.traced)]:
            compiled = copy.copy(alike[-1])
            compiled.traced = replace(traced, graph=compiled.traced.graph)
        else:
            partition = self._planner.later(call, traced)
            _require_on(self._mesh, call)
            compiled = RankCall(traced, partition, self._mesh, self._planner.options)
        if len(alike) == _MOST_ALIKE:
            _warn_of_tracing(alike[-1].traced.guarded, call)
            known.remove(alike[0])
            self._by_age.remove(signature)
        self._by_age.append(signature)
        self._compiled[signature] = [*known, compiled]
        if len(self._by_age) > _MOST_TRACES:
            del self._compiled[oldest := self._by_age.popleft()][0]
            if not self._compiled[oldest]:
                del self._compiled[oldest]
        return compiled


def _warn_of_tracing(guarded: Guarded, call: ModelCall) -> None:
    change = guarded.first_change(call.tensors) or "a tensor that steers it"
    cause = f"it {guarded.effect}" if guarded.effect else f"{change} keeps changing."
    warnings.warn(f"a sharded model is slow, being traced again and again: {cause}", stacklevel=1)


def _require_usable(mesh: DeviceMesh) -> None:
    if mesh.device_type != "cpu":
        raise ShardingError(f"the mesh is of {mesh.device_type} devices; only cpu is built")
    # A process group sorts its ranks, so shards would be gathered in another order than the mesh's.
    if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
        raise ShardingError(
            f"the ranks of the DeviceMesh must rise along each dim, but are {mesh.mesh.tolist()}"
        )


def _require_on(mesh: DeviceMesh, call: ModelCall) -> None:
    """A plan knows only the names and sizes of its mesh's dims."""
    ours = mesh.mesh.tolist()
    for tensor, names in zip(call.tensors, call.names()):
        if isinstance(tensor, DTensor) and (theirs := tensor.device_mesh.mesh.tolist()) != ours:
            raise ShardingError(
                f"{names[0]} is a DTensor on the ranks {theirs}, but a plan has one mesh: {ours}"
            )


def _placed(
    tensor: torch.Tensor, placement: Placement, mesh: DeviceMesh, is_stored: bool
) -> torch.Tensor:
    """The first rank's values count. A buffer that is whole stays a plain tensor."""
    if isinstance(tensor, DTensor):
        return tensor
    if isinstance(tensor, torch.nn.Parameter):
        new = _parameter_like(tensor, _distributed(tensor, placement, mesh))
        if tensor.grad is not None:
            new.grad = _distributed(tensor.grad, placement, mesh)
        return new
    if tensor.is_meta and not is_stored:
        return tensor
    if not is_whole(placement):
        return _distributed(tensor, placement, mesh)
    part = _own_part(tensor, placement, mesh)
    if tensor.is_meta or tensor.is_inference() or part.is_inference():
        return part
    if not (tensor.is_contiguous() and torch.equal(*map(processes.as_bytes, (tensor, part)))):
        tensor.data = part  # Otherwise it goes on sharing memory with its views and arrays.
    return tensor


def _distributed(tensor: torch.Tensor, placement: Placement, mesh: DeviceMesh) -> DTensor:
    return as_dtensor(_own_part(tensor, placement, mesh), tensor.shape, placement, mesh)


def _own_part(tensor: torch.Tensor, placement: Placement, mesh: DeviceMesh) -> torch.Tensor:
    device = tuple(mesh.get_coordinate() or ())
    if tensor.is_meta:
        # What a checkpoint will fill gets memory now. NaN shows if it never is.
        shape = local_shape(tensor.shape, placement, device)
        return torch.full(shape, _blank_value(tensor), dtype=tensor.dtype, device="cpu")
    part = processes.broadcast_from_first(tensor)
    if is_whole(placement):
        return part
    part = part[local_slices(tensor.shape, placement, device)]
    return part.clone(memory_format=torch.contiguous_format)


def _parameter_like(old: torch.nn.Parameter, value: DTensor) -> torch.nn.Parameter:
    new = torch.nn.Parameter(value, old.requires_grad)
    vars(new).update(vars(old))
    for hook in (old._backward_hooks or {}).values():
        new.register_hook(hook)
    for hook in (old._post_accumulate_grad_hooks or {}).values():
        new.register_post_accumulate_grad_hook(hook)
    return new


def _blank_value(tensor: torch.Tensor) -> float:
    return math.nan if tensor.is_floating_point() else 0


def _version(tensor: torch.Tensor) -> int | None:
    """None where a write would not show."""
    return None if isinstance(tensor, DTensor) or tensor.is_inference() else tensor._version


@torch.no_grad()
def _require_loaded(call: ModelCall, blanks: Sequence[tuple[torch.Tensor, int | None]]) -> None:
    unwritten = {id(t) for t, version in blanks if version is not None and version == _version(t)}
    for tensor, names in zip(call.state, call.names()):
        part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        is_still_zero = id(tensor) in unwritten and not part.is_floating_point() and not part.any()
        if part.numel() and (is_still_zero or part.isnan().all()):
            raise ShardingError(
                f"{names[0]} came from the meta device and has not been loaded.\nFill the model "
                "first: torch.distributed.checkpoint.load(model.state_dict(), checkpoint_id=...)"
            )
