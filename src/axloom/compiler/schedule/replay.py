"""Transform replay: one tensor's splits, merges and order, repeated on its neighbours.

    y: [io, jo, ii, ji]    replayed at position 2 on its producer
    s: [i, j, r]       =>  s: [io, jo, ii, ji, r]

A neighbour that already matches is left alone.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.schedule.axes import Derived, Inner, Merged, Outer, lineage, restricted, roots
from axloom.compiler.schedule.schedule import Edge, Schedule
from axloom.compiler.schedule.stage import Domain, Stage, names_of
from axloom.ir.index import Var


def replay(
    schedule: Schedule, reference: Domain, position: int, selected: Collection[Domain] = ()
) -> None:
    """Give the `selected` tensors, or with none all, the reference's first `position` loops, as
    far as they have the roots."""
    reference.record("replay", position, selected=names_of(selected))
    chosen = {operation_of(schedule, domain) for domain in selected}
    hops = spanning_tree(
        schedule,
        reference,
        reference.loops[:position],
        lambda hop: not chosen or hop.target in chosen,
    )
    replay_along(list(hops), position)


def replay_along(hops: Sequence[Hop], position: int | None) -> None:
    """With no `position`, each hop replays the whole of its source."""
    positions = {hop.source: position for hop in hops[:1]}
    for hop in hops:
        own = positions[hop.source]
        count = len(hop.source.loops) if own is None else own
        if hop.match(count) is None:
            _repair(hop, count)
        while (matched := hop.match(count)) is None:
            count -= 1
        positions[hop.target] = None if own is None else matched


def _repair(hop: Hop, count: int) -> None:
    source, target, edge = hop.source, hop.target, hop.edge
    if edge is None:
        target.replace_loops(source.loops)
        target.marks = target.marks | source.marks
        return
    # Where the target has merged a paired axis with an unpaired one, that stands for it.
    forwarded = {
        parent: axis
        for axis in _steps_behind(target.loops, target.roots)
        if isinstance(axis, Merged) and target.broadcasts
        for parent, other in (axis.parents, axis.parents[::-1])
        if target.is_idle(other) and restricted(other, edge.paired) is None
    }

    def counterpart(axis: Var) -> Var:
        if isinstance(axis, Derived) and axis not in edge.paired:
            axis = axis.made_from(*map(counterpart, axis.parents))
        while axis in forwarded:
            axis = forwarded[axis]
        return axis

    wanted: list[Var] = []
    for axis in source.loops[:count]:
        if hop.direction is Toward.CONSUMER and not edge.shares(axis):
            if source.carries(axis):
                continue
            break
        if own := restricted(axis, edge.paired):
            if not _can_make(target, own := counterpart(own), wanted):
                break
            wanted.append(own)
    target.replace_loops(_regrown(target, wanted))


def _can_make(domain: Domain, axis: Var, made: Sequence[Var]) -> bool:
    merges = (a for a in _steps_behind([axis], domain.roots) if isinstance(a, Merged))
    if not all(domain.can_merge(*merge.parents) for merge in merges):
        return False
    return {*made, axis}.issubset(_regrown(domain, [*made, axis]))


def _regrown(domain: Domain, wanted: Sequence[Var]) -> list[Var]:
    """The domain's loops made afresh from its roots: `wanted` first, then what its own steps
    still make of the rest, in their old order."""
    loops, old = list(domain.roots), domain.loops
    for axis in (*_steps_behind(wanted, loops), *_steps_behind(old, loops)):
        if all(parent in loops and parent not in wanted for parent in axis.parents):
            position = loops.index(axis.parents[-1])
            if isinstance(axis, Outer | Inner):
                parts = Outer(axis.whole, axis.factor), Inner(axis.whole, axis.factor)
                loops[position : position + 1] = parts
            else:
                loops[position] = axis
                loops.remove(axis.parents[0])

    def old_place(axis: Var) -> int:
        related = (loop for loop in old if not set(roots(loop)).isdisjoint(roots(axis)))
        return old.index(axis if axis in old else next(related))

    made = [axis for axis in wanted if axis in loops]
    return [*made, *sorted((axis for axis in loops if axis not in wanted), key=old_place)]


def _steps_behind(axes: Iterable[Var], starts: Iterable[Var]) -> list[Derived]:
    """What was derived on the way from `starts` to `axes`, parents first."""
    given: Container[Var] = {ancestor for start in starts for ancestor in lineage(start)}
    made = {a for axis in axes for a in lineage(axis) if isinstance(a, Derived) and a not in given}
    return sorted(made, key=lambda axis: axis.serial)


class Toward(enum.Enum):
    PRODUCER = "producer"
    CONSUMER = "consumer"
    SIBLING = "sibling"


@dataclass(frozen=True)
class Hop:
    direction: Toward
    source: Domain
    target: Domain
    edge: Edge | None = None

    def match(self, position: int) -> int | None:
        """The target's position that matches the source's, if any does."""
        if self.edge is None:
            return position if self.source.loops == self.target.loops else None
        if self.direction is Toward.PRODUCER:
            return self.edge.toward_producer(position)
        return self.edge.toward_consumer(position)


@dataclass(frozen=True)
class _Kept:
    """What a tensor keeps of the reference's roots."""

    within: Mapping[Var, frozenset[Var]]
    """For each, the tensor's own roots that hold some of it."""
    intact: frozenset[Var]

    def across(self, hop: Hop) -> _Kept:
        if (edge := hop.edge) is None:
            return self
        links = [(r, v) for dim, by in edge.moved_by.items() for r in roots(dim) for v in by]
        links += ((root, root) for dim in edge.paired for root in roots(dim))
        if hop.direction is Toward.PRODUCER:
            links = [(near, far) for far, near in links]
        within = {
            root: reached
            for root, own in self.within.items()
            if (reached := frozenset(far for near, far in links if near in own))
        }
        paired = {root for root in edge.paired if not isinstance(root, Derived)}
        return _Kept(within, self.intact & paired)

    @property
    def rank(self) -> tuple[int, int]:
        return len(self.within), len(self.intact)


