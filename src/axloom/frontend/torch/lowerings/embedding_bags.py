"""Sums, means and maxima over bags of a table's rows, and their gradients.

Bags differ in length, so each *entry* of the list of rows is scattered into its bag.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from axloom.frontend.torch.lowerings.indexing import checked, insisting
from axloom.frontend.torch.lowerings.operands import require_one_dtype
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.lowerings.scattering import summed_into_zeros
from axloom.ir.builder import Point, Shape
from axloom.ir.combiners import MAX, MIN, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, select, when
from axloom.ir.index import Index, hint
from axloom.ops import require
from axloom.ops.elementwise import isnan
from axloom.ops.reductions import total
from axloom.ops.scalars import scalar, widened

_SUM, _MEAN, _MAX = range(3)
_INT = DType.INT64


class _Bags:
    def __init__(
        self, site: Site, rows: Tensor, offsets: Tensor, count: Index, padding: Index
    ) -> None:
        require(len(rows.shape) == len(offsets.shape) == 1, "its indices are no vectors")
        self._build, self._rows, self._padding = site.build, rows, padding
        self.count, (self.entries,) = count, rows.shape

        def start(u: Point) -> tuple[Point, Expr]:
            offset = offsets[u].to(_INT)
            offset = insisting(when([-u[0]], offset.eq(0), offsets[u] >= offsets[u[0] - 1]), offset)
            return (checked(offset, self.entries + 1),), index_value(1)

        starts = summed_into_zeros(site, [self.entries + 1], _INT, offsets.shape, start)
        (self._begun,) = site.build.scan(starts.shape, 0, SUM, lambda i: [starts[i]])

    def number(self, entry: Index) -> Expr:
        """That of its bag. It is `count` for an entry past a closing offset."""
        return self._begun[entry] - 1

    def bag(self, entry: Index) -> Index:
        return checked(call("min", self.number(entry), index_value(self.count - 1)), self.count)

    def counts(self, entry: Index) -> Expr:
        is_padding = self._rows[entry].to(_INT).eq(index_value(self._padding))
        return (self.number(entry) < index_value(self.count)) & ~is_padding

    def row(self, entry: Index, table_rows: Index) -> Index:
        return checked(select(self.counts(entry), self._rows[entry], 0), table_rows)

    def fold(self, combiner: Combiner, width: Shape, value: Callable[[Point], Expr]) -> Tensor:
        """Over each bag, of `value(entry, *column)`."""
        (neutral,) = combiner.start([value((0,) * (1 + len(width))).dtype])

        def update(u: Point) -> tuple[Point, Expr]:
            return (self.bag(u[0]), *u[1:]), select(self.counts(u[0]), value(u), neutral)

        empty = self._build.map((self.count, *width), lambda _: neutral)
        return self._build.scatter(empty, (self.entries, *width), update, combiner)

    def sizes(self) -> Tensor:
        return self.fold(SUM, (), lambda _: index_value(1))


def _rows_of_maxima(
    site: Site, bags: _Bags, rows: Tensor, value: Callable[[Point], Expr]
) -> Tensor:
    """The first of equal maxima wins. As in eager, a NaN does so only as its bag's first entry."""
    width = site.shape[1:]
    firsts = bags.fold(MIN, (), lambda u: index_value(u[0]))

    def score(u: Point) -> Expr:
        is_first = gather(firsts, [bags.bag(u[0])]).eq(index_value(u[0]))
        return select(
            isnan(value(u)), select(is_first, const(math.inf, dtype), -math.inf), value(u)
        )

    def candidate(u: Point) -> Expr:
        wins = score(u).eq(gather(peaks, (bags.bag(u[0]), u[1])))
        return select(wins, index_value(u[0]), _INT.highest)

    def row(i: Point) -> Expr:
        is_empty = winners[i].eq(_INT.highest)
        winner = checked(select(is_empty, 0, winners[i]), bags.entries)
        return select(is_empty, 0, gather(rows, [winner]).to(_INT))

    dtype = site.dtype.computed_as
    peaks = bags.fold(MAX, width, score)
    winners = bags.fold(MIN, width, candidate)
    return site.build.map(site.shape, row)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(
    site: Site,
    table: Tensor,
    rows: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    closing_offset: bool,
    padding: Index,
) -> list[Tensor]:
    """The result, and for its gradient each entry's bag, each bag's size and the maxima's rows."""
    require_one_dtype(table, factors)
    require(len(table.shape) == 2 and mode in (_SUM, _MEAN, _MAX), "its arguments are unusual")
    results = [site.result(lambda _: index_value(0), number) for number in range(4)]
    if 0 in (*rows.shape, site.shape[0]):
        return results
    bags = _Bags(site, rows, offsets, site.shape[0], padding)
    sizes = bags.sizes()

    def value(u: Point) -> Expr:
        found = widened(gather(table, (bags.row(u[0], table.shape[0]), u[1])))
        return found * widened(factors[u[0]]) if factors else found

    if mode == _MAX:
        best = _rows_of_maxima(site, bags, rows, value)
        results[0] = site.result(
            lambda i: select(
                sizes[i[0]] > 0, gather(table, (checked(best[i], table.shape[0]), i[1])), 0
            )
        )
        results[3] = site.result(lambda i: best[i], 3)
    else:
        sums = bags.fold(SUM, site.shape[1:], value)
        results[0] = site.result(
            lambda i: (
                sums[i] / call("max", sizes[i[0]], 1).to(sums.dtype) if mode == _MEAN else sums[i]
            )
        )
    if 0 not in site.results[1].shape:
        results[1] = site.result(lambda i: bags.number(i[0]), 1)
    # Eager leaves the sizes of a sum's bags at zero, and repeats a mean's as its last result.
    for number in {_SUM: (), _MEAN: (2, 3), _MAX: (2,)}[mode]:
        results[number] = site.result(lambda i: when([bags.count - 1 - i[0]], sizes[i], 0), number)
    return results


