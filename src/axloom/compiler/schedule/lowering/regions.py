"""Interval analysis: the part of an axis that some reads touch while the outer loops stand still.

x[clip(i - 1)], x[i], x[clip(i + 1)]   with i = 16*io + ii, and io fixed
=>  18 elements from 16*io - 1
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass

from axloom.ir.expr import lookups_in
from axloom.ir.index import (
    Index,
    Minimum,
    Quotient,
    Var,
    bounds_of,
    from_terms,
    map_atoms,
    nested_atoms,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import substitute

_MOST_CLAMPS = 6
"""Each doubles the cases to consider."""


@dataclass(frozen=True)
class Region:
    """From `base + low` to `base + high`."""

    base: Index
    low: int
    high: int

    def union(self, other: Region) -> Region | None:
        if self.base != other.base:
            return None
        return Region(self.base, min(self.low, other.low), max(self.high, other.high))


def region_of(index: Index, point: Mapping[Var, Index], fixed: Set[Var]) -> Region | None:
    """Where `index` lies, whose variables have the values `point`, while the loops `fixed` keep
    theirs. None if no constant bounds its width."""
    clamps = {atom for atom in nested_atoms(index) if isinstance(atom, Minimum) and atom.variables}
    if any(lookups_in([index])) or len(clamps) > _MOST_CLAMPS:
        return None
    plain = _unclamped(index) if clamps else index
    below, above = _greatest(plain - index), _greatest(index - plain)
    region = _region(substitute(plain, point), fixed)
    if region is None or math.inf in (below, above):
        return None
    return Region(region.base, region.low - int(below), region.high + int(above))


def _region(index: Index, fixed: Set[Var]) -> Region | None:
    base: Index = 0
    low = high = 0
    for monomial, coefficient in terms_of(index):
        term = from_terms([(monomial, 1)])
        if monomial and variables_of(term) <= fixed:
            base = base + term * coefficient
            continue
        part = _mixed_quotient(term, fixed) if variables_of(term) & fixed else None
        if part is None:
            least, most = bounds_of(term)
            if not (isinstance(least, int) and isinstance(most, int)):
                return None
            part = Region(0, least, most)
        ends = part.low * coefficient, part.high * coefficient
        base, low, high = base + part.base * coefficient, low + min(ends), high + max(ends)
    return Region(base, low, high)


def _mixed_quotient(term: Index, fixed: Set[Var]) -> Region | None:
    if not (isinstance(term, Quotient) and isinstance(divisor := term.divisor, int)):
        return None
    inner = _region(term.numerator, fixed)
    return inner and Region(inner.base // divisor, inner.low // divisor, -(-inner.high // divisor))


def _unclamped(index: Index) -> Index:
    """With each minimum taken to be the side that moves."""

    def moving_side(atom: Index) -> Index:
        if isinstance(atom, Minimum) and atom.variables:
            return _unclamped(atom.left if variables_of(atom.left) else atom.right)
        return atom

    return map_atoms(index, moving_side)


def _greatest(index: Index) -> float:
    """A number that `index` never exceeds. A minimum is split into cases, so that its sides can
    cancel against the other terms."""
    clamps = [
        (coefficient, monomial[0])
        for monomial, coefficient in terms_of(index)
        if len(monomial) == 1 and isinstance(monomial[0], Minimum)
    ]
    if not clamps:
        most = bounds_of(index)[1]
        return most if isinstance(most, int) else math.inf
    coefficient, clamp = min(clamps, key=lambda found: found[0])
    cases = [_greatest(index + (side - clamp) * coefficient) for side in clamp.operands]
    return max(cases) if coefficient < 0 else min(cases)
