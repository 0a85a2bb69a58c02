"""Elementwise operations, each declared once, with its name in each framework that has it.

A formula is made of the IR's primitives, so targets, fusion, sharding and export need no more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from axloom.ir.dtype import FLOATS, DType
from axloom.ir.expr import Expr, call, const, select
from axloom.ops import require
from axloom.ops.scalars import scaled

Formula = TypeVar("Formula", bound=Callable[..., Expr])


@dataclass(frozen=True)
class Operation:
    formula: Callable[..., Expr]
    """The front end broadcasts and promotes the operands, and widens 16-bit floats to float32."""
    dtypes: Collection[DType] | None = None
    """If given, operands of any other dtype are left to the framework."""
    tests: bool = False
    """Whether the result is a bool while the operands keep their own dtype, as in a comparison."""


IN_TORCH: dict[str, Operation] = {}
"""By the name of the ATen operator."""
IN_NUMPY: dict[str, Operation] = {}
"""By the name of NumPy's ufunc, or as "scipy.special.erf"."""


def operation(
    torch: str = "", numpy: str = "", dtypes: Collection[DType] | None = None, tests: bool = False
) -> Callable[[Formula], Formula]:
    """Declare a formula under its names in each framework, separated by spaces."""

    def declare(formula: Formula) -> Formula:
        for table, names in ((IN_TORCH, torch), (IN_NUMPY, numpy)):
            table.update(dict.fromkeys(names.split(), Operation(formula, dtypes, tests)))
        return formula

    return declare


def _primitive(name: str, torch: str, numpy: str) -> None:
    operation(torch=torch, numpy=numpy)(functools.partial(call, name))


for _name in ("sqrt", "exp", "expm1", "exp2", "log", "log1p", "log2", "log10", "hypot", "copysign"):
    _primitive(_name, _name, _name)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    _primitive(_name, _name, _name)
    _primitive(f"a{_name}", f"a{_name}", f"arc{_name}")
for _name in ("and", "or", "xor"):
    _primitive(_name, f"bitwise_{_name}", f"bitwise_{_name}")
_primitive("not", "bitwise_not", "invert")
_primitive("shift_left", "bitwise_left_shift __lshift__", "left_shift")
_primitive("shift_right", "bitwise_right_shift __rshift__", "right_shift")
_primitive("neg", "neg", "negative")
_primitive("max", "maximum clamp_min", "maximum")
_primitive("min", "minimum clamp_max", "minimum")
_primitive("atan2", "atan2", "arctan2")
_primitive("erf", "erf", "scipy.special.erf")
_primitive("erfc", "erfc", "scipy.special.erfc")

operation(torch="eq", numpy="equal", tests=True)(Expr.eq)
operation(torch="ne", numpy="not_equal", tests=True)(Expr.ne)
operation(torch="lt", numpy="less", tests=True)(Expr.__lt__)
operation(torch="le", numpy="less_equal", tests=True)(Expr.__le__)
operation(torch="gt", numpy="greater", tests=True)(Expr.__gt__)
operation(torch="ge", numpy="greater_equal", tests=True)(Expr.__ge__)


@operation(torch="signbit", numpy="signbit", tests=True)
def signbit(x: Expr) -> Expr:
    return (call("copysign", 1, x) if x.dtype.is_float else x) < 0


@operation(torch="isnan", numpy="isnan", tests=True)
def isnan(x: Expr) -> Expr:
    return x.ne(x)


@operation(torch="isinf", numpy="isinf", tests=True)
def isinf(x: Expr) -> Expr:
    return abs(x).eq(math.inf) if x.dtype.is_float else const(False, DType.BOOL)


@operation(torch="fmax", numpy="fmax")
def fmax(a: Expr, b: Expr) -> Expr:
    return select(isnan(a) | (b > a), b, a)


@operation(torch="fmin", numpy="fmin")
def fmin(a: Expr, b: Expr) -> Expr:
    return select(isnan(a) | (b < a), b, a)


@operation(torch="clamp hardtanh")
def clamp(x: Expr, low: Expr | float | None, high: Expr | float | None) -> Expr:
    x = x if low is None else call("max", x, low)
    return x if high is None else call("min", x, high)


