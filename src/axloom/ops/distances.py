"""The p-norm distances between rows with their gradients, and the negative log-likelihood."""

from __future__ import annotations

import math
from collections.abc import Callable

from axloom import costs
from axloom.hardware import CACHE_LINE
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import MAX, MAX_IGNORING_NAN, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, select, when
from axloom.ir.index import Index, ceil_div, hint, minimum
from axloom.ops import require_broadcast, require_one_dtype, require_shape
from axloom.ops.indexing import checked
from axloom.ops.rearranging import broadcast, broadcast_shape, filled
from axloom.ops.reductions import Rows, total
from axloom.ops.scalars import ElementAt, constant_power, scalar, sign, widened


def cdist(build: GraphBuilder, a: Tensor, b: Tensor, order: float) -> Tensor:
    """The distance from each row of `a` to each row of `b`. The batch axes broadcast."""
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    rows = Rows(build, (*batch, a.shape[-2], b.shape[-2], a.shape[-1]), [-1])
    return _distances(rows, order, MAX_IGNORING_NAN, lambda at: _difference(a, b, batch, at))


def cdist_gradient(
    build: GraphBuilder, grad: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor
) -> Tensor:
    """The gradient of `a`, not yet summed over the batch axes along which `a` is broadcast."""
    if 0 in grad.shape:
        return filled(build, a.shape, a.dtype)
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    shape = (*batch, *a.shape[-2:])
    require_broadcast(build, b.shape, (*batch, b.shape[-2], shape[-1]))
    for pairs in (grad, distances):
        require_shape(build, pairs.shape, (*shape[:-1], b.shape[-2]))

    def term(i: Point, r: Point) -> Expr:
        pair = (*i[:-1], *r)
        return _slope(_difference(a, b, batch, (*pair, i[-1])), distances[pair], grad[pair], order)

    return total(build, shape, b.shape[-2:-1], term)


