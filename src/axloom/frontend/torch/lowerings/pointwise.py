"""Elementwise arithmetic, comparisons, selection and casts."""

from __future__ import annotations

import functools
import math
from typing import Any

from axloom.frontend.torch.lowerings.elementwise import elementwise
from axloom.frontend.torch.lowerings.operands import (
    Operand,
    broadcast,
    element,
    fitting_scalar,
    is_constant,
    largest_finite,
)
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers, prims
from axloom.ir.builder import Point
from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Const, Expr, Tensor, call, const, select
from axloom.ops import require
from axloom.ops.elementwise import IN_TORCH, isnan
from axloom.ops.scalars import (
    floor_divide,
    mul,
    remainder,
    repeated_product,
    rounded,
    scalar,
    widened,
)

for _name, _shared in IN_TORCH.items():
    elementwise(getattr(aten, _name), compares=_shared.tests, dtypes=_shared.dtypes)(
        _shared.formula
    )

elementwise(aten.abs)(abs)
elementwise(aten.fmod)(functools.partial(call, "remainder"))

# The result of these is bool, so their operands arrive as truth values.
elementwise(aten.logical_and)(Expr.__and__)
elementwise(aten.logical_or)(Expr.__or__)
elementwise(aten.logical_xor)(Expr.__xor__)
elementwise(aten.logical_not)(Expr.__invert__)


def scaled(value: Expr, factor: Expr) -> Expr:
    return value if is_constant(factor, 1) else mul(value, factor)


@elementwise("prims::fma")  # By name, since Dynamo defines it on first use.
def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    return call("fma", a, b, c) if a.dtype.is_float else a * b + c


@elementwise(aten.add)
def add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    if a.dtype is DType.BOOL:
        return a | scaled(b, alpha)
    return a + b if is_constant(alpha, 1) else multiply_add(b, alpha, a)


@elementwise(aten.sub)
def sub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - b if is_constant(alpha, 1) else multiply_add(b, -alpha, a)


@elementwise(aten.rsub)
def rsub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return sub(b, a, alpha)


elementwise(aten.mul, exact_scalar=True)(mul)


