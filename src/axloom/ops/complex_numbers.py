"""Complex numbers as pairs of reals.

In memory, a complex tensor is a real one with a last axis of 2. In between, it is two tensors, one
for each part, so no pass or target needs to know of it. Infinities, NaN and the signs of zeros on
branch cuts follow C's `complex.h`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, select, when
from axloom.ops.elementwise import isinf


@dataclass(frozen=True)
class Pair:
    """A complex tensor."""

    real: Tensor
    imag: Tensor
    source: Tensor | None = None
    """The tensor with a last axis of 2 that the parts were taken from, if any."""

    @staticmethod
    def of(build: GraphBuilder, joined: Tensor) -> Pair:
        def part(position: int) -> Tensor:
            return build.map(joined.shape[:-1], lambda i: joined[(*i, position)])

        return Pair(part(0), part(1), joined)

    def joined(self, build: GraphBuilder) -> Tensor:
        shape = (*self.real.shape, 2)
        return build.map(shape, lambda i: when([-i[-1]], self.real[i[:-1]], self.imag[i[:-1]]))


@dataclass(frozen=True)
class Complex:
    """One complex value. As with `Expr`, values are compared with `eq`."""

    real: Expr
    imag: Expr

    @staticmethod
    def constant(value: complex, dtype: DType) -> Complex:
        return Complex(const(value.real, dtype), const(value.imag, dtype))

    @property
    def one(self) -> Complex:
        return Complex.constant(1, self.real.dtype)

    def each(self, function: Callable[[Expr], Expr]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> Complex:
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a * c - b * d, a * d + b * c)

    def __truediv__(self, other: Complex) -> Complex:
        """Smith's method, in which no square can overflow."""
        a, b, c, d = self.real, self.imag, other.real, other.imag
        is_wide = abs(c) >= abs(d)
        more, less = select(is_wide, c, d), select(is_wide, d, c)
        ratio = less / more
        scale = 1 / (more + less * ratio)
        real = select(is_wide, a + b * ratio, a * ratio + b) * scale
        imag = select(is_wide, b - a * ratio, b * ratio - a) * scale
        return choose(is_nonzero(other), Complex(real, imag), self.each(lambda x: x * math.inf))

    def __abs__(self) -> Expr:
        return call("hypot", self.real, self.imag)

    def eq(self, other: Complex) -> Expr:
        return self.real.eq(other.real) & self.imag.eq(other.imag)


def choose(condition: Expr, then: Complex, otherwise: Complex) -> Complex:
    return Complex(
        select(condition, then.real, otherwise.real), select(condition, then.imag, otherwise.imag)
    )


def is_nonzero(z: Complex) -> Expr:
    return z.real.ne(0) | z.imag.ne(0)


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def angle(z: Complex) -> Expr:
    return call("atan2", z.imag, z.real)


def polar(size: Expr, turn: Expr) -> Complex:
    return Complex(size * call("cos", turn), size * call("sin", turn))


def sign(z: Complex) -> Complex:
    return z.each(lambda part: select(abs(z).eq(0), 0, part / abs(z)))


def reciprocal(z: Complex) -> Complex:
    return z.one / z


def sqrt(z: Complex) -> Complex:
    """The parts are scaled by a square, so that their sum neither overflows nor is subnormal."""
    x, y, dtype = z.real, z.imag, z.real.dtype
    is_tiny = abs(x) + abs(y) < 2.0**-100
    shrunk = z.each(lambda part: part * select(is_tiny, const(2.0**60, dtype), 0.25))
    root = call("sqrt", (abs(shrunk.real) + abs(shrunk)) * 0.5)
    more = select(isinf(y), math.inf, root * select(is_tiny, const(2.0**-30, dtype), 2))
    less = select(isinf(y), math.inf, select(more.eq(0), 0, abs(y) / (more + more)))
    return Complex(select(x < 0, less, more), call("copysign", select(x < 0, more, less), y))


def exp(z: Complex) -> Complex:
    x, rest = _short_of_overflow(z.real, z.real)
    size, turn = call("exp", x), _known_turn(z)
    imag = select(z.imag.eq(0), z.imag, call("sin", turn) * rest * size)
    return Complex(call("cos", turn) * rest * size, imag)


def expm1(z: Complex) -> Complex:
    half_sine = call("sin", z.imag * 0.5)
    real = call("expm1", z.real) * call("cos", z.imag) - 2 * half_sine * half_sine
    return Complex(real, call("exp", z.real) * call("sin", z.imag))


