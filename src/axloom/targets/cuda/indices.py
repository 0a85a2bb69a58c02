"""Indices as C expressions, and the proof that 32 bits hold them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping

from axloom.ir.expr import Lookup
from axloom.ir.index import (
    Atom,
    Index,
    Minimum,
    Quotient,
    Symbol,
    Var,
    is_nonnegative,
    polynomial_text,
    terms_of,
)
from axloom.targets.cuda.writer import Writer


class Indices:
    def __init__(self, writer: Writer, look_up: Callable[[Lookup], str]) -> None:
        self._writer, self._look_up = writer, look_up
        self.names: dict[Atom, str] = {}
        """Of the symbols, and of the loops that are open."""
        self.written: dict[Index, None] = {}

    def __call__(self, index: Index) -> str:
        self.written[index] = None
        terms = [([*map(self._atom, atoms)], count) for atoms, count in terms_of(index)]
        return polynomial_text(terms, " * ")

    def hold(self, conditions: Iterable[Index]) -> list[str]:
        return [f"{self(each)} >= 0" for each in conditions if not is_nonnegative(each)]

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Lookup):
            return self._look_up(atom)
        if not isinstance(atom, Quotient | Minimum):
            return self.names[atom]
        if isinstance(atom, Minimum):
            function = "lesser<idx>"
        else:
            function = "divide" if is_nonnegative(atom.numerator) else "floor_divide"
        text = f"{function}({', '.join(map(self, atom.operands))})"
        return self._writer.once(text, lambda: self._writer.constant("idx", text, "q"))


def fit_32_bits(indices: Iterable[Index], sizes: Mapping[Symbol, int]) -> bool:
    """Whether each does, and every sum and product on the way to it."""
    known: dict[Atom, int] = {}

    def of_atom(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return abs(sizes[atom])
        if isinstance(atom, Var | Lookup):
            return magnitude(atom.extent)
        if isinstance(atom, Quotient) and isinstance(atom.divisor, int):
            return magnitude(atom.numerator) // atom.divisor + 1
        if isinstance(atom, Quotient) and isinstance(atom.divisor, Symbol):
            return magnitude(atom.numerator) // max(sizes[atom.divisor], 1) + 1
        return max(map(magnitude, atom.operands))

    def magnitude(index: Index) -> int:
        for atom in (a for monomial, _ in terms_of(index) for a in monomial if a not in known):
            known[atom] = max(of_atom(atom), 1)
        return sum(abs(c) * math.prod(map(known.__getitem__, m)) for m, c in terms_of(index))

    return all(magnitude(index) < 2**31 for index in indices)
