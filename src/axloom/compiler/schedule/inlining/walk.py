"""The spanning tree along which transforms and positions spread from a reference tensor.

It grows as Prim's does, always by the edge whose far end keeps most of the reference's roots.
A path around a reduction is thus preferred to one through it, which forgets an axis.
"""

from __future__ import annotations

import enum
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from axloom.compiler.schedule.axes import Derived, roots
from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.edges import Edge
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.ir.index import Var


class Direction(enum.Enum):
    TO_PRODUCER = "producer"
    TO_CONSUMER = "consumer"
    TO_SIBLING = "sibling"


@dataclass(frozen=True)
class Hop:
    direction: Direction
    source: Domain
    target: Domain
    edge: Edge | None = None

    def match(self, position: int) -> int | None:
        """The target's position that matches the source's, if any does."""
        if self.edge is None:
            return position if self.source.loops == self.target.loops else None
        if self.direction is Direction.TO_PRODUCER:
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
        if hop.direction is Direction.TO_PRODUCER:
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
        yield Hop(Direction.TO_CONSUMER, source, edge.consumer, edge)
    for edge in schedule.edges_into(source):
        yield Hop(Direction.TO_PRODUCER, source, edge.producer, edge)
    siblings = source.siblings if isinstance(source, Stage) else [operation_of(schedule, source)]
    yield from (Hop(Direction.TO_SIBLING, source, sibling) for sibling in siblings)
