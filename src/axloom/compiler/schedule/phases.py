"""A schedule with several parallel loop nests runs as several kernels, a barrier between each.

    parallel ro: part[ro] = ...         one kernel
    total = sum of part                 the next

What passes between them goes through memory that all threads see. A serial nest that only one
kernel needs is part of that kernel, and each of its threads runs it.
"""

from __future__ import annotations

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import roots
from axloom.compiler.schedule.lowering.placed import Loop, Placed, members_of
from axloom.compiler.schedule.lowering.placement import place
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.errors import ScheduleError
from axloom.ir.graph import example_count

_MOST_PADDING = 64
_ALWAYS_ALLOWED = 1 << 26
"""Points. A split pads an axis to a multiple of its factor, and buffers and extents with it."""


def phases(schedule: Schedule) -> list[Schedule]:
    """In the order in which they run."""
    phase_of: dict[Stage, int] = {}
    are_parallel: list[bool] = []
    placement = place(schedule)
    for member in placement.stages.values():
        _check_padding(member)
    for item in reversed(placement.body):
        stages = [member.stage for member in members_of(item)]
        is_parallel = isinstance(item, Loop) and item.mark is Mark.PARALLEL
        readers = {phase_of[c] for s in stages for c in schedule.consumers(s) if c not in stages}
        if not is_parallel and len(readers) == 1 and not any(map(schedule.escapes, stages)):
            (phase,) = readers
        else:
            if is_parallel or are_parallel[-1:] != [False]:
                are_parallel.append(is_parallel)
            phase = len(are_parallel) - 1
        phase_of.update(dict.fromkeys(stages, phase))
    return [
        schedule.part([stage for stage in schedule.stages if phase_of[stage] == phase])
        for phase in reversed(range(len(are_parallel)))
    ]


def _check_padding(member: Placed) -> None:
    points = example_count({root for loop in member.loops for root in roots(loop)})
    padded = example_count(member.loops)
    if padded > max(_MOST_PADDING * points, _ALWAYS_ALLOWED):
        longest = member.label(max(member.loops, key=lambda loop: example_count([loop])))
        raise ScheduleError(
            f"{member.stage.name}, loop {longest}: the splits pad {points} points to {padded}; "
            "use smaller factors"
        )
