"""Sums, means and maxima over bags of a table's rows, and the gradients of table lookups."""

from __future__ import annotations

import math

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import MAX, MIN, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, select, when
from axloom.ir.index import Index
from axloom.ops import require, require_shape
from axloom.ops.elementwise import isnan
from axloom.ops.indexing import checked, elements_at, scatter_sum, slices_at, times_selected
from axloom.ops.rearranging import Selection
from axloom.ops.reductions import total
from axloom.ops.scalars import ElementAt, faulting_if, widened

_INT = DType.INT64


def embedding_gradient(
    build: GraphBuilder,
    grad: Tensor,
    rows: Tensor,
    count: Index,
    padding: Index,
    by_frequency: bool,
) -> Tensor:
    """The gradient of a table of `count` rows. The row `padding` gets none.

    With `by_frequency`, each row's gradient is divided by how often `rows` names it.
    """
    require_shape(build, grad.shape[:-1], rows.shape)
    shape, each_row = (count, grad.shape[-1]), slices_at([count], 0, rows)
    uses = times_selected(build, [count], each_row) if by_frequency else None

    def share(u: Point) -> Expr:
        value = widened(grad[u])
        if uses:
            value = value / gather(uses, each_row.source(u[:-1])).to(value.dtype)
        return select(rows[u[:-1]].to(_INT).eq(index_value(padding)), 0, value)

    return scatter_sum(build, shape, grad.dtype, slices_at(shape, 0, rows), share)


