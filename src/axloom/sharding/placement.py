"""Which elements of a tensor each device holds, and the reshards that change that."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from axloom.costs import COLLECTIVE_LATENCY_BYTES, MOST_SEGMENTS
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, hint
from axloom.sharding.cuts import AnyCut, Cut, Halo, Routed, Segments, held_at, is_in_blocks, parcels
from axloom.sharding.mesh import Coordinates, Mesh


@dataclass(frozen=True)
class Shard:
    axis: int
    cut: AnyCut

    def is_chunked(self, tensor: Tensor, devices: int) -> bool:
        """Whether it is what DTensor's own `Shard` means."""
        return self.cut == Cut.chunks(tensor.shape[self.axis], devices)

    def can_be_stored(self, tensor: Tensor, devices: int) -> bool:
        """Whether a parameter can be kept so: in chunks, or in a few segments."""
        cut, extent = self.cut, tensor.shape[self.axis]
        if isinstance(cut, Cut) and isinstance(extent, int) and cut.period == cut.block * devices:
            return extent <= MOST_SEGMENTS * hint(cut.period)
        return (
            cut.devices == devices
            if isinstance(cut, Segments)
            else self.is_chunked(tensor, devices)
        )


class Uncut(enum.Enum):
    """Every device of the mesh dim has every position."""

    REPLICATED = enum.auto()
    PARTIAL = enum.auto()
    """The value is the sum of what the devices hold."""


REPLICATED, PARTIAL = Uncut.REPLICATED, Uncut.PARTIAL
Role: TypeAlias = Shard | Uncut
_Size = TypeVar("_Size", bound=Index)


class Placement(tuple[Role, ...]):
    """How a tensor is spread over a mesh: one role for each mesh dim."""

    @property
    def is_whole(self) -> bool:
        return not any(isinstance(role, Shard) for role in self)

    @property
    def is_possible(self) -> bool:
        """Two mesh dims can share an axis only if each cuts a different factor of its extent."""
        pairs = itertools.combinations((role for role in self if isinstance(role, Shard)), 2)
        return all(a.axis != b.axis or _cut_other_factors(a.cut, b.cut) for a, b in pairs)

    @property
    def has_halo(self) -> bool:
        return any(isinstance(role, Shard) and isinstance(role.cut, Halo) for role in self)

    def at(self, sizes: Mapping[Symbol, int]) -> Placement:
        """With constant cuts, for these values of the whole graph's symbols."""
        return Placement(
            Shard(r.axis, r.cut.at(sizes)) if isinstance(r, Shard) and isinstance(r.cut, Cut) else r
            for r in self
        )

    def with_role(self, mesh_dim: int, role: Role) -> Placement:
        return Placement((*self[:mesh_dim], role, *self[mesh_dim + 1 :]))

    def shards(self, device: Coordinates) -> list[tuple[Shard, int]]:
        """With the device's coordinates. Outer cuts come first: they leave inner ones valid."""
        shards = [(role, at) for role, at in zip(self, device) if isinstance(role, Shard)]
        return sorted(shards, key=lambda pair: -hint(pair[0].cut.period))

    def local_shape(self, shape: Iterable[_Size], device: Coordinates) -> tuple[_Size, ...]:
        extents: list[Index] = list(shape)
        for shard, at in self.shards(device):
            extents[shard.axis] = shard.cut.local_extent(extents[shard.axis], at)
        return cast("tuple[_Size, ...]", tuple(extents))

    def local_cut(self, shard: Shard, device: Coordinates) -> AnyCut:
        """A further shard's cut, in the positions of the part that the device has."""
        cut = shard.cut
        for other, at in self.shards(device):
            is_inner = other.axis == shard.axis and hint(other.cut.period) < hint(shard.cut.period)
            if is_inner and isinstance(cut, Cut):
                cut = cut.scaled(other.cut.length(at), other.cut.period)
        return cut

    def local_slices(self, shape: Iterable[int], device: Coordinates) -> tuple[Any, ...]:
        """The subscript of the device's part of a whole tensor or array. The cuts are constant."""
        kept: list[Any] = [range(extent) for extent in shape]
        for shard, at in self.shards(device):
            positions = kept[shard.axis]
            runs = [positions[a:b] for a, b in shard.cut.ranges(len(positions), at)]
            kept[shard.axis] = runs[0] if len(runs) == 1 else [p for run in runs for p in run]
        if sum(isinstance(positions, list) for positions in kept) > 1:
            return np.ix_(*(np.array(positions, np.int64) for positions in kept))
        return tuple(
            slice(p.start, p.stop) if isinstance(p, range) else np.array(p, np.int64) for p in kept
        )

    def local_bytes(self, tensor: Tensor) -> int:
        """The size of the largest part, at the example sizes."""
        extents = list(tensor.shape)
        for shard, _ in self.shards((0,) * len(self)):
            if not isinstance(cut := shard.cut, Routed):
                extents[shard.axis] = extents[shard.axis] // cut.period * cut.block
        return math.prod(map(hint, extents)) * tensor.dtype.itemsize


