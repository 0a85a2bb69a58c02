"""A *pattern* is a group of operations that will share a loop nest, as in Paddle's CINN.

Each operation starts as a pattern of its own, and the stages in `stages.py` merge them. The graph
of patterns stays acyclic and topologically sorted as they merge.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from axloom import costs
from axloom.ir.axes import is_injective, real_axes
from axloom.ir.contraction import tiled_contraction
from axloom.ir.expr import Tensor
from axloom.ir.graph import (
    AlongRows,
    Compute,
    Graph,
    Map,
    Node,
    Scatter,
    Sealed,
    Sort,
    in_place_writes,
    outside_inputs,
)
from axloom.ir.index import Var, hint
from axloom.ir.work import example_work, instructions

SharedLoop: TypeAlias = Mapping[Compute, Var]
"""A loop around a whole pattern, given as the axis that it is in each operation."""
Offsets: TypeAlias = tuple[int, int]
"""The least and the greatest offset from the value of a loop variable."""


class Kind(enum.Enum):
    TRIVIAL = "trivial"
    """A single map: an elementwise operation, a view, a concatenation or a gather."""
    REDUCE = "reduce"
    TREE = "tree"
    """Reductions that feed one root reduction."""
    TREE_TRIVIAL = "tree+trivial"
    ANCHOR = "anchor"
    """Maps and reductions in one loop nest, with any number of outputs. The name is CINN's."""
    CONTRACTION = "contraction"
    """A matmul or convolution, or siblings that share a factor, with epilogues."""
    TILE = "tile"
    """Contractions and reductions that run one after another on each tile of rows."""
    STENCIL = "stencil"
    SORT = "sort"
    """Sorts, with the maps and reductions that share their rows."""
    OPAQUE = "opaque"
    """An external call, a scheduled kernel, a scatter, or a scan with its epilogue."""


@dataclass(frozen=True)
class Halo:
    """A loop that a stencil reads at offsets, so that its producers must compute extra rows."""

    loop: SharedLoop
    windows: Mapping[Compute, Offsets]
    """For each of those producers, the rows that one iteration of the loop needs."""


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: Kind
    nodes: tuple[Compute, ...]
    """In dependency order. Empty for a sealed node."""
    loops: tuple[SharedLoop, ...] = ()
    work: int = 0
    volume: int = 0
    """The most elements that one of its operations visits. Like `work`, at the example sizes."""
    instructions: int = 0
    """The size of its code: the instructions for one element of each operation."""
    contractions: tuple[Compute, ...] = ()
    halo: Halo | None = None
    sealed: Sealed | None = None

    @staticmethod
    def of(node: Node) -> Pattern:
        if not isinstance(node, Compute):
            return Pattern(Kind.OPAQUE, (), sealed=node)
        loops: tuple[SharedLoop, ...] = tuple({node: axis} for axis in real_axes(node.axes))
        kind, volume = Kind.OPAQUE, node.iterations
        if isinstance(node, AlongRows):
            loops = tuple(loop for loop in loops if loop[node] in node.batch)
            kind = Kind.SORT if isinstance(node, Sort) else kind
        elif isinstance(node, Scatter):
            loops = ()
        elif tiled_contraction(node):
            kind, volume = Kind.CONTRACTION, node.result.size
        else:
            kind = Kind.TRIVIAL if isinstance(node, Map) else Kind.REDUCE
        sizes = example_work(node), hint(volume), instructions(node.expressions)
        return Pattern(kind, (node,), loops, *sizes, (node,) if kind is Kind.CONTRACTION else ())

    @property
    def members(self) -> tuple[Node, ...]:
        return (self.sealed,) if self.sealed else self.nodes

    @cached_property
    def producers(self) -> dict[Tensor, Compute]:
        return {result: node for node in self.nodes for result in node.results}

    @cached_property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(result for node in self.members for result in node.results)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return outside_inputs(self.members)

    @cached_property
    def readers(self) -> dict[Tensor, list[Node]]:
        """Keyed by storage, because a sealed node still reads a tensor in its unsplit shape."""
        readers: dict[Tensor, list[Node]] = {}
        for node in self.members:
            for tensor in node.inputs:
                readers.setdefault(tensor.storage, []).append(node)
        return readers

    @cached_property
    def write(self) -> Scatter | None:
        """The pattern's in-place scatter, if it has one. Nothing merges with such a scatter."""
        return next(iter(in_place_writes(self.nodes)), None)

    @property
    def is_output(self) -> bool:
        """Whether it computes a tensor that must exist in memory, whoever reads it."""
        return any(result.strides is not None for result in self.results)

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
        """Keep only the operations in `new`, and replace each by one that has the same loops."""
        first, *others = (Pattern.of(new[node]) for node in self.nodes if node in new)
        if not others:
            return first
        loops = tuple({new[node]: loop[node] for node in new} for loop in self.loops)
        for other in others:
            first = first.joined(other, loops)
        lost_contractions = self.contractions and not first.contractions
        return replace(first, kind=Kind.ANCHOR if lost_contractions else self.kind)


