"""The lengths of the shards of a symbolic axis, which are further symbols of a device's graph.

The rest of the compiler then sees loops over plain symbols, as it does under `dynamic=True`, and
not over `s - 3 * ((s + 3) // 4)`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from axloom.ir.index import Index, Symbol, ceil_div, evaluate, hint, size_value


@dataclass(frozen=True, eq=False, repr=False)
class Chunk(Symbol):
    """How many of `whole` positions the last of the `devices` holds, or each of the others."""

    whole: Index = 0
    devices: int = 1
    is_last: bool = False

    @staticmethod
    def identity(*args: Any) -> Any:
        return args

    @staticmethod
    def of(whole: Index, devices: int, is_last: bool) -> Chunk:
        example = max(_length(hint(whole), devices, is_last), 1)
        return Chunk("last" if is_last else "block", example, 1, whole, devices, is_last)


def value_of(size: Index, sizes: Mapping[Symbol, int]) -> int:
    """`sizes` has a value for each symbol of the whole graph."""

    def value(atom: Any) -> int:
        if isinstance(atom, Chunk):
            return _length(size_value(atom.whole, sizes), atom.devices, atom.is_last)
        return sizes[atom]

    return size if isinstance(size, int) else int(evaluate(size, value))


def values_of(symbols: Iterable[Symbol], sizes: Mapping[Symbol, int]) -> tuple[int, ...] | None:
    """The sizes to call a device's program with. None if some device would hold none of an axis."""
    values = {symbol: value_of(symbol, sizes) for symbol in symbols}
    is_short = any(isinstance(symbol, Chunk) and value < 1 for symbol, value in values.items())
    return None if is_short else tuple(values.values())


def _length(whole: int, devices: int, is_last: bool) -> int:
    block = ceil_div(whole, devices)
    return hint(whole - (devices - 1) * block if is_last else block)