def log(z: Complex) -> Complex:
    """`log(abs(z))` would overflow, and lose all its digits near 1."""
    x, y = abs(z.real), abs(z.imag)
    more, less = select(x > y, x, y), select(x > y, y, x)
    ratio = select(x.eq(y), 1, less / more)
    real = call("log", more) + call("log1p", ratio * ratio) * 0.5
    return Complex(select(isinf(x) | isinf(y), math.inf, real), angle(z))


def logarithm_to(base: float, z: Complex) -> Complex:
    return log(z).each(lambda part: part / math.log(base))


def log1p(z: Complex) -> Complex:
    """Kahan's correction for what the addition rounded away."""
    total = Complex(z.real + 1, z.imag)
    kept, rough = Complex(total.real - 1, z.imag), log(total)
    return choose(total.eq(z.one), z, choose(kept.eq(z), rough, rough * (z / kept)))


def power(z: Complex, exponent: Complex) -> Complex:
    logarithm = log(z)
    return exp(exponent * Complex(logarithm.real, _known_turn(logarithm)))


def constant_power(z: Complex, exponent: complex) -> Complex:
    if exponent in (-0.5, -1, -2):
        return reciprocal(constant_power(z, -exponent))
    simple = {0: z.one, 0.5: sqrt(z), 1: z, 2: z * z, 3: z * z * z}
    if exponent.imag == 0 and exponent.real in simple:
        return simple[exponent.real]
    return power(z, Complex.constant(exponent, z.real.dtype))


def sinh(z: Complex) -> Complex:
    return _hyperbolic(z, "sinh", "cosh")


def cosh(z: Complex) -> Complex:
    return _hyperbolic(z, "cosh", "sinh")


def tanh(z: Complex) -> Complex:
    """`(sinh x cosh x + i sin y cos y) / (sinh² x + cos² y)`, with both sides times `4 exp(-2|x|)`
    so that neither overflows."""
    x, y, turn = z.real, z.imag, _known_turn(z)
    decay, cosine = call("expm1", abs(x) * -2), call("cos", turn)
    weight = call("exp", abs(x) * -2) * 4 * cosine
    divisor = decay * decay + weight * cosine
    real = call("copysign", decay * (decay + 2) / divisor, x)
    return Complex(
        select(x.eq(0), x, real), select(y.eq(0), y, weight * call("sin", turn) / divisor)
    )


def sin(z: Complex) -> Complex:
    return _over_i(sinh(_times_i(z)))


def cos(z: Complex) -> Complex:
    return cosh(_times_i(z))


def tan(z: Complex) -> Complex:
    return _over_i(tanh(_times_i(z)))


def sigmoid(z: Complex) -> Complex:
    return reciprocal(z.one + exp(-z))


def _times_i(z: Complex) -> Complex:
    return Complex(-z.imag, z.real)


def _over_i(z: Complex) -> Complex:
    return Complex(z.imag, -z.real)


def _hyperbolic(z: Complex, with_cosine: str, with_sine: str) -> Complex:
    x, rest = _short_of_overflow(z.real, abs(z.real))

    def product(size: Expr, wave: Expr) -> Expr:
        zero = call("copysign", 0, size) * call("copysign", 1, wave)
        return select(size.eq(0) | wave.eq(0), zero, wave * rest * size)

    real = product(call(with_cosine, x), call("cos", z.imag))
    imag = product(call(with_sine, x), call("sin", z.imag))
    return Complex(select(_has_lost_its_turn(z), math.inf, real), imag)


def _short_of_overflow(x: Expr, size: Expr) -> tuple[Expr, Expr]:
    """`x`, moved towards 0 if its `size` is large, and the factor by which that shrinks its
    exponential. A product with a sine may be finite though the exponential alone is not."""
    shift = 60 if x.dtype is DType.FLOAT32 else 680
    is_large = size > shift + 20
    moved = select(is_large, x - call("copysign", shift, x), x)
    return moved, select(is_large, const(math.exp(shift), x.dtype), 1)


def _has_lost_its_turn(z: Complex) -> Expr:
    return isinf(z.real) & ~(abs(z.imag) < math.inf)


def _known_turn(z: Complex) -> Expr:
    """Beside an infinite real part, a result has a limit even if the angle has none."""
    return select(_has_lost_its_turn(z), 0, z.imag)
