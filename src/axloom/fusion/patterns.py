"""Patterns, the groups of operations that become kernels, and how their loops map together."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from axloom.ir.axes import offset, real_axes, ties
from axloom.ir.cost import tileable_factors
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Map, Node, Reduce, outside_inputs
from axloom.ir.index import Var, stride_along

SharedLoop: TypeAlias = Mapping[Compute, Var]
"""One loop around a whole pattern: for each operation, which of its axes that loop is."""


class Kind(enum.Enum):
    TRIVIAL = enum.auto()
    REDUCE = enum.auto()
    CONTRACTION = enum.auto()
    OPAQUE = enum.auto()
    """External calls, scans and scatters, which merge with nothing."""


@dataclass(frozen=True, eq=False)
class Pattern:
    nodes: tuple[Compute, ...]
    """Empty for an external call."""
    loops: tuple[SharedLoop, ...]
    kind: Kind

    @staticmethod
    def of(node: Node) -> Pattern:
        if not isinstance(node, Map | Reduce):
            return Pattern((node,) if isinstance(node, Compute) else (), (), Kind.OPAQUE)
        kind = Kind.TRIVIAL if isinstance(node, Map) else Kind.REDUCE
        loops: tuple[SharedLoop, ...] = tuple({node: axis} for axis in real_axes(node.axes))
        return Pattern((node,), loops, Kind.CONTRACTION if tileable_factors(node) else kind)

    @cached_property
    def producers(self) -> dict[Tensor, Compute]:
        return {result: node for node in self.nodes for result in node.results}

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return outside_inputs(self.nodes)

    def shared_axes(self, node: Compute) -> set[Var]:
        return {loop[node] for loop in self.loops}


def merge_along_edges(producer: Pattern, consumer: Pattern) -> Pattern:
    """Keep the loops that are tied over every connecting value; `a + a.T` keeps neither."""
    edges = [
        (source, node, ties(node, tensor))
        for node in consumer.nodes
        for tensor in node.inputs
        if (source := producer.producers.get(tensor))
    ]
    pairs = (
        (upper, lower)
        for upper in producer.loops
        for lower in consumer.loops
        if all(tied.get(s.axes.index(upper[s])) is lower[node] for s, node, tied in edges)
    )
    return _merged(producer, consumer, list(pairs))


def merge_along_input(first: Pattern, second: Pattern, tensor: Tensor) -> Pattern:
    """For patterns that do not read each other: keep the loops that walk `tensor` alike."""
    steps = dict(_walks(second, tensor))
    pairs = [(loop, steps[step]) for step, loop in _walks(first, tensor) if step in steps]
    return _merged(first, second, pairs)


def _walks(pattern: Pattern, tensor: Tensor) -> Iterator[tuple[object, SharedLoop]]:
    node, read = next((n, r) for n in pattern.nodes for r in n.reads if r.tensor is tensor)
    seen = set()
    for loop in pattern.loops:
        step = stride_along(offset(read), loop[node]), loop[node].extent
        if step[0] not in (None, 0) and step not in seen:
            seen.add(step)
            yield step, loop


def _merged(
    first: Pattern, second: Pattern, pairs: Sequence[tuple[SharedLoop, SharedLoop]]
) -> Pattern:
    # In `a[i, i]` two loops of the producer meet one of the consumer; only one can be it.
    loops = {id(lower): {**upper, **lower} for upper, lower in pairs}
    kind = max(first.kind, second.kind, key=lambda kind: kind.value)
    return Pattern(first.nodes + second.nodes, tuple(loops.values()), kind)