def spanning_tree(
    schedule: Schedule,
    reference: Domain,
    tracked: Iterable[Var],
    allows: Callable[[Hop], bool] = lambda _: True,
) -> Iterator[Hop]:
    """Follow the roots behind the `tracked` loops. A sibling is always entered."""
    own = frozenset(root for axis in tracked for root in roots(axis))
    best = {reference: _Kept({root: frozenset([root]) for root in own}, own)}
    visited, order = {reference}, itertools.count()
    waiting: list[tuple[tuple[int, ...], Hop]] = []
    latest = reference
    while True:
        for hop in _hops(schedule, latest):
            if hop.target in visited or (hop.edge and not allows(hop)):
                continue
            kept = best[latest].across(hop)
            is_better = hop.target not in best or kept.rank > best[hop.target].rank
            if is_better and (kept.within or hop.edge is None):
                best[hop.target] = kept
                heapq.heappush(waiting, (tuple(-n for n in (*kept.rank, next(order))), hop))
        while waiting and waiting[0][1].target in visited:
            heapq.heappop(waiting)
        if not waiting:
            return
        _, hop = heapq.heappop(waiting)
        visited.add(latest := hop.target)
        yield hop


def operation_of(schedule: Schedule, domain: Domain) -> Domain:
    """The stage that computes a sibling; any other domain itself."""
    return domain if isinstance(domain, Stage) else schedule.producer(domain.results[0]) or domain


def _hops(schedule: Schedule, source: Domain) -> Iterator[Hop]:
    """Among equals, the last is taken first."""
    for edge in schedule.edges_from(source):
        yield Hop(Toward.CONSUMER, source, edge.consumer, edge)
    for edge in schedule.edges_into(source):
        yield Hop(Toward.PRODUCER, source, edge.producer, edge)
    siblings = source.siblings if isinstance(source, Stage) else [operation_of(schedule, source)]
    yield from (Hop(Toward.SIBLING, source, sibling) for sibling in siblings)
