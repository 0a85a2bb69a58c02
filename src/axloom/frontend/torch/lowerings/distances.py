"""The p-norm distances between rows, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable

from axloom.frontend.torch.lowerings.indexing import checked
from axloom.frontend.torch.lowerings.operands import broadcast, require_one_dtype
from axloom.frontend.torch.lowerings.pointwise import power_by_number, sign
from axloom.frontend.torch.lowerings.reductions import norms
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.combiners import MAX, MAX_IGNORING_NAN, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, select
from axloom.ir.index import Index
from axloom.ops import Unsupported, require
from axloom.ops.reductions import Rows, total
from axloom.ops.scalars import Scalar, scalar


def _order(order: Scalar, *tensors: Tensor) -> float:
    require_one_dtype(*tensors)
    require(tensors[0].dtype in (DType.FLOAT32, DType.FLOAT64), f"it takes {tensors[0].dtype}")
    if not isinstance(order, int | float) or not order >= 0:
        raise Unsupported("its order is negative or symbolic")
    return order


def _distances(
    site: Site, width: Index, order: float, largest: Combiner, gap: Callable[[Point], Expr]
) -> Tensor:
    """`gap` takes a point of the result followed by a column."""
    rows = Rows(site.build, (*site.shape, width), [len(site.shape)])
    if order == 0:  # Unlike in a norm, a NaN is not counted but passed on.
        return rows.fold(SUM, lambda at: call("min", call("ceil", abs(gap(at))), 1))
    if math.isinf(order):
        return rows.each(rows.fold(largest, lambda at: abs(gap(at))), lambda x: call("max", x, 0))
    return norms(rows, order, gap)


def _slope(gap: Expr, distance: Expr, grad: Expr, order: float) -> Expr:
    """What one pair adds to the gradient of its first row."""
    if order == 0:
        return const(0, gap.dtype)
    if order == 1:
        return grad * sign(gap)
    if math.isinf(order):
        return grad * sign(gap) * (1 - call("min", call("ceil", abs(abs(gap) - distance)), 1))
    if order == 2:
        return select(distance.eq(0), 0, grad * gap / distance)
    ratio = power_by_number(abs(gap) / distance, const(order - 1, gap.dtype))
    flat = distance.eq(0) | gap.eq(0) if order < 1 else distance.eq(0)
    return select(flat, 0, sign(gap) * ratio * grad)


def _gap(a: Tensor, b: Tensor, batch: Point, at: Point) -> Expr:
    """`at` is the batch's axes, a row of `a`, a row of `b` and a column."""
    *n, i, j, k = at
    return broadcast(a, (*n, i, k), (*batch, *a.shape[-2:])) - broadcast(
        b, (*n, j, k), (*batch, *b.shape[-2:])
    )


@lowers(aten._cdist_forward.default)
def cdist(site: Site, a: Tensor, b: Tensor, order: Scalar, compute_mode: int | None) -> Tensor:
    def gap(at: Point) -> Expr:
        return _gap(a, b, site.shape[:-2], at)

    return _distances(site, a.shape[-1], _order(order, a, b), MAX_IGNORING_NAN, gap)


@lowers(aten._cdist_backward.default)
def cdist_backward(
    site: Site, grad: Tensor, a: Tensor, b: Tensor, order: Scalar, distances: Tensor
) -> Tensor:
    if 0 in grad.shape:
        return site.result(lambda _: const(0, site.dtype))
    site.require_broadcast(b.shape, (*site.shape[:-2], b.shape[-2], site.shape[-1]))
    for pairs in (grad, distances):
        site.require_shape(pairs.shape, (*site.shape[:-1], b.shape[-2]))

    def term(i: Point, r: Point) -> Expr:
        pair = (*i[:-1], *r)
        gap = _gap(a, b, site.shape[:-2], (*pair, i[-1]))
        return _slope(gap, distances[pair], grad[pair], _order(order, grad, a, b, distances))

    return total(site.build, site.shape, b.shape[-2:-1], term)


def _pairs_before(row: Expr, count: Index) -> Expr:
    """Pairs are listed by their first row, which is the lesser."""
    return call("shift_right", row * (index_value(2 * count - 1) - row), 1)


@lowers(aten._pdist_forward.default)
def pdist(site: Site, x: Tensor, order: Scalar) -> Tensor:
    count, width = x.shape

    def first_row(i: Point) -> Expr:
        """Inverts `_pairs_before`, half a pair further on so that rounding cannot matter."""
        top = scalar(count, DType.FLOAT64) - 0.5
        return (top - call("sqrt", top * top - scalar(2 * i[0] + 1, DType.FLOAT64))).to(DType.INT64)

    firsts = site.build.map(site.shape, first_row)

    def gap(at: Point) -> Expr:
        first = firsts[at[0]]
        second = first + 1 + index_value(at[0]) - _pairs_before(first, count)
        a, b = (gather(x, (checked(row, count), at[1])) for row in (first, second))
        return a - b

    return _distances(site, width, _order(order, x), MAX, gap)


@lowers(aten._pdist_backward.default)
def pdist_backward(site: Site, grad: Tensor, x: Tensor, order: Scalar, distances: Tensor) -> Tensor:
    if 0 in grad.shape:
        return site.result(lambda _: const(0, site.dtype))
    site.require_shape(grad.shape, distances.shape)

    def term(i: Point, r: Point) -> Expr:
        own, other = index_value(i[0]), index_value(r[0])
        first, second = call("min", own, other), call("max", own, other)
        number = _pairs_before(first, x.shape[0]) + second - first - 1
        pair = [checked(select(own.eq(other), 0, number), grad.shape[0])]
        gap, known = x[i] - x[r[0], i[1]], _order(order, grad, x, distances)
        slope = _slope(gap, gather(distances, pair), gather(grad, pair), known)
        return select(own.eq(other), 0, slope)

    return total(site.build, site.shape, x.shape[:1], term)
