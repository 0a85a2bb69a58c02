"""A user's schedule with several parallel loop nests runs as several kernels, called *phases*.

    parallel ro: part[ro] = ...         the first kernel
    total = sum of part                 the second, after a barrier

Values that pass between phases go through memory that all threads see. A serial nest that only one
phase reads belongs to that phase, and each of its threads runs the nest.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import roots
from axloom.compiler.schedule.inlining import check_siblings
from axloom.compiler.schedule.lowering import lower
from axloom.compiler.schedule.placement import Placed, PlacedLoop, members_of, place
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.script import Script
from axloom.compiler.schedule.stage import Stage
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.graph import Reduce, example_count
from axloom.ir.index import Index, product
from axloom.ir.kernel import Cluster, Kernel

_MOST_PADDING, _ALWAYS_ALLOWED = 64, 1 << 26
"""Uneven splits pad loops and buffers. They may do so by this factor, or up to this many points."""


def phases(schedule: Schedule) -> list[Schedule]:
    """The phases in the order in which they run."""
    phase_of: dict[Stage, int] = {}
    are_parallel: list[bool] = []
    placement = place(schedule)
    for member in placement.stages.values():
        _check_padding(member)
    for item in reversed(placement.body):
        stages = [member.stage for member in members_of(item)]
        is_parallel = isinstance(item, PlacedLoop) and item.mark is Mark.PARALLEL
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


def kernels_of(kernel: Kernel, target: Target) -> list[Kernel]:
    """One kernel for each phase of a user's schedule. Any other kernel is returned unchanged."""
    cluster = kernel.clusters[0]
    parts = checked_phases(cluster, target) if cluster.steps is not None else []
    if len(parts) < 2:
        return [kernel]
    return [Kernel((replace(p.cluster, phase_of=(cluster, n)),)) for n, p in enumerate(parts)]


def users_schedule(cluster: Cluster, target: Target) -> Schedule:
    """The schedule for the cluster of a kernel from `kernels_of`."""
    whole, phase = cluster.phase_of or (cluster, 0)
    schedule = _phases(whole, target)[phase]
    schedule.cluster = replace(schedule.cluster, phase_of=cluster.phase_of)
    return schedule


def checked_phases(cluster: Cluster, target: Target) -> list[Schedule]:
    """The phases of `cluster`, or a ScheduleError that says for which shapes its steps fail."""
    try:
        parts = _phases(cluster, target)
        for part in parts:
            lower(part)
    except ScheduleError as error:
        shapes = ", ".join(f"{t.name}: {t.dtype}{list(t.shape)}" for t in cluster.inputs)
        lines = "".join(f"\n  {each.location}  {each.code}" for each in cluster.origins[-1:])
        message = f"a kernel's schedule does not fit {shapes}: {error}{lines}"
        raise ScheduleError(message) from None
    return parts


def float32_chains(parts: Iterable[Schedule]) -> dict[str, Index]:
    """For each float32 sum, the number of terms that one accumulator takes."""
    return {
        stage.name: product(
            a.extent for a in stage.loops if stage.carries(a) and a is not stage.lane
        )
        for part in parts
        for stage in part.stages
        if isinstance(stage.node, Reduce) and stage.node.combiner is SUM
        if any(result.dtype is DType.FLOAT32 for result in stage.results)
    }


def _phases(cluster: Cluster, target: Target) -> list[Schedule]:
    script = Script(cluster, target)
    for step in cluster.steps or ():
        try:
            script.apply(step)
        except ScheduleError as error:
            raise ScheduleError(f"{error}\n  in the step {step}") from None
    check_siblings(script.schedule)
    return phases(script.schedule)
