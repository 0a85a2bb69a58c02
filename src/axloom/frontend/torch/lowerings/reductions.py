"""Sums, extremes, statistics, norms and running totals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from axloom.frontend.torch.lowerings.operands import axis_of, rows_of
from axloom.frontend.torch.lowerings.pointwise import power_by_number
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers, prims
from axloom.ir.builder import Point
from axloom.ir.combiners import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Combiner, for_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, select
from axloom.ir.index import dense_strides, dot
from axloom.ops import Unsupported, require
from axloom.ops.elementwise import isinf
from axloom.ops.reductions import Element, Rows, fold
from axloom.ops.scalars import Scalar, widened

Dims: TypeAlias = Sequence[int] | int | None


def as_result(site: Site, rows: Rows, statistic: Tensor, number: int = 0) -> Tensor:
    """`statistic` with the dtype of a result, and its axes of extent 1 under `keepdim`."""
    if (statistic.shape, statistic.dtype) == site.results[number][:2]:
        return statistic
    return site.result(lambda i: statistic[rows.row(i)], number)


def _reduction(site: Site, x: Tensor, dims: Dims, combiner: Combiner, number: int = 0) -> Tensor:
    rows = rows_of(site.build, x.shape, dims)
    folded = rows.fold(for_dtype(combiner, site.dtype), lambda at: widened(x[at].to(site.dtype)))
    return as_result(site, rows, folded, number)


def _extreme(site: Site, x: Tensor, dims: Dims, combiner: Combiner, number: int = 0) -> Tensor:
    require(0 not in x.shape, "it takes the extreme of nothing")
    return _reduction(site, x, dims, combiner, number)


@lowers(aten.sum)
def sum_(site: Site, x: Tensor, dims: Dims = None, *_: bool, dtype: object) -> Tensor:
    return _reduction(site, x, dims, SUM)


@lowers(aten.prod)
def prod(site: Site, x: Tensor, dims: Dims = None, *_: bool, dtype: object) -> Tensor:
    return _reduction(site, x, dims, PRODUCT)


@lowers(aten.amax, aten.max.default)
def amax(site: Site, x: Tensor, dims: Dims = None, *_: bool) -> Tensor:
    return _extreme(site, x, dims, MAX)


@lowers(aten.amin, aten.min.default)
def amin(site: Site, x: Tensor, dims: Dims = None, *_: bool) -> Tensor:
    return _extreme(site, x, dims, MIN)


@lowers(aten.aminmax)
def aminmax(site: Site, x: Tensor, dim: Dims, keepdim: bool) -> list[Tensor]:
    return [_extreme(site, x, dim, MIN), _extreme(site, x, dim, MAX, 1)]


@lowers(aten.any, aten.all)
def any_or_all(site: Site, x: Tensor, dims: Dims = None, *_: bool) -> Tensor:
    if isinstance(dims, Sequence) and not dims:  # Here alone, an empty list means no axis.
        return site.result(lambda i: x[i].to(DType.BOOL))
    rows = rows_of(site.build, x.shape, dims)
    combiner = MAX if site.op.overloadpacket is aten.any else MIN
    return as_result(site, rows, rows.fold(combiner, lambda at: x[at].to(DType.BOOL)))


@lowers(aten.mean)
def mean(site: Site, x: Tensor, dims: Dims = None, *_: bool, dtype: object) -> Tensor:
    rows = rows_of(site.build, x.shape, dims)
    return as_result(site, rows, rows.mean(lambda at: x[at].to(site.dtype.computed_as)))


@lowers(aten.var.correction, aten.var_mean.correction, aten.std.correction)
@lowers(aten.std_mean.correction, prims.var)
def spread(
    site: Site, x: Tensor, dims: Dims, correction: Scalar | None = None, **_: object
) -> list[Tensor]:
    rows = rows_of(site.build, x.shape, dims)
    # As in eager, a CPU takes the squares in float64, where they neither overflow nor vanish.
    squares = DType.FLOAT64 if site.device.type == "cpu" else None
    centre, variance = rows.moments(x, 1 if correction is None else correction, squares)
    if site.op.overloadpacket in (aten.std, aten.std_mean):
        variance = rows.each(variance, lambda value: call("sqrt", value))
    statistics = (variance, centre)[: len(site.results)]
    return [as_result(site, rows, statistic, k) for k, statistic in enumerate(statistics)]


def _with_position(site: Site, x: Tensor, dim: int | None, largest: bool) -> list[Tensor]:
    rows = rows_of(site.build, x.shape, dim)
    require(rows.length != 0, "it takes the extreme of nothing")
    # Narrow positions fill as many vector lanes as the values do.
    narrow = isinstance(rows.length, int) and rows.length < DType.INT32.highest

    def state(i: Point, r: Point) -> list[Expr]:
        position = index_value(dot(r, dense_strides(rows.inner)))
        return [widened(x[rows.point(i, r)]), position.to(DType.INT32 if narrow else DType.INT64)]

    folded = fold(site.build, rows.outer, rows.inner, ARGMAX if largest else ARGMIN, state)
    wanted = folded[-len(site.results) :]
    return [as_result(site, rows, statistic, k) for k, statistic in enumerate(wanted)]


@lowers(aten.argmax, aten.argmin)
def position_of_extreme(site: Site, x: Tensor, dim: int | None, keepdim: bool) -> list[Tensor]:
    require(x.dtype is not DType.BOOL, "its argument is a bool")
    return _with_position(site, x, dim, site.op.overloadpacket is aten.argmax)


@lowers(aten.max.dim, aten.min.dim)
def extreme_and_position(site: Site, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _with_position(site, x, dim, site.op.overloadpacket is aten.max)


@lowers(aten.logsumexp.default)
def logsumexp(site: Site, x: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    rows, dtype = rows_of(site.build, x.shape, dims), site.dtype.computed_as
    peak = rows.fold(MAX, lambda at: x[at].to(dtype))
    shift = rows.each(peak, lambda value: select(isinf(value), 0, value))
    sums = rows.fold(SUM, lambda at: call("exp", x[at].to(dtype) - shift[rows.row(at)]))
    return site.result(lambda i: call("log", sums[rows.row(i)]) + shift[rows.row(i)])


@lowers(aten.linalg_vector_norm)
def vector_norm(
    site: Site, x: Tensor, order: Scalar, dims: Dims, *_: bool, dtype: object
) -> Tensor:
    if not isinstance(order, int | float):
        raise Unsupported("its order is symbolic")
    rows, wide = rows_of(site.build, x.shape, dims), site.dtype.computed_as
    return as_result(site, rows, norms(rows, order, lambda at: x[at].to(wide)))


def norms(rows: Rows, order: float, element: Element) -> Tensor:
    if math.isinf(order):
        return rows.fold(MAX if order > 0 else MIN, lambda at: abs(element(at)))

    def term(at: Point) -> Expr:
        value = element(at)
        if order == 0:
            return value.ne(0).to(value.dtype)
        return power_by_number(value if order == 2 else abs(value), const(order, value.dtype))

    sums = rows.fold(SUM, term)
    if order == 0:
        return sums
    return rows.each(sums, lambda value: power_by_number(value, const(1 / order, value.dtype)))


@lowers(aten.cumsum.default, aten.cumprod.default)
def running(site: Site, x: Tensor, dim: int, dtype: object) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    if not x.shape:
        return site.result(lambda i: x[i])
    combiner = SUM if site.op.overloadpacket is aten.cumsum else PRODUCT
    # Eager keeps a float32 running total in float64, and a long one would drift without it.
    wide = DType.FLOAT64 if site.dtype is DType.FLOAT32 else site.dtype.computed_as
    (totals,) = site.build.scan(x.shape, axis, combiner, lambda i: [x[i].to(site.dtype).to(wide)])
    return totals if wide is site.dtype else site.result(lambda i: totals[i])
