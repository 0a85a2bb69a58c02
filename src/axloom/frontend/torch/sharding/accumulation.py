"""`no_sync`: gradients add up on each rank, and are reduced once.

Meanwhile each `grad` is a DTensor that is marked as partial. So its value is right whatever reads
it, and `zero_grad` discards it like any other.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial
from torch.optim.optimizer import register_optimizer_step_pre_hook

from axloom import costs
from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.dtensors import as_dtensor, placement_of
from axloom.frontend.torch.sharding.links import communicating
from axloom.frontend.torch.sharding.turns import turn
from axloom.sharding.mesh import as_mesh
from axloom.sharding.placement import ALL_REDUCE, PARTIAL, REDUCE_SCATTER, Placement, Role, Shard

_accumulations = weakref.WeakKeyDictionary[torch.nn.Module, "_Accumulation"]()
_unreduced: weakref.WeakSet[_Accumulation] = weakref.WeakSet()


@contextlib.contextmanager
def no_sync(model: torch.nn.Module) -> Iterator[None]:
    """Backward passes inside it leave the gradients partial. The next one outside reduces them."""
    own = _accumulations.setdefault(model, _Accumulation(model))
    for parameter in _placed(model):
        if parameter.requires_grad and not _accumulation_of(parameter):
            parameter.register_hook(_GradientHook(parameter, own))
    _reduce_before_steps()
    own.depth += 1
    try:
        yield
    finally:
        own.depth -= 1


def is_accumulating(state: Iterable[torch.Tensor]) -> bool:
    """Whether a call with these parameters should leave their gradients partial."""
    found = map(_accumulation_of, state if _accumulations and torch.is_grad_enabled() else ())
    own = next(filter(None, found), None)
    return own is not None and (own.depth > 0 or own in _unreduced)


class _Accumulation:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model, self.depth = weakref.ref(model), 0

    @torch.no_grad()
    def reduce(self) -> None:
        if self not in _unreduced or (model := self._model()) is None:
            return
        # A parameter may have been frozen since it got its gradient.
        partial = {p: dims for p in _placed(model) if (dims := _partial_dims(p.grad))}
        outline = [(*p.shape, p.dtype, dims) for p, dims in partial.items()]
        with turn:
            processes.agree(zlib.crc32(repr(outline).encode()))
            for parameter, dims in partial.items():  # Other code may have made a partial mean.
                parameter.grad = _partial_along(set(dims), parameter.grad, parameter)
            for dim in sorted({dim for dims in partial.values() for dim in dims}):
                for bucket in _buckets([p for p, dims in partial.items() if dim in dims], dim):
                    _reduce(bucket, dim)
            _unreduced.discard(self)


def _placed(model: torch.nn.Module) -> list[Any]:
    return [parameter for parameter in model.parameters() if isinstance(parameter, DTensor)]


def _partial_dims(gradient: torch.Tensor | None) -> list[int]:
    placements = gradient.placements if isinstance(gradient, DTensor) else ()
    return [dim for dim, each in enumerate(placements) if each.is_partial()]


@dataclass(frozen=True, eq=False)
class _GradientHook:
    """Places a new gradient and the old one alike, so that adding them takes no communication."""

    parameter: Any
    """No weak reference, which would keep `Module.to` from swapping the parameter."""
    accumulation: _Accumulation
    __torch_unserializable__ = True

    def __call__(self, new: Any) -> torch.Tensor | None:
        parameter, own = self.parameter, self.accumulation
        if not (dims := {*_partial_dims(new), *_partial_dims(parameter.grad)}):
            return None
        _unreduced.add(own)
        if not own.depth:
            torch.autograd.Variable._execution_engine.queue_callback(own.reduce)
        if new is None:  # Only results that the loss leaves out depend on the parameter.
            return None
        if parameter.grad is not None:
            parameter.grad = _partial_along(dims, parameter.grad, parameter)
        return _partial_along(dims, new, parameter)


def _accumulation_of(tensor: torch.Tensor) -> _Accumulation | None:
    hooks = (tensor._backward_hooks or {}).values()
    return next((hook.accumulation for hook in hooks if isinstance(hook, _GradientHook)), None)


def _partial_along(dims: set[int], gradient: DTensor, parameter: DTensor) -> DTensor:
    """The same value, partial along `dims` and otherwise placed as the parameter is."""
    wanted = tuple(Partial() if k in dims else p for k, p in enumerate(parameter.placements))
    if gradient.placements == wanted:
        return gradient
    mesh, pairs = parameter.device_mesh, zip(gradient.placements, parameter.placements)
    near = tuple(held if held == Partial() else own for held, own in pairs)
    if near != gradient.placements:  # Code outside the model has made this gradient.
        with communicating():
            gradient = gradient.redistribute(placements=near)
    part, device = gradient._local_tensor, processes.coordinates_in(mesh)
    placement = _placement(parameter, _partial_dims(gradient))
    for dim in sorted(dims.difference(_partial_dims(gradient))):
        role, placement = placement[dim], placement.with_role(dim, PARTIAL)
        term = part.new_zeros(placement.local_shape(parameter.shape, device))
        if isinstance(role, Shard) or device[dim] == 0:
            term[_share(role, term, device[dim])] = part
        part = term
    return as_dtensor(part, parameter.shape, placement, mesh)


def _placement(parameter: DTensor, partial_dims: Iterable[int] = ()) -> Placement:
    placement = placement_of(parameter, "a parameter", as_mesh(parameter.device_mesh))
    for dim in partial_dims:
        placement = placement.with_role(dim, PARTIAL)
    return placement


def _share(role: Role, whole: torch.Tensor, coordinate: int) -> Any:
    return Placement([role]).local_slices(whole.shape, (coordinate,))


def _buckets(parameters: Sequence[Any], dim: int) -> Iterator[list[Any]]:
    """Each takes one kind of collective. Their sizes are those of the whole, so ranks agree."""
    for is_whole in (True, False):
        bucket, size = [], 0
        for parameter in (p for p in parameters if p.placements[dim].is_replicate() is is_whole):
            bucket.append(parameter)
            if (size := size + parameter.nbytes) >= costs.BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        yield from [bucket] if bucket else ()


def _reduce(parameters: Sequence[Any], dim: int) -> None:
    mesh = parameters[0].device_mesh
    device, devices = processes.coordinates_in(mesh), mesh.shape[dim]
    placements = [_placement(p, set(_partial_dims(p.grad)) - {dim}) for p in parameters]
    terms = [_summable(p.grad._local_tensor) for p in parameters]
    if is_cut := isinstance(placements[0][dim], Shard):
        terms = [_dealt(term, each[dim], devices) for term, each in zip(terms, placements)]
    sums = [term.new_empty(term.shape[is_cut:]) for term in terms]
    processes.links_along(mesh)[dim].start(REDUCE_SCATTER if is_cut else ALL_REDUCE, terms, sums)()
    for parameter, placement, total in zip(parameters, placements, sums):
        if parameter.is_complex():
            total = torch.view_as_complex(total)
        shape = placement.local_shape(parameter.shape, device)
        part = total.view(-1)[: math.prod(shape)].view(shape).to(parameter.dtype)
        parameter.grad = as_dtensor(part, parameter.shape, placement, mesh)


def _summable(term: torch.Tensor) -> torch.Tensor:
    term = torch.view_as_real(term.resolve_conj()) if term.is_complex() else term
    return term.to(torch.promote_types(term.dtype, torch.float32)).contiguous()


def _dealt(term: torch.Tensor, role: Role, devices: int) -> torch.Tensor:
    """Each device's share along a new first axis, in memory as large as the first device's."""
    shares = [term[_share(role, term, at)] for at in range(devices)]
    if len(term) % devices == 0 and all(map(torch.Tensor.is_set_to, shares, term.chunk(devices))):
        return term.view(devices, *shares[0].shape)
    rows = term.new_zeros(devices, *shares[0].shape)
    for row, share in zip(rows, shares):
        row.view(-1)[: share.numel()].view(share.shape).copy_(share)
    return rows


@functools.cache
def _reduce_before_steps() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_before_step))


def _before_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    """For a loop that ran even its last backward pass under `no_sync`."""
    groups = optimiser.param_groups if _unreduced else ()
    for own in filter(None, (_accumulation_of(p) for group in groups for p in group["params"])):
        own.reduce()
