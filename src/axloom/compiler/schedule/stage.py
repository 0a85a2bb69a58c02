"""A stage: one operation of a kernel, with the loops that compute it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from axloom.compiler.loops.ir import Mark, Prefetch
from axloom.compiler.schedule.axes import (
    Derived,
    Inner,
    Merged,
    Outer,
    lineage,
    restricted,
    roots,
    significance,
    sources,
    unsplit,
)
from axloom.errors import ScheduleError
from axloom.ir.accesses import determined_loops, is_injective
from axloom.ir.axes import point_of, real_axes
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute, Map, Scan, Scatter
from axloom.ir.index import Atom, Index, Var, format_index
from axloom.ir.regions import Argument, Step


class Journal:
    def __init__(self, is_open: bool) -> None:
        self.is_open = is_open
        self.steps: list[Step] = []
        self.names: frozenset[str] = frozenset()
        """Of tensors. None is given twice, so that a step's subject is never in doubt."""

    def add(
        self, tensors: tuple[str, ...], method: str, /, *args: Argument, **given: Argument
    ) -> None:
        if not self.is_open:
            return
        keywords = tuple((name, value) for name, value in given.items() if value is not None)
        self.steps.append(Step(tensors, method, args, keywords))

    @contextlib.contextmanager
    def as_one_step(self) -> Iterator[None]:
        """What is done inside belongs to the step last added."""
        was_open, self.is_open = self.is_open, False
        try:
            yield
        finally:
            self.is_open = was_open


_LARGEST_FACTOR = 1 << 30
_LONGEST_NAME = 500
"""A loop's name spells out the steps behind it, which merging its own pieces again doubles."""