class Bags:
    """A vector of `rows` of a table, cut at `offsets` into `count` bags.

    An *entry* is a position in `rows`. Entries that name the row `padding` do not count. Bags
    differ in length, so each entry is scattered into its bag.
    """

    def __init__(
        self, build: GraphBuilder, rows: Tensor, offsets: Tensor, count: Index, padding: Index = -1
    ) -> None:
        require(len(rows.shape) == len(offsets.shape) == 1, "its indices are no vectors")
        self._build, self._rows, self._padding = build, rows, padding
        self.count, (self.entries,) = count, rows.shape

        def start(u: Point) -> Point:
            offset = offsets[u].to(_INT)
            is_invalid = when([-u[0]], offset.ne(0), offsets[u] < offsets[u[0] - 1])
            return (checked(faulting_if(is_invalid, offset), self.entries + 1),)

        starts = times_selected(build, [self.entries + 1], Selection(offsets.shape, start))
        (self._begun,) = build.scan(starts.shape, 0, SUM, lambda i: [starts[i]])

    def number(self, entry: Index) -> Expr:
        """The number of the entry's bag, or `count` for an entry past a closing offset."""
        return self._begun[entry] - 1

    def sizes(self) -> Tensor:
        return self._fold(SUM, (), lambda _: index_value(1))

    def sums(self, table: Tensor, factors: Tensor | None, sizes: Tensor | None = None) -> Tensor:
        """Each bag's sum of its rows, each times its entry's factor. Given `sizes`, the mean."""
        width = table.shape[1:]
        sums = self._fold(SUM, width, lambda u: _weighted(self._value(table, u), factors, u))

        def element(i: Point) -> Expr:
            return sums[i] / call("max", sizes[i[0]], 1).to(sums.dtype) if sizes else sums[i]

        return self._build.map(sums.shape, lambda i: element(i).to(table.dtype))

    def maxima(self, table: Tensor, sizes: Tensor) -> list[Tensor]:
        """Each bag's maximum in each column, and the row that holds it. An empty bag gives zeros.

        The first of equal maxima wins. A NaN wins only as the first entry of its bag.
        """
        firsts = self._fold(MIN, (), lambda u: index_value(u[0]))

        def score(u: Point) -> Expr:
            value = self._value(table, u)
            is_first = gather(firsts, [self._bag(u[0])]).eq(index_value(u[0]))
            for_nan = select(is_first, const(math.inf, value.dtype), -math.inf)
            return select(isnan(value), for_nan, value)

        def candidate(u: Point) -> Expr:
            wins = score(u).eq(gather(peaks, (self._bag(u[0]), u[1])))
            return select(wins, index_value(u[0]), _INT.highest)

        def row(i: Point) -> Expr:
            is_empty = winners[i].eq(_INT.highest)
            winner = checked(select(is_empty, 0, winners[i]), self.entries)
            return select(is_empty, 0, gather(self._rows, [winner]).to(_INT))

        def maximum(i: Point) -> Expr:
            found = gather(table, (checked(best[i], table.shape[0]), i[1]))
            return select(sizes[i[0]] > 0, found, 0)

        peaks = self._fold(MAX, table.shape[1:], score)
        winners = self._fold(MIN, table.shape[1:], candidate)
        best = self._build.map(peaks.shape, row)
        return [self._build.map(peaks.shape, maximum), best]

    def table_gradient(
        self, grad: Tensor, table_rows: Index, factors: Tensor | None, sizes: Tensor | None = None
    ) -> Tensor:
        """The gradient of `sums` with respect to its table."""

        def share(u: Point) -> Expr:
            value = widened(gather(grad, (self._bag(u[0]), u[1])))
            if sizes:
                value = value / gather(sizes, [self._bag(u[0])]).to(value.dtype)
            return select(self._counts(u[0]), _weighted(value, factors, u), 0)

        width = grad.shape[1]
        where = Selection((self.entries, width), lambda u: (self._row(u[0], table_rows), u[1]))
        return scatter_sum(self._build, (table_rows, width), grad.dtype, where, share)

    def factor_gradient(self, grad: Tensor, table: Tensor) -> Tensor:
        """The gradient of `sums` with respect to its factors."""
        require_shape(self._build, grad.shape[1:], table.shape[1:])

        def term(i: Point, r: Point) -> Expr:
            return widened(gather(grad, (self._bag(i[0]), *r))) * self._value(table, (*i, *r))

        sums = total(self._build, [self.entries], grad.shape[1:], term)
        return self._build.map(
            sums.shape, lambda i: select(self._counts(i[0]), sums[i], 0).to(grad.dtype)
        )

    def _bag(self, entry: Index) -> Index:
        return checked(call("min", self.number(entry), index_value(self.count - 1)), self.count)

    def _counts(self, entry: Index) -> Expr:
        is_padding = self._rows[entry].to(_INT).eq(index_value(self._padding))
        return (self.number(entry) < index_value(self.count)) & ~is_padding

    def _row(self, entry: Index, table_rows: Index) -> Index:
        return checked(select(self._counts(entry), self._rows[entry], 0), table_rows)

    def _value(self, table: Tensor, at: Point) -> Expr:
        """`at` is an entry and a column."""
        return widened(gather(table, (self._row(at[0], table.shape[0]), at[1])))

    def _fold(self, combiner: Combiner, width: Shape, value: ElementAt) -> Tensor:
        """Reduce `value(entry, *column)` over the entries of each bag."""
        dtype = value((0,) * (1 + len(width))).dtype
        (neutral,) = combiner.start([dtype])

        def update(u: Point) -> tuple[Point, Expr]:
            return (self._bag(u[0]), *u[1:]), select(self._counts(u[0]), value(u), neutral)

        empty = self._build.map((self.count, *width), lambda _: neutral)
        return self._build.scatter(empty, (self.entries, *width), update, combiner)


def bag_maxima_gradient(
    build: GraphBuilder, grad: Tensor, table_rows: Index, best: Tensor, sizes: Tensor
) -> Tensor:
    """The gradient of `Bags.maxima` with respect to its table, from the rows that it returned."""
    require_shape(build, best.shape, grad.shape)
    shape = table_rows, grad.shape[1]
    where = elements_at(shape, 0, best)
    return scatter_sum(
        build, shape, grad.dtype, where, lambda u: select(sizes[u[0]] > 0, grad[u], 0)
    )


def _weighted(value: Expr, factors: Tensor | None, at: Point) -> Expr:
    return value * widened(factors[at[0]]) if factors else value
