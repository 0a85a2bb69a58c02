"""Ufuncs and other elementwise functions, with the formulas that are peculiar to NumPy.

A formula's operands have the dtypes of the inner loop that NumPy itself would choose.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from axloom import costs
from axloom.frontend.numpy.arrays.number import Number, example_of
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_mask,
    as_operand,
    converted,
    delivered,
    elementwise,
    never_scalar,
    promoted,
    write,
    write_where,
)
from axloom.frontend.numpy.operations.registry import expect, lowers, ufunc_method
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, call, const, select
from axloom.ir.index import Index
from axloom.ops import Unsupported, require, scalars
from axloom.ops.elementwise import IN_NUMPY, Operation, isinf
from axloom.ops.scalars import faulting_if, sign, widened


def _dividing(formula: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """An integer divided by zero gives 0."""

    def guarded(a: Expr, b: Expr) -> Expr:
        if a.dtype.is_float or (isinstance(b, Const) and b.value):
            return formula(a, b)
        return select(b.eq(0), 0, formula(a, select(b.eq(0), 1, b)))

    return guarded


def _is_power_of_two(b: Const) -> bool:
    return b.dtype.is_integer and b.value > 0 and int(b.value).bit_count() == 1


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const) and _is_power_of_two(b):
        return call("shift_right", a, int(b.value).bit_length() - 1)
    return scalars.floor_divide(a, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const) and _is_power_of_two(b):
        return a & int(b.value) - 1
    rest = scalars.remainder(a, b)
    return select(rest.eq(0), call("copysign", 0, b), rest) if a.dtype.is_float else rest


def _power(x: Expr, exponent: Expr) -> Expr:
    if not x.dtype.is_float:
        return _integer_power(x, exponent)
    if not isinstance(exponent, Const):
        general = call("pow", x, exponent)
        # NumPy takes a root for one exponent of 0.5, which differs from pow at -0 and -inf.
        return general if exponent.variables else select(exponent.eq(0.5), call("sqrt", x), general)
    count = exponent.value
    if count in (0.5, -1):
        return scalars.constant_power(x, count)
    if float(count).is_integer() and 0 <= count <= costs.LARGEST_UNROLLED_POWER:
        return scalars.repeated_product(x, int(count))
    if count in (1.5, -0.5, -1.5):
        base = select(x.eq(-math.inf) | x.eq(0), abs(x), x)  # pow ignores the sign of these.
        root = call("sqrt", base)
        return root * base if count > 0 else 1 / root if count == -0.5 else 1 / (root * base)
    if count in (-2, -3):
        return scalars.repeated_product(1 / x, int(-count))
    return call("pow", x, exponent)


def _integer_power(x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const):
        expect(exponent.value >= 0, "Integers to negative integer powers are not allowed.")
        return scalars.repeated_product(x, int(exponent.value))
    return faulting_if(exponent < 0, scalars.integer_power(x, exponent))


def checked_exponent(check: Expr) -> Index | None:
    """The exponent, if `check` is an integer power's test of its sign and it is an index."""
    match check:
        case IndexValue(Lookup(value=Call("mul", (Call("cast", (condition,)), _)), extent=2)):
            match condition:
                case Call("lt", (IndexValue(exponent), Const(0))):
                    return exponent
    return None


def _logical(primitive: str) -> Callable[..., Expr]:
    return lambda *values: call(primitive, *(value.to(DType.BOOL) for value in values))


def _cube_root(x: Expr) -> Expr:
    """A rough root in float32, and one step of Newton's method or, for float64, of Halley's."""
    size, factor = abs(x), const(1, x.dtype)
    for bits in (239, 80) if x.dtype is DType.FLOAT64 else ():  # Into the range of float32.
        is_large, is_small = size > 2.0 ** (1.5 * bits), size < 2.0 ** (-1.5 * bits)
        size, factor = (
            value * select(is_large, 2.0**n, select(is_small, const(2.0**-n, x.dtype), 1))
            for value, n in ((size, -3 * bits), (factor, bits))
        )
    rough = call("exp", call("log", size.to(DType.FLOAT32)) * (1 / 3)).to(x.dtype)
    if x.dtype is DType.FLOAT64:
        missing = call("fma", rough * rough, -rough, size)
        root = call("fma", rough, missing / (3 * size - 2 * missing), rough) * factor
    else:
        root = rough - (rough - size / (rough * rough)) * (1 / 3)
    return select(x.eq(0) | isinf(x), x, call("copysign", root, x))


