"""Placement turns the stages' positions into one tree of loops, and decides whether a schedule is
legal.

    e: [i, j] at position 1             for i:                  owned by e and s
    s: [i, r]                    =>       for j: e[i, j] = ...
                                          for r: s[i] += e[i, r]

Working from the outside in, stages that must share a loop are grouped, and the group gets its next
loop. Each member either *owns* that loop, because it is the next of its own, or is *repeated* in
it. The result equals that of running the stages one after another: an owner computes in each
iteration all that its readers need in that iteration, and a repeated stage computes everything
again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import (
    Derived,
    Merged,
    lineage,
    replaced,
    restricted,
    roots,
    sources,
    values_of,
)
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.errors import ScheduleError
from axloom.ir.axes import point_of
from axloom.ir.graph import Map, Reduce, Sort
from axloom.ir.index import Index, Var, is_nonnegative

_ALONE = (Mark.COMBINE, Mark.VECTORIZE, Mark.GROUP)
_PRECEDENCE = (Mark.PARALLEL, Mark.BLOCK, Mark.COMBINE, Mark.THREAD, *_ALONE[1:], Mark.UNROLL)


class PlacementError(ScheduleError):
    """The positions of `stages` cannot all hold."""

    def __init__(self, culprit: Placed, loop: str, rule: str, group: Iterable[Placed]) -> None:
        super().__init__(f"{culprit.stage.name}, loop {loop}: {rule}")
        self.stages = [member.stage for member in group]


@dataclass(frozen=True)
class LoopTree:
    schedule: Schedule
    stages: dict[Stage, Placed]
    body: list[PlacedLoop | Placed]
    loops: list[PlacedLoop]
    """All of them in program order, so outer ones come first."""


def place(schedule: Schedule) -> LoopTree:
    placer = _Placer(schedule)
    body = placer.block(list(placer.placed.values()), None)
    return LoopTree(schedule, placer.placed, body, placer.loops)


@dataclass(frozen=True)
class _Choice:
    """A group's next loop, and how each owner's own next loop widens to become it."""

    axis: Var
    owners: dict[Placed, dict[Var, Var]]


class _Placer:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self.loops = schedule, list[PlacedLoop]()
        self.placed = {stage: Placed(stage) for stage in schedule.stages}
        self._readers = {
            member: [self.placed[consumer] for consumer in schedule.consumers(stage)]
            for stage, member in self.placed.items()
        }

    def block(self, members: list[Placed], around: PlacedLoop | None) -> list[PlacedLoop | Placed]:
        inlined = {member for member in members if self._goes_deeper(member, members)}
        joins = [(member, *self._readers[member]) for member in inlined]
        try:
            neighbours = self._side_by_side(members, inlined, around)
            plans = self._plans(members, [*joins, *neighbours], inlined)
        except PlacementError:  # Neighbours share a loop only if they can.
            plans = self._plans(members, joins, inlined)
        items = [
            self._opened(group, choice, inlined, around) if choice else group[0]
            for group, choice in plans
        ]
        if around and around.mark is Mark.PARALLEL:
            self._check_between_parallel_loops(items)
        return items

    def _goes_deeper(self, member: Placed, members: Sequence[Placed]) -> bool:
        """Whether `member` must share another loop with its consumers."""
        if not self._readers[member] or member.depth < len(member.nest):
            return False
        holders = ((self.placed.get(holder), axis) for holder, axis in member.stage.anchors)
        return member.opened < member.position or any(
            holder and holder in members and axis in holder.written[holder.opened :]
            for holder, axis in holders
        )

    def _side_by_side(
        self, members: Sequence[Placed], inlined: set[Placed], around: PlacedLoop | None
    ) -> list[list[Placed]]:
        """Groups that share a loop although neither reads the other: stages without consumers share
        equal loops up to their positions, and stages with the same parallel loops share those."""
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
        groups = _ordered_groups(members, self._readers, joins)
        return [(group, self._choice(group, inlined)) for group in groups]

    def _choice(self, group: list[Placed], inlined: set[Placed]) -> _Choice | None:
        """The first member's next loop that suits the whole group, trying consumers first."""
        candidates = {m.next_loop: m for m in reversed(group) if m.next_loop and m not in inlined}
        conflicts = []
        for axis, proposer in candidates.items():
            try:
                return _Choice(axis, self._owners(group, axis, proposer, inlined))
            except PlacementError as conflict:
                conflicts.append(conflict)
        if len(group) > 1 and not conflicts:
            first = next(member for member in group if member in inlined)
            loop = first.label(first.next_loop) if first.next_loop else "around it"
            raise PlacementError(first, loop, "its consumers have no loop left to share", group)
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
                raise PlacementError(culprit, proposer.label(axis), rule, group)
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
        """A widened stage visits each element several times, so must not accumulate."""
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
        self, group: list[Placed], choice: _Choice, inlined: set[Placed], around: PlacedLoop | None
    ) -> PlacedLoop:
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
        loop = PlacedLoop(depth, group, [member for member in group if member in choice.owners])
        marks = {owner.mark(axis) for owner in loop.owners}
        loop.mark = next((mark for mark in _PRECEDENCE if mark in marks), None)
        for member in reversed(group) if loop.mark or len(group) > 1 else ():
            if rule := _against_mark(loop, around) or self._against_member(loop, member):
                raise PlacementError(member, loop.label, rule, group)
        self.loops.append(loop)
        loop.body = self.block(group, loop)
        return loop

    def _against_member(self, loop: PlacedLoop, member: Placed) -> str | None:
        is_parallel, is_owner = loop.mark is Mark.PARALLEL, member in loop.owners
        if is_parallel and is_owner and member.carries(loop.axis):
            return "it is parallel, and nothing would combine the threads' results"
        if not self._schedule.escapes(member.stage) or (is_owner and not member.is_widened):
            return None
        if is_parallel:
            return "it is parallel, and several threads would write one element"
        may_be_empty = not is_nonnegative(loop.axis.extent - 1)
        return "it may be empty, and a result must be computed even then" if may_be_empty else None

    def _check_between_parallel_loops(self, items: Sequence[PlacedLoop | Placed]) -> None:
        """Parallel loops must form one nest. Every thread repeats what precedes an inner one, so
        that may only compute temporaries, and nothing may follow it."""
        for position, inner in enumerate(items):
            if isinstance(inner, PlacedLoop) and inner.mark is Mark.PARALLEL:
                before, after = members_of(*items[:position]), members_of(*items[position + 1 :])
                for member in (*(m for m in before if self._schedule.escapes(m.stage)), *after):
                    rule = f"it is parallel, so {member.stage.name} must be computed in it too"
                    raise PlacementError(inner.owners[-1], inner.label, rule, members_of(*items))


