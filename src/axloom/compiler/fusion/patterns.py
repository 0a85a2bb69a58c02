"""Patterns: the groups of operations that clustering grows."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from axloom.ir.axes import is_injective, real_axes
from axloom.ir.contraction import tiled_contraction
from axloom.ir.expr import Tensor
from axloom.ir.graph import (
    Compute,
    Graph,
    Map,
    Node,
    Scan,
    Scatter,
    Sealed,
    in_place_writes,
    outside_inputs,
)
from axloom.ir.index import Var, hint
from axloom.ir.work import example_work, instructions

SharedLoop: TypeAlias = Mapping[Compute, Var]
"""One loop around a whole pattern: for each operation, which of its axes that loop is."""
Window: TypeAlias = tuple[int, int]
"""The least and the greatest offset from a loop's position."""


class Kind(enum.Enum):
    TRIVIAL = "trivial"
    """One map: elementwise, a view, a concatenation, a gather."""
    REDUCE = "reduce"
    TREE = "tree"
    """Reductions that feed one root reduction."""
    TREE_TRIVIAL = "tree+trivial"
    ANCHOR = "anchor"
    """Maps and reductions in one loop nest, with any number of outputs."""
    CONTRACTION = "contraction"
    """A matmul or convolution, or siblings that share a factor, with epilogues."""
    TILE = "tile"
    """Contractions and reductions that follow each other through a tile of rows."""
    STENCIL = "stencil"
    OPAQUE = "opaque"
    """An external call, a scheduled kernel, a scatter, or a scan with its epilogue."""


@dataclass(frozen=True)
class Halo:
    """A loop that a stencil's producers share only by computing more than their own slice."""

    loop: SharedLoop
    windows: Mapping[Compute, Window]
    """For each of those producers, the positions that one iteration needs."""


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: Kind
    nodes: tuple[Compute, ...]
    """In dependency order. Empty for a sealed node."""
    loops: tuple[SharedLoop, ...] = ()
    work: int = 0
    volume: int = 0
    """The most elements that one of its operations streams. Like `work`, at the example sizes."""
    instructions: int = 0
    """For one element of each operation: a measure of its code."""
    contractions: tuple[Compute, ...] = ()
    halo: Halo | None = None
    sealed: Sealed | None = None

    @staticmethod
    def of(node: Node) -> Pattern:
        if isinstance(node, Sealed):
            return Pattern(Kind.OPAQUE, (), sealed=node)
        assert isinstance(node, Compute)
        loops: tuple[SharedLoop, ...] = tuple({node: axis} for axis in real_axes(node.axes))
        kind, volume = Kind.OPAQUE, node.iterations
        if isinstance(node, Scan):
            loops = tuple(loop for loop in loops if loop[node] is not node.axes[node.dim])
        elif isinstance(node, Scatter):
            loops = ()
        elif tiled_contraction(node):
            kind, volume = Kind.CONTRACTION, node.result.size
        else:
            kind = Kind.TRIVIAL if isinstance(node, Map) else Kind.REDUCE
        sizes = example_work(node), hint(volume), instructions(node.expressions)
        return Pattern(kind, (node,), loops, *sizes, (node,) if kind is Kind.CONTRACTION else ())

    @property
    def members(self) -> tuple[Compute | Sealed, ...]:
        return (self.sealed,) if self.sealed else self.nodes

    @cached_property
    def producers(self) -> dict[Tensor, Compute]:
        return {result: node for node in self.nodes for result in node.results}

    @cached_property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(result for node in self.members for result in node.results)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.sealed.inputs if self.sealed else outside_inputs(self.nodes)

    @cached_property
    def readers(self) -> dict[Tensor, list[Compute | Sealed]]:
        """By storage, since a sealed node knows a tensor under its first shape."""
        readers: dict[Tensor, list[Compute | Sealed]] = {}
        for node in self.members:
            for tensor in node.inputs:
                readers.setdefault(tensor.storage, []).append(node)
        return readers

    @cached_property
    def write(self) -> Scatter | None:
        """The in-place scatter that it is, if it is one."""
        return next(iter(in_place_writes(self.nodes)), None)

    @property
    def is_ordered(self) -> bool:
        """Whether it may have to run on one thread, an element at a time."""
        if self.write:
            return not is_injective(self.write.destination, self.write.over)
        return self.kind is Kind.OPAQUE

    def shared_axes(self, node: Compute) -> set[Var]:
        return {loop[node] for loop in self.loops}

    def joined(self, later: Pattern, loops: tuple[SharedLoop, ...]) -> Pattern:
        return Pattern(
            self.kind,
            self.nodes + later.nodes,
            loops,
            self.work + later.work,
            max(self.volume, later.volume),
            self.instructions + later.instructions,
            self.contractions + later.contractions,
        )

    def with_nodes(self, new: Mapping[Compute, Compute]) -> Pattern:
        """With only the operations in `new`, each replaced by one that has the same loops."""
        first, *others = (Pattern.of(new[node]) for node in self.nodes if node in new)
        if not others:
            return first
        loops = tuple({new[node]: loop[node] for node in new} for loop in self.loops)
        for other in others:
            first = first.joined(other, loops)
        lost_contractions = self.contractions and not first.contractions
        return replace(first, kind=Kind.ANCHOR if lost_contractions else self.kind)


def connecting(producer: Pattern, consumer: Pattern) -> list[Tensor]:
    return [tensor for tensor in producer.results if tensor.storage in consumer.readers]


