"""Patterns: the groups of operations that clustering grows."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from axloom.ir.axes import real_axes
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Map, Node, Scan, Scatter, Sealed, outside_inputs
from axloom.ir.index import Var, hint
from axloom.ir.regions import in_place_writes, is_injective, region_of
from axloom.ir.work import example_work, instructions, tileable_factors

SharedLoop: TypeAlias = Mapping[Compute, Var]
"""One loop around a whole pattern: for each operation, which of its axes that loop is."""
Window: TypeAlias = tuple[int, int]
"""The least and the greatest offset from a loop's position."""


class Kind(enum.Enum):
    TRIVIAL = "trivial"
    """One map: elementwise, a view, a concatenation, a gather."""
    REDUCE = "reduce"
    TREE = "tree"
    """Reductions that feed one root reduction."""
    TREE_TRIVIAL = "tree+trivial"
    ANCHOR = "anchor"
    """Maps and reductions in one loop nest, with any number of outputs."""
    CONTRACTION = "contraction"
    """A matmul or convolution, or siblings that share a factor, with epilogues."""
    TILE = "tile"
    """Contractions and reductions that follow each other through a tile of rows."""
    STENCIL = "stencil"
    OPAQUE = "opaque"
    """An external call, a scheduled kernel, a scatter, or a scan with its epilogue."""


@dataclass(frozen=True)
class Halo:
    """A loop that a stencil's producers share only by computing more than their own slice."""

    loop: SharedLoop
    windows: Mapping[Compute, Window]
    """For each of those producers, the positions that one iteration needs."""


@dataclass(frozen=True, eq=False)
class Pattern:
    kind: Kind
    nodes: tuple[Compute, ...]
    """In dependency order. Empty for a sealed node."""
    loops: tuple[SharedLoop, ...] = ()
    work: int = 0
    volume: int = 0
    """The most elements that one of its operations streams. Like `work`, at the example sizes."""
    instructions: int = 0
    """For one element of each operation: a measure of its code."""
    contractions: tuple[Compute, ...] = ()
    halo: Halo | None = None
    sealed: Sealed | None = None

    @staticmethod
    def of(node: Node) -> Pattern:
        if isinstance(node, Sealed):
            return Pattern(Kind.OPAQUE, (), sealed=node)
        assert isinstance(node, Compute)
        loops: tuple[SharedLoop, ...] = tuple({node: axis} for axis in real_axes(node.axes))
        kind, volume = Kind.OPAQUE, node.iterations
        if isinstance(node, Scan):
            loops = tuple(loop for loop in loops if loop[node] is not node.axes[node.dim])
        elif isinstance(node, Scatter):
            loops = ()
        elif tileable_factors(node):
            kind, volume = Kind.CONTRACTION, node.result.size
        else:
            kind = Kind.TRIVIAL if isinstance(node, Map) else Kind.REDUCE
        sizes = example_work(node), hint(volume), instructions(node.expressions)
        return Pattern(kind, (node,), loops, *sizes, (node,) if kind is Kind.CONTRACTION else ())

    @property
    def members(self) -> tuple[Compute | Sealed, ...]:
        return (self.sealed,) if self.sealed else self.nodes

    @cached_property
    def producers(self) -> dict[Tensor, Compute]:
        return {result: node for node in self.nodes for result in node.results}

    @cached_property
    def results(self) -> tuple[Tensor, ...]:
        return tuple(result for node in self.members for result in node.results)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self.sealed.inputs if self.sealed else outside_inputs(self.nodes)

    @cached_property
    def readers(self) -> dict[Tensor, list[Compute | Sealed]]:
        """By storage, since a sealed node knows a tensor under its first shape."""
        readers: dict[Tensor, list[Compute | Sealed]] = {}
        for node in self.members:
            for tensor in node.inputs:
                readers.setdefault(tensor.storage, []).append(node)
        return readers

    @cached_property
    def write(self) -> Scatter | None:
        """The in-place scatter that it is, if it is one."""
        return next(iter(in_place_writes(self.nodes)), None)

    @property
    def is_ordered(self) -> bool:
        """Whether it may have to run on one thread, an element at a time."""
        if self.write:
            return not is_injective(region_of(self.write), self.write.over)
        return self.kind is Kind.OPAQUE

    def shared_axes(self, node: Compute) -> set[Var]:
        return {loop[node] for loop in self.loops}

    def joined(self, later: Pattern, loops: tuple[SharedLoop, ...]) -> Pattern:
        return Pattern(
            self.kind,
            self.nodes + later.nodes,
            loops,
            self.work + later.work,
            max(self.volume, later.volume),
            self.instructions + later.instructions,
            self.contractions + later.contractions,
        )

    def with_nodes(self, new: Mapping[Compute, Compute]) -> Pattern:
        """With only the operations in `new`, each replaced by one that has the same loops."""
        first, *others = (Pattern.of(new[node]) for node in self.nodes if node in new)
        if not others:
            return first
        loops = tuple({new[node]: loop[node] for node in new} for loop in self.loops)
        for other in others:
            first = first.joined(other, loops)
        lost_contractions = self.contractions and not first.contractions
        return replace(first, kind=Kind.ANCHOR if lost_contractions else self.kind)


def connecting(producer: Pattern, consumer: Pattern) -> list[Tensor]:
    return [tensor for tensor in producer.results if tensor.storage in consumer.readers]
