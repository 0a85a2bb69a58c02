"""The scheduler for kernels that memory bounds: maps, transposes, reductions, normalisations.

Vectors lie either *across* a loop that all stages share (pointwise kernels, column reductions),
or *along* a loop of each stage's own (the passes of a softmax over one row).
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.ir.cost import PARALLEL_WORK
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint
from axloom.schedule.accesses import (
    argument_offsets,
    best_lane,
    coalesce,
    element_bytes,
    in_memory_order,
    is_unguarded,
    lane_cost,
)
from axloom.schedule.domain import Inner, Outer
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.schedule.vectors import (
    TRANSPOSE_ROWS,
    contiguous_loop,
    finish,
    order_private_loops,
    streams_rows,
    vector_width,
    vectorize,
)
from axloom.targets.description import Target

_TASK_WORK = 50_000
"""Element-instructions that make claiming a task negligible."""


def schedule_streaming(schedule: Schedule, target: Target) -> None:
    coalesce(schedule)
    stages = list(schedule.stages)
    shared = in_memory_order(schedule, stages, schedule.shared)
    costs: dict[Var | None, float] = {
        axis: sum(lane_cost(schedule, stage, axis, target) for stage in stages)
        for axis in reversed(shared)
    }
    along: dict[Stage, Var | None] = {}
    costs[None] = 0
    for stage in stages:
        private = (axis for axis in stage.loops if axis not in shared)
        cost, along[stage] = best_lane(schedule, stage, private, target, along)
        costs[None] += cost
    across = min(costs, key=costs.__getitem__)
    if across is None:
        _, outer = _tiled_for_transposes(schedule, shared, list(along.values()))
        share_loops(schedule, outer, target)
        for stage in stages:
            vectorize(schedule, stage, along[stage], target)
    else:
        _schedule_across(schedule, [axis for axis in shared if axis is not across], across, target)


def share_loops(schedule: Schedule, outer: Sequence[Var], target: Target) -> None:
    """Make `outer` the first loops of every stage, and deal them out to threads in tasks."""
    work, loops, parallel = schedule.kernel.work, list(outer), 0
    if not isinstance(work, int) or work >= PARALLEL_WORK:
        tasks = max(hint(work) // _TASK_WORK, 8 * target.cores)
        grain = example_count(loops) // tasks
        parallel = len(loops)
        while parallel > 1 and grain >= example_count(loops[parallel - 1 : parallel]):
            parallel -= 1
            grain //= max(hint(loops[parallel].extent), 1)
        if grain > 1:
            factor, axis = 1 << (grain.bit_length() - 1), loops[parallel - 1]
            loops[parallel - 1 : parallel] = Outer(axis, factor), Inner(axis, factor)
    schedule.share(loops)
    schedule.parallel = loops[:parallel]


def _schedule_across(schedule: Schedule, shared: list[Var], axis: Var, target: Target) -> None:
    stages = list(schedule.stages)
    width = vector_width(stages, axis, target)
    transposes, outer = _tiled_for_transposes(schedule, shared, [axis] * len(stages))
    streams = {stage for stage in stages if streams_rows(schedule, stage, axis)}
    strip: list[Var] = []
    if transposes or streams:
        rows = TRANSPOSE_ROWS if transposes else 4
        most = target.l1_bytes // 2 // rows // max(map(element_bytes, stages))
        blocks = max(
            -(-hint(axis.extent) // most), -(-target.cores // max(example_count(outer), 1))
        )
        block = width * -(-hint(axis.extent) // (blocks * width)) or width
        outer.append(Outer(axis, block))
        axis = Inner(axis, block)
        strip = [Outer(axis, width)]
    else:
        outer.append(Outer(axis, width))
    share_loops(schedule, outer, target)
    lane = Inner(axis, width)
    for stage in stages:
        stage.derive(lane)
        order_private_loops(schedule, stage)
        accumulates_in_registers = stage not in streams and any(map(stage.carries, stage.loops))
        finish(schedule, stage, [] if accumulates_in_registers else strip, lane)


def _tiled_for_transposes(
    schedule: Schedule, shared: Sequence[Var], lanes: Sequence[Var | None]
) -> tuple[bool, list[Var]]:
    """`shared`, but with a block of rows left out of a loop that a strided read runs along."""
    for stage, lane in zip(schedule.stages, lanes):
        for access, offset in argument_offsets(schedule, stage).items() if lane else ():
            axis = lane and contiguous_loop(stage, offset, lane)
            if axis in shared and axis and is_unguarded(access) and access in stage.node.reads:
                return True, [Outer(a, TRANSPOSE_ROWS) if a is axis else a for a in shared]
    return False, list(shared)