@lowers(aten._embedding_bag_backward.default)
def embedding_bag_backward(
    site: Site,
    grad: Tensor,
    rows: Tensor,
    offsets: Tensor,
    numbers: Tensor,
    sizes: Tensor,
    best: Tensor,
    table_rows: Index,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: Index,
) -> Tensor:
    require(not by_frequency and not sparse, "it is sparse or scales by frequency")
    if 0 in (*rows.shape, *grad.shape):
        return site.result(lambda _: scalar(0, site.dtype))
    require(mode == _SUM or hint(sizes.size) >= hint(grad.shape[0]), "a bag lacks its size")
    if factors:
        site.require_shape(factors.shape, rows.shape)
    if mode == _MAX:
        site.require_shape(best.shape, grad.shape)

        def to_maximum(u: Point) -> tuple[Point, Expr]:
            return (checked(best[u], table_rows), u[1]), select(sizes[u[0]] > 0, grad[u], 0)

        return summed_into_zeros(site, site.shape, site.dtype, grad.shape, to_maximum)
    bags = _Bags(site, rows, offsets, grad.shape[0], padding)

    def update(u: Point) -> tuple[Point, Expr]:
        value = widened(gather(grad, (bags.bag(u[0]), u[1])))
        if mode == _MEAN:
            value = value / gather(sizes, [bags.bag(u[0])]).to(value.dtype)
        value = value * widened(factors[u[0]]) if factors else value
        return (bags.row(u[0], table_rows), u[1]), select(bags.counts(u[0]), value, 0)

    return summed_into_zeros(site, site.shape, site.dtype, (bags.entries, site.shape[1]), update)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def factors_backward(
    site: Site,
    grad: Tensor,
    table: Tensor,
    rows: Tensor,
    offsets: Tensor,
    numbers: Tensor,
    mode: int,
    padding: Index,
) -> Tensor:
    site.require_shape(grad.shape[1:], table.shape[1:])
    bags = _Bags(site, rows, offsets, grad.shape[0], padding)

    def term(i: Point, r: Point) -> Expr:
        found = gather(table, (bags.row(i[0], table.shape[0]), *r))
        return widened(gather(grad, (bags.bag(i[0]), *r))) * widened(found)

    sums = total(site.build, site.shape, grad.shape[1:], term)
    return site.result(lambda i: select(bags.counts(i[0]), sums[i], 0))
