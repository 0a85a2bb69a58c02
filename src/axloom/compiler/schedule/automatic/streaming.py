"""The scheduler for memory-bound kernels: maps, transposes, reductions, normalisations.

Vectors lie either *across* a loop that all stages share (pointwise kernels, column reductions),
or *along* a loop of each stage's own (the passes of a softmax over one row).
"""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Sequence

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    OuterLoops,
    VectorAxes,
    argument_offsets,
    best_lane,
    coalesce,
    coalesce_parts,
    element_bytes,
    in_memory_order,
    lane_cost,
    share_loops,
)
from axloom.compiler.schedule.automatic.prefetching import (
    prefetch_gathered_rows,
    prefetch_next_chunk,
    prefetch_rows,
    prefetch_scattered,
    prefetch_streams,
    prefetch_strips,
)
from axloom.compiler.schedule.automatic.short_axes import (
    has_short_rows,
    merge_groups,
    schedule_short_rows,
    set_aside_interleaved,
)
from axloom.compiler.schedule.automatic.vectors import (
    coefficient_loops,
    contiguous_loop,
    dot_products_side_by_side,
    finish,
    fold_side_by_side,
    has_wide_window,
    moving_window,
    order_private_loops,
    own_moving_window,
    padded_read,
    streams_rows,
    sums_two_values,
    vector_width,
    vectorize,
    window_width,
    windows_at_once,
    windows_of,
    written_row,
)
from axloom.compiler.schedule.axes import Inner, Outer
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import is_unguarded
from axloom.ir.contraction import contraction_of
from axloom.ir.expr import Guard, Tensor, When
from axloom.ir.graph import Map, Scatter, example_count
from axloom.ir.index import Index, Var, hint
from axloom.ir.work import instructions


def schedule_streaming(schedule: Schedule, target: Target) -> OuterLoops:
    stages, stencil = list(schedule.stages), schedule.cluster.stencil
    tiles: list[Var] = [Outer(stencil.axis, stencil.length)] if stencil else []
    if stencil:
        for stage in (stage for stage in stages if stencil.axis in stage.loops):
            stage.split(stencil.axis, stencil.length)
    else:
        coalesce(schedule)
        coalesce_parts(schedule)
    shared = in_memory_order(schedule, stages, schedule.shared)
    if not stencil:
        if has_short_rows(schedule, shared, target):
            return schedule_short_rows(schedule, shared, target)
        shared = _parts_first(schedule, merge_groups(schedule, shared, target))
        if rows := set_aside_interleaved(schedule, shared, target):
            return _schedule_across(schedule, rows[:-1], rows[-1], target)
    prices: dict[Var | None, float] = {
        axis: sum(lane_cost(schedule, stage, axis, target) for stage in stages)
        for axis in reversed(shared)
    }
    along: dict[Stage, Var | None] = {}
    prices[None] = 0
    for stage in stages:
        private = (axis for axis in stage.loops if axis not in (*shared, *tiles))
        cost, along[stage] = best_lane(schedule, stage, private, target, along)
        prices[None] += cost
    across = min(prices, key=prices.__getitem__)
    if across is not None:
        others = [axis for axis in (*shared, *tiles) if axis is not across]
        return _schedule_across(schedule, others, across, target)
    return _schedule_along(schedule, shared, tiles, along, target)


def _schedule_along(
    schedule: Schedule, shared: list[Var], tiles: list[Var], along: VectorAxes, target: Target
) -> OuterLoops:
    stages, stencil = list(schedule.stages), schedule.cluster.stencil
    along = {**along, **dict.fromkeys(_between_rows(stages, shared, along))}
    _, outer = _tiled_for_transposes(schedule, shared, list(along.values()))
    few = None if stencil else _few_rows(outer, along)
    rows = None if stencil or few or outer != shared else _block_of_rows(shared, along)
    if rows:
        outer = [*shared[:-1], Outer(shared[-1], costs.NORMALISED_ROWS)]
        along |= {s: rows for s in stages if isinstance(s.node, Map) and {*s.loops} <= {*shared}}
    outer_loops = share_loops(schedule, [a for a in (*outer, *tiles) if a is not few], target)
    if rows:
        for stage in stages:
            stage.derive(rows)
    are_maps = all(isinstance(stage.node, Map) for stage in stages)
    is_one_pass = stencil and are_maps and len(set(along.values())) == 1
    for stage in stages:
        axis = along[stage]
        beside = [loop for loop in stage.loops if loop not in (axis, *schedule.common)]
        if few and axis:
            order_private_loops(schedule, stage)
            _, lane = stage.split(axis, vector_width([stage], axis, target))
            dot_products_side_by_side(schedule, stage, [few], lane)
        elif axis in windows_of(stage) and axis and (moving := moving_window([stage], beside)):
            order_private_loops(schedule, stage)
            _, lane = stage.split(axis, width := window_width([stage], axis, target))
            _, row = stage.split(moving, windows_at_once([stage], moving, width, target))
            stage.move_last([*filter(stage.carries, stage.loops)])
            fold_side_by_side(schedule, stage, moving, row, lane, is_near=False)
        else:
            vectorize(schedule, stage, along[stage], target, stages if is_one_pass else ())
    if not stencil:
        prefetch_rows(schedule, target)
        prefetch_scattered(schedule, target)
    prefetch_streams(schedule, target)
    return outer_loops


