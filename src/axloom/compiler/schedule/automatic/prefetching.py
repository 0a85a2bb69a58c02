"""Ask for the memory that comes next while the arithmetic units are busy with this.

A hint reads nothing and cannot fault, so its address may lie past the end of its tensor.
"""

from __future__ import annotations

from collections import defaultdict

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import argument_offsets
from axloom.compiler.schedule.automatic.vectors import windows_of
from axloom.compiler.schedule.axes import unsplit, values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import is_sum_of_products
from axloom.ir.expr import Tensor
from axloom.ir.index import (
    Index,
    Var,
    hint,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_bytes, instructions

_BUSY = 12
"""A pass with this many instructions a vector leaves the memory system idle."""
_AHEAD = 2048
"""Bytes that arrive during one trip to memory."""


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
        is_factor = not others and is_sum_of_products(stage.node) and tensor in stage.node.inputs
        if is_factor and windows_of(stage):
            continue  # Each tap would repeat the hint.
        # A weight is small, but all the other layers have passed since it was last read.
        least = target.l2_bytes // 4 if is_factor else 4 * target.cores * target.l2_bytes
        size = tensor.dtype.itemsize
        if tensor in hinted or example_bytes(tensor) <= least or hint(lane.extent) * size < 32:
            continue
        distance = _AHEAD // size
        if any(a.extent != 1 and a not in variables_of(offset) for a in schedule.common):
            distance = max(4 * distance, hint(unsplit(lane).extent))  # This row is read again.
        ahead = _reached_after(stage, offset, distance)
        for step in range(0, hint(lane.extent), CACHE_LINE // size):
            stage.prefetch(tensor, substitute(offset, {lane: step}) + ahead)


def _reached_after(stage: Stage, offset: Index, count: int) -> Index:
    """How far on in memory a walk is after `count` elements. Its runs may be short and far apart,
    as the heads of a sequence are."""
    run = 1
    for axis in reversed([axis for axis in stage.loops if axis.extent != 1]):
        step = stride_along(offset, axis)
        if not step or run >= count or stage.marks.get(axis) is Mark.UNROLL:
            break
        if run > 1 and abs(hint(step)) > count // 2:
            return step * (count // run)
        run *= max(hint(axis.extent), 1)
    return count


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
