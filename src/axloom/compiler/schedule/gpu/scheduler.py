"""The schedule of a cluster on a GPU: transform, bind to blocks and threads, inline."""

from __future__ import annotations

from axloom.compiler.loops.threads import Threads
from axloom.compiler.schedule.gpu.preparation import prepared
from axloom.compiler.schedule.gpu.rows import schedule_rows
from axloom.compiler.schedule.gpu.transposes import schedule_transposes
from axloom.compiler.schedule.inlining.positions import inline_by_footprint
from axloom.compiler.schedule.schedule import Schedule
from axloom.hardware import Gpu
from axloom.ir.kernel import Cluster


def gpu_schedule(cluster: Cluster, target: Gpu, inlining: bool = True) -> tuple[Schedule, Threads]:
    """Even without `inlining`, one thread runs the same iterations of every stage."""
    schedule = Schedule(prepared(cluster))
    threads = schedule_transposes(schedule, target) or schedule_rows(schedule, target)
    if inlining and len(schedule.stages) > 1:
        # Repeating a stage would nest a thread loop in itself.
        inline_by_footprint(schedule, target, may_repeat=False)
    return schedule, threads