def _cut_other_factors(a: AnyCut, b: AnyCut) -> bool:
    if isinstance(a, Routed) or isinstance(b, Routed):  # That one moves no row from its place.
        return not (isinstance(a, Halo) or isinstance(b, Halo))
    are_blocks = isinstance(a, Cut) and isinstance(b, Cut)
    return are_blocks and (a.falls_on(b.period) or b.falls_on(a.period))  # type: ignore[union-attr]


def route_of(role: Role) -> Routed | None:
    return role.cut if isinstance(role, Shard) and isinstance(role.cut, Routed) else None


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """At the example sizes."""
    return tuple(map(hint, tensor.shape))


SLICE, REDUCE_SCATTER, ALL_REDUCE = "slice", "reduce_scatter", "all_reduce"
ALL_TO_ALL, ALL_GATHER, HALO_EXCHANGE = "all_to_all", "all_gather", "halo_exchange"
_SHRINKING_FIRST = (SLICE, REDUCE_SCATTER, ALL_REDUCE, HALO_EXCHANGE, ALL_TO_ALL, ALL_GATHER)


@dataclass(frozen=True)
class Reshard:
    """A change of a tensor's role along one mesh dim, by a local slice or by one collective."""

    kind: str
    tensor: Tensor
    mesh_dim: int
    before: Placement
    after: Placement
    shifts: tuple[tuple[int, Index], ...] = ()
    """For a halo exchange: each distance over which positions are sent, with the most that are."""

    @property
    def route(self) -> Routed | None:
        return route_of(self.before[self.mesh_dim]) or route_of(self.after[self.mesh_dim])

    @property
    def bytes(self) -> int:
        """The larger of what a device has before and after. For a halo it is what the device
        sends, and for routed rows what it has if the load is even."""
        held = self.before.local_bytes(self.tensor)
        if (route := self.route) and self.kind == ALL_TO_ALL:
            return max(held, self.after.local_bytes(self.tensor)) // route.blocks.holders
        if isinstance(shard := self.before[self.mesh_dim], Shard) and self.kind == HALO_EXCHANGE:
            return held // hint(shard.cut.block) * sum(hint(n) for _, n in self.shifts)
        return max(held, self.after.local_bytes(self.tensor))

    def sent(self, mesh: Mesh) -> float:
        """The bytes that a device sends under the ring algorithms."""
        if self.kind in (SLICE, HALO_EXCHANGE):
            return 0 if self.kind == SLICE else self.bytes
        devices, passes = mesh.shape[self.mesh_dim], 2 if self.kind == ALL_REDUCE else 1
        return passes * self.bytes * (devices - 1) / devices

    def cost(self, mesh: Mesh) -> float:
        """The bytes sent, plus a charge for latency."""
        return 0 if self.kind == SLICE else COLLECTIVE_LATENCY_BYTES + self.sent(mesh)


def cheapest_route(
    tensor: Tensor, held: Sequence[Placement], goal: Placement, mesh: Mesh
) -> tuple[float, list[Reshard]]:
    """The cost and the steps of reaching `goal` from one of the placements already `held`."""
    if goal in held:
        return 0, []
    routes = (route for start in held for route in _routes(tensor, start, goal, mesh))
    costed = ((sum(step.cost(mesh) for step in steps), steps) for steps in routes)
    return min(costed, key=lambda pair: pair[0])


