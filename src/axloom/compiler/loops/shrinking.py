"""Keep only the part of an axis that one iteration of the closed loops uses.

for o < 4:                              for o < 4:
  for i < 8: t[8*o + i] = f(o, i)  =>     for i < 8: t[i] = f(o, i)
  for i < 8: use(t[8*o + i])              for i < 8: use(t[i])
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from axloom.compiler.loops.dependences import reads_memory
from axloom.compiler.loops.usage import Usage
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, bounds_of, is_nonnegative, maximum, minimum


@dataclass(frozen=True)
class Slots:
    """What is kept of an axis: `extent` elements from `start`, or from anywhere if they wrap."""

    extent: Index
    start: Index = 0
    wraps: bool = False

    def slot_of(self, index: Index) -> Index:
        return (index - self.start) % self.extent if self.wraps else index - self.start

    def is_smaller(self, other: Slots) -> bool:
        """A constant counts as smaller than a size that may grow past it."""
        saving = other.extent - self.extent
        can_save = not is_nonnegative(-saving)
        return can_save and (isinstance(self.extent, int) or is_nonnegative(saving))


class Resized:
    """A temporary with what is kept of each axis."""

    def __init__(self, usage: Usage, slots: Sequence[Slots]) -> None:
        self.usage, self._slots, old = usage, slots, usage.buffer
        is_same = all(each == Slots(extent) for each, extent in zip(slots, old.shape))
        shape = tuple(each.extent for each in slots)
        self.buffer = old if is_same else Tensor(old.name, shape, old.dtype)

    def position(self, at: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(each.slot_of(index) for each, index in zip(self._slots, at))


def single_slice(usage: Usage, axis: int) -> Slots | None:
    """One slot, if all accesses have one index that stands still."""
    origin = usage.origin(axis)
    return Slots(1, origin) if all(index == origin for index in usage.indices(axis)) else None


def live_part(usage: Usage, axis: int) -> Slots | None:
    origin = usage.origin(axis)
    span = None if origin == 0 else span_of(index - origin for index in usage.indices(axis))
    return span and Slots(span.extent, origin + span.start)


def span_of(indices: Iterable[Index]) -> Slots | None:
    """A range that holds every value that they can take."""
    lows, highs = [], []
    for index in dict.fromkeys(indices):
        low, high = bounds_of(index)
        if low is None or high is None or reads_memory([index]):
            return None
        lows.append(low)
        highs.append(high)
    start = functools.reduce(minimum, lows)
    extent = functools.reduce(maximum, highs) - start + 1
    return Slots(extent, start) if is_nonnegative(extent) else None
