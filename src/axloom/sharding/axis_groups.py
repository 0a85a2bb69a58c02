"""TVM's axis group graph: which axes must be cut alike if nothing is to be communicated.

Each annotated mesh dim spreads along the graph's edges:

    w[d, h]  annotated (None, "model")         x[t, d] @ w -> y[t, h] @ v[h, e] -> z[t, e]

`h` of `y` is reached going down, and `h` of `v` sideways. Where mesh dims meet on one axis, the
path of higher priority wins. The result is only a proposal: `choice` may find a cheaper division.
"""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.sharding.cuts import Cut
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import shape_of
from axloom.sharding.spmd_rules import AxisLabels, Labelling

Axis: TypeAlias = tuple[Tensor, int]


class Direction(enum.IntEnum):
    """Of an edge, or of a path from an annotated axis. Its value is the path's priority."""

    UP = 0
    SIDE = 1
    """Between operands, along a label that no result has. A path of mixed edges counts as this."""
    DOWN = 2
    """From an operand to a result."""
    SOURCE = 3
    """The empty path, at the annotated axis itself."""


AxisGraph: TypeAlias = Mapping[Axis, list[tuple[Axis, Direction]]]


def axis_graph(operators: Iterable[Labelling]) -> AxisGraph:
    edges: dict[Axis, list[tuple[Axis, Direction]]] = defaultdict(list)
    for operator in operators:
        outputs = _by_label(operator.outputs)
        for label, inputs in _by_label(operator.inputs).items():
            for operand, result in itertools.product(inputs, outputs.get(label, ())):
                edges[operand].append((result, Direction.DOWN))
                edges[result].append((operand, Direction.UP))
            for one, other in () if label in outputs else itertools.permutations(inputs, 2):
                edges[one].append((other, Direction.SIDE))
    return dict(edges)


def group_of(first: Axis, edges: AxisGraph, seen: set[Axis]) -> list[Axis]:
    """All the axes that any path joins to `first`. They are added to `seen`."""
    group = [first]
    seen.add(first)
    for axis in group:
        for other, _ in edges.get(axis, ()):
            if other not in seen:
                seen.add(other)
                group.append(other)
    return group


def _by_label(tensors: Mapping[Tensor, AxisLabels]) -> dict[int, list[Axis]]:
    axes: dict[int, list[Axis]] = {}
    for tensor, labels in tensors.items():
        for axis, label in enumerate(labels):
            if label is not None:
                axes.setdefault(label, []).append((tensor, axis))
    return axes


@dataclass(frozen=True)
class AnnotatedCut:
    """One sharded axis of an annotation."""

    mesh_dim: int
    cut: Cut
    """Every edge preserves its proportions."""
    annotation: str


@dataclass(frozen=True)
class Conflict:
    kind: str
    """`tie`, for two mesh dims on one axis, or `mesh_dim_reused`, for one on two axes."""
    tensor: Tensor
    axes: tuple[int, ...]
    sources: tuple[AnnotatedCut, ...]


AxisCuts: TypeAlias = dict[Axis, AnnotatedCut]
_Arrivals: TypeAlias = dict[Axis, dict[int, tuple[Direction, AnnotatedCut]]]
"""For each axis and mesh dim, the best path that reaches it, and that path's source."""


def propagate(
    edges: AxisGraph, sources: AxisCuts, mesh: Mesh, cut_points: Collection[Axis] = ()
) -> tuple[AxisCuts, list[Conflict]]:
    """The cut proposed for each axis that is not in conflict, and the conflicts.

    Nothing spreads through `cut_points`, nor through an axis with fewer positions than devices.
    """
    winners, conflicts = _winners(_flood(edges, sources, set(cut_points)))
    sizes, unsettled = mesh.shape, conflicts
    if short := {(t, k) for (t, k), s in winners.items() if shape_of(t)[k] < sizes[s.mesh_dim]}:
        winners, unsettled = _winners(_flood(edges, sources, short.union(cut_points)))
    contested = {(each.tensor, axis) for each in unsettled for axis in each.axes} - sources.keys()
    proposed = {axis: source for axis, source in winners.items() if axis not in contested}
    return proposed, list(dict.fromkeys([*conflicts, *unsettled]))


def _flood(edges: AxisGraph, sources: AxisCuts, cut_points: set[Axis]) -> _Arrivals:
    """A breadth-first search from all sources at once, in linear time.

    A path never turns straight back, since that would raise the priority of everything upstream.
    So each axis is entered twice for each mesh dim and direction: the second entry lets the search
    leave by the edge that the first came in on.
    """
    arrivals: _Arrivals = defaultdict(dict)
    queue = deque((a, a, Direction.SOURCE, s) for a, s in sources.items() if a not in cut_points)
    entered_from: dict[tuple[Axis, int, Direction], list[Axis]] = defaultdict(list)
    while queue:
        previous, axis, path, source = queue.popleft()
        dim, here = source.mesh_dim, arrivals[axis]
        if dim not in here or here[dim][0] < path:
            here[dim] = path, source
        for other, step in edges.get(axis, ()):
            onward = step if path in (Direction.SOURCE, step) else Direction.SIDE
            is_open = other not in cut_points and sources.get(other, source).mesh_dim == dim
            entries = entered_from[other, dim, onward]
            if is_open and other != previous and len(entries) < 2 and axis not in entries:
                entries.append(axis)
                queue.append((axis, other, onward, source))
    return arrivals


def _winners(arrivals: _Arrivals) -> tuple[AxisCuts, list[Conflict]]:
    winners, conflicts = {}, []
    axes_cut_by: dict[tuple[Tensor, int], list[int]] = defaultdict(list)
    for (tensor, axis), by_dim in arrivals.items():
        best = max(path for path, _ in by_dim.values())
        first = tuple(source for path, source in by_dim.values() if path == best)
        winners[tensor, axis] = first[0]
        if len(first) > 1:
            conflicts.append(Conflict("tie", tensor, (axis,), first))
        else:
            axes_cut_by[tensor, first[0].mesh_dim].append(axis)
    for (tensor, _), axes in axes_cut_by.items():
        if len(axes) > 1:
            sources = tuple(winners[tensor, axis] for axis in sorted(axes))
            conflicts.append(Conflict("mesh_dim_reused", tensor, tuple(sorted(axes)), sources))
    return winners, conflicts
