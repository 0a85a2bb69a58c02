"""Shorter formulas for AVX-512, and the instructions that they need.

Three of those take a float apart and put it together again, with its subnormals, zeros and
infinities, which the portable formulas must spend steps on. The fourth looks up 32 constants.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, const, select
from axloom.targets.cpu.function import (
    LlvmFunction,
    Value,
    constant,
    element_type,
    vector_type,
    zeros,
)
from axloom.targets.cpu.maths import coefficients
from axloom.targets.cpu.maths.floats import (
    LN2,
    at_most,
    exponent_bias,
    fma,
    mantissa_bits,
    nearest_whole,
    polynomial,
    reduce,
    with_sign_of,
)

INSTRUCTIONS = "scalef", "getexp", "getmant", "vpermi2var"
_MANTISSA_FORM = 0b1111
"""Asks `getmant` for a result from 0.75 to 1.5, and for NaN if the argument is negative."""
_CURRENT_ROUNDING = 4


def exp(x: Expr) -> Expr:
    """`2**n * exp(r)`, where `x = n ln 2 + r`. The select becomes the mask of the scaling, so a
    masked score gives 0 without a slow underflow."""
    bias = exponent_bias(x)
    capped = at_most(x, float((bias + 2) * LN2))
    n, _ = nearest_whole(capped, float(1 / LN2), 0)
    r, _ = reduce(capped, LN2, pieces=2, bias=0)
    power = _instruction("scalef", polynomial(r, (1, *coefficients.EXP[x.dtype])), n)
    return select(x < float(-(bias + mantissa_bits(x) + 1) * LN2), 0, power)


def log(x: Expr) -> Expr:
    """For float32. The exponent of a zero is `-inf`, and its mantissa is 1."""
    mantissa = _instruction("getmant", x)
    e, f = _instruction("getexp", x) - _instruction("getexp", mantissa), mantissa - 1
    return fma(f, polynomial(f, (1, *coefficients.LOG_OF_MANTISSA[x.dtype])), e * float(LN2))


def erf(x: Expr) -> Expr:
    """For float32: one of 32 short polynomials. The last starts from exactly 1, at the clamp."""
    a = at_most(abs(x), 4)
    n, piece = nearest_whole(a, 1 / coefficients.ERF_STEP, 0)
    r = fma(n, -coefficients.ERF_STEP, a)
    columns = ([const(each, x.dtype) for each in row] for row in zip(*coefficients.PIECES_OF_ERF))
    terms = [Call("vpermi2var", (piece, *column), x.dtype) for column in columns]
    return with_sign_of(x, polynomial(r, terms))


def emit(f: LlvmFunction, name: str, dtype: DType, args: Sequence[Value]) -> Value:
    """The intrinsics take whole registers, so a narrower value is repeated to fill one."""
    element, lanes, width = element_type(dtype), 64 // dtype.itemsize, max(a.width for a in args)
    suffix, parts = f"{name}.{'ps' if element == 'float' else 'pd'}.512", []

    def register(value: Value, start: int) -> Value:
        picks = [(start + lane) % width for lane in range(lanes)]
        return f.shuffle(f.splat(value, max(width, 2)), None, picks)

    for start in range(0, width, lanes):
        if name == "vpermi2var":
            halves = args[1 : 1 + lanes], args[1 + lanes :]
            low, high = (Value(f"<{', '.join(map(str, half))}>", element, lanes) for half in halves)
            intrinsic, operands = suffix, [low, register(args[0], start), high]
        else:
            intrinsic, operands = f"mask.{suffix}", [register(arg, start) for arg in args]
            operands += [constant(_MANTISSA_FORM, "i32")] * (name == "getmant")
            operands += zeros(element, lanes), constant(-1, f"i{lanes}")
            operands.append(constant(_CURRENT_ROUNDING, "i32"))
        text = f.declare(f"llvm.x86.avx512.{intrinsic}", vector_type(element, lanes), operands)
        parts.append(f.pure(text, element, lanes, *operands))
    return f.shuffle(parts[0], None, range(width)) if width < lanes else f.concatenate(parts)


def _instruction(name: str, *operands: Expr) -> Expr:
    return Call(name, operands, operands[0].dtype)
