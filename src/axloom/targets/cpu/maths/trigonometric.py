"""Trigonometric functions and their inverses.

Sine, cosine and tangent write their argument as `n π / 2 + r`. The inverses add a multiple of
π / 4, an octant, to a series near zero.
"""

from __future__ import annotations

from axloom.ir.expr import Expr, call, const, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    PI,
    alternated,
    bits,
    exponent_bias,
    fma,
    from_bits,
    high_and_low,
    is_single,
    negated_square,
    odd_series,
    polynomial,
    reduce,
    with_sign_of,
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
    """Whether `x` is too large for π / 2 in three pieces to give an accurate remainder."""
    return abs(x) >= (2**17 if is_single(x) else 2**40)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    r, quadrant = reduce(x, PI / 2, pieces=3, bias=quarter_turns)
    cosine = polynomial(negated_square(r), (1, *alternated(coefficients.COS[x.dtype])))
    value = select(_is_odd(quadrant), cosine, odd_series(r, coefficients.SIN))
    return from_bits(bits(value) ^ call("shift_left", quadrant & 2, 8 * x.dtype.itemsize - 2))


def _is_odd(integer: Expr) -> Expr:
    """A blend reads only the sign bit, so this needs no comparison."""
    return call("shift_left", integer, 8 * integer.dtype.itemsize - 1) < 0


def asin(x: Expr) -> Expr:
    is_steep, angle = _arcsine_parts(x)
    return with_sign_of(x, select(is_steep, _plus_octants(angle * -2, const(2, x.dtype)), angle))


def acos(x: Expr) -> Expr:
    is_steep, angle = _arcsine_parts(x)
    signed = with_sign_of(x, angle)
    octants = select(is_steep, select(x < 0, const(4, x.dtype), 0), 2)
    return _plus_octants(select(is_steep, signed + signed, -signed), octants)


def atan(x: Expr) -> Expr:
    return with_sign_of(x, _plus_octants(*_first_quadrant(abs(x), const(1, x.dtype))))


def atan2(y: Expr, x: Expr) -> Expr:
    is_origin = y.eq(0) & x.eq(0)
    angle, octants = _first_quadrant(abs(y), select(is_origin, 1, abs(x)))
    is_left = bits(x) < 0
    mirrored = select(is_left, -angle, angle), select(is_left, 4 - octants, octants)
    return with_sign_of(y, _plus_octants(*mirrored))


def sum_may_overflow(y: Expr, x: Expr) -> Expr:
    return abs(y) + abs(x) >= 2.0 ** exponent_bias(x)


def _arcsine_parts(x: Expr) -> tuple[Expr, Expr]:
    """Whether `|x|` exceeds a half. If so, half of `acos(|x|)`; if not, `asin(|x|)`."""
    is_steep = abs(x) > 0.5
    steep_square = fma(abs(x), -0.5, 0.5)
    square = select(is_steep, steep_square, x * x)
    sine = select(is_steep, call("sqrt", steep_square), abs(x))
    negated = [-coefficient for coefficient in coefficients.ASIN[x.dtype]]
    return is_steep, fma(sine * square, polynomial(square, negated), sine)


def _first_quadrant(rise: Expr, run: Expr) -> tuple[Expr, Expr]:
    """An angle and a number of octants that add up to `atan(rise / run)`."""
    is_steep = rise > run
    less, more = select(is_steep, run, rise), select(is_steep, rise, run)
    # Near the diagonal the angle is measured from there, and the subtraction is exact.
    is_diagonal = less + less > more
    slope = select(is_diagonal, less - more, less) / select(is_diagonal, less + more, more)
    angle = odd_series(slope, coefficients.ATAN)
    octants = select(is_diagonal, 1, select(is_steep, const(2, rise.dtype), 0))
    return select(is_steep, -angle, angle), octants


def _plus_octants(angle: Expr, octants: Expr) -> Expr:
    high, low = high_and_low(PI / 4, angle.dtype)
    return fma(octants, low, fma(octants, high, angle))
