"""A second version of a loop nest, for when a short contiguous axis has its example's length.

    y[n, h, w, c] = x[n, c, h, w], for c < s     =>     if s == 3: the same, for c < 3
                                                        else:      as before

Vectors can span short rows, such as a pixel's colours, only if their length is a constant. Such a
length seldom varies, but `dynamic=True` makes it symbolic with the rest.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from axloom import costs
from axloom.ir.axes import offset
from axloom.ir.contraction import tiled_contraction
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import Symbol, Var, hint, nested_atoms, stride_along
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Copier, Rewriter, redirecting


class Specialised(NamedTuple):
    sizes: dict[Symbol, int]
    cluster: Cluster
    inputs: tuple[Tensor, ...]
    """One for each input of the general cluster, even if it is no longer read."""


def at_short_sizes(cluster: Cluster) -> Specialised | None:
    sizes = {symbol: symbol.hint for symbol in _short_sizes(cluster)}
    if not sizes:
        return None
    copier = Copier({}, sizes)
    old = dict.fromkeys(loop for node in cluster.nodes for loop in node.loops)
    loops = {loop: Var(loop.name, copier.index(loop.extent)) for loop in old}
    if any(hint(new.extent) < 2 and new.extent != loop.extent for loop, new in loops.items()):
        return None  # The loop would vanish, and the cluster was formed around it.
    inputs = tuple(map(copier.define, cluster.inputs))
    bindings: dict[Any, Any] = {**loops, **sizes}
    rewriter = Rewriter(bindings, redirecting(copier.tensors))
    nodes = tuple(
        node.rewritten_over(
            tuple(loops[loop] for loop in node.loops),
            rewriter,
            results=tuple(map(copier.define, node.results)),
        )
        for node in cluster.nodes
    )
    outputs, shared = copier.uses(cluster.outputs), tuple(loops[loop] for loop in cluster.shared)
    return Specialised(sizes, replace(cluster, nodes=nodes, outputs=outputs, shared=shared), inputs)


def _short_sizes(cluster: Cluster) -> list[Symbol]:
    """The symbols in the short contiguous axes of the large arguments of maps and reductions."""
    is_plain = not (cluster.prelude or cluster.stencil or cluster.phase_of) and all(
        isinstance(node, Map | Reduce) and not tiled_contraction(node) for node in cluster.nodes
    )
    if not is_plain or cluster.steps is not None or hint(cluster.work) < costs.SPECIALISED_WORK:
        return []
    largest = max(map(example_bytes, cluster.arguments))
    large = [t for t in cluster.arguments if example_bytes(t) * costs.MOST_INTERLEAVED >= largest]
    extents = [n for tensor in large for n, step in zip(tensor.shape, tensor.layout) if step == 1]
    for node in cluster.nodes:  # A loop may take part of a long axis, such as a group's channels.
        walks = [offset(read) for read in node.reads if read.tensor in large]
        extents += (a.extent for a in node.loops if any(stride_along(at, a) == 1 for at in walks))
    short = (extent for extent in extents if hint(extent) <= costs.MOST_INTERLEAVED)
    return [atom for extent in short for atom in nested_atoms(extent) if isinstance(atom, Symbol)]