def _routes(
    tensor: Tensor, start: Placement, goal: Placement, mesh: Mesh
) -> Iterator[list[Reshard]]:
    """No reshard makes a partial sum, and none gets more out of a halo than it holds."""
    blocks: list[Role] = []
    for held, wanted, devices in zip(start, goal, mesh.shape):
        is_halo = isinstance(held, Shard) and isinstance(held.cut, Halo)
        if held != wanted and (wanted is PARTIAL or (is_halo and not _kind(tensor, held, wanted))):
            return
        is_far = held != wanted and not _kind(tensor, held, wanted)
        if is_far and isinstance(wanted, Shard) and isinstance(wanted.cut, Halo):
            wanted = Shard(wanted.axis, Cut.chunks(wanted.cut.period, devices))
        blocks.append(wanted)
    yield _route(tensor, start, goal, mesh)
    if (between := Placement(blocks)) != goal:
        yield [*_route(tensor, start, between, mesh), *_route(tensor, between, goal, mesh)]


def _route(tensor: Tensor, start: Placement, goal: Placement, mesh: Mesh) -> list[Reshard]:
    """A mesh dim is replicated on the way only if no mesh dim can go straight to its goal."""
    if start == goal:
        return []
    moves = [
        Reshard(kind, tensor, dim, start, after)
        for dim, (held, wanted) in enumerate(zip(start, goal))
        if held != wanted
        for role in (wanted, REPLICATED)
        if (kind := _kind(tensor, held, role)) and (after := start.with_role(dim, role)).is_possible
        if not (
            kind in (SLICE, HALO_EXCHANGE) and _shares_its_axis(start, dim) and not route_of(role)
        )
    ]
    direct = [move for move in moves if move.after[move.mesh_dim] == goal[move.mesh_dim]]
    first = min(direct or moves, key=lambda move: _SHRINKING_FIRST.index(move.kind))
    if first.kind == HALO_EXCHANGE:
        old, new = (cast(Shard, each[first.mesh_dim]).cut for each in (start, goal))
        first = replace(first, shifts=_shifts(old, new, mesh.shape[first.mesh_dim]))
    return [first, *_route(tensor, first.after, goal, mesh)]


def _shares_its_axis(placement: Placement, dim: int) -> bool:
    """If so, a device's block is not one run of positions, and no window can be taken from it."""
    axes = [role.axis for role in placement if isinstance(role, Shard) and not route_of(role)]
    return isinstance(own := placement[dim], Shard) and axes.count(own.axis) > 1


def _kind(tensor: Tensor, held: Role, wanted: Role) -> str | None:
    if not isinstance(held, Shard):
        if not isinstance(wanted, Shard):
            return None if held is REPLICATED else ALL_REDUCE
        if held is REPLICATED:
            return SLICE
        return None if isinstance(wanted.cut, Halo | Routed) else REDUCE_SCATTER
    if route_of(held) or route_of(wanted):
        if not isinstance(wanted, Shard):
            return ALL_REDUCE  # With zeros in the other rows, the devices' parts add up.
        are_rows = all(isinstance(role.cut, Cut | Routed) for role in (held, wanted))
        return ALL_TO_ALL if are_rows and held.axis == wanted.axis else None
    if isinstance(wanted, Shard) and held.axis == wanted.axis:
        return _kind_along_one_axis(held.cut, wanted.cut, tensor.shape[held.axis])
    if any(isinstance(role, Shard) and isinstance(role.cut, Halo) for role in (held, wanted)):
        return None
    return ALL_TO_ALL if isinstance(wanted, Shard) else ALL_GATHER


@functools.lru_cache(1 << 12)
def _kind_along_one_axis(held: AnyCut, wanted: AnyCut, extent: Index) -> str | None:
    if not (isinstance(wanted, Halo) or is_in_blocks(wanted, extent)):
        return None
    windows = enumerate(Halo.of(wanted).windows)
    if all(a == b or held_at(held, extent, at, (a, b)) is not None for at, (a, b) in windows):
        return SLICE
    if not is_in_blocks(held, extent):
        return None
    halo = Halo.of(wanted)
    is_near = isinstance(extent, int) or (
        len(halo.windows) == held.holders
        and all(hint(margin) <= hint(held.block) for _, margin in halo.margins(held))
    )
    return HALO_EXCHANGE if is_near else None


@functools.lru_cache(1 << 12)
def _shifts(held: Cut, wanted: Cut | Halo, devices: int) -> tuple[tuple[int, Index], ...]:
    if not isinstance(held.period, int):
        return tuple(Halo.of(wanted).margins(held))
    most: dict[int, int] = {}
    for _, shift, (start, stop) in parcels(held, Halo.of(wanted), devices):
        if shift % devices:
            most[shift] = max(most.get(shift, 0), stop - start)
    return tuple(sorted(most.items()))