def connecting(producer: Pattern, consumer: Pattern) -> list[Tensor]:
    """The results of `producer` that `consumer` reads."""
    return [tensor for tensor in producer.results if tensor.storage in consumer.readers]


@dataclass(frozen=True)
class Insertion:
    """Where a merged pattern goes in the order: at pattern `at`, with others moved around it."""

    at: int
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


class PatternGraph:
    """The patterns and their dependences. A pattern's number is the position of one of its nodes.

    `rank` gives a topological order. Each merge repairs it locally, so that the search for a cycle
    only has to look between the two patterns.
    """

    def __init__(self, graph: Graph, known: Iterable[Pattern] = ()) -> None:
        """`known` are patterns of single nodes, which need not be analysed again."""
        alone = {pattern.members[0]: pattern for pattern in known}
        self._graph, self.barriers = graph, graph.barriers
        self.patterns = {
            n: alone.get(node) or Pattern.of(node) for n, node in enumerate(graph.nodes)
        }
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

    def runs(self, number: int) -> int:
        """How many times a call runs the pattern."""
        return self._graph.sections[self.section[number]].runs if self._graph.sections else 1

    def crosses_barrier(self, pair: tuple[int, int]) -> bool:
        tensors = connecting(*map(self.patterns.__getitem__, pair)) if self.barriers else ()
        return any(tensor.storage in self.barriers for tensor in tensors)

    def placement(self, first: int, second: int) -> Insertion | None:
        """Where to put the two as one, or None if the earlier may reach the later through a third.

        The search runs from both ends in turn. The patterns found by the side that finishes first
        are the ones that must move.
        """
        sides = (first, second, self.consumers), (second, first, self.producers)
        searches = [self._between(*side) for side in sides]
        found: tuple[list[int], list[int]] = [], []
        for side in (0, 1) * costs.CYCLE_SEARCH:
            number = next(searches[side], None)
            if number is None:
                moved = tuple(sorted(found[side], key=self.rank.__getitem__))
                return Insertion(first, before=moved) if side else Insertion(second, after=moved)
            _, goal, neighbours = sides[side]
            if goal in neighbours[number]:
                break
            found[side].append(number)
        return None

    def merge(self, first: int, second: int, merged: Pattern, placement: Insertion) -> None:
        """Replace both patterns by `merged`, which takes the number `first`."""
        # The new ranks sort right after the old one, ahead of any derived from it earlier.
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
        """Remove dead operations. A substitution leaves some when it resolves a `When`."""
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
        """For a tensor, the in-place scatter that overwrites it and must follow its readers."""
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
        self.section: dict[int, int] = defaultdict(int)
        """For each pattern, its number among the graph's sections."""
        known = {t: n for n, each in enumerate(self._graph.sections) for t in each.inputs}
        for number in self.in_order() if known else ():
            own = (known.get(storage, 0) for storage in self.patterns[number].readers)
            earlier = (self.section[producer] for producer in self.producers[number])
            self.section[number] = max([0, *own, *earlier])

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
