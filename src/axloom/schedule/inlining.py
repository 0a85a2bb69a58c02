"""Inlining: how many loops each stage shares with its consumers, after nvFuser's propagation.

    for i: for j: e[i, j] = exp(x[i, j])            for i:
    for i: for j: s[i] += e[i, j]             =>      for j: e[i, j] = exp(x[i, j])
    for i: for j: y[i, j] = e[i, j] / s[i]            for j: s[i] += e[i, j]
                                                      for j: y[i, j] = e[i, j] / s[i]

`e` stops at `i`: its `j` feeds a reduction and is needed again after it. Loops are never
transformed here, only matched.
"""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

from axloom.errors import ScheduleError
from axloom.ir.index import Var
from axloom.schedule.domain import roots
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage


def inline(schedule: Schedule) -> None:
    """Propagate positions from the last stage back to the first.

    A stage with a `position` takes that, even if it is then recomputed in loops that it
    does not depend on; past its limit, that is an error. Every other goes as deep as it can
    without being recomputed.
    """
    before = [(stage, stage.compute_at, stage.context) for stage in schedule.stages]
    for stage in reversed(schedule.stages):
        if not (consumers := schedule.consumers(stage)):
            continue
        is_fixed = stage.position is not None
        while stage.position is None or stage.compute_at < stage.position:
            obstacle = _deepen(schedule, stage, consumers, may_repeat=is_fixed)
            if obstacle and is_fixed:
                for changed, compute_at, context in before:
                    changed.compute_at, changed.context = compute_at, context
                raise ScheduleError(f"{stage.name} cannot be inlined further: {obstacle}")
            if obstacle:
                break


def loop_groups(schedule: Schedule, stages: Sequence[Stage], depth: int) -> list[list[Stage]]:
    """`stages`, which share `depth` loops, grouped by their next loop and in dependency order."""
    leader = {stage: stage for stage in stages}

    def join(members: Sequence[Stage]) -> None:
        old = {leader[member] for member in members}
        leader.update({stage: members[0] for stage in stages if leader[stage] in old})

    readers = {s: [c for c in schedule.consumers(s) if c in leader] for s in stages}
    if depth < len(schedule.common):
        join([stage for stage in stages if not schedule.consumers(stage)])
    for stage in stages:
        if len(stage.context) > depth:
            join([stage, *readers[stage]])
    groups: dict[Stage, list[Stage]] = {}
    for stage in stages:
        groups.setdefault(leader[stage], []).append(stage)
    sorter: graphlib.TopologicalSorter[Stage] = graphlib.TopologicalSorter()
    for stage in stages:
        sorter.add(leader[stage])
        for reader in readers[stage]:
            if leader[reader] is not leader[stage]:
                sorter.add(leader[reader], leader[stage])
    # Among groups that are ready, keep the stages' own order: a scatter's updates follow its copy.
    sorter.prepare()
    ready, ordered = list[Stage](), []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=lambda s: stages.index(groups[s][-1]))
        ordered.append(groups[ready[0]])
        sorter.done(ready.pop(0))
    return ordered


def _deepen(
    schedule: Schedule, stage: Stage, consumers: Sequence[Stage], may_repeat: bool
) -> str | None:
    """Share one more loop, or say which rule forbids it."""
    if stage.compute_at == len(stage.loops):
        return "it has no more loops"
    axis = stage.loops[stage.compute_at]
    if stage.carries(axis):
        return f"{axis} is reduced, so consumers would read partial results"
    contexts = {_context(stage, consumer, axis, may_repeat) for consumer in consumers}
    context = contexts.pop()
    if contexts or context is None or not all(schedule.paired(stage, c, axis) for c in consumers):
        return f"{axis} matches no loop of some consumer"
    if any(a in s.marks for s in (stage, *consumers) for a in context[len(stage.context) :]):
        return f"{axis} is vectorized or unrolled"
    previous = stage.context
    stage.context = context
    if len(consumers) > 1 and not _can_share(schedule, stage, len(context)):
        stage.context = previous
        return f"all of {axis} must persist, as it is needed both before and after a reduction"
    stage.compute_at += 1
    return None


def _context(stage: Stage, consumer: Stage, axis: Var, may_repeat: bool) -> tuple[Var, ...] | None:
    """The consumer's loops through `axis`, if only unrelated ones lie before it."""
    nest, start = consumer.nest, len(stage.context)
    if axis not in nest[start:]:
        return None
    end = nest.index(axis)
    own = {root for loop in stage.loops for root in roots(loop)}
    if any(not may_repeat or not own.isdisjoint(roots(other)) for other in nest[start:end]):
        return None
    return nest[: end + 1]


def _can_share(schedule: Schedule, stage: Stage, loops: int) -> bool:
    """Joining several consumers in a loop must not split a value that one needs whole."""
    group = schedule.stages[schedule.stages.index(stage) :]
    for depth in range(loops):
        try:
            group = next(g for g in loop_groups(schedule, group, depth) if stage in g)
        except graphlib.CycleError:
            return False
        axis = stage.context[depth]
        for producer in group:
            readers = [c for c in schedule.consumers(producer) if c in group]
            if axis in producer.loops and not all(
                schedule.paired(producer, c, axis) for c in readers
            ):
                return False
    return True
