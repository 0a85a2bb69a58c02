"""Ask for the memory that comes next while the arithmetic units are busy with this.

A hint reads nothing and cannot fault, so its address may lie past the end of its tensor.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from axloom.ir.axes import is_sum_of_products
from axloom.ir.cost import example_bytes, instructions
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import example_count
from axloom.ir.index import (
    Index,
    Var,
    dense_strides,
    dot,
    hint,
    next_power_of_two,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.schedule.automatic.accesses import argument_offsets
from axloom.schedule.automatic.vectors import windows_of
from axloom.schedule.axes import unsplit, values_of
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.targets.description import CACHE_LINE, Target

_BUSY = 12
"""A pass with this many instructions a vector leaves the memory system idle."""
_AHEAD = 2048
"""Bytes that arrive during one trip to memory."""
_L1_WAY_BYTES = 4096
_MOST_HINTS = 3
"""More in one step of a contraction would take the load slots that its factors need."""


def prefetch_rows(schedule: Schedule, target: Target) -> None:
    """In a kernel of several passes over a row, the slowest pass fetches for the others: the
    next row of each input, and this row of each output."""
    passes = [stage for stage in schedule.stages if stage.lane]
    if not passes or not schedule.common:
        return
    busiest = max(passes, key=lambda stage: instructions(stage.node.bodies))
    lane, row = busiest.lane, schedule.common[-1]
    if lane is None or instructions(busiest.node.bodies) < _BUSY:
        return
    length = unsplit(lane).extent
    position = values_of(busiest.loops)[unsplit(lane)] - lane
    hints: dict[tuple[Tensor, Index], None] = {}
    for stage in passes:
        private = [axis for axis in stage.loops if axis not in schedule.common]
        for access, offset in argument_offsets(schedule, stage).items():
            tensor, along = access.tensor, stage.lane
            if (
                along is not None
                and stride_along(offset, along) == 1
                and unsplit(along).extent == length
                and all(unsplit(a) is unsplit(along) for a in variables_of(offset) & set(private))
                and row in variables_of(offset)
                and not access.children
                and example_bytes(tensor) > target.l2_bytes
                and hint(length) * tensor.dtype.itemsize <= target.l2_bytes // 4
            ):
                ahead = {row: row if tensor in schedule.cluster.outputs else row + 1}
                hints[tensor, substitute(offset, {**dict.fromkeys(private, 0), **ahead})] = None
    for tensor, start in hints if variables_of(position) else ():
        for step in range(0, hint(lane.extent), CACHE_LINE // tensor.dtype.itemsize):
            busiest.prefetch(tensor, start + position + step)


def prefetch_streams(schedule: Schedule, target: Target) -> None:
    """Run ahead in each tensor that comes from memory, as the hardware stops at every page."""
    hinted = {hint.tensor for stage in schedule.stages for hint in stage.prefetches}
    walks: dict[Tensor, list[tuple[Stage, Var, Index]]] = defaultdict(list)
    for stage in schedule.stages:
        for access, offset in argument_offsets(schedule, stage).items():
            if stage.lane and stride_along(offset, stage.lane) == 1 and not access.children:
                walks[access.tensor].append((stage, stage.lane, offset))
    for tensor, ((stage, lane, offset), *others) in walks.items():
        # A weight is small, but all the other layers have passed since it was last read.
        is_factor = not others and is_sum_of_products(stage.node) and tensor in stage.node.inputs
        is_weight = is_factor and not windows_of(stage)
        least = target.l2_bytes // 4 if is_weight else 4 * target.cores * target.l2_bytes
        size = tensor.dtype.itemsize
        if tensor in hinted or example_bytes(tensor) <= least or hint(lane.extent) * size < 32:
            continue
        distance = _AHEAD // size
        if any(a.extent != 1 and a not in variables_of(offset) for a in schedule.common):
            distance = max(4 * distance, hint(unsplit(lane).extent))  # This row is read again.
        for step in range(0, hint(lane.extent), CACHE_LINE // size):
            stage.prefetch(tensor, substitute(offset, {lane: distance + step}))


def prefetch_next_chunk(schedule: Schedule, target: Target) -> None:
    """Where passes take turns on a chunk of rows, the slowest fetches the next chunk."""
    passes: dict[Tensor, list[tuple[Stage, Index]]] = defaultdict(list)
    for stage in schedule.stages:
        for access, offset in argument_offsets(schedule, stage).items():
            if (
                stage.lane
                and stride_along(offset, stage.lane) == 1
                and access.tensor in schedule.cluster.inputs
                and not access.children
                and example_bytes(access.tensor) > target.cores * target.l2_bytes
            ):
                passes[access.tensor].append((stage, offset))
    for tensor, readers in passes.items():
        stage, offset = max(readers, key=lambda reader: instructions(reader[0].node.bodies))
        chunks = [a for a in schedule.common if a in variables_of(offset)][-1:]
        if stage.lane and chunks and len({reader for reader, _ in readers}) > 1:
            ahead = substitute(offset, {chunks[0]: chunks[0] + 1, stage.lane: 0})
            for step in range(0, hint(stage.lane.extent), CACHE_LINE // tensor.dtype.itemsize):
                stage.prefetch(tensor, ahead + step)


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
    turns = min(1 << (share - 1).bit_length(), CACHE_LINE // source.dtype.itemsize)
    for first in range(0, share, turns):
        column = (block + 1) // count * width + row_tile * share + first + terms[-1] % turns
        at = {**dict.fromkeys(terms, 0), block: (block + 1) % count, lane: column}
        part.prefetch(source.tensor, substitute(offset, at) + _ordinal(terms))


def _ordinal(loops: Sequence[Var]) -> Index:
    return dot(loops, dense_strides(axis.extent for axis in loops))
