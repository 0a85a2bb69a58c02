"""Where a stencil's producers are computed, by what each place keeps in cache.

A tile whose rows fit the L1 cache is computed whole, halo and all. Longer rows slide, and their
storage folds to the few that are still needed. If every stage then runs over the same columns,
each vector of output computes one new vector of each producer, so that reading and writing memory
overlap; otherwise each row computes a new row.
"""

from __future__ import annotations

import contextlib

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import Inner, roots
from axloom.compiler.schedule.placement import place
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.windows import narrow
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint
from axloom.ir.kernel import Stencil
from axloom.ir.work import example_bytes, instructions

STENCIL_ROWS = 4
"""Rows that are computed together: they share loads, and keep more of them in flight."""
_SHORTEST_ROW = 1024
"""In bytes. For a shorter one, working out where the rows lie costs more than sliding saves."""
_MOST_UNROLLED = 200
"""In instructions. Unrolled, the rows that only a tile's first step computes cost one branch."""


def windowed_stages(schedule: Schedule, stencil: Stencil) -> dict[Stage, Var]:
    """The producers, each with its counterpart of the stencil's axis."""
    return {s: root for s in schedule.stages for root in stencil.windowed if root in s.roots}


def sliding_loops(schedule: Schedule, stencil: Stencil, target: Target) -> int:
    """How many of the readers' loops after the common ones are to hold the producers, which
    this arranges."""
    windowed, row = windowed_stages(schedule, stencil), Inner(stencil.axis, stencil.length)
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
    if sum(row_bytes) * stencil.length <= target.l1_bytes or max(row_bytes) < _SHORTEST_ROW:
        return 0
    columns = _common_columns(schedule, windowed, readers[-1].loops[depth + 1 :])
    if not columns:
        return 1
    for stage, root in windowed.items():
        stage.move_last([root, columns[-1]])
        stage.lay_out(stage.loops)
    if STENCIL_ROWS * sum(instructions(stage.node.bodies) for stage in readers) <= _MOST_UNROLLED:
        for stage in readers:
            _, few = stage.split(row, STENCIL_ROWS)
            stage.move_last([few, columns[-1]])
            stage.mark(few, Mark.UNROLL)
    return len(columns)


def _common_columns(
    schedule: Schedule, windowed: dict[Stage, Var], columns: list[Var]
) -> list[Var]:
    """`columns`, if they end every stage's loops, in vectors, and are tied on every edge."""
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


def slide(schedule: Schedule, stencil: Stencil) -> None:
    """Let each producer slide whose windows are its own and overlap."""
    placement = place(schedule)
    narrow(placement)
    with contextlib.suppress(ScheduleError), schedule.atomic():
        for stage, root in windowed_stages(schedule, stencil).items():
            window = placement.stages[stage].windows.get(root)
            if window and window.axis.extent != 1 and root in stage.loops[stage.compute_at :]:
                stage.slide(root)
                size = hint(window.axis.extent) * instructions(stage.node.bodies)
                if stage.loops[-2:] == [root, stage.lane] and size <= _MOST_UNROLLED:
                    stage.mark(root, Mark.UNROLL)
        narrow(place(schedule))
