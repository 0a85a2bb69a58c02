"""Exponentials, hyperbolic functions, `erf`, logarithms and powers.

The logarithms write their argument as `2**e * (1 + f)`, with `1 + f` within a factor √2 of 1.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    LN2,
    LN10,
    at_most,
    bits,
    bits_of,
    clamp,
    exponent_bias,
    fma,
    from_bits,
    high_and_low,
    is_single,
    logical_shift_right,
    mantissa_bits,
    nearest_whole,
    negated_square,
    odd_series,
    polynomial,
    power_of_two,
    reduce,
    rounded_down,
    with_sign_of,
)

_LN2_HIGH = rounded_down(LN2, 41)
"""The leading bits of ln 2: few enough that their product with any exponent is exact."""
_LN2_LOW = float(LN2 - Fraction(_LN2_HIGH))


def exp(x: Expr) -> Expr:
    """`2**n * exp(r)`, where `x = n ln 2 + r`.

    float32 instead squares `exp(x / 2)`, which reaches both the subnormals and infinity with one
    normal power of two. At the lower clamp the powers are zero, so a masked score gives 0 without
    a slow underflow.
    """
    bias = exponent_bias(x)
    x = clamp(x, float(-2 * bias * LN2), _past_overflow(x))
    if is_single(x):
        r, biased = reduce(x, 2 * LN2, pieces=2, bias=bias)
        root = polynomial(r, (1, *coefficients.ROOT_OF_EXP[x.dtype])) * power_of_two(biased)
        return root * root
    r, biased = reduce(x, LN2, pieces=2, bias=2 * bias)
    return _scaled(fma(polynomial(r, (1, *coefficients.EXPM1[x.dtype])), r, 1), biased)


def exp2(x: Expr) -> Expr:
    bias = exponent_bias(x)
    x = clamp(x, -2 * bias, bias + 2)
    n, biased = nearest_whole(x, 1, 2 * bias)
    return _scaled(polynomial(x - n, (1, *coefficients.EXP2[x.dtype])), biased)


def expm1(x: Expr) -> Expr:
    """`2**n * expm1(r) + 2**n - 1`, where `x = n ln 2 + r`. Halved, as `2**n` may overflow."""
    r, biased = reduce(clamp(x, -40, _past_overflow(x)), LN2, pieces=2, bias=exponent_bias(x) - 1)
    small, half_scale = _expm1_near_zero(r), power_of_two(biased)
    # Halving would lose the last bit of a subnormal.
    return select(half_scale.eq(0.5), small, fma(small, half_scale, half_scale - 0.5) * 2)


def sinh(x: Expr) -> Expr:
    whole_sinh, whole_cosh, rest_sinh, rest_cosh_less_one = _hyperbolic_parts(abs(x))
    return with_sign_of(x, whole_sinh + fma(whole_cosh, rest_sinh, whole_sinh * rest_cosh_less_one))


def cosh(x: Expr) -> Expr:
    whole_sinh, whole_cosh, rest_sinh, rest_cosh_less_one = _hyperbolic_parts(abs(x))
    return whole_cosh + fma(whole_sinh, rest_sinh, whole_cosh * rest_cosh_less_one)


def is_near_overflow(x: Expr) -> Expr:
    return abs(x) >= _past_overflow(x) - 3


def tanh(x: Expr) -> Expr:
    """`t / (t + 2)` for `t = expm1(2 |x|)`, which never exceeds 1."""
    if is_single(x):
        return _single_tanh(x)
    r, biased = reduce(at_most(abs(x), 20) * 2, LN2, pieces=2, bias=exponent_bias(x))
    small, scale = _expm1_near_zero(r), power_of_two(biased)
    t = fma(small, scale, scale - 1)
    return with_sign_of(x, t / (t + 2))


def erf(x: Expr) -> Expr:
    """For float32: `1 - (1 - v / 4) ** 4`, where `v` is a polynomial in `|x|`.

    The fourth root of erfc is smooth enough for one polynomial. The power is expanded so that
    nothing cancels near zero, and its last step is a parabola whose peak is exactly 1.
    """
    a, terms = at_most(abs(x), 4), coefficients.ERF[x.dtype]
    even, odd = polynomial(a * a, terms[::2]), polynomial(a * a, terms[1::2])
    v = fma(fma(odd, a, even), a, a)
    v = fma(v * -0.125, v, v)
    return with_sign_of(x, fma(v * -0.25, v, v))


def _scaled(x: Expr, biased: Expr) -> Expr:
    """`x * 2**n`, where the low bits of `biased` are `n` plus twice the exponent's bias.

    It takes two steps, so that normal powers of two reach the subnormals and infinity.
    """
    half = logical_shift_right(biased, 1)
    return x * power_of_two(half) * power_of_two(biased - half)


def _single_tanh(x: Expr) -> Expr:
    """The addition formula, for `x = n ln 2 / 2 + r`.

    The first part has a tanh of `(2**n - 1) / (2**n + 1)`. Rounding cannot take the numerator
    past the denominator, so the result never exceeds 1.
    """
    r, biased = reduce(clamp(x, -10, 10), LN2 / 2, pieces=1, bias=exponent_bias(x))
    small, scale = odd_series(r, coefficients.TANH), power_of_two(biased)
    # Not `scale - 1`: a negative zero here keeps the sign of a zero argument.
    below, above = -(1 - scale), scale + 1
    return fma(above, small, below) / fma(below, small, above)


def _expm1_near_zero(r: Expr) -> Expr:
    negated = [-coefficient for coefficient in coefficients.EXPM1[r.dtype]]
    return fma(negated_square(r), polynomial(r, negated), r)


def _hyperbolic_parts(x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """For `x = n ln 2 + r`: the sinh and cosh of `n ln 2`, `sinh(r)` and `cosh(r) - 1`."""
    bias = exponent_bias(x) - 1
    r, biased = reduce(x, LN2, pieces=2, bias=bias)
    rising, falling = power_of_two(biased), power_of_two(2 * bias - biased)
    cosh_less_one = r * r * polynomial(r * r, coefficients.COSH[x.dtype])
    return rising - falling, rising + falling, odd_series(r, coefficients.SINH), cosh_less_one


def _past_overflow(x: Expr) -> int:
    """The first whole number whose exponential is infinite."""
    return 89 if is_single(x) else 710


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
    """`log(1 + x)`, corrected to first order for what the addition rounded away."""
    total = x + 1
    corrected = _natural_logarithm(*_split(bits(total), 0)) + (x - (total - 1)) / total
    return call("copysign", _with_limits(total, corrected), x)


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
    return _scaled(linear + rest, biased)


def _exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return a * b, fma(a, b, -(a * b))


def _exact_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and what it lost. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def _is_whole(x: Expr) -> Expr:
    return call("trunc", x).eq(x)
