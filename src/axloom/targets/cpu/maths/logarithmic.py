"""Logarithms, the inverse hyperbolic functions, and powers.

The logarithms write their argument as `2**e * (1 + f)`, with `1 + f` within a factor √2 of 1.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, const, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    LN2,
    LN10,
    bits,
    bits_of,
    clamp,
    exact_product,
    exact_sum,
    exponent_bias,
    fma,
    from_bits,
    high_and_low,
    is_single,
    logical_shift_right,
    mantissa_bits,
    nearest_whole,
    polynomial,
    rounded_down,
    scaled,
    with_sign_of,
)

_LN2_HIGH = rounded_down(LN2, 41)
"""The leading bits of ln 2: few enough that their product with any exponent is exact."""
_LN2_LOW = float(LN2 - Fraction(_LN2_HIGH))
_FAR = 2.0**60
"""From here on, `asinh(x)` and `acosh(x)` round to `log(2 x)`. Its square is finite."""


def log(x: Expr) -> Expr:
    return _with_limits(x, _natural_logarithm(*_exponent_and_fraction(x)))


def log2(x: Expr) -> Expr:
    e, f = _exponent_and_fraction(x)
    return _with_limits(x, e + _log1p_over(f, LN2))


def log10(x: Expr) -> Expr:
    """Only the last step rounds by much, so a power of ten gives a whole number."""
    e, f = _exponent_and_fraction(x)
    high, low = high_and_low(LN2 / LN10, x.dtype)
    return _with_limits(x, fma(e, high, fma(e, low, _log1p_over(f, LN10))))


def log1p(x: Expr) -> Expr:
    return call("copysign", _log1p(x), x)


def asinh(x: Expr) -> Expr:
    a = abs(x)
    excess = fma(a, a / (1 + call("sqrt", fma(a, a, 1))), a)
    return call("copysign", _log1p(select(a > _FAR, a, excess), doubled=a > _FAR), x)


def acosh(x: Expr) -> Expr:
    t = x - 1
    excess = t + call("sqrt", fma(t, t, t + t))
    return select(t < 0, math.nan, _log1p(select(x > _FAR, x, excess), doubled=x > _FAR))


def atanh(x: Expr) -> Expr:
    a = abs(x)
    magnitude = _log1p(fma(a + a, a / (1 - a), a + a)) * 0.5
    return select(a > 1, math.nan, call("copysign", magnitude, x))


def _log1p(x: Expr, doubled: Expr | None = None) -> Expr:
    """`log(1 + x)`, corrected to first order for what the addition rounded away. Where `doubled`
    holds, it is `log(2 + 2 x)`."""
    total = x + 1
    e, f = _split(bits(total), 0)
    e = e if doubled is None else select(doubled, e + 1, e)
    return _with_limits(total, _natural_logarithm(e, f) + (x - (total - 1)) / total)


def _exponent_and_fraction(x: Expr) -> tuple[Expr, Expr]:
    """`e` and `f`, for a positive and finite `x`. Otherwise they are finite but meaningless."""
    if is_single(x):
        # Converting a subnormal's bits to float normalises it. Its exponent field goes negative.
        least_normal = 2 ** mantissa_bits(x)
        normalised = bits(call("min", bits(x), least_normal).to(x.dtype))
        excess = bits_of(least_normal, x.dtype)
        return _split(call("max", bits(x), least_normal) + normalised, excess)
    is_subnormal = x < float(np.finfo(np.float64).tiny)
    e, f = _split(bits(select(is_subnormal, x * 2.0**52, x)), 0)
    return select(is_subnormal, e - 52, e), f


def _natural_logarithm(e: Expr, f: Expr) -> Expr:
    if is_single(f):
        return fma(f, polynomial(f, (1, *coefficients.LOG1P[f.dtype])), e * float(LN2))
    high, low = high_and_low(LN2, f.dtype)
    return fma(e, high, f + fma(e, low, _log1p_less_argument(f)))


def _split(pattern: Expr, excess: int) -> tuple[Expr, Expr]:
    """`e` and `f` for the float whose bits are `pattern - excess`."""
    like = from_bits(pattern)
    width, root_half = mantissa_bits(like), bits_of(math.sqrt(0.5), like.dtype)
    shifted = pattern - (root_half + excess)
    f = from_bits((shifted & 2**width - 1) + root_half) - 1
    if is_single(like):
        return call("shift_right", shifted, width).to(DType.FLOAT32), f
    # AVX2 cannot convert 64-bit integers, so the field goes into the low bits of 2**52.
    field = logical_shift_right(pattern + (bits_of(1, like.dtype) - root_half - excess), width)
    return from_bits(field | bits_of(2**width, like.dtype)) - (2**width + exponent_bias(like)), f


def _log1p_less_argument(f: Expr) -> Expr:
    if is_single(f):
        return f * f * polynomial(f, coefficients.LOG1P[f.dtype])
    # `u = f - u f / 2`, which leaves the rounding of the division in a small term.
    u = f / fma(f, 0.5, 1)
    return u * fma(u * u, polynomial(u * u, coefficients.LOG[f.dtype]), f * -0.5)


def _log1p_over(f: Expr, divisor: Fraction) -> Expr:
    high, low = high_and_low(1 / divisor, f.dtype)
    return fma(f, high, fma(_log1p_less_argument(f), high, f * low))


def _with_limits(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm`, corrected where `x` is zero, negative, infinite or NaN."""
    largest = float(np.finfo(x.dtype.numpy).max)
    # `floor` is below the logarithm of any finite x, and is infinite or NaN when x is.
    floor = x - largest
    result = select(x.eq(0), -math.inf, select(logarithm > floor, logarithm, floor))
    # A float with every bit set is a NaN, so an OR with the comparison's mask replaces a blend.
    return from_bits(select(x < 0, -1, bits(result)))