def _folds(along: VectorAxes) -> dict[Stage, Var]:
    """The stages that reduce along their vectors."""
    return {stage: lane for stage, lane in along.items() if lane and stage.carries(lane)}


def _between_rows(stages: Sequence[Stage], shared: Sequence[Var], along: VectorAxes) -> list[Stage]:
    """The maps with one value for each long row of a chunk, such as the division in a mean.

    They stay scalar, so that the passes before and after them can finish one row at a time.
    """
    folds = (s for s, lane in _folds(along).items() if hint(lane.extent) >= costs.LONG_ROW)
    rows = {axis for stage in folds for axis in stage.loops if not stage.carries(axis)}
    own = {stage: set(stage.loops).difference(shared) for stage in stages}
    return [s for s in stages if isinstance(s.node, Map) and own[s] and own[s] <= rows]


def _block_of_rows(shared: Sequence[Var], along: VectorAxes) -> Var | None:
    """The loop over a few short rows that are normalised together.

    A single short row mostly waits for its mean and its deviation. In a block, the rows' sums
    overlap in time, and their statistics are computed as one vector.
    """
    folds, rows = _folds(along), costs.NORMALISED_ROWS
    is_short = all(
        hint(lane.extent) * element_bytes(stage) <= costs.NORMALISED_ROW_BYTES
        and {*stage.loops} == {*shared, lane}
        for stage, lane in folds.items()
    )
    are_many = shared and hint(shared[-1].extent) >= costs.FEWEST_NORMALISED_BLOCKS * rows
    has_variance = any(map(sums_two_values, folds))
    return Inner(shared[-1], rows) if is_short and are_many and has_variance else None


def _few_rows(shared: Sequence[Var], along: VectorAxes) -> Var | None:
    """The loop over the two or three vectors that a matrix is multiplied with, if any."""
    found: set[Var] = set()
    for stage, lane in along.items():
        if lane is None and isinstance(stage.node, Map):
            continue
        contraction = contraction_of(stage.node)
        if not (contraction and lane and stage.carries(lane)):
            return None
        found.update(min(contraction.factors, key=lambda factor: factor.length).axes)
    few = found.pop() if len(found) == 1 else None
    return few if few and few in shared and few.extent in (2, 3) else None


def _parts_first(schedule: Schedule, shared: list[Var]) -> list[Var]:
    """Copy the parts of a stack one after another, if their rows are long. Taking a row from each
    in turn would read more streams than the hardware can follow."""
    stage, *others = schedule.stages
    choice = stage.node.bodies[0] if isinstance(stage.node, Map) and not others else None
    if not isinstance(choice, When) or len(stage.node.inputs) < costs.MOST_STREAMS:
        return shared
    first = [axis for axis in shared[:-1] if axis in Guard(choice.conditions).variables]
    is_long = first and hint(shared[-1].extent) * element_bytes(stage) >= costs.STRIP_BYTES
    return [*first, *(axis for axis in shared if axis not in first)] if is_long else shared


