"""Elementary functions and divisions as branch-free expressions, expanded inline on vectors.

Each function is within 4 ULP and treats NaN, infinities, signed zeros and subnormals as the C
library does. They rely on exact IEEE arithmetic: no operation here may be reordered or contracted.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr
from axloom.targets.cpu.maths import avx512, division, exponential, logarithmic, trigonometric

Formula: TypeAlias = Callable[..., Expr]

_FLOATS, _LONGS = (DType.FLOAT32, DType.FLOAT64), (DType.INT64, DType.UINT64)
_INTEGERS = [dtype for dtype in DType if dtype.is_integer]
_FUNCTIONS: tuple[Formula, ...] = (
    *(exponential.exp, exponential.exp2, exponential.expm1, exponential.erf, exponential.erfc),
    *(exponential.sinh, exponential.cosh, exponential.tanh),
    *(logarithmic.log, logarithmic.log2, logarithmic.log10, logarithmic.log1p),
    *(logarithmic.asinh, logarithmic.acosh, logarithmic.atanh, logarithmic.pow),
    *(trigonometric.sin, trigonometric.cos, trigonometric.tan, trigonometric.hypot),
    *(trigonometric.asin, trigonometric.acos, trigonometric.atan, trigonometric.atan2),
)

APPROXIMATIONS = {(each.__name__, dtype): each for each in _FUNCTIONS for dtype in _FLOATS}
EXPANSIONS: dict[tuple[str, DType], Formula] = {
    **APPROXIMATIONS,
    **{("remainder", dtype): division.remainder for dtype in _FLOATS},
    **{("remainder", dtype): division.integer_remainder for dtype in _INTEGERS},
    **{("quotient", dtype): division.integer_quotient for dtype in _INTEGERS},
}
WITH_AVX512: dict[tuple[str, DType], Formula] = {
    **EXPANSIONS,
    **{("exp", dtype): avx512.exp for dtype in _FLOATS},
    ("log", DType.FLOAT32): avx512.log,
    ("erf", DType.FLOAT32): avx512.erf,
}

_EXTREME_FLOATS: dict[str, tuple[Formula, Formula]] = {
    "sin": (trigonometric.is_too_many_turns, trigonometric.far_sin),
    "cos": (trigonometric.is_too_many_turns, trigonometric.far_cos),
    "tan": (trigonometric.is_too_many_turns, trigonometric.far_tan),
    "sinh": (exponential.is_near_overflow, exponential.far_sinh),
    "cosh": (exponential.is_near_overflow, exponential.far_cosh),
    "atan2": (trigonometric.sum_may_overflow, trigonometric.far_atan2),
    "hypot": (trigonometric.squares_leave_range, trigonometric.rescaled_hypot),
    "pow": (logarithmic.either_is_infinite_or_nan, logarithmic.limit_of_pow),
    "remainder": (division.has_huge_quotient, division.long_remainder),
}
_EXTREME_LONGS: dict[str, tuple[Formula, Formula]] = {
    "quotient": (division.exceeds_a_float, division.long_integer_quotient),
    "remainder": (division.exceeds_a_float, division.long_integer_remainder),
}
EXTREMES = {
    (name, dtype): pair
    for table, dtypes in ((_EXTREME_FLOATS, _FLOATS), (_EXTREME_LONGS, _LONGS))
    for name, pair in table.items()
    for dtype in dtypes
}
"""A condition on the arguments under which the expansion is wrong, and the formula that is right
there. The latter is kept out of line, for the vectors that need it, and may use any primitive."""