def _logaddexp2(a: Expr, b: Expr) -> Expr:
    general = call("max", a, b) + call("log1p", call("exp2", -abs(a - b))) / math.log(2)
    return select(isinf(a) & a.eq(b), a, general)


_PRIMITIVE_OF = {"subtract": "sub", "divide": "div", "fabs": "abs", "rint": "rint"}

_OWN: dict[np.ufunc, Callable[..., Expr]] = {
    **{getattr(np, name): partial(call, op) for name, op in _PRIMITIVE_OF.items()},
    **{getattr(np, name): partial(scalars.to_whole, name) for name in ("floor", "ceil", "trunc")},
    **{getattr(np, f"logical_{name}"): _logical(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys((np.radians, np.deg2rad), lambda x: x * (math.pi / 180)),
    **dict.fromkeys((np.degrees, np.rad2deg), lambda x: x * (180 / math.pi)),
    **dict.fromkeys((np.positive, np.conjugate), lambda x: x),
    **dict.fromkeys((np.power, np.float_power), _power),
    np.add: scalars.add,
    np.multiply: scalars.mul,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x if x.dtype.is_float else (1 / x.to(DType.FLOAT64)).to(x.dtype),
    np.floor_divide: _dividing(_floor_divide),
    np.remainder: _dividing(_remainder),
    np.fmod: _dividing(partial(call, "remainder")),
    np.absolute: lambda x: x if x.dtype is DType.BOOL else abs(x),
    np.sign: lambda x: select(x.ne(x), x, sign(x)) if x.dtype.is_float else sign(x),
    np.isfinite: lambda x: abs(x) < math.inf if x.dtype.is_float else const(True, DType.BOOL),
    np.logaddexp2: _logaddexp2,
    np.cbrt: _cube_root,
    np.heaviside: lambda x, half: select(x.eq(0), half, select(x.ne(x), x, (x > 0).to(x.dtype))),
}

UFUNCS: dict[np.ufunc, Operation] = {
    **{ufunc: Operation(formula) for ufunc, formula in _OWN.items()},
    **{getattr(np, name): each for name, each in IN_NUMPY.items() if "." not in name},
}


def operation_of(ufunc: np.ufunc) -> Operation | None:
    if getattr(sys.modules.get("scipy.special"), ufunc.__name__, None) is ufunc:
        return IN_NUMPY.get(f"scipy.special.{ufunc.__name__}")
    return UFUNCS.get(ufunc)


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
    if operation.tests and any(map(_may_not_fit, operands, dtypes)):
        dtypes = [
            dtype if dtype == np.uint64 and not _is_int64(operand) else np.dtype(np.int64)
            for operand, dtype in zip(operands, dtypes)
        ]
    if len(set(dtypes)) > 1:
        require(operation.tests, "its operands keep different dtypes")
        formula = partial(_across_signs, formula)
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
) -> Any:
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
    return out


def _is_int64(operand: Any) -> bool:
    return type(example_of(operand)) is int and bool(operand < 2**63)


def _across_signs(compare: Callable[..., Expr], a: Expr, b: Expr) -> Expr:
    """Compare an int64 with a uint64, though no dtype holds the values of both."""
    signs = (x if x.dtype.is_signed else const(0, DType.INT64) for x in (a, b))
    is_negative = (a if a.dtype.is_signed else b) < 0
    return select(is_negative, compare(*signs), compare(a.to(DType.UINT64), b.to(DType.UINT64)))


def _may_not_fit(operand: Any, dtype: np.dtype[Any]) -> bool:
    """Whether a Python integer may be beyond `dtype`. A comparison takes it at its full value."""
    if type(example_of(operand)) is not int or dtype.kind not in "iu" or dtype == np.int64:
        return False
    return isinstance(operand, Number) or not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max


@ufunc_method("outer")
def outer(ufunc: np.ufunc, trace: Trace, a: Any, b: Any, **options: Any) -> Any:
    a, b = as_array(trace, a), as_array(trace, b)
    return apply(ufunc, trace, a[(..., *[None] * b.ndim)], b, **options)


@lowers(np.divmod)
def divmod_(trace: Trace, a: Any, b: Any) -> tuple[Tracer, Tracer]:
    return apply(np.floor_divide, trace, a, b), apply(np.remainder, trace, a, b)


@lowers(np.where)
def where(trace: Trace, condition: Any, *sides: Any) -> Tracer:
    require(sides, "the size of its result depends on data")
    a, b = (as_operand(trace, side) for side in sides)
    dtype = promoted(a, b)
    operands = [as_operand(trace, condition), a, b]
    return never_scalar(elementwise(trace, select, operands, [np.dtype(bool), dtype, dtype]))


@lowers(np.select)
def choose_first(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Tracer:
    choices = [as_operand(trace, choice) for choice in (*choicelist, default)]
    dtype, result = promoted(*choices), choices.pop()
    for condition, choice in list(zip(condlist, choices, strict=True))[::-1]:
        mask = as_mask(trace, condition)
        result = elementwise(trace, select, [mask, choice, result], [mask.dtype, dtype, dtype])
    return never_scalar(result)


@lowers(np.clip, np.ndarray.clip)
def clip(
    trace: Trace,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    x = as_array(trace, a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu":  # A Python integer beyond the dtype's range is no bound.
        limits = np.iinfo(x.dtype)
        low = None if type(example_of(low)) is int and low < limits.min else low
        high = None if type(example_of(high)) is int and high > limits.max else high
    bounds = [as_operand(trace, bound) for bound in (low, high) if bound is not None]
    result: Any = converted(x, promoted(x, *bounds))
    result = result if low is None else np.maximum(result, low)
    result = result if high is None else np.minimum(result, high)
    return delivered(result if bounds else result.copy("K"), out)


@lowers(np.round, np.around)
def round_(trace: Trace, a: Any, decimals: int = 0, out: Any = None) -> Any:
    decimals = int(decimals)
    require(a.dtype.kind == "f" or (a.dtype != bool and decimals >= 0), "it rounds integers")
    require(abs(decimals) < 23, "its power of ten is not exact")
    unit = 10.0 ** abs(decimals)
    if a.dtype.kind != "f":
        return delivered(+a, out)
    if decimals == 0:
        return delivered(np.rint(a), out)
    return delivered(np.rint(a * unit) / unit if decimals > 0 else np.rint(a / unit) * unit, out)


@lowers(np.nan_to_num)
def nan_to_num(
    trace: Trace, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    result: Any = x.copy("K") if copy else x
    if x.dtype.kind == "f":
        limits, old = np.finfo(x.dtype), x.copy()
        result = result[...]
        np.copyto(result, nan, where=np.isnan(old))
        np.copyto(result, limits.max if posinf is None else posinf, where=old == np.inf)
        np.copyto(result, limits.min if neginf is None else neginf, where=old == -np.inf)
    return (result if copy else x) if result.ndim else result[()]


@lowers(np.isclose)
def isclose(
    trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = as_operand(trace, a), as_operand(trace, b) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@lowers(np.sinc)
def sinc(trace: Trace, x: Any) -> Any:
    angle = np.pi * x
    angle = np.where(angle, angle, np.finfo(angle.dtype).eps)
    return np.sin(angle) / angle


@lowers(np.polyval)
def polyval(trace: Trace, p: Any, x: Any) -> Any:
    points: Any = as_array(trace, x)
    total = np.zeros_like(points)
    for coefficient in as_array(trace, p):
        total = total * points + coefficient
    return total


lowers(np.real)(lambda trace, val: val)
lowers(np.fix)(lambda trace, x: np.trunc(x))
lowers(np.isposinf)(lambda trace, x: x == np.inf)
lowers(np.isneginf)(lambda trace, x: x == -np.inf)
