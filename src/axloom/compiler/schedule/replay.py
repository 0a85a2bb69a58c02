"""Transform replay, after nvFuser: one tensor's splits, merges and order are repeated on the
others.

    y: [io, jo, ii, ji]    replayed at position 2 on its producer
    s: [i, j, r]       =>  s: [io, jo, ii, ji, r]

Replay follows a spanning tree, and leaves alone a tensor that already matches. It only takes steps
that a tensor's own domain allows, so it changes no result.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.schedule.axes import Derived, Inner, Merged, Outer, lineage, restricted, roots
from axloom.compiler.schedule.schedule import Edge, Schedule
from axloom.compiler.schedule.stage import Domain, Stage, names_of
from axloom.ir.index import Var


def replay(
    schedule: Schedule, reference: Domain, position: int, selected: Collection[Domain] = ()
) -> None:
    """Give the reference's first `position` loops to the `selected` tensors (by default all), as
    far as those have the same roots."""
    reference.record("replay", position, selected=names_of(selected))
    chosen = {domain.operation or domain for domain in selected}
    tracked = reference.loops[:position]
    hops = spanning_tree(schedule, reference, tracked, lambda h: not chosen or h.target in chosen)
    replay_along(list(hops), position)


def replay_along(hops: Sequence[Hop], position: int | None) -> None:
    """With no `position`, each hop replays all the loops of its source."""
    positions = {hop.source: position for hop in hops[:1]}
    for hop in hops:
        own = positions[hop.source]
        count = len(hop.source.loops) if own is None else own
        if hop.match(count) is None:
            _replay_hop(hop, count)
        positions[hop.target] = None if own is None else hop.deepest_match(count)[1]


def _replay_hop(hop: Hop, count: int) -> None:
    source, target, edge = hop.source, hop.target, hop.edge
    if edge is None:
        target.replace_loops(source.loops)
        target.marks = target.marks | source.marks
        return
    # If the target has merged a paired axis with an unpaired broadcast, use the merged loop.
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
    target.replace_loops(_rederived(target, wanted))


def _can_make(domain: Domain, axis: Var, made: Sequence[Var]) -> bool:
    merges = (a for a in _steps_behind([axis], domain.roots) if isinstance(a, Merged))
    if not all(domain.can_merge(*merge.parents) for merge in merges):
        return False
    return {*made, axis}.issubset(_rederived(domain, [*made, axis]))


def _rederived(domain: Domain, wanted: Sequence[Var]) -> list[Var]:
    """The domain's loops derived again from its roots: `wanted` first, then whatever its own splits
    and merges still make of the rest, in their old order."""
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
    """The axes derived on the way from `starts` to `axes`, parents first."""
    given = {ancestor for start in starts for ancestor in lineage(start)}
    made = {a for axis in axes for a in lineage(axis) if isinstance(a, Derived) and a not in given}
    return sorted(made, key=lambda axis: axis.serial)


class Toward(enum.Enum):
    PRODUCER = "producer"
    CONSUMER = "consumer"
    SIBLING = "sibling"


@dataclass(frozen=True)
class Hop:
    """One edge of the spanning tree. A hop to a sibling has no `edge`."""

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

    def deepest_match(self, position: int) -> tuple[int, int]:
        """The source's greatest position up to `position` that matches, and the target's."""
        while (matched := self.match(position)) is None:
            position -= 1
        return position, matched


@dataclass(frozen=True)
class _RootsKept:
    """How much of the reference's roots survives on the path to a tensor."""

    within: Mapping[Var, frozenset[Var]]
    """For each root of the reference, the tensor's roots that hold some of it."""
    intact: frozenset[Var]

    def across(self, hop: Hop) -> _RootsKept:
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
        return _RootsKept(within, self.intact & paired)

    @property
    def rank(self) -> tuple[int, int]:
        return len(self.within), len(self.intact)


def spanning_tree(
    schedule: Schedule,
    reference: Domain,
    tracked: Iterable[Var],
    allows: Callable[[Hop], bool] = lambda _: True,
) -> Iterator[Hop]:
    """A maximum spanning tree from `reference`, which prefers the paths that keep most of the roots
    of the `tracked` loops. Siblings are visited whatever `allows` says."""
    own = frozenset(root for axis in tracked for root in roots(axis))
    best = {reference: _RootsKept({root: frozenset([root]) for root in own}, own)}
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


def _hops(schedule: Schedule, source: Domain) -> Iterator[Hop]:
    """Of hops that rank equally, the last one yielded is taken first."""
    for edge in schedule.edges_from(source):
        yield Hop(Toward.CONSUMER, source, edge.consumer, edge)
    for edge in schedule.edges_into(source):
        yield Hop(Toward.PRODUCER, source, edge.producer, edge)
    siblings = source.siblings if isinstance(source, Stage) else [source.operation or source]
    yield from (Hop(Toward.SIBLING, source, sibling) for sibling in siblings)
