"""Computes only the part of a tensor that is read, such as the logits of the last position.

    y[i, j] = sum over k of x[i, k] * w[j, k]         y[0, j] = sum over k of x[n - 1, k] * w[j, k]
    z[j] = exp(y[n - 1, j])                      =>   z[j] = exp(y[0, j])

The producer then reads only part of its own inputs, so one backward sweep narrows a whole chain.
Each element that remains has the same expression. A node that may raise an error stays whole.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from axloom import costs
from axloom.compiler.simplify.constants import weights_behind
from axloom.ir.axes import has_windows, point_of
from axloom.ir.checks import can_raise
from axloom.ir.expr import Read, Tensor, lookups_in
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce
from axloom.ir.index import Index, Var, hint, is_within, variables_of
from axloom.ir.rewrite import Rewriter, redirecting, substitute


def with_only_read_parts(graph: Graph) -> Graph:
    reads: dict[Tensor, list[Read]] = defaultdict(list)
    smaller: dict[Tensor, Tensor] = {}
    constants = functools.cache(lambda: weights_behind(graph))
    nodes: list[Node] = []
    for node in reversed(graph.nodes):
        if isinstance(node, Map | Reduce) and all(t.strides is None for t in node.results):
            own = [read for result in node.results for read in reads[result]]
            parts = {axis: part for n, axis in enumerate(node.axes) if (part := _part(own, n))}
            # What follows from weights is computed once anyway. Windows are planned for whole rows.
            if parts and not (can_raise(node) or has_windows(node) or constants().get(node.result)):
                axes = tuple(parts[axis][0] if axis in parts else axis for axis in node.axes)
                shape = tuple(axis.extent for axis in axes)
                smaller.update((t, replace(t, shape=shape)) for t in node.results)
                rewriter = Rewriter({axis: index for axis, (_, index) in parts.items()})
                results = tuple(map(smaller.__getitem__, node.results))
                node = node.rewritten(rewriter, axes=axes, results=results)
        nodes.append(node)
        for read in node.reads if isinstance(node, Compute) else ():
            reads[read.tensor].append(read)
    if not smaller:
        return graph

    def within_part(read: Read) -> tuple[Index, ...]:
        changes = zip(read.at, read.tensor.shape, smaller[read.tensor].shape)
        return tuple(i if old == new else sum(variables_of(i)) for i, old, new in changes)

    rewriter = Rewriter(replace=redirecting(smaller, within_part))
    redirected = (
        n.rewritten(rewriter) if isinstance(n, Compute) and smaller.keys() & n.inputs else n
        for n in reversed(nodes)
    )
    return replace(graph, nodes=tuple(redirected))


def _part(reads: Sequence[Read], axis: int) -> tuple[Var, Index] | None:
    """A loop over the few positions along `axis` that all `reads` take, and those positions."""
    part: Var | None = None
    indices = set[Index]()
    for read in reads:
        index, extent = read.at[axis], read.tensor.shape[axis]
        loop, *others = variables_of(index) or [None]
        count = loop.extent if loop else 1
        is_few = count != extent and costs.NARROWED_SHARE * hint(count) <= hint(extent)
        if others or not is_few or lookups_in([index]) or not is_within(index, extent):
            return None
        part = part or Var("part", count)
        if part.extent != count:
            return None
        indices.add(substitute(index, {loop: point_of([part])[0]}))
    return (part, indices.pop()) if part and len(indices) == 1 else None
