"""The axis group graph: which axes must be cut alike if nothing is to be communicated."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.sharding.labels import AxisLabels, Labelling
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import shape_of

Axis: TypeAlias = tuple[Tensor, int]


class Direction(enum.Enum):
    DOWN = enum.auto()
    """From an operand to a result."""
    UP = enum.auto()
    SIDE = enum.auto()
    """Between operands, along a label that no result has."""


Edges: TypeAlias = Mapping[Axis, list[tuple[Axis, Direction]]]


def axis_graph(operators: Iterable[Labelling]) -> Edges:
    edges: dict[Axis, list[tuple[Axis, Direction]]] = defaultdict(list)
    for operator in operators:
        outputs = _by_label(operator.outputs)
        for label, inputs in _by_label(operator.inputs).items():
            if label in outputs:
                for operand, result in itertools.product(inputs, outputs[label]):
                    edges[operand].append((result, Direction.DOWN))
                    edges[result].append((operand, Direction.UP))
            else:
                for one, other in itertools.permutations(inputs, 2):
                    edges[one].append((other, Direction.SIDE))
    return dict(edges)


def _by_label(tensors: Mapping[Tensor, AxisLabels]) -> dict[int, list[Axis]]:
    axes: dict[int, list[Axis]] = {}
    for tensor, labels in tensors.items():
        for axis, label in enumerate(labels):
            if label is not None:
                axes.setdefault(label, []).append((tensor, axis))
    return axes


# Flood each annotated mesh dim through the axis group graph.
#
#     w[d, h]  annotated (None, "model")         x[t, d] @ w -> y[t, h] @ v[h, e] -> z[t, e]
#
# `h` of `y` is reached going down, and `h` of `v` sideways. Where mesh dims meet on one axis, the
# more direct arrival wins. The result is a proposal: the partitioner pays for it, or not.
_AT_SOURCE, _ONLY_DOWN, _MIXED, _ONLY_UP = 3, 2, 1, 0
_RANK_OF = {Direction.DOWN: _ONLY_DOWN, Direction.SIDE: _MIXED, Direction.UP: _ONLY_UP}


@dataclass(frozen=True)
class AnnotatedCut:
    """One sharded axis of an annotation."""

    mesh_dim: int
    share: Fraction
    """The part of the axis that the first device holds, which every edge preserves."""
    annotation: str


@dataclass(frozen=True)
class Conflict:
    kind: str
    """`tie`, for two mesh dims on one axis, or `mesh_dim_reused`, for one on two axes."""
    tensor: Tensor
    axes: tuple[int, ...]
    sources: tuple[AnnotatedCut, ...]


@dataclass(frozen=True)
class Proposal:
    arrivals: Mapping[Axis, AnnotatedCut]
    """Axes in conflict are left out."""
    conflicts: tuple[Conflict, ...]
    """In the order in which they were met."""


_Arrivals: TypeAlias = dict[Axis, dict[int, tuple[int, AnnotatedCut]]]
"""For each axis and mesh dim, the best rank and where it came from."""


def propagate(
    edges: Edges,
    sources: Mapping[Axis, AnnotatedCut],
    mesh: Mesh,
    cut_points: Collection[Axis] = (),
) -> Proposal:
    winners, conflicts = _choose(_flood(edges, sources, set(cut_points)))
    sizes = mesh.shape
    too_short = frozenset(
        (tensor, axis)
        for (tensor, axis), source in winners.items()
        if shape_of(tensor)[axis] < sizes[source.mesh_dim]
    )
    contested = conflicts
    if too_short:
        winners, contested = _choose(_flood(edges, sources, {*cut_points, *too_short}))
        conflicts = list(dict.fromkeys([*conflicts, *contested]))
    for conflict in contested:
        for axis in conflict.axes:
            if (conflict.tensor, axis) not in sources:
                winners.pop((conflict.tensor, axis), None)
    return Proposal(winners, tuple(conflicts))


def _flood(edges: Edges, sources: Mapping[Axis, AnnotatedCut], cut_points: set[Axis]) -> _Arrivals:
    """All sources at once, in linear time.

    A path never turns straight back, which would raise the rank of all that lies upstream. So an
    axis is entered twice for each mesh dim and rank: the second time opens the first one's edge.
    """
    arrivals: _Arrivals = defaultdict(dict)
    waiting = deque((at, at, _AT_SOURCE, s) for at, s in sources.items() if at not in cut_points)
    entered_from: dict[tuple[Axis, int, int], list[Axis]] = defaultdict(list)
    while waiting:
        previous, axis, rank, source = waiting.popleft()
        dim, here = source.mesh_dim, arrivals[axis]
        if dim not in here or here[dim][0] < rank:
            here[dim] = rank, source
        for other, direction in edges.get(axis, ()):
            step = _RANK_OF[direction]
            onward = step if rank in (_AT_SOURCE, step) else _MIXED
            is_open = other not in cut_points and sources.get(other, source).mesh_dim == dim
            entries = entered_from[other, dim, onward]
            if is_open and other != previous and len(entries) < 2 and axis not in entries:
                entries.append(axis)
                waiting.append((axis, other, onward, source))
    return arrivals


def _choose(arrivals: _Arrivals) -> tuple[dict[Axis, AnnotatedCut], list[Conflict]]:
    winners: dict[Axis, AnnotatedCut] = {}
    conflicts: list[Conflict] = []
    axes_cut_by: dict[tuple[Tensor, int], list[int]] = defaultdict(list)
    for (tensor, axis), by_dim in arrivals.items():
        best = max(rank for rank, _ in by_dim.values())
        first = tuple(source for rank, source in by_dim.values() if rank == best)
        winners[tensor, axis] = first[0]
        if len(first) > 1:
            conflicts.append(Conflict("tie", tensor, (axis,), first))
        else:
            axes_cut_by[tensor, first[0].mesh_dim].append(axis)
    for (tensor, _), axes in axes_cut_by.items():
        if len(axes) > 1:
            axes.sort()
            sources = tuple(winners[tensor, axis] for axis in axes)
            conflicts.append(Conflict("mesh_dim_reused", tensor, tuple(axes), sources))
    return winners, conflicts
