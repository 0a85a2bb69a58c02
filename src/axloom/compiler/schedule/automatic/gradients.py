"""The scheduler for the parts of a convolution's gradients that are no tiled contractions.

| The loop nest computes             | What the schedule does                                     |
|------------------------------------|------------------------------------------------------------|
| The gradient of a depthwise weight | Sums several taps in one pass over the pixels              |
| A strided image, from its windows  | Unrolls the phases of a row, and interleaves their vectors |

The second is also a transposed convolution, and the gradient of an average pooling.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    OuterLoops,
    best_lane,
    element_bytes,
    in_memory_order,
    share_loops,
)
from axloom.compiler.schedule.automatic.vectors import (
    dot_products_side_by_side,
    finish,
    order_private_loops,
    vectorize,
    window_width,
)
from axloom.compiler.schedule.axes import Inner, Outer, roots
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.compiler.schedule.staging import cache_write, stage_tensor
from axloom.hardware import Target
from axloom.ir.axes import is_window, offset, real_axes
from axloom.ir.checks import can_raise
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.expr import example_bytes
from axloom.ir.graph import Map, Reduce, example_count
from axloom.ir.index import Var, stride_along, variables_of
from axloom.ir.work import example_step, largest_read


def schedule_gradients(schedule: Schedule, target: Target) -> OuterLoops | None:
    stages = list(schedule.stages)
    if schedule.cluster.stencil or not all(isinstance(s.node, Map | Reduce) for s in stages):
        return None
    taps = _taps_at_once(stages, schedule.shared, target)
    phase = next(filter(None, map(_phase_loop, stages)), None)
    if taps:
        shared = in_memory_order(schedule, stages, (a for a in schedule.shared if a not in taps))
        return _schedule_taps(schedule, shared, taps, target)
    return _schedule_phases(schedule, phase, target) if phase else None


def _gradient_taps(stage: Stage) -> list[Var]:
    """The result's axes that are taps of windows, as in the gradient of a depthwise weight."""
    node, taps = stage.node, set[Var]()
    factors = node.bodies[0].operands if is_sum_of_products(node) else ()
    for loops in (variables_of(i) for read in node.reads for i in read.at if is_window(i, node)):
        kept = {a for a in loops if a in node.axes and any(a not in f.variables for f in factors)}
        few = {a for a in kept if isinstance(a.extent, int) and a.extent <= costs.MOST_WINDOW_TAPS}
        taps |= few if example_count(few) < example_count(loops.difference(node.axes)) else set()
    return [axis for axis in stage.loops if axis in taps]


def _taps_at_once(stages: Sequence[Stage], shared: Sequence[Var], target: Target) -> list[Var]:
    """The taps of a depthwise weight's gradient whose sums fit the registers together."""
    first, *others = stages
    taps = [axis for axis in _gradient_taps(first) if axis in shared]
    while example_count(taps) > target.vector_registers * 3 // 4:
        taps.pop(0)
    return taps if all(isinstance(other.node, Map) for other in others) else []


def _schedule_taps(
    schedule: Schedule, shared: list[Var], taps: list[Var], target: Target
) -> OuterLoops:
    """Sum several taps in one pass over the pixels, with vectors along the channels or a row."""
    first, *others = schedule.stages
    axis, lanes = _nearest_loop(schedule, first, taps), target.lanes(element_bytes(first))
    has_room = 2 * example_count(taps) <= target.vector_registers * 3 // 4
    width = lanes * (2 if has_room and axis in shared else 1)
    outer = [Outer(loop, width) if loop is axis else loop for loop in shared]
    outer_loops = share_loops(schedule, outer, target)
    order_private_loops(schedule, first)
    lane = first.derive(Inner(axis, width))
    dot_products_side_by_side(schedule, first, taps, lane)
    for other in others:
        finish(schedule, other, [], lane if lane in other.loops else None)
    return outer_loops


def _phase_loop(stage: Stage) -> Var | None:
    """The short last axis of a reduction that interleaves a few rows, each of them a window that
    moves one step at a time, as in a transposed convolution with a stride."""
    node = stage.node
    if not isinstance(node, Reduce) or len(axes := real_axes(node.axes)) < 2:
        return None
    (*_, row, phase), indices = axes, (i for r in node.reads for i in r.at if is_window(i, node))
    steps = [stride_along(index, row) for index in indices if row in variables_of(index)]
    is_short = phase.extent in range(2, costs.MOST_INTERLEAVED + 1)
    is_apart = bool(steps) and stride_along(offset(largest_read(node.reads)), phase) != 1
    return phase if is_short and is_apart and {*steps} == {1} and not can_raise(node) else None


def _schedule_phases(schedule: Schedule, phase: Var, target: Target) -> OuterLoops:
    """Unroll the phases of a row with their taps, which removes the taps that a phase lacks."""
    main = next(stage for stage in schedule.stages if _phase_loop(stage) is phase)
    if phase not in schedule.shared and schedule.is_temporary(main.node.result):
        cache_write(schedule, main)[0].lay_out(main.default_storage)  # Its reader sees plain rows.
    stages = list(schedule.stages)
    taps = list(filter(main.carries, main.loops))
    axis = _nearest_loop(schedule, main, [phase, *taps])
    rows = (loop for loop in schedule.shared if loop not in (phase, axis))
    written = schedule.offset(stages[-1], own_element(stages[-1].node, stages[-1].node.result))
    outer = sorted(rows, key=lambda loop: -example_step(written, loop))
    outer_loops = share_loops(schedule, outer, target)
    width = window_width([main], axis, target)
    strided = (r for r in main.node.reads if example_step(schedule.offset(main, r), axis) > 1)
    for tensor in dict.fromkeys(read.tensor for read in strided):
        if example_bytes(tensor) <= costs.GATHERED_TABLE_BYTES:
            weights = stage_tensor(schedule, main, tensor, f"{tensor.name}_t")
            weights.lay_out(sorted(weights.loops, key=lambda loop: axis in (loop, *roots(loop))))
    for stage in stages:
        own = [loop for loop in stage.loops if loop not in schedule.common]
        if any(loop not in own or stage.carries(loop) for loop in (phase, axis)):
            vectorize(schedule, stage, best_lane(schedule, stage, own, target)[1], target)
            continue
        vectors, lane = stage.split(axis, width)
        stage.move_last([vectors, phase, *filter(stage.carries, stage.loops)])
        stage.mark(phase, Mark.UNROLL)
        finish(schedule, stage, [], lane)
    return outer_loops


def _nearest_loop(schedule: Schedule, stage: Stage, but: Sequence[Var]) -> Var:
    """The loop that takes the shortest steps through the largest tensor that `stage` reads."""
    at = schedule.offset(stage, largest_read(stage.node.reads))
    loops = (loop for loop in reversed(stage.loops) if loop not in but)
    return min(loops, key=lambda loop: example_step(at, loop) or math.inf)
