"""The GPU scheduler for maps whose tensors are contiguous along different axes.

A block takes a square tile. Each stage lays its threads along the axis on which its own accesses
are contiguous. A value that goes from one direction to the other passes between threads, and so
through shared memory.
"""

from __future__ import annotations

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.loops.threads import Threads
from axloom.compiler.schedule.automatic.accesses import coalesce, share
from axloom.compiler.schedule.axes import Inner, Outer, roots
from axloom.compiler.schedule.gpu.shapes import (
    GlobalAccess,
    contiguous_loop,
    global_accesses,
    independent_loops,
    vector_lanes,
)
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import can_run_ahead, read_from, stage_value
from axloom.hardware import Gpu
from axloom.ir.axes import is_unguarded
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var, hint


def schedule_transposes(schedule: Schedule, target: Gpu) -> Threads | None:
    """Returns None if the kernel has no transpose that is worth a tile."""
    stages, accesses = list(schedule.stages), global_accesses(schedule)
    is_map = schedule.cluster.is_pointwise and all(isinstance(s.node, Map) for s in stages)
    if not is_map or len({each.along for each in accesses} - {None}) < 2:
        return None
    coalesce(schedule)
    loops = independent_loops(schedule)
    main = contiguous_loop([each for each in accesses if each.is_write], loops)
    movable = [each for each in accesses if main and _can_turn(each, main)]
    other = contiguous_loop(movable, [axis for axis in loops if axis is not main])
    if not (main and other) or min(hint(a.extent) for a in (main, other)) < costs.GPU_TILE_SIDE:
        return None
    turned = [each for each in movable if each.along in roots(other)]
    side, lanes = _tile(accesses, turned, main, other, target)
    blocks = [*(a for a in loops if a not in (main, other)), Outer(other, side), Outer(main, side)]
    share(schedule, blocks)
    turned_stages = {each.stage for each in turned if each.is_write}
    for each in (each for each in accesses if not each.is_write):
        is_contrary = (each in turned) != (each.stage in turned_stages)
        if is_contrary and _can_turn(each, other if each.stage in turned_stages else main):
            copy = _staged(schedule, each)
            turned_stages.update([copy] if each in turned else [])
    rows: set[Var] = set()
    columns: set[Var] = set()
    height = target.block_threads * lanes // side
    for stage in schedule.stages:
        along, across = (other, main) if stage in turned_stages else (main, other)
        step, row = stage.split(Inner(across, side), height)
        inner = Inner(along, side)
        column, *lane = stage.split(inner, lanes) if lanes > 1 else [inner]
        own = [axis for axis in blocks if axis in stage.loops]
        stage.reorder([*own, row, column, step, *lane])
        marks = [*[Mark.BLOCK] * len(own), Mark.THREAD, Mark.THREAD, Mark.UNROLL, Mark.VECTORIZE]
        for axis, mark in zip(stage.loops, marks):
            stage.mark(axis, mark)
        rows.add(row)
        columns.add(column)
    return Threads.of((height, frozenset(rows)), (side // lanes, frozenset(columns)))


def _can_turn(each: GlobalAccess, axis: Var) -> bool:
    """Whether the access is strided along `axis`, and can be given its own layout of threads."""
    access = each.access
    is_free = each.is_write or (is_unguarded(access) and can_run_ahead(each.stage.node, access))
    is_strided = each.along not in (None, *roots(axis))
    return is_free and is_strided and not access.variables.isdisjoint(roots(axis))


def _tile(
    accesses: list[GlobalAccess], turned: list[GlobalAccess], main: Var, other: Var, target: Gpu
) -> tuple[int, int]:
    """The side of the tile, and the lanes of a vector."""
    straight = [each for each in accesses if each not in turned]
    lanes = min(vector_lanes(straight, main, target), vector_lanes(turned, other, target))
    side = 2 * target.warp
    fits = sum(each.access.dtype.itemsize for each in turned) * side**2 < target.shared_bytes
    is_wide = min(hint(main.extent), hint(other.extent)) > 3 * side // 4
    is_many = example_count(turned[0].stage.loops) >= target.cores * side**2
    return side if fits and is_wide and is_many else target.warp, min(
        lanes, costs.GPU_TRANSPOSE_LANES
    )


def _staged(schedule: Schedule, each: GlobalAccess) -> Stage:
    read = each.access
    copy = stage_value(schedule, each.stage, read, f"{read.tensor.name}_tile")
    for stage in schedule.stages[schedule.stages.index(each.stage) :]:
        if read in stage.node.reads:
            read_from(schedule, stage, copy)
    return copy
