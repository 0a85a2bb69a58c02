"""How many loops a stage can share with its consumers at most, and which rule stops it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import sources
from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.inlining.unmappable import unmappable_roots
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.ir.index import Var


@dataclass(frozen=True)
class Limit:
    position: int
    rule: str | None = None
    """Why the loop at `position` cannot be shared, if there is one."""


@dataclass
class Limits:
    schedule: Schedule
    uninlinable: Container[tuple[Domain, Var]]
    crosses_unrolled: bool

    def of(self, stage: Stage) -> Limit:
        for position in range(len(stage.loops)):
            if rule := self._rule(stage, position):
                return Limit(position, rule)
        return Limit(len(stage.loops))

    def bar(self, stage: Stage, axis: Var) -> str | None:
        """Why no other stage may stand inside this loop. It completes "it is"."""
        mark = stage.marks.get(axis)
        if mark in (Mark.VECTORIZE, Mark.GROUP, Mark.COMBINE):
            return f"marked {mark.value}"
        if mark is Mark.UNROLL and not self.crosses_unrolled:
            return "marked unroll, which only the standard mode shares"
        is_listed = any((each, axis) in self.uninlinable for each in (stage, *stage.siblings))
        return "uninlinable" if is_listed else None

    def _rule(self, stage: Stage, position: int) -> str | None:
        axis = stage.loops[position]
        if stage.carries(axis):
            return "it is reduced, so consumers would read partial results"
        if barred := self.bar(stage, axis):
            return f"it is {barred}"
        edges = self.schedule.edges_from(stage)
        if len(edges) > 1:
            unmappable = self._unmappable.get(stage, {})
            for root in sorted(sources(axis, unmappable), key=stage.label):
                return unmappable[root]
        for edge in edges:
            consumer, matched = edge.consumer, edge.toward_consumer(position + 1)
            if matched is None:
                return f"it corresponds to no loop of {consumer.name} at that depth"
            for other in consumer.loops[max(matched - 1, 0) : matched]:
                if barred := self.bar(consumer, other):
                    return f"loop {consumer.label(other)} of {consumer.name} is {barred}"
        return None

    @cached_property
    def _unmappable(self) -> dict[Domain, dict[Var, str]]:
        return unmappable_roots(self.schedule)
