"""Elementwise operators: PyTorch's type promotion, and the formulas that are peculiar to it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from axloom.frontend.torch.aten.layouts import IR_DTYPES, TORCH_DTYPES
from axloom.frontend.torch.lowerings.registry import (
    MEAN,
    NUMBERS,
    Rule,
    Site,
    TensorOrScalar,
    aten,
    fitting_scalar,
    lowers,
    prims,
)
from axloom.ir.builder import Point
from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Const, Expr, Tensor, call, const, select
from axloom.ops import require, require_broadcast, require_one_dtype, scalars
from axloom.ops.elementwise import IN_TORCH, isnan, sigmoid
from axloom.ops.rearranging import broadcast, expand, with_dtype
from axloom.ops.scalars import is_one, scalar, scaled, widened

_NUMERIC = ("Tensor", "Optional[Tensor]", "number", "Optional[number]")


def elementwise(
    *operators: object,
    compares: bool = False,
    exact_scalar: bool = False,
    dtypes: Collection[DType] | None = None,
    rounds_steps: bool = False,
) -> Callable[[Rule], Rule]:
    """Register a formula, which gets each tensor and `Scalar` as an expression, and the rest as is.

    The expressions have the result's dtype or, if the operator `compares`, the operands' promoted
    one; a 16-bit float is then widened. With `exact_scalar`, a second operand that is a number or
    has one element skips the rounding to 16 bits, as in eager's multiplication. With
    `rounds_steps`, the formula also gets `steps_in`: the dtype of eager's intermediate values.
    Given `dtypes`, a tensor of any other is declined.
    """

    def register(formula: Rule) -> Rule:
        @lowers(*operators)
        def lower(site: Site, *args: Any, **kwargs: Any) -> Tensor:
            dtype = second = promoted(args) if compares else site.dtype
            for operand in args:
                if dtypes and isinstance(operand, Tensor):
                    require(operand.dtype in dtypes, f"an operand is of {operand.dtype}")
            if exact_scalar and (not isinstance(args[1], Tensor) or args[1].size == 1):
                second = dtype.computed_as
            extra = {"steps_in": second} if rounds_steps else {}

            def convert(position: int, value: Any, at: Point) -> Any:
                parameter = site.op._schema.arguments[position]
                if value is None or str(parameter.type) not in _NUMERIC:
                    return value
                # Eager makes a tensor of a number that is an operand, but not of one like `alpha`.
                is_operand = "Tensor" in str(parameter.type) or parameter.name in ("self", "other")
                if not is_operand and not isinstance(value, Tensor):
                    return fitting_scalar(value, dtype.computed_as)
                return widened(_element(site, value, at, second if position == 1 else dtype))

            def body(at: Point) -> Any:
                values = [convert(k, v, at) for k, v in enumerate((*args, *kwargs.values()))]
                named = dict(zip(kwargs, values[len(args) :]))
                return formula(*values[: len(args)], **named, **extra)

            return site.result(body)

        return formula

    return register


def _element(site: Site, operand: TensorOrScalar, at: Point, dtype: DType) -> Expr:
    value = broadcast(operand, at, site.shape) if isinstance(operand, Tensor) else operand
    return scalar(value, dtype)


def promoted(operands: Sequence[TensorOrScalar]) -> DType:
    """Tensors with axes decide, unless a 0-d tensor, or else a number, is of a higher kind."""
    tiers: tuple[list[torch.dtype], ...] = [], [], []
    for operand in operands:
        if isinstance(operand, Tensor):
            tiers[0 if operand.shape else 1].append(TORCH_DTYPES[operand.dtype])
        elif isinstance(operand, float) or (isinstance(operand, Expr) and operand.dtype.is_float):
            tiers[2].append(torch.get_default_dtype())
        else:
            tiers[2].append(torch.bool if isinstance(operand, bool | Expr) else torch.int64)
    dtypes = [IR_DTYPES[functools.reduce(torch.promote_types, tier)] for tier in tiers if tier]
    return max(dtypes, key=lambda dtype: (dtype.is_float, dtype.is_integer))


for _name, _each in IN_TORCH.items():
    elementwise(getattr(aten, _name), compares=_each.tests, dtypes=_each.dtypes)(_each.formula)

elementwise(aten.abs)(abs)
elementwise(aten.sign, aten.sgn)(scalars.sign)
elementwise(aten.frac)(lambda x: x - call("trunc", x))
elementwise(aten.reciprocal)(lambda x: 1 / x)
elementwise(aten.mul, exact_scalar=True)(scalars.mul)
elementwise(aten.floor_divide, exact_scalar=True, rounds_steps=True)(scalars.floor_divide)
elementwise(aten.remainder)(scalars.remainder)
elementwise(aten.fmod)(functools.partial(call, "remainder"))
elementwise(aten.xlogy)(lambda x, y: select(x.eq(0) & ~isnan(y), 0, x * call("log", y)))
elementwise(aten.round.default, dtypes=NUMBERS)(functools.partial(scalars.to_whole, "rint"))
for _name in ("floor", "ceil", "trunc"):
    elementwise(getattr(aten, _name), dtypes=NUMBERS)(functools.partial(scalars.to_whole, _name))
for _name in ("and", "or", "xor", "not"):  # The result is bool, so the operands arrive as bools.
    elementwise(getattr(aten, f"logical_{_name}"))(functools.partial(call, _name))


@elementwise("prims::fma")  # By name, since Dynamo defines it on first use.
def multiply_add(a: Expr, b: Expr, c: Expr) -> Expr:
    return call("fma", a, b, c) if a.dtype.is_float else a * b + c


@elementwise(aten.add)
def add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    if is_one(alpha) or a.dtype is DType.BOOL:
        return scalars.add(a, scaled(b, alpha))
    return multiply_add(b, alpha, a)


@elementwise(aten.sub)
def sub(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return a - b if is_one(alpha) else multiply_add(b, -alpha, a)


elementwise(aten.rsub)(lambda a, b, alpha: sub(b, a, alpha))
elementwise(aten.addcmul)(lambda x, a, b, value: multiply_add(scaled(a, value), b, x))
elementwise(aten.addcdiv, dtypes=FLOATS)(lambda x, a, b, value: x + scaled(a, value) / b)


@elementwise(aten.div, aten.true_divide, exact_scalar=True, rounds_steps=True)
def div(a: Expr, b: Expr, steps_in: DType, rounding_mode: str | None = None) -> Expr:
    if rounding_mode == "floor":
        return scalars.floor_divide(a, b, steps_in)
    if rounding_mode == "trunc":
        if not a.dtype.is_float:
            return call("quotient", a, b)
        return call("trunc", scalars.rounded(a / b, steps_in))
    return a / b


@elementwise(aten.lerp, dtypes=FLOATS)
def lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    """Measured from the nearer end, so that both ends are exact."""
    early = abs(weight) < 0.5
    return call("fma", select(early, weight, weight - 1), end - start, select(early, start, end))


@elementwise(aten.pow.Tensor_Scalar)
def power_by_number(x: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const):
        return scalars.constant_power(x, exponent.value)
    require(x.dtype.is_float, "an integer is raised to a power that may be negative")
    return call("pow", x, exponent)


@elementwise(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Expr, exponent: Expr) -> Expr:
    if x.dtype.is_float:
        return call("pow", x, exponent)
    require(x.dtype is not DType.BOOL, "its arguments are bools")
    # Of negative powers, only those of 1 and -1 do not round to zero.
    return select((exponent < 0) & abs(x).ne(1), 0, scalars.integer_power(x, exponent))


@elementwise(aten.round.decimals, dtypes=FLOATS)
def round_to_decimals(x: Expr, decimals: int) -> Expr:
    unit = 10.0 ** abs(decimals)
    return call("rint", x * unit) / unit if decimals >= 0 else call("rint", x / unit) * unit


def _equals(infinity: float, x: Expr) -> Expr:
    return x.eq(infinity) if x.dtype.is_float else const(False, DType.BOOL)


elementwise(aten.isposinf, compares=True)(functools.partial(_equals, math.inf))
elementwise(aten.isneginf, compares=True)(functools.partial(_equals, -math.inf))


@lowers(aten.nan_to_num)
def nan_to_num(site: Site, x: Tensor, *substitutes: float | None) -> Tensor:
    if not x.dtype.is_float:
        return x
    largest = torch.finfo(TORCH_DTYPES[x.dtype]).max
    nan, high, low = (
        scalar(default if given is None else given, x.dtype)
        for given, default in zip(substitutes, (0.0, largest, -largest))
    )

    def body(i: Point) -> Expr:
        value = widened(x[i])
        finite = select(value.eq(math.inf), high, select(value.eq(-math.inf), low, x[i]))
        return select(isnan(value), nan, finite)

    return site.result(body)


@lowers(aten.soft_margin_loss_backward.default)
def soft_margin_backward(site: Site, grad: Tensor, x: Tensor, target: Tensor, how: int) -> Tensor:
    """PyTorch's decomposition computes `sigmoid - 1`, which loses precision by cancellation."""
    require_one_dtype(grad, x, target)
    for operand in (grad, x, target):
        require_broadcast(site.build, operand.shape, site.shape)

    def element(i: Point) -> Expr:
        g, value, sign = (widened(broadcast(t, i, site.shape)) for t in (grad, x, target))
        slope = -sign * sigmoid(-sign * value) * g
        return slope / scalar(x.size, slope.dtype) if how == MEAN else slope

    return site.result(element)


