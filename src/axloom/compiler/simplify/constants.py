"""Constant folding: what depends only on frozen weights is computed once, not in every call.

    scale[c] = weight[c] / sqrt(variance[c])           once:      scale[c] = ...
    y[n, c] = x[n, c] * scale[c]                 =>    each call: y[n, c] = x[n, c] * scale[c]

This is legal because the user has promised that the weights do not change.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from axloom import costs
from axloom.ir.builder import copy_into
from axloom.ir.expr import Tensor, example_bytes, walk
from axloom.ir.graph import Compute, Graph, Node, live_nodes, outside_inputs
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
        nodes = live_nodes([*self.nodes, *further], outputs)
        return Graph((), outside_inputs(nodes), tuple(nodes), outputs)


def fold_constants(graph: Graph) -> tuple[Graph, Constants]:
    """Split a canonical graph. The part that is returned takes the folded values as inputs."""
    updated = {target for target, _ in graph.updates}
    weights = {t for t in graph.weights - updated if _are_fixed([*t.shape, *t.layout])}
    known, from_weights = set(weights), set(weights)
    folded: list[Compute] = []
    pinned: dict[Tensor, Tensor] = {}
    left: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Compute) and known.issuperset(node.inputs) and _may_fold(node):
            folded.append(node)
            known.update(node.results)
            # A value that depends only on indices is cheaper to recompute than to read.
            if not from_weights.isdisjoint(node.inputs):
                from_weights.update(node.results)
                pinned.update((t, replace(t, strides=t.layout)) for t in node.results)
                continue
        left.append(node.reading(pinned))
    copies = (copy_into(copy, tensor) for tensor, copy in pinned.items())
    nodes, inputs = live_nodes(left, graph.needed), (*graph.inputs, *pinned.values())
    constants = Constants(frozenset({*weights, *pinned.values()}), (*folded, *copies))
    return replace(graph, inputs=inputs, nodes=tuple(nodes)), constants


def _may_fold(node: Compute) -> bool:
    """A pinned result is never folded: it may be returned, and each call must return a new one."""
    indices = [index for expr in walk(node.expressions) for index in expr.indices]
    if not _are_fixed([*(loop.extent for loop in node.loops), *indices]):
        return False
    size, given = (sum(map(example_bytes, each)) for each in (node.results, node.inputs))
    return size <= max(given, costs.FOLDED_BYTES) and all(t.strides is None for t in node.results)


def _are_fixed(indices: Sequence[Index]) -> bool:
    return not any(isinstance(atom, Symbol) for index in indices for atom in nested_atoms(index))
