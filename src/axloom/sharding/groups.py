"""The axis group graph: which axes must be cut alike if nothing is to be communicated."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.sharding.labels import Labelling, Labels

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


def _by_label(tensors: Mapping[Tensor, Labels]) -> dict[int, list[Axis]]:
    axes: dict[int, list[Axis]] = {}
    for tensor, labels in tensors.items():
        for axis, label in enumerate(labels):
            if label is not None:
                axes.setdefault(label, []).append((tensor, axis))
    return axes
