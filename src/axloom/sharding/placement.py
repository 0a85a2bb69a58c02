"""Which elements of a tensor each device holds, and the reshards that change that."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.costs import COLLECTIVE_LATENCY_BYTES
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, hint
from axloom.sharding.mesh import Coordinates, Mesh


@dataclass(frozen=True)
class Cut:
    """Device `c` of a mesh dim holds the positions with `position % period // block == c`.

    The last devices may hold fewer, or none. `period` is less than the extent where a reshape has
    put another axis outside the one that was cut, as in (batch, heads) -> (batch * heads).
    """

    period: int
    block: int

    @staticmethod
    def chunks(extent: int, devices: int) -> Cut:
        """The cut that `torch.chunk` and DTensor make."""
        return Cut(extent, -(-extent // devices))

    def start(self, device: int) -> int:
        return min(device * self.block, self.period)

    def length(self, device: int) -> int:
        return self.start(device + 1) - self.start(device)

    def local_extent(self, extent: int, device: int) -> int:
        return extent // self.period * self.length(device)

    def falls_on(self, step: int) -> bool:
        """Whether every border between devices is at a multiple of `step`."""
        return self.period % step == self.block % step == 0

    def scaled(self, times: int, over: int) -> Cut:
        return Cut(self.period * times // over, self.block * times // over)

    def to_global(self, local: Index, device: int, extent: int) -> Index:
        periods = 0 if extent == self.period else local // self.length(device)
        return local + self.start(device) + periods * (self.period - self.length(device))

    def to_local(self, position: Index, device: int, extent: int) -> Index:
        periods = 0 if extent == self.period else position // self.period
        return position - self.start(device) - periods * (self.period - self.length(device))


@dataclass(frozen=True)
class Shard:
    axis: int
    cut: Cut

    def is_chunked(self, tensor: Tensor, devices: int) -> bool:
        """Whether a DTensor can represent this shard of `tensor`."""
        return self.cut == Cut.chunks(shape_of(tensor)[self.axis], devices)


class Uncut(enum.Enum):
    """Every device of the mesh dim has every position."""

    REPLICATED = enum.auto()
    PARTIAL = enum.auto()
    """The value is the sum of what the devices hold."""


REPLICATED, PARTIAL = Uncut.REPLICATED, Uncut.PARTIAL
Role: TypeAlias = Shard | Uncut


class Placement(tuple[Role, ...]):
    """How a tensor is spread over a mesh: one role for each mesh dim."""

    @property
    def is_whole(self) -> bool:
        return not any(isinstance(role, Shard) for role in self)

    @property
    def is_possible(self) -> bool:
        """Two mesh dims can share an axis only if each cuts a different factor of its extent."""
        pairs = itertools.combinations((role for role in self if isinstance(role, Shard)), 2)
        return all(
            a.axis != b.axis or a.cut.falls_on(b.cut.period) or b.cut.falls_on(a.cut.period)
            for a, b in pairs
        )

    def with_role(self, mesh_dim: int, role: Role) -> Placement:
        return Placement((*self[:mesh_dim], role, *self[mesh_dim + 1 :]))

    def shards(self, device: Coordinates) -> list[tuple[Shard, int]]:
        """With the device's coordinates. Outer cuts come first: they leave inner ones valid."""
        shards = [(role, at) for role, at in zip(self, device) if isinstance(role, Shard)]
        return sorted(shards, key=lambda pair: -pair[0].cut.period)

    def local_shape(self, shape: Iterable[int], device: Coordinates) -> tuple[int, ...]:
        extents = list(shape)
        for shard, at in self.shards(device):
            extents[shard.axis] = shard.cut.local_extent(extents[shard.axis], at)
        return tuple(extents)

    def local_slices(self, shape: Iterable[int], device: Coordinates) -> tuple[slice, ...]:
        """The device's part of a tensor whose shards are all chunked."""
        slices = [slice(0, extent) for extent in shape]
        for shard, at in self.shards(device):
            slices[shard.axis] = slice(shard.cut.start(at), shard.cut.start(at + 1))
        return tuple(slices)

    def local_bytes(self, tensor: Tensor) -> int:
        """The size of the first device's part, which is the largest."""
        shape = self.local_shape(shape_of(tensor), (0,) * len(self))
        return math.prod(shape) * tensor.dtype.itemsize


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Sharded graphs have constant sizes."""
    return tuple(map(hint, tensor.shape))


SLICE, REDUCE_SCATTER, ALL_REDUCE = "slice", "reduce_scatter", "all_reduce"
ALL_TO_ALL, ALL_GATHER, HALO_EXCHANGE = "all_to_all", "all_gather", "halo_exchange"
_SHRINKING_FIRST = (SLICE, REDUCE_SCATTER, ALL_REDUCE, ALL_TO_ALL, ALL_GATHER)


@dataclass(frozen=True)
class Reshard:
    """A change of a tensor's role along one mesh dim, by a local slice or by one collective."""

    kind: str
    tensor: Tensor
    mesh_dim: int
    before: Placement
    after: Placement

    @property
    def bytes(self) -> int:
        """The larger of what a device has before and after."""
        return max(self.before.local_bytes(self.tensor), self.after.local_bytes(self.tensor))

    def cost(self, mesh: Mesh) -> float:
        """The bytes that a device sends under the ring algorithms, plus a charge for latency."""
        if self.kind == SLICE:
            return 0
        devices, passes = mesh.shape[self.mesh_dim], 2 if self.kind == ALL_REDUCE else 1
        return COLLECTIVE_LATENCY_BYTES + passes * self.bytes * (devices - 1) / devices


def cheapest_route(
    tensor: Tensor, held: Sequence[Placement], goal: Placement, mesh: Mesh
) -> tuple[float, list[Reshard]]:
    """The cost and the steps of reaching `goal` from one of the placements already `held`."""
    if goal in held:
        return 0, []
    partial = [dim for dim, role in enumerate(goal) if role is PARTIAL]  # No reshard makes these.
    routes = (_route(tensor, s, goal) for s in held if all(s[dim] is PARTIAL for dim in partial))
    costed = ((sum(step.cost(mesh) for step in steps), steps) for steps in routes)
    return min(costed, key=lambda pair: pair[0])


def _route(tensor: Tensor, start: Placement, goal: Placement) -> list[Reshard]:
    """A mesh dim is replicated on the way only if no mesh dim can go straight to its goal."""
    if start == goal:
        return []
    moves = [
        Reshard(kind, tensor, dim, start, after)
        for dim, (held, wanted) in enumerate(zip(start, goal))
        if held != wanted
        for role in (wanted, REPLICATED)
        if (kind := _kind(held, role)) and (after := start.with_role(dim, role)).is_possible
    ]
    direct = [move for move in moves if move.after[move.mesh_dim] == goal[move.mesh_dim]]
    first = min(direct or moves, key=lambda move: _SHRINKING_FIRST.index(move.kind))
    return [first, *_route(tensor, first.after, goal)]


def _kind(held: Role, wanted: Role) -> str | None:
    if not isinstance(wanted, Shard):
        return None if held is REPLICATED else ALL_REDUCE if held is PARTIAL else ALL_GATHER
    if isinstance(held, Shard):
        return ALL_TO_ALL if held.axis != wanted.axis else None
    return REDUCE_SCATTER if held is PARTIAL else SLICE
