"""What is proved about regions: the elements that an access reaches as its loops run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from axloom.ir.axes import offset, real_axes
from axloom.ir.expr import Guards, Read, Tensor
from axloom.ir.graph import Graph, Node, Scatter
from axloom.ir.index import (
    Atom,
    Index,
    Minimum,
    Quotient,
    Symbol,
    Var,
    bounds_of,
    dense_strides,
    dot,
    evaluate,
    hint,
    is_nonnegative,
    nested_atoms,
    product,
    terms_of,
    variables_of,
)


@lru_cache(maxsize=1 << 10)
def determined_loops(access: Read) -> frozenset[Var]:
    """The loops whose value follows from the element, so that no two of their steps share one.

    In `t[8*i + j, rows[k]]` with `j < 8`, those are `i` and `j`.
    """
    row_major = dot(access.at, dense_strides(access.tensor.shape))
    indices = (*access.at, row_major, offset(access))
    return frozenset(d for index in indices for d in _digits(index) if isinstance(d, Var))


def is_injective(access: Read, loops: Iterable[Var]) -> bool:
    """Whether each point of `loops` reaches an element of its own."""
    return determined_loops(access).issuperset(real_axes(tuple(loops)))


def are_disjoint(first: Read, second: Read) -> bool:
    """True only if the two, of one tensor, are proved never to reach the same element."""
    for one, other in zip(map(bounds_of, first.at), map(bounds_of, second.at)):
        for (_, end), (start, _) in (one, other), (other, one):
            if start is not None and end is not None and is_nonnegative(start - 1 - end):
                return True
    return False


def base_of(write: Scatter) -> Tensor:
    """The contents that an in-place scatter replaces."""
    (body,) = write.bodies
    assert isinstance(body, Read)
    return body.tensor


def in_place_writes(nodes: Iterable[Node]) -> list[Scatter]:
    return [node for node in nodes if isinstance(node, Scatter) and node.in_place]


def versions_of_inputs(graph: Graph) -> dict[Tensor, Tensor]:
    """For the result of each in-place scatter, the input in whose memory it lies."""
    homes: dict[Tensor, Tensor] = {}
    for write in in_place_writes(graph.nodes):
        homes[write.result] = homes.get(base_of(write), base_of(write))
    return homes


def region_of(write: Scatter) -> Read:
    """The old contents of the element that one step of an in-place scatter writes."""
    return base_of(write)[write.at]


def may_read_in_place(write: Scatter, read: Read) -> bool:
    """Whether no step of `write` changes what another of its steps gets from `read` of its base."""
    region = region_of(write)
    return (read is region and is_injective(region, write.over)) or are_disjoint(read, region)


def _digits(index: Index) -> list[Atom]:
    """The atoms that move `index`, if one step of each outweighs all those below it. Else none."""
    steps: dict[Atom, Index] = {}
    for monomial, coefficient in terms_of(index):
        moving = [atom for atom in monomial if atom.variables]
        if len(moving) > 1:
            return []
        for atom in moving:
            step = coefficient * product(other for other in monomial if other is not atom)
            steps[atom] = steps.get(atom, 0) + step
    reach: Index = 0
    for atom in sorted(steps, key=lambda atom: abs(hint(steps[atom]))):
        low, high = atom.bounds
        step = steps[atom] if hint(steps[atom]) > 0 else -steps[atom]
        if low is None or high is None or not is_nonnegative(step - 1 - reach):
            return []
        reach += step * (high - low)
    return list(steps)


# Whether an index stays inside its axis, wherever the choices around the read lead to it.
#
# np.where(i >= 1, x[i - 1], 0)     proved: i - 1 >= 0 is the guard itself
# x[i + 1], for i < len(x)          refuted, at the last i
# x[i * i % 7 + j * j]              neither, if the loops are long: checked as the kernel runs
_MOST_STEPS = 5
_MOST_TRIES = 400
_MOST_CASES = 16
_MOST_POINTS = 1 << 16


class Sizes(Protocol):
    def at_most(self, left: Index, right: Index) -> bool:
        """Whether it is so at the example sizes. If it is, every call is held to that."""


@dataclass(frozen=True)
class Survey:
    """The values that an index was seen to take at the example sizes."""

    reached: tuple[int, int] | None
    """The least and the greatest, if the guards let any point through."""
    is_complete: bool
    """Whether every point was tried, and no size can change."""


def is_proved_within(index: Index, extent: Index, guards: Guards, sizes: Sizes) -> bool:
    """What the proof assumes of symbolic sizes is guarded, so other sizes are traced again."""
    assumed: list[Index] = []
    for facts, positive in itertools.product(_cases(guards), (index + 1, extent - index)):
        proofs = (_Search(test).shortest(positive, facts) for test in (is_nonnegative, _holds_now))
        if (found := next((proof for proof in proofs if proof is not None), None)) is None:
            return False
        assumed += found
    return all(sizes.at_most(0, size) for size in assumed)


def survey(index: Index, extent: Index, guards: Guards) -> Survey:
    """Tries every point of short loops, and both ends of long ones."""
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
    """Sets of indices that are >= 0. Wherever the guards lead, one of the sets holds."""
    known = [c for guard in guards if guard.holds for c in guard.conditions]
    choices: list[list[Index]] = []
    for guard in guards:
        if not guard.holds and math.prod(map(len, [*choices, guard.conditions])) <= _MOST_CASES:
            choices.append([-1 - condition for condition in guard.conditions])
    return ((*known, *choice) for choice in itertools.product(*choices))


class _Search:
    """For a proof whose last step `accepts` takes on trust. It gives up after a while."""

    def __init__(self, accepts: Callable[[Index], bool]) -> None:
        self._accepts, self._tries_left = accepts, _MOST_TRIES

    def shortest(self, positive: Index, facts: Sequence[Index]) -> list[Index] | None:
        """Sizes that, if all are >= 0, make `positive` > 0 wherever each of `facts` is >= 0."""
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
    return [*gaps, sum(gaps)] if gaps else []  # The sum is what bounds abs.
