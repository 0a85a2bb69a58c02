"""Which parts of its factors a contraction asks for ahead of time."""

from __future__ import annotations

import math
from collections.abc import Sequence

from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.expr import Read
from axloom.ir.graph import example_count
from axloom.ir.index import Index, Var, dense_strides, dot, hint, next_power_of_two, stride_along
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_bytes

_L1_WAY_BYTES = 4096
_LINES_AHEAD = 4
_MOST_HINTS = 3
"""More in one step of a contraction would take the load slots that its factors need."""


def prefetch_next_tile(
    schedule: Schedule, part: Stage, factor: Read, row: Var, panels: Sequence[Var], target: Target
) -> None:
    """While a tile of rows meets each panel in turn, fetch a share of the next tile's rows."""
    if schedule.is_temporary(factor.tensor) or example_bytes(factor.tensor) <= target.l2_bytes // 2:
        return
    offset = schedule.offset(part, factor)
    if (pitch := stride_along(offset, row)) is None:
        return  # Each hint would take a division.
    if hint(pitch or 1) * factor.dtype.itemsize % _L1_WAY_BYTES == 0:
        return  # The next rows would evict these, as all fall in the same sets.
    offset = substitute(offset, dict.fromkeys(part.marks.keys() - {row}, 0))
    share = math.ceil(hint(row.extent) / example_count(panels))
    first = sum((panel * share for panel in panels if panel.extent != 1), row.extent)
    rows = [first + number for number in range(share)]
    if share > _MOST_HINTS:
        # The rows take turns, each still coming up once for every cache line.
        term = [a for a in part.loops if part.carries(a) and a not in part.marks][-1]
        rows = [row.extent + term % next_power_of_two(hint(row.extent))]
    for each in rows:
        part.prefetch(factor.tensor, substitute(offset, {row: each}))


def prefetch_next_panel(
    schedule: Schedule, part: Stage, source: Read, blocks: Sequence[Var], row_tile: Var, tiles: int
) -> None:
    """While `tiles` tiles of rows go through a panel, each fetches a share of what comes next."""
    lane, offset = part.lane, schedule.offset(part, source)
    step = stride_along(offset, lane) if lane else None
    if lane is None or step is None:
        return
    terms = [axis for axis in part.loops if part.carries(axis)]
    width, depth = hint(lane.extent), example_count(terms)
    line = CACHE_LINE // source.dtype.itemsize
    if source.tensor in schedule.cluster.panels:
        start = substitute(offset, dict.fromkeys([*terms, lane], 0)) + depth * width
    elif step != 1:
        start = substitute(offset, {**dict.fromkeys([*blocks, *terms], 0), lane: width})
        start += _ordinal(blocks) * depth * width
    else:  # Each term has a few cache lines, far from the next term's.
        lines = math.ceil(width / line)
        for number in range(share := math.ceil(lines / tiles)):
            column = width + (row_tile * share + number) % lines * line
            part.prefetch(source.tensor, substitute(offset, {lane: column}))
        return
    share = math.ceil(width / tiles)
    for further in range(0, share, line):
        part.prefetch(source.tensor, start + (row_tile * depth + _ordinal(terms)) * share + further)


def prefetch_next_block(
    schedule: Schedule, part: Stage, source: Read, blocks: Sequence[Var], row_tile: Var, tiles: int
) -> None:
    """The same where a block of terms is packed at a time, so that its columns lie apart."""
    lane, offset = part.lane, schedule.offset(part, source)
    if lane is None or stride_along(offset, lane) == 1:
        prefetch_next_panel(schedule, part, source, blocks, row_tile, tiles)
        return
    terms, (block,) = [axis for axis in part.loops if part.carries(axis)], blocks
    width, count = hint(lane.extent), hint(block.extent)
    share = math.ceil(width / tiles)
    # A tile's columns take turns, each still coming up once for every cache line.
    turns = min(next_power_of_two(share), CACHE_LINE // source.dtype.itemsize)
    for first in range(0, share, turns):
        column = (block + 1) // count * width + row_tile * share + first + terms[-1] % turns
        at = {**dict.fromkeys(terms, 0), block: (block + 1) % count, lane: column}
        part.prefetch(source.tensor, substitute(offset, at) + _ordinal(terms))


def prefetch_next_band(
    schedule: Schedule, part: Stage, source: Read, row_tile: Var, tiles: int
) -> None:
    """Each tile of rows fetches a few of the next block's terms, a panel's width at a time."""
    lane, term = part.lane, [axis for axis in part.loops if part.carries(axis)][-1]
    assert lane is not None
    offset, depth = schedule.offset(part, source), hint(term.extent)
    share = math.ceil(depth / tiles)
    for number in range(share):
        for column in range(0, hint(lane.extent), CACHE_LINE // source.dtype.itemsize):
            at = {term: depth + row_tile * share + number, lane: column}
            part.prefetch(source.tensor, substitute(offset, at))


def prefetch_along_band(schedule: Schedule, part: Stage, source: Read) -> None:
    """Where a band is read in place, each of its rows is a stream of its own."""
    lane, offset = part.lane, schedule.offset(part, source)
    assert lane is not None
    line = CACHE_LINE // source.dtype.itemsize
    for column in range(0, hint(lane.extent), line):
        part.prefetch(source.tensor, substitute(offset, {lane: column + _LINES_AHEAD * line}))


def _ordinal(loops: Sequence[Var]) -> Index:
    return dot(loops, dense_strides(axis.extent for axis in loops))
