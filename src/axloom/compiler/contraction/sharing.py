"""Keeps one packed copy of a large weight, for any number of rows and for its lookups.

A loaded model has a program for one token and another for a prompt. Left to themselves, one would
read a weight where it lies, and the other would pack it. So a layer is marked `has_panels` before
fusion: it then gets a tile even for a single row, and its panels' layout depends only on the weight
and the target. A table of embeddings that is also the output layer is read from those panels:

    e[i, k] = w[ids[i], k]     =>     e[i, k] = p[ids[i] // 32, k, ids[i] % 32]

Only the place of each element changes.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from dataclasses import replace

from axloom import costs
from axloom.compiler.contraction.packing import can_pack
from axloom.compiler.contraction.strategies import is_contiguous
from axloom.ir.axes import has_windows, offset, point_of, real_axes
from axloom.ir.contraction import contraction_of, is_sum_of_products
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.graph import Graph, Map, Node, example_count
from axloom.ir.index import Quotient, Var, ceil_div, dense_strides, dot, nested_atoms, product
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_step


def with_layers_in_panels(graph: Graph, constants: Container[Tensor]) -> Graph:
    """Outside a loaded model, only a layer with too few rows for a tile is marked, and only if its
    weight is a computed one, which the panels replace. Any other would take its memory twice."""

    def marked(node: Node) -> Node:
        if not is_sum_of_products(node) or has_windows(node):
            return node
        found = contraction_of(new := replace(node, has_panels=True))
        for weight, data in (found.factors, found.factors[::-1]) if found else ():
            if not (weight.stored and can_pack(weight, constants)):
                continue
            is_computed = weight.stored.tensor not in graph.weights
            if (
                (graph.is_loaded or (is_computed and data.length < costs.SMALLEST_TILED[0]))
                and example_count(weight.value.variables) >= costs.FEWEST_SHARED_WEIGHTS
                and weight.length >= costs.FEWEST_ROUNDED_OUTPUTS
                and real_axes(node.axes) == (*data.axes, *weight.axes)
                and is_contiguous(data.stored or data.value, node.over)
            ):
                return new
        return node

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))


def looking_up_in_panels(cluster: Cluster, places: Mapping[Read, Read]) -> Cluster:
    """`places` says where the element that a layer read now lies."""
    whole = {r.tensor: r for r in places if r.tensor in cluster.inputs and _reads_all(r)}
    if not whole or cluster.steps is not None:
        return cluster
    # A contraction knows its packed factor by the tensor, so a lookup gets a view of its own.
    view = functools.cache(lambda panels: replace(panels, alias_of=panels.storage))

    def moved(expr: Expr) -> Expr:
        if not (isinstance(expr, Read) and expr.children and expr.tensor in whole):
            return expr
        read = whole[expr.tensor]
        loops = {loop: at for loop, at in zip(read.at, expr.at) if isinstance(loop, Var)}
        return Read(view(places[read].tensor), Rewriter(loops).indices(places[read].at))

    def changed(each: Cluster) -> Cluster:
        nodes = tuple(node.rewritten(Rewriter(replace=moved)) for node in each.nodes)
        return replace(each, nodes=nodes, prelude=tuple(map(changed, each.prelude)))

    return changed(cluster)


def unpacking(read: Read, place: Read) -> Graph | None:
    """A graph from the panels to the weight's bytes, if `read` is proved to reach each of them.

    w[j, k // 4] lies at p[j // 32, k // 4, j % 32]    =>    w[j, u] = p[j // 32, u, j % 32]
    """
    steps = dict.fromkeys(read.variables, 1)
    for atom in nested_atoms(offset(read)):
        match atom:
            case Quotient(Var() as loop, int(divisor)):
                steps[loop] = divisor
    loops = {old: Var(old.name, ceil_div(old.extent, step)) for old, step in steps.items()}
    moved = {old: point_of([new])[0] * steps[old] for old, new in loops.items()}
    rewriter = Rewriter(dict.fromkeys(place.variables, 0) | moved)
    at = rewriter.index(offset(read))
    axes = tuple(sorted(loops.values(), key=lambda axis: -example_step(at, axis)))
    shape = tuple(axis.extent for axis in axes)
    if at != dot(point_of(axes), dense_strides(shape)) or product(shape) != read.tensor.size:
        return None
    panels = replace(place.tensor, alias_of=None)
    weight = Tensor("weight", shape, read.dtype, dense_strides(shape))
    node = Map((weight,), axes, (panels[rewriter.indices(place.at)],), ())
    return Graph((), (panels,), (node,), (weight,))


def _reads_all(read: Read) -> bool:
    """Whether each axis is indexed by a loop of its own, from end to end."""
    loops = [index for index in read.at if index != 0]
    extents = tuple(index.extent if isinstance(index, Var) else 1 for index in read.at)
    return len(read.variables) == len(loops) and extents == read.tensor.shape
