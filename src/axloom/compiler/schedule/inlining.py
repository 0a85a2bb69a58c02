"""Inlining, after nvFuser's propagation: how many loops each stage shares with its consumers.

    for i: for j: e[i, j] = exp(x[i, j])            for i:
    for i: for j: s[i] += e[i, j]             =>      for j: e[i, j] = exp(x[i, j])
    for i: for j: y[i, j] = e[i, j] / s[i]            for j: s[i] += e[i, j]
                                                      for j: y[i, j] = e[i, j] / s[i]

`e` shares only `i`, because its `j` feeds a reduction and is needed again afterwards. `inline` only
matches existing loops, while `compute_at` first replays them. `placement.py` then checks that the
positions are legal together. Each function returns a trace, with a line for every tensor visited.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import lineage, restricted, roots, sources
from axloom.compiler.schedule.placement import PlacementError, place
from axloom.compiler.schedule.replay import Hop, Toward, replay_along, spanning_tree
from axloom.compiler.schedule.schedule import Edge, Schedule
from axloom.compiler.schedule.stage import Domain, Stage, names_of
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.axes import real_axes
from axloom.ir.expr import Read, example_bytes
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var
from axloom.ir.work import example_work

_Loops: TypeAlias = Collection[tuple[Domain, Var]]


class Mode(enum.Enum):
    STANDARD = "standard"
    """Take the corresponding position, which must exist and be within the limit."""
    BEST_EFFORT = "best_effort"
    """Take the corresponding position or the limit, whichever is less."""
    MOST_INLINED = "most_inlined"
    """Take the limit."""


def inline(
    schedule: Schedule,
    reference: Domain,
    position: int,
    mode: Mode,
    selected: Collection[Domain] = (),
    uninlinable: _Loops = (),
) -> list[str]:
    """Propagate the reference's `position` to the `selected` tensors, by default all."""
    count = checked_position(reference, position)
    reference.record(
        "inline",
        position,
        mode=None if mode is Mode.STANDARD else mode.value,
        selected=names_of(selected),
        uninlinable=tuple((d.name, d.reference(axis)) for d, axis in uninlinable) or None,
    )
    hops = spanning_tree(schedule, reference, reference.loops)
    chosen = {domain.operation or domain for domain in selected} or set(schedule.stages)
    with schedule.atomic():
        return _Propagation(schedule, mode, chosen, uninlinable).run(reference, count, hops)


def compute_at(
    schedule: Schedule, producer: Domain, consumer: Domain, position: int, mode: Mode
) -> list[str]:
    """Compute `producer`, and what lies between, inside the consumer's first `position` loops."""
    count = checked_position(consumer, position)
    chosen = _between(schedule, producer.operation or producer, consumer.operation or consumer)
    producer.record(
        "compute_at", consumer.name, position, mode=None if mode is Mode.STANDARD else mode.value
    )

    def allows(hop: Hop) -> bool:
        is_reader = hop.direction is Toward.CONSUMER and hop.source in chosen
        return is_reader or hop.target in chosen

    hops = list(spanning_tree(schedule, consumer, consumer.loops[:count], allows))
    with schedule.atomic():
        replay_along(hops, None if mode is Mode.MOST_INLINED else count)
        return _Propagation(schedule, mode, chosen).run(consumer, count, hops)


def inline_by_footprint(
    schedule: Schedule,
    target: Target,
    selected: Collection[Domain] = (),
    may_repeat: bool = True,
    uninlinable: _Loops = (),
) -> list[str]:
    """Give the `selected` stages, by default all, the positions that `_Footprints` chooses."""
    chosen = {domain.operation or domain for domain in selected} or set(schedule.stages)
    inlinable = [s for s in reversed(schedule.stages) if s in chosen and schedule.consumers(s)]
    if inlinable:
        schedule.journal.add((), "inline", selected=names_of(inlinable) if selected else None)
    with schedule.atomic():
        propagation = _Propagation(schedule, Mode.BEST_EFFORT, set(schedule.stages), uninlinable)
        footprints = _Footprints(schedule, target, may_repeat)
        for stage in inlinable:
            limit = propagation.limits.of(stage)
            position = footprints.position(stage, limit.position)
            propagation.take(stage, position, "by footprint", limit)
        return propagation.settle()


