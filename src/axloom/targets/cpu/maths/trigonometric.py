"""Trigonometric functions, their inverses, and the hypotenuse.

Sine, cosine and tangent write their argument as `n π / 2 + r`. The inverses add a multiple of
π / 4, an octant, to a series near zero.
"""

from __future__ import annotations

import math
from fractions import Fraction

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, const, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    alternated,
    bits,
    exact_product,
    exact_sum,
    exponent_bias,
    fma,
    from_bits,
    high_and_low,
    is_single,
    mantissa_bits,
    nearest_whole,
    negated_square,
    odd_series,
    polynomial,
    reduce,
    with_sign_of,
)

_DIGIT_BITS, _DIGITS = 52, 23
"""2 / π is taken in this many digits of this size, which serve the largest float64."""
_WINDOW = 5
"""The digits that one argument needs. No float64 is nearer than 2**-62 to a multiple of π / 2."""


def _arctangent_of_reciprocal(n: int) -> Fraction:
    one = 1 << _DIGIT_BITS * (_DIGITS + 1)
    total, power, k = 0, one // n, 0
    while power:
        total, power, k = total + (-1) ** k * (power // (2 * k + 1)), power // (n * n), k + 1
    return Fraction(total, one)


PI = 16 * _arctangent_of_reciprocal(5) - 4 * _arctangent_of_reciprocal(239)


def sin(x: Expr) -> Expr:
    return _sine(*reduce(x, PI / 2, pieces=3, bias=0))


def cos(x: Expr) -> Expr:
    return _sine(*reduce(x, PI / 2, pieces=3, bias=1))


def tan(x: Expr) -> Expr:
    return _tangent(*reduce(x, PI / 2, pieces=3, bias=0))


def is_too_many_turns(x: Expr) -> Expr:
    """Whether `x` is too large for π / 2 in three pieces to give an accurate remainder."""
    return abs(x) >= (2**17 if is_single(x) else 2**40)


def far_sin(x: Expr) -> Expr:
    return _in_float64("sin", x) if is_single(x) else _sine(*_reduced_exactly(x, bias=0))


def far_cos(x: Expr) -> Expr:
    return _in_float64("cos", x) if is_single(x) else _sine(*_reduced_exactly(x, bias=1))


def far_tan(x: Expr) -> Expr:
    return _in_float64("tan", x) if is_single(x) else _tangent(*_reduced_exactly(x, bias=0))


def _in_float64(name: str, x: Expr) -> Expr:
    return call(name, x.to(DType.FLOAT64)).to(x.dtype)


def _reduced_exactly(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """`reduce` by π / 2 for any float64, after Payne and Hanek.

    The quarter turns are summed from exact products, less their whole turns. The sum is held in
    three parts, of which the first two lie on grids so coarse that adding to them is exact.
    """
    x, digits = _with_window_of_digits(x)
    terms: list[Expr] = []
    for place, digit in enumerate(digits, 1):
        terms += exact_product(x * 2.0 ** (-_DIGIT_BITS * place), digit)
    columns: tuple[list[Expr], ...] = [], [], []
    for number, term in enumerate(terms[:-1]):
        size = 2 * _DIGIT_BITS + 3 - _DIGIT_BITS * ((number + 1) // 2)  # It is below 2**size.
        if size > 1:
            term = fma(call("rint", term * 0.25), -4, term)
        for column, grid in zip(columns, (-47, -95)):
            if size >= grid:
                rounder = 1.5 * 2.0 ** (52 + grid)
                column.append((term + rounder) - rounder)
                term = term - column[-1]
        columns[-1].append(term)
    coarse, middle, fine = (sum(column[1:], column[0]) for column in columns)
    whole, quadrant = nearest_whole(coarse, 1, bias)
    turn, lost = exact_sum(coarse - whole, middle)
    high, low = high_and_low(PI / 2, x.dtype)
    return fma(turn, high, fma(lost + fine, high, turn * low)), quadrant


def _with_window_of_digits(x: Expr) -> tuple[Expr, list[Expr]]:
    """Drop the leading digits of 2 / π whose products with `x` are whole turns, and scale `x` down
    by as many places. A binary search with blends is quicker than gathering from a table."""
    number = math.floor(2 / PI * 2 ** (_DIGIT_BITS * _DIGITS))
    places = reversed(range(0, _DIGIT_BITS * _DIGITS, _DIGIT_BITS))
    digits = [const((number >> place) % 2**_DIGIT_BITS, x.dtype) for place in places]
    for step in (16, 8, 4, 2, 1):
        is_far = abs(x) >= 2.0 ** (_DIGIT_BITS * (step + 1) + 2)
        x = select(is_far, x * 2.0 ** (-_DIGIT_BITS * step), x)
        moved = [select(is_far, later, digit) for digit, later in zip(digits, digits[step:])]
        digits = [*moved, *digits[len(moved) :]][: _WINDOW + step - 1]
    return x, digits


def _tangent(r: Expr, quadrant: Expr) -> Expr:
    tangent = odd_series(r, coefficients.TAN)
    return select(_is_odd(quadrant), -1 / tangent, tangent)


def _sine(r: Expr, quadrant: Expr) -> Expr:
    cosine = polynomial(negated_square(r), (1, *alternated(coefficients.COS[r.dtype])))
    value = select(_is_odd(quadrant), cosine, odd_series(r, coefficients.SIN))
    return from_bits(bits(value) ^ call("shift_left", quadrant & 2, 8 * r.dtype.itemsize - 2))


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


def far_atan2(y: Expr, x: Expr) -> Expr:
    """Beside an infinity, which becomes 1, a finite number counts as zero."""
    scale = select(_either_is_infinite(x, y), const(0, x.dtype), 0.25)
    return atan2(*(select(abs(v).eq(math.inf), call("copysign", 1, v), v * scale) for v in (y, x)))


def hypot(x: Expr, y: Expr) -> Expr:
    # In order of size, so that swapping the arguments cannot change the rounding.
    is_wide = abs(x) > abs(y)
    more, less = select(is_wide, x, y), select(is_wide, y, x)
    return call("sqrt", fma(more, more, less * less))


def squares_leave_range(x: Expr, y: Expr) -> Expr:
    size, limit = abs(x) + abs(y), 2.0 ** ((exponent_bias(x) - mantissa_bits(x)) // 2)
    return ~(size < limit) | ((size < 1 / limit) & size.ne(0))


def rescaled_hypot(x: Expr, y: Expr) -> Expr:
    factor = 2.0 ** ((exponent_bias(x) + mantissa_bits(x)) * 2 // 3)
    scale = select(abs(x) + abs(y) < 1, const(factor, x.dtype), 1 / factor)
    return select(_either_is_infinite(x, y), math.inf, hypot(x * scale, y * scale) / scale)


def _either_is_infinite(x: Expr, y: Expr) -> Expr:
    return abs(x).eq(math.inf) | abs(y).eq(math.inf)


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
