"""Exponentials, hyperbolic functions and error functions."""

from __future__ import annotations

import math

from axloom.ir.expr import Expr, select
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    LN2,
    at_most,
    clamp,
    exact_product,
    exponent_bias,
    fma,
    is_single,
    nearest_whole,
    negated_square,
    odd_series,
    polynomial,
    power_of_two,
    reduce,
    scaled,
    with_sign_of,
)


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
    return _shifted_exp(x, 0)


def exp2(x: Expr) -> Expr:
    bias = exponent_bias(x)
    x = clamp(x, -2 * bias, bias + 2)
    n, biased = nearest_whole(x, 1, 2 * bias)
    return scaled(polynomial(x - n, (1, *coefficients.EXP2[x.dtype])), biased)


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


def far_sinh(x: Expr) -> Expr:
    return with_sign_of(x, far_cosh(x))


def far_cosh(x: Expr) -> Expr:
    return _shifted_exp(at_most(abs(x), _past_overflow(x) + 1), -1)


def tanh(x: Expr) -> Expr:
    """`t / (t + 2)` for `t = expm1(2 |x|)`, which never exceeds 1."""
    if is_single(x):
        return _single_tanh(x)
    r, biased = reduce(at_most(abs(x), 20) * 2, LN2, pieces=2, bias=exponent_bias(x))
    small, scale = _expm1_near_zero(r), power_of_two(biased)
    t = fma(small, scale, scale - 1)
    return with_sign_of(x, t / (t + 2))


def erf(x: Expr) -> Expr:
    """`1 - exp(-v)`, where `v` is a polynomial in `|x|`."""
    if is_single(x):
        return _single_erf(x)
    a = at_most(abs(x), 6)
    return with_sign_of(x, -expm1(-fma(polynomial(a, coefficients.LOG_OF_ERFC[x.dtype]), a, a)))


def erfc(x: Expr) -> Expr:
    """`exp(-a**2) * (1 + P(q)) / (2 a + 1)`, for `a = |x|` and `q = (a - 3) / (a + 3)`.

    One rough reciprocal serves both quotients, and each is then corrected by its residual. At the
    clamp the powers of two are zero, which avoids a slow underflow.
    """
    bias = 2 * exponent_bias(x)
    a = at_most(abs(x), math.sqrt(bias * LN2))
    shifted, divisor = a + 3, fma(a, 2, 1)
    both = 1 / (shifted * divisor)
    over_shifted, over_divisor = both * divisor, both * shifted
    q = fma(over_shifted, -6, 1)
    q = fma(fma(-q, a, fma(q + 1, -3, a)), over_shifted, q)
    square, square_lost = exact_product(a, a)
    r, biased = reduce(-square, LN2, pieces=2, bias=bias)
    p, growth = polynomial(q, coefficients.ERFC[x.dtype]), _expm1_near_zero(r - square_lost)
    excess = fma(p, growth, growth) + p
    rough = fma(excess, over_divisor, over_divisor)
    residual = fma(fma(-rough, a, 0.5), 2, excess - rough)
    tail = scaled(fma(residual, over_divisor, rough), biased)
    return select(x < 0, 2 - tail, tail)


def _shifted_exp(x: Expr, shift: int) -> Expr:
    """`exp(x) * 2**shift`."""
    r, biased = reduce(x, LN2, pieces=2, bias=2 * exponent_bias(x) + shift)
    return scaled(fma(polynomial(r, (1, *coefficients.EXPM1[x.dtype])), r, 1), biased)


def _single_erf(x: Expr) -> Expr:
    """`1 - (1 - v / 4) ** 4`, where `v` is a polynomial in `|x|`.

    The fourth root of erfc is smooth enough for one polynomial. The power is expanded so that
    nothing cancels near zero, and its last step is a parabola whose peak is exactly 1.
    """
    a, terms = at_most(abs(x), 4), coefficients.ERF[x.dtype]
    even, odd = polynomial(a * a, terms[::2]), polynomial(a * a, terms[1::2])
    v = fma(fma(odd, a, even), a, a)
    v = fma(v * -0.125, v, v)
    return with_sign_of(x, fma(v * -0.25, v, v))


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