def pow(x: Expr, y: Expr) -> Expr:
    """`exp(y log |x|)` in extra precision, so that a result which the type can hold is exact."""
    e, f = _exponent_and_fraction(abs(x))
    if is_single(x):
        logarithm = _natural_logarithm(e.to(DType.FLOAT64), f.to(DType.FLOAT64))
        magnitude = call("exp", y.to(DType.FLOAT64) * logarithm).to(x.dtype)
    else:
        high, low = _precise_logarithm(e, f)
        product, lost = exact_product(y, high)
        magnitude = _precise_exp(product, fma(y, low, lost))
    magnitude = select(x.eq(0) & (y > 0), 0, select(x.eq(0) & (y < 0), math.inf, magnitude))
    return select((x < 0) & ~_is_whole(y), math.nan, _with_sign_of_power(x, y, magnitude))


def either_is_infinite_or_nan(x: Expr, y: Expr) -> Expr:
    return ~((abs(x) < math.inf) & (abs(y) < math.inf))


def limit_of_pow(x: Expr, y: Expr) -> Expr:
    magnitude = select((abs(x) > 1).eq(y > 0), const(math.inf, x.dtype), 0)
    magnitude = select(x.ne(x) | y.ne(y), math.nan, select(x.eq(-1), 1, magnitude))
    return select(x.eq(1) | y.eq(0), 1, _with_sign_of_power(x, y, magnitude))


def _with_sign_of_power(x: Expr, y: Expr, magnitude: Expr) -> Expr:
    return select(_is_whole(y) & ~_is_whole(y * 0.5), with_sign_of(x, magnitude), magnitude)


def _precise_logarithm(e: Expr, f: Expr) -> tuple[Expr, Expr]:
    """`e ln 2 + log(1 + f)` to about 64 bits, as a rounded value and what the rounding lost.

    `log(1 + f) = u + u**3 / 12 + ...` for `u = f / (1 + f / 2)`. Those two terms need both parts.
    """
    divisor = fma(f, 0.5, 1)
    divisor_lost, reciprocal = fma(f, 0.5, 1 - divisor), 1 / divisor
    u = f * reciprocal
    u_lost = fma(-u, divisor_lost, fma(-u, divisor, f)) * reciprocal
    square, square_lost = exact_product(u, u)
    cube, cube_lost = exact_product(square, u)
    twelfth, twelfth_lost = high_and_low(Fraction(1, 12), f.dtype)
    second = cube * twelfth
    second_lost = fma(cube, twelfth_lost, fma(cube, twelfth, -second))
    second_lost = fma(fma(square_lost, u, cube_lost), twelfth, second_lost)
    total, first_sum_lost = exact_sum(e * _LN2_HIGH, u)
    total, second_sum_lost = exact_sum(total, second)
    slope = polynomial(square, (1, 1 / 4, 1 / 16))
    lost = fma(u_lost, slope, second_lost) + fma(e, _LN2_LOW, first_sum_lost + second_sum_lost)
    rest = polynomial(square, coefficients.PRECISE_LOG[f.dtype])
    return exact_sum(total, fma(cube * square, rest, lost))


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


def _is_whole(x: Expr) -> Expr:
    return call("trunc", x).eq(x)
