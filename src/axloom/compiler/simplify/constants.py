"""Take out of a graph what follows from its frozen weights alone, to be computed once.

scale[c] = weight[c] / sqrt(variance[c])           once: scale[c] = ...
y[n, c] = x[n, c] * scale[c]                 =>    each call: y[n, c] = x[n, c] * scale[c]
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from axloom.ir.builder import copy_into
from axloom.ir.expr import Expr, Read, Tensor, walk
from axloom.ir.graph import Compute, Graph, Node, live_nodes
from axloom.ir.index import Index, Symbol, nested_atoms
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_bytes

_SMALL = 256 << 10
"""A larger result is kept only if it is no larger than what it is made from."""


@dataclass(frozen=True)
class Constants:
    tensors: frozenset[Tensor]
    """The weights, and the pinned results of `nodes`."""
    nodes: tuple[Compute, ...]

    def graph_for(self, wanted: Iterable[Tensor], further: Sequence[Compute]) -> Graph:
        """From the weights, those of `wanted` that `nodes` or the `further` ones compute."""
        computed = {result for node in (*self.nodes, *further) for result in node.results}
        outputs = tuple(t for t in dict.fromkeys(wanted) if t in computed and t.strides is not None)
        nodes = live_nodes([*self.nodes, *further], outputs)
        inputs = dict.fromkeys(t for node in nodes for t in node.inputs if t not in computed)
        return Graph((), tuple(inputs), tuple(nodes), outputs)


def fold_constants(graph: Graph) -> tuple[Graph, Constants]:
    """`graph` is simplified. What is left of it has the folded values as further inputs."""
    updated = {target for target, _ in graph.updates}
    weights = {t for t in graph.weights - updated if _are_fixed([*t.shape, *t.layout])}
    known, from_weights = set(weights), set(weights)
    folded: list[Compute] = []
    pinned: dict[Tensor, Tensor] = {}
    left: list[Node] = []

    def from_memory(expr: Expr) -> Expr:
        is_folded = isinstance(expr, Read) and expr.tensor in pinned
        return pinned[expr.tensor][expr.at] if is_folded and isinstance(expr, Read) else expr

    for node in graph.nodes:
        if isinstance(node, Compute) and known.issuperset(node.inputs) and _may_fold(node):
            folded.append(node)
            known.update(node.results)
            # What follows from positions alone is cheaper to compute than to read.
            if not from_weights.isdisjoint(node.inputs):
                from_weights.update(node.results)
                pinned.update((t, replace(t, strides=t.layout)) for t in node.results)
                continue
        if isinstance(node, Compute) and not pinned.keys().isdisjoint(node.inputs):
            node = node.rewritten(Rewriter(replace=from_memory))
        left.append(node)
    copies = (copy_into(copy, tensor) for tensor, copy in pinned.items())
    nodes, inputs = live_nodes(left, graph.needed), (*graph.inputs, *pinned.values())
    constants = Constants(frozenset({*weights, *pinned.values()}), (*folded, *copies))
    return replace(graph, inputs=inputs, nodes=tuple(nodes)), constants


def _may_fold(node: Compute) -> bool:
    """A pinned result may be handed to the user, so each call makes its own."""
    indices = [index for expr in walk(node.expressions) for index in expr.indices]
    if not _are_fixed([*(loop.extent for loop in node.loops), *indices]):
        return False
    size, given = (sum(map(example_bytes, each)) for each in (node.results, node.inputs))
    return size <= max(given, _SMALL) and all(t.strides is None for t in node.results)


def _are_fixed(indices: Sequence[Index]) -> bool:
    return not any(isinstance(atom, Symbol) for index in indices for atom in nested_atoms(index))
