"""Sums, extremes and their positions, statistics, norms, running totals and differences."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import fixed, is_host_scalar, size_number
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import common_order, is_row_major, strides_in_order
from axloom.frontend.numpy.operations.elementwise import UFUNCS
from axloom.frontend.numpy.operations.operands import (
    along,
    as_array,
    as_mask,
    axes_of,
    axis_of,
    converted,
    delivered,
    on_axis,
    reader,
    scalar_element,
    with_axis,
)
from axloom.frontend.numpy.operations.registry import expect, lowers, lowers_each, ufunc_method
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.builder import Point
from axloom.ir.combiners import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Combiner, for_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, select
from axloom.ops import require
from axloom.ops.rearranging import replaced
from axloom.ops.reductions import Rows
from axloom.ops.scalars import widened

_COMBINERS = {"add": SUM, "multiply": PRODUCT, "maximum": MAX, "minimum": MIN}
_ON_BOOLS = {"logical_or": MAX, "bitwise_or": MAX, "logical_and": MIN, "bitwise_and": MIN}


def combiner_of(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Combiner:
    names = _COMBINERS | _ON_BOOLS if dtype == np.bool_ else _COMBINERS
    table = {getattr(np, name): combiner for name, combiner in names.items()}
    require(ufunc in table, f"there is no native fold by {ufunc.__name__}")
    return for_dtype(table[ufunc], ir_dtype(dtype))


def folded_dtype(ufunc: np.ufunc, x: Any, dtype: Any = None) -> np.dtype[Any]:
    return np.asarray(ufunc.reduce(np.ones(1, x.dtype), dtype=dtype)).dtype


def as_result(x: Tracer, rows: Rows, statistic: Tensor, dtype: Any, keepdims: Any) -> Tracer:
    """A statistic of the rows of `x`, laid out in memory with its axes ordered as in `x`."""
    statistic = rows.result(statistic, ir_dtype(dtype), bool(keepdims))
    axes, shape = range(x.ndim) if keepdims else rows.kept, statistic.shape
    result = Tracer.fresh(x.owner, statistic, [] if is_row_major(x.extents, x.steps) else None)
    order = common_order(len(shape), [(shape, [x.steps[k] for k in axes])])
    result.steps = result.memory.strides = strides_in_order(shape, order)
    result.memory.is_layout_certain &= x.memory.is_layout_certain or len(shape) < 2
    return result


def rows_along(x: Tracer, axis: Any) -> Rows:
    expect(type(axis) is not list, "an axis is an integer or a tuple", TypeError)
    return Rows(x.owner.build, x.extents, axes_of(axis, x.ndim))


@ufunc_method("reduce")
def reduce(
    ufunc: np.ufunc,
    trace: Trace,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = as_array(trace, array)
    rows, kind = rows_along(x, axis), folded_dtype(ufunc, x, dtype)
    combiner, read = combiner_of(ufunc, kind), reader(x, kind)
    if ufunc.identity is None and initial is None and (rows.length == 0 or where is not True):
        raise ValueError("the reduction has no identity")
    mask = None if where is True else as_mask(trace, where)
    if mask is not None:
        trace.sizes.require_broadcast(mask.extents, x.extents)

    def term(at: Point) -> Expr:
        value = widened(read(at))
        if mask is None:
            return value
        return select(reader(mask, mask.dtype)(at), value, *combiner.start([value.dtype]))

    folded = rows.fold(combiner, term)
    if initial is not None:
        require(not isinstance(initial, Tracer), "its `initial` is traced")
        start = widened(scalar_element(initial, kind))
        folded = rows.each(folded, lambda value: UFUNCS[ufunc].formula(start, value))
    return delivered(as_result(x, rows, folded, kind, keepdims), out)


@lowers_each({np.sum: np.add, np.prod: np.multiply})
def sum_or_product(
    ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any
) -> Any:
    return reduce(ufunc, trace, a, axis, *args, **options)


@lowers_each({np.max: np.maximum, np.amax: np.maximum, np.any: np.logical_or})
@lowers_each({np.min: np.minimum, np.amin: np.minimum, np.all: np.logical_and})
def extreme(
    ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any
) -> Any:
    """These functions have no `dtype` among their arguments."""
    return reduce(ufunc, trace, a, axis, None, *args, **options)


@lowers_each({np.argmax: ARGMAX, np.argmin: ARGMIN})
def arg_extreme(
    combiner: Combiner,
    trace: Trace,
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: Any = False,
) -> Any:
    x = as_array(trace, a)
    rows = rows_along(x, None if axis is None else axis_of(axis, x.ndim))
    expect(rows.length != 0, "the sequence is empty")
    tensor = converted(x, np.uint8 if x.dtype == bool else x.dtype).tensor
    _, positions = rows.arg_extreme(combiner, tensor)
    return delivered(Tracer.fresh(trace, rows.result(positions, DType.INT64, keepdims), []), out)


@ufunc_method("accumulate")
def accumulate(
    ufunc: np.ufunc, trace: Trace, array: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Any:
    x = as_array(trace, array)
    axis, kind = axis_of(axis, x.ndim), folded_dtype(ufunc, x, dtype)
    require(kind != np.float16, "it rounds to float16 after each step")
    read = reader(x, kind)
    (totals,) = trace.build.scan(x.extents, axis, combiner_of(ufunc, kind), lambda i: [read(i)])
    return delivered(Tracer.fresh(trace, totals, [x]), out)


@lowers_each({np.cumsum: np.add, np.cumprod: np.multiply})
def running(
    ufunc: np.ufunc, trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any
) -> Any:
    return accumulate(ufunc, trace, *with_axis(trace, a, axis), *args, **options)


@lowers(np.count_nonzero)
def count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return reduce(np.add, trace, converted(as_array(trace, a), bool), axis, keepdims=keepdims)


@lowers(np.ptp)
def peak_to_peak(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@lowers(np.trace)
def diagonal_sum(
    trace: Trace, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _in_floats(trace: Trace, a: Any, dtype: Any = None) -> Any:
    x = as_array(trace, a)
    dtype = np.dtype((x.dtype if x.dtype.kind == "f" else float) if dtype is None else dtype)
    require(dtype.kind == "f", "it rounds to an integer on the way")
    return converted(x, dtype)


@lowers(np.mean)
def mean(
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    x = _in_floats(trace, a, dtype)
    wide = ir_dtype(x.dtype).computed_as
    if where is not True:
        mask = np.broadcast_to(as_array(trace, where), x.shape)
        total = x.sum(axis, wide.numpy, keepdims=keepdims, where=mask)
        return delivered(converted(total / mask.sum(axis, keepdims=keepdims), x.dtype), out)
    rows, tensor = rows_along(x, axis), x.tensor
    means = rows.mean(lambda at: tensor[at].to(wide))
    return delivered(as_result(x, rows, means, x.dtype, keepdims), out)


def _centred(trace: Trace, x: Any, axis: Any, where: Any = True) -> Any:
    """`x` less its mean. The second mean removes the first one's rounding error."""
    nearly = x - mean(trace, x, axis, keepdims=True, where=where)
    return nearly - mean(trace, nearly, axis, keepdims=True, where=where)


