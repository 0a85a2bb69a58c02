"""A stage: one operation of a kernel, with the loops that compute it."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.errors import ScheduleError
from axloom.ir.axes import real_axes
from axloom.ir.graph import Compute, Scan, Scatter
from axloom.ir.index import Var
from axloom.loops.ir import Mark, Prefetch
from axloom.schedule.domain import (
    Derived,
    Inner,
    Merged,
    Outer,
    lineage,
    significance,
    sources,
    unsplit,
)


class Stage:
    """A step that would change the result raises ScheduleError and changes nothing.

    The stage of a Scatter only applies its updates; a Map stage before it makes the copy.
    """

    def __init__(self, node: Compute) -> None:
        self.node = node
        self.loops: list[Var] = list(
            real_axes(node.over if isinstance(node, Scatter) else node.loops)
        )
        self.marks: dict[Var, Mark] = {}
        self.prefetches: list[Prefetch] = []
        """Each is issued in the innermost loop that its address depends on."""
        self.compute_at = 0
        """How many of `loops` are shared with every consumer."""
        self.context: tuple[Var, ...] = ()
        """The consumers' loops around this stage: those shared, and any that it is repeated in."""
        self.position: int | None = None
        """The `compute_at` that inlining must give, not the deepest that repeats nothing."""
        self.storage_order: Sequence[Var] | None = None
        """A temporary's axes in memory, if not the default of `storage`."""

    @property
    def name(self) -> str:
        return self.node.result.name

    @property
    def nest(self) -> tuple[Var, ...]:
        """All the loops around the statement."""
        return (*self.context, *self.loops[self.compute_at :])

    @property
    def lane(self) -> Var | None:
        return next((axis for axis, mark in self.marks.items() if mark is Mark.VECTORIZE), None)

    def carries(self, axis: Var) -> bool:
        """Whether iterations of `axis` build on each other, as those of a reduction do."""
        node = self.node
        if isinstance(node, Scan):
            return bool(sources(axis, [node.axes[node.dim]]))
        if isinstance(node, Scatter):
            return bool(sources(axis, set(node.over).difference(node.at)))
        return bool(sources(axis, node.inner_axes))

    @property
    def storage(self) -> Sequence[Var]:
        """One axis for each loop that is no reduction, the vectorised pieces last."""
        if self.storage_order is not None:
            return self.storage_order
        kept = [a for a in self.loops if isinstance(self.node, Scan) or not self.carries(a)]
        families = [unsplit(axis) for axis in kept]
        last = self.lane and unsplit(self.lane)
        return sorted(
            kept, key=lambda a: (unsplit(a) is last, families.index(unsplit(a)), significance(a))
        )

    def split(self, axis: Var, factor: int) -> tuple[Var, Var]:
        position = self._free_position(axis)
        if factor < 1:
            raise ScheduleError(f"{self.name}: cannot split {axis} by {factor}")
        parts = Outer(axis, factor), Inner(axis, factor)
        self.loops[position : position + 1] = parts
        return parts

    def merge(self, outer: Var, inner: Var) -> Var:
        """The product of two axes, in the place of `inner`."""
        self._free_position(outer)
        position = self._free_position(inner)
        if outer is inner or self.carries(outer) != self.carries(inner):
            raise ScheduleError(f"{self.name}: cannot merge {outer} with {inner}: one is reduced")
        self.loops[position] = merged = Merged(outer, inner)
        self.loops.remove(outer)
        return merged

    def reorder(self, order: Sequence[Var]) -> None:
        if len(order) != len(self.loops) or set(order) != set(self.loops):
            raise ScheduleError(f"{self.name}: {list(order)} is no permutation of {self.loops}")
        if list(order[: self.compute_at]) != self.loops[: self.compute_at]:
            raise ScheduleError(f"{self.name}: its first {self.compute_at} loops are shared")
        if self.lane not in (None, *order[-1:]):
            raise ScheduleError(f"{self.name}: {self.lane} is vectorized, so must stay innermost")
        if self._is_ordered and [*filter(self.carries, order)] != [
            *filter(self.carries, self.loops)
        ]:
            raise ScheduleError(f"{self.name}: its updates must keep their order")
        self.loops = list(order)

    def move_first(self, axes: Sequence[Var]) -> None:
        self.reorder([*axes, *(axis for axis in self.loops if axis not in axes)])

    def move_last(self, axes: Sequence[Var]) -> None:
        self.reorder([*(axis for axis in self.loops if axis not in axes), *axes])

    def mark(self, axis: Var, mark: Mark) -> None:
        self._position(axis)
        if mark is Mark.PARALLEL:
            raise ScheduleError(f"{self.name}: only loops of the whole kernel can be parallel")
        if not isinstance(axis.extent, int):
            raise ScheduleError(f"{self.name}: {axis} needs a constant extent to {mark.value}")
        if mark is Mark.VECTORIZE and self._is_ordered and self.carries(axis):
            raise ScheduleError(f"{self.name}: iterations of {axis} depend on each other")
        if mark is Mark.VECTORIZE and axis.extent & (axis.extent - 1):
            raise ScheduleError(f"{self.name}: {axis} needs a power of two as extent to vectorize")
        if mark is Mark.VECTORIZE and axis is not self.loops[-1]:
            raise ScheduleError(f"{self.name}: only the innermost loop can be vectorized")
        self.marks[axis] = mark

    def can_derive(self, axis: Var) -> bool:
        """Whether `axis` is a loop already, or can be made from the loops."""
        if axis in self.loops:
            return True
        return isinstance(axis, Derived) and all(map(self.can_derive, axis.parents))

    def derive(self, axis: Var) -> None:
        """Replay the steps that make `axis`."""
        if axis in self.loops or not isinstance(axis, Derived):
            return
        for parent in axis.parents:
            self.derive(parent)
        if isinstance(axis, Outer | Inner):
            self.split(axis.whole, axis.factor)
        else:
            self.merge(*axis.parents)

    def replay(self, axes: Sequence[Var]) -> None:
        """Make those of another stage's `axes` that this one has the roots for its first loops."""
        replayed = []
        for axis in axes:
            if self.can_derive(axis):
                self.derive(axis)
                replayed.append(axis)
        self.move_first(replayed)

    def pieces(self, axis: Var) -> list[Var]:
        """The loops made from `axis`."""
        return [loop for loop in self.loops if axis in lineage(loop)]

    @property
    def _is_ordered(self) -> bool:
        return isinstance(self.node, Scan | Scatter)

    def _position(self, axis: Var) -> int:
        if axis not in self.loops:
            raise ScheduleError(f"{self.name} has no loop {axis}; it has {self.loops}")
        return self.loops.index(axis)

    def _free_position(self, axis: Var) -> int:
        position = self._position(axis)
        if position < self.compute_at or axis in self.marks:
            raise ScheduleError(f"{self.name}: {axis} is already shared or marked")
        if self._is_ordered and self.carries(axis):
            raise ScheduleError(f"{self.name}: its updates along {axis} must keep their order")
        return position
