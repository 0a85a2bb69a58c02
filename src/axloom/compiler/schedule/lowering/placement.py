"""From the stages' positions to one tree of loops. Every schedule is checked here.

From the outside in, stages that must share a loop are grouped, and the group gets its next loop.
Each member either *owns* that loop, as the next of its own, or is *repeated* in it. The result is
that of the stages run one after another, because on every edge inside a loop, a producer that
owns it makes in one iteration all that the same iteration reads, and one that is repeated in it
makes everything again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import roots, sources
from axloom.compiler.schedule.lowering.grouping import ordered_groups
from axloom.compiler.schedule.lowering.placed import Loop, Placed, members_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.errors import ScheduleError
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import Var, is_nonnegative

_ALONE = (Mark.COMBINE, Mark.VECTORIZE, Mark.GROUP)
_PRECEDENCE = (Mark.PARALLEL, Mark.BLOCK, Mark.COMBINE, Mark.THREAD, *_ALONE[1:], Mark.UNROLL)


class Conflict(ScheduleError):
    """Positions that cannot all hold."""

    def __init__(self, culprit: Placed, loop: str, rule: str, group: Iterable[Placed]) -> None:
        super().__init__(f"{culprit.stage.name}, loop {loop}: {rule}")
        self.stages = [member.stage for member in group]


@dataclass(frozen=True)
class Placement:
    schedule: Schedule
    stages: dict[Stage, Placed]
    body: list[Loop | Placed]

    def loops(self) -> Iterator[Loop]:
        """Outer ones first."""
        waiting = self.body[::-1]
        while waiting:
            if isinstance(item := waiting.pop(), Loop):
                yield item
                waiting += item.body[::-1]


def place(schedule: Schedule) -> Placement:
    placer = _Placer(schedule)
    return Placement(schedule, placer.placed, placer.block(list(placer.placed.values()), None))


@dataclass(frozen=True)
class _Choice:
    """A group's next loop, and for each owner how its own must widen to become it."""

    axis: Var
    owners: dict[Placed, dict[Var, Var]]


