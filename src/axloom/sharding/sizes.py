"""The lengths of the shards and halos of a symbolic axis, as further symbols of a device's graph.

The rest of the compiler then sees loops over plain symbols, as it does under `dynamic=True`, and
not over `s - 3 * ((s + 3) // 4)`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from axloom.ir.index import Index, Symbol, ceil_div, evaluate, hint, is_nonnegative, nested_atoms


@dataclass(frozen=True, eq=False, repr=False)
class Derived(Symbol):
    """A size that follows from the whole graph's. Only calls that make it positive are served."""

    formula: Index = 1

    @staticmethod
    def identity(*args: Any) -> Any:
        return args


@dataclass(frozen=True, eq=False, repr=False)
class Chunk(Derived):
    """How many of `whole` positions the last device holds, or each of the others."""

    whole: Index = 1

    @staticmethod
    def of(whole: Index, devices: int, is_last: bool) -> Chunk:
        block = ceil_div(whole, devices)
        length = whole - (devices - 1) * block if is_last else block
        return Chunk("last" if is_last else "block", max(hint(length), 1), 1, length, whole)


def positive(size: Index) -> Index:
    """`size`, in a form that is proved positive. Calls that would make it less are not served."""
    return size if is_nonnegative(size - 1) else Derived("length", max(hint(size), 1), 1, size)


def derived_in(sizes: Iterable[Index]) -> list[Derived]:
    return list({a: None for size in sizes for a in nested_atoms(size) if isinstance(a, Derived)})


def value_of(size: Index, sizes: Mapping[Symbol, int]) -> int:
    """`sizes` has a value for each symbol of the whole graph."""

    def value(atom: Any) -> int:
        return value_of(atom.formula, sizes) if isinstance(atom, Derived) else sizes[atom]

    return size if isinstance(size, int) else int(evaluate(size, value))


def values_of(symbols: Iterable[Symbol], sizes: Mapping[Symbol, int]) -> tuple[int, ...] | None:
    """The sizes to call a device's program with. None if an axis is too short for the program:
    some device would hold none of it, or less than its neighbour's halo."""
    values = {symbol: value_of(symbol, sizes) for symbol in symbols}
    is_short = any(isinstance(symbol, Derived) and value < 1 for symbol, value in values.items())
    return None if is_short else tuple(values.values())
