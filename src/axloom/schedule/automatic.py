"""The schedule that a kernel gets when nobody writes one."""

from __future__ import annotations

from axloom.ir.cost import tileable_factors
from axloom.ir.kernel import Cluster
from axloom.schedule.contraction import schedule_contractions
from axloom.schedule.inlining import inline
from axloom.schedule.schedule import Schedule
from axloom.schedule.streaming import schedule_streaming
from axloom.targets.description import Target


def auto_schedule(cluster: Cluster, target: Target, inlining: bool = True) -> Schedule:
    """Without `inlining`, stages share no loop, and so one thread runs a kernel of several."""
    schedule = Schedule(cluster)
    if any(map(tileable_factors, cluster.nodes)):
        schedule_contractions(schedule, target)
    else:
        schedule_streaming(schedule, target)
    if inlining:
        inline(schedule)
    elif len(schedule.stages) > 1:
        schedule.common, schedule.parallel = [], []
    return schedule
