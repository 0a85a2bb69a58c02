"""The CPU's automatic schedule: a scheduler transforms the loops, and then stages are inlined.

Most stages are inlined by their cache footprint. A stencil's producers are placed here. If a tile's
rows fit the L1 cache, the tile is computed whole, halo and all. Longer rows slide, and their
storage folds to the few rows that are still needed. If every stage then runs over the same columns,
each vector of output computes one new vector of each producer, so that reading and writing memory
overlap. Otherwise each row of output computes a new row.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from axloom import costs
from axloom.compiler.contraction.apply import apply_plan
from axloom.compiler.contraction.planner import plan_contractions
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.gathers import schedule_gathers
from axloom.compiler.schedule.automatic.gradients import schedule_gradients
from axloom.compiler.schedule.automatic.key_chunks import schedule_key_chunks
from axloom.compiler.schedule.automatic.streaming import schedule_streaming
from axloom.compiler.schedule.axes import Inner, roots
from axloom.compiler.schedule.inlining import Mode, inline, inline_by_footprint
from axloom.compiler.schedule.placement import place
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.windows import narrow
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.contraction import tiled_contraction
from axloom.ir.expr import Call, example_bytes
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint
from axloom.ir.kernel import Stencil
from axloom.ir.work import instructions


def auto_schedule(schedule: Schedule, target: Target, inlining: bool = True) -> None:
    """Without `inlining`, stages share no loop, so several stages run on one thread."""
    cluster = schedule.cluster
    if any(map(tiled_contraction, cluster.nodes)):
        outer_loops = apply_plan(schedule, plan_contractions(cluster, target), target)
    else:
        special = schedule_key_chunks(schedule, target)
        special = (
            special or schedule_gradients(schedule, target) or schedule_gathers(schedule, target)
        )
        outer_loops = special or schedule_streaming(schedule, target)
    if inlining or len(schedule.stages) == 1:
        mark_parallel(schedule, outer_loops.parallel)
    if not inlining or len(schedule.stages) == 1:
        return
    stencil, depth = cluster.stencil, len(schedule.common)
    sliding = _sliding_loops(schedule, stencil, target) if stencil else 0
    windowed = _windowed_stages(schedule, stencil) if stencil else ()
    _inline_in_common_loops(schedule, [*outer_loops.repeated, *windowed], depth + sliding)
    held = _held_loops(schedule, target)
    inline_by_footprint(schedule, target, schedule.selection, uninlinable=held)
    if stencil and sliding:
        _slide(schedule, stencil)


def _held_loops(schedule: Schedule, target: Target) -> list[tuple[Stage, Var]]:
    """A matrix instruction takes several words at once, so none may be copied between two."""
    ops = {each.op for each in target.multiply_adds if each.matrix}
    return [
        (stage, axis)
        for stage in schedule.stages
        if any(isinstance(body, Call) and body.op in ops for body in stage.node.bodies)
        for axis in filter(stage.carries, stage.loops)
    ]


def _last_stages(schedule: Schedule) -> list[Stage]:
    return [stage for stage in schedule.stages if not schedule.consumers(stage)]


def mark_parallel(schedule: Schedule, count: int) -> None:
    stages, loops, journal = _last_stages(schedule), schedule.common[:count], schedule.journal
    if loops and journal.is_open:
        subjects = tuple(name for stage in stages for name in stage.subjects)
        is_alike = len({tuple(map(stage.reference, loops)) for stage in stages}) == 1
        references = map(stages[0].reference, loops) if is_alike else range(count)
        journal.add(subjects, "parallel", *references)
    with journal.as_one_step():
        for stage in stages:
            for axis in loops:
                stage.mark(axis, Mark.PARALLEL)


def _inline_in_common_loops(schedule: Schedule, repeated: Sequence[Stage], count: int) -> None:
    """Put the last stages side by side in their first `count` loops, with `repeated` inside."""
    last = _last_stages(schedule)
    for reference in last if count and (repeated or len(last) > 1) else ():
        if reference.compute_at < count:
            inline(schedule, reference, count, Mode.BEST_EFFORT, [*last, *repeated])


def _windowed_stages(schedule: Schedule, stencil: Stencil) -> dict[Stage, Var]:
    """The stencil's producers, each with its loop that corresponds to the stencil's axis."""
    return {s: root for s in schedule.stages for root in stencil.windowed if root in s.roots}


def _sliding_loops(schedule: Schedule, stencil: Stencil, target: Target) -> int:
    """Prepare the stages' loops for sliding. Returns how many of the readers' loops after the
    common ones the producers go inside, which is 0 if they should not slide."""
    windowed, row = _windowed_stages(schedule, stencil), Inner(stencil.axis, stencil.length)
    depth = len(schedule.common)
    readers = [stage for stage in schedule.stages if stencil.axis in stage.roots]
    if any(stage.loops[depth : depth + 1] != [row] or row in stage.marks for stage in readers):
        return 0
    if any(root not in stage.loops or root in stage.marks for stage, root in windowed.items()):
        return 0
    outer = {root for axis in schedule.shared for root in roots(axis)}
    row_bytes = [
        example_bytes(result) // max(example_count([root, *outer]), 1)
        for stage, root in windowed.items()
        for result in stage.results
    ]
    fits_l1 = sum(row_bytes) * stencil.length <= target.l1_bytes
    if fits_l1 or max(row_bytes) < costs.SLIDING_ROW_BYTES:
        return 0
    columns = _common_columns(schedule, windowed, readers[-1].loops[depth + 1 :])
    if not columns:
        return 1
    for stage, root in windowed.items():
        stage.move_last([root, columns[-1]])
        stage.lay_out(stage.loops)
    size = sum(instructions(stage.node.bodies) for stage in readers)
    is_near = costs.WINDOW_L1_ROWS * sum(row_bytes) <= target.l1_bytes
    if not is_near and costs.STENCIL_ROWS * size <= costs.STENCIL_INSTRUCTIONS:
        for stage in readers:
            _, few = stage.split(row, costs.STENCIL_ROWS)
            stage.move_last([few, columns[-1]])
            stage.mark(few, Mark.UNROLL)
    return len(columns)


def _common_columns(
    schedule: Schedule, windowed: dict[Stage, Var], columns: list[Var]
) -> list[Var]:
    """`columns`, if they are every stage's last loops, vectorized, and tied on every edge."""
    for stage in schedule.stages:
        start = len(stage.loops) - len(columns)
        before = stage.loops[start - 1 : start]
        is_last = len(columns) > 1 and stage.loops[start:] == columns
        if not is_last or stage.lane is None or any(map(stage.carries, stage.loops)):
            return []
        if stage in windowed and (before != [windowed[stage]] or start > len(schedule.common)):
            return []
        if not all(edge.shares(axis) for edge in schedule.edges_from(stage) for axis in columns):
            return []
    return columns


def _slide(schedule: Schedule, stencil: Stencil) -> None:
    """Slide each producer whose windows overlap. If that proves illegal, none slides."""
    placement = place(schedule)
    narrow(placement)
    with contextlib.suppress(ScheduleError), schedule.atomic():
        for stage, root in _windowed_stages(schedule, stencil).items():
            window = placement.stages[stage].windows.get(root)
            if window and window.axis.extent != 1 and root in stage.loops[stage.compute_at :]:
                stage.slide(root)
                size = hint(window.axis.extent) * instructions(stage.node.bodies)
                if stage.loops[-2:] == [root, stage.lane] and size <= costs.STENCIL_INSTRUCTIONS:
                    stage.mark(root, Mark.UNROLL)
        narrow(place(schedule))
