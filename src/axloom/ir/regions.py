"""Nodes that hold regions: bodies of further nodes, each with parameters and results.

Traversal (`all_nodes`), rewriting (`with_bodies`, `copied`), printing, verifying and interpreting
are written once, in terms of `regions`. A new kind of node, such as a loop or a branch, subclasses
`RegionNode`. It says what it means (`run`) and which tensors must agree (`connections`).
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypeVar

from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Graph, Node, Origin, Region, RunRegion, Sealed, SymbolValues
from axloom.ir.rewrite import Copier

Argument: TypeAlias = "str | int | tuple[Argument, ...] | None"
_Other = TypeVar("_Other", bound=Node)


@dataclass(frozen=True, eq=False)
class RegionNode(Sealed):
    origins: tuple[Origin, ...]
    regions: tuple[Region[Any], ...] = field()

    @abstractmethod
    def connections(self) -> Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        """Pairs of lists whose tensors pass values to each other, position by position."""

    def problems(self) -> Iterator[str]:
        for inner, outer in self.connections():
            if len(inner) != len(outer):
                yield f"{self.label} connects {len(inner)} tensors to {len(outer)}"
            for own, other in zip(inner, outer):
                if (own.shape, own.dtype) != (other.shape, other.dtype):
                    yield f"{own.name} stands for {other.name}, of another shape or dtype"

    def copied(self, copier: Copier) -> Self:
        regions = tuple(region.copied(Copier({}, copier.sizes)) for region in self.regions)
        return replace(super().copied(copier), regions=regions)


@dataclass(frozen=True, eq=False)
class Subgraph(RegionNode):
    """A node that runs its one region once, and so can be inlined."""

    @property
    def region(self) -> Region[Compute]:
        return self.regions[0]

    def connections(self) -> Iterable[tuple[Sequence[Tensor], Sequence[Tensor]]]:
        return (self.region.parameters, self.inputs), (self.region.results, self.results)

    def run(self, inputs: Sequence[Any], sizes: SymbolValues, inner: RunRegion) -> Sequence[Any]:
        return inner(self.region, inputs, sizes)

    def inlined(self, rename: Callable[[str], str] = str) -> Sequence[Compute]:
        """Nodes that compute the same results from the same inputs, without a region."""
        edges = {own: t for inner, outer in self.connections() for own, t in zip(inner, outer)}
        if all(own is outer for own, outer in edges.items()):
            return self.region.nodes
        copier = Copier(edges, rename=rename)
        return [node.copied(copier) for node in self.region.nodes]


@dataclass(frozen=True, eq=False)
class Composite(Subgraph):
    """A softmax, layer norm, attention or split, which sharding treats as one operator.

    Its region uses the graph's own tensors as parameters and results, so inlining copies nothing.
    """

    name: str
    along: int | None = None
    """The axis of the results that it acts on. No index shows this if a split has only one part."""

    @property
    def label(self) -> str:
        return f"composite {self.name}"

    def copied(self, copier: Copier) -> Self:
        region = self.region.copied(copier)
        return replace(Sealed.copied(self, copier), regions=(region,))


@dataclass(frozen=True)
class Step:
    """One call of the scheduling API: on the named tensors or, with none, on the whole schedule."""

    tensors: tuple[str, ...]
    method: str
    args: tuple[Argument, ...] = ()
    keywords: tuple[tuple[str, Argument], ...] = ()

    def __str__(self) -> str:
        subject = f"s[{', '.join(map(repr, self.tensors))}]" if self.tensors else "s"
        args = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.keywords)]
        return f"{subject}.{self.method}({', '.join(args)})"


@dataclass(frozen=True, eq=False)
class Scheduled(Subgraph):
    """A loop kernel with a user's schedule. Its region becomes one loop nest, and keeps the names
    of tensors and loops that `steps` refer to."""

    steps: tuple[Step, ...]
    at_fixed_sizes: Region[Compute] | None = None
    """If the steps need constant sizes: the region at the sizes that guards hold every call to."""


def expanded(nodes: Iterable[_Other | Composite]) -> list[_Other | Compute]:
    """`nodes` with every composite inlined."""
    return _inlined(nodes, Composite, str)


def unscheduled(
    nodes: Iterable[_Other | Scheduled], rename: Callable[[str], str] = str
) -> list[_Other | Compute]:
    """`nodes` with every scheduled kernel inlined, which drops its schedule."""
    return _inlined(nodes, Scheduled, rename)


def without_schedules(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(unscheduled(graph.nodes)))


def _inlined(
    nodes: Iterable[Node], kind: type[Subgraph], rename: Callable[[str], str]
) -> list[Any]:
    flat: list[Node] = []
    for node in nodes:
        if isinstance(node, kind):
            flat += node.inlined(rename)
        else:
            flat.append(node.with_bodies(lambda body: _inlined(body, kind, rename)))
    return flat
