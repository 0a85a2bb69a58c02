"""A kernel with a user's schedule keeps the steps, and they are applied again for each shape."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from axloom.compiler.schedule.inlining.positions import check_siblings
from axloom.compiler.schedule.lowering.nests import lower
from axloom.compiler.schedule.manual.script import Script
from axloom.compiler.schedule.phases import phases
from axloom.compiler.schedule.schedule import Schedule
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.graph import Reduce
from axloom.ir.index import Index, product
from axloom.ir.kernel import Cluster, Kernel


def kernels_of(kernel: Kernel, target: Target) -> list[Kernel]:
    """One for each phase of a user's schedule. Any other kernel stays as it is."""
    cluster = kernel.clusters[0]
    parts = checked_phases(cluster, target) if cluster.steps is not None else []
    if len(parts) < 2:
        return [kernel]
    return [Kernel((replace(p.cluster, phase_of=(cluster, n)),)) for n, p in enumerate(parts)]


def users_schedule(cluster: Cluster, target: Target) -> Schedule:
    """For a cluster of one of those kernels."""
    whole, phase = cluster.phase_of or (cluster, 0)
    schedule = _phases(whole, target)[phase]
    schedule.cluster = replace(schedule.cluster, phase_of=cluster.phase_of)
    return schedule


def checked_phases(cluster: Cluster, target: Target) -> list[Schedule]:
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
    """For each float32 sum, how many times one accumulator is added to."""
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
