"""The scalar operations that targets implement, each with its meaning in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Primitive:
    arity: int
    accepts: str
    """The allowed kinds of the operands' one dtype: b(ool), i(nteger), f(loat32 or 64)."""
    reference: Callable[..., Any]
    cost: int = 1
    """The approximate number of vector instructions that it compiles to."""
    float64_cost: int | None = None
    """The cost in float64, if a longer polynomial makes it higher."""
    compares: bool = False


def _truncated_quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    return np.asarray(a, np.float64) * b + c


def _scalar_function(function: Callable[[float], float]) -> Callable[[Any], Any]:
    return np.vectorize(function, otypes=[np.float64])


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(2, "if", np.add),
    "sub": Primitive(2, "if", np.subtract),
    "mul": Primitive(2, "if", np.multiply),
    "div": Primitive(2, "f", np.divide, 6),
    "fma": Primitive(3, "f", _fused_multiply_add),
    # These two round toward zero. An integer divisor of zero raises IntegerDivisionError.
    "quotient": Primitive(2, "i", _truncated_quotient, 20),
    "remainder": Primitive(2, "if", np.fmod, 24),
    "neg": Primitive(1, "if", np.negative),
    "abs": Primitive(1, "if", np.abs),
    # These two return NaN if either operand is NaN.
    "max": Primitive(2, "bif", np.maximum, 2),
    "min": Primitive(2, "bif", np.minimum, 2),
    "and": Primitive(2, "bi", np.bitwise_and),
    "or": Primitive(2, "bi", np.bitwise_or),
    "xor": Primitive(2, "bi", np.bitwise_xor),
    "not": Primitive(1, "bi", np.invert),
    # A count that is negative or too large shifts every bit out.
    "shift_left": Primitive(2, "i", np.left_shift),
    "shift_right": Primitive(2, "i", np.right_shift),
    "eq": Primitive(2, "bif", np.equal, compares=True),
    "ne": Primitive(2, "bif", np.not_equal, compares=True),
    "lt": Primitive(2, "bif", np.less, compares=True),
    "le": Primitive(2, "bif", np.less_equal, compares=True),
    # Marks a zero whose products may be skipped, even where the other factor is NaN.
    "negligible": Primitive(1, "f", np.positive, 0),
    "copysign": Primitive(2, "f", np.copysign, 2),
    "floor": Primitive(1, "f", np.floor),
    "ceil": Primitive(1, "f", np.ceil),
    "trunc": Primitive(1, "f", np.trunc),
    "rint": Primitive(1, "f", np.rint),
    "sqrt": Primitive(1, "f", np.sqrt, 8),
    # From here on, the names are those of the C library.
    "exp": Primitive(1, "f", np.exp, 16, 28),
    "exp2": Primitive(1, "f", np.exp2, 20, 28),
    "expm1": Primitive(1, "f", np.expm1, 20, 28),
    "log": Primitive(1, "f", np.log, 24, 40),
    "log2": Primitive(1, "f", np.log2, 32, 44),
    "log10": Primitive(1, "f", np.log10, 32, 44),
    "log1p": Primitive(1, "f", np.log1p, 32, 48),
    "sin": Primitive(1, "f", np.sin, 40, 48),
    "cos": Primitive(1, "f", np.cos, 40, 48),
    "tan": Primitive(1, "f", np.tan, 40, 48),
    "asin": Primitive(1, "f", np.arcsin, 28, 36),
    "acos": Primitive(1, "f", np.arccos, 32, 40),
    "atan": Primitive(1, "f", np.arctan, 32, 40),
    "atan2": Primitive(2, "f", np.arctan2, 52, 60),
    "sinh": Primitive(1, "f", np.sinh, 32, 36),
    "cosh": Primitive(1, "f", np.cosh, 32, 36),
    "tanh": Primitive(1, "f", np.tanh, 24, 32),
    "pow": Primitive(2, "f", np.power, 140),
    "hypot": Primitive(2, "f", np.hypot, 28),
    "erf": Primitive(1, "f", _scalar_function(math.erf), 24, 52),
    "erfc": Primitive(1, "f", _scalar_function(math.erfc), 60, 80),
    "asinh": Primitive(1, "f", np.arcsinh, 56, 72),
    "acosh": Primitive(1, "f", np.arccosh, 52, 68),
    "atanh": Primitive(1, "f", np.arctanh, 48, 64),
}
