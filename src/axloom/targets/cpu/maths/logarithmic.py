"""Logarithms. Each writes its argument as `2**e * (1 + f)`, with `1 + f` within √2 of 1."""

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
    bits,
    bits_of,
    exponent_bias,
    fma,
    from_bits,
    high_and_low,
    is_single,
    logical_shift_right,
    mantissa_bits,
    polynomial,
)


def log(x: Expr) -> Expr:
    return _with_limits(x, natural_logarithm(*exponent_and_fraction(x)))


def log2(x: Expr) -> Expr:
    e, f = exponent_and_fraction(x)
    return _with_limits(x, e + _log1p_over(f, LN2))


def log10(x: Expr) -> Expr:
    """Only the last step rounds by much, so a power of ten gives a whole number."""
    e, f = exponent_and_fraction(x)
    high, low = high_and_low(LN2 / LN10, x.dtype)
    return _with_limits(x, fma(e, high, fma(e, low, _log1p_over(f, LN10))))


def log1p(x: Expr) -> Expr:
    """`log(1 + x)`, corrected to first order for what the addition rounded away."""
    total = x + 1
    corrected = natural_logarithm(*_split(bits(total), 0)) + (x - (total - 1)) / total
    return call("copysign", _with_limits(total, corrected), x)


def exponent_and_fraction(x: Expr) -> tuple[Expr, Expr]:
    """`e` and `f`, for a positive and finite `x`. For any other they are finite."""
    if is_single(x):
        # Converting a subnormal's bits to float normalises it. Its exponent field goes negative.
        least_normal = 2 ** mantissa_bits(x)
        normalised = bits(call("min", bits(x), least_normal).to(x.dtype))
        excess = bits_of(least_normal, x.dtype)
        return _split(call("max", bits(x), least_normal) + normalised, excess)
    is_subnormal = x < float(np.finfo(np.float64).tiny)
    e, f = _split(bits(select(is_subnormal, x * 2.0**52, x)), 0)
    return select(is_subnormal, e - 52, e), f


def natural_logarithm(e: Expr, f: Expr) -> Expr:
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
    """`logarithm`, put right where `x` is not positive and finite."""
    largest = float(np.finfo(x.dtype.numpy).max)
    # Below the logarithm of any finite x, but infinite or NaN along with x.
    floor = x - largest
    result = select(x.eq(0), -math.inf, select(logarithm > floor, logarithm, floor))
    # All ones is a NaN, and a mask that needs no blend.
    return from_bits(select(x < 0, -1, bits(result)))