def _against_mark(loop: PlacedLoop, around: PlacedLoop | None) -> str | None:
    if loop.mark in _ALONE and len(loop.members) > 1:
        return f"it is marked {loop.mark.value}, so holds no other stage"
    if loop.mark is Mark.PARALLEL and around and around.mark is not Mark.PARALLEL:
        return f"parallel loops must be outermost, and {around.label} is not one"
    return None


@dataclass(frozen=True)
class StageWindow:
    """The part of a root that one iteration of the loops around a stage needs."""

    axis: Var
    start: Index
    extent: Index
    """The extent of the whole root. The window may reach beyond either end."""
    sliding: Var | None = None
    """The loop whose iterations reuse the part that the previous one computed, if any."""

    @property
    def bounds(self) -> tuple[Index, Index]:
        """Both are >= 0 where the element exists."""
        position = self.start + point_of([self.axis])[0]
        return position, self.extent - 1 - position


class Placed:
    """A stage in the tree. Its `loops` differ from the stage's in four ways: broadcasts are left
    out, the vectorized loop is innermost, a root that an enclosing loop also uses is renamed, and a
    loop that is shared with a merged loop of more axes is *widened* to that loop."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        lane_last = sorted(stage.loops, key=lambda axis: stage.marks.get(axis) is Mark.VECTORIZE)
        own = {axis: self._real(axis) for axis in lane_last}
        self.written = [axis for axis, loop in own.items() if loop]
        """For each of `loops`, the stage's loop that it came from."""
        self.loops = [loop for loop in own.values() if loop]
        self.position = sum(own[axis] is not None for axis in stage.loops[: stage.compute_at])
        """The stage's `compute_at`, counted in `loops`."""
        self.nest: list[Var] = []
        """All the loops around the stage's statement."""
        self.opened = 0
        """How many of `loops` are in `nest`."""
        self.depth = 0
        """How many of `nest` also hold its consumers."""
        self.is_widened = False
        self.names: dict[Var, Var] = {}
        """The new variable of each renamed root."""
        self.windows: dict[Var, StageWindow] = {}
        """Keyed by the roots as the operation names them."""

    @cached_property
    def storage(self) -> list[Var]:
        """The axes of the stage's buffer. A check of legality alone seldom needs them."""
        return [loop for axis in self.stage.storage if (loop := self._real(axis))]

    @property
    def next_loop(self) -> Var | None:
        return self.loops[self.opened] if self.opened < len(self.loops) else None

    def name_of(self, axis: Var) -> Var:
        """The variable that now stands for the operation's `axis`."""
        return replaced(axis, self.names) if self.names else axis

    def carries(self, loop: Var) -> bool:
        return self.stage.carries(self.written[self.loops.index(loop)])

    def mark(self, loop: Var) -> Mark | None:
        return self.stage.marks.get(self.written[self.loops.index(loop)])

    def is_guarded(self, window: StageWindow) -> bool:
        """Whether the window is a plain loop, which can skip the elements that do not exist."""
        axis = window.axis
        return axis in self.loops and axis.extent != 1 and self.mark(axis) is not Mark.VECTORIZE

    def label(self, loop: Var) -> str:
        if loop not in self.loops:
            return loop.name
        return self.stage.label(self.written[self.loops.index(loop)])

    def point(self) -> dict[Var, Index]:
        """The operation's variables in terms of `nest`."""
        values = values_of(self.loops)
        variables = {a for root in self.stage.node.loops for a in lineage(root)}
        point = {variable: values.get(self.name_of(variable), 0) for variable in variables}
        point.update((root, window.start + point[root]) for root, window in self.windows.items())
        if isinstance(self.stage.node, Sort):  # Its one statement reads a whole row.
            point.update((row, row) for row in self.stage.node.over)
        return point

    def widening(self, loop: Var) -> dict[Var, Var] | None:
        """The replacements that turn the next loop into `loop`, which may merge more axes in."""
        if self.next_loop is loop:
            return {}
        given = {self.name_of(root) for root in self.stage.real_roots}
        own_roots = {root for axis in self.loops for root in roots(axis)}
        opened = {ancestor for axis in self.loops[: self.opened] for ancestor in lineage(axis)}
        found: dict[Var, Var] = {}

        def fits(own: Var, wide: Var) -> bool:
            if own is wide:
                return True
            if own in opened:
                return False
            found.setdefault(own, wide)
            orders = (wide.parents, wide.parents[::-1]) if isinstance(wide, Merged) else ()
            for extra, rest in orders:
                if own_roots.isdisjoint(roots(extra)):
                    return fits(own, rest)
            return (
                own not in given
                and isinstance(own, Derived)
                and isinstance(wide, Derived)
                and len(own.parents) == len(wide.parents)
                and own.made_from(*wide.parents) is wide
                and all(map(fits, own.parents, wide.parents))
            )

        return found if self.next_loop and fits(self.next_loop, loop) else None

    def advance(self, loop: Var, widening: Mapping[Var, Var]) -> None:
        """Open the next of `loops` as `loop`."""
        if widening:
            self.is_widened = True
            self.loops = [replaced(axis, widening) for axis in self.loops]
            self.storage = [axis for axis in self.loops if not self.carries(axis)]
        self.nest.append(loop)
        self.opened += 1

    def rename(self, new: Mapping[Var, Var], depth: int) -> None:
        """Replace roots in `loops`, and in `nest` from `depth` inward."""
        current = {r: self.name_of(r) for root in self.stage.real_roots for r in roots(root)}
        self.names.update((root, new[name]) for root, name in current.items() if name in new)
        self.loops = [replaced(axis, new) for axis in self.loops]
        self.storage = [replaced(axis, new) for axis in self.storage]
        self.nest[depth:] = (replaced(axis, new) for axis in self.nest[depth:])

    def _real(self, axis: Var) -> Var | None:
        return restricted(axis, self.stage.real_roots) if self.stage.broadcasts else axis


