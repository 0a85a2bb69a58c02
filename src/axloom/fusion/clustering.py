"""The stages that merge patterns into kernels, after CINN's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from axloom.fusion.kernels import make_kernel
from axloom.fusion.pattern_graph import PatternGraph
from axloom.fusion.patterns import Kind, Pattern, merge_along_edges, merge_along_input
from axloom.fusion.profit import objection
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph, Node
from axloom.ir.index import hint
from axloom.ir.kernel import Kernel
from axloom.targets.description import Target

_HORIZONTAL_WINDOW = 8
"""How many earlier readers of a tensor each reader is tried with; keeps the stage linear."""


def _epilogue(producer: Pattern, consumer: Pattern) -> bool:
    return producer.kind is Kind.CONTRACTION and consumer.kind is Kind.TRIVIAL


def _tree(producer: Pattern, consumer: Pattern) -> bool:
    return producer.kind is Kind.REDUCE and consumer.kind in (Kind.REDUCE, Kind.TRIVIAL)


def _tile(producer: Pattern, consumer: Pattern) -> bool:
    return producer.kind is Kind.CONTRACTION and consumer.kind is not Kind.OPAQUE


def _anchor(producer: Pattern, consumer: Pattern) -> bool:
    return {producer.kind, consumer.kind} <= {Kind.TRIVIAL, Kind.REDUCE}


def _whatever_is_left(producer: Pattern, consumer: Pattern) -> bool:
    """Prologues join their contractions here, and every boundary gets its final reason."""
    return Kind.OPAQUE not in (producer.kind, consumer.kind)


_STAGES = (_epilogue, _tile, _tree, _anchor, _whatever_is_left)


@dataclass(frozen=True)
class Clustering:
    steps: tuple[Kernel | External, ...]
    """In dependency order."""
    refusals: dict[Tensor, str]
    """For a tensor that passes between kernels, why its producer and a reader stayed apart."""


def cluster(graph: Graph, target: Target, merge: bool = True) -> Clustering:
    """Group the nodes into kernels; without `merge`, one for each."""
    patterns = PatternGraph(graph.nodes)
    refusals: dict[Tensor, str] = {}
    if merge:
        for matches in _STAGES:
            _merge_edges(patterns, matches, target, refusals)
        _merge_siblings(patterns, target)
    return Clustering(_steps(graph, patterns), refusals)


def _merge_edges(
    graph: PatternGraph,
    matches: Callable[[Pattern, Pattern], bool],
    target: Target,
    refusals: dict[Tensor, str],
) -> None:
    """Grow each pattern into its consumers, nearest first, until none will join it."""
    for first in graph.in_order():
        tried: set[int] = set()
        while first in graph.patterns and (untried := graph.consumers[first] - tried):
            second = min(untried, key=graph.rank.__getitem__)
            tried.add(second)
            producer, consumer = graph.patterns[first], graph.patterns[second]
            if not matches(producer, consumer):
                continue
            merged = merge_along_edges(producer, consumer)
            reason = objection(merged, (producer, consumer), target)
            if reason is None and graph.makes_cycle(first, second):
                reason = "another kernel must run between them"
            if reason is None:
                graph.merge(first, second, merged)
                tried.clear()
            else:
                refusals.update({t: reason for t in consumer.inputs if t in producer.producers})


def _merge_siblings(graph: PatternGraph, target: Target) -> None:
    """Horizontal fusion: independent patterns that stream one tensor share that read."""
    readers: dict[Tensor, list[int]] = defaultdict(list)
    for number in graph.in_order():
        pattern = graph.patterns[number]
        if pattern.kind in (Kind.TRIVIAL, Kind.REDUCE):
            iterations = max(hint(node.iterations) for node in pattern.nodes)
            for tensor in pattern.inputs:
                if 2 * hint(tensor.size) >= iterations:
                    readers[tensor].append(number)
    for tensor, numbers in readers.items():
        for position, number in enumerate(numbers):
            for other in numbers[max(position - _HORIZONTAL_WINDOW, 0) : position]:
                pair = {graph.find(other), graph.find(number)}
                if len(pair) == 2:
                    _try_siblings(graph, sorted(pair, key=graph.rank.__getitem__), tensor, target)


def _try_siblings(graph: PatternGraph, pair: list[int], tensor: Tensor, target: Target) -> None:
    first, second = pair
    if second in graph.consumers[first]:
        return
    parts = graph.patterns[first], graph.patterns[second]
    merged = merge_along_input(*parts, tensor)
    if objection(merged, parts, target) is None and not graph.makes_cycle(first, second):
        graph.merge(first, second, merged)


def _steps(graph: Graph, patterns: PatternGraph) -> tuple[Kernel | External, ...]:
    position: dict[Node, int] = {node: number for number, node in enumerate(graph.nodes)}
    escaping = {tensor for pattern in patterns.patterns.values() for tensor in pattern.inputs}
    steps: list[Kernel | External] = []
    for number in patterns.in_order():
        pattern, node = patterns.patterns[number], graph.nodes[number]
        if isinstance(node, External):
            steps.append(node)
        elif nodes := [node for node in pattern.nodes if node.result.size != 0]:
            steps.append(
                make_kernel(sorted(nodes, key=position.__getitem__), pattern.loops, escaping)
            )
    return tuple(steps)
