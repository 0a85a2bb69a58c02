"""What fusion produces: a *cluster* is one loop nest, and a *kernel* is one launch of several."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from axloom.ir.axes import real_axes
from axloom.ir.checks import can_raise
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Origin, joined_origins, outside_inputs
from axloom.ir.index import Index, Symbol, Var
from axloom.ir.printer import Printer
from axloom.ir.regions import Scheduled, Step
from axloom.ir.rewrite import Copier
from axloom.ir.work import work_of


@dataclass(frozen=True)
class Stencil:
    """A loop of the consumers, cut into tiles of `length`, that reads its producers at offsets."""

    axis: Var
    length: int
    windowed: tuple[Var, ...]
    """The producers' matching loops. Each tile computes only the window of them that it reads."""


@dataclass(frozen=True, eq=False)
class Cluster:
    """Operations in one loop nest, which becomes one native function."""

    nodes: tuple[Compute, ...]
    """In dependency order. Loops that are tied through a tensor use one variable."""
    outputs: tuple[Tensor, ...]
    """Every other result is a temporary."""
    shared: tuple[Var, ...]
    """The axes that all nodes have and every read ties, so their iterations are independent."""
    stencil: Stencil | None = None
    prelude: tuple[Cluster, ...] = ()
    """Small clusters that each thread runs first, into memory of its own."""
    steps: tuple[Step, ...] | None = None
    """A user's schedule. Every node then has loops of its own, and all keep the user's names."""
    phase_of: tuple[Cluster, int] | None = None
    """If a user's schedule takes several kernels: the whole cluster, and this phase's number."""
    panels: frozenset[Tensor] = frozenset()
    """Inputs that are already packed for the contraction that reads them."""
    undo: Cluster | None = None
    """For a write to an argument: the cluster that restores it if the call fails later."""

    @cached_property
    def all_nodes(self) -> tuple[Compute, ...]:
        return (*(node for cluster in self.prelude for node in cluster.nodes), *self.nodes)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return outside_inputs(self.all_nodes)

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return self.inputs + self.outputs

    @property
    def origins(self) -> tuple[Origin, ...]:
        return joined_origins(self.all_nodes)

    def source_lines(self) -> str:
        """The user's lines that it computes, each with its operations, as errors quote them."""
        places: dict[str, dict[str, None]] = {}
        for origin in self.origins:
            places.setdefault(origin.quoted.rstrip(), {})[origin.operation] = None
        return "\n".join(f"{place}  ({', '.join(names)})" for place, names in places.items())

    @property
    def is_pointwise(self) -> bool:
        return all(len(real_axes(node.loops)) == len(self.shared) for node in self.nodes)

    @cached_property
    def can_raise(self) -> bool:
        return any(map(can_raise, self.all_nodes))

    @cached_property
    def work(self) -> Index:
        """The estimated total, in element-instructions."""
        return sum(map(work_of, self.nodes), start=0)

    @cached_property
    def signature(self) -> tuple[str, tuple[Symbol, ...]]:
        """A text that is equal for clusters that can share machine code, and the symbols in it."""
        if self.phase_of:  # Its loops may use sizes that its own nodes do not.
            whole, number = self.phase_of
            return f"phase {number} of\n{whole.signature[0]}", whole.signature[1]
        printer = Printer(anonymous=True)
        lines = [f"in {printer.declaration(tensor)}" for tensor in self.inputs]
        for cluster in (*self.prelude, self):
            lines += map(printer.node, cluster.nodes)
            lines.append(f"out {', '.join(map(printer.name, cluster.outputs))}")
            lines.append(f"shared {printer.indices(cluster.shared)}")
            if stencil := cluster.stencil:
                loops = printer.indices((stencil.axis, *stencil.windowed))
                lines.append(f"tiles of {stencil.length} along {loops}")
        lines += (f"panels {printer.name(t)}" for t in self.inputs if t in self.panels)
        if self.steps is not None:
            names = [t.name for node in self.nodes for t in (*node.inputs, *node.results)]
            names += (loop.name for node in self.nodes for loop in node.loops)
            lines += [f"schedule for {names!r}", *map(str, self.steps)]
        lines.append(f"least sizes {[symbol.minimum for symbol in printer.symbols]}")
        return "\n".join(lines), tuple(printer.symbols)


def cluster_of(node: Scheduled) -> Cluster:
    """The cluster's arguments have the kernel's own names, and the memory of the node's tensors."""
    body = node.at_fixed_sizes or node.region
    aliases = {
        own: replace(own, strides=outer.layout, alias_of=outer.storage)
        for own, outer in zip((*body.parameters, *body.results), (*node.inputs, *node.results))
    }
    copy = body.copied(Copier(aliases))
    return Cluster(copy.nodes, copy.results, (), steps=node.steps)


@dataclass(frozen=True, eq=False)
class Kernel:
    """One launch: work that threads do with no barrier between them."""

    independent: tuple[Cluster, ...]
    """Clusters whose iteration spaces are concatenated and divided among the threads."""
    tail: tuple[Cluster, ...] = ()
    """Clusters that the last thread to finish runs in order, so that no thread has to wait."""

    @property
    def clusters(self) -> tuple[Cluster, ...]:
        return self.independent + self.tail

    @property
    def waves(self) -> tuple[tuple[Cluster, ...], ...]:
        """The groups of clusters that may run at the same time, in order."""
        return self.independent, *((cluster,) for cluster in self.tail)


def clusters_in(steps: Iterable[object]) -> list[Cluster]:
    """The clusters of those steps that are kernels."""
    return [cluster for step in steps if isinstance(step, Kernel) for cluster in step.clusters]
