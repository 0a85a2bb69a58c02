"""A schedule with several parallel loop nests runs as several kernels, a barrier between each.

    parallel ro: part[ro] = ...         one kernel
    total = sum of part                 the next

What passes between them goes through memory that all threads see. A serial nest that only one
kernel needs is part of that kernel, and each of its threads runs it.
"""

from __future__ import annotations

from axloom.loops.ir import Mark
from axloom.schedule.inlining import check_siblings
from axloom.schedule.placed import Loop
from axloom.schedule.placement import place
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage


def phases(schedule: Schedule, siblings_may_differ: bool = False) -> list[Schedule]:
    """In the order in which they run."""
    if not siblings_may_differ:
        check_siblings(schedule)
    phase_of: dict[Stage, int] = {}
    are_parallel: list[bool] = []
    for item in reversed(place(schedule).body):
        stages = [member.stage for member in (item.members if isinstance(item, Loop) else [item])]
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
