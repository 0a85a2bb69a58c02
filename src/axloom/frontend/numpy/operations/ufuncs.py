"""Calling a ufunc. NumPy chooses the loop, and so every dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import Number, example_of
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.operations.formulas import operation_of
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_mask,
    as_operand,
    converted,
    elementwise,
    write,
    write_where,
)
from axloom.frontend.numpy.operations.registry import lowers, ufunc_method
from axloom.frontend.numpy.trace import Trace, Unsupported, ir_dtype, require
from axloom.frontend.numpy.recording.failures import require
from axloom.frontend.numpy.recording.trace import Trace, ir_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, const, select
from axloom.ops import Unsupported
from axloom.ops.scalars import widened

_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}


def loop_dtypes(
    ufunc: np.ufunc,
    operands: Sequence[Any],
    out: Tracer | None = None,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> tuple[np.dtype[Any], ...]:
    def kind(operand: Any) -> Any:
        if isinstance(operand, Tracer):
            return operand.dtype
        example = example_of(operand)
        return type(example) if type(example) in (int, float, complex) else np.result_type(example)

    given = (*map(kind, operands), None if out is None else out.dtype)
    wanted: Any = {} if dtype is None else {"signature": (None,) * ufunc.nin + (np.dtype(dtype),)}
    return ufunc.resolve_dtypes(given, casting=casting, **wanted)


def choose_loop(
    ufunc: np.ufunc, operands: Sequence[Any], *options: Any
) -> tuple[Callable[..., Expr], list[np.dtype[Any]], np.dtype[Any]]:
    """The scalar formula, the dtypes that its operands take, and that of its result."""
    if (operation := operation_of(ufunc)) is None:
        raise Unsupported("it has no native form")
    *dtypes, result_dtype = loop_dtypes(ufunc, operands, *options)
    formula = operation.formula
    if operation.dtypes:
        require(ir_dtype(dtypes[0]) in operation.dtypes, f"it has no native form for {dtypes[0]}")
    if ufunc in _COMPARISONS and any(map(_may_not_fit, operands, dtypes)):
        dtypes = [
            dtype if dtype == np.uint64 and not _is_int64(operand) else np.dtype(np.int64)
            for operand, dtype in zip(operands, dtypes)
        ]
    if len(set(dtypes)) > 1:
        require(ufunc in _COMPARISONS, "its operands keep different dtypes")
        formula = functools.partial(_across_signs, formula)
    return formula, dtypes, result_dtype


@ufunc_method("__call__")
def apply(
    ufunc: np.ufunc,
    trace: Trace,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Tracer:
    require(operation_of(ufunc), "it has no native form")
    (out,) = out or (None,)
    require(out is None or isinstance(out, Tracer), "its `out` is an array that is not traced")
    operands = [as_operand(trace, value) for value in inputs]
    scalar_formula, dtypes, result_dtype = choose_loop(ufunc, operands, out, dtype, casting)
    target = ir_dtype(result_dtype)

    def formula(*values: Expr) -> Expr:
        return scalar_formula(*map(widened, values)).to(target)

    result = elementwise(trace, formula, operands, dtypes)
    mask = None if where is True else as_mask(trace, where)
    if out is None:
        if mask is None:
            return result
        # The other elements are uninitialised, so any value will do.
        return elementwise(trace, select, [mask, result, 0], [mask.dtype, *[result.dtype] * 2])
    trace.sizes.require_broadcast(result.extents, out.extents)
    if mask is None:
        write(out, converted(result, out.dtype))
    else:
        trace.sizes.require_broadcast(mask.extents, out.extents)
        write_where(out, mask, result)
    written: Tracer = out
    return written


def _is_int64(operand: Any) -> bool:
    return type(example_of(operand)) is int and bool(operand < 2**63)


def _across_signs(compare: Callable[..., Expr], a: Expr, b: Expr) -> Expr:
    """An int64 against a uint64, which no one dtype holds."""
    signs = (x if x.dtype.is_signed else const(0, DType.INT64) for x in (a, b))
    is_negative = (a if a.dtype.is_signed else b) < 0
    return select(is_negative, compare(*signs), compare(a.to(DType.UINT64), b.to(DType.UINT64)))


def _may_not_fit(operand: Any, dtype: np.dtype[Any]) -> bool:
    """A comparison takes a Python integer at its full value."""
    if type(example_of(operand)) is not int or dtype.kind not in "iu" or dtype == np.int64:
        return False
    return isinstance(operand, Number) or not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


@ufunc_method("outer")
def outer(ufunc: np.ufunc, trace: Trace, a: Any, b: Any, **options: Any) -> Tracer:
    a, b = as_array(trace, a), as_array(trace, b)
    return apply(ufunc, trace, a[(..., *[None] * b.ndim)], b, **options)


@lowers(np.divmod)
def divmod_(trace: Trace, a: Any, b: Any) -> tuple[Tracer, Tracer]:
    return apply(np.floor_divide, trace, a, b), apply(np.remainder, trace, a, b)
