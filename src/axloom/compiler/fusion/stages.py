"""The stages of clustering, after those of Paddle's CINN. `STAGES` lists them in order.

A stage is a matcher, which says where it applies, and an action. A merging action takes a loop
mapping (`mapping.py`) and a cost rule (`profit.py`) as its arguments.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, Protocol, TypeAlias, TypeVar

from axloom import costs
from axloom.compiler.fusion import profit, sinking
from axloom.compiler.fusion.factoring import factor_axes
from axloom.compiler.fusion.long_sorts import split_long_sorts
from axloom.compiler.fusion.mapping import (
    along_edges,
    along_input,
    has_offsets,
    sums_last_axis,
    with_halo,
)
from axloom.compiler.fusion.patterns import Kind, Pattern, PatternGraph, connecting
from axloom.compiler.fusion.profit import Reason, Refusals
from axloom.compiler.fusion.splitting import split_long_reductions
from axloom.hardware import Gpu, Target
from axloom.ir.axes import element_at, has_key_chunks, may_read_in_place
from axloom.ir.contraction import tiled_factors
from axloom.ir.expr import Expr, Read, Tensor, example_bytes, reads_in
from axloom.ir.graph import Graph, Map, Scan, joined_origins
from axloom.ir.index import hint
from axloom.ir.rewrite import Rewriter

Pair: TypeAlias = tuple[int, int]
"""Two patterns, the earlier first: a producer and its consumer, or siblings."""
LoopMapping: TypeAlias = Callable[[Pattern, Pattern], Pattern | None]
"""Joins two patterns into one, with the loops that they can share."""
CostRule: TypeAlias = Callable[[Pattern, Sequence[Pattern], Target], Reason | None]
"""Given a merged pattern and its two halves, says why they should stay apart."""
_Subject = TypeVar("_Subject")


@dataclass(frozen=True)
class Matcher(Generic[_Subject]):
    """A predicate on a pattern's number or on a pair. Matchers compose with `&`, `|` and `~`."""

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


is_output: Matcher[int] = Matcher(lambda graph, number: graph.patterns[number].is_output)
fans_out: Matcher[int] = Matcher(lambda graph, number: len(graph.consumers[number]) > 1)
crosses_barrier = Matcher(PatternGraph.crosses_barrier)
is_scan: Matcher[int] = Matcher(
    lambda graph, number: any(isinstance(node, Scan) for node in graph.patterns[number].nodes)
)
in_key_chunks: Matcher[int] = Matcher(
    lambda graph, number: any(map(has_key_chunks, graph.patterns[number].nodes[:1]))
)
reads_with_offsets: Matcher[Pair] = Matcher(
    lambda graph, pair: has_offsets(graph.patterns[pair[0]], graph.patterns[pair[1]])
)
sums_along_rows: Matcher[Pair] = Matcher(
    lambda graph, pair: sums_last_axis(graph.patterns[pair[0]], graph.patterns[pair[1]])
)


class FusionStage(Protocol):
    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph: ...


@dataclass(frozen=True)
class Rewrite:
    """Change the operations themselves, before any have been grouped."""

    change: Callable[[Graph, Target], Graph]

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        changed = PatternGraph(self.change(graph.as_graph(), target), graph.patterns.values())
        changed.prune()
        return changed


@dataclass(frozen=True)
class InTurn:
    steps: Sequence[FusionStage]

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        for step in self.steps:
            graph = step.run(graph, target, refusals)
        return graph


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
    """Substitute a map into all its consumers, and delete it.

        e[i, j] = exp(x[i, j])
        s[i] = sum over j of e[i, j]     =>     s[i] = sum over j of exp(x[i, j])

    Each copy does the same arithmetic in the same order, so results keep their bits.
    """

    matcher: Matcher[int]
    pays: Callable[[Map, Sequence[Pattern], Sequence[Pattern], Target], bool]
    """Decides from the map, its consumers, and the producers that it alone reads."""

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        # A single-node consumer is rewritten only when its turn comes, with all its maps at once.
        waiting: dict[int, list[Map]] = defaultdict(list)
        for number in graph.in_order():
            if number in waiting:
                graph.patterns[number] = _substituted(graph.patterns[number], waiting.pop(number))
            if not self.matcher.matches(graph, number):
                continue
            pattern = graph.patterns[number]
            (node,) = pattern.nodes
            assert isinstance(node, Map)
            readers = {n for n in graph.consumers[number] if connecting(pattern, graph.patterns[n])}
            consumers = [graph.patterns[n] for n in readers]
            unshared = (n for n in graph.producers[number] if len(graph.consumers[n]) < 2)
            own = [graph.patterns[n] for n in unshared]
            times = (
                graph.runs(n) if graph.section[n] > graph.section[number] else 1 for n in readers
            )
            copies = [each for each, count in zip(consumers, times) for _ in range(count)]
            if not self.pays(node, copies, own, target) or _reads_too_late(graph, node, readers):
                continue
            groups = {n: old for n, old in zip(readers, consumers) if len(old.nodes) > 1}
            changed = {n: _substituted(old, [node]) for n, old in groups.items()}
            if all(_rows_and_columns(groups[n]) == _rows_and_columns(changed[n]) for n in groups):
                graph.patterns.update(changed)
                for consumer in readers.difference(groups):
                    waiting[consumer].append(node)
                graph.dissolve(number)
        graph.prune()
        return graph


