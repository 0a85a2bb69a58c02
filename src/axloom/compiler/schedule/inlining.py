"""Inlining: how many loops each stage shares with its consumers, after nvFuser's propagation.

    for i: for j: e[i, j] = exp(x[i, j])            for i:
    for i: for j: s[i] += e[i, j]             =>      for j: e[i, j] = exp(x[i, j])
    for i: for j: y[i, j] = e[i, j] / s[i]            for j: s[i] += e[i, j]
                                                      for j: y[i, j] = e[i, j] / s[i]

`e` stops at `i`: its `j` feeds a reduction and is needed again after it. `inline` only matches
loops; `compute_at` first replays them. Each returns its trace, a line for every tensor visited.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from axloom.compiler.schedule.axes import roots
from axloom.compiler.schedule.limits import Footprints, InliningLimits, Limit
from axloom.compiler.schedule.placement import PlacementError, place
from axloom.compiler.schedule.replay import Hop, Toward, operation_of, replay_along, spanning_tree
from axloom.compiler.schedule.schedule import Edge, Schedule
from axloom.compiler.schedule.stage import Domain, Stage, names_of
from axloom.errors import ScheduleError
from axloom.hardware import Target
from axloom.ir.index import Var


class Mode(enum.Enum):
    STANDARD = "standard"
    """The mapped position. One that is past the limit, or matches nothing, is an error."""
    BEST_EFFORT = "best_effort"
    """The mapped position or the limit, whichever is less."""
    MOST_INLINED = "most_inlined"
    """The limit."""


def inline(
    schedule: Schedule,
    reference: Domain,
    position: int,
    mode: Mode,
    selected: Collection[Domain] = (),
    uninlinable: Collection[tuple[Domain, Var]] = (),
) -> list[str]:
    """Spread the reference's `position` to the `selected` tensors, or with none to all."""
    count = checked_position(reference, position)
    reference.record(
        "inline",
        position,
        mode=None if mode is Mode.STANDARD else mode.value,
        selected=names_of(selected),
        uninlinable=tuple((d.name, d.reference(axis)) for d, axis in uninlinable) or None,
    )
    hops = spanning_tree(schedule, reference, reference.loops)
    chosen = {operation_of(schedule, domain) for domain in selected} or set(schedule.stages)
    with schedule.atomic():
        return _Propagation(schedule, mode, chosen, uninlinable).run(reference, count, hops)


def compute_at(
    schedule: Schedule, producer: Domain, consumer: Domain, position: int, mode: Mode
) -> list[str]:
    """Compute `producer`, and what lies between, inside the consumer's first `position` loops."""
    count = checked_position(consumer, position)
    chosen = _between(schedule, *(operation_of(schedule, each) for each in (producer, consumer)))
    producer.record(
        "compute_at", consumer.name, position, mode=None if mode is Mode.STANDARD else mode.value
    )

    def allows(hop: Hop) -> bool:
        is_reader = hop.direction is Toward.CONSUMER and hop.source in chosen
        return is_reader or hop.target in chosen

    hops = list(spanning_tree(schedule, consumer, consumer.loops[:count], allows))
    with schedule.atomic():
        replay_along(hops, None if mode is Mode.MOST_INLINED else count)
        return _Propagation(schedule, mode, chosen, ()).run(consumer, count, hops)


def inline_by_footprint(
    schedule: Schedule, target: Target, selected: Collection[Domain] = (), may_repeat: bool = True
) -> list[str]:
    """Give the `selected` stages, or with none all, the positions that `footprint.py` chooses."""
    inlinable = [stage for stage in reversed(schedule.stages) if schedule.consumers(stage)]
    chosen = {operation_of(schedule, domain) for domain in selected}
    inlinable = [stage for stage in inlinable if not chosen or stage in chosen]
    if inlinable:
        schedule.journal.add((), "inline", selected=names_of(inlinable) if selected else None)
    with schedule.atomic():
        propagation = _Propagation(schedule, Mode.BEST_EFFORT, set(schedule.stages), ())
        footprints = Footprints(schedule, target, may_repeat)
        for stage in inlinable:
            limit = propagation.limits.of(stage)
            propagation.take(
                stage, footprints.position(stage, limit.position), "by footprint", limit
            )
        return propagation.settle()


def checked_position(domain: Domain, position: int) -> int:
    """A count of loops; -1 is all of them."""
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
        self,
        schedule: Schedule,
        mode: Mode,
        chosen: Collection[Domain],
        uninlinable: Collection[tuple[Domain, Var]],
    ) -> None:
        check_siblings(schedule)
        self._schedule, self._mode, self._chosen = schedule, mode, chosen
        self.limits = InliningLimits(
            schedule, set(uninlinable), crosses_unrolled=mode is Mode.STANDARD
        )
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

    def take(self, domain: Domain, position: int, how: str, limit: Limit | None = None) -> None:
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
        """Each limit looks at one stage. Where the positions conflict as a whole, step back."""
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
        is_strict = self._mode is Mode.STANDARD and isinstance(hop.target, Stage)
        while (matched := hop.match(count)) is None:
            count -= 1
            if is_strict and hop.match(count) is not None:
                rule = (
                    f"it corresponds to no loop of its {hop.direction.value} {hop.target.name}, "
                    f"which has {hop.target.listed(hop.target.loops)}; replay, or use compute_at"
                )
                raise hop.source.refusal(hop.source.loops[count], rule)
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
            if barred := self.limits.bar(edge.consumer, axis):
                if self._mode is Mode.STANDARD:
                    rule = f"it is {barred}, so {edge.producer.name} cannot be computed in it"
                    raise edge.consumer.refusal(axis, rule)
                break
            loops.append(axis)
        return loops


def _hoisted(stage: Stage, position: int) -> int:
    """Out of the innermost broadcasts, along which the value would only be computed again."""
    broadcasts = stage.broadcasts - stage.trivial
    while position and broadcasts.issuperset(roots(stage.loops[position - 1])):
        position -= 1
    return position


def _between(schedule: Schedule, producer: Domain, consumer: Domain) -> set[Domain]:
    """From the producer up to the first tensor, the consumer or later, that all its paths meet.
    If there is none, all that follow from the producer and have consumers themselves."""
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
    """In dependency order."""
    reached = set(schedule.consumers(start))
    for stage in schedule.stages:
        reached.update(schedule.consumers(stage) if stage in reached else ())
    return [stage for stage in schedule.stages if stage in reached]
