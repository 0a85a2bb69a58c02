"""What must be true of a call's sizes before a graph may run on them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from axloom.ir.expr import Lookup, lookups_in, walk
from axloom.ir.graph import Compute
from axloom.ir.index import Atom, Index, Minimum, Quotient, Var, terms_of, variables_of
from axloom.ir.work import work_of
from axloom.shipping.fields import LARGEST
from axloom.shipping.formulas import Formula, formula_of, joined, value_of


@dataclass(frozen=True)
class Requirements:
    nonnegative: Sequence[Formula]
    """What the proofs of its bounds assume."""
    magnitudes: Sequence[Formula]
    """The proofs are about whole numbers, so they hold only while none of these can wrap around."""
    work: Formula
    """Element-instructions in all."""

    @staticmethod
    def of(
        nodes: Iterable[Compute], assumed: Iterable[Index], names: Mapping[Any, str]
    ) -> Requirements:
        magnitudes, work = _Magnitudes(names), []
        for node in nodes:
            work.append(work_of(node))
            magnitudes.add(node.iterations)
            for index in [i for expr in walk(node.expressions) for i in expr.indices]:
                magnitudes.add(index)
            for loop in node.loops:
                magnitudes.add(loop.extent)
        fixed = max((m for m in magnitudes.found if isinstance(m, int)), default=0)
        return Requirements(
            [formula_of(size, names.__getitem__) for size in assumed],
            [fixed, *(m for m in magnitudes.found if not isinstance(m, int))],
            formula_of(sum(work), names.__getitem__),
        )

    @staticmethod
    def from_bytes(stored: bytes) -> Requirements:
        return Requirements(*json.loads(stored))

    def to_bytes(self) -> bytes:
        return json.dumps(astuple(self)).encode()

    def is_proved_at(self, sizes: Mapping[str, int]) -> bool:
        return all(value_of(each, sizes) >= 0 for each in self.nonnegative)

    def fits_64_bits(self, sizes: Mapping[str, int]) -> bool:
        return all(value_of(each, sizes) <= LARGEST for each in self.magnitudes)


class _Magnitudes:
    """For each index, a bound on the sum of its terms' absolute values."""

    def __init__(self, names: Mapping[Any, str]) -> None:
        self._names = names
        self._known: dict[Index, Formula] = {}
        self.found: dict[Formula, None] = {}

    def add(self, index: Index) -> Formula:
        if index not in self._known:
            terms = [
                _folded("mul", [abs(count), *map(self._atom, atoms)])
                for atoms, count in terms_of(index)
            ]
            self._known[index] = magnitude = _folded("add", [0, *terms])
            self.found[magnitude] = None
        return self._known[index]

    def _atom(self, atom: Atom) -> Formula:
        if isinstance(atom, Var | Lookup):
            return self._exact(atom.extent)
        if isinstance(atom, Quotient):
            numerator, _ = map(self.add, atom.operands)
            varies = variables_of(atom.divisor) or any(lookups_in([atom.divisor]))
            divisor = 1 if varies else self._exact(atom.divisor)
            return _folded("add", [1, _folded("floordiv", [numerator, divisor])])
        if isinstance(atom, Minimum):
            return _folded("add", list(map(self.add, atom.operands)))
        return self._names[atom]

    def _exact(self, size: Index) -> Formula:
        self.add(size)
        return formula_of(size, self._names.__getitem__)


def _folded(name: str, parts: list[Formula]) -> Formula:
    formula = joined(name, parts)
    return value_of(formula, {}) if all(isinstance(part, int) for part in parts) else formula