def pdist(build: GraphBuilder, x: Tensor, order: float) -> Tensor:
    """The distance between each pair of rows, in the order (0, 1), (0, 2), ..., (1, 2), ...

    With the rows in a ring, each is compared with the half of them that follow it. That meets each
    pair once, in loops of one length, and the distances are then put in order.
    """
    (count, width), half = x.shape, x.shape[0] // 2
    # Vectors lie across the rows or along them, whichever is longer. Across them, a group of rows
    # meets the same aligned vectors. Those come in blocks, which stay in the L1 cache.
    is_across = hint(width) < hint(half)
    is_large = hint(half) > 2 * costs.COMPARED_ROWS and hint(half * width) > costs.COMPARED_ELEMENTS
    group = CACHE_LINE // x.dtype.itemsize if is_across else 1
    block = costs.COMPARED_ROWS if is_across or is_large else half + 1
    groups, blocks = ceil_div(count, group), ceil_div(half + group, block)
    # Columns that lie an odd number of cache lines apart use all the sets of the cache.
    lines = ceil_div(groups * group + blocks * block, group) // 2 * 2 + 1
    ring = _ring(build, x, lines * group, is_across)

    def difference(at: Point) -> Expr:
        number, outer, member, inner, column = at
        start = number * group
        return ring[start + member, column] - ring[start + outer * block + inner, column]

    pairs = Rows(build, (groups, blocks, group, block, width), [-1])
    apart = _distances(pairs, order, MAX, difference)

    def first_row(i: Point) -> Expr:
        """Inverts `_pairs_before`, half a pair further on so that rounding cannot matter."""
        top = scalar(count, DType.FLOAT64) - 0.5
        return (top - call("sqrt", top * top - scalar(2 * i[0] + 1, DType.FLOAT64))).to(DType.INT64)

    def distance(i: Point) -> Expr:
        first = first_row(i)
        gap = 1 + index_value(i[0]) - _pairs_before(first, count)
        is_ahead = gap <= index_value(half)
        row = checked(select(is_ahead, first, first + gap), count)
        other = row % group + checked(select(is_ahead, gap, index_value(count) - gap), half + 1)
        return gather(apart, (row // group, other // block, row % group, other % block))

    return build.map([count * (count - 1) // 2], distance)


def _ring(build: GraphBuilder, x: Tensor, length: Index, is_transposed: bool) -> Tensor:
    """`length` rows: those of `x` twice over, and then copies of the last."""
    count, width = x.shape
    rows = build.pin(x, (1, count)) if is_transposed else x

    def element(i: Point) -> Expr:
        return when([count - 1 - i[0]], rows[i], rows[minimum(i[0] - count, count - 1), i[1]])

    return build.pin(build.map((length, width), element), (1, length) if is_transposed else None)


def pdist_gradient(
    build: GraphBuilder, grad: Tensor, x: Tensor, order: float, distances: Tensor
) -> Tensor:
    if 0 in grad.shape:
        return filled(build, x.shape, x.dtype)
    require_shape(build, grad.shape, distances.shape)

    def as_square(value: Callable[[Expr, Expr], Expr]) -> Tensor:
        """A function of each pair's distance and gradient, found once for all the columns."""

        def element(i: Point) -> Expr:
            own, other = map(index_value, i)
            first, second = call("min", own, other), call("max", own, other)
            number = _pairs_before(first, x.shape[0]) + second - first - 1
            pair = [checked(select(own.eq(other), 0, number), grad.shape[0])]
            return select(own.eq(other), 0, value(gather(distances, pair), gather(grad, pair)))

        return build.map(x.shape[:1] * 2, element)

    if order == 2:  # No root of a sum of squares has an infinite reciprocal, unless it is zero.
        weights = as_square(lambda distance, grad: select(distance.eq(0), 0, grad))
        lengths = as_square(lambda distance, _: select(distance.eq(0), 0, 1 / distance))
    else:
        weights, lengths = as_square(lambda _, grad: grad), as_square(lambda distance, _: distance)

    def term(i: Point, r: Point) -> Expr:
        gap, weight, length = x[i] - x[r[0], i[1]], weights[i[0], r[0]], lengths[i[0], r[0]]
        return weight * gap * length if order == 2 else _slope(gap, length, weight, order)

    return total(build, x.shape, x.shape[:1], term)


def _distances(rows: Rows, order: float, largest: Combiner, gap: ElementAt) -> Tensor:
    if order == 0:  # A NaN reaches the result here, whereas a norm would count it.
        return rows.fold(SUM, lambda at: call("min", call("ceil", abs(gap(at))), 1))
    if math.isinf(order):
        return rows.each(rows.fold(largest, lambda at: abs(gap(at))), lambda x: call("max", x, 0))
    return rows.norm(order, gap)


def _slope(gap: Expr, distance: Expr, grad: Expr, order: float) -> Expr:
    """What a pair adds to the gradient of its first row, in a column where they differ by `gap`."""
    if order == 0:
        return const(0, gap.dtype)
    if order == 1:
        return grad * sign(gap)
    if math.isinf(order):
        return grad * sign(gap) * (1 - call("min", call("ceil", abs(abs(gap) - distance)), 1))
    if order == 2:
        return select(distance.eq(0), 0, grad * gap / distance)
    ratio = constant_power(abs(gap) / distance, order - 1)
    flat = distance.eq(0) | gap.eq(0) if order < 1 else distance.eq(0)
    return select(flat, 0, sign(gap) * ratio * grad)


def _difference(a: Tensor, b: Tensor, batch: Point, at: Point) -> Expr:
    """`at` is the batch's axes, a row of `a`, a row of `b` and a column."""
    *n, i, j, k = at
    left, right = (broadcast(x, (*n, row, k), batch + x.shape[-2:]) for x, row in ((a, i), (b, j)))
    return left - right


def _pairs_before(row: Expr, count: Index) -> Expr:
    """How many pairs have a first row before `row`."""
    return call("shift_right", row * (index_value(2 * count - 1) - row), 1)


def negative_log_likelihood(
    build: GraphBuilder, x: Tensor, target: Tensor, weight: Tensor | None, ignored: Index
) -> tuple[ElementAt, ElementAt]:
    """The loss and the weight at each point of `target`, for the caller to reduce.

    `x` holds log-probabilities, with the classes along axis 1, or along its only axis. Both values
    are zero where the target is `ignored`.
    """
    require_one_dtype(x, weight)
    axis = min(1, len(x.shape) - 1)
    require_shape(build, target.shape, (*x.shape[:axis], *x.shape[axis + 1 :]))
    if weight:
        require_shape(build, weight.shape, [x.shape[axis]])

    def counts(i: Point) -> Expr:
        return target[i].ne(index_value(ignored))

    def label(i: Point) -> Index:
        return checked(select(counts(i), target[i], 0), x.shape[axis])

    def share(i: Point) -> Expr:
        full = widened(gather(weight, [label(i)])) if weight else const(1, x.dtype.computed_as)
        return select(counts(i), full, 0)

    def loss(i: Point) -> Expr:
        picked = -widened(gather(x, (*i[:axis], label(i), *i[axis:])))
        return select(counts(i), picked * share(i) if weight else picked, 0)

    return loss, share
