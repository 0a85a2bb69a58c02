"""How reductions, scans and scatters fold values into a state, which may be a tuple."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, const, select

State: TypeAlias = Sequence[Expr]


class Combiner(enum.Enum):
    """An associative and commutative operation, so that values may be folded in any order.

    A member's name is how the IR prints it.
    """

    sum = enum.auto()
    product = enum.auto()
    max = enum.auto()
    min = enum.auto()
    nanmax = enum.auto()
    """Ignores NaN. It is cheaper than `max`, and is enough where a NaN reaches the result by
    another way, as in softmax."""
    argmax = enum.auto()
    argmin = enum.auto()
    """The state of argmax and argmin is (value, position). The first NaN wins, or else the first of
    equal extremes."""

    def __str__(self) -> str:
        return self.name

    def start(self, dtypes: Sequence[DType]) -> State:
        """The identity: the state that changes nothing when it is folded in."""
        if self in (ARGMAX, ARGMIN):
            value, position = dtypes
            return *(MAX if self is ARGMAX else MIN).start([value]), *MIN.start([position])
        if self in (SUM, PRODUCT):
            return [const(int(self is PRODUCT), dtype) for dtype in dtypes]
        return [const(dtype.highest if self is MIN else dtype.lowest, dtype) for dtype in dtypes]

    def fold(self, state: State, new: State) -> State:
        """The next state, from the state so far and a new one."""
        if self in (ARGMAX, ARGMIN):
            (best, best_at), (value, at) = state, new
            earlier = at < best_at
            wins = (value > best if self is ARGMAX else value < best) | (value.eq(best) & earlier)
            if value.dtype.is_float:
                wins = wins | (value.ne(value) & (best.eq(best) | earlier))
            return select(wins, value, best), select(wins, at, best_at)
        pairs = zip(state, new, strict=True)
        if self is MAX_IGNORING_NAN:
            return [select(b > a, b, a) for a, b in pairs]
        return [call(_PRIMITIVE[self], a, b) for a, b in pairs]


SUM, PRODUCT, MAX, MIN = Combiner.sum, Combiner.product, Combiner.max, Combiner.min
MAX_IGNORING_NAN, ARGMAX, ARGMIN = Combiner.nanmax, Combiner.argmax, Combiner.argmin
_PRIMITIVE = {SUM: "add", PRODUCT: "mul", MAX: "max", MIN: "min"}
_ROUNDING = {DType.FLOAT32: 2.0**-15, DType.FLOAT64: 2.0**-40}
"""The relative rounding error that a sum of equal squares may have."""


def for_dtype(combiner: Combiner, dtype: DType) -> Combiner:
    """Bools have no arithmetic: their sum is "any", and their product "all"."""
    return {SUM: MAX, PRODUCT: MIN}.get(combiner, combiner) if dtype is DType.BOOL else combiner


def estimated_mean(total: Expr, count: Expr, dtype: DType) -> Expr:
    """A first estimate of the mean. If the sum has overflowed, any finite value serves."""
    return select(abs(total) < math.inf, total / count, 0).to(dtype)


def squared_deviations(squares: Expr, drift: Expr, offset: Expr) -> Expr:
    """The sum of `(x - mean)^2`, from the sums of `d^2` and of `d`, and the mean of `d`.

    This is the corrected two-pass algorithm of Chan, Golub and LeVeque, with `d = x - estimate`:

        mean = estimate + sum(d) / n;    sum of (x - mean)^2 = sum(d^2) - sum(d)^2 / n

    For constant data the two terms differ by rounding alone, and the result is exactly zero.
    """
    # Squares that overflow give infinity, but an infinite element gives NaN.
    largest, product = float(np.finfo(squares.dtype.numpy).max), drift * offset
    excess = squares + (drift - drift) - select(product < largest, product, largest)
    return select(excess < squares * _ROUNDING[squares.dtype], 0, excess)
