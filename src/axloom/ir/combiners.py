"""How reductions, scans and scatters fold values into a state, which may be a tuple."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, call, const, select

State: TypeAlias = Sequence[Expr]


@dataclass(frozen=True, eq=False)
class Combiner:
    """Associative and commutative, so that values may be folded in any order."""

    name: str
    start: Callable[[Sequence[DType]], State]
    """The state that changes nothing when folded in."""
    fold: Callable[[State, State], State]
    """From the state so far and a new one, the next."""

    def __repr__(self) -> str:
        return self.name


def _simple(name: str, start: Callable[[DType], float], fold: Callable[..., Expr]) -> Combiner:
    return Combiner(
        name,
        lambda dtypes: [const(start(dtype), dtype) for dtype in dtypes],
        lambda state, new: [fold(a, b) for a, b in zip(state, new, strict=True)],
    )


def _extreme_with_position(name: str, largest: bool) -> Combiner:
    """The state is (value, position). The first NaN wins, or else the first of equal extremes."""

    def start(dtypes: Sequence[DType]) -> State:
        value, position = dtypes
        worst = value.lowest if largest else value.highest
        return const(worst, value), const(position.highest, position)

    def fold(state: State, new: State) -> State:
        (best, best_at), (value, at) = state, new
        earlier = at < best_at
        wins = (value > best if largest else value < best) | (value.eq(best) & earlier)
        if value.dtype.is_float:
            wins = wins | (value.ne(value) & (best.eq(best) | earlier))
        return select(wins, value, best), select(wins, at, best_at)

    return Combiner(name, start, fold)


SUM = _simple("sum", lambda _: 0, lambda a, b: a + b)
PRODUCT = _simple("product", lambda _: 1, lambda a, b: a * b)
MAX = _simple("max", lambda dtype: dtype.lowest, lambda a, b: call("max", a, b))
MIN = _simple("min", lambda dtype: dtype.highest, lambda a, b: call("min", a, b))
MAX_IGNORING_NAN = _simple("nanmax", lambda dtype: dtype.lowest, lambda a, b: select(b > a, b, a))
"""Cheaper than MAX; enough where a NaN reaches the result by another way, as in softmax."""
ARGMAX = _extreme_with_position("argmax", largest=True)
ARGMIN = _extreme_with_position("argmin", largest=False)


def for_dtype(combiner: Combiner, dtype: DType) -> Combiner:
    """Bools have no arithmetic: their sum is "any", and their product "all"."""
    return {SUM: MAX, PRODUCT: MIN}.get(combiner, combiner) if dtype is DType.BOOL else combiner
