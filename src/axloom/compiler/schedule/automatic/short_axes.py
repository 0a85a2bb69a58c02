"""Fills the vectors of maps whose last axis is shorter than a vector, such as a pixel's colours.

| The short axis is                      | What the schedule does                              |
|----------------------------------------|-----------------------------------------------------|
| Last in every large tensor             | Lets vectors span rows                              |
| A group that only small tables index   | Merges the groups, and expands the tables           |
| Last only in the result, as in `stack` | Computes a vector for each step, and shuffles those |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    OuterLoops,
    argument_offsets,
    element_bytes,
    index_walks,
    is_short_stride,
    may_interleave,
    merge_everywhere,
    share_loops,
)
from axloom.compiler.schedule.automatic.vectors import is_gathered_often
from axloom.compiler.schedule.axes import Inner, Outer
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import own_element
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, walks_as_one
from axloom.ir.graph import Map
from axloom.ir.index import Var, dense_strides, hint, stride_along, variables_of
from axloom.ir.work import instructions


def has_short_rows(schedule: Schedule, shared: Sequence[Var], target: Target) -> bool:
    """Whether a lone map's innermost loop is shorter than a vector, as over three colours."""
    stage, *others = schedule.stages
    if others or not isinstance(stage.node, Map) or len(shared) < 2:
        return False
    (rows, row), lanes = shared[-2:], target.lanes(element_bytes(stage))
    if not isinstance(row.extent, int) or row.extent >= lanes:
        return False
    period, walks = math.lcm(row.extent, lanes), index_walks(schedule, stage)
    return (
        period // lanes * instructions(stage.node.bodies) <= costs.SHORT_ROWS_INSTRUCTIONS
        and hint(rows.extent) * row.extent >= costs.SHORT_ROWS_PERIODS * period
        and all(walks_as_one(at, rows, row) or rows not in variables_of(at) for at in walks)
        and not any(read.children for read in stage.node.reads)
    )


def schedule_short_rows(schedule: Schedule, shared: Sequence[Var], target: Target) -> OuterLoops:
    """Let vectors span rows. What depends on the position in the row repeats every few vectors,
    so with those unrolled it is gathered only once.

        for i: for c < 3:               for o: unroll b < 3: vectorize l < 16:
          y[i, c] = x[i, c] * s[c]  =>    y[48*o + 16*b + l] = x[...] * s[(16*b + l) % 3]
    """
    (stage,), (*outer, rows, row) = schedule.stages, shared
    lanes = target.lanes(element_bytes(stage))
    period, merged = math.lcm(hint(row.extent), lanes), merge_everywhere(schedule, rows, row)
    outer_loops = share_loops(schedule, [*outer, Outer(merged, period)], target)
    vector, lane = stage.split(Inner(merged, period), lanes)
    stage.mark(vector, Mark.UNROLL)
    stage.mark(lane, Mark.VECTORIZE)
    return outer_loops


def merge_groups(schedule: Schedule, shared: list[Var], target: Target) -> list[Var]:
    """Merge the last two of `shared` if only small tables index them separately, as the means of a
    channels-last group norm do. Each thread then expands the tables once."""
    stage, *others = schedule.stages
    if others or not isinstance(stage.node, Map) or len(shared) < 3:
        return shared
    *outer, groups, members = shared
    size = element_bytes(stage)
    lanes, length = target.lanes(size), groups.extent * members.extent
    vectors, rest = divmod(hint(members.extent), lanes)
    fits = isinstance(length, int) and length * size <= target.l1_bytes // costs.TABLE_L1_SHARE
    if not (fits and rest and vectors < costs.NARROW_GROUP_VECTORS):
        return shared
    tables = {
        schedule.offset(stage, read)
        for read in stage.node.reads
        if is_unguarded(read) and is_gathered_often(schedule, stage, read, shared)
    }
    walks = (at for at in index_walks(schedule, stage) if at not in tables)
    if not all(walks_as_one(at, groups, members) for at in walks):
        return shared
    return [*outer, merge_everywhere(schedule, groups, members)]


def set_aside_interleaved(schedule: Schedule, shared: list[Var], target: Target) -> list[Var]:
    """Make the short last axes of maps one loop of each stage's own, which `finish` unrolls around
    the lanes. Returns the loops that are still shared, or none if the maps do not interleave."""
    count = next((n for n in (2, 1) if _interleaves(schedule, shared, n, target)), 0)
    if not count:
        return []
    short = reduce(partial(merge_everywhere, schedule), shared[-count:])
    schedule.shared.remove(short)
    return shared[:-count]


def _interleaves(schedule: Schedule, shared: Sequence[Var], count: int, target: Target) -> bool:
    """Whether maps write `count` last axes that are together shorter than a vector, and can read
    along the axis before them, as a `stack` of a few tensors does."""
    stages, last, inputs = schedule.stages, schedule.stages[-1], schedule.cluster.inputs
    if len(shared) <= count or not all(isinstance(stage.node, Map) for stage in stages):
        return False
    loops, offsets = shared[-count - 1 :], (argument_offsets(schedule, stage) for stage in stages)
    written = schedule.offset(last, own_element(last.node, last.node.result))
    steps = dense_strides(loop.extent for loop in loops)
    reads = (at for each in offsets for access, at in each.items() if access.tensor in inputs)
    return (
        may_interleave(last.node, steps[0])
        and hint(steps[0]) < min(target.lanes(element_bytes(last)), hint(loops[0].extent))
        and steps == tuple(stride_along(written, loop) for loop in loops)
        and all(is_short_stride(at, loops[0]) for at in reads)
    )
