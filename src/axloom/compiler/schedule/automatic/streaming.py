"""The scheduler for kernels that memory bounds: maps, transposes, reductions, normalisations.

Vectors lie either *across* a loop that all stages share (pointwise kernels, column reductions),
or *along* a loop of each stage's own (the passes of a softmax over one row).
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    Lanes,
    argument_offsets,
    best_lane,
    coalesce,
    element_bytes,
    in_memory_order,
    lane_cost,
)
from axloom.compiler.schedule.automatic.prefetching import (
    prefetch_next_chunk,
    prefetch_rows,
    prefetch_streams,
)
from axloom.compiler.schedule.automatic.sharing import Sharing, merge_everywhere, share
from axloom.compiler.schedule.automatic.short_rows import ShortRows, merge_groups, short_rows
from axloom.compiler.schedule.automatic.stencils import STENCIL_ROWS
from axloom.compiler.schedule.automatic.vectors import (
    TRANSPOSE_ROWS,
    contiguous_loop,
    dot_products_side_by_side,
    finish,
    order_private_loops,
    padded_read,
    streams_rows,
    sums_two_values,
    vector_width,
    vectorize,
)
from axloom.compiler.schedule.automatic.windows import (
    fold_side_by_side,
    moving_window,
    own_moving_window,
    windows_at_once,
)
from axloom.compiler.schedule.axes import Inner, Outer
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.costs import PARALLEL_WORK
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import contraction_factors, is_unguarded
from axloom.ir.expr import Tensor
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Index, Var, hint
from axloom.ir.work import instructions, side_length

_TASK_WORK = 50_000
"""Element-instructions that make claiming a task negligible."""
_ROWS_IN_A_BLOCK = 16
_SHORT_ROW_BYTES = 256
"""With longer rows, a block leaves the memory system idle for longer than it saves."""


def schedule_streaming(schedule: Schedule, target: Target) -> Sharing:
    stages, stencil = list(schedule.stages), schedule.cluster.stencil
    tiles: list[Var] = [Outer(stencil.axis, stencil.length)] if stencil else []
    if stencil:
        for stage in (stage for stage in stages if stencil.axis in stage.loops):
            stage.split(stencil.axis, stencil.length)
    else:
        coalesce(schedule)
    shared = in_memory_order(schedule, stages, schedule.shared)
    if not stencil and (short := short_rows(schedule, shared, target)):
        return _schedule_short_rows(schedule, shared[:-2], short, target)
    if not stencil:
        shared = merge_groups(schedule, shared, target)
    costs: dict[Var | None, float] = {
        axis: sum(lane_cost(schedule, stage, axis, target) for stage in stages)
        for axis in reversed(shared)
    }
    along: dict[Stage, Var | None] = {}
    costs[None] = 0
    for stage in stages:
        private = (axis for axis in stage.loops if axis not in (*shared, *tiles))
        cost, along[stage] = best_lane(schedule, stage, private, target, along)
        costs[None] += cost
    across = min(costs, key=costs.__getitem__)
    if across is not None:
        others = [axis for axis in (*shared, *tiles) if axis is not across]
        return _schedule_across(schedule, others, across, target)
    along |= dict.fromkeys(_between_rows(stages, shared, along))
    _, outer = _tiled_for_transposes(schedule, shared, list(along.values()))
    few = None if stencil else _few_rows(outer, along)
    rows = None if stencil or few or outer != shared else _block_of_rows(shared, along)
    if rows:
        outer = [*shared[:-1], Outer(shared[-1], _ROWS_IN_A_BLOCK)]
        along |= {s: rows for s in stages if isinstance(s.node, Map) and {*s.loops} <= {*shared}}
    sharing = _share_loops(schedule, [a for a in (*outer, *tiles) if a is not few], target)
    if rows:
        for stage in stages:
            stage.derive(rows)
    is_one_pass = (
        stencil and len(set(along.values())) == 1 and all(isinstance(s.node, Map) for s in stages)
    )
    for stage in stages:
        if few and (axis := along[stage]):
            dot_products_side_by_side(schedule, stage, few, axis, target)
        else:
            vectorize(schedule, stage, along[stage], target, stages if is_one_pass else ())
    if not stencil:
        prefetch_rows(schedule, target)
    prefetch_streams(schedule, target)
    return sharing


def _between_rows(stages: Sequence[Stage], shared: Sequence[Var], along: Lanes) -> list[Stage]:
    """Stages with one value for each long row of a chunk, as a mean's division has.

    Without vectors, they let the passes on either side run on one row before the next.
    """
    folds = (
        s for s in stages if (lane := along[s]) and s.carries(lane) and hint(lane.extent) >= 64
    )
    rows = {axis for stage in folds for axis in stage.loops if not stage.carries(axis)}
    own = {stage: set(stage.loops).difference(shared) for stage in stages}
    return [s for s in stages if isinstance(s.node, Map) and own[s] and own[s] <= rows]


def _block_of_rows(shared: Sequence[Var], along: Lanes) -> Var | None:
    """The loop over a few short rows that are normalised together.

    One row at a time, most of the time would go to waiting for its mean and its deviation. In a
    block, the rows' sums overlap, and their statistics are computed as one vector.
    """
    folds = {stage: lane for stage, lane in along.items() if lane and stage.carries(lane)}
    is_short = all(
        hint(lane.extent) * element_bytes(stage) <= _SHORT_ROW_BYTES
        and {*stage.loops} == {*shared, lane}
        for stage, lane in folds.items()
    )
    has_variance = any(sums_two_values(stage) for stage in folds)
    if not (
        shared and is_short and has_variance and hint(shared[-1].extent) >= 4 * _ROWS_IN_A_BLOCK
    ):
        return None
    return Inner(shared[-1], _ROWS_IN_A_BLOCK)


def _few_rows(shared: Sequence[Var], along: Lanes) -> Var | None:
    """The two or three rows that each row of a matrix is multiplied with."""
    found: set[Var] = set()
    for stage, lane in along.items():
        factors = contraction_factors(stage.node)
        if lane is None and isinstance(stage.node, Map):
            continue
        if not (factors and lane and stage.carries(lane)):
            return None
        found.update(min(factors, key=lambda factor: side_length(factor.axes)).axes)
    few = found.pop() if len(found) == 1 else None
    return few if few and few in shared and few.extent in (2, 3) else None


def _share_loops(schedule: Schedule, outer: Sequence[Var], target: Target) -> Sharing:
    """Make `outer` the first loops of every stage, and deal them out to threads in tasks."""
    work, loops, parallel = schedule.cluster.work, list(outer), 0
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
    share(schedule, loops)
    return Sharing(parallel)


def _schedule_short_rows(
    schedule: Schedule, outer: Sequence[Var], short: ShortRows, target: Target
) -> Sharing:
    (stage,), length = schedule.stages, short.period * short.lanes
    merged = merge_everywhere(schedule, short.rows, short.row)
    sharing = _share_loops(schedule, [*outer, Outer(merged, length)], target)
    vector, lane = stage.split(Inner(merged, length), short.lanes)
    stage.mark(vector, Mark.UNROLL)
    stage.mark(lane, Mark.VECTORIZE)
    prefetch_streams(schedule, target)
    return sharing


def _schedule_across(schedule: Schedule, shared: list[Var], axis: Var, target: Target) -> Sharing:
    stages = list(schedule.stages)
    width = vector_width(stages, axis, target)
    transposes, outer = _tiled_for_transposes(schedule, shared, [axis] * len(stages))
    if transposes:  # Squares that fit the registers, as long as each writes whole cache lines.
        width = min(width, max(CACHE_LINE, target.vector_bytes) // element_bytes(stages[-1]))
    streams = {stage for stage in stages if streams_rows(schedule, stage, axis)}
    strip: list[Var] = []
    if not (transposes or streams) and (moving := moving_window(stages, shared)):
        return _schedule_windows(schedule, outer, axis, moving, target)
    # Behind a fused producer, such as a padding, the window moves along a loop of its own.
    own = None if transposes else own_moving_window(stages, schedule.shared, width, target)
    if transposes or streams:
        most = _longest_strip(stages, {axis, *shared}, width, transposes, target)
        length, other_tasks = max(hint(axis.extent), 1), max(example_count(outer), 1)
        blocks = max(math.ceil(length / most), math.ceil(target.cores / other_tasks))
        block = width * math.ceil(length / (blocks * width))
        outer.append(Outer(axis, block))
        axis = Inner(axis, block)
        strip = [Outer(axis, width)]
    else:
        overlapping = overlapping_rows(stages, shared)
        outer = [Outer(a, STENCIL_ROWS) if a is overlapping else a for a in outer]
        outer.append(Outer(axis, width))
        strip = [Inner(overlapping, STENCIL_ROWS)] if overlapping else []
    sharing = _share_loops(schedule, outer, target)
    lane = Inner(axis, width)
    for stage in stages:
        stage.derive(lane)
        order_private_loops(schedule, stage)
        if own and own in stage.loops:
            _, row = stage.split(own, windows_at_once(stages, own, width, target))
            fold_side_by_side(schedule, stage, own, row, lane, is_near=False)
            continue
        accumulates_in_registers = stage not in streams and any(map(stage.carries, stage.loops))
        finish(schedule, stage, [] if accumulates_in_registers else strip, lane)
        if strip and not (transposes or streams):
            stage.mark(strip[0], Mark.UNROLL)
    if streams:
        prefetch_next_chunk(schedule, target)
    if not transposes:
        prefetch_streams(schedule, target)
    return sharing


def _schedule_windows(
    schedule: Schedule, outer: list[Var], axis: Var, moving: Var, target: Target
) -> Sharing:
    stages = list(schedule.stages)
    lanes = target.lanes(element_bytes(stages[-1]))
    width = min(vector_width(stages, axis, target), lanes * target.vector_registers // 16)
    rows = windows_at_once(stages, moving, width, target)
    loops = [Outer(a, rows) if a is moving else a for a in outer]
    sharing = _share_loops(schedule, [*loops, Outer(axis, width)], target)
    row, lane = Inner(moving, rows), Inner(axis, width)
    for stage in stages:
        stage.derive(lane)
        order_private_loops(schedule, stage)
        is_near = schedule.is_temporary(stage.node.result)
        fold_side_by_side(schedule, stage, moving, row, lane, is_near)
    return sharing


def _longest_strip(
    stages: Sequence[Stage], shared: set[Var], width: int, transposes: bool, target: Target
) -> int:
    """How many columns a block may have, for what it reuses to stay in cache."""
    itemsize = max(map(element_bytes, stages))
    row_bytes = target.l2_bytes // 4 // TRANSPOSE_ROWS if transposes else target.l1_bytes // 8
    if len(stages) == 1:
        return row_bytes // itemsize
    rows = max(example_count(set(stage.loops) - shared) for stage in stages)
    return min(row_bytes // itemsize, max(target.l2_bytes // 2 // rows // itemsize, 4 * width))


def overlapping_rows(stages: Sequence[Stage], shared: Sequence[Var]) -> Var | None:
    """A loop along which a stencil's windows overlap: unrolled, its steps share their work."""
    node = stages[0].node
    if len(stages) > 1 or not stages[0].is_elementwise or instructions(node.expressions) > 100:
        return None
    for axis in reversed(shared):
        shifts: dict[Tensor, set[Index]] = defaultdict(set)
        for read in node.reads:
            shifts[read.tensor].update(i for i in read.at if isinstance(i - axis, int))
        if any(len(indices) > 1 for indices in shifts.values()):
            return axis
    return None


def _tiled_for_transposes(
    schedule: Schedule, shared: Sequence[Var], lanes: Sequence[Var | None]
) -> tuple[bool, list[Var]]:
    """`shared`, but with a block of rows left out of a loop that a strided read runs along."""
    for stage, lane in zip(schedule.stages, lanes):
        if lane is None:
            continue
        for access, offset in argument_offsets(schedule, stage).items():
            axis = contiguous_loop(stage, offset, lane)
            is_plain = is_unguarded(access) or access is padded_read(stage, lane)
            if axis in shared and axis and is_plain and access in stage.node.reads:
                return True, [Outer(a, TRANSPOSE_ROWS) if a is axis else a for a in shared]
    return False, list(shared)
