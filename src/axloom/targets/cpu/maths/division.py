"""Exact quotients and remainders, from the division of floats.

No CPU divides vectors of integers. But while a quotient is smaller than the first whole number that
a float skips, rounding it cannot take it below its whole part, and a fused multiply-add then gives
the remainder exactly.
"""

from __future__ import annotations

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, select
from axloom.targets.cpu.maths.floats import (
    at_most,
    bits,
    bits_of,
    fma,
    from_bits,
    logical_shift_right,
    mantissa_bits,
    with_sign_of,
)

_ROUNDER = 1.5 * 2**52
"""Added to a whole float64 of up to 51 bits, it leaves that in the low bits of the sum. AVX2 has no
other way to convert 64-bit integers."""
_ROUNDER_BITS = bits_of(_ROUNDER, DType.FLOAT64)


def remainder(x: Expr, y: Expr) -> Expr:
    """C's `fmod`. The quotient may have been rounded up to the next whole number."""
    finite = at_most(abs(y), float(np.finfo(y.dtype.numpy).max))
    rest = fma(-call("trunc", abs(x / y)), finite, abs(x))
    return with_sign_of(x, select(rest < 0, rest + finite, rest))


def has_huge_quotient(x: Expr, y: Expr) -> Expr:
    return abs(x / y) >= 2 << mantissa_bits(x)


def long_remainder(x: Expr, y: Expr) -> Expr:
    """One step of long division, by `y` times a power of two. The next step is a recursive call.

    Each step shortens `x` by a mantissa or makes it NaN, so there are at most about 40.
    """
    unit = 1 << mantissa_bits(x)
    normal = select(abs(y) < float(np.finfo(y.dtype.numpy).tiny), y * unit, y)
    aligned = from_bits(bits(x) & -unit | bits(normal) & unit - 1)
    multiple = select(has_huge_quotient(x, y), aligned * (1 / unit), y)
    return call("remainder", remainder(x, multiple), y)


def integer_quotient(a: Expr, b: Expr) -> Expr:
    return _as_integer(call("trunc", _as_float(a) / _as_float(b)), a.dtype)


def integer_remainder(a: Expr, b: Expr) -> Expr:
    x, y = _as_float(a), _as_float(b)
    return _as_integer(fma(-call("trunc", x / y), y, x), a.dtype)


def exceeds_a_float(a: Expr, b: Expr) -> Expr:
    if a.dtype.is_signed:
        return logical_shift_right(a + 2**51 | b + 2**51, 52).ne(0)
    return logical_shift_right(a | b, 51).ne(0)


def long_integer_quotient(a: Expr, b: Expr) -> Expr:
    """Two digits of long division. Each is estimated low, so that no remainder is negative."""
    rest, divisor = abs(a).to(DType.UINT64), abs(b).to(DType.UINT64)
    reciprocal = (1 - 2.0**-50) / divisor.to(DType.FLOAT64)

    def estimate(rest: Expr, unit: int) -> Expr:
        units = call("trunc", rest.to(DType.FLOAT64) * (reciprocal * (1 / unit)))
        return _as_integer(units, DType.UINT64) * unit

    first = estimate(rest, 2**13)
    rest = rest - first * divisor
    second = estimate(rest, 1)
    is_short = rest - second * divisor >= divisor
    magnitude = (first + second + is_short.to(DType.UINT64)).to(a.dtype)
    return select(a ^ b < 0, -magnitude, magnitude)


def long_integer_remainder(a: Expr, b: Expr) -> Expr:
    return a - long_integer_quotient(a, b) * b


def _as_float(integer: Expr) -> Expr:
    if integer.dtype.itemsize < 8:
        return integer.to(DType.FLOAT32 if integer.dtype.itemsize < 4 else DType.FLOAT64)
    return from_bits(integer + _ROUNDER_BITS) - _ROUNDER


def _as_integer(whole: Expr, dtype: DType) -> Expr:
    """It wraps around, as the most negative integer over -1 must."""
    if whole.dtype is DType.FLOAT32:
        return whole.to(DType.INT32).to(dtype)
    return (bits(whole + _ROUNDER) - _ROUNDER_BITS).to(dtype)
