"""What the approximations are built from: bits of floats, polynomials and range reduction."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from decimal import Context
from fractions import Fraction
from typing import TypeAlias

from axloom.ir.dtype import DType, convert
from axloom.ir.expr import Expr, Operand, call, const, select

Coefficients: TypeAlias = Mapping[DType, Sequence[float]]

LN2, LN10 = (Fraction(Context(prec=60).ln(base)) for base in (2, 10))

_LONGEST_CHAIN = 9
"""A polynomial with more terms is evaluated as two chains, to halve its latency. This changes the
rounding, so the error bounds depend on it."""


def is_single(x: Expr) -> bool:
    return x.dtype is DType.FLOAT32


def mantissa_bits(x: Expr) -> int:
    return 23 if is_single(x) else 52


def exponent_bias(x: Expr) -> int:
    return 127 if is_single(x) else 1023


def bits(x: Expr) -> Expr:
    return x.bitcast(DType.INT32 if is_single(x) else DType.INT64)


def from_bits(integer: Expr) -> Expr:
    return integer.bitcast(DType.FLOAT32 if integer.dtype.itemsize == 4 else DType.FLOAT64)


def bits_of(value: float, dtype: DType) -> int:
    return int(convert(value, dtype).view(f"i{dtype.itemsize}"))


def logical_shift_right(integer: Expr, count: int) -> Expr:
    """AVX2 has no arithmetic shift for 64 bits."""
    unsigned = DType.UINT32 if integer.dtype.itemsize == 4 else DType.UINT64
    return call("shift_right", integer.to(unsigned), count).to(integer.dtype)


def power_of_two(field: Expr) -> Expr:
    """The float whose exponent field is the low bits of the integer `field`."""
    return from_bits(call("shift_left", field, mantissa_bits(from_bits(field))))


def scaled(x: Expr, biased: Expr) -> Expr:
    """`x * 2**n`, where the low bits of `biased` are `n` plus twice the exponent's bias.

    It takes two steps, so that normal powers of two reach the subnormals and infinity.
    """
    half = logical_shift_right(biased, 1)
    return x * power_of_two(half) * power_of_two(biased - half)


def exact_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return a * b, fma(a, b, -(a * b))


def exact_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and what it lost. `larger` may also be zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def fma(a: Expr, b: Operand, c: Operand) -> Expr:
    return call("fma", a, b, c)


def clamp(x: Expr, low: float, high: float) -> Expr:
    return at_most(select(x < low, low, x), high)


def at_most(x: Expr, high: float) -> Expr:
    """`min(x, high)` in one instruction. A NaN in `x` still propagates."""
    return select(x > high, high, x)


def with_sign_of(x: Expr, magnitude: Expr) -> Expr:
    """`copysign`, for a `magnitude` whose own sign is clear."""
    return from_bits(bits(magnitude) | (bits(x) ^ bits(abs(x))))


def high_and_low(value: Fraction, dtype: DType) -> tuple[float, float]:
    """`value` rounded to `dtype`, and what the rounding lost."""
    high = convert(float(value), dtype).item()
    return high, float(value - Fraction(high))


def rounded_down(value: Fraction, precision: int) -> float:
    """The positive `value` cut to `precision` bits."""
    shift = precision - math.frexp(value)[1]
    return math.ldexp(math.floor(value * Fraction(2) ** shift), -shift)


def nearest_whole(x: Expr, scale: float, bias: int) -> tuple[Expr, Expr]:
    """The whole `n` nearest to `x * scale`, and an integer whose low bits are `n + bias`."""
    # Adding this rounds a small float, and leaves the result in the low bits of the sum.
    rounder = 1.5 * 2 ** mantissa_bits(x) + bias
    biased = x + rounder if scale == 1 else fma(x, scale, rounder)
    return biased - rounder, bits(biased)


def reduce(x: Expr, step: Fraction, pieces: int, bias: int) -> tuple[Expr, Expr]:
    """`x - n * step` for the nearest whole `n`, and an integer whose low bits are `n + bias`.

    `step` is subtracted in `pieces`, each rounded down where several are needed: with all of them
    positive, -0.0 stays negative.
    """
    n, biased = nearest_whole(x, float(1 / step), bias)
    for _ in range(pieces - 1):
        piece = rounded_down(step, mantissa_bits(x) + 1)
        x, step = fma(n, -piece, x), step - Fraction(piece)
    return fma(n, -float(step), x), biased


def polynomial(x: Expr, coefficients: Sequence[Operand]) -> Expr:
    if len(coefficients) > _LONGEST_CHAIN:
        # The lowest term is added last and alone, since that rounding is the one that counts.
        even, odd = (polynomial(x * x, coefficients[start::2]) for start in (1, 2))
        return fma(fma(odd, x, even), x, coefficients[0])
    highest = coefficients[-1]
    total = highest if isinstance(highest, Expr) else const(highest, x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def odd_series(r: Expr, coefficients: Coefficients) -> Expr:
    """`r - r**3 * P(r**2)`. For a zero, the second term must have the sign of the first."""
    terms = coefficients[r.dtype]
    if terms[0] < 0:
        return fma(r * (r * r), polynomial(r * r, [-term for term in terms]), r)
    square = negated_square(r)
    return fma(r * square, polynomial(square, alternated(terms)), r)


def negated_square(r: Expr) -> Expr:
    """`-r**2`, but +0.0 for either zero, so that a series keeps the sign of its argument."""
    return fma(-r, r, 0)


def alternated(coefficients: Sequence[float]) -> list[float]:
    """The same polynomial, for the negated argument."""
    return [(-1) ** power * coefficient for power, coefficient in enumerate(coefficients)]