def _substituted(pattern: Pattern, maps: Sequence[Map]) -> Pattern:
    sunk = {node.result: node for node in maps}

    def inline(expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in sunk:
            return element_at(sunk[expr.tensor], expr.at)
        return expr

    rewriter, new = Rewriter(replace=inline), {node: node for node in pattern.nodes}
    for node in pattern.nodes:
        if absorbed := [sunk[tensor] for tensor in node.inputs if tensor in sunk]:
            new[node] = node.rewritten(rewriter, origins=joined_origins([*absorbed, node]))
    return pattern.with_nodes(new)


def _rows_and_columns(pattern: Pattern) -> list[object]:
    """The shared loops were chosen for these rows and columns, so a substitution must keep them."""
    return [[factor.axes for factor in tiled_factors(node)] for node in pattern.nodes]


def _reads_too_late(graph: PatternGraph, node: Map, readers: Iterable[int]) -> bool:
    """Whether a copy of `node` in one of `readers` might read an argument's overwritten values."""
    for old in graph.overwriter.keys() & node.inputs:
        last = graph.overwriter[old]
        for reader in readers:
            if graph.rank[reader] > graph.rank[last]:
                return True
            if reader == last:
                write = _substituted(graph.patterns[last], [node]).write
                assert write is not None
                reads = (r for r in reads_in(write.expressions[1:]) if r.tensor is old)
                if not all(may_read_in_place(write, read) for read in reads):
                    return True
    return False


@dataclass(frozen=True)
class _Merge:
    matcher: Matcher[Pair]
    kind: Kind
    """The kind of a merged pattern."""
    objection: CostRule = profit.of_shared_loops

    def _try(
        self, graph: PatternGraph, pair: Pair, join: LoopMapping, target: Target, refusals: Refusals
    ) -> bool:
        if graph.section[pair[0]] != graph.section[pair[1]]:
            return False
        halves = graph.patterns[pair[0]], graph.patterns[pair[1]]
        reason = profit.over_the_cap(halves, target)
        if reason is None:
            merged = join(*halves)
            reason = self.objection(merged, halves, target) if merged else Reason.FEW_LOOPS
            if merged and reason is None and (placement := graph.placement(*pair)):
                graph.merge(*pair, replace(merged, kind=self.kind), placement)
                return True
        refusals.add(pair, halves, reason or Reason.CYCLE)
        return False


@dataclass(frozen=True)
class MergeEdges(_Merge):
    """Merge producers with consumers while any pair will, those that save the most bytes first."""

    mapping: LoopMapping = along_edges
    backwards: bool = False
    """Start from the last consumer instead. A stencil needs this: it only absorbs producers."""

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        matches, join = (self.matcher & ~crosses_barrier).matches, self.mapping
        queue: list[tuple[object, Pair]] = []
        untried: set[Pair] = set()

        def offer(pairs: Iterable[Pair]) -> None:
            for pair in pairs:
                if matches(graph, pair):
                    untried.add(pair)
                    heapq.heappush(queue, (self._priority(graph, pair), pair))

        offer((p, c) for p, consumers in graph.consumers.items() for c in consumers)
        while queue:
            _, pair = heapq.heappop(queue)
            is_due = pair in untried and all(number in graph.patterns for number in pair)
            untried.discard(pair)
            if is_due and matches(graph, pair) and self._try(graph, pair, join, target, refusals):
                offer((producer, pair[0]) for producer in graph.producers[pair[0]])
                offer((pair[0], consumer) for consumer in graph.consumers[pair[0]])
        return graph

    def _priority(self, graph: PatternGraph, pair: Pair) -> int:
        if self.backwards:
            return -graph.rank[pair[1]][0]
        return -sum(map(example_bytes, connecting(*map(graph.patterns.__getitem__, pair))))


@dataclass(frozen=True)
class MergeSiblings(_Merge):
    """Merge independent patterns that stream the same tensor, so that it is read only once."""

    def run(self, graph: PatternGraph, target: Target, refusals: Refusals) -> PatternGraph:
        readers: dict[Tensor, list[int]] = defaultdict(list)
        for number in graph.in_order():
            if self.matcher.matches(graph, (number, number)):
                for tensor in _streamed(graph.patterns[number]):
                    readers[tensor].append(number)
        for tensor in sorted(readers, key=lambda tensor: -example_bytes(tensor)):
            numbers, join = readers[tensor], partial(along_input, tensor=tensor)
            for position, number in enumerate(numbers):
                for other in numbers[max(position - costs.SIBLINGS_TRIED, 0) : position]:
                    one, two = sorted(map(graph.find, (other, number)), key=graph.rank.__getitem__)
                    if one != two and two not in graph.consumers[one]:
                        self._try(graph, (one, two), join, target, refusals)
        return graph


def _streamed(pattern: Pattern) -> Iterable[Tensor]:
    """The inputs that are large enough to be worth sharing with a sibling."""
    if pattern.contractions:
        return pattern.contractions[0].inputs
    # Scalars are left out, or a learning rate would merge all of an optimiser's updates.
    return (t for t in pattern.inputs if t.size != 1 and 2 * hint(t.size) >= pattern.volume)


def _split(graph: Graph, target: Target) -> Graph:
    return factor_axes(split_long_sorts(split_long_reductions(graph, target), target))


_trivial, _tree, _contraction = kind(Kind.TRIVIAL), kind(Kind.TREE), kind(Kind.CONTRACTION)
_streaming = kind(Kind.TRIVIAL, Kind.REDUCE, Kind.TREE, Kind.TREE_TRIVIAL, Kind.ANCHOR)
_tiled, _sort = kind(Kind.CONTRACTION, Kind.TILE), kind(Kind.SORT)
_stencil = second(kind(Kind.STENCIL)) | second(_streaming) & reads_with_offsets
_is_stored_anyway = first(_contraction & fans_out) & second(_tiled) & sums_along_rows
"""As in a residual network. A chain would save no store, and would have to transpose it."""
_SINKING_RULES = sinking.beats_a_cached_copy, sinking.beats_a_cached_chunk

STAGES: dict[str, FusionStage] = {
    "sink": InTurn([Substitute(_trivial & ~is_output, pays) for pays in _SINKING_RULES]),
    "split": InTurn(
        [Rewrite(_split), MergeEdges(both(in_key_chunks), Kind.OPAQUE, lambda *_: None)]
    ),
    "lift": Relabel(kind(Kind.REDUCE) & ~fans_out, Kind.TREE),
    "grow": MergeEdges(both(_tree) & first(~is_output), Kind.TREE),
    "contraction epilogue": MergeEdges(
        first(_contraction) & second(_trivial | _contraction), Kind.CONTRACTION, profit.of_epilogue
    ),
    "tree epilogue": MergeEdges(first(_tree & ~is_output) & second(_trivial), Kind.TREE_TRIVIAL),
    "scan epilogue": MergeEdges(first(is_scan) & second(_trivial), Kind.OPAQUE),
    "anchor": MergeEdges(both(_streaming), Kind.ANCHOR),
    "recompute": Substitute(_trivial & ~is_output, sinking.beats_a_trip_to_memory),
    "anchor again": MergeEdges(both(_streaming), Kind.ANCHOR),
    "sort": MergeEdges(either(_sort) & both(_sort | _streaming), Kind.SORT),
    "tile": MergeEdges(
        either(_tiled) & both(_tiled | _streaming) & ~_is_stored_anyway, Kind.TILE, profit.of_tile
    ),
    "stencil": MergeEdges(
        first(_streaming & ~is_output & ~fans_out) & _stencil,
        Kind.STENCIL,
        profit.of_halo,
        with_halo,
        backwards=True,
    ),
    "horizontal": MergeSiblings(both(_streaming), Kind.ANCHOR),
    "sibling contractions": MergeSiblings(both(_contraction), Kind.CONTRACTION, profit.of_epilogue),
}


def stages_for(target: Target) -> list[str]:
    """A GPU's block has no room for the whole rows that tiles and stencils keep in cache."""
    left_out = ("tile", "stencil") if isinstance(target, Gpu) else ()
    return [name for name in STAGES if name not in left_out]