@dataclass(eq=False)
class PlacedLoop:
    depth: int
    members: list[Placed]
    """The stages inside the loop, in dependency order."""
    owners: list[Placed]
    """The members for which this is one of their own loops. The others are repeated in it."""
    mark: Mark | None = None
    body: list[PlacedLoop | Placed] = field(default_factory=list)

    @property
    def axis(self) -> Var:
        return self.owners[-1].nest[self.depth]

    @property
    def label(self) -> str:
        return self.owners[-1].label(self.axis)


def members_of(*items: PlacedLoop | Placed) -> list[Placed]:
    return [m for item in items for m in (item.members if isinstance(item, PlacedLoop) else [item])]


def _ordered_groups(
    members: list[Placed], readers: Mapping[Placed, list[Placed]], joins: Sequence[Sequence[Placed]]
) -> list[list[Placed]]:
    """Group the members of each of `joins`, with every stage on a path between them. The groups are
    in dependency order, and otherwise keep the order of `members`."""
    if not joins or len(members) == 1:
        return [[member] for member in members]
    # As sets of bits: the members that each one reaches, with joins as edges in both directions.
    bits = {member: 1 << number for number, member in enumerate(members)}
    reach = {m: sum({bits[m], *(bits[r] for r in readers[m] if r in bits)}) for m in members}
    for join in joins:
        together = sum({bits[member] for member in join})
        reach.update({member: reach[member] | together for member in join})
    for via in members:
        for member in members:
            if reach[member] & bits[via]:
                reach[member] |= reach[via]
    # Members that reach each other have equal sets, and form one group.
    groups: dict[int, list[Placed]] = {}
    for member in members:
        groups.setdefault(reach[member], []).append(member)
    waiting = sorted(groups.values(), key=lambda group: bits[group[-1]])
    ordered = []
    while waiting:
        ready = next(
            group
            for group in waiting
            if not any(reach[other[0]] & bits[group[0]] for other in waiting if other is not group)
        )
        waiting.remove(ready)
        ordered.append(ready)
    return ordered