@operation(torch="rsqrt")
def rsqrt(x: Expr) -> Expr:
    return 1 / call("sqrt", x)


@operation(torch="logaddexp", numpy="logaddexp", dtypes=FLOATS)
def logaddexp(a: Expr, b: Expr) -> Expr:
    general = call("max", a, b) + call("log1p", call("exp", -abs(a - b)))
    return select(isinf(a) & a.eq(b), a, general)


@operation(torch="nextafter", numpy="nextafter", dtypes=(DType.FLOAT32, DType.FLOAT64))
def nextafter(x: Expr, goal: Expr) -> Expr:
    """Floats of one sign are ordered as their bits are."""
    start = select(x.eq(0), call("copysign", 0, goal), x)
    bits = start.bitcast(DType.INT32 if x.dtype is DType.FLOAT32 else DType.INT64)
    is_outward = x.eq(0) | (x < goal).eq(x > 0)
    stepped = select(is_outward, bits + 1, bits - 1).bitcast(x.dtype)
    return select(isnan(x) | isnan(goal), math.nan, select(x.eq(goal), goal, stepped))


# ---- Activation functions, and the gradients of the common ones ----------------------------------

_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


@operation(torch="sigmoid", numpy="scipy.special.expit")
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


@operation(torch="relu")
def relu(x: Expr) -> Expr:
    require(x.dtype is not DType.BOOL, "its argument is a bool")
    return call("max", x, 0)


@operation(torch="threshold")
def threshold(x: Expr, limit: Expr, value: Expr) -> Expr:
    return select(x <= limit, value, x)


@operation(torch="threshold_backward")
def threshold_backward(grad: Expr, x: Expr, limit: Expr) -> Expr:
    return select(x <= limit, 0, grad)


@operation(torch="leaky_relu", dtypes=FLOATS)
def leaky_relu(x: Expr, slope: Expr) -> Expr:
    return select(x > 0, x, x * slope)


@operation(torch="hardsigmoid", dtypes=FLOATS)
def hardsigmoid(x: Expr) -> Expr:
    return clamp(x + 3, 0, 6) / 6


@operation(torch="hardswish", dtypes=FLOATS)
def hardswish(x: Expr) -> Expr:
    return x * clamp(x + 3, 0, 6) / 6


@operation(torch="elu", dtypes=FLOATS)
def elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return scaled(select(x > 0, x, scaled(call("expm1", scaled(x, input_scale)), alpha)), scale)


@operation(torch="sigmoid_backward")
def sigmoid_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y) * y


@operation(torch="tanh_backward")
def tanh_backward(grad: Expr, y: Expr) -> Expr:
    return grad * (1 - y * y)


@operation(torch="silu", dtypes=FLOATS)
def silu(x: Expr) -> Expr:
    return x / (1 + call("exp", -x))


@operation(torch="silu_backward")
def silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@operation(torch="softplus", dtypes=FLOATS)
def softplus(x: Expr, beta: Expr, limit: Expr) -> Expr:
    steep = scaled(x, beta)
    return select(steep > limit, x, call("log1p", call("exp", steep)) / beta)


@operation(torch="mish", dtypes=FLOATS)
def mish(x: Expr) -> Expr:
    return x * call("tanh", call("log1p", call("exp", x)))


def _gelu_step(x: Expr, approximate: str) -> Expr:
    """`2 * cdf(x) - 1` for the standard normal distribution, or its approximation by tanh."""
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    if approximate == "tanh":
        return call("tanh", _GELU_SLOPE * (x + _GELU_CUBIC * (x * x * x)))
    return call("erf", x * math.sqrt(0.5))


@operation(torch="gelu", dtypes=FLOATS)
def gelu(x: Expr, approximate: str) -> Expr:
    return x * 0.5 * (1 + _gelu_step(x, approximate))


@operation(torch="gelu_backward")
def gelu_backward(grad: Expr, x: Expr, approximate: str) -> Expr:
    step = _gelu_step(x, approximate)
    if approximate == "tanh":
        slope = (1 - step * step) * _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x))
    else:
        slope = call("exp", x * x * -0.5) * _GELU_SLOPE
    return grad * 0.5 * (1 + step + x * slope)
