"""The ways in which the devices along one mesh dim can share the positions of an axis.

Cut        0 0 0 1 1 1 2 2        equal blocks, which may repeat
Segments   0 0 1 1 0 1 0 1        each segment divided on its own, as for a fused QKV weight
Halo       0 0 0 0                overlapping ranges, as a stencil reads
               1 1 1 1 1
Routed     1 0 0 1 1 1 0 1        as data says, for the tokens of a mixture of experts
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeGuard

from axloom.ir.expr import IndexValue, Tensor, reads_in
from axloom.ir.index import Index, Symbol, Var, ceil_div, hint, is_nonnegative, maximum
from axloom.ir.rewrite import Rewriter, redirecting, substitute
from axloom.ops.rearranging import inside
from axloom.sharding.sizes import Chunk, positive, value_of

Range: TypeAlias = tuple[int, int]
"""A start and a stop."""
Window: TypeAlias = tuple[Index, Index]


@dataclass(frozen=True)
class Cut:
    """Device `c` of a mesh dim holds the positions with `position % period // block == c`.

    The last devices may hold fewer, or none. `period` is less than the extent where a reshape has
    put another axis outside the one that was cut, as in (batch, heads) -> (batch * heads).
    """

    period: Index
    block: Index
    last: tuple[int, Index] | None = None
    """If `block` is no fixed fraction of a symbolic `period`: the last device, and its length."""

    @staticmethod
    def chunks(extent: Index, devices: int) -> Cut:
        """The cut that `torch.chunk` and DTensor make."""
        if isinstance(extent, int) or extent % devices == 0:
            return Cut(extent, ceil_div(extent, devices))
        last = devices - 1, Chunk.of(extent, devices, True)
        return Cut(extent, Chunk.of(extent, devices, False), last)

    @property
    def holders(self) -> int:
        """How many devices hold any position."""
        return self.last[0] + 1 if self.last else -(-hint(self.period) // hint(self.block))

    def start(self, device: int) -> Index:
        return device * self.block if device < self.holders else self.period

    def length(self, device: int) -> Index:
        if self.last and device == self.last[0]:
            return self.last[1]
        return self.start(device + 1) - self.start(device)

    def local_extent(self, extent: Index, device: int) -> Index:
        return extent // self.period * self.length(device)

    def falls_on(self, step: Index) -> bool:
        """Whether every border between devices is at a multiple of `step`."""
        return self.period % step == self.block % step == 0

    def scaled(self, times: Index, over: Index) -> Cut:
        last = self.last and (self.last[0], self.last[1] * times // over)
        return Cut(self.period * times // over, self.block * times // over, last)

    def stretched(self, extent: Index) -> Cut | None:
        """The cut of `extent` in the same proportions, if its blocks have a whole length."""
        return self.scaled(extent, self.period) if self.block * extent % self.period == 0 else None

    def at(self, sizes: Mapping[Symbol, int]) -> Cut:
        return Cut(value_of(self.period, sizes), value_of(self.block, sizes))

    def to_global(self, local: Index, device: int, extent: Index) -> Index:
        periods = 0 if extent == self.period else local // self.length(device)
        return local + self.start(device) + periods * (self.period - self.length(device))

    def to_local(self, position: Index, device: int, extent: Index) -> Index:
        periods = 0 if extent == self.period else position // self.period
        return position - self.start(device) - periods * (self.period - self.length(device))

    def ranges(self, extent: int, device: int) -> list[Range]:
        """The device's positions, in the order in which it holds them."""
        start, length = hint(self.start(device)), hint(self.length(device))
        return [
            (first, first + length) for first in range(start, start + extent, hint(self.period))
        ]