# The graph of patterns, kept in dependency order as they merge.
_LONGEST_SEARCH = 256
"""Bounds the cycle guard's time. With this many patterns on both sides, a path is likely."""


@dataclass(frozen=True)
class Placement:
    """Where a merged pattern goes: it and some others take the place of one of its halves."""

    at: int
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class PatternGraph:
    """A pattern is known by the position of one of its nodes.

    `rank` is a topological order that each merge repairs locally, so the cycle guard only
    searches between the two patterns.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self.barriers = graph, graph.barriers
        self.patterns = {number: Pattern.of(node) for number, node in enumerate(graph.nodes)}
        self.rank: dict[int, tuple[int, ...]] = {number: (number,) for number in self.patterns}
        self._merged_into: dict[int, int] = {}
        self._moves = itertools.count(1)
        self._link_all()

    def as_graph(self) -> Graph:
        nodes = (node for number in self.in_order() for node in self.patterns[number].members)
        return replace(self._graph, nodes=tuple(nodes))

    def find(self, number: int) -> int:
        """The pattern that now holds what `number` held."""
        while number in self._merged_into:
            number = self._merged_into[number]
        return number

    def in_order(self) -> list[int]:
        return sorted(self.patterns, key=self.rank.__getitem__)

    def placement(self, first: int, second: int) -> Placement | None:
        """The cycle guard: None if `first`, the earlier, may reach `second` through a third.

        It searches from both ends in turn, and the side that runs out first is the one to move.
        """
        sides = (first, second, self.consumers), (second, first, self.producers)
        searches = [self._between(*side) for side in sides]
        found: tuple[list[int], list[int]] = [], []
        for side in (0, 1) * _LONGEST_SEARCH:
            number = next(searches[side], None)
            if number is None:
                moved = tuple(sorted(found[side], key=self.rank.__getitem__))
                return Placement(first, before=moved) if side else Placement(second, after=moved)
            _, goal, neighbours = sides[side]
            if goal in neighbours[number]:
                break
            found[side].append(number)
        return None

    def merge(self, first: int, second: int, merged: Pattern, placement: Placement) -> None:
        """Replace both by `merged`, known as `first`."""
        # These ranks sort right after the old one, ahead of any that were made from it earlier.
        rank, move = self.rank[placement.at], -next(self._moves)
        for position, number in enumerate((*placement.before, first, *placement.after)):
            self.rank[number] = (*rank, move, position) if position else rank
        producers, consumers = self._remove(second)
        for consumer in consumers:
            self._link(first, consumer)
        for producer in producers:
            self._link(producer, first)
        self.patterns[first], self._merged_into[second] = merged, first

    def dissolve(self, number: int) -> None:
        """Remove a pattern that its consumers now compute for themselves."""
        for producer, consumer in itertools.product(*self._remove(number)):
            self._link(producer, consumer)

    def prune(self) -> None:
        """Drop what nothing reads any more, as when a substitution decides a choice by position."""
        wanted = {tensor.storage for tensor in self._graph.needed}
        for number in reversed(self.in_order()):
            pattern, live = self.patterns[number], {}
            wanted.update(pattern.readers if pattern.sealed else ())
            for node in reversed(pattern.nodes):
                if any(result.storage in wanted for result in node.results):
                    wanted.update(tensor.storage for tensor in node.inputs)
                    live[node] = node
            if pattern.nodes and not live:
                self._remove(number)
            elif len(live) < len(pattern.nodes):
                self.patterns[number] = pattern.with_nodes(live)
        self._link_all()

    def _link_all(self) -> None:
        self.consumers: dict[int, set[int]] = {number: set() for number in self.patterns}
        self.producers: dict[int, set[int]] = {number: set() for number in self.patterns}
        source = {t.storage: n for n, pattern in self.patterns.items() for t in pattern.results}
        self.overwriter = {p.write.base: n for n, p in self.patterns.items() if p.write}
        """The in-place scatter that ends a tensor's life, and so follows all its readers."""
        last_sealed: list[int] = []
        for number in self.in_order():
            pattern = self.patterns[number]
            before = [source[storage] for storage in pattern.readers if storage in source]
            if pattern.sealed:
                before, last_sealed = before + last_sealed, [number]
            # A host call may still read an argument through a view that an earlier one has made.
            for producer in before + (last_sealed if pattern.write else []):
                self._link(producer, number)
            for storage in self.overwriter.keys() & pattern.readers.keys():
                self._link(number, self.overwriter[storage])

    def _remove(self, number: int) -> tuple[set[int], set[int]]:
        producers, consumers = self.producers.pop(number), self.consumers.pop(number)
        for producer in producers:
            self.consumers[producer].remove(number)
        for consumer in consumers:
            self.producers[consumer].remove(number)
        del self.patterns[number], self.rank[number]
        return producers, consumers

    def _link(self, producer: int, consumer: int) -> None:
        if producer != consumer:
            self.consumers[producer].add(consumer)
            self.producers[consumer].add(producer)

    def _between(self, start: int, goal: int, neighbours: Mapping[int, set[int]]) -> Iterator[int]:
        """The patterns that `start` reaches among those ranked between the two."""
        low, high = sorted((self.rank[start], self.rank[goal]))
        seen, frontier = set[int](), [start]
        while frontier:
            for number in neighbours[frontier.pop()]:
                if number not in seen and low < self.rank[number] < high:
                    seen.add(number)
                    frontier.append(number)
                    yield number
