"""Sine, cosine and tangent. Each writes its argument as `n π / 2 + r`."""

from __future__ import annotations

from axloom.ir.expr import Expr, call, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    PI,
    alternated,
    bits,
    from_bits,
    is_single,
    negated_square,
    odd_series,
    polynomial,
    reduce,
)


def sin(x: Expr) -> Expr:
    return _sine(x, quarter_turns=0)


def cos(x: Expr) -> Expr:
    return _sine(x, quarter_turns=1)


def tan(x: Expr) -> Expr:
    r, quadrant = reduce(x, PI / 2, pieces=3, bias=0)
    tangent = odd_series(r, coefficients.TAN)
    return select(_is_odd(quadrant), -1 / tangent, tangent)


def is_too_many_turns(x: Expr) -> Expr:
    """Whether three pieces of π / 2 are too few to find `r`."""
    return abs(x) >= (2**17 if is_single(x) else 2**40)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    r, quadrant = reduce(x, PI / 2, pieces=3, bias=quarter_turns)
    cosine = polynomial(negated_square(r), (1, *alternated(coefficients.COS[x.dtype])))
    value = select(_is_odd(quadrant), cosine, odd_series(r, coefficients.SIN))
    return from_bits(bits(value) ^ call("shift_left", quadrant & 2, 8 * x.dtype.itemsize - 2))


def _is_odd(integer: Expr) -> Expr:
    """A blend reads only the sign bit, so this needs no comparison."""
    return call("shift_left", integer, 8 * integer.dtype.itemsize - 1) < 0
