"""The pieces that both front ends build their scalar formulas from."""

from __future__ import annotations

from typing import TypeAlias

from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, IndexValue, call, const, index_value, lookup, select
from axloom.ir.index import Symbolic

Scalar: TypeAlias = float | Symbolic | Expr


def scalar(value: Scalar, dtype: DType) -> Expr:
    if isinstance(value, Symbolic):
        return index_value(value).to(dtype)
    return value.to(dtype) if isinstance(value, Expr) else const(value, dtype)


def widened(value: Expr) -> Expr:
    """`value` in a dtype that has arithmetic."""
    return value.to(value.dtype.computed_as)


def mul(a: Expr, b: Expr) -> Expr:
    return a & b if a.dtype is DType.BOOL else a * b


def _signs_differ(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def rounded(value: Expr, dtype: DType | None) -> Expr:
    """`value` with no more precision than `dtype` has, if one is given."""
    return value.to(dtype or value.dtype).to(value.dtype)


def floor_divide(a: Expr, b: Expr, steps_in: DType | None = None) -> Expr:
    rest = call("remainder", a, b)
    if not a.dtype.is_float:
        return call("quotient", a, b) - _signs_differ(rest, b).to(a.dtype)
    # a - rest is a multiple of b, so this quotient is an integer but for rounding.
    near = rounded(rounded(a - rest, steps_in) / b, steps_in)
    near = select(_signs_differ(rest, b), rounded(near - 1, steps_in), near)
    whole = call("floor", near)
    whole = select(near - whole > 0.5, whole + 1, whole)
    return select(b.eq(0), a / b, select(near.eq(0), call("copysign", 0, a / b), whole))


def remainder(a: Expr, b: Expr) -> Expr:
    rest = call("remainder", a, b)
    return select(_signs_differ(rest, b), rest + b, rest)


def repeated_product(x: Expr, count: int) -> Expr:
    if count < 2:
        return x if count else const(1, x.dtype)
    root = repeated_product(x, count // 2)
    return root * root * x if count % 2 else root * root


def faulting_if(condition: Expr, value: Expr) -> Expr:
    """`value`, unless `condition` holds: the call then faults, and NumPy runs it instead."""
    check = IndexValue(lookup(condition.to(DType.INT64) * 2, 2))
    return Call("checking", (value, check), value.dtype)
