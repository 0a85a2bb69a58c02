"""The nodes by which one device reshards from or to routed rows (`routing.py`)."""

from __future__ import annotations

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.expr import Expr, Tensor, index_value, when
from axloom.ir.index import Index, dense_strides, minimum
from axloom.ops.rearranging import filled, permuted, replaced
from axloom.sharding.cuts import Cut, Routed, Segments
from axloom.sharding.exchanges import Exchange, RowExchange
from axloom.sharding.linearity import additive_identity
from axloom.sharding.mesh import Coordinates
from axloom.sharding.placement import ALL_TO_ALL, REPLICATED, Reshard, Shard
from axloom.sharding.shares import Parts, keys_in


class Rerouter:
    """A *row* here is a position among those that the other mesh dims leave to the device."""

    def __init__(
        self, build: GraphBuilder, step: Reshard, device: Coordinates, parts: Parts
    ) -> None:
        held = step.before[step.mesh_dim]
        assert isinstance(held, Shard)
        self._build, self._step, self._device, self._parts = build, step, device, parts
        self._held, self._axis, self._at = held, held.axis, device[step.mesh_dim]
        self._others = step.before.with_role(step.mesh_dim, REPLICATED)
        self._whole = self._others.local_shape(step.tensor.shape, device)
        self._part = parts[step.tensor, step.before]

    def summand(self) -> Tensor:
        """The device's rows, and zeros in the places of the others."""
        x, zero = self._part, additive_identity(self._part.dtype)
        return self._build.map(x.shape, lambda i: when(self._is_here(i[self._axis]), x[i], zero))

    def exchanged(self, devices: int) -> Tensor:
        build, step, x, axis = self._build, self._step, self._part, self._axis
        wanted, shape = (
            step.after[step.mesh_dim],
            step.after.local_shape(step.tensor.shape, self._device),
        )
        assert isinstance(wanted, Shard)
        if 0 in self._whole:
            return filled(build, shape, x.dtype)
        order = [axis, *(k for k in range(len(shape)) if k != axis)]
        inner = tuple(shape[k] for k in order[1:])
        sent = filled(build, (1, *inner), x.dtype) if 0 in x.shape else permuted(build, x, order)
        sizes, result = ((devices, 1, *inner),), (shape[axis] or 1, *inner)
        exchange = Exchange(ALL_TO_ALL, step.mesh_dim, (x.dtype,), sizes, sizes, is_ragged=True)
        (received,) = build.external(
            [build.pin(sent), build.pin(self._table(wanted))],
            [(result, x.dtype, dense_strides(result))],
            RowExchange(exchange, self._at, result[0]),
            f"it is a collective: {ALL_TO_ALL}",
        )

        def element(i: Point) -> Expr:
            row, arrived = i[axis], received[tuple(i[k] for k in order)]
            if 0 in x.shape or 0 in shape:
                return arrived
            if not isinstance(wanted.cut, Routed):
                row = self._blocks(wanted).to_global(row, self._at, self._whole[axis])
            kept = x[replaced(i, axis, self._place(self._held, row)[1])]
            return when(self._is_here(row), kept, arrived)

        return build.map(shape, element)

    def _table(self, wanted: Shard) -> Tensor:
        """See `RowExchange`. A row that another mesh dim routes elsewhere is not sent."""

        def entry(i: Point) -> Expr:
            *fields, value = map(
                index_value, (*self._place(self._held, i[0]), *self._place(wanted, i[0]))
            )
            for column, field in reversed(list(enumerate(fields))):
                value = when([column - i[1]], field, value)
            exists = [
                condition
                for shard, at in self._others.shards(self._device)
                if shard.axis == self._axis and isinstance(shard.cut, Routed)
                for condition in shard.cut.is_held(self._key(shard.cut, i[0]), at)
            ]
            return when(exists, value, -1)

        return self._build.map([self._whole[self._axis], 4], entry)

    def _is_here(self, row: Index) -> list[Index]:
        holder = self._place(self._held, row)[0]
        return [holder - self._at, self._at - holder]

    def _place(self, shard: Shard, row: Index) -> tuple[Index, Index]:
        """The device that holds a row under `shard`, and where it does."""
        if isinstance(shard.cut, Routed):
            return self._key(shard.cut, row) // shard.cut.blocks.block, row
        cut = self._blocks(shard)
        holder, within = row % cut.period // cut.block, row % cut.period % cut.block
        length = minimum(cut.period - holder * cut.block, cut.block)
        return holder, row // cut.period * length + within

    def _blocks(self, shard: Shard) -> Cut:
        cut = self._others.local_cut(shard, self._device)
        assert isinstance(cut, Cut)
        return cut

    def _key(self, route: Routed, row: Index) -> Index:
        extent, cuts = self._step.tensor.shape[self._axis], []
        for shard, at in self._others.shards(self._device):
            if shard.axis == self._axis and isinstance(cut := shard.cut, Cut | Segments):
                cuts.append((cut, at, extent))
                extent = cut.local_extent(extent, at)
        for cut, at, extent in reversed(cuts):
            row = cut.to_global(row, at, extent)
        return route.key_at(row, keys_in(self._parts, route, self._device))
