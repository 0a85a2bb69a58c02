"""Upper bounds on indices, to prove that their arithmetic cannot overflow at given sizes.

    3*i - j // 4,  with i < n and j < 100   =>   3*n + (100 // 4 + 1)

A bound covers the sum of the terms' absolute values, and so every partial sum and product. Bounds
are not multiplied out: the indices of an untrusted file could make that take exponential time.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from axloom.ir.expr import Lookup, is_size
from axloom.ir.index import Atom, Index, Quotient, Symbol, Var, size_values, terms_of


@dataclass(frozen=True, eq=False)
class _Bound:
    """The sum of each coefficient times its factors. Equal bounds of one set are one object."""

    terms: tuple[tuple[int, tuple[Index | _Divided, ...]], ...]


class _Divided(NamedTuple):
    """`numerator // divisor + 1`."""

    numerator: _Bound
    divisor: Index


@dataclass(frozen=True)
class Magnitudes:
    """The distinct bounds of a set of indices."""

    bounds: tuple[_Bound, ...] = ()
    """Each comes after those that it contains."""

    @staticmethod
    def of(indices: Iterable[Index]) -> Magnitudes:
        known: dict[Index, _Bound] = {}
        distinct: dict[object, _Bound] = {}

        def bound(index: Index) -> _Bound:
            if index not in known:
                terms = tuple((abs(n), tuple(map(factor, atoms))) for atoms, n in terms_of(index))
                if all(type(each) is int for _, factors in terms for each in factors):
                    terms = ((_value(_Bound(terms), {}, {}), ()),)
                known[index] = distinct.setdefault(terms, _Bound(terms))
            return known[index]

        def factor(atom: Atom) -> Index | _Divided:
            if isinstance(atom, Symbol):
                return atom
            if isinstance(atom, Var | Lookup):
                extent = bound(atom.extent)
                return atom.extent if is_size(atom.extent) else _Divided(extent, 1)
            left, right = map(bound, atom.operands)
            if isinstance(atom, Quotient):
                divisor = atom.divisor if is_size(atom.divisor) else 1
            else:  # A minimum is within the sum of its sides' bounds.
                terms, divisor = (*left.terms, *right.terms), 1
                left = distinct.setdefault(terms, _Bound(terms))
            is_fixed = type(divisor) is int and not any(factors for _, factors in left.terms)
            return _value(left, {}, {}) // divisor + 1 if is_fixed else _Divided(left, divisor)

        for index in indices:
            bound(index)
        fixed = [each for each in distinct.values() if not any(f for _, f in each.terms)]
        largest = sorted(fixed, key=lambda each: _value(each, {}, {}))[-1:]
        return Magnitudes((*largest, *(b for b in distinct.values() if any(f for _, f in b.terms))))

    def are_below(self, limit: int, sizes: Mapping[Symbol, Any]) -> bool:
        """A symbol may have many values, as in `size_values`."""
        known: dict[_Bound, int] = {}
        return all(_value(bound, sizes, known) < limit for bound in self.bounds)


def _value(bound: _Bound, sizes: Mapping[Symbol, Any], known: dict[_Bound, int]) -> int:
    """Each factor counts as at least 1, so that the bound covers the partial products too."""

    def factor(each: Index | _Divided) -> int:
        if isinstance(each, _Divided):
            divisor = min(map(abs, size_values(each.divisor, sizes)))
            return _value(each.numerator, sizes, known) // max(divisor, 1) + 1
        return max(1, *map(abs, size_values(each, sizes)))

    if bound not in known:
        known[bound] = sum(n * math.prod(map(factor, factors)) for n, factors in bound.terms)
    return known[bound]