class _Placer:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.placed = {stage: Placed(stage) for stage in schedule.stages}
        self._readers = {
            member: [self.placed[consumer] for consumer in schedule.consumers(stage)]
            for stage, member in self.placed.items()
        }

    def block(self, members: list[Placed], around: Loop | None) -> list[Loop | Placed]:
        inlined = {member for member in members if self._goes_deeper(member, members)}
        joins = [(member, *self._readers[member]) for member in inlined]
        if neighbours := self._side_by_side(members, inlined, around):
            try:
                plans = self._plans(members, [*joins, *neighbours], inlined)
            except Conflict:
                plans = self._plans(members, joins, inlined)
        else:
            plans = self._plans(members, joins, inlined)
        items = [
            self._opened(group, choice, inlined, around) if choice else group[0]
            for group, choice in plans
        ]
        if around and around.mark is Mark.PARALLEL:
            self._check_between_parallel_loops(items)
        return items

    def _goes_deeper(self, member: Placed, members: Sequence[Placed]) -> bool:
        """Whether its consumers have another loop for it to stand in."""
        if not self._readers[member] or member.depth < len(member.nest):
            return False
        holders = ((self.placed.get(holder), axis) for holder, axis in member.stage.anchors)
        return member.opened < member.position or any(
            holder and holder in members and axis in holder.written[holder.opened :]
            for holder, axis in holders
        )

    def _side_by_side(
        self, members: Sequence[Placed], inlined: set[Placed], around: Loop | None
    ) -> list[list[Placed]]:
        """Stages with no consumers share equal loops up to their positions, and parallel ones.
        Inside one parallel loop, so do all stages the next."""
        alike: dict[object, list[Placed]] = defaultdict(list)
        for member in (member for member in members if member not in inlined):
            is_last, rest = not self._readers[member], member.loops[member.opened :]
            if is_last and member.opened < member.position:
                alike[rest[0]].append(member)
            parallel = tuple(loop for loop in rest if member.mark(loop) is Mark.PARALLEL)
            if parallel and (is_last or around):
                alike[parallel].append(member)
        return [group for group in alike.values() if len(group) > 1]

    def _plans(
        self, members: list[Placed], joins: Sequence[Sequence[Placed]], inlined: set[Placed]
    ) -> list[tuple[list[Placed], _Choice | None]]:
        groups = ordered_groups(members, self._readers, joins)
        return [(group, self._choice(group, inlined)) for group in groups]

    def _choice(self, group: list[Placed], inlined: set[Placed]) -> _Choice | None:
        """The next loop of some member that suits all, trying the consumers' first."""
        candidates = {m.next_loop: m for m in reversed(group) if m.next_loop and m not in inlined}
        conflicts = []
        for axis, proposer in candidates.items():
            try:
                return _Choice(axis, self._owners(group, axis, proposer, inlined))
            except Conflict as conflict:
                conflicts.append(conflict)
        if len(group) > 1 and not conflicts:
            first = next(member for member in group if member in inlined)
            loop = first.label(first.next_loop) if first.next_loop else "around it"
            raise Conflict(first, loop, "its consumers have no loop left to share", group)
        if conflicts:
            raise conflicts[0]
        return None

    def _owners(
        self, group: list[Placed], axis: Var, proposer: Placed, inlined: set[Placed]
    ) -> dict[Placed, dict[Var, Var]]:
        owners: dict[Placed, dict[Var, Var]] = {}
        for member in reversed(group):
            may_own = member not in inlined or member.opened < member.position
            widening = member.widening(axis) if may_own else None
            early = None if widening is None else self._early_reader(member, group, owners)
            if widening is not None and early is None:
                owners[member] = widening
                rule = self._against_widening(member) if widening else None
            elif member in inlined or member.stage.broadcasts.issuperset(roots(axis)):
                rule = self._against_repeating(member, axis)
            elif early:
                rule = f"{early.stage.name} must stand in it too, but needs more than one iteration"
            else:
                rule = f"{member.stage.name} must stand in it too, but has no such loop next"
            if rule:
                culprit = member if widening is not None else proposer
                raise Conflict(culprit, proposer.label(axis), rule, group)
        return owners

    def _early_reader(
        self, member: Placed, group: Sequence[Placed], owners: Iterable[Placed]
    ) -> Placed | None:
        """A reader in the group that needs values from other iterations of the next loop."""
        written = member.written[member.opened]
        for edge in self._schedule.edges_from(member.stage):
            reader = self.placed[edge.consumer]
            if reader in group and not (
                reader in owners
                and edge.shares(written)
                and all(
                    member.name_of(dim) is reader.name_of(dim)
                    for dim in sources(written, member.stage.dims)
                )
            ):
                return reader
        return None

    def _against_widening(self, member: Placed) -> str | None:
        """Widened, a stage reaches each element several times, at different points."""
        stage = member.stage
        is_accumulating = any(map(stage.carries, member.written[: member.opened + 1]))
        is_own = isinstance(stage.node, Reduce) and not self._schedule.escapes(stage)
        if is_accumulating or not (isinstance(stage.node, Map) or is_own):
            return f"{stage.name} would count its terms more than once"
        return None

    def _against_repeating(self, member: Placed, axis: Var) -> str | None:
        stage, opened = member.stage, member.loops[: member.opened]
        if any(map(member.carries, opened)) or not isinstance(stage.node, Map | Reduce):
            return f"{stage.name} would count its terms more than once"
        if not set(roots(axis)).isdisjoint(root for loop in opened for root in roots(loop)):
            return f"{stage.name} shares one piece of this axis and not the others"
        return None

    def _opened(
        self, group: list[Placed], choice: _Choice, inlined: set[Placed], around: Loop | None
    ) -> Loop:
        axis, depth = choice.axis, around.depth + 1 if around else 0
        fresh: dict[Var, Var] = {}
        for member in group:
            if member in choice.owners:
                member.advance(axis, choice.owners[member])
            else:
                if not set(roots(axis)).isdisjoint(r for a in member.loops for r in roots(a)):
                    fresh = fresh or {root: Var(root.name, root.extent) for root in roots(axis)}
                    member.rename(fresh, depth)
                member.nest.append(axis)
            member.depth += member in inlined
        loop = Loop(depth, group, [member for member in group if member in choice.owners])
        marks = {owner.mark(axis) for owner in loop.owners}
        loop.mark = next((mark for mark in _PRECEDENCE if mark in marks), None)
        if loop.mark or len(group) > 1:
            self._check(loop, around)
        loop.body = self.block(group, loop)
        return loop

    def _check(self, loop: Loop, around: Loop | None) -> None:
        for member in reversed(loop.members):
            if rule := _against_mark(loop, around) or self._against_member(loop, member):
                raise Conflict(member, loop.label, rule, loop.members)

    def _against_member(self, loop: Loop, member: Placed) -> str | None:
        is_parallel, is_owner = loop.mark is Mark.PARALLEL, member in loop.owners
        if is_parallel and is_owner and member.carries(loop.axis):
            return "it is parallel, and nothing would combine the threads' results"
        if not self._schedule.escapes(member.stage) or (is_owner and not member.is_widened):
            return None
        if is_parallel:
            return "it is parallel, and several threads would write one element"
        may_be_empty = not is_nonnegative(loop.axis.extent - 1)
        return "it may be empty, and a result must be computed even then" if may_be_empty else None

    def _check_between_parallel_loops(self, items: Sequence[Loop | Placed]) -> None:
        """Threads share one nest of parallel loops. What precedes an inner one, each redoes."""
        inner = next((i for i in items if isinstance(i, Loop) and i.mark is Mark.PARALLEL), None)
        if inner is None:
            return
        position = items.index(inner)
        before = (member for item in items[:position] for member in members_of(item))
        after = (member for item in items[position + 1 :] for member in members_of(item))
        for member in (*(m for m in before if self._schedule.escapes(m.stage)), *after):
            rule = f"it is parallel, so {member.stage.name} must be computed in it too"
            group = (each for item in items for each in members_of(item))
            raise Conflict(inner.owners[-1], inner.label, rule, group)


def _against_mark(loop: Loop, around: Loop | None) -> str | None:
    if loop.mark in _ALONE and len(loop.members) > 1:
        return f"it is marked {loop.mark.value}, so holds no other stage"
    if loop.mark is Mark.PARALLEL and around and around.mark is not Mark.PARALLEL:
        return f"parallel loops must be outermost, and {around.label} is not one"
    return None
