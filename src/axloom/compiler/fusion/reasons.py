"""Why two patterns stayed apart, recorded as each merge is refused."""

from __future__ import annotations

import enum

from axloom.compiler.fusion.patterns import Pattern, connecting
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Sealed


class Reason(enum.Enum):
    """Each value is a sentence about a `producer` of a value and a `reader` of it."""

    FEW_LOOPS = "{producer} and {reader} share too few loops to divide among the threads"
    # Five ways in which one read loses a loop, which a boundary names in its place.
    PARTIALS = "the partial results of {producer} are too many for one thread to combine"
    ACROSS = "{reader} combines elements of {producer} that different threads compute"
    MUST_FINISH = "{producer} must finish before {reader} reads it"
    OTHER_POSITIONS = "{reader} reads {producer} at positions that other threads compute"
    REUSED = "{reader} reads each element of {producer} many times, so it is computed once, ahead"

    CACHE = "what {reader} needs of {producer} at a time would not stay in cache"
    SLIVERS = "fused, {producer} and {reader} would read a sliver of each row at a time"
    CYCLE = "another kernel must run after {producer} and before {reader}"
    OPERATIONS = "the loop nest for {producer} and {reader} would hold too many operations"
    OPERANDS = "the kernel for {producer} and {reader} would take too many operands"
    WHOLE_FACTORS = "{contraction} needs whole rows and columns of its factors"
    LARGE_CONTRACTION = "{contraction} is faster alone, tiled along both its rows and its columns"
    WINDOWS = "{reader} reads {producer} through windows, which cross the tiles of {contraction}"
    WIDE_WINDOWS = "wide windows share their loads only if {producer} and {reader} stay apart"
    DIFFERENT_ROWS = "the contractions around {producer} and {reader} have different rows"
    REREAD = "fused, each tile of {contraction} would read a whole factor again, past the cache"
    FEW_TILES = "too few tiles of rows of {contraction} would be left to share among the threads"
    WIDE_HALO = "tiles of {reader} would compute too much of {producer} twice"
    CHECKED = "all of {producer} must be computed, since any element may raise an error"
    BARRIER = "axloom.barrier stands between {producer} and {reader}"
    ORDERED = "{ordered} makes its updates in order, in a loop nest of its own"
    PART = "{ordered} writes to part of an argument, in a loop nest of its own"
    SCHEDULED = "{scheduled} has a schedule, and so a loop nest, of its own"
    BEFORE_SCHEDULED = "{producer} updates an argument, which waits for every scheduled kernel"
    OLD_VALUE = "{producer} updates an argument whose old values are still needed, so it is copied"
    MAY_FAIL = "{producer} updates an argument, which waits until nothing else can raise an error"
    LAYOUT = "{producer} updates an argument that is not row-major, so it is copied"
    DISABLED = "fusion is disabled"


class Refusals:
    def __init__(self) -> None:
        self.recent: dict[tuple[int, int], Reason] = {}
        """By pair of patterns, since the list was last cleared."""
        self._by_read: dict[tuple[Tensor, Tensor | None], Reason] = {}

    def add(self, pair: tuple[int, int], halves: tuple[Pattern, Pattern], reason: Reason) -> None:
        self.recent[pair] = reason
        for tensor in connecting(*halves):
            for reader in halves[1].readers[tensor.storage]:
                self._by_read[_key(tensor, reader)] = reason

    def latest(self, tensor: Tensor, reader: Compute | Sealed) -> Reason | None:
        return self._by_read.get(_key(tensor, reader))


def _key(tensor: Tensor, reader: Compute | Sealed) -> tuple[Tensor, Tensor | None]:
    """A reader is known by its result, which outlasts changes to its expression."""
    return tensor.storage, next(iter(reader.results), None)
