"""Constant folding: what depends only on frozen weights is computed once, not in every call.

    scale[c] = weight[c] / sqrt(variance[c])           once:      scale[c] = ...
    y[n, c] = x[n, c] * scale[c]                 =>    each call: y[n, c] = x[n, c] * scale[c]

This is legal because the user has promised that the weights do not change.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from axloom import costs
from axloom.ir.builder import copy_into
from axloom.ir.expr import Tensor, example_bytes, walk
from axloom.ir.graph import Compute, Graph, Node, Section, graph_computing, live_nodes
from axloom.ir.index import Index, Symbol, nested_atoms


@dataclass(frozen=True)
class Constants:
    tensors: frozenset[Tensor]
    """The weights, and the pinned results of `nodes`."""
    nodes: tuple[Compute, ...]

    def graph_for(self, wanted: Iterable[Tensor], further: Sequence[Compute]) -> Graph:
        """A graph from the weights to those of `wanted` that `nodes` or `further` compute."""
        computed = {result for node in (*self.nodes, *further) for result in node.results}
        outputs = tuple(t for t in dict.fromkeys(wanted) if t in computed and t.strides is not None)
        return graph_computing(outputs, [*self.nodes, *further])


def fold_constants(graph: Graph) -> tuple[Graph, Constants]:
    """Split a canonical graph. The part that is returned takes the folded values as inputs."""
    sources = weights_behind(graph)
    repeated = _left_to_each_call(graph.nodes, sources)
    folded: list[Compute] = []
    pinned: dict[Tensor, Tensor] = {}
    left: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Compute) and node.result in sources:
            folded.append(node)
            # A value that depends only on indices is cheaper to recompute than to read.
            if sources[node.result] and node not in repeated:
                pinned.update((t, replace(t, strides=t.layout)) for t in node.results)
                continue
        left.append(node.reading(pinned))
    copies = (copy_into(copy, tensor) for tensor, copy in pinned.items())
    nodes, inputs = live_nodes(left, graph.needed), (*graph.inputs, *pinned.values())
    constants = Constants(frozenset({*frozen_weights(graph), *pinned.values()}), (*folded, *copies))
    sections = tuple(
        Section(own.union(pinned[t] for t in pinned if sources[t] & own), runs)
        for own, runs in graph.sections
    )
    return replace(graph, inputs=inputs, nodes=tuple(nodes), sections=sections), constants


def frozen_weights(graph: Graph) -> set[Tensor]:
    updated = {target for target, _ in graph.updates}
    return {t for t in graph.weights - updated if _are_fixed([*t.shape, *t.layout])}


def weights_behind(graph: Graph) -> dict[Tensor, frozenset[Tensor]]:
    """For each tensor that could be computed before the first call, the weights that it needs.

    A pinned result could not: it may be returned, and each call must return a new one.
    """
    sources = {weight: frozenset([weight]) for weight in frozen_weights(graph)}
    for node in graph.nodes:
        if isinstance(node, Compute) and all(tensor in sources for tensor in node.inputs):
            indices = [index for expr in walk(node.expressions) for index in expr.indices]
            is_fixed = _are_fixed([*(loop.extent for loop in node.loops), *indices])
            if is_fixed and all(result.strides is None for result in node.results):
                needed = frozenset[Tensor]().union(*(sources[t] for t in node.inputs))
                sources.update(dict.fromkeys(node.results, needed))
    return sources


def _left_to_each_call(
    nodes: Sequence[Node], sources: Mapping[Tensor, frozenset[Tensor]]
) -> set[Node]:
    """The nodes that a call still needs. One that could be folded is among them if a call reads
    its result, and that is larger than its weights, as a decoded int8 weight is."""
    left: set[Node] = set()
    read: set[Tensor] = set()
    for node in reversed(nodes):
        if node.results and node.results[0] in sources:
            size = sum(map(example_bytes, node.results))
            given = sum(map(example_bytes, sources[node.results[0]]))
            if read.isdisjoint(node.results) or size <= max(given, costs.FOLDED_BYTES):
                continue
        left.add(node)
        read.update(node.inputs)
    return left


def _are_fixed(indices: Sequence[Index]) -> bool:
    return not any(isinstance(atom, Symbol) for index in indices for atom in nested_atoms(index))
