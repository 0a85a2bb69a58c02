"""Decode a quantised weight inside the product that reads it, so that it stays narrow in memory.

    z[j, g] = float(zero[j, g])
    w[j, k] = (float(b[j, k]) - z[j, k // 32]) * s[j, k // 32]
    y[i, j] = sum over k of x[i, k] * w[j, k]
    =>  y[i, j] = sum over k of x[i, k] * ((float(b[j, k]) - float(zero[j, k // 32])) * s[...])

Fusion prices one map at a time, and would store `w`. The arithmetic is the same, and the inputs
that it reads later than before are never overwritten.
"""

from __future__ import annotations

from dataclasses import replace

from axloom import costs
from axloom.ir.axes import element_at, has_windows
from axloom.ir.contraction import decodes, is_sum_of_products
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, reads_in, walk
from axloom.ir.graph import Graph, Map, Node, joined_origins, live_nodes
from axloom.ir.rewrite import Rewriter


def with_weights_decoded(graph: Graph) -> Graph:
    """Takes and gives a canonical graph."""
    fixed = set(graph.inputs).difference(target for target, _ in graph.updates)
    packed = {t for t in fixed if t.dtype.is_integer and t.dtype.itemsize == 1}
    if not packed:
        return graph
    decodings: dict[Tensor, Map] = {}

    def inlined(expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in decodings and not expr.children:
            return element_at(decodings[expr.tensor], expr.at)
        return expr

    def is_decoding(value: Expr) -> bool:
        parts = walk([value])
        return len(parts) <= costs.LARGEST_DECODING and all(
            part.tensor in fixed and not part.children
            if isinstance(part, Read)
            else isinstance(part, Const) or decodes(part)
            for part in parts
        )

    def factor(side: Expr) -> Expr:
        value = Rewriter(replace=inlined)(side)
        whole = (read.tensor for read in reads_in([value]) if read.variables == value.variables)
        return value if is_decoding(value) and not packed.isdisjoint(whole) else side

    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Map) and node.result.strides is None:
            if is_decoding(body := Rewriter(replace=inlined)(node.body)):
                decodings[node.result] = Map(node.results, node.axes, (body,), node.origins)
        # A convolution reads its image many times, and its weight is small beside its work.
        elif is_sum_of_products(node) and not has_windows(node):
            (product,) = node.bodies
            body = Call("mul", tuple(map(factor, product.operands)), product.dtype)
            if body is not product:
                absorbed = (decodings[tensor] for tensor in node.inputs if tensor in decodings)
                node = replace(node, bodies=(body,), origins=joined_origins([*absorbed, node]))
        nodes.append(node)
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.needed)))
