"""The nodes by which one device changes the placement of its part of a tensor.

A transport moves dense buffers that have the same size on every device. Packing, padding and
unpacking are ordinary maps, so they fuse with the nodes that compute or read the tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import MAX, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.index import Index, dense_strides, hint
from axloom.ops.rearranging import inside, replaced
from axloom.sharding.cuts import AnyCut, Cut, Halo, Segments, held_at, parcels
from axloom.sharding.exchanges import Exchange
from axloom.sharding.mesh import Coordinates, Mesh
from axloom.sharding.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    HALO_EXCHANGE,
    REDUCE_SCATTER,
    REPLICATED,
    SLICE,
    Placement,
    Reshard,
    Shard,
)
from axloom.sharding.rerouting import Rerouter
from axloom.sharding.shares import Parts

_SUMMED_BY_TRANSPORTS = DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64
_Run: TypeAlias = tuple[Tensor, int, int]
"""A tensor, and a start and a stop along one of its axes."""


@dataclass(frozen=True)
class Resharder:
    build: GraphBuilder
    mesh: Mesh
    device: Coordinates
    parts: Parts
    bucket: int = 0
    """See `Exchange.bucket`."""

    def resharded(self, step: Reshard) -> Tensor:
        part, dim = self.parts[step.tensor, step.before], step.mesh_dim
        if step.route and step.kind == SLICE:
            return part
        if step.route:
            rerouter = Rerouter(self.build, step, self.device, self.parts)
            if step.kind == ALL_TO_ALL:
                return rerouter.exchanged(self.mesh.shape[dim])
            part = rerouter.summand()
        if step.kind != ALL_REDUCE:
            return self._moved(step, part)
        if part.dtype in _SUMMED_BY_TRANSPORTS:
            return self.exchange(ALL_REDUCE, dim, [part])[0]
        return self.reduced(ALL_GATHER, dim, [part], MAX if part.dtype is DType.BOOL else SUM)[0]

    def reduced(
        self, kind: str, dim: int, parts: Sequence[Tensor], combiner: Combiner
    ) -> list[Tensor]:
        """Collect the devices' values, and reduce them with a kernel.

        Transports know neither tuple combiners, nor PyTorch's rules for NaN, nor every dtype.
        """
        stacks = self.exchange(kind, dim, parts)

        def state(i: Point, r: Point) -> list[Expr]:
            return [stack[(*r, *i)].to(stack.dtype.computed_as) for stack in stacks]

        def rounded(folded: Tensor, stack: Tensor) -> Tensor:
            return self.build.map(folded.shape, lambda i: folded[i].to(stack.dtype))

        devices, *shape = stacks[0].shape
        return list(map(rounded, self.build.reduce(shape, [devices], combiner, state), stacks))

    def exchange(
        self, kind: str, dim: int, parts: Sequence[Tensor], shifts: tuple[int, ...] = ()
    ) -> Sequence[Tensor]:
        front, skip = (self.mesh.shape[dim],) * (kind == ALL_GATHER), kind == REDUCE_SCATTER
        dtypes, shapes = tuple(part.dtype for part in parts), tuple(part.shape for part in parts)
        results = tuple(front + shape[skip:] for shape in shapes)
        return self.build.external(
            tuple(map(self.build.pin, parts)),
            [(shape, dtype, dense_strides(shape)) for shape, dtype in zip(results, dtypes)],
            Exchange(kind, dim, dtypes, shapes, results, shifts, self.bucket),
            f"it is a collective over {self.mesh.names[dim]}: {kind}",
        )

    def _moved(self, step: Reshard, x: Tensor) -> Tensor:
        """Pad `x` to a full block, stack a block for each device, exchange, and unpack."""
        build, dim, at = self.build, step.mesh_dim, self.device[step.mesh_dim]
        others, zero = step.before.with_role(dim, REPLICATED), const(0, x.dtype)
        whole = others.local_shape(step.tensor.shape, self.device)
        shape = step.after.local_shape(step.tensor.shape, self.device)
        held, wanted = step.before[dim], step.after[dim]
        if 0 in whole or (step.kind == SLICE and 0 in shape):
            return build.map(shape, lambda _: zero)
        if isinstance(wanted, Shard) and step.kind in (SLICE, HALO_EXCHANGE):
            source = held.cut if isinstance(held, Shard) else None
            if not isinstance(wanted.cut.period, int) and (source or isinstance(wanted.cut, Halo)):
                return self._symbolic_window(step, x, source, wanted, shape)
            if source or isinstance(wanted.cut, Halo):
                return self._joined(self._runs(step, x, source, wanted), wanted.axis, shape, zero)
        old, new = (
            _blocks(role, others, whole, self.device) if isinstance(role, Shard) else None
            for role in (held, wanted)
        )
        if new and held is REPLICATED:
            return build.map(shape, lambda i: x[new.in_whole(i, at)])
        x = old.padded(build, x, at) if old else x
        x = new.stacked(build, x, self.mesh.shape[dim]) if new else x
        if step.kind == REDUCE_SCATTER and x.dtype not in _SUMMED_BY_TRANSPORTS:
            (x,) = self.reduced(ALL_TO_ALL, dim, [x], SUM)
        else:
            (x,) = self.exchange(step.kind, dim, [x])

        def element(i: Point) -> Expr:
            point = new.in_block(i, at) if new else i
            return x[old.in_stack(point) if old else point]

        return build.map(shape, lambda i: zero if 0 in shape else element(i))

    def _symbolic_window(
        self, step: Reshard, x: Tensor, held: AnyCut | None, wanted: Shard, shape: Point
    ) -> Tensor:
        """Only the two neighbours send, each a margin of the same length as all the others do."""
        assert isinstance(wanted.cut, Cut | Halo) and isinstance(held, Cut | Halo | None)
        axis, at, zero = wanted.axis, self.device[step.mesh_dim], const(0, x.dtype)
        start, length = Halo.of(held).window(at)[0] if held else 0, x.shape[axis]

        def within(source: Tensor, first: Index, i: Point, otherwise: Expr) -> Expr:
            """`source`, which begins at position `first` of `i`'s axis, where it has a value."""
            position = i[axis] - first
            return when(
                inside([position], [source.shape[axis]]),
                source[replaced(i, axis, position)],
                otherwise,
            )

        def margin(shift: int, count: Index) -> Tensor:
            first = count - length if shift > 0 else 0
            return self.build.map(
                replaced(x.shape, axis, count), lambda i: within(x, first, i, zero)
            )

        shifts, sent = (
            tuple(shift for shift, _ in step.shifts),
            [margin(*each) for each in step.shifts],
        )
        received = self.exchange(step.kind, step.mesh_dim, sent, shifts) if sent else ()
        offset = start - Halo.of(wanted.cut).window(at)[0]

        def element(i: Point) -> Expr:
            value = zero
            for shift, part in zip(shifts, received):
                value = within(
                    part, offset + (-part.shape[axis] if shift > 0 else length), i, value
                )
            return within(x, offset, i, value)

        return self.build.map(shape, element)

    def _runs(self, step: Reshard, x: Tensor, held: AnyCut | None, wanted: Shard) -> list[_Run]:
        """The pieces of the device's window: of its own part `x`, or sent by its neighbours."""
        assert isinstance(wanted.cut, Cut | Halo)
        halo, at = Halo.of(wanted.cut), self.device[step.mesh_dim]
        if held is None:
            return [(x, *run) for run in halo.ranges(hint(halo.period), at)]
        if step.kind == SLICE:
            first = held_at(held, halo.period, at, halo.window(at))
            assert first is not None
            return [(x, hint(first), hint(first + halo.length(at)))]
        assert isinstance(held, Cut)
        devices, zero = self.mesh.shape[step.mesh_dim], const(0, x.dtype)
        pieces = list(parcels(held, halo, devices))
        sent = {shift: (x, *run) for to, shift, run in pieces if (to - shift) % devices == at}
        buffers = [
            self._joined([sent[shift]] if shift in sent else [], wanted.axis, shape, zero)
            for shift, length in step.shifts
            for shape in [replaced(x.shape, wanted.axis, length)]
        ]
        shifts = tuple(shift for shift, _ in step.shifts)
        received = dict(zip(shifts, self.exchange(step.kind, step.mesh_dim, buffers, shifts)))
        return [
            (received[shift], 0, stop - start) if shift in received else (x, start, stop)
            for to, shift, (start, stop) in pieces
            if to == at
        ]

    def _joined(self, runs: Sequence[_Run], axis: int, shape: Point, filler: Expr) -> Tensor:
        """The runs, one after another along `axis`, and then `filler`."""

        def element(i: Point) -> Expr:
            value, end = filler, sum(stop - start for _, start, stop in runs)
            for tensor, start, stop in reversed(runs):
                read = tensor[replaced(i, axis, i[axis] - end + stop)]
                value, end = when([end - 1 - i[axis]], read, value), end - (stop - start)
            return value

        return self.build.map(shape, element)


