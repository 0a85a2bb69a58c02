"""Where a stencil's producers are computed: for a tile of rows at once, or for each new row.

A tile whose rows fit the L1 cache is computed whole, halo and all. Longer rows slide: each output
row computes one more row of each producer, and storage folds to the few that are still needed.
"""

from __future__ import annotations

import contextlib

from axloom.errors import ScheduleError
from axloom.ir.cost import example_bytes
from axloom.ir.graph import example_count
from axloom.ir.index import Var
from axloom.ir.kernel import Stencil
from axloom.schedule.axes import Inner, roots
from axloom.schedule.placement import place
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.schedule.windows import narrow
from axloom.targets.description import Target


def windowed_stages(schedule: Schedule, stencil: Stencil) -> dict[Stage, Var]:
    """The producers, each with its counterpart of the stencil's axis."""
    return {s: root for s in schedule.stages for root in stencil.windowed if root in s.roots}


def should_slide(schedule: Schedule, stencil: Stencil, target: Target) -> bool:
    windowed, row = windowed_stages(schedule, stencil), Inner(stencil.axis, stencil.length)
    depth, outer = len(schedule.common), {root for a in schedule.shared for root in roots(a)}
    readers = (stage for stage in schedule.stages if stencil.axis in stage.roots)
    if any(stage.loops[depth : depth + 1] != [row] or row in stage.marks for stage in readers):
        return False
    if any(root not in stage.loops or root in stage.marks for stage, root in windowed.items()):
        return False
    row_bytes = sum(
        example_bytes(result) // max(example_count([root, *outer]), 1)
        for stage, root in windowed.items()
        for result in stage.results
    )
    return row_bytes * stencil.length > target.l1_bytes


def slide(schedule: Schedule, stencil: Stencil) -> None:
    """Let each producer slide whose windows are its own and overlap."""
    placement = place(schedule)
    narrow(placement)
    with contextlib.suppress(ScheduleError), schedule.atomic():
        for stage, root in windowed_stages(schedule, stencil).items():
            window = placement.stages[stage].windows.get(root)
            if window and window.axis.extent != 1 and root in stage.loops[stage.compute_at :]:
                stage.slide(root)
        narrow(place(schedule))