def checked_position(domain: Domain, position: int) -> int:
    """`position` as a count of loops. A negative one counts from the end, so -1 means all loops."""
    rank = len(domain.loops)
    if not -rank - 1 <= position <= rank:
        raise ScheduleError(
            f"{domain.name}: position {position} is out of range, as it has {rank} loops, "
            f"{domain.listed(domain.loops)}"
        )
    return position if position >= 0 else position + rank + 1


def check_siblings(schedule: Schedule) -> None:
    for stage in schedule.stages:
        for sibling in (each for each in stage.siblings if each.loops != stage.loops):
            raise ScheduleError(
                f"{stage.name} has the loops {stage.listed(stage.loops)} and {sibling.name} has "
                f"{sibling.listed(sibling.loops)}, but siblings are computed together; "
                "transform them alike, or replay one"
            )


class _Propagation:
    def __init__(
        self, schedule: Schedule, mode: Mode, chosen: Container[Domain], uninlinable: _Loops = ()
    ) -> None:
        check_siblings(schedule)
        self._schedule, self._mode, self._chosen = schedule, mode, chosen
        self.limits = _Limits(schedule, uninlinable, crosses_unrolled=mode is Mode.STANDARD)
        self._before = {stage: (stage.compute_at, stage.anchors) for stage in schedule.stages}
        self._trace: list[str] = []

    def run(self, reference: Domain, position: int, hops: Iterable[Hop]) -> list[str]:
        mapped = {reference: position}
        self.take(reference, position, "the reference")
        for hop in hops:
            mapped[hop.target] = self._mapped(hop, mapped[hop.source])
            self.take(hop.target, mapped[hop.target], f"{hop.direction.value} of {hop.source.name}")
        if self._mode is not Mode.MOST_INLINED:
            self._anchor(mapped)
        return self.settle()

    def take(self, domain: Domain, position: int, how: str, limit: _Limit | None = None) -> None:
        line = f"{domain.name}: {how}, position {position}"
        if not isinstance(domain, Stage) or domain not in self._chosen:
            self._trace.append(f"{line}, passed on")
            return
        limit = limit or self.limits.of(domain)
        if self._mode is Mode.STANDARD and position > limit.position:
            rule = f"position {position} is past the limit of {limit.position}: {limit.rule}"
            raise domain.refusal(domain.loops[limit.position], rule)
        wanted = len(domain.loops) if self._mode is Mode.MOST_INLINED else position
        domain.compute_at = max(domain.compute_at, _hoisted(domain, min(wanted, limit.position)))
        line += f", computed at {domain.compute_at}"
        if limit.position < wanted:
            line += f"; not in {domain.label(domain.loops[limit.position])}: {limit.rule}"
        self._trace.append(line)

    def settle(self) -> list[str]:
        """Lower positions until they are legal together: each limit considers one stage."""
        while True:
            try:
                place(self._schedule)
            except PlacementError as conflict:
                risen = [s for s in conflict.stages if (s.compute_at, s.anchors) != self._before[s]]
                if self._mode is Mode.STANDARD or not risen:
                    raise
                stage = max(risen, key=lambda each: len(self._schedule.consumers(each)))
                self._step_back(stage)
                self._trace.append(f"{stage.name}: back to {stage.compute_at}, for {conflict}")
            else:
                self._schedule.update_max_producers()
                return self._trace

    def _step_back(self, stage: Stage) -> None:
        position, anchors = self._before[stage]
        if stage.compute_at > position:
            stage.compute_at = max(_hoisted(stage, stage.compute_at - 1), position)
        else:
            stage.anchors = anchors

    def _mapped(self, hop: Hop, count: int) -> int:
        own, matched = hop.deepest_match(count)
        if own < count and self._mode is Mode.STANDARD and isinstance(hop.target, Stage):
            rule = (
                f"it corresponds to no loop of its {hop.direction.value} {hop.target.name}, "
                f"which has {hop.target.listed(hop.target.loops)}; replay, or use compute_at"
            )
            raise hop.source.refusal(hop.source.loops[own], rule)
        return matched

    def _anchor(self, mapped: Mapping[Domain, int]) -> None:
        """A stage that is read through a window goes inside the loops that move the window."""
        moving: dict[Domain, set[Var]] = defaultdict(set)
        for stage in reversed(self._schedule.stages):
            if stage not in self._chosen or self._schedule.escapes(stage):
                continue
            for edge in self._schedule.edges_from(stage):
                consumer = edge.consumer
                loops = self._moving_loops(edge, mapped.get(consumer, 0))
                movers = moving[consumer].union(*map(roots, loops))
                dims = {dim for dim, by in edge.moved_by.items() if not movers.isdisjoint(by)}
                if dims:
                    moving[stage] |= dims
                    stage.anchors |= {(consumer, loops[-1])} if loops else consumer.anchors
            if moving[stage]:
                self._trace.append(f"{stage.name}: computed for the window that is read")

    def _moving_loops(self, edge: Edge, position: int) -> list[Var]:
        windowed = {
            root for dim, by in edge.moved_by.items() if dim not in edge.tied for root in by
        }
        loops: list[Var] = []
        for axis in edge.consumer.loops[:position]:
            if windowed.isdisjoint(roots(axis)):
                continue
            if why := self.limits.barred(edge.consumer, axis):
                if self._mode is Mode.STANDARD:
                    rule = f"it is {why}, so {edge.producer.name} cannot be computed in it"
                    raise edge.consumer.refusal(axis, rule)
                break
            loops.append(axis)
        return loops


