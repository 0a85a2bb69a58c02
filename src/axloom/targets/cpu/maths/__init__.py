"""Elementary functions as branch-free expressions, expanded inline on vectors.

Each is within 4 ULP and treats NaN, infinities, signed zeros and subnormals as the C library
does. They rely on exact IEEE arithmetic: no operation here may be reordered or contracted.
"""

from __future__ import annotations

from collections.abc import Callable

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr
from axloom.targets.cpu.maths import exponential, trigonometric

_BOTH_WIDTHS: tuple[Callable[..., Expr], ...] = (
    *(exponential.exp, exponential.exp2, exponential.expm1),
    *(exponential.sinh, exponential.cosh, exponential.tanh),
    *(exponential.log, exponential.log2, exponential.log10, exponential.log1p),
    *(trigonometric.sin, trigonometric.cos, trigonometric.tan),
    *(trigonometric.asin, trigonometric.acos, trigonometric.atan, trigonometric.atan2),
    *(exponential.pow, exponential.hypot),
)

APPROXIMATIONS: dict[tuple[str, DType], Callable[..., Expr]] = {
    (function.__name__, dtype): function
    for function in _BOTH_WIDTHS
    for dtype in (DType.FLOAT32, DType.FLOAT64)
} | {("erf", DType.FLOAT32): exponential.erf}

NEEDS_LIBRARY: dict[str, Callable[..., Expr]] = {
    "sin": trigonometric.is_too_many_turns,
    "cos": trigonometric.is_too_many_turns,
    "tan": trigonometric.is_too_many_turns,
    "sinh": exponential.is_near_overflow,
    "cosh": exponential.is_near_overflow,
    "atan2": trigonometric.sum_may_overflow,
    "pow": exponential.either_is_infinite_or_nan,
    "hypot": exponential.squares_leave_range,
}
"""Conditions on the arguments, rarely true, under which the C library must be called instead."""
