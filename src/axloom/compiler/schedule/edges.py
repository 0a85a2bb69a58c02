"""An edge from a producer to a consumer: which roots pair, and which positions match.

    e: [io, ii, j]                  Position 2 of `e` matches position 3 of `y`, whose loop `q`
    y: [io, q, ii, jo, ji]          has no counterpart and is skipped. Position 3 matches none.

Tied loops share a variable, so a pair of roots is one root that both sides have.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom.compiler.schedule.axes import restricted, roots, sources
from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.stage import Stage
from axloom.ir.axes import ties
from axloom.ir.expr import lookups_in
from axloom.ir.index import Var, variables_of


@dataclass(frozen=True, eq=False)
class Edge:
    producer: Domain
    consumer: Stage

    @cached_property
    def tied(self) -> frozenset[Var]:
        """The producer's axes of which one iteration of the consumer reads just its own slice."""
        producer, node = self.producer, self.consumer.node
        found = [ties(node, tensor) for tensor in producer.results if tensor in node.reads_of]
        return frozenset(
            dim
            for number, dim in enumerate(producer.dims)
            if all(each.get(number) is dim for each in found) and not producer.carries(dim)
        )

    @cached_property
    def paired(self) -> frozenset[Var]:
        expanded = self.producer.broadcasts - self.producer.trivial
        return self.tied | expanded.intersection(self.consumer.roots) - self._mentioned

    @cached_property
    def moved_by(self) -> dict[Var, frozenset[Var]]:
        """For each axis of the producer, the consumer's roots that decide where it is read."""
        moved: dict[Var, frozenset[Var]] = dict.fromkeys(self.producer.dims, frozenset())
        for tensor in self.producer.results:
            for read in self.consumer.node.reads_of.get(tensor, ()):
                for dim, index in zip(self.producer.dims, read.at):
                    if not any(lookups_in([index])):
                        moved[dim] |= {root for v in variables_of(index) for root in roots(v)}
        return moved

    def shares(self, axis: Var) -> bool:
        """Whether one iteration of the producer's `axis` makes all that the same one reads."""
        producer = self.producer
        return not producer.carries(axis) and sources(axis, producer.dims) <= self.tied

    def toward_consumer(self, position: int) -> int | None:
        """The consumer's position that matches the producer's, if any does."""
        return _match(self._producer_keys(position, True), self._consumer_keys())

    def toward_producer(self, position: int) -> int | None:
        return _match(self._consumer_keys()[:position], self._producer_keys(None, False))

    def repeats(self, position: int) -> list[Var]:
        """The consumer's loops, of its first `position`, that the producer is repeated in."""
        real = self.consumer.real_roots
        return [
            loop
            for axis in self.consumer.loops[:position]
            if (loop := restricted(axis, real)) and restricted(axis, self.tied) is not loop
        ]

    @cached_property
    def _mentioned(self) -> frozenset[Var]:
        reads = (r for t in self.producer.results for r in self.consumer.node.reads_of.get(t, ()))
        return frozenset().union(*(read.variables for read in reads))

    def _consumer_keys(self) -> list[object]:
        return [restricted(axis, self.paired) for axis in self.consumer.loops]

    def _producer_keys(self, count: int | None, skip_reductions: bool) -> list[object]:
        """None for a loop to skip, and a key equal to no other for one that has no counterpart."""
        producer = self.producer
        return [
            (None if skip_reductions else object())
            if producer.carries(axis) or producer.trivial.issuperset(roots(axis))
            else (restricted(axis, self.paired) if self.shares(axis) else object())
            for axis in producer.loops[:count]
        ]


def _match(own: Sequence[object], far: Sequence[object]) -> int | None:
    count = 0
    for key in filter(None, own):
        while count < len(far) and far[count] is None:
            count += 1
        if count == len(far) or far[count] is not key:
            return None
        count += 1
    return count
