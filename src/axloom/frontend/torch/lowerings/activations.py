"""Activation functions, and the gradients of the common ones."""

from __future__ import annotations

import math

from axloom.frontend.torch.lowerings.elementwise import elementwise
from axloom.frontend.torch.lowerings.operands import MEAN, broadcast, require_one_dtype
from axloom.frontend.torch.lowerings.pointwise import clamp, scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Expr, Tensor, call, select
from axloom.ops import require
from axloom.ops.elementwise import sigmoid
from axloom.ops.scalars import scalar, widened

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@elementwise(aten.relu)
def relu(x: Expr) -> Expr:
    require(x.dtype is not DType.BOOL, "its argument is a bool")
    return call("max", x, 0)


@elementwise(aten.threshold)
def threshold(x: Expr, limit: Expr, value: Expr) -> Expr:
    return select(x <= limit, value, x)


@elementwise(aten.threshold_backward)
def threshold_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return select(x <= limit, 0, grad)


@elementwise(aten.leaky_relu, dtypes=FLOATS)
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return select(x > 0, x, x * slope)


elementwise(aten.hardtanh)(clamp)


@elementwise(aten.hardsigmoid, dtypes=FLOATS)
def hardsigmoid(x: Expr) -> Expr:
    return clamp(x + 3, 0, 6) / 6


@elementwise(aten.hardswish, dtypes=FLOATS)
def hardswish(x: Expr) -> Expr:
    return x * clamp(x + 3, 0, 6) / 6


@elementwise(aten.elu, dtypes=FLOATS)
def elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return scaled(select(x > 0, x, scaled(call("expm1", scaled(x, input_scale)), alpha)), scale)


@elementwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y) * y


@elementwise(aten.tanh_backward)
def tanh_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y * y)


@elementwise(aten.silu, dtypes=FLOATS)
def silu(x: Expr) -> Expr:
    return x / (1 + call("exp", -x))


@elementwise(aten.silu_backward)
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@elementwise(aten.softplus, dtypes=FLOATS)
def softplus(x: Expr, beta: Expr, limit: Expr) -> Expr:
    steep = scaled(x, beta)
    return select(steep > limit, x, call("log1p", call("exp", steep)) / beta)


@elementwise(aten.mish, dtypes=FLOATS)
def mish(x: Expr) -> Expr:
    return x * call("tanh", call("log1p", call("exp", x)))


def _gelu_step(x: Expr, approximate: str) -> Expr:
    """Twice the normal distribution function, less one."""
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    if approximate == "tanh":
        return call("tanh", _GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))
    return call("erf", x * math.sqrt(0.5))


@elementwise(aten.gelu, dtypes=FLOATS)
def gelu(x: Expr, approximate: str) -> Expr:
    return x * 0.5 * (1 + _gelu_step(x, approximate))


@elementwise(aten.gelu_backward)
def gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    step = _gelu_step(x, approximate)
    if approximate == "tanh":
        slope = (1 - step * step) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        slope = call("exp", x * x * -0.5) * _GELU_SLOPE
    return grad * 0.5 * (1 + step + x * slope)


@lowers(aten.soft_margin_loss_backward.default)
def soft_margin_backward(site: Site, grad: Tensor, x: Tensor, target: Tensor, how: int) -> Tensor:
    """PyTorch's decomposition takes `sigmoid - 1`, which cancels."""
    require_one_dtype(grad, x, target)
    for operand in (grad, x, target):
        site.require_broadcast(operand.shape, site.shape)

    def element(i: Point) -> Expr:
        g, value, sign = (widened(broadcast(t, i, site.shape)) for t in (grad, x, target))
        slope = -sign * sigmoid(-sign * value) * g
        return slope / scalar(x.size, slope.dtype) if how == MEAN else slope

    return site.result(element)
