"""Which elements of a tensor each device holds."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.ir.index import Index, hint
from axloom.sharding.mesh import Coordinates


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
        """As `torch.chunk` and DTensor cut."""
        return Cut(extent, -(-extent // devices))

    def start(self, device: int) -> int:
        return min(device * self.block, self.period)

    def length(self, device: int) -> int:
        return self.start(device + 1) - self.start(device)

    def local_extent(self, extent: int, device: int) -> int:
        return extent // self.period * self.length(device)

    def falls_on(self, step: int) -> bool:
        """Whether every border is at a multiple of `step`."""
        return self.period % step == self.block % step == 0

    def scaled(self, times: int, over: int) -> Cut:
        return Cut(self.period * times // over, self.block * times // over)

    def nests_with(self, other: Cut) -> bool:
        """Whether two mesh dims can cut one axis so, each a factor of its own."""
        return self.falls_on(other.period) or other.falls_on(self.period)

    def to_global(self, local: Index, device: int, extent: int) -> Index:
        laps = 0 if extent == self.period else local // self.length(device)
        return local + self.start(device) + laps * (self.period - self.length(device))

    def to_local(self, position: Index, device: int, extent: int) -> Index:
        laps = 0 if extent == self.period else position // self.period
        return position - self.start(device) - laps * (self.period - self.length(device))


@dataclass(frozen=True)
class Shard:
    axis: int
    cut: Cut


class Whole(enum.Enum):
    """Every device of the mesh dim has every position."""

    REPLICATED = enum.auto()
    PARTIAL = enum.auto()
    """The value is the sum of what the devices hold."""


REPLICATED, PARTIAL = Whole.REPLICATED, Whole.PARTIAL

Role: TypeAlias = Shard | Whole
Placement: TypeAlias = tuple[Role, ...]
"""One role for each mesh dim."""


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Sharded graphs have constant sizes."""
    return tuple(map(hint, tensor.shape))


def is_possible(placement: Iterable[Role]) -> bool:
    shards = [role for role in placement if isinstance(role, Shard)]
    pairs = itertools.combinations(shards, 2)
    return all(a.axis != b.axis or a.cut.nests_with(b.cut) for a, b in pairs)


def is_whole(placement: Placement) -> bool:
    return not any(isinstance(role, Shard) for role in placement)


def is_chunked(role: Role, tensor: Tensor, devices: int) -> bool:
    """Whether `role` is a shard that a DTensor can hold."""
    return isinstance(role, Shard) and role.cut == Cut.chunks(shape_of(tensor)[role.axis], devices)


def shards_of(placement: Placement, device: Coordinates) -> list[tuple[Shard, int]]:
    """Each with the device's coordinate. Outer cuts come first: they leave inner ones unchanged."""
    shards = [(role, at) for role, at in zip(placement, device) if isinstance(role, Shard)]
    return sorted(shards, key=lambda pair: -pair[0].cut.period)


def local_shape(shape: Iterable[int], placement: Placement, device: Coordinates) -> tuple[int, ...]:
    extents = list(shape)
    for shard, at in shards_of(placement, device):
        extents[shard.axis] = shard.cut.local_extent(extents[shard.axis], at)
    return tuple(extents)


def local_slices(
    shape: Iterable[int], placement: Placement, device: Coordinates
) -> tuple[slice, ...]:
    """The device's part of a tensor whose shards are all chunked."""
    slices = [slice(0, extent) for extent in shape]
    for shard, at in shards_of(placement, device):
        slices[shard.axis] = slice(shard.cut.start(at), shard.cut.start(at + 1))
    return tuple(slices)


def local_bytes(tensor: Tensor, placement: Placement) -> int:
    """On the first device, which holds as much as any."""
    shape = local_shape(shape_of(tensor), placement, (0,) * len(placement))
    return math.prod(shape) * tensor.dtype.itemsize


def with_role(placement: Placement, mesh_dim: int, role: Role) -> Placement:
    return (*placement[:mesh_dim], role, *placement[mesh_dim + 1 :])
