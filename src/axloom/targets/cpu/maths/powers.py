"""`pow` and `hypot`."""

from __future__ import annotations

import math
from fractions import Fraction

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.exponential import exp, scaled
from axloom.targets.cpu.maths.floats import (
    LN2,
    clamp,
    exponent_bias,
    fma,
    high_and_low,
    is_single,
    mantissa_bits,
    nearest_whole,
    polynomial,
    rounded_down,
    with_sign_of,
)
from axloom.targets.cpu.maths.logarithmic import exponent_and_fraction, natural_logarithm

_LN2_HIGH = rounded_down(LN2, 41)
"""Short enough that its product with any exponent is exact."""
_LN2_LOW = float(LN2 - Fraction(_LN2_HIGH))


def pow(x: Expr, y: Expr) -> Expr:
    """`exp(y log |x|)` in extra precision, so that a result which the type can hold is exact."""
    e, f = exponent_and_fraction(abs(x))
    if is_single(x):
        logarithm = natural_logarithm(e.to(DType.FLOAT64), f.to(DType.FLOAT64))
        magnitude = exp(y.to(DType.FLOAT64) * logarithm).to(x.dtype)
    else:
        high, low = _precise_logarithm(e, f)
        product, lost = _exact_product(y, high)
        magnitude = _precise_exp(product, fma(y, low, lost))
    magnitude = select(x.eq(0) & (y > 0), 0, select(x.eq(0) & (y < 0), math.inf, magnitude))
    is_odd = _is_whole(y) & ~_is_whole(y * 0.5)
    signed = select(is_odd, with_sign_of(x, magnitude), magnitude)
    return select((x < 0) & ~_is_whole(y), math.nan, signed)


def either_is_infinite_or_nan(x: Expr, y: Expr) -> Expr:
    return ~((abs(x) < math.inf) & (abs(y) < math.inf))


def hypot(x: Expr, y: Expr) -> Expr:
    # In order of size, so that swapping the arguments cannot change the rounding.
    is_wide = abs(x) > abs(y)
    more, less = select(is_wide, x, y), select(is_wide, y, x)
    return call("sqrt", fma(more, more, less * less))


def squares_leave_range(x: Expr, y: Expr) -> Expr:
    size, limit = abs(x) + abs(y), 2.0 ** ((exponent_bias(x) - mantissa_bits(x)) // 2)
    return ~(size < limit) | ((size < 1 / limit) & size.ne(0))


def _precise_logarithm(e: Expr, f: Expr) -> tuple[Expr, Expr]:
    """`e ln 2 + log(1 + f)` to about 64 bits, as a rounded value and what the rounding lost.

    `log(1 + f) = u + u**3 / 12 + ...` for `u = f / (1 + f / 2)`. Those two terms need both parts.
    """
    divisor = fma(f, 0.5, 1)
    divisor_lost, reciprocal = fma(f, 0.5, 1 - divisor), 1 / divisor
    u = f * reciprocal
    u_lost = fma(-u, divisor_lost, fma(-u, divisor, f)) * reciprocal
    square, square_lost = _exact_product(u, u)
    cube, cube_lost = _exact_product(square, u)
    twelfth, twelfth_lost = high_and_low(Fraction(1, 12), f.dtype)
    second = cube * twelfth
    second_lost = fma(cube, twelfth_lost, fma(cube, twelfth, -second))
    second_lost = fma(fma(square_lost, u, cube_lost), twelfth, second_lost)
    total, first_sum_lost = _exact_sum(e * _LN2_HIGH, u)
    total, second_sum_lost = _exact_sum(total, second)
    slope = polynomial(square, (1, 1 / 4, 1 / 16))
    lost = fma(u_lost, slope, second_lost) + fma(e, _LN2_LOW, first_sum_lost + second_sum_lost)
    rest = polynomial(square, coefficients.PRECISE_LOG[f.dtype])
    return _exact_sum(total, fma(cube * square, rest, lost))


def _precise_exp(high: Expr, low: Expr) -> Expr:
    """`exp(high + low)`, in which only the last addition rounds by much."""
    bias = exponent_bias(high)
    x = clamp(high, float(-2 * bias * LN2), 711)
    n, biased = nearest_whole(x, float(1 / LN2), 2 * bias)
    r, r_lost = fma(n, -_LN2_HIGH, x), fma(n, -_LN2_LOW, select(x.eq(high), low, 0))
    linear = r + 1
    curve = r * r * polynomial(r, coefficients.EXPM1[x.dtype])
    rest = fma(r_lost, linear + curve, (1 - linear) + r) + curve
    return scaled(linear + rest, biased)


def _exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return a * b, fma(a, b, -(a * b))


def _exact_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and what it lost. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _is_whole(x: Expr) -> Expr:
    return call("trunc", x).eq(x)
