"""What a stage does where its matcher applies. Legality and profit are its arguments."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol, TypeAlias

from axloom.compiler.fusion.mapping import along_input
from axloom.compiler.fusion.matchers import Matcher, Pair, crosses_barrier
from axloom.compiler.fusion.pattern_graph import PatternGraph
from axloom.compiler.fusion.patterns import Kind, Pattern, connecting
from axloom.compiler.fusion.profit import over_the_cap
from axloom.compiler.fusion.reasons import Reason, Refusals
from axloom.compiler.fusion.substitution import keeps_contractions, substituted
from axloom.hardware import Target
from axloom.ir.expr import Tensor, reads_in
from axloom.ir.graph import Graph, Map
from axloom.ir.index import hint
from axloom.ir.regions import may_read_in_place
from axloom.ir.work import example_bytes

LoopMapping: TypeAlias = Callable[[Pattern, Pattern], Pattern | None]
"""The two patterns as one, with the loops that they can share."""
Profit: TypeAlias = Callable[[Pattern, tuple[Pattern, Pattern], Target], Reason | None]
"""From a merged pattern and its halves, why they should stay apart."""

_SIBLING_WINDOW = 8
"""How many earlier readers of a tensor each reader is tried with; keeps the stage linear."""


class Stage(Protocol):
    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph: ...


@dataclass(frozen=True)
class Rewrite:
    """Change the operations themselves, before any have been grouped."""

    change: Callable[[Graph, Target], Graph]

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        changed = PatternGraph(self.change(graph.as_graph(), target))
        changed.prune()
        return changed


@dataclass(frozen=True)
class Relabel:
    matcher: Matcher[int]
    kind: Kind

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        for number, pattern in graph.patterns.items():
            if self.matcher.matches(graph, number):
                graph.patterns[number] = replace(pattern, kind=self.kind)
        return graph


@dataclass(frozen=True)
class Substitute:
    """Copy a map into all its consumers, and delete it."""

    matcher: Matcher[int]
    pays: Callable[[Map, Sequence[Pattern], Sequence[Pattern], Target], bool]
    """From the map, its consumers, and the producers that it alone reads."""

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        # A lone operation is rewritten once, when its turn comes, however many maps it takes in.
        waiting: dict[int, list[Map]] = defaultdict(list)
        for number in graph.in_order():
            if number in waiting:
                graph.patterns[number] = substituted(graph.patterns[number], waiting.pop(number))
            if not self.matcher.matches(graph, number):
                continue
            pattern = graph.patterns[number]
            (node,) = pattern.nodes
            assert isinstance(node, Map)
            readers = {n for n in graph.consumers[number] if connecting(pattern, graph.patterns[n])}
            consumers = [graph.patterns[n] for n in readers]
            own = [
                graph.patterns[n] for n in graph.producers[number] if len(graph.consumers[n]) < 2
            ]
            if not self.pays(node, consumers, own, target) or _reads_too_late(graph, node, readers):
                continue
            groups = {
                n: substituted(graph.patterns[n], [node])
                for n in readers
                if len(graph.patterns[n].nodes) > 1
            }
            if all(keeps_contractions(graph.patterns[n], group) for n, group in groups.items()):
                graph.patterns.update(groups)
                for consumer in readers.difference(groups):
                    waiting[consumer].append(node)
                graph.dissolve(number)
        graph.prune()
        return graph


def _reads_too_late(graph: PatternGraph, node: Map, readers: Iterable[int]) -> bool:
    """Whether a copy of `node` in one of `readers` might read an argument's overwritten values."""
    for old in graph.overwriter.keys() & node.inputs:
        last = graph.overwriter[old]
        for reader in readers:
            if graph.rank[reader] > graph.rank[last]:
                return True
            if reader == last:
                write = substituted(graph.patterns[last], [node]).write
                assert write is not None
                reads = (r for r in reads_in(write.expressions[1:]) if r.tensor is old)
                if not all(may_read_in_place(write, read) for read in reads):
                    return True
    return False


@dataclass(frozen=True)
class MergeEdges:
    """Merge producers with consumers until none will, those that save the most bytes first."""

    matcher: Matcher[Pair]
    kind: Kind
    mapping: LoopMapping
    profit: Profit
    backwards: bool = False
    """Go from the last consumer to the first instead, where a merged pattern takes no consumer."""

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        matcher = self.matcher & ~crosses_barrier
        merging = _Merging(self.kind, self.mapping, self.profit)
        queue: list[tuple[object, Pair]] = []
        untried: set[Pair] = set()

        def offer(pairs: Iterable[Pair]) -> None:
            for pair in pairs:
                if matcher.matches(graph, pair):
                    untried.add(pair)
                    heapq.heappush(queue, (self._priority(graph, pair), pair))

        offer((p, c) for p, consumers in graph.consumers.items() for c in consumers)
        while queue:
            _, pair = heapq.heappop(queue)
            if pair not in untried or not all(number in graph.patterns for number in pair):
                continue
            untried.remove(pair)
            if matcher.matches(graph, pair) and merging.merge(graph, pair, target, refusals):
                offer((producer, pair[0]) for producer in graph.producers[pair[0]])
                offer((pair[0], consumer) for consumer in graph.consumers[pair[0]])
        return graph

    def _priority(self, graph: PatternGraph, pair: Pair) -> int:
        if self.backwards:
            return -graph.rank[pair[1]][0]
        return -sum(map(example_bytes, connecting(*map(graph.patterns.__getitem__, pair))))


@dataclass(frozen=True)
class MergeSiblings:
    """Merge patterns that do not read each other but stream one tensor, to share that read."""

    matcher: Matcher[Pair]
    kind: Kind
    profit: Profit

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        readers: dict[Tensor, list[int]] = defaultdict(list)
        for number in graph.in_order():
            if self.matcher.matches(graph, (number, number)):
                for tensor in _streamed(graph.patterns[number]):
                    readers[tensor].append(number)
        for tensor in sorted(readers, key=lambda tensor: -example_bytes(tensor)):
            numbers = readers[tensor]
            merging = _Merging(self.kind, partial(along_input, tensor=tensor), self.profit)
            for position, number in enumerate(numbers):
                for other in numbers[max(position - _SIBLING_WINDOW, 0) : position]:
                    one, two = sorted(map(graph.find, (other, number)), key=graph.rank.__getitem__)
                    if one != two and two not in graph.consumers[one]:
                        merging.merge(graph, (one, two), target, refusals)
        return graph


def _streamed(pattern: Pattern) -> Iterable[Tensor]:
    """The inputs that a sibling would gain by sharing."""
    if pattern.contractions:
        return pattern.contractions[0].inputs
    # Not a single element: a learning rate would tie all of an optimiser's tensors together.
    return (t for t in pattern.inputs if t.size != 1 and 2 * hint(t.size) >= pattern.volume)


@dataclass(frozen=True)
class _Merging:
    kind: Kind
    mapping: LoopMapping
    profit: Profit

    def merge(self, graph: PatternGraph, pair: Pair, target: Target, refusals: Refusals) -> bool:
        halves = graph.patterns[pair[0]], graph.patterns[pair[1]]
        reason = over_the_cap(halves, target)
        if reason is None:
            merged = self.mapping(*halves)
            reason = self.profit(merged, halves, target) if merged else Reason.FEW_LOOPS
            if merged and reason is None and (placement := graph.placement(*pair)):
                graph.merge(*pair, replace(merged, kind=self.kind), placement)
                return True
        refusals.add(pair, halves, reason or Reason.CYCLE)
        return False
