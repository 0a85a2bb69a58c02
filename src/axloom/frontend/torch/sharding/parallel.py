"""`axloom.parallelize`: put a model's state on the mesh, and its calls through the compiler."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.calls import Call
from axloom.frontend.torch.sharding.dtensors import as_dtensor
from axloom.frontend.torch.sharding.execution import RankCall, fingerprint
from axloom.frontend.torch.sharding.planning import Planner, require_values, state_pins
from axloom.sharding.placement import Placement, is_whole, local_shape, local_slices

_MOST_SIGNATURES = 64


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
    call = Call(model, model.forward, args, kwargs)
    traced, partition = planner.first(call)
    processes.join_world()
    on_meta = sum(tensor.is_meta for tensor in call.state)
    processes.agree(fingerprint(traced, partition) + on_meta)
    mesh = mesh or processes.device_mesh_for(planner.mesh)
    _require_on(mesh, call)
    stored = set(map(id, model.state_dict(keep_vars=True).values()))
    pairs = zip(call.state, state_pins(call, partition))
    call.set_state([_placed(t, pin.placement, mesh, id(t) in stored) for t, pin in pairs])
    model.forward = ShardedForward(model, planner, mesh, awaits_loading=bool(on_meta))
    return model


class ShardedForward:
    """Stands in for a model's `forward`. Each new signature is traced and compiled."""

    is_on_a_mesh = True
    """For `explain`, which need not import `torch.distributed` to tell."""

    def __init__(
        self, model: torch.nn.Module, planner: Planner, mesh: DeviceMesh, awaits_loading: bool
    ) -> None:
        functools.update_wrapper(self, model.forward, updated=())
        self._model, self._planner, self._mesh = model, planner, mesh
        self._forward: Callable[..., Any] = model.forward
        self._awaits_loading = awaits_loading
        self._compiled: dict[Hashable, list[RankCall]] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # It is being planned again, or is part of another model.
            return self._forward(*args, **kwargs)
        with processes.telling_of_failure():
            call = Call(self._model, self._forward, args, kwargs)
            compiled = self._compiled_for(call)
            inputs = compiled.prepare(call)
        return compiled(call, inputs)

    def __reduce__(self) -> Any:
        raise ShardingError("a sharded model cannot be copied or pickled. Use its state_dict.")

    def _compiled_for(self, call: Call) -> RankCall:
        for compiled in self._compiled.get(call.signature(), ()):
            if compiled.traced.fits(call.tensors):
                return compiled
        require_values(call, allow_dtensors=True)
        if self._awaits_loading:
            _require_loaded(call)
            self._awaits_loading = False
        backward = torch.is_grad_enabled() and any(t.requires_grad for t in call.tensors)
        planned = self._planner.later(call, backward)
        _require_on(self._mesh, call)
        compiled = RankCall(*planned, self._mesh, self._planner.options)
        if len(self._compiled) >= _MOST_SIGNATURES:
            del self._compiled[next(iter(self._compiled))]
        self._compiled.setdefault(call.signature(), []).append(compiled)
        return compiled


def _require_usable(mesh: DeviceMesh) -> None:
    if mesh.device_type != "cpu":
        raise ShardingError(f"the mesh is of {mesh.device_type} devices; only cpu is built")
    # A process group sorts its ranks, so shards would be gathered in another order than the mesh's.
    if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
        raise ShardingError(
            f"the ranks of the DeviceMesh must rise along each dim, but are {mesh.mesh.tolist()}"
        )


def _require_on(mesh: DeviceMesh, call: Call) -> None:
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
    device = tuple(mesh.get_coordinate() or ())
    if tensor.is_meta:
        # What a checkpoint will fill gets memory now. NaN shows if it never is.
        shape, blank = local_shape(tensor.shape, placement, device), _blank_value(tensor)
        part = torch.full(shape, blank, dtype=tensor.dtype, device="cpu" if is_stored else "meta")
    else:
        part = processes.broadcast_from_first(tensor)
        if not is_whole(placement):
            part = part[local_slices(tensor.shape, placement, device)]
            part = part.clone(memory_format=torch.contiguous_format)
    if isinstance(tensor, torch.nn.Parameter):
        placed = as_dtensor(part, tensor.shape, placement, mesh)
        return _parameter_like(tensor, placed)
    if is_whole(placement) or part.is_meta:
        return tensor if part.is_meta else part
    return as_dtensor(part, tensor.shape, placement, mesh)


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


@torch.no_grad()
def _require_loaded(call: Call) -> None:
    for tensor, names in zip(call.state, call.names()):
        part = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if part.numel() and part.isnan().all():
            raise ShardingError(
                f"{names[0]} came from the meta device and has not been loaded.\nFill the model "
                "first: torch.distributed.checkpoint.load(model.state_dict(), checkpoint_id=...)"
            )