@lowers_each({np.var: False, np.std: True})
def variance_or_deviation(
    is_root: bool,
    trace: Trace,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    x = _in_floats(trace, a, dtype)
    lost = ddof if correction is None else correction
    if where is not True:
        require(x.dtype != np.float16, "it rounds to float16 after each step")
        mask = np.broadcast_to(as_array(trace, where), x.shape)
        centred = _centred(trace, x, axis, mask)
        count = np.maximum(mask.sum(axis, keepdims=keepdims) - lost, 0)
        total = (centred * centred).sum(axis, keepdims=keepdims, where=mask)
        variance: Any = converted(total / count, x.dtype)
        return delivered(np.sqrt(variance) if is_root else variance, out)
    rows = rows_along(x, axis)
    _, spread = rows.moments(x.tensor, int(lost) if lost % 1 == 0 else float(lost))
    if is_root:
        spread = rows.each(spread, lambda value: call("sqrt", value))
    return delivered(as_result(x, rows, spread, x.dtype, keepdims), out)


@lowers(np.average)
def average(
    trace: Trace, a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False
) -> Any:
    if weights is None:
        return mean(trace, a, axis, keepdims=keepdims)
    x: Any = as_array(trace, a)
    given: Any = as_array(trace, weights)
    if not trace.sizes.same_shape(x.extents, given.extents):
        require(given.ndim == 1 and isinstance(axis, int), "its weights span several axes")
        require(trace.sizes.equal(given.extents[0], x.extents[axis]), "its weights do not fit")
        given = on_axis(given, axis % x.ndim, x.ndim)
    dtype = np.result_type(x.dtype, given.dtype, *([] if x.dtype.kind == "f" else [float]))
    scale = given.sum(axis, dtype, keepdims=keepdims)
    # NumPy raises for weights that sum to zero, so such a call faults and is left to it.
    scale = scale[None][(scale == 0).any().astype(np.intp)]
    return np.multiply(x, given, dtype=dtype).sum(axis, keepdims=keepdims) / scale


@lowers_each({np.nansum: np.add, np.nanprod: np.multiply})
def total_of_numbers(ufunc: np.ufunc, trace: Trace, a: Any, *args: Any, **options: Any) -> Any:
    numbers = np.where(np.isnan(a), a.dtype.type(ufunc.identity), a)
    return sum_or_product(ufunc, trace, numbers, *args, **options)


@lowers(np.nanmean)
def nanmean(
    trace: Trace, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False
) -> Any:
    return mean(trace, a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


@lowers_each({np.nanmax: np.max, np.nanmin: np.min})
def extreme_of_numbers(
    plain: Any, trace: Trace, a: Any, axis: Any = None, *, keepdims: Any = False
) -> Any:
    if a.dtype.kind != "f":
        return plain(a, axis, keepdims=keepdims)
    rows = rows_along(a, axis)
    expect(rows.length != 0, "the reduction has no identity")
    best = rows.extreme_of_numbers(MAX if plain is np.max else MIN, a.tensor)
    return as_result(a, rows, best, a.dtype, keepdims)


@lowers(np.linalg.norm)
def norm(trace: Trace, x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x, order = _in_floats(trace, x), fixed(ord)
    axes = axes_of(axis, x.ndim)
    if len(axes) == 1 or (order is None and axis is None):
        order = 2 if order is None else order
        return vector_norm(trace, x, axis=axes, keepdims=keepdims, ord=order)
    expect(len(axes) == 2, "Improper number of dimensions to norm.")
    if order in (None, "fro", "f"):
        return vector_norm(trace, x, axis=axes, keepdims=keepdims)
    require(order in (1, -1, math.inf, -math.inf), "it needs singular values")
    sums = abs(x).sum(axes[0] if abs(order) == 1 else axes[1], keepdims=True)
    return (np.max if order > 0 else np.min)(sums, axes, keepdims=keepdims)


@lowers(np.linalg.vector_norm)
def vector_norm(
    trace: Trace, x: Any, *, axis: Any = None, keepdims: bool = False, ord: Any = 2
) -> Any:
    x, order = _in_floats(trace, x), fixed(ord)
    expect(not isinstance(order, str), "Invalid norm order for vectors")
    if order == 2:
        return np.sqrt((x * x).sum(axis, keepdims=keepdims))
    if order == 0:
        return (x != 0).sum(axis, x.dtype, keepdims=keepdims)
    if math.isinf(order):
        return (np.max if order > 0 else np.min)(abs(x), axis, keepdims=keepdims)
    return (abs(x) ** float(order)).sum(axis, keepdims=keepdims) ** (1 / float(order))


@lowers(np.cov)
def cov(
    trace: Trace,
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    def variables(value: Any) -> Any:
        x = _in_floats(trace, value, float if dtype is None else dtype)
        expect(x.ndim <= 2, "it has more than 2 dimensions")
        require(0 not in x.extents, "it is given no data")
        require(rowvar or x.ndim < 2 or x.extents[0] != 1, "NumPy's versions differ on one row")
        return np.atleast_2d(x) if rowvar or x.ndim < 2 else x.T

    x: Any = variables(m) if y is None else np.concatenate([variables(m), variables(y)])
    lost = int(not bias) if ddof is None else fixed(ddof)
    has_enough = type(lost) is int and trace.sizes.at_most(lost + 1, x.extents[1])
    require(has_enough, "it has too few samples")
    centred = _centred(trace, x, 1)
    return np.squeeze(centred @ centred.T / size_number(trace, x.extents[1] - lost))


@lowers(np.corrcoef)
def corrcoef(trace: Trace, x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    covariance = cov(trace, x, y, rowvar, dtype=dtype)
    if covariance.ndim == 0:
        return covariance / covariance
    deviations = np.sqrt(np.diagonal(covariance))
    return np.clip(covariance / deviations[:, None] / deviations, -1, 1)


@lowers(np.diff)
def diff(
    trace: Trace, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    if n == 0:
        return a
    x: Any = as_array(trace, a)
    expect(n >= 0, "order must be non-negative")
    axis = axis_of(axis, x.ndim)
    if prepend is not None or append is not None:
        parts: list[Any] = [as_array(trace, p) for p in (prepend, x, append) if p is not None]
        thin = replaced(x.shape, axis, 1)
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, thin) for p in parts], axis)
    subtract = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n):
        x = subtract(along(x, axis, 1, None), along(x, axis, None, -1))
    return x


@lowers(np.gradient)
def gradient(trace: Trace, f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = _in_floats(trace, f)
    axes = axes_of(axis, x.ndim)
    require(edge_order == 1 and all(map(is_host_scalar, spacings)), "its spacing is not uniform")
    steps = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    slopes = []
    for dim, step in zip(axes, steps, strict=True):
        expect(x.shape[dim] >= 2, "the axis is too short")
        first = (along(x, dim, 1, 2) - along(x, dim, 0, 1)) / step
        middle = (along(x, dim, 2, None) - along(x, dim, None, -2)) / (2.0 * step)
        last = (along(x, dim, -1, None) - along(x, dim, -2, -1)) / step
        slopes.append(np.concatenate([first, middle, last], dim, dtype=x.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@lowers(np.trapezoid)
def trapezoid(trace: Trace, y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = as_array(trace, y)
    dim = axis_of(axis, heights.ndim)
    if x is not None:
        points = as_array(trace, x)
        dx = diff(trace, points, axis=0 if points.ndim == 1 else axis)
        dx = on_axis(dx, dim, heights.ndim) if points.ndim == 1 else dx
    return (dx * (along(heights, dim, 1, None) + along(heights, dim, None, -1)) / 2.0).sum(axis)
