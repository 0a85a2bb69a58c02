"""One device's side of a reshard.

The transport moves dense buffers that have one size on every device. Packing, padding uneven shards
and unpacking are ordinary maps, so they fuse with what computes or reads the tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.graph import HostCall
from axloom.ir.index import Index, dense_strides
from axloom.sharding.mesh import Coordinates, Mesh
from axloom.sharding.placement import (
    REPLICATED,
    Cut,
    Placement,
    Role,
    Shard,
    local_shape,
    shape_of,
    shards_of,
    with_role,
)
from axloom.sharding.reshards import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, REDUCE_SCATTER, Reshard

_SUMMED_BY_TRANSPORTS = DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64


@dataclass(frozen=True, eq=False)
class Exchange:
    """A collective on each of `buffers`, among the devices along one mesh dim.

    `all_gather` adds a first axis over those devices, `reduce_scatter` takes it away, and
    `all_to_all` keeps it.
    """

    kind: str
    mesh_dim: int
    buffers: tuple[Tensor, ...]
    results: tuple[tuple[int, ...], ...]
    """Their shapes."""


class Transport(Protocol):
    def exchange(self, exchange: Exchange, buffers: Sequence[Any]) -> Sequence[Any]:
        """Leaves `buffers` as they are."""

    def agreeing(self, call: HostCall) -> HostCall:
        """A host call that gives every device the same results."""


class Exchanger:
    def __init__(
        self, build: GraphBuilder, mesh: Mesh, device: Coordinates, transport: Transport
    ) -> None:
        self._build, self._mesh, self._device, self._transport = build, mesh, device, transport

    def all_reduce(self, parts: Sequence[Tensor], dim: int) -> list[Tensor]:
        """Those that the transport can sum go together, so that it can overlap them."""
        direct = [part for part in parts if part.dtype in _SUMMED_BY_TRANSPORTS]
        summed = dict(zip(direct, self._exchange(ALL_REDUCE, dim, direct)))
        return [summed.get(part) or self.fold([part], dim, SUM)[0] for part in parts]

    def fold(self, state: Sequence[Tensor], dim: int, combiner: Combiner) -> Sequence[Tensor]:
        """Folded here, since transports know neither tuples nor PyTorch's rules for NaN."""
        return self._folded(self._exchange(ALL_GATHER, dim, state), combiner)

    def reshard(self, step: Reshard, x: Tensor) -> Tensor:
        """Any but an all-reduce."""
        dim, device = step.mesh_dim, self._device
        others = with_role(step.before, dim, REPLICATED)
        whole = local_shape(shape_of(step.tensor), others, device)
        shape = local_shape(shape_of(step.tensor), step.after, device)
        if 0 in whole:
            return self._build.map(shape, lambda _: const(0, x.dtype))
        old, new = (self._local(each[dim], others, whole) for each in (step.before, step.after))
        if new and step.before[dim] is REPLICATED:
            return self._build.map(shape, lambda i: x[new.in_whole(i, device[dim])])
        devices = self._mesh.shape[dim]
        x = self._padded(x, old, device[dim]) if old else x
        x = self._stacked(x, new, devices) if new else x
        if step.kind == REDUCE_SCATTER and x.dtype not in _SUMMED_BY_TRANSPORTS:
            (x,) = self._folded(self._exchange(ALL_TO_ALL, dim, [x]), SUM)
        else:
            (x,) = self._exchange(step.kind, dim, [x])

        def element(i: Point) -> Expr:
            at = new.in_block(i, device[dim]) if new else i
            return x[old.in_stack(at) if old else at]

        return self._build.map(shape, lambda i: const(0, x.dtype) if 0 in shape else element(i))

    def _local(self, role: Role, others: Placement, whole: Sequence[int]) -> _Blocks | None:
        """`role` on the part of the tensor that the other mesh dims leave to this device."""
        if not isinstance(role, Shard):
            return None
        cut = role.cut
        for other, at in shards_of(others, self._device):
            if other.axis == role.axis and other.cut.period < role.cut.period:
                cut = cut.scaled(other.cut.length(at), other.cut.period)
        return _Blocks(role.axis, cut, whole[role.axis])

    def _padded(self, x: Tensor, blocks: _Blocks, coordinate: int) -> Tensor:
        length = blocks.cut.length(coordinate)

        def element(i: Point) -> Expr:
            lap, within = blocks.split(i, blocks.cut.block)
            at = blocks.moved(i, lap * length + within)
            return when([length - 1 - within], x[at], const(0, x.dtype))

        return self._build.map(blocks.moved(x.shape, blocks.padded_extent), element)

    def _stacked(self, x: Tensor, blocks: _Blocks, devices: int) -> Tensor:
        period, block = blocks.cut.period, blocks.cut.block

        def element(i: Point) -> Expr:
            lap, within = blocks.split(i[1:], block)
            position = i[0] * block + within
            at = blocks.moved(i[1:], lap * period + position)
            return when([period - 1 - position], x[at], const(0, x.dtype))

        return self._build.map((devices, *blocks.moved(x.shape, blocks.padded_extent)), element)

    def _folded(self, stacks: Sequence[Tensor], combiner: Combiner) -> list[Tensor]:
        def state(i: Point, r: Point) -> list[Expr]:
            return [stack[(*r, *i)].to(stack.dtype.computed_as) for stack in stacks]

        def rounded(folded: Tensor, dtype: DType) -> Tensor:
            return self._build.map(folded.shape, lambda i: folded[i].to(dtype))

        devices, *shape = stacks[0].shape
        folded = self._build.reduce(shape, [devices], combiner, state)
        return [rounded(each, stack.dtype) for each, stack in zip(folded, stacks)]

    def _exchange(self, kind: str, dim: int, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        if not parts:
            return ()
        front, skip = (self._mesh.shape[dim],) * (kind == ALL_GATHER), kind == REDUCE_SCATTER
        shapes = tuple(front + shape_of(part)[skip:] for part in parts)
        buffers = tuple(map(self._build.pin, parts))
        exchange, transport = Exchange(kind, dim, buffers, shapes), self._transport
        return self._build.external(
            buffers,
            [(shape, part.dtype, dense_strides(shape)) for shape, part in zip(shapes, parts)],
            Communication(exchange, transport),
            f"it is an {kind} over {self._mesh.names[dim]}",
        )


@dataclass(frozen=True)
class Communication:
    """The host call of a collective."""

    exchange: Exchange
    transport: Transport

    def __call__(self, buffers: Sequence[Any], sizes: object) -> Sequence[Any]:
        return self.transport.exchange(self.exchange, buffers)


@dataclass(frozen=True)
class _Blocks:
    """Positions along one cut axis: in the whole, in a shard, and in a shard padded to a block."""

    axis: int
    cut: Cut
    extent: int

    @property
    def padded_extent(self) -> int:
        return self.extent // self.cut.period * self.cut.block

    def moved(self, point: Sequence[Index], index: Index) -> Point:
        return (*point[: self.axis], index, *point[self.axis + 1 :])

    def split(self, point: Point, length: int) -> tuple[Index, Index]:
        return point[self.axis] // length, point[self.axis] % length

    def in_whole(self, point: Point, coordinate: int) -> Point:
        if not self.cut.length(coordinate):
            return point
        return self.moved(point, self.cut.to_global(point[self.axis], coordinate, self.extent))

    def in_block(self, point: Point, coordinate: int) -> Point:
        lap, within = self.split(point, self.cut.length(coordinate))
        return self.moved(point, lap * self.cut.block + within)

    def in_stack(self, point: Point) -> Point:
        lap, position = self.split(point, self.cut.period)
        block = self.cut.block
        return (position // block, *self.moved(point, lap * block + position % block))
