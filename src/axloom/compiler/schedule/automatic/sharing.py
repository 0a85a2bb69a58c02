"""The steps that every automatic scheduler begins and ends with: replay, then inline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import Merged
from axloom.compiler.schedule.inlining import Mode, inline
from axloom.compiler.schedule.replay import replay
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.ir.index import Var


@dataclass(frozen=True)
class Sharing:
    """What a scheduler leaves for inlining to do."""

    parallel: int
    """How many of the common loops the threads divide among them."""
    repeated: Sequence[Stage] = ()
    """Stages to compute inside all the common loops, even those that they do not depend on."""


def merge_everywhere(schedule: Schedule, outer: Var, inner: Var) -> Var:
    """Merge two loops in every stage that has both."""
    for stage in schedule.stages:
        if outer in stage.loops and inner in stage.loops:
            stage.merge(outer, inner)
    merged = Merged(outer, inner)
    if outer in schedule.shared and inner in schedule.shared:
        schedule.shared = [merged if a is inner else a for a in schedule.shared if a is not outer]
    return merged


def share(schedule: Schedule, loops: Sequence[Var]) -> None:
    """Make `loops`, which come from the shared axes, the first of the last stage, and replay it.

    A stage that no edge leads to, as one that only reads the same input, is a reference too.
    """
    for stage in reversed(schedule.stages):
        own = [axis for axis in loops if stage.can_derive(axis)]
        if stage.loops[: len(own)] != own:
            stage.lead_with(own)
            if schedule.edges_into(stage):
                replay(schedule, stage, len(own), schedule.selection)
    schedule.common = list(loops)


def last_stages(schedule: Schedule) -> list[Stage]:
    return [stage for stage in schedule.stages if not schedule.consumers(stage)]


def mark_parallel(schedule: Schedule, count: int) -> None:
    stages, loops, journal = last_stages(schedule), schedule.common[:count], schedule.journal
    if loops and journal.is_open:
        subjects = tuple(name for stage in stages for name in stage.subjects)
        is_alike = len({tuple(map(stage.reference, loops)) for stage in stages}) == 1
        journal.add(
            subjects, "parallel", *(map(stages[0].reference, loops) if is_alike else range(count))
        )
    with journal.as_one_step():
        for stage in stages:
            for axis in loops:
                stage.mark(axis, Mark.PARALLEL)


def inline_in_common_loops(schedule: Schedule, repeated: Sequence[Stage], count: int) -> None:
    """Put the last stages side by side in their first `count` loops, with `repeated` inside."""
    last = last_stages(schedule)
    for reference in last if count and (repeated or len(last) > 1) else ():
        if reference.compute_at < count:
            inline(schedule, reference, count, Mode.BEST_EFFORT, [*last, *repeated])