@dataclass(frozen=True)
class Segments:
    """Consecutive segments of an axis. The first `devices` hold an equal part of each."""

    lengths: tuple[int, ...]
    devices: int

    @property
    def period(self) -> int:
        return sum(self.lengths)

    @property
    def block(self) -> int:
        return self.period // self.devices

    @property
    def borders(self) -> list[int]:
        return list(itertools.accumulate(self.lengths, initial=0))

    def length(self, device: int) -> int:
        return self.block if device < self.devices else 0

    def local_extent(self, extent: Index, device: int) -> int:
        return self.length(device)

    def falls_on(self, step: Index) -> bool:
        return all(length // self.devices % step == 0 for length in self.lengths)

    def scaled(self, times: Index, over: Index) -> Segments:
        return Segments(tuple(hint(n * times // over) for n in self.lengths), self.devices)

    def part(self, start: int, stop: int) -> Cut | Segments | None:
        """The cut of a range of whole segments."""
        borders = self.borders
        if start not in borders or stop not in borders or start == stop:
            return None
        return segmented(self.lengths[borders.index(start) : borders.index(stop)], self.devices)

    def to_global(self, local: Index, device: Index, extent: Index) -> Index:
        places = [
            local + start - start // self.devices + device * (length // self.devices)
            for start, length in zip(self.borders, self.lengths)
        ]
        return _piecewise(local, [border // self.devices for border in self.borders], places)

    def locate(self, position: Index) -> tuple[Index, Index]:
        """The device that holds `position`, and where it does."""
        borders, blocks = self.borders, [length // self.devices for length in self.lengths]
        holders = [(position - start) // block for start, block in zip(borders, blocks)]
        places = [s // self.devices + (position - s) % block for s, block in zip(borders, blocks)]
        return _piecewise(position, borders, holders), _piecewise(position, borders, places)

    def ranges(self, extent: int, device: int) -> list[Range]:
        blocks = (length // self.devices for length in self.lengths if device < self.devices)
        return [(s + device * n, s + (device + 1) * n) for s, n in zip(self.borders, blocks)]


@dataclass(frozen=True)
class Halo:
    """One window for each device, on an axis of `period` positions. Further devices hold nothing.

    A window may start below 0 or stop beyond the end. An axis of fixed size is taken as a ring. On
    a symbolic one, such positions are never read. Only an operand is held so, on its way to the
    nodes that read it.
    """

    period: Index
    windows: tuple[Window, ...]

    @staticmethod
    def of(cut: Cut | Halo) -> Halo:
        """The same positions. A `Cut` must be in blocks."""
        if isinstance(cut, Halo):
            return cut
        starts = map(cut.start, devices := range(cut.holders))
        return Halo(cut.period, tuple((s, s + cut.length(at)) for s, at in zip(starts, devices)))

    @property
    def block(self) -> int:
        """The longest window, at the example sizes."""
        return max(hint(stop - start) for start, stop in self.windows)

    def window(self, device: int) -> Window:
        return self.windows[device] if device < len(self.windows) else (0, 0)

    def length(self, device: int) -> Index:
        start, stop = self.window(device)
        return stop - start if isinstance(stop - start, int) else positive(stop - start)

    def local_extent(self, extent: Index, device: int) -> Index:
        return self.length(device)

    def ranges(self, extent: int, device: int) -> list[Range]:
        start, stop = map(hint, self.window(device))
        turns = ((start + shift, stop + shift) for shift in (extent, 0, -extent))
        return [(max(a, 0), min(b, extent)) for a, b in turns if max(a, 0) < min(b, extent)]

    def margins(self, held: Cut) -> Iterator[tuple[int, Index]]:
        """On a symbolic axis: how far the windows reach into the block before, which is sent a
        shift of 1, and into the block after. A side that they provably spare is left out."""
        before = [held.start(at) - start for at, (start, _) in enumerate(self.windows) if at]
        inner = enumerate(self.windows[: held.holders - 1], 1)
        for shift, reaches in (1, before), (-1, [stop - held.start(at) for at, (_, stop) in inner]):
            if reaches := [reach for reach in reaches if not is_nonnegative(-reach)]:
                yield shift, positive(functools.reduce(maximum, [1, *reaches]))


class _Row(Var):
    """One variable for each extent, so that the keys of equal routes are equal."""

    @staticmethod
    def identity(*args: Any) -> Any:
        return args


@dataclass(frozen=True)
class Routed:
    """A row is held by the device that holds position `key` of another axis, cut by `blocks`.

    A device may hold any number of rows, so each has room for all, in their own places. What the
    other places hold is never used.
    """

    row: Var
    key: Index
    """A lookup in tensors of which every device has a whole copy."""
    blocks: Cut

    @staticmethod
    def by(key: Index, loop: Var, blocks: Cut) -> Routed:
        row = _Row("row", loop.extent)
        return Routed(row, substitute(key, {loop: row}), blocks)

    @property
    def period(self) -> Index:
        return self.row.extent

    @property
    def block(self) -> Index:
        """How many rows a device holds on average."""
        return ceil_div(self.period, self.blocks.holders)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(read.tensor for read in reads_in([IndexValue(self.key)])))

    def key_at(self, row: Index, copies: Mapping[Tensor, Tensor]) -> Index:
        return Rewriter({self.row: row}, redirecting(copies)).index(self.key)

    def is_held(self, key: Index, device: int) -> list[Index]:
        """The conditions, for `when`."""
        return inside([key - self.blocks.start(device)], [self.blocks.length(device)])

    def length(self, device: int) -> Index:
        return self.period

    def local_extent(self, extent: Index, device: int) -> Index:
        return extent

    def ranges(self, extent: int, device: int) -> list[Range]:
        return [(0, extent)]


AnyCut: TypeAlias = Cut | Segments | Halo | Routed


def segmented(lengths: Sequence[int], devices: int) -> Cut | Segments:
    """`devices` must divide each length. Equal segments are a cut that repeats."""
    if len(set(lengths)) == 1:
        return Cut(lengths[0], lengths[0] // devices)
    return Segments(tuple(lengths), devices)


def is_in_blocks(cut: AnyCut, extent: Index) -> TypeGuard[Cut]:
    """Whether each device has one block of the axis."""
    return isinstance(cut, Cut) and cut.period == extent


def held_at(cut: AnyCut, extent: Index, device: int, wanted: Window) -> Index | None:
    """Where a window starts in the device's part, if that provably holds all of it in one run."""
    runs: Sequence[Window] = []
    if isinstance(cut, Halo):
        runs = [cut.window(device)]
    elif isinstance(extent, int):
        runs = cut.ranges(extent, device)
    elif is_in_blocks(cut, extent):
        runs = [(cut.start(device), cut.start(device) + cut.length(device))]
    offset: Index = 0
    for start, stop in runs:
        for turn in (0, -extent, extent) if isinstance(extent, int) else (0,):
            if is_nonnegative(wanted[0] + turn - start) and is_nonnegative(stop - wanted[1] - turn):
                return offset + wanted[0] + turn - start
        offset += stop - start
    return None


def parcels(held: Cut, wanted: Halo, devices: int) -> Iterator[tuple[int, int, Range]]:
    """The pieces of each window of fixed size, in order: its device, how many devices back around
    the ring the piece lies, and its range in the part that is held there."""
    extent, block = hint(wanted.period), hint(held.block)
    for receiver, window in enumerate(wanted.windows):
        start, stop = map(hint, window)
        while start < stop:
            turns, position = divmod(start, extent)
            sender, first = divmod(position, block)
            length = min(stop - start, hint(held.length(sender)) - first)
            yield receiver, receiver - sender - turns * devices, (first, first + length)
            start += length


def _piecewise(position: Index, borders: Sequence[int], values: Sequence[Index]) -> Index:
    """`values[k]` where `position` lies from `borders[k]` up to the next border."""
    total, result = borders[-1], values[0]
    for border, (before, after) in zip(borders[1:], itertools.pairwise(values)):
        result += (position + total - border) // total * (after - before)
    return result