def _schedule_across(
    schedule: Schedule, shared: list[Var], axis: Var, target: Target
) -> OuterLoops:
    stages = list(schedule.stages)
    width = vector_width(stages, axis, target)
    across_rows, outer = _tiled_for_transposes(schedule, shared, [axis] * len(stages))
    transposes = across_rows is not None
    if transposes:  # A square should fit the registers, but must write whole cache lines.
        width = min(width, max(CACHE_LINE, target.vector_bytes) // element_bytes(stages[-1]))
    streams = {stage for stage in stages if streams_rows(schedule, stage, axis)}
    strip: list[Var] = []
    if not (transposes or streams) and (moving := moving_window(stages, shared)):
        return _schedule_windows(schedule, outer, axis, moving, target)
    # Behind a fused producer, such as a padding, the window moves along a loop of its own.
    if not transposes and any(map(has_wide_window, stages)):
        # In one narrow strip, the padded image is dense, and its windows stay in the L1 cache.
        width, streams = window_width(stages, axis, target), set()
    own = None if transposes else own_moving_window(stages, schedule.shared, width, target)
    if transposes or streams:
        most = _longest_strip(stages, {axis, *shared}, width, transposes, target)
        length, other_tasks = max(hint(axis.extent), 1), max(example_count(outer), 1)
        fewest = math.ceil(target.cores / other_tasks)
        blocks = fewest * math.ceil(length / (most * fewest))  # Each core gets as many.
        block = width * math.ceil(length / (blocks * width))
        outer.append(Outer(axis, block))
        axis = Inner(axis, block)
        strip = [Outer(axis, width)]
        if across_rows and _unrolls_squares(stages):
            strip.append(Inner(across_rows, costs.TRANSPOSE_ROWS))
    elif strip := coefficient_loops(stages, shared):
        width = target.lanes(element_bytes(stages[0]))
        outer = [*(a for a in outer if a not in strip), Outer(axis, width)]
    else:
        overlapping = overlapping_rows(stages, shared)
        outer = [Outer(a, costs.STENCIL_ROWS) if a is overlapping else a for a in outer]
        outer.append(Outer(axis, width))
        strip = [Inner(overlapping, costs.STENCIL_ROWS)] if overlapping else []
    outer_loops = share_loops(schedule, outer, target)
    lane = Inner(axis, width)
    for stage in stages:
        stage.derive(lane)
        order_private_loops(schedule, stage)
        if own and own in stage.loops:
            _, row = stage.split(own, windows_at_once(stages, own, width, target))
            fold_side_by_side(schedule, stage, own, row, lane, is_near=False)
            continue
        if written := written_row(schedule, stage, lane):
            _, along = stage.split(written, CACHE_LINE // element_bytes(stage))
            finish(schedule, stage, [*strip, lane], along)
            continue
        accumulates_in_registers = stage not in streams and any(map(stage.carries, stage.loops))
        finish(schedule, stage, [] if accumulates_in_registers else strip, lane)
        for loop in strip[1:] if transposes or streams else strip:
            stage.mark(loop, Mark.UNROLL)
    if streams:
        prefetch_next_chunk(schedule, target)
        prefetch_strips(schedule, axis, target)
    if not transposes:
        prefetch_streams(schedule, target)
        prefetch_gathered_rows(schedule, target)
    return outer_loops


def _schedule_windows(
    schedule: Schedule, outer: list[Var], axis: Var, moving: Var, target: Target
) -> OuterLoops:
    stages = list(schedule.stages)
    width = window_width(stages, axis, target)
    rows = windows_at_once(stages, moving, width, target)
    loops = [Outer(a, rows) if a is moving else a for a in outer]
    outer_loops = share_loops(schedule, [*loops, Outer(axis, width)], target)
    row, lane = Inner(moving, rows), Inner(axis, width)
    for stage in stages:
        stage.derive(lane)
        order_private_loops(schedule, stage)
        is_near = schedule.is_temporary(stage.node.result)
        fold_side_by_side(schedule, stage, moving, row, lane, is_near)
    return outer_loops


def _unrolls_squares(stages: Sequence[Stage]) -> bool:
    """Whether maps use each transposed square at once, so that reads and writes overlap. Its rows
    must be unrolled: the hardware prefetches by the stride of each instruction."""
    size = costs.TRANSPOSE_ROWS * sum(instructions(stage.node.bodies) for stage in stages)
    return size <= costs.STENCIL_INSTRUCTIONS and all(stage.is_elementwise for stage in stages)


def _longest_strip(
    stages: Sequence[Stage], shared: set[Var], width: int, transposes: bool, target: Target
) -> int:
    """How many columns a block may have, for what it reuses to stay in cache."""
    if isinstance(stages[-1].node, Scatter) and len(stages) == 1:
        return sys.maxsize  # It reuses nothing, so each thread takes one strip.
    itemsize = max(map(element_bytes, stages))
    row_bytes = target.l1_bytes // costs.STRIP_L1_SHARE
    if transposes:
        row_bytes = target.l2_bytes // costs.RESIDENT_L2_SHARE // costs.TRANSPOSE_ROWS
    *others, rows = sorted(example_count(set(stage.loops) - shared) for stage in stages)
    if max(others, default=1) == 1:  # No second pass needs the rows.
        return row_bytes // itemsize
    fitting = target.l2_bytes // 2 // rows // itemsize
    return min(row_bytes // itemsize, max(fitting, costs.FEWEST_STRIP_VECTORS * width))


def overlapping_rows(stages: Sequence[Stage], shared: Sequence[Var]) -> Var | None:
    """A loop along which a stencil's windows overlap, so that unrolled steps share work."""
    node = stages[0].node
    is_small = instructions(node.expressions) <= costs.OVERLAPPED_INSTRUCTIONS
    if len(stages) > 1 or not (stages[0].is_elementwise and is_small):
        return None
    for axis in reversed(shared):
        shifts: dict[Tensor, set[Index]] = defaultdict(set)
        for read in node.reads:
            shifts[read.tensor].update(i for i in read.at if isinstance(i - axis, int))
        nearby = range(1, costs.STENCIL_ROWS)
        if any(i + step in each for each in shifts.values() for i in each for step in nearby):
            return axis
    return None


def _tiled_for_transposes(
    schedule: Schedule, shared: Sequence[Var], lanes: Sequence[Var | None]
) -> tuple[Var | None, list[Var]]:
    """The contiguous loop of a read that needs a transpose, and `shared` with that loop tiled."""
    for stage, lane in zip(schedule.stages, lanes):
        if lane is None:
            continue
        for access, offset in argument_offsets(schedule, stage).items():
            axis = contiguous_loop(stage, offset, lane)
            is_plain = is_unguarded(access) or access is padded_read(stage, lane)
            if axis in shared and axis and is_plain and access in stage.node.reads:
                return axis, [Outer(a, costs.TRANSPOSE_ROWS) if a is axis else a for a in shared]
    return None, list(shared)