def _blocks(shard: Shard, others: Placement, whole: Point, device: Coordinates) -> _Blocks:
    """For `shard` of the part of a tensor that the `others` mesh dims leave to the device."""
    cut = others.local_cut(shard, device)
    assert isinstance(cut, Cut | Segments)
    return _Blocks(shard.axis, cut, whole[shard.axis])


@dataclass(frozen=True)
class _Blocks:
    """Positions along one cut axis: in the whole, in a shard, and in a shard padded to a block."""

    axis: int
    cut: Cut | Segments
    extent: Index

    def padded(self, build: GraphBuilder, x: Tensor, coordinate: int) -> Tensor:
        """The shard `x`, with zeros that fill each of its blocks."""
        length = self.cut.length(coordinate)

        def element(i: Point) -> Expr:
            at, within = self._restepped(i, self.cut.block, length)
            return when([length - 1 - within], x[at], const(0, x.dtype))

        return build.map(self._padded_shape(x), element)

    def stacked(self, build: GraphBuilder, x: Tensor, devices: int) -> Tensor:
        """Each device's padded shard of `x`, along a new first axis."""
        cut, zero = self.cut, const(0, x.dtype)

        def element(i: Point) -> Expr:
            if isinstance(cut, Segments):
                position = cut.to_global(i[1 + self.axis], i[0], self.extent)
                return when([cut.devices - 1 - i[0]], x[replaced(i[1:], self.axis, position)], zero)
            at, within = self._restepped(i[1:], cut.block, cut.period, i[0] * cut.block)
            return when([cut.period - 1 - within], x[at], zero)

        return build.map((devices, *self._padded_shape(x)), element)

    def in_whole(self, point: Point, coordinate: int) -> Point:
        position = self.cut.to_global(point[self.axis], coordinate, self.extent)
        return replaced(point, self.axis, position)

    def in_block(self, point: Point, coordinate: int) -> Point:
        return self._restepped(point, self.cut.length(coordinate), self.cut.block)[0]

    def in_stack(self, point: Point) -> Point:
        index, period, block = point[self.axis], self.cut.period, self.cut.block
        if isinstance(self.cut, Segments):
            holder, place = self.cut.locate(index)
        else:
            holder, place = (
                index % period // block,
                index // period * block + index % period % block,
            )
        return (holder, *replaced(point, self.axis, place))

    def _restepped(
        self, point: Point, old: Index, new: Index, start: Index = 0
    ) -> tuple[Point, Index]:
        """The point if periods have `new` positions, not `old`, and its offset in its period."""
        within = start + point[self.axis] % old
        return replaced(point, self.axis, point[self.axis] // old * new + within), within

    def _padded_shape(self, x: Tensor) -> Point:
        return replaced(x.shape, self.axis, self.extent // self.cut.period * self.cut.block)
