"""Scalar formulas that other operations are built from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from axloom.ir.builder import Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, call, const, index_value, lookup, select
from axloom.ir.index import Symbolic
from axloom.ops import require

Scalar: TypeAlias = float | Symbolic | Expr
ElementAt: TypeAlias = Callable[[Point], Expr]
"""A tensor that is not in the graph, given by the expression for its element at each point."""


def scalar(value: Scalar, dtype: DType) -> Expr:
    if isinstance(value, Symbolic):
        return index_value(value).to(dtype)
    return value.to(dtype) if isinstance(value, Expr) else const(value, dtype)


def widened(value: Expr) -> Expr:
    """`value` in a dtype that has arithmetic: a 16-bit float becomes float32."""
    return value.to(value.dtype.computed_as)


def rounded(value: Expr, dtype: DType | None) -> Expr:
    """`value` with no more precision than `dtype` has, if one is given."""
    return value.to(dtype or value.dtype).to(value.dtype)


def faulting_if(condition: Expr, value: Expr) -> Expr:
    """`value`, but the call raises as for an index out of range wherever `condition` holds."""
    check = IndexValue(lookup(condition.to(DType.INT64) * 2, 2))
    return Call("checking", (value, check), value.dtype)


def add(a: Expr, b: Expr) -> Expr:
    return a | b if a.dtype is DType.BOOL else a + b


def mul(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype is DType.BOOL else a * b


def is_one(value: Expr) -> bool:
    return isinstance(value, Const) and value.value == 1


def scaled(value: Expr, factor: Expr) -> Expr:
    return value if is_one(factor) else mul(value, factor)


def sign(x: Expr) -> Expr:
    """-1, 0 or 1. NaN gives 0."""
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def to_whole(primitive: str, x: Expr) -> Expr:
    """`x` rounded by the primitive `floor`, `ceil`, `trunc` or `rint`, unless it is an integer."""
    return call(primitive, x) if x.dtype.is_float else x


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def floor_divide(a: Expr, b: Expr, steps_in: DType | None = None) -> Expr:
    """Python's `//`. If `steps_in` is given, each intermediate value is rounded to that dtype."""
    if not a.dtype.is_float:
        quotient = call("quotient", a, b)
        return quotient - _signs_differ(a - quotient * b, b).to(a.dtype)
    rest = call("remainder", a, b)
    # a - rest is a multiple of b, so this quotient is an integer but for rounding.
    near = rounded(rounded(a - rest, steps_in) / b, steps_in)
    near = select(_signs_differ(rest, b), rounded(near - 1, steps_in), near)
    whole = call("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(b.eq(0), a / b, select(near.eq(0), call("copysign", 0, a / b), whole))


def remainder(a: Expr, b: Expr) -> Expr:
    """Python's `%`, whose result has the sign of `b`."""
    rest = call("remainder", a, b)
    return select(_signs_differ(rest, b), rest + b, rest)


def repeated_product(x: Expr, count: int) -> Expr:
    if count < 2:
        return x if count else const(1, x.dtype)
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


def integer_power(x: Expr, exponent: Expr) -> Expr:
    """`x ** exponent` by repeated squaring. The exponent's sign bit is ignored."""
    result = const(1, x.dtype)
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result = select((exponent & 1 << bit).ne(0), result * x, result)
        x = x * x
    return result


def constant_power(x: Expr, exponent: float) -> Expr:
    """`x ** exponent`, with products and square roots in place of `pow` for common exponents."""
    require(x.dtype.is_float or exponent >= 0, "an integer is raised to a negative power")
    if not x.dtype.is_float or exponent in (0, 1, 2, 3):
        return repeated_product(x, int(exponent))
    if exponent in (-1, -2, -0.5):
        return 1 / constant_power(x, -exponent)
    return call("sqrt", x) if exponent == 0.5 else call("pow", x, exponent)