@elementwise(aten.div, aten.true_divide, exact_scalar=True, rounds_steps=True)
def div(a: Expr, b: Expr, steps_in: DType, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return floor_divide(a, b, steps_in)
    if rounding_mode == "trunc":
        if not a.dtype.is_float:
            return call("quotient", a, b)
        return call("trunc", rounded(a / b, steps_in))
    return a / b


elementwise(aten.floor_divide, exact_scalar=True, rounds_steps=True)(floor_divide)


elementwise(aten.remainder)(remainder)


@elementwise(aten.addcmul)
def addcmul(x: Expr, a: Expr, b: Expr, value: Expr) -> Expr:
    return multiply_add(scaled(a, value), b, x)


@elementwise(aten.addcdiv, dtypes=FLOATS)
def addcdiv(x: Expr, a: Expr, b: Expr, value: Expr) -> Expr:
    return x + scaled(a, value) / b


@elementwise(aten.lerp, dtypes=FLOATS)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Measured from the nearer end, so that both ends are exact."""
    early = abs(weight) < 0.5
    return call("fma", select(early, weight, weight - 1), end - start, select(early, start, end))


@elementwise(aten.reciprocal)
def reciprocal(x: Expr) -> Expr:
    return 1 / x


@elementwise(aten.rsqrt)
def rsqrt(x: Expr) -> Expr:
    return 1 / call("sqrt", x)


@elementwise(aten.pow.Tensor_Scalar)
def power_by_number(x: Expr, exponent: Expr) -> Expr:
    if not isinstance(exponent, Const):
        require(x.dtype.is_float, "an integer is raised to a power that may be negative")
        return power(x, exponent)
    count = exponent.value
    if not x.dtype.is_float:
        require(count >= 0, "an integer is raised to a negative power")
        return repeated_product(x, int(count))
    if count in (0, 1, 2, 3):
        return repeated_product(x, int(count))
    if count in (-1, -2):
        return 1 / repeated_product(x, int(-count))
    if count in (0.5, -0.5):
        return call("sqrt", x) if count > 0 else rsqrt(x)
    return power(x, exponent)


@elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Expr, exponent: Expr) -> Expr:
    if x.dtype.is_float:
        return call("pow", x, exponent)
    require(x.dtype is not DType.BOOL, "its arguments are bools")
    result, square = const(1, x.dtype), x
    for bit in range(8 * x.dtype.itemsize - x.dtype.is_signed):
        result = select((exponent & 1 << bit).ne(0), result * square, result)
        square = square * square
    # Of negative powers, only those of 1 and -1 do not round to zero.
    return select((exponent < 0) & abs(x).ne(1), 0, result)


def _rounding(primitive: str, x: Expr) -> Expr:
    require(x.dtype is not DType.BOOL, "a bool is rounded")
    return call(primitive, x) if x.dtype.is_float else x


for _name in ("floor", "ceil", "trunc"):
    elementwise(getattr(aten, _name))(functools.partial(_rounding, _name))
elementwise(aten.round.default)(functools.partial(_rounding, "rint"))


@elementwise(aten.round.decimals, dtypes=FLOATS)
def round_to_decimals(x: Expr, decimals: int) -> Expr:
    unit = 10.0 ** abs(decimals)
    return call("rint", x * unit) / unit if decimals >= 0 else call("rint", x / unit) * unit


@elementwise(aten.frac)
def frac(x: Expr) -> Expr:
    return x - call("trunc", x)


@elementwise(aten.sign, aten.sgn)
def sign(x: Expr) -> Expr:
    return x if x.dtype is DType.BOOL else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


@elementwise(aten.isposinf, compares=True)
def isposinf(x: Expr) -> Expr:
    return x.eq(math.inf) if x.dtype.is_float else const(False, DType.BOOL)


@elementwise(aten.isneginf, compares=True)
def isneginf(x: Expr) -> Expr:
    return x.eq(-math.inf) if x.dtype.is_float else const(False, DType.BOOL)


@elementwise(aten.clamp)
def clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    x = x if low is None else call("max", x, low)
    return x if high is None else call("min", x, high)


@elementwise(aten.xlogy)
def xlogy(x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & ~isnan(y), 0, x * call("log", y))


@lowers(aten.nan_to_num)
def nan_to_num(site: Site, x: Tensor, *substitutes: float | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = largest_finite(x.dtype)
    nan, high, low = (
        scalar(default if given is None else given, x.dtype)
        for given, default in zip(substitutes, (0.0, largest, -largest))
    )

    def body(i: Point) -> Expr:
        value = widened(x[i])
        finite = select(isposinf(value), high, select(isneginf(value), low, x[i]))
        return select(isnan(value), nan, finite)

    return site.result(body)


@lowers(aten.where.self)
def where(site: Site, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return site.result(
        lambda i: select(
            broadcast(condition, i, site.shape),
            *(element(side, i, site.shape, site.dtype) for side in (a, b)),
        )
    )


@lowers(aten.masked_fill)
def masked_fill(site: Site, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    filler = value if isinstance(value, Tensor) else fitting_scalar(value, site.dtype)
    return site.build.write_where(
        site.result(lambda i: broadcast(x, i, site.shape)) if x.shape != site.shape else x,
        lambda i: (broadcast(mask, i, site.shape), element(filler, i, site.shape, site.dtype)),
    )


@lowers(aten._to_copy, prims.convert_element_type, aten.clone, aten.lift_fresh_copy)
def convert(site: Site, x: Tensor, *_: Any, **options: Any) -> Tensor:
    """Where a copy must be in memory of its own, it is pinned later."""
    require(not options.get("pin_memory"), "it asks for pinned memory")
    return x if x.dtype is site.dtype else site.result(lambda i: x[i])


@lowers(aten.copy.default)
def copy(site: Site, target: Tensor, source: Operand, non_blocking: bool) -> Tensor:
    if isinstance(source, Tensor) and (source.shape, source.dtype) == (site.shape, site.dtype):
        return source
    return site.result(lambda i: element(source, i, site.shape, site.dtype))