@lowers(aten.where.self)
def where(site: Site, condition: Tensor, *sides: TensorOrScalar) -> Tensor:
    def element(i: Point) -> Expr:
        picked = broadcast(condition, i, site.shape)
        return select(picked, *(_element(site, side, i, site.dtype) for side in sides))

    return site.result(element)


@lowers(aten.masked_fill)
def masked_fill(site: Site, x: Tensor, mask: Tensor, value: TensorOrScalar) -> Tensor:
    filler = value if isinstance(value, Tensor) else fitting_scalar(value, site.dtype)
    return site.build.write_where(
        expand(site.build, x, site.shape),
        lambda i: (broadcast(mask, i, site.shape), _element(site, filler, i, site.dtype)),
    )


@lowers(aten._to_copy, prims.convert_element_type, aten.clone, aten.lift_fresh_copy)
def convert(site: Site, x: Tensor, *_: Any, **options: Any) -> Tensor:
    """No copy is made here. One that must have memory of its own is pinned later."""
    require(not options.get("pin_memory"), "it asks for pinned memory")
    return with_dtype(site.build, x, site.dtype)


@lowers(aten.copy.default)
def copy(site: Site, target: Tensor, source: TensorOrScalar, non_blocking: bool) -> Tensor:
    if isinstance(source, Tensor) and (source.shape, source.dtype) == (site.shape, site.dtype):
        return source
    return site.result(lambda i: _element(site, source, i, site.dtype))
