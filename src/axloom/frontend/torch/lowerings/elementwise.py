"""Turns a function of scalar expressions into the lowering of an elementwise operator."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from axloom.frontend.torch.lowerings.operands import element, fitting_scalar, promoted
from axloom.frontend.torch.lowerings.registry import Rule, Site, lowers
from axloom.ir.builder import Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ops import require
from axloom.ops.scalars import widened

_NUMERIC = ("Tensor", "Optional[Tensor]", "number", "Optional[number]")


def elementwise(
    *operators: object,
    compares: bool = False,
    exact_scalar: bool = False,
    dtypes: Collection[DType] | None = None,
    rounds_steps: bool = False,
) -> Callable[[Rule], Rule]:
    """The function gets each tensor and `Scalar` argument as an expression, and the rest as is.

    Those are of the result's dtype or, if it `compares`, of the operands' promoted one; a 16-bit
    float is then widened. With `exact_scalar`, a second operand that is a number or has one
    element skips the rounding to 16 bits, as in eager's multiplication. With `rounds_steps`, the
    function also gets `steps_in`: the dtype in which eager holds what lies between its steps.
    Given `dtypes`, it declines a tensor of any other.
    """

    def register(function: Rule) -> Rule:
        def lower(site: Site, *args: Any, **kwargs: Any) -> Tensor:
            parameters = site.op._schema.arguments
            dtype = promoted(args) if compares else site.dtype
            for operand in args:
                if dtypes and isinstance(operand, Tensor):
                    require(operand.dtype in dtypes, f"an operand is of {operand.dtype}")
            second = dtype.computed_as if exact_scalar and _is_single(args[1]) else dtype
            extra = {"steps_in": second} if rounds_steps else {}

            def convert(position: int, value: Any, at: Point) -> Any:
                parameter = parameters[position]
                if value is None or str(parameter.type) not in _NUMERIC:
                    return value
                if not isinstance(value, Tensor) and not _is_operand(parameter):
                    return fitting_scalar(value, dtype.computed_as)
                return widened(element(value, at, site.shape, second if position == 1 else dtype))

            def body(at: Point) -> Expr:
                values = [convert(k, v, at) for k, v in enumerate((*args, *kwargs.values()))]
                result: Expr = function(
                    *values[: len(args)], **dict(zip(kwargs, values[len(args) :])), **extra
                )
                return result

            return site.result(body)

        lowers(*operators)(lower)
        return function

    return register


def _is_operand(parameter: Any) -> bool:
    """Eager makes a tensor of such a number, and keeps others, like `alpha`, as they are."""
    return "Tensor" in str(parameter.type) or parameter.name in ("self", "other")


def _is_single(operand: Any) -> bool:
    return not isinstance(operand, Tensor) or operand.size == 1
