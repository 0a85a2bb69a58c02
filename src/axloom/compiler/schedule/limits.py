"""How many loops a stage can share with its consumers at most, and which rule stops it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import lineage, restricted, sources
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Domain, Stage
from axloom.hardware import Target
from axloom.ir.axes import real_axes
from axloom.ir.expr import Read
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var
from axloom.ir.work import example_bytes, example_work


@dataclass(frozen=True)
class Limit:
    position: int
    rule: str | None = None
    """Why the loop at `position` cannot be shared, if there is one."""


@dataclass
class InliningLimits:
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


def unmappable_roots(schedule: Schedule) -> dict[Domain, dict[Var, str]]:
    """For each stage, those roots with the reason."""
    later: dict[Stage, set[Stage]] = {}
    lines: dict[Var, _Line] = defaultdict(lambda: _Line(later))
    found: dict[Domain, dict[Var, str]] = defaultdict(dict)
    for stage in reversed(schedule.stages):
        edges = schedule.edges_from(stage)
        later[stage] = {each for e in edges for each in (e.consumer, *later[e.consumer])}
        reduced = {a for axis in real_axes(stage.node.inner_axes) for a in lineage(axis)}
        for root in reduced:
            lines[root].feeds[stage] = {stage}
        for root in stage.roots:
            readers = [edge.consumer for edge in edges if root in edge.paired]
            reason = _TORN if root in stage.torn else lines[root].conflict(readers)
            lines[root].add(stage, readers, joins=reason is None)
            if reason:
                found[stage][root] = reason
    return found


_TORN = "it is a broadcast that its consumers expand to different axes"
_Group: TypeAlias = set[Stage]


class _Line:
    """What is known of one root, from the last stage back."""

    def __init__(self, later: dict[Stage, set[Stage]]) -> None:
        self._later = later
        self.feeds: dict[Stage, set[Stage]] = defaultdict(set)
        """The reductions over this root that each stage's values reach along it."""
        self._groups: dict[Stage, _Group] = {}
        """The stages in which the root is one and the same loop."""
        self._apart: list[tuple[Stage, Stage]] = []

    def conflict(self, readers: Sequence[Stage]) -> str | None:
        for one, other in itertools.permutations(readers, 2):
            lined_up = self._group(other)
            for reduction in sorted(self.feeds[one], key=lambda stage: stage.name):
                if not lined_up.isdisjoint(self._later[reduction]):
                    return f"all of it must persist: it is needed before and after {reduction.name}"
            for producer, reader in self._apart:
                if producer in self._group(one) and reader in lined_up:
                    return (
                        f"{producer.name} and {reader.name} cannot share it, and both depend on it"
                    )
        return None

    def add(self, stage: Stage, readers: Sequence[Stage], joins: bool) -> None:
        self.feeds[stage].update(*(self.feeds[reader] for reader in readers))
        if joins:
            group = {stage}.union(*map(self._group, readers))
            self._groups.update(dict.fromkeys(group, group))
        else:
            self._apart += ((stage, reader) for reader in readers)

    def _group(self, stage: Stage) -> _Group:
        return self._groups.get(stage, {stage})


_CHEAP = 8
"""Repeated work may come to this fraction of the consumers' own."""


class Footprints:
    """Ask for the stages' positions from the last to the first."""

    def __init__(self, schedule: Schedule, target: Target, may_repeat: bool) -> None:
        self._schedule, self._room, self._may_repeat = schedule, target.l2_bytes // 2, may_repeat
        self._loops: dict[tuple[Stage, int], set[Var]] = {}

    def position(self, stage: Stage, limit: int) -> int:
        if stage.anchors and len(self._schedule.consumers(stage)) > 1:
            return stage.compute_at  # In one loop, its readers could not each have their window.
        positions = range(limit + 1)
        free = next(p for p in reversed(positions) if not self._repeated_in(stage, p))
        if self._bytes(stage, free) <= self._room or not self._can_repeat(stage):
            return free
        fitting = next((p for p in positions[free:] if self._bytes(stage, p) <= self._room), free)
        pays = self._is_passing_copy(stage) or self._is_cheap_to_repeat(stage, fitting)
        return fitting if pays else free

    def _bytes(self, stage: Stage, position: int) -> int:
        kept = (
            restricted(a, stage.real_roots) for a in stage.loops[position:] if not stage.carries(a)
        )
        return example_count(filter(None, kept)) * sum(r.dtype.itemsize for r in stage.results)

    def _repeated_in(self, stage: Stage, position: int) -> set[Var]:
        key = stage, position
        if key not in self._loops:
            found: set[Var] = set()
            for edge in self._schedule.edges_from(stage):
                consumer, matched = edge.consumer, edge.toward_consumer(position) or 0
                found.update(loop for loop in edge.repeats(matched) if loop.extent != 1)
                found |= self._repeated_in(consumer, min(matched, consumer.compute_at))
            self._loops[key] = found
        return self._loops[key]

    def _can_repeat(self, stage: Stage) -> bool:
        """An input that the kernel updates in place must be read before that, so only once."""
        schedule, written = self._schedule, {t.storage for t in self._schedule.cluster.outputs}
        changes = any(schedule.is_temporary(t) or t.storage in written for t in stage.node.inputs)
        return self._may_repeat and not changes and not schedule.escapes(stage)

    def _is_passing_copy(self, stage: Stage) -> bool:
        """Maps use each element once, so out of cache the copy is no quicker than its source."""
        nodes = [each.node for each in (stage, *self._schedule.consumers(stage))]
        return isinstance(stage.node.bodies[0], Read) and all(isinstance(n, Map) for n in nodes)

    def _is_cheap_to_repeat(self, stage: Stage, position: int) -> bool:
        made, read = (sum(map(example_bytes, each)) for each in (stage.results, stage.node.inputs))
        allowed = sum(example_work(c.node) for c in self._schedule.consumers(stage)) // _CHEAP
        times = example_count(self._repeated_in(stage, position))
        return read < made and times * example_work(stage.node) <= allowed
