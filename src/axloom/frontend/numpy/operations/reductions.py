"""Sums, extremes, their positions and running totals."""

from __future__ import annotations

from typing import Any

import numpy as np

from axloom.frontend.formulas import widened
from axloom.frontend.numpy.arrays.layouts import common_order, is_row_major, strides_in_order
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import common_order, is_row_major, strides_in_order
from axloom.frontend.numpy.operations.formulas import UFUNCS
from axloom.frontend.numpy.operations.operands import (
    as_array,
    axes_of,
    axis_of,
    converted,
    delivered,
    reader,
    scalar_element,
)
from axloom.frontend.numpy.operations.registry import lowers, ufunc_method
from axloom.frontend.numpy.trace import Trace, Unsupported, ir_dtype, require
from axloom.frontend.rows import Rows, fold
from axloom.frontend.numpy.recording.failures import require
from axloom.frontend.numpy.recording.trace import Trace, ir_dtype
from axloom.ir.builder import Point
from axloom.ir.combiners import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, index_value, select
from axloom.ir.index import dense_strides, dot
from axloom.ops import Unsupported
from axloom.ops.reductions import Rows, fold
from axloom.ops.scalars import widened

_ON_NUMBERS: dict[Any, Combiner] = {
    np.add: SUM,
    np.multiply: PRODUCT,
    np.maximum: MAX,
    np.minimum: MIN,
}
_ON_BOOLS: dict[Any, Combiner] = {
    **dict.fromkeys((np.add, np.maximum, np.logical_or, np.bitwise_or), MAX),
    **dict.fromkeys((np.multiply, np.minimum, np.logical_and, np.bitwise_and), MIN),
}


def combiner_of(ufunc: np.ufunc, dtype: np.dtype[Any]) -> Combiner:
    table = _ON_BOOLS if dtype == np.bool_ else _ON_NUMBERS
    if ufunc not in table:
        raise Unsupported(f"there is no native fold by {ufunc.__name__}")
    return table[ufunc]


def folded_dtype(ufunc: np.ufunc, x: Any, dtype: Any = None) -> np.dtype[Any]:
    return np.asarray(ufunc.reduce(np.ones(1, x.dtype), dtype=dtype)).dtype


def as_result(x: Tracer, rows: Rows, statistic: Tensor, dtype: Any, keepdims: bool) -> Tracer:
    """A statistic of the rows of `x`, with its axes in the order that they have in `x`."""
    target = ir_dtype(dtype)
    axes = range(x.ndim) if keepdims else rows.kept
    shape = tuple(x.extents[k] if k in rows.kept else 1 for k in axes)
    if (statistic.shape, statistic.dtype) != (shape, target):
        source = statistic
        statistic = x.owner.build.map(shape, lambda i: source[rows.row(i)].to(target))
    result = Tracer.fresh(x.owner, statistic, [] if is_row_major(x.extents, x.steps) else None)
    order = common_order(len(shape), [(shape, [x.steps[k] for k in axes])])
    result.steps = result.memory.strides = strides_in_order(shape, order)
    result.memory.is_layout_certain &= x.memory.is_layout_certain or len(shape) < 2
    return result


def rows_along(x: Tracer, axis: Any) -> Rows:
    if type(axis) is list:
        raise TypeError("an axis is an integer or a tuple")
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
) -> Tracer:
    x = as_array(trace, array)
    rows, kind = rows_along(x, axis), folded_dtype(ufunc, x, dtype)
    combiner, read = combiner_of(ufunc, kind), reader(x, kind)
    if ufunc.identity is None and initial is None and (rows.length == 0 or where is not True):
        raise ValueError("the reduction has no identity")
    mask = None if where is True else as_array(trace, where)
    if mask is not None:
        trace.sizes.require_broadcast(mask.extents, x.extents)
        if mask.dtype != bool:
            raise TypeError("`where` must be boolean")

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
    return delivered(as_result(x, rows, folded, kind, bool(keepdims)), out)


def _reducing(ufunc: np.ufunc, *functions: Any, has_dtype: bool = False) -> None:
    @lowers(*functions)
    def lowering(trace: Trace, a: Any, axis: Any = None, *args: Any, **options: Any) -> Tracer:
        rest: Any = args if has_dtype or not args else (None, *args)
        return reduce(ufunc, trace, a, axis, *rest, **options)


_reducing(np.add, np.sum, has_dtype=True)
_reducing(np.multiply, np.prod, has_dtype=True)
_reducing(np.maximum, np.max, np.amax)
_reducing(np.minimum, np.min, np.amin)
_reducing(np.logical_or, np.any)
_reducing(np.logical_and, np.all)


def _position_of(combiner: Combiner, function: Any) -> None:
    @lowers(function)
    def lowering(
        trace: Trace, a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False
    ) -> Tracer:
        x = as_array(trace, a)
        rows = rows_along(x, None if axis is None else axis_of(axis, x.ndim))
        if rows.length == 0:
            raise ValueError("the sequence is empty")
        tensor = converted(x, np.uint8 if x.dtype == bool else x.dtype).tensor
        # Narrow positions fill as many vector lanes as the values do.
        narrow = trace.sizes.at_most(rows.length, int(DType.INT32.highest) - 1)

        def state(i: Point, r: Point) -> list[Expr]:
            position = index_value(dot(r, dense_strides(rows.inner)))
            value = widened(tensor[rows.point(i, r)])
            return [value, position.to(DType.INT32 if narrow else DType.INT64)]

        _, positions = fold(trace.build, rows.outer, rows.inner, combiner, state)
        result = as_result(x, rows, positions, np.intp, bool(keepdims))
        return delivered(Tracer.fresh(trace, result.tensor, []), out)


_position_of(ARGMAX, np.argmax)
_position_of(ARGMIN, np.argmin)


@ufunc_method("accumulate")
def accumulate(
    ufunc: np.ufunc, trace: Trace, array: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> Tracer:
    x = as_array(trace, array)
    along, kind = axis_of(axis, x.ndim), folded_dtype(ufunc, x, dtype)
    require(kind != np.float16, "it rounds to float16 after each step")
    read = reader(x, kind)
    (totals,) = trace.build.scan(x.extents, along, combiner_of(ufunc, kind), lambda i: [read(i)])
    return delivered(Tracer.fresh(trace, totals, [x]), out)


def _running(ufunc: np.ufunc, function: Any) -> None:
    @lowers(function)
    def lowering(
        trace: Trace, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
    ) -> Tracer:
        x: Any = as_array(trace, a)
        return accumulate(ufunc, trace, x.flatten() if axis is None else x, axis or 0, dtype, out)


_running(np.add, np.cumsum)
_running(np.multiply, np.cumprod)


@lowers(np.count_nonzero)
def count_nonzero(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Tracer:
    return reduce(np.add, trace, converted(as_array(trace, a), bool), axis, keepdims=keepdims)


@lowers(np.ptp)
def peak_to_peak(trace: Trace, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@lowers(np.trace)
def diagonal_sum(
    trace: Trace, a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None
) -> Any:
    return np.diagonal(a, offset, axis1, axis2).sum(-1, dtype)
