"""A stage: one operation of a kernel, with the loops that compute it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from axloom.compiler.loops.ir import Prefetch
from axloom.compiler.schedule.axes import lineage, significance, sources, unsplit
from axloom.compiler.schedule.domain import Domain
from axloom.compiler.schedule.journal import Journal
from axloom.errors import ScheduleError
from axloom.ir.axes import point_of, real_axes
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute, Map, Scan, Scatter
from axloom.ir.index import Atom, Index, Var, format_index
from axloom.ir.regions import determined_loops, is_injective

Anchor: TypeAlias = "tuple[Stage, Var]"


class Stage(Domain):
    """The stage of a Scatter only applies its updates; a Map stage before it makes the copy."""

    def __init__(self, node: Compute, journal: Journal) -> None:
        own = real_axes(node.over if isinstance(node, Scatter) else node.loops)
        super().__init__(node.result, own, journal)
        self.node = node
        self.siblings: list[Domain] = []
        """The loops of the results after the first, where a user may transform each."""
        self.anchors: frozenset[Anchor] = frozenset()
        """Loops of later stages that this one is computed in, though it has no counterpart."""
        self.sliding: Var | None = None
        """The root along which values are kept from one iteration of those loops to the next."""
        self.storage_order: list[Var] | None = None
        """A temporary's axes in memory, if not the default of `storage`."""
        self.prefetches: list[Prefetch] = []
        """Each is issued in the innermost loop that its address depends on."""

    @property
    def results(self) -> tuple[Tensor, ...]:
        return self.node.results

    @property
    def dims(self) -> tuple[Var, ...]:
        return self.node.axes

    @property
    def subjects(self) -> tuple[str, ...]:
        return (self.name,) if self.siblings else tuple(result.name for result in self.results)

    def carries(self, axis: Var) -> bool:
        node = self.node
        if isinstance(node, Scan):
            return bool(sources(axis, [node.axes[node.dim]]))
        if isinstance(node, Scatter):
            return not node.unordered and bool(sources(axis, set(node.over) - free_loops(node)))
        return bool(sources(axis, node.inner_axes))

    @property
    def is_elementwise(self) -> bool:
        """Whether it is a map, or a write to a region that may go in any order, as a map may."""
        node = self.node
        if isinstance(node, Scatter):
            return (
                node.in_place
                and not node.combiner
                and is_injective(node.result[node.at], node.over)
            )
        return isinstance(node, Map)

    def keeps_order(self, axis: Var) -> bool:
        return isinstance(self.node, Scan | Scatter) and self.carries(axis)

    @property
    def storage(self) -> Sequence[Var]:
        return self.storage_order or self.default_storage

    @property
    def default_storage(self) -> list[Var]:
        """One axis for each loop that is no reduction, the vectorised pieces last."""
        kept = [a for a in self.loops if isinstance(self.node, Scan) or not self.carries(a)]
        families = [unsplit(axis) for axis in kept]
        last = self.lane and unsplit(self.lane)
        return sorted(
            kept, key=lambda a: (unsplit(a) is last, families.index(unsplit(a)), significance(a))
        )

    def for_sibling(self, result: Tensor) -> Domain:
        """A copy of these loops, for another result of the operation."""
        sibling = _Sibling(result, self.dims, self.journal)
        sibling.operation = self
        for name in ("roots", "broadcasts", "trivial", "labels", "compute_at", "max_producer"):
            setattr(sibling, name, getattr(self, name))
        sibling.loops = list(self.loops)
        return sibling

    def lay_out(self, order: Sequence[Var]) -> None:
        """Keep a temporary with these loops as its axes, whatever becomes of them later."""
        own = self.default_storage
        if len(order) != len(own) or set(order) != set(own):
            raise ScheduleError(
                f"{self.name}: a layout lists once each loop that is no reduction, "
                f"{self.listed(own)}, not {self.listed(order)}"
            )
        self.record("layout", *order)
        self.storage_order = list(order)

    def slide(self, root: Var) -> None:
        if root not in self.loops or root not in self.dims:
            raise self.refusal(root, "only an axis of the tensor that is not split can slide")
        self.record("slide", root)
        self.sliding = root

    def prefetch(self, tensor: Tensor, offset: Index) -> None:
        def name(atom: Atom) -> str:
            return self.label(atom) if isinstance(atom, Var) else repr(atom)

        if self.journal.is_open:
            self.record("prefetch", tensor.name, format_index(offset, name))
        self.prefetches = [*self.prefetches, Prefetch(tensor, offset)]

    def check_new_loops(self, loops: Sequence[Var]) -> None:
        super().check_new_loops(loops)
        made = {ancestor for axis in loops for ancestor in lineage(axis)}
        for axis in (a for a in self.storage_order or () if a not in made and not self.is_idle(a)):
            raise self.refusal(axis, "it is an axis of the layout, so cannot be undone")


class _Sibling(Domain):
    operation: Stage

    def carries(self, axis: Var) -> bool:
        return self.operation.carries(axis)


def free_loops(node: Scatter) -> frozenset[Var]:
    """Those whose steps update different elements. A copy shares only loops that are its axes."""
    if node.in_place:
        return determined_loops(node.result[node.at])
    return frozenset(index for index in node.at if isinstance(index, Var))


def own_element(node: Compute, result: Tensor) -> Read:
    """The element of `result` that an iteration of `node` writes."""
    if isinstance(node, Scatter):
        return result[node.at]
    return result[point_of(node.axes)]