class Domain:
    """By itself, that of an input or a sibling: it computes nothing, but relays positions.

    A step that is refused raises ScheduleError and changes nothing.
    """

    def __init__(self, tensor: Tensor, dims: Sequence[Var], journal: Journal) -> None:
        self._tensor, self._dims, self.journal = tensor, tuple(dims), journal
        self.roots: tuple[Var, ...] = tuple(dims)
        """The loops before any step."""
        self.loops: list[Var] = list(dims)
        self.marks: dict[Var, Mark] = {}
        self.broadcasts: frozenset[Var] = frozenset()
        """Roots that stand for an axis of extent 1. Each is the loop that readers expand it to."""
        self.trivial: frozenset[Var] = frozenset()
        """The broadcasts that are reduced."""
        self.torn: frozenset[Var] = frozenset()
        """The broadcasts that readers expand to different loops."""
        self.labels: dict[Var, str] = {}
        """The user's names for the roots."""
        self.compute_at = 0
        """How many of `loops` are shared with every consumer."""
        self.max_producer = 0
        """How many of `loops` some producer is inside."""

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self._tensor,)

    @property
    def dims(self) -> tuple[Var, ...]:
        """One for each axis of the tensor."""
        return self._dims

    @property
    def name(self) -> str:
        return self.results[0].name

    @property
    def real_roots(self) -> list[Var]:
        return [root for root in self.roots if root not in self.broadcasts]

    @property
    def lane(self) -> Var | None:
        return next((axis for axis, mark in self.marks.items() if mark is Mark.VECTORIZE), None)

    def carries(self, axis: Var) -> bool:
        """Whether iterations of `axis` build on each other, as those of a reduction do."""
        return False

    def keeps_order(self, axis: Var) -> bool:
        """Whether the iterations of `axis` must run one by one, as those of a scan must."""
        return False

    def is_idle(self, axis: Var) -> bool:
        """Whether `axis` is made of broadcasts alone."""
        return bool(self.broadcasts) and self.broadcasts.issuperset(roots(axis))

    def label(self, axis: Var) -> str:
        if axis in self.labels or not isinstance(axis, Derived):
            return self.labels.get(axis, axis.name)
        if isinstance(axis, Merged):
            return "_".join(map(self.label, axis.parents))
        return self.label(axis.parents[0]) + ("o" if isinstance(axis, Outer) else "i")

    def refusal(self, axis: Var, rule: str) -> ScheduleError:
        return ScheduleError(f"{self.name}, loop {self.label(axis)}: {rule}")

    def split(self, axis: Var, factor: int) -> tuple[Var, Var]:
        position = self._free_position(axis)
        if not 1 <= factor <= _LARGEST_FACTOR:
            raise self.refusal(axis, f"a split needs a factor from 1 to 2**30, not {factor}")
        self.record("split", axis, factor)
        parts = Outer(axis, factor), Inner(axis, factor)
        self.loops[position : position + 1] = parts
        return parts

    def merge(self, outer: Var, inner: Var) -> Var:
        """The product of two axes, in the place of `inner`."""
        self._free_position(outer)
        position = self._free_position(inner)
        if outer is inner:
            raise self.refusal(outer, "a loop cannot be merged with itself")
        if not self.can_merge(outer, inner):
            raise self.refusal(outer, f"only one of it and {self.label(inner)} is reduced")
        if len(outer.name) + len(inner.name) > _LONGEST_NAME:
            raise ScheduleError(f"{self.name}: its loops have been split and merged too often")
        self.record("merge", outer, inner)
        self.loops[position] = merged = Merged(outer, inner)
        self.loops.remove(outer)
        return merged

    def can_merge(self, outer: Var, inner: Var) -> bool:
        either_is_idle = self.is_idle(outer) or self.is_idle(inner)
        return either_is_idle or self.carries(outer) == self.carries(inner)

    def reorder(self, order: Sequence[Var]) -> None:
        if len(order) != len(self.loops) or set(order) != set(self.loops):
            given, own = self.listed(order), self.listed(self.loops)
            raise ScheduleError(f"{self.name}: {given} is no permutation of its loops, {own}")
        if list(order) != self.loops:
            self.check_new_loops(order)
            self.record("reorder", *order)
            self.loops = list(order)

    def move_first(self, axes: Sequence[Var]) -> None:
        self.reorder([*axes, *(axis for axis in self.loops if axis not in axes)])

    def move_last(self, axes: Sequence[Var]) -> None:
        self.reorder([*(axis for axis in self.loops if axis not in axes), *axes])

    def squeeze(self) -> None:
        """Forget the broadcasts: they stay out of the loops, as if the tensor had no such axes."""
        real = self.real_roots
        kept = {axis: part for axis in self.loops if (part := restricted(axis, real))}
        self.check_new_loops(list(kept.values()))
        self.record("squeeze")
        self.marks = {kept[axis]: mark for axis, mark in self.marks.items() if axis in kept}
        self.roots, self.loops = tuple(real), list(kept.values())
        self.broadcasts = self.trivial = self.torn = frozenset()

    def mark(self, axis: Var, mark: Mark) -> None:
        self._position(axis)
        if self.marks.get(axis, mark) is not mark:
            raise self.refusal(axis, f"it is already marked {self.marks[axis].value}")
        if mark is Mark.PARALLEL and self.carries(axis):
            raise self.refusal(
                axis,
                "it is reduced, and nothing would combine the threads' partial results; "
                "use rfactor, and make the loop parallel in the partial results",
            )
        if mark is Mark.VECTORIZE and self.keeps_order(axis):
            raise self.refusal(axis, "its iterations depend on each other")
        if mark is Mark.VECTORIZE and self.lane not in (None, axis):
            raise self.refusal(axis, "another of the tensor's loops is vectorized already")
        if mark is Mark.VECTORIZE and axis is not self.loops[-1]:
            self._refuse_if_shared(self.loops.index(axis))
        self.record(mark.value, axis)
        self.marks[axis] = mark

    def derive(self, axis: Var) -> None:
        """Repeat the steps that make `axis` from the loops."""
        if axis in self.loops or not isinstance(axis, Derived):
            return
        for parent in axis.parents:
            self.derive(parent)
        if isinstance(axis, Outer | Inner):
            self.split(axis.whole, axis.factor)
        else:
            self.merge(*axis.parents)

    def can_derive(self, axis: Var) -> bool:
        """Whether `axis` is a loop already, or can be made from the loops."""
        if axis in self.loops:
            return True
        return isinstance(axis, Derived) and all(map(self.can_derive, axis.parents))

    def lead_with(self, axes: Sequence[Var]) -> None:
        """Make those of `axes` that can be made from the loops, and put them first."""
        made = []
        for axis in axes:
            if self.can_derive(axis):
                self.derive(axis)
                made.append(axis)
        self.move_first(made)

    def replace_loops(self, loops: Sequence[Var]) -> None:
        """A loop that is undone loses its mark."""
        self.marks = {axis: mark for axis, mark in self.marks.items() if axis in loops}
        self.check_new_loops(loops)
        self.loops = list(loops)

    def check_new_loops(self, loops: Sequence[Var]) -> None:
        """Refuse other loops in place of these, if they disturb one that is settled."""
        for position, axis in enumerate(self.loops):
            if axis not in loops:
                self._free_position(axis)
            elif loops.index(axis) != position:
                self._refuse_if_shared(position)
        ordered = [*filter(self.keeps_order, self.loops)]
        if ordered != [*filter(self.keeps_order, loops)]:
            raise self.refusal(ordered[0], "its updates must keep their order")

    def record(self, method: str, *args: Var | Argument, **keywords: Argument) -> None:
        if self.journal.is_open:
            given = (self.reference(arg) if isinstance(arg, Var) else arg for arg in args)
            self.journal.add(self.subjects, method, *given, **keywords)

    @property
    def subjects(self) -> tuple[str, ...]:
        """The tensors that a step on these loops is addressed to."""
        return (self.name,)

    def reference(self, axis: Var) -> str | int:
        """How a script refers to `axis`: by name, unless another loop has the same."""
        labels = [*map(self.label, self.loops)]
        is_ambiguous = axis in self.loops and labels.count(self.label(axis)) > 1
        return self.loops.index(axis) if is_ambiguous else self.label(axis)

    def listed(self, axes: Iterable[Var]) -> str:
        return f"[{', '.join(map(self.label, axes))}]"

    def _position(self, axis: Var) -> int:
        if axis not in self.loops:
            own = self.listed(self.loops)
            raise ScheduleError(f"{self.name} has no loop {self.label(axis)}; it has {own}")
        return self.loops.index(axis)

    def _refuse_if_shared(self, position: int) -> None:
        if position < max(self.compute_at, self.max_producer):
            other = "its consumers" if position < self.compute_at else "a producer"
            rule = f"it is shared with {other}, so cannot change; transform first, then inline"
            raise self.refusal(self.loops[position], rule)

    def _free_position(self, axis: Var) -> int:
        position = self._position(axis)
        self._refuse_if_shared(position)
        if axis in self.marks:
            raise self.refusal(axis, f"it is marked {self.marks[axis].value}, so cannot change")
        if self.keeps_order(axis):
            raise self.refusal(axis, "its updates must keep their order")
        return position


def names_of(domains: Iterable[Domain]) -> tuple[str, ...] | None:
    """A selection, as a script gives it."""
    return tuple(domain.name for domain in domains) or None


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
