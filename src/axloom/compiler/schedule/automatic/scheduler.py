"""The schedule that a kernel gets when nobody writes one: transform, replay, inline."""

from __future__ import annotations

from axloom.compiler.schedule.automatic import stencils
from axloom.compiler.schedule.automatic.contraction import schedule_contractions
from axloom.compiler.schedule.automatic.sharing import inline_in_common_loops, mark_parallel
from axloom.compiler.schedule.automatic.streaming import schedule_streaming
from axloom.compiler.schedule.inlining import inline_by_footprint
from axloom.compiler.schedule.schedule import Schedule
from axloom.hardware import Target
from axloom.ir.work import tileable_factors


def auto_schedule(schedule: Schedule, target: Target, inlining: bool = True) -> None:
    """Without `inlining`, stages share no loop, and so one thread runs a kernel of several."""
    cluster = schedule.cluster
    if any(map(tileable_factors, cluster.nodes)):
        sharing = schedule_contractions(schedule, target)
    else:
        sharing = schedule_streaming(schedule, target)
    if inlining or len(schedule.stages) == 1:
        mark_parallel(schedule, sharing.parallel)
    if not inlining or len(schedule.stages) == 1:
        return
    stencil, depth = cluster.stencil, len(schedule.common)
    sliding = stencils.sliding_loops(schedule, stencil, target) if stencil else 0
    windowed = stencils.windowed_stages(schedule, stencil) if stencil else ()
    inline_in_common_loops(schedule, [*sharing.repeated, *windowed], depth + sliding)
    inline_by_footprint(schedule, target, schedule.selection)
    if stencil and sliding:
        stencils.slide(schedule, stencil)
