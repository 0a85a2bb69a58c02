"""Has contractions write their results straight into the tensor that would only gather them.

    a = x @ v;  b = x @ w                           y[2*i]     = (x @ v)[i]
    y[i] = a[i // 2] if i is even else b[i // 2] => y[2*i + 1] = (x @ w)[i]

This is legal if nothing else reads the parts, each element of a part has its own place in `y`, and
together they fill `y`. A place is guessed from the indices, and proved by substituting it.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from axloom import costs
from axloom.compiler.fusion.clustering import Clustering
from axloom.ir.axes import offset, point_of
from axloom.ir.contraction import tiled_contraction
from axloom.ir.expr import Read, Tensor, When
from axloom.ir.graph import Graph, Map
from axloom.ir.index import Index, Quotient, Var, atoms_of, is_within, stride_along, variables_of
from axloom.ir.kernel import Cluster, Kernel, clusters_in
from axloom.ir.rewrite import Rewriter, substitute


def with_parts_in_place(clustering: Clustering, graph: Graph) -> Clustering:
    clusters = clusters_in(clustering.steps)
    nodes = (*(node for cluster in clusters for node in cluster.all_nodes), *graph.externals)
    uses = Counter(t.storage for t in (*(t for node in nodes for t in node.inputs), *graph.needed))
    movable = {
        tensor
        for cluster in clusters
        if cluster.steps is None and any(map(tiled_contraction, cluster.nodes))
        for tensor in cluster.outputs
        if uses[tensor.storage] == 1 and tensor.storage not in graph.inputs
    }
    found = {c: views for c in clusters if (views := _views(c, movable, graph.inputs))}
    if not found:
        return clustering
    placed = {part: view for views in found.values() for part, view in views.items()}

    def remaining(clusters: Sequence[Cluster]) -> tuple[Cluster, ...]:
        return tuple(_writing(cluster, placed) for cluster in clusters if cluster not in found)

    def changed(kernel: Kernel) -> list[Kernel]:
        independent, tail = remaining(kernel.independent), remaining(kernel.tail)
        if not independent:
            independent, tail = tail[:1], tail[1:]
        return [Kernel(independent, tail)] if independent else []

    return clustering.with_kernels(changed)


def _views(
    cluster: Cluster, movable: Container[Tensor], arguments: Container[Tensor]
) -> dict[Tensor, Tensor] | None:
    """If `cluster` only gathers parts, each part as a view of the whole."""
    node, *others = cluster.all_nodes
    if others or cluster.steps is not None or not isinstance(node, Map):
        return None
    # An argument must not be written before its old values are read, or before a fault.
    if not isinstance(node.body, When) or node.result.storage in arguments:
        return None
    parts = node.inputs
    if not all(part in movable for part in parts) or len(parts) != len(node.reads):
        return None
    views = {read.tensor: view for read in node.reads if (view := _view(node, read))}
    return views if sum(part.size for part in views) - node.result.size == 0 else None


def _view(node: Map, read: Read) -> Tensor | None:
    """None too if the part's rows would no longer be contiguous."""
    part, whole = read.tensor, node.result
    axes = [Var("i", extent) for extent in part.shape]
    point = point_of(axes)
    guesses = [_positions(axis, read.at, point) for axis in node.axes]
    if math.prod(map(len, guesses)) > costs.MOST_PLACES_TRIED:
        return None
    for at in itertools.product(*guesses):
        is_inside = all(map(is_within, at, whole.shape))
        if is_inside and Rewriter(dict(zip(node.axes, at)))(node.body) is part[point]:
            place = offset(whole[at])
            steps = tuple(stride_along(place, axis) or 0 for axis in axes)
            start = substitute(place, dict.fromkeys(axes, 0))
            rows = (step for n, step, old in zip(part.shape, steps, part.layout) if n != 1 == old)
            if isinstance(start, int) and all(step == 1 for step in rows):
                return Tensor(part.name, part.shape, part.dtype, steps, whole.storage, start)
    return None


def _positions(axis: Var, indices: Sequence[Index], point: Sequence[Index]) -> Sequence[Index]:
    """The values of `axis` at which `indices` may equal `point`."""
    for index, wanted in zip(indices, point):
        if variables_of(index) == {axis}:
            divisors = (atom.divisor for atom in atoms_of(index) if isinstance(atom, Quotient))
            step, first = next(divisors, 1), substitute(index, {axis: 0})
            if not isinstance(step, int) or step > costs.MOST_PLACES_TRIED:
                return ()
            return [step * (wanted - first) + phase for phase in range(step)]
    return range(axis.extent) if isinstance(axis.extent, int) else ()


def _writing(cluster: Cluster, placed: Mapping[Tensor, Tensor]) -> Cluster:
    def moved(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(placed.get(tensor, tensor) for tensor in tensors)

    if placed.keys().isdisjoint(cluster.outputs):
        return cluster
    nodes = tuple(replace(node, results=moved(node.results)) for node in cluster.nodes)
    return replace(cluster, nodes=nodes, outputs=moved(cluster.outputs))
