"""Sums, means and maxima over bags of a table's rows, and the gradients of table lookups."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import ARGMAX, MAX_IGNORING_NAN, MIN, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, select, when
from axloom.ir.index import Index, is_nonnegative
from axloom.ops import require, require_shape
from axloom.ops.elementwise import isnan
from axloom.ops.indexing import (
    checked,
    elements_at,
    position_dtype,
    scatter_sum,
    slices_at,
    times_selected,
)
from axloom.ops.rearranging import Selection
from axloom.ops.reductions import fold, total
from axloom.ops.scalars import faulting_if, widened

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
    differ in length, so a sum over a bag is a ragged reduction.
    """

    def __init__(
        self, build: GraphBuilder, rows: Tensor, offsets: Tensor, count: Index, padding: Index = -1
    ) -> None:
        require(len(rows.shape) == len(offsets.shape) == 1, "its indices are no vectors")
        self._build, self._rows, self._padding = build, rows, padding
        self.count, (self.entries,) = count, rows.shape

        def offset(bag: Index) -> Expr:
            is_given = [offsets.shape[0] - 1 - bag]
            return when(is_given, offsets[bag].to(_INT), index_value(self.entries))

        def border(i: Point) -> Expr:
            is_invalid = when([-i[0]], offset(*i).ne(0), offset(*i) < offset(i[0] - 1))
            return faulting_if(is_invalid, offset(*i))

        self._borders = build.map([count + 1], border)

    def number(self, entry: Index) -> Expr:
        """The number of the entry's bag, or `count` for an entry past a closing offset."""
        return self._begun[entry] - 1

    def sizes(self) -> Tensor:
        if self._has_padding:
            return self._fold(SUM, (), lambda _: [index_value(1)])[0]
        borders = self._borders
        return self._build.map([self.count], lambda i: borders[i[0] + 1] - borders[i])

    def sums(self, table: Tensor, factors: Tensor | None, sizes: Tensor | None = None) -> Tensor:
        """Each bag's sum of its rows, each times its entry's factor. Given `sizes`, the mean."""

        def term(at: Point) -> list[Expr]:
            return [_weighted(self._value(table, at[1:], self._is_kept(at[1])), factors, at[1:])]

        (sums,) = self._fold(SUM, table.shape[1:], term)
        return self._build.map(sums.shape, lambda i: _mean(sums[i], sizes, i).to(table.dtype))

    def maxima(self, table: Tensor, sizes: Tensor) -> list[Tensor]:
        """Each bag's maximum in each column, and the row that holds it. An empty bag gives zeros.

        The first of equal maxima wins. A NaN wins only as the first entry of its bag.
        """
        (firsts,) = self._fold(MIN, (), lambda at: [index_value(at[1])])
        dtype = position_dtype(self.entries + 1)

        def value(at: Point) -> Expr:
            return self._value(table, at[1:], self._is_kept(at[1]))

        def score(at: Point) -> list[Expr]:
            is_first = firsts[at[0]].eq(index_value(at[1]))
            for_nan = select(is_first, const(math.inf, value(at).dtype), -math.inf)
            return [select(isnan(value(at)), for_nan, value(at)), index_value(at[1]).to(dtype)]

        def row(i: Point) -> Expr:
            is_empty = winners[i].eq(dtype.highest)
            winner = checked(select(is_empty, 0, winners[i]), self.entries)
            return select(is_empty, 0, gather(self._rows, [winner]).to(_INT))

        def maximum(i: Point) -> Expr:
            first = checked(select(sizes[i[0]] > 0, firsts[i[0]], 0), self.entries)
            leading = self._value(table, (first, i[1]), sizes[i[0]] > 0)
            found = select(isnan(leading), leading, peaks[i])
            return select(sizes[i[0]] > 0, found, 0).to(table.dtype)

        # The rows have a reduction of their own, so that inference does not pay for them.
        (peaks,) = self._fold(MAX_IGNORING_NAN, table.shape[1:], lambda at: [value(at)])
        _, winners = self._fold(ARGMAX, table.shape[1:], score)
        return [self._build.map(peaks.shape, maximum), self._build.map(peaks.shape, row)]

    def table_gradient(
        self, grad: Tensor, table_rows: Index, factors: Tensor | None, sizes: Tensor | None = None
    ) -> Tensor:
        """The gradient of `sums` with respect to its table."""

        shares = self._build.map(grad.shape, lambda i: _mean(widened(grad[i]), sizes, i))

        def share(u: Point) -> Expr:
            value = gather(shares, (self._bag(u[0]), u[1]))
            return select(self._counts(u[0]), _weighted(value, factors, u), 0)

        def element(u: Point) -> Point:
            return self._row(u[0], table_rows, self._counts(u[0])), u[1]

        width = grad.shape[1]
        where = Selection((self.entries, width), element)
        return scatter_sum(self._build, (table_rows, width), grad.dtype, where, share)

    def factor_gradient(self, grad: Tensor, table: Tensor) -> Tensor:
        """The gradient of `sums` with respect to its factors."""
        require_shape(self._build, grad.shape[1:], table.shape[1:])

        def term(i: Point, r: Point) -> Expr:
            value = self._value(table, (*i, *r), self._counts(*i))
            return widened(gather(grad, (self._bag(*i), *r))) * value

        sums = total(self._build, [self.entries], grad.shape[1:], term)
        return self._build.map(
            sums.shape, lambda i: select(self._counts(i[0]), sums[i], 0).to(grad.dtype)
        )

    def _bag(self, entry: Index) -> Index:
        return checked(call("min", self.number(entry), index_value(self.count - 1)), self.count)

    @cached_property
    def _begun(self) -> Tensor:
        """For each entry, how many bags begin there or before."""
        borders = Selection(self._borders.shape, lambda u: (self._border(*u),))
        starts = times_selected(self._build, [self.entries + 1], borders)
        return self._build.scan(starts.shape, 0, SUM, lambda i: [starts[i]])[0]

    def _border(self, bag: Index) -> Index:
        return checked(self._borders[bag], self.entries + 1)

    @property
    def _has_padding(self) -> bool:
        return not is_nonnegative(-1 - self._padding)

    def _is_kept(self, entry: Index) -> Expr:
        if not self._has_padding:
            return const(True, DType.BOOL)
        return self._rows[entry].to(_INT).ne(index_value(self._padding))

    def _counts(self, entry: Index) -> Expr:
        return (self.number(entry) < index_value(self.count)) & self._is_kept(entry)

    def _row(self, entry: Index, table_rows: Index, counts: Expr) -> Index:
        """The row of an entry that does not count is not checked."""
        return checked(select(counts, self._rows[entry], 0), table_rows)

    def _value(self, table: Tensor, at: Point, counts: Expr) -> Expr:
        """`at` is an entry and a column."""
        return widened(gather(table, (self._row(at[0], table.shape[0], counts), at[1])))

    def _fold(
        self, combiner: Combiner, width: Shape, state: Callable[[Point], Sequence[Expr]]
    ) -> tuple[Tensor, ...]:
        """Reduce `state((bag, entry, *column))` over the entries of each bag."""

        def terms(i: Point, r: Point) -> list[Expr]:
            entry = self._border(i[0]) + r[0]
            values, exists = state((i[0], entry, *i[1:])), [self._border(i[0] + 1) - 1 - entry]
            pairs = zip(values, combiner.start([value.dtype for value in values]))
            return [when(exists, select(self._is_kept(entry), v, none), none) for v, none in pairs]

        return fold(self._build, (self.count, *width), [self.entries], combiner, terms)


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


def _mean(value: Expr, sizes: Tensor | None, at: Point) -> Expr:
    return value / call("max", sizes[at[0]], 1).to(value.dtype) if sizes else value
