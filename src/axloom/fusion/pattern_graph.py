"""The graph of patterns, kept in dependency order as they merge."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from axloom.fusion.patterns import Pattern
from axloom.ir.graph import External, Node


class PatternGraph:
    """A pattern is known by the position of one of its nodes.

    `rank` is a topological order that each merge repairs locally (Pearce and Kelly's method), so
    the cycle guard only searches between the two patterns.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.patterns = {number: Pattern.of(node) for number, node in enumerate(nodes)}
        self.rank = {number: number for number in self.patterns}
        self.consumers: dict[int, set[int]] = {number: set() for number in self.patterns}
        self.producers: dict[int, set[int]] = {number: set() for number in self.patterns}
        self._merged_into: dict[int, int] = {}
        source = {t.storage: number for number, node in enumerate(nodes) for t in node.results}
        last_external: list[int] = []
        for number, node in enumerate(nodes):
            before = [source[t.storage] for t in node.inputs if t.storage in source]
            if isinstance(node, External):
                before, last_external = before + last_external, [number]
            for producer in before:
                self._link(producer, number)

    def find(self, number: int) -> int:
        """The pattern that now holds what `number` held."""
        while number in self._merged_into:
            number = self._merged_into[number]
        return number

    def in_order(self) -> list[int]:
        return sorted(self.patterns, key=self.rank.__getitem__)

    def makes_cycle(self, first: int, second: int) -> bool:
        """Whether `first`, the earlier, reaches `second` through a third pattern."""
        return not self.producers[second].isdisjoint(self._between(first, second)[0])

    def merge(self, first: int, second: int, merged: Pattern) -> None:
        """Replace both by `merged`, known as `first`."""
        after, before = self._between(first, second)
        ranks = sorted(self.rank[number] for number in (first, second, *after, *before))
        # One rank is spare. What must come first only moves down, and the rest only up.
        self.rank.update(zip((*before, first), ranks))
        self.rank.update(zip(reversed(after), reversed(ranks)))
        for consumer in self.consumers.pop(second):
            self.producers[consumer].remove(second)
            self._link(first, consumer)
        for producer in self.producers.pop(second):
            self.consumers[producer].remove(second)
            self._link(producer, first)
        del self.patterns[second], self.rank[second]
        self.patterns[first], self._merged_into[second] = merged, first

    def _link(self, producer: int, consumer: int) -> None:
        if producer != consumer:
            self.consumers[producer].add(consumer)
            self.producers[consumer].add(producer)

    def _between(self, first: int, second: int) -> tuple[list[int], list[int]]:
        """Of the patterns ranked between the two: those after `first`, those before `second`."""
        low, high = self.rank[first], self.rank[second]

        def reachable(start: int, neighbours: Callable[[int], set[int]]) -> list[int]:
            found: set[int] = set()
            frontier = [start]
            while frontier:
                new = {n for n in neighbours(frontier.pop()) if low < self.rank[n] < high} - found
                found |= new
                frontier += new
            return sorted(found, key=self.rank.__getitem__)

        return (
            reachable(first, self.consumers.__getitem__),
            reachable(second, self.producers.__getitem__),
        )
