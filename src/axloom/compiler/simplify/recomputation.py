"""A quick form of a sum, with the direct one to fall back on where its result is not finite.

y[i] = sum over k of term    =>    y[i] = quick[i] if that is finite, or else the sum of term
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.ir.builder import copy_into
from axloom.ir.expr import Expr, FiniteOr, Tensor, reads_in, walk
from axloom.ir.graph import Compute, Graph, Node
from axloom.ir.index import Var, dense_strides
from axloom.ir.rewrite import Rewriter


def or_direct_sum(quick: Expr, over: Sequence[Var], term: Expr) -> Expr:
    """The sum gets loops of its own, since `over` may belong to the node that computes `quick`."""
    own = {loop: Var(loop.name, loop.extent) for loop in over}
    return FiniteOr(quick, tuple(own.values()), Rewriter(own)(term))


def with_recomputation_pinned(graph: Graph) -> Graph:
    """Put what a `FiniteOr` reads in memory that nothing overwrites, once layouts are chosen."""
    computes = [node for node in graph.nodes if isinstance(node, Compute)]
    overwritten = {tensor.storage for update in graph.updates for tensor in update}
    pins = {
        tensor: Tensor(tensor.name, tensor.shape, tensor.dtype, dense_strides(tensor.shape))
        for node in computes
        for tensor in _recomputed_from(node)
        if tensor.strides is None or tensor.storage in overwritten
    }
    if not pins:
        return graph
    nodes: list[Node] = []
    made: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        if isinstance(node, Compute) and (used := [t for t in node.inputs if t in pins]):
            # Every reader of a new value takes the copy, so its producer can write straight there.
            own = {t: pins[t] for t in used if t.strides is None or t in _recomputed_from(node)}
            nodes += (copy_into(own[t], t, node.origins) for t in own if t not in made)
            made |= own
            node = node.reading(own)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), barriers=graph.barriers.union(made.values()))


def _recomputed_from(node: Compute) -> list[Tensor]:
    terms = (expr.term for expr in walk(node.expressions) if isinstance(expr, FiniteOr))
    return [read.tensor for read in reads_in(terms)]
