"""Ufuncs that differ from PyTorch's operators. Operands come in the dtypes of NumPy's loop."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, call, const, lookup, select
from axloom.ir.index import Index
from axloom.ops import scalars as shared
from axloom.ops.elementwise import IN_NUMPY, Operation, isinf

_LARGEST_UNROLLED_POWER = 8


def _add(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype is DType.BOOL else a + b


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
    return shared.floor_divide(a, b)


def _remainder(a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const) and _is_power_of_two(b):
        return a & int(b.value) - 1
    rest = shared.remainder(a, b)
    return select(rest.eq(0), call("copysign", 0, b), rest) if a.dtype.is_float else rest


def _power(x: Expr, exponent: Expr) -> Expr:
    if not x.dtype.is_float:
        return _integer_power(x, exponent)
    if not isinstance(exponent, Const):
        general = call("pow", x, exponent)
        # NumPy takes a root for one exponent of 0.5, which differs from pow at -0 and -inf.
        return general if exponent.variables else select(exponent.eq(0.5), call("sqrt", x), general)
    count = exponent.value
    if count == 0.5:
        return call("sqrt", x)
    if count == -1:
        return 1 / x
    if float(count).is_integer() and 0 <= count <= _LARGEST_UNROLLED_POWER:
        return shared.repeated_product(x, int(count))
    if count in (1.5, -0.5, -1.5):
        base = select(x.eq(-math.inf) | x.eq(0), abs(x), x)  # pow ignores the sign of these.
        root = call("sqrt", base)
        return root * base if count > 0 else 1 / root if count == -0.5 else 1 / (root * base)
    if count in (-2, -3):
        return shared.repeated_product(1 / x, int(-count))
    return call("pow", x, exponent)


def _integer_power(x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const):
        if exponent.value < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        return shared.repeated_product(x, int(exponent.value))
    result = const(1, x.dtype)
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result = select((call("shift_right", exponent, bit) & 1).ne(0), result * x, result)
        x = x * x
    return faulting_if(exponent < 0, result)


def faulting_if(condition: Expr, value: Expr) -> Expr:
    """`value`, unless `condition` holds: the call then faults, and NumPy runs it instead."""
    check = IndexValue(lookup(condition.to(DType.INT64) * 2, 2))
    return Call("checking", (value, check), value.dtype)


def checked_exponent(check: Expr) -> Index | None:
    """If `check` is the one that an integer power makes, and its exponent is an index, that."""
    match check:
        case IndexValue(Lookup(value=Call("mul", (Call("cast", (condition,)), _)), extent=2)):
            match condition:
                case Call("lt", (IndexValue(exponent), Const(0))):
                    return exponent
    return None


def _sign(x: Expr) -> Expr:
    unit = (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return select(x.ne(x), x, unit) if x.dtype.is_float else unit


def _rounding(primitive: str, x: Expr) -> Expr:
    return call(primitive, x) if x.dtype.is_float else x


def _reciprocal(x: Expr) -> Expr:
    return 1 / x if x.dtype.is_float else (1 / x.to(DType.FLOAT64)).to(x.dtype)


def _logical(primitive: str) -> Callable[..., Expr]:
    return lambda *values: call(primitive, *(value.to(DType.BOOL) for value in values))


def _scaled(factor: float) -> Callable[[Expr], Expr]:
    return lambda x: x * factor


def _cube_root(x: Expr) -> Expr:
    rough = call("copysign", call("pow", abs(x), 1 / 3), x)
    refined = rough - (rough - x / (rough * rough)) / 3
    return select(x.eq(0) | isinf(x), x, refined)


def _logaddexp2(a: Expr, b: Expr) -> Expr:
    general = call("max", a, b) + call("log1p", call("exp2", -abs(a - b))) / math.log(2)
    return select(isinf(a) & a.eq(b), a, general)


_PRIMITIVE_OF = {"subtract": "sub", "divide": "div", "fabs": "abs", "rint": "rint"}

_OWN: dict[np.ufunc, Callable[..., Expr]] = {
    **{getattr(np, name): functools.partial(call, op) for name, op in _PRIMITIVE_OF.items()},
    **{
        getattr(np, name): functools.partial(_rounding, name) for name in ("floor", "ceil", "trunc")
    },
    **{getattr(np, f"logical_{name}"): _logical(name) for name in ("and", "or", "xor", "not")},
    **dict.fromkeys((np.radians, np.deg2rad), _scaled(math.pi / 180)),
    **dict.fromkeys((np.degrees, np.rad2deg), _scaled(180 / math.pi)),
    **dict.fromkeys((np.positive, np.conjugate), lambda x: x),
    **dict.fromkeys((np.power, np.float_power), _power),
    np.add: _add,
    np.multiply: shared.mul,
    np.square: lambda x: x * x,
    np.reciprocal: _reciprocal,
    np.floor_divide: _dividing(_floor_divide),
    np.remainder: _dividing(_remainder),
    np.fmod: _dividing(functools.partial(call, "remainder")),
    np.absolute: lambda x: x if x.dtype is DType.BOOL else abs(x),
    np.sign: _sign,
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
