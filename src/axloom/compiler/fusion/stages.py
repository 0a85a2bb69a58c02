"""The stages of clustering in order, after CINN's. Each is a matcher and an action."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Protocol, TypeAlias, TypeVar

from axloom.compiler.fusion import profit, substitution
from axloom.compiler.fusion.factors import factor_axes
from axloom.compiler.fusion.long_reductions import split_long_reductions
from axloom.compiler.fusion.mapping import along_edges, along_input, has_offsets, with_halo
from axloom.compiler.fusion.patterns import Kind, Pattern, PatternGraph, connecting
from axloom.compiler.fusion.profit import Reason, Refusals, over_the_cap
from axloom.compiler.fusion.substitution import keeps_contractions, substituted
from axloom.hardware import Gpu, Target
from axloom.ir.axes import may_read_in_place
from axloom.ir.expr import Tensor, reads_in
from axloom.ir.graph import Graph, Map, Scan
from axloom.ir.index import hint
from axloom.ir.work import example_bytes

# Matchers say where a stage applies. They compose with `&`, `|` and `~`.
Pair: TypeAlias = tuple[int, int]
"""Two patterns, the earlier first: a producer and its consumer, or siblings."""
_Subject = TypeVar("_Subject")


@dataclass(frozen=True)
class Matcher(Generic[_Subject]):
    matches: Callable[[PatternGraph, _Subject], bool]

    def __and__(self, other: Matcher[_Subject]) -> Matcher[_Subject]:
        return Matcher(lambda graph, it: self.matches(graph, it) and other.matches(graph, it))

    def __or__(self, other: Matcher[_Subject]) -> Matcher[_Subject]:
        return Matcher(lambda graph, it: self.matches(graph, it) or other.matches(graph, it))

    def __invert__(self) -> Matcher[_Subject]:
        return Matcher(lambda graph, it: not self.matches(graph, it))


def kind(*kinds: Kind) -> Matcher[int]:
    return Matcher(lambda graph, number: graph.patterns[number].kind in kinds)


def first(matcher: Matcher[int]) -> Matcher[Pair]:
    return Matcher(lambda graph, pair: matcher.matches(graph, pair[0]))


def second(matcher: Matcher[int]) -> Matcher[Pair]:
    return Matcher(lambda graph, pair: matcher.matches(graph, pair[1]))


def both(matcher: Matcher[int]) -> Matcher[Pair]:
    return first(matcher) & second(matcher)


def either(matcher: Matcher[int]) -> Matcher[Pair]:
    return first(matcher) | second(matcher)


@Matcher
def is_output(graph: PatternGraph, number: int) -> bool:
    """It computes something that must exist in memory, whoever else reads it."""
    return any(result.strides is not None for result in graph.patterns[number].results)


@Matcher
def is_scan(graph: PatternGraph, number: int) -> bool:
    return any(isinstance(node, Scan) for node in graph.patterns[number].nodes)


@Matcher
def fans_out(graph: PatternGraph, number: int) -> bool:
    return len(graph.consumers[number]) > 1


@Matcher
def crosses_barrier(graph: PatternGraph, pair: Pair) -> bool:
    tensors = connecting(*map(graph.patterns.__getitem__, pair)) if graph.barriers else ()
    return any(tensor.storage in graph.barriers for tensor in tensors)


@Matcher
def reads_with_offsets(graph: PatternGraph, pair: Pair) -> bool:
    return has_offsets(*map(graph.patterns.__getitem__, pair))


# What a stage does where its matcher applies. Legality and profit are its arguments.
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


_trivial, _tree, _contraction = kind(Kind.TRIVIAL), kind(Kind.TREE), kind(Kind.CONTRACTION)
_streaming = kind(Kind.TRIVIAL, Kind.REDUCE, Kind.TREE, Kind.TREE_TRIVIAL, Kind.ANCHOR)
_tiled = kind(Kind.CONTRACTION, Kind.TILE)
_stencil = kind(Kind.STENCIL)

_anchor = MergeEdges(both(_streaming), Kind.ANCHOR, along_edges, profit.of_shared_loops)

SPLIT: Stage = Rewrite(lambda graph, target: factor_axes(split_long_reductions(graph, target)))

STAGES: tuple[tuple[str, Stage], ...] = (
    ("sink", Substitute(_trivial & ~is_output, substitution.beats_a_cached_copy)),
    ("split", SPLIT),
    ("lift", Relabel(kind(Kind.REDUCE) & ~fans_out, Kind.TREE)),
    (
        "grow",
        MergeEdges(both(_tree) & first(~is_output), Kind.TREE, along_edges, profit.of_shared_loops),
    ),
    (
        "contraction epilogue",
        MergeEdges(
            first(_contraction) & second(_trivial | _contraction),
            Kind.CONTRACTION,
            along_edges,
            profit.of_epilogue,
        ),
    ),
    (
        "tree epilogue",
        MergeEdges(
            first(_tree & ~is_output) & second(_trivial),
            Kind.TREE_TRIVIAL,
            along_edges,
            profit.of_shared_loops,
        ),
    ),
    (
        "scan epilogue",
        MergeEdges(
            first(is_scan) & second(_trivial), Kind.OPAQUE, along_edges, profit.of_shared_loops
        ),
    ),
    ("anchor", _anchor),
    ("recompute", Substitute(_trivial & ~is_output, substitution.beats_a_trip_to_memory)),
    ("anchor again", _anchor),
    (
        "tile",
        MergeEdges(
            either(_tiled) & both(_tiled | _streaming), Kind.TILE, along_edges, profit.of_tile
        ),
    ),
    (
        "stencil",
        MergeEdges(
            first(_streaming & ~is_output & ~fans_out)
            & (second(_stencil) | second(_streaming) & reads_with_offsets),
            Kind.STENCIL,
            with_halo,
            profit.of_halo,
            backwards=True,
        ),
    ),
    ("horizontal", MergeSiblings(both(_streaming), Kind.ANCHOR, profit.of_shared_loops)),
    (
        "sibling contractions",
        MergeSiblings(both(_contraction), Kind.CONTRACTION, profit.of_epilogue),
    ),
)
_FOR_CACHES = ("tile", "stencil")
"""A GPU's block has no room for their tiles of whole rows."""


def stages_for(target: Target) -> list[tuple[str, Stage]]:
    left_out = _FOR_CACHES if isinstance(target, Gpu) else ()
    return [(name, stage) for name, stage in STAGES if name not in left_out]
