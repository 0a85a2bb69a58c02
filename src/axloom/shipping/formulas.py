"""Sizes and indices as the file writes them, and conditions on the sizes.

2*n + i // 4     <=>     ["add", ["mul", 2, "n"], ["floordiv", "i", 4]]
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from axloom.ir.index import (
    Atom,
    Index,
    Minimum,
    Quotient,
    is_nonnegative,
    minimum,
    nested_atoms,
    terms_of,
)
from axloom.shipping import fields
from axloom.shipping.fields import expect

Formula: TypeAlias = "int | str | tuple[Any, ...] | list[Any]"

TESTS: dict[str, Callable[[int, int], bool]] = {
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}

# The time that the IR takes over one index grows quickly with each of these.
_MOST_DEPTH = 24
_MOST_TERMS = 256
_MOST_ATOMS = 512
_MOST_MINIMA = 12
_MOST_FACTORS = 16


class Condition(NamedTuple):
    """`formula <test> 0`."""

    test: str
    formula: Formula

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return TESTS[self.test](value_of(self.formula, sizes), 0)

    def __str__(self) -> str:
        is_sum = isinstance(self.formula, tuple | list) and self.formula[0] == "add"
        terms = self.formula[1:] if is_sum else [self.formula]  # type: ignore[index]
        left = [term for term in terms if _negated(term) is None]
        right = [each for term in terms if (each := _negated(term)) is not None]
        sides = (" + ".join(map(_format, side)) or "0" for side in (left, right))
        return f" {self.test} ".join(sides)


def formula_of(index: Index, leaf: Callable[[Atom], Formula]) -> Formula:
    """`leaf` writes the symbols, variables and lookups.

    The IR orders terms by their age, which depends on what else the process has done. So they are
    sorted here, to give an export the same bytes each time.
    """

    def factor(atom: Atom) -> Formula:
        if isinstance(atom, Quotient | Minimum):
            name = "floordiv" if isinstance(atom, Quotient) else "min"
            return (name, *(formula_of(operand, leaf) for operand in atom.operands))
        return leaf(atom)

    terms = [
        joined("mul", [*([count] if count != 1 or not atoms else []), *map(factor, atoms)])
        for atoms, count in terms_of(index)
    ]
    return joined("add", terms or [0])


def joined(name: str, parts: list[Formula]) -> Formula:
    ordered = sorted(parts, key=lambda part: (not isinstance(part, int), str(part)))
    return parts[0] if len(parts) == 1 else (name, *ordered)


def value_of(formula: Formula, sizes: Mapping[str, int]) -> int:
    """For a formula that `IndexReader` has accepted. It names only sizes, which may be arrays."""
    if isinstance(formula, int):
        return formula
    if isinstance(formula, str):
        return sizes[formula]
    values = [value_of(part, sizes) for part in formula[1:]]
    if formula[0] == "floordiv":  # A condition of its own refuses a divisor below 1.
        return values[0] // -_smaller(-values[1], -1)
    return functools.reduce(_FOLDS[formula[0]], values)


def _smaller(left: int, right: int) -> int:
    return right + (left - right) * (left < right)


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "min": _smaller,
}


class IndexReader:
    """Rebuilds indices, of bounded complexity, and notes what the IR then takes for granted."""

    def __init__(self, names: Mapping[str, Index], assume: Callable[[Index], None]) -> None:
        """`assume` is told of each size that must be >= 0."""
        self.names, self._assume = dict(names), assume

    def __call__(self, formula: Any, depth: int = 0) -> Index:
        if type(formula) is int:
            return fields.integer(formula, -(2**63), 2**63 - 1)
        if type(formula) is str:
            return fields.one_of(formula, self.names, "size or loop")
        expect(depth < _MOST_DEPTH, "an index is nested too deeply")
        name, *parts = fields.items(formula, 3, _MOST_TERMS + 1)
        if name not in ("add", "mul", "floordiv", "min"):
            return self.other(formula, depth + 1)
        expect(len(parts) == 2 or name in ("add", "mul"), f"{name} takes two operands")
        total, *rest = (self(part, depth + 1) for part in parts)
        for operand in rest:
            total = self._applied(name, total, operand)
        return total

    def other(self, formula: list[Any], depth: int) -> Index:
        return fields.one_of(formula[0], {}, "index operation")

    def product(self, left: Index, right: Index) -> Index:
        return self._applied("mul", left, right)

    def _applied(self, name: str, left: Index, right: Index) -> Index:
        if name == "mul":
            count = len(terms_of(left)) * len(terms_of(right))
            expect(count <= _MOST_TERMS, "an index is too complex")
            return _simple(left * right)
        if name == "floordiv":
            if not is_nonnegative(right - 1):
                self._assume(right - 1)
            return _simple(left // right)
        return _simple(left + right if name == "add" else minimum(left, right))


def _simple(index: Index) -> Index:
    terms, atoms = terms_of(index), list(nested_atoms(index))
    expect(
        len(terms) <= _MOST_TERMS
        and len(atoms) <= _MOST_ATOMS
        and sum(isinstance(atom, Minimum) for atom in atoms) <= _MOST_MINIMA
        and all(len(factors) <= _MOST_FACTORS for factors, _ in terms),
        "an index is too complex",
    )
    expect(all(-(2**63) <= count < 2**63 for _, count in terms), "a number is too large")
    return index


def _negated(term: Formula) -> Formula | None:
    """`-term`, if it is written with a minus."""
    match term:
        case int() if term < 0:
            return -term
        case ["mul", int(count), *factors] if count < 0:
            return joined("mul", factors if count == -1 else [-count, *factors])
    return None


def _format(formula: Formula) -> str:
    if isinstance(formula, int | str):
        return str(formula)
    name, *parts = formula
    texts = list(map(_format, parts))
    if name == "min":
        return f"min({', '.join(texts)})"
    if name == "mul":
        return "*".join(texts)
    return f"({(' + ' if name == 'add' else ' // ').join(texts).replace('+ -', '- ')})"