def _hoisted(stage: Stage, position: int) -> int:
    """`position` moved out of any innermost broadcasts, which would only repeat the value."""
    broadcasts = stage.broadcasts - stage.trivial
    while position and broadcasts.issuperset(roots(stage.loops[position - 1])):
        position -= 1
    return position


def _between(schedule: Schedule, producer: Domain, consumer: Domain) -> set[Domain]:
    """The stages from `producer` up to the first one, no earlier than `consumer`, where all its
    paths meet. If they never meet, all its descendants that have consumers."""
    following = descendants(schedule, producer)
    if consumer not in following:
        raise ScheduleError(f"{consumer.name} does not depend on {producer.name}")
    late_enough = {consumer, *descendants(schedule, consumer)}
    passed, ahead, has_ended = {producer}, set(schedule.consumers(producer)), False
    for stage in following:
        if ahead == {stage} and stage in late_enough and not has_ended:
            return passed
        ahead = (ahead - {stage}).union(schedule.consumers(stage))
        has_ended |= not schedule.consumers(stage)
        passed.add(stage)
    return {domain for domain in passed if schedule.consumers(domain)}


def descendants(schedule: Schedule, start: Domain) -> Sequence[Stage]:
    """The stages that depend on `start`, in dependency order."""
    reached = set(schedule.consumers(start))
    for stage in schedule.stages:
        reached.update(schedule.consumers(stage) if stage in reached else ())
    return [stage for stage in schedule.stages if stage in reached]


@dataclass(frozen=True)
class _Limit:
    position: int
    rule: str | None = None
    """Why the loop at `position` cannot be shared, if there is one."""


@dataclass
class _Limits:
    """nvFuser's rules for how deep one stage may be inlined, each with its reason in words."""

    schedule: Schedule
    uninlinable: Container[tuple[Domain, Var]]
    crosses_unrolled: bool

    def of(self, stage: Stage) -> _Limit:
        for position in range(len(stage.loops)):
            if rule := self._rule(stage, position):
                return _Limit(position, rule)
        return _Limit(len(stage.loops))

    def barred(self, stage: Stage, axis: Var) -> str | None:
        """Why no other stage may be inside this loop, as words that follow "it is"."""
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
        if why := self.barred(stage, axis):
            return f"it is {why}"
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
                if why := self.barred(consumer, other):
                    return f"loop {consumer.label(other)} of {consumer.name} is {why}"
        return None

    @cached_property
    def _unmappable(self) -> dict[Domain, dict[Var, str]]:
        """For each stage, the roots that its consumers cannot all share, with the reason."""
        later: dict[Stage, set[Stage]] = {}
        uses: dict[Var, _RootUses] = defaultdict(lambda: _RootUses(later))
        found: dict[Domain, dict[Var, str]] = defaultdict(dict)
        for stage in reversed(self.schedule.stages):
            edges = self.schedule.edges_from(stage)
            later[stage] = {each for e in edges for each in (e.consumer, *later[e.consumer])}
            for root in (a for axis in real_axes(stage.node.inner_axes) for a in lineage(axis)):
                uses[root].feeds[stage] = {stage}
            for root in stage.roots:
                readers = [edge.consumer for edge in edges if root in edge.paired]
                reason = _TORN if root in stage.torn else uses[root].conflict(readers)
                uses[root].add(stage, readers, joins=reason is None)
                if reason:
                    found[stage][root] = reason
        return found


