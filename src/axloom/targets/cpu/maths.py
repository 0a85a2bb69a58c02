"""Float32 elementary functions as branch-free expressions, expanded inline on vectors.

Each is within 4 ULP and treats NaN, infinities, signed zeros and subnormals as the C library
does. They rely on exact IEEE arithmetic: no operation here may be reordered or contracted.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Operand, call, const, select

# Lowest power first, from tools/fit_polynomials.py.
_EXP = (0.5, 0.124999985, 0.020833151, 0.0026042673, 0.00026152146, 2.1593474e-05)
_EXPM1 = (0.49999997, 0.16666545, 0.041667465, 0.008366424, 0.0013868324)
_LOG = (
    -0.4999999, 0.33333945, -0.25001773, 0.19962235,
    -0.16570394, 0.14916497, -0.14307193, 0.08737724,
)  # fmt: skip
_TANH = (0.3333127, -0.13110471)
_ERF = (
    0.12837914, 0.4774672, -0.061878137, -0.07437416, 0.0046086567,
    0.008087906, -0.0010251893, -0.0004667108, 0.000133301, -1.01128635e-05,
)  # fmt: skip
_SIN = (0.16666654, -0.008332093, 0.00019505146)
_COS = (0.4999987, -0.041654807, 0.0013578999)

_LN2 = math.log(2)
_BIAS = 127
_MANTISSA_BITS = 23
_MANTISSA_MASK = 2**_MANTISSA_BITS - 1
_ROUNDER = 1.5 * 2**_MANTISSA_BITS
"""Adding this rounds a small float to an integer, and leaves that in the low bits of the sum."""


def exp(x: Expr) -> Expr:
    """`(2**n * exp(r / 2)) ** 2`, where `x = n * 2 ln 2 + r`.

    Squaring reaches both the subnormals and infinity with one normal power of two. At the lower
    clamp that power is zero, so a masked score gives 0 without a slow underflow.
    """
    x = _clamp(x, -_BIAS * 2 * _LN2, 89)
    r, biased = _reduce(x, 2 * _LN2, pieces=2, bias=_BIAS)
    root = _polynomial(r, (1, *_EXP)) * _power_of_two(biased)
    return root * root


def expm1(x: Expr) -> Expr:
    """`2**n * expm1(r) + 2**n - 1`, where `x = n ln 2 + r`. Halved, as `2**128` overflows."""
    r, biased = _reduce(_clamp(x, -20, 89), _LN2, pieces=2, bias=_BIAS - 1)
    small = r * _polynomial(r, (1, *_EXPM1))
    half_scale = _power_of_two(biased)
    # Halving would lose the last bit of a subnormal.
    return select(half_scale.eq(0.5), small, _fma(small, half_scale, half_scale - 0.5) * 2)


def log(x: Expr) -> Expr:
    # Converting a subnormal's bits to float normalises it. Its exponent field becomes negative.
    bits, least_normal = _bits(x), _MANTISSA_MASK + 1
    normalised = _bits(call("min", bits, least_normal).to(DType.FLOAT32))
    excess = _bits_of(least_normal)
    return _with_log_limits(x, _log_of_bits(call("max", bits, least_normal) + normalised, excess))


def log1p(x: Expr) -> Expr:
    """`log(1 + x)`, corrected to first order for what the addition rounded away."""
    total = x + 1
    corrected = _log_of_bits(_bits(total)) + (x - (total - 1)) / total
    return call("copysign", _with_log_limits(total, corrected), x)


def tanh(x: Expr) -> Expr:
    """The addition formula, for `x = n ln 2 / 2 + r`.

    The first part has a tanh of `(2**n - 1) / (2**n + 1)`. Rounding cannot take the numerator
    past the denominator, so the result never exceeds 1.
    """
    r, biased = _reduce(_clamp(x, -10, 10), _LN2 / 2, pieces=1, bias=_BIAS)
    small = _odd_series(r, _TANH)
    scale = _power_of_two(biased)
    # Not `scale - 1`: a negative zero here keeps the sign of a zero argument.
    below, above = -(1 - scale), scale + 1
    return _fma(above, small, below) / _fma(below, small, above)


def erf(x: Expr) -> Expr:
    """`1 - (1 - v / 4) ** 4`, where `v` is a polynomial in `|x|`.

    The fourth root of erfc is smooth enough for one polynomial. The power is expanded so that
    nothing cancels near zero, and its last step is a parabola whose peak is exactly 1.
    """
    magnitude = abs(x)
    a = _at_most(magnitude, 4)
    square = a * a
    even, odd = _polynomial(square, _ERF[::2]), _polynomial(square, _ERF[1::2])
    v = _fma(_fma(odd, a, even), a, a)
    v = _fma(v * -0.125, v, v)
    v = _fma(v * -0.25, v, v)
    return _float(_bits(v) | (_bits(x) ^ _bits(magnitude)))


def sin(x: Expr) -> Expr:
    return _sine(x, quarter_turns=0)


def cos(x: Expr) -> Expr:
    return _sine(x, quarter_turns=1)


APPROXIMATIONS: dict[str, Callable[[Expr], Expr]] = {
    function.__name__: function for function in (exp, expm1, log, log1p, tanh, erf, sin, cos)
}
VALID_BELOW: dict[str, float] = {"sin": 2.0**17, "cos": 2.0**17}
"""From this magnitude on, infinity included, the C library must be called instead."""


def _sine(x: Expr, quarter_turns: int) -> Expr:
    r, biased = _reduce(x, math.pi / 2, pieces=3, bias=quarter_turns, tail=math.cos(math.pi / 2))
    cosine = _polynomial(_negated_square(r), (1, *_alternated(_COS)))
    quadrant = _bits(biased)
    value = select(call("shift_left", quadrant, 31) < 0, cosine, _odd_series(r, _SIN))
    return _float(_bits(value) ^ call("shift_left", quadrant & 2, 30))


def _reduce(x: Expr, step: float, pieces: int, bias: int, tail: float = 0) -> tuple[Expr, Expr]:
    """`x - n * step` for the nearest whole `n`, and a float whose low bits are `n + bias`.

    `step + tail` is subtracted in float32 `pieces`, each rounded down where several are needed:
    with all of them positive, -0.0 stays negative.
    """
    biased = _fma(x, 1 / step, _ROUNDER + bias)
    n = biased - (_ROUNDER + bias)
    for _ in range(pieces - 1):
        piece = _rounded_down(step + tail)
        x, step = _fma(n, -piece, x), step - piece
    return _fma(n, -(step + tail), x), biased


def _log_of_bits(bits: Expr, excess: int = 0) -> Expr:
    """`e ln 2 + log(1 + f)` for the float `2**e * (1 + f)` whose bits are `bits - excess`."""
    root_half = _bits_of(math.sqrt(0.5))
    shifted = bits - (root_half + excess)
    exponent = (shifted & ~_MANTISSA_MASK).to(DType.FLOAT32)
    f = _float((shifted & _MANTISSA_MASK) + root_half) - 1
    return _fma(f, _polynomial(f, (1, *_LOG)), exponent * (_LN2 / 2**_MANTISSA_BITS))


def _with_log_limits(x: Expr, logarithm: Expr) -> Expr:
    """`logarithm`, put right where `x` is not positive and finite."""
    # Below the logarithm of any finite x, but infinite or NaN along with x.
    floor = x - float(np.finfo(np.float32).max)
    result = select(x.eq(0), -math.inf, select(logarithm > floor, logarithm, floor))
    # All ones is a NaN, and a mask that needs no blend.
    return _float(select(x < 0, -1, _bits(result)))


def _odd_series(r: Expr, coefficients: Sequence[float]) -> Expr:
    """`r - r**3 * P(r**2)`."""
    square = _negated_square(r)
    return _fma(r * square, _polynomial(square, _alternated(coefficients)), r)


def _negated_square(r: Expr) -> Expr:
    """`-r**2`, but +0.0 for either zero, so that an odd series keeps the sign of its argument."""
    return _fma(-r, r, 0)


def _alternated(coefficients: Sequence[float]) -> list[float]:
    """The same polynomial, for the negated argument."""
    return [(-1) ** power * coefficient for power, coefficient in enumerate(coefficients)]


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = const(coefficients[-1], DType.FLOAT32)
    for coefficient in reversed(coefficients[:-1]):
        total = _fma(total, x, coefficient)
    return total


def _power_of_two(biased: Expr) -> Expr:
    return _float(call("shift_left", _bits(biased), _MANTISSA_BITS))


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return _at_most(select(x < low, low, x), high)


def _at_most(x: Expr, high: float) -> Expr:
    """One instruction, unlike `min`, and still passes on a NaN."""
    return select(x > high, high, x)


def _fma(a: Expr, b: Operand, c: Operand) -> Expr:
    return call("fma", a, b, c)


def _bits(x: Expr) -> Expr:
    return x.bitcast(DType.INT32)


def _float(bits: Expr) -> Expr:
    return bits.bitcast(DType.FLOAT32)


def _bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _rounded_down(value: float) -> float:
    """The positive `value` cut to the 24 bits of a float32."""
    fraction, exponent = math.frexp(value)
    return math.ldexp(math.floor(fraction * 2**24), exponent - 24)
