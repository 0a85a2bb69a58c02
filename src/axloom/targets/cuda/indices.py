"""Indices as C expressions."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from axloom.ir.expr import Lookup
from axloom.ir.index import (
    Atom,
    Index,
    Minimum,
    Quotient,
    is_nonnegative,
    polynomial_text,
    terms_of,
)
from axloom.targets.cuda.writer import Writer


class CIndices:
    def __init__(self, writer: Writer, look_up: Callable[[Lookup], str]) -> None:
        self._writer, self._look_up = writer, look_up
        self.names: dict[Atom, str] = {}
        """The C names of the symbols, and of the loops that are open."""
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
