"""Proves that an index stays in bounds wherever the guards around its read let it be evaluated.

    np.where(i >= 1, x[i - 1], 0)     proved: i - 1 >= 0 is the guard itself
    x[i + 1], for i < len(x)          refuted by `survey`, at the last i
    x[i * i % 7 + j * j]              neither, if the loops are long: checked at run time

Loop kernels and loaded files need this, because their indices do not come from a front end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from axloom.ir.expr import Guards
from axloom.ir.index import (
    Atom,
    Index,
    Minimum,
    Quotient,
    Symbol,
    bounds_of,
    evaluate,
    hint,
    is_nonnegative,
    nested_atoms,
    terms_of,
    variables_of,
)

# Limits on effort. Beyond them a proof fails, or a survey is incomplete.
_MOST_STEPS = 5
_MOST_TRIES = 400
_MOST_CASES = 16
_MOST_POINTS = 1 << 16


class SizeAssumptions(Protocol):
    def at_most(self, left: Index, right: Index) -> bool:
        """Whether `left <= right` at the example sizes. If so, a guard requires it of each call."""


@dataclass(frozen=True)
class Survey:
    """The values that an index was seen to take at the example sizes."""

    reached: tuple[int, int] | None
    """The least and the greatest value, or None if the guards exclude every point."""
    is_complete: bool
    """Whether every point was tried and all sizes are constants."""


def is_proved_within(index: Index, extent: Index, guards: Guards, sizes: SizeAssumptions) -> bool:
    """Whether `0 <= index < extent` is proved. Assumptions about symbols go to `sizes`."""
    assumed: list[Index] = []
    for facts, positive in itertools.product(_cases(guards), (index + 1, extent - index)):
        proofs = (_Search(test).shortest(positive, facts) for test in (is_nonnegative, _holds_now))
        if (found := next((proof for proof in proofs if proof is not None), None)) is None:
            return False
        assumed += found
    return all(sizes.at_most(0, size) for size in assumed)


def survey(index: Index, extent: Index, guards: Guards) -> Survey:
    """Evaluate `index` at every point of short loops, and near both ends of long ones."""
    indices = [index, extent, *(c for guard in guards for c in guard.conditions)]
    loops = sorted(frozenset().union(*map(variables_of, indices)), key=lambda v: hint(v.extent))
    points: dict[Atom, Any] = {}
    budget, is_complete = _MOST_POINTS, True
    for number, loop in enumerate(loops):
        count, most = hint(loop.extent), max(int(budget ** (1 / (len(loops) - number))), 2)
        tried = np.arange(count) if count <= most else np.r_[: most // 2, count - most // 2 : count]
        points[loop] = tried.reshape(-1, *[1] * number)
        budget, is_complete = budget // len(tried), is_complete and count <= most

    def values(of: Index) -> Any:
        return evaluate(of, lambda atom: atom.hint if isinstance(atom, Symbol) else points[atom])

    is_read: Any = np.True_
    for guard in guards:
        holds = np.all(np.broadcast_arrays(*(values(c) >= 0 for c in guard.conditions)), axis=0)
        is_read = is_read & (holds == guard.holds)
    positions, is_read = np.broadcast_arrays(values(index), is_read)
    seen = positions[is_read]
    indices += (loop.extent for loop in loops)
    is_fixed = not any(isinstance(a, Symbol) for each in indices for a in nested_atoms(each))
    reached = (int(seen.min()), int(seen.max())) if seen.size else None
    return Survey(reached, is_complete and is_fixed)


def _holds_now(size: Index) -> bool:
    return hint(size) >= 0


def _cases(guards: Guards) -> Iterator[tuple[Index, ...]]:
    """A case split: wherever the guards pass, all indices of at least one case are >= 0."""
    known = [c for guard in guards if guard.holds for c in guard.conditions]
    choices: list[list[Index]] = []
    for guard in guards:
        if not guard.holds and math.prod(map(len, [*choices, guard.conditions])) <= _MOST_CASES:
            choices.append([-1 - condition for condition in guard.conditions])
    return ((*known, *choice) for choice in itertools.product(*choices))


class _Search:
    """A bounded search, in the manner of Fourier-Motzkin elimination. It reduces a claim to
    conditions on sizes alone, and `accepts` says which of those may be assumed."""

    def __init__(self, accepts: Callable[[Index], bool]) -> None:
        self._accepts, self._tries_left = accepts, _MOST_TRIES

    def shortest(self, positive: Index, facts: Sequence[Index]) -> list[Index] | None:
        """Sizes that must be >= 0 for `positive` > 0 to follow from all `facts` being >= 0."""
        atoms = dict.fromkeys(atom for each in (positive, *facts) for atom in nested_atoms(each))
        known = [*facts, *(fact for atom in atoms for fact in _definition(atom))]
        proofs = (self._proof(positive, known, steps) for steps in range(_MOST_STEPS + 1))
        return next((proof for proof in proofs if proof is not None), None)

    def _proof(self, positive: Index, facts: Sequence[Index], steps: int) -> list[Index] | None:
        """Each step cancels one term of `positive` against a fact."""
        self._tries_left -= 1
        least = bounds_of(positive)[0]
        if least is not None and self._accepts(least - 1):
            return [least - 1]
        for atoms, count in terms_of(positive) if steps and self._tries_left > 0 else ():
            if not any(atom.variables for atom in atoms):
                continue
            if count > 0 and len(atoms) == 1 and isinstance(atoms[0], Minimum):
                sides = (positive + count * (side - atoms[0]) for side in atoms[0].operands)
                left, right = (self._proof(side, facts, steps - 1) for side in sides)
                if left is not None and right is not None:
                    return left + right
            for fact in facts:
                if (share := dict(terms_of(fact)).get(atoms, 0)) * count > 0:
                    rest = positive * abs(share) - fact * abs(count)
                    unused = [other for other in facts if other is not fact]
                    if (found := self._proof(rest, unused, steps - 1)) is not None:
                        return found
        return None


def _definition(atom: Atom) -> list[Index]:
    """Indices that are >= 0 by the meaning of `atom`."""
    if isinstance(atom, Quotient):
        remainder = atom.numerator - atom.divisor * atom
        return [remainder, atom.divisor - 1 - remainder]
    gaps = [side - atom for side in atom.operands]
    return [*gaps, sum(gaps)] if gaps else []  # The sum is needed to bound an absolute value.