_TORN = "it is a broadcast that its consumers expand to different axes"


class _RootUses:
    """How the stages use one root. They are added from the last to the first."""

    def __init__(self, later: dict[Stage, set[Stage]]) -> None:
        self._later = later
        self.feeds: dict[Stage, set[Stage]] = defaultdict(set)
        """For each stage, the reductions over this root that its values reach."""
        self._groups: dict[Stage, set[Stage]] = {}
        """For each stage, those that can share this root with it as one loop."""
        self._apart: list[tuple[Stage, Stage]] = []

    def conflict(self, readers: Sequence[Stage]) -> str | None:
        for one, other in itertools.permutations(readers, 2):
            lined_up = self._group(other)
            for reduction in sorted(self.feeds[one], key=lambda stage: stage.name):
                if not lined_up.isdisjoint(self._later[reduction]):
                    return f"all of it must persist: it is needed before and after {reduction.name}"
            for producer, reader in self._apart:
                if producer in self._group(one) and reader in lined_up:
                    pair = f"{producer.name} and {reader.name}"
                    return f"{pair} cannot share it, and both depend on it"
        return None

    def add(self, stage: Stage, readers: Sequence[Stage], joins: bool) -> None:
        self.feeds[stage].update(*(self.feeds[reader] for reader in readers))
        if joins:
            group = {stage}.union(*map(self._group, readers))
            self._groups.update(dict.fromkeys(group, group))
        else:
            self._apart += ((stage, reader) for reader in readers)

    def _group(self, stage: Stage) -> set[Stage]:
        return self._groups.get(stage, {stage})


class _Footprints:
    """Chooses the deepest position that repeats no work, or a deeper one if a cheap stage would
    otherwise overflow the L2 cache. Ask for the stages from the last to the first."""

    def __init__(self, schedule: Schedule, target: Target, may_repeat: bool) -> None:
        self._schedule, self._room, self._may_repeat = schedule, target.l2_bytes // 2, may_repeat
        self._loops: dict[tuple[Stage, int], set[Var]] = {}

    def position(self, stage: Stage, limit: int) -> int:
        if stage.anchors and len(self._schedule.consumers(stage)) > 1:
            return stage.compute_at  # Readers that shared a loop could not have separate windows.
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
        """Repeating is safe only if the stage's inputs do not change while the kernel runs."""
        schedule, written = self._schedule, {t.storage for t in self._schedule.cluster.outputs}
        changes = any(schedule.is_temporary(t) or t.storage in written for t in stage.node.inputs)
        return self._may_repeat and not changes and not schedule.escapes(stage)

    def _is_passing_copy(self, stage: Stage) -> bool:
        """Whether the stage is a copy that only maps read. They use each element once, so a copy
        outside the cache gains nothing."""
        nodes = [each.node for each in (stage, *self._schedule.consumers(stage))]
        return isinstance(stage.node.bodies[0], Read) and all(isinstance(n, Map) for n in nodes)

    def _is_cheap_to_repeat(self, stage: Stage, position: int) -> bool:
        made, read = (sum(map(example_bytes, each)) for each in (stage.results, stage.node.inputs))
        allowed = (
            sum(example_work(c.node) for c in self._schedule.consumers(stage))
            // costs.REPEATED_WORK_SHARE
        )
        times = example_count(self._repeated_in(stage, position))
        return read < made and times * example_work(stage.node) <= allowed
