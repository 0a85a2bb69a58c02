"""A stage is one operation of a loop nest, with the loops that compute it and the steps that
transform those. The terms are nvFuser's: a tensor's loops are its *domain*, and a *position* counts
loops from the outermost."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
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
    unsplit,
)
from axloom.errors import ScheduleError
from axloom.ir.axes import determined_loops, is_injective, point_of, real_axes
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import AlongRows, Compute, Map, Scan, Scatter, Sort
from axloom.ir.index import Atom, Index, Var, format_index
from axloom.ir.regions import Argument, Step


class Journal:
    """While open, records the steps that a scheduler takes, as a user would write them."""

    def __init__(self, is_open: bool) -> None:
        self.is_open = is_open
        self.steps: list[Step] = []
        self.names: frozenset[str] = frozenset()
        """Every tensor name so far. None is reused, so that steps are unambiguous."""

    def add(self, on: tuple[str, ...], method: str, /, *args: Argument, **given: Argument) -> None:
        if self.is_open:
            keywords = tuple((name, value) for name, value in given.items() if value is not None)
            self.steps.append(Step(on, method, args, keywords))

    @contextlib.contextmanager
    def as_one_step(self) -> Iterator[None]:
        """Record nothing inside, because the last step recorded implies it."""
        was_open, self.is_open = self.is_open, False
        try:
            yield
        finally:
            self.is_open = was_open


_LARGEST_FACTOR = 1 << 30
_LONGEST_NAME = 500
"""In characters. A loop's name spells out its derivation, so repeated merges can double it."""


class Domain:
    """A tensor's loops. A plain domain belongs to an input, or to a *sibling* (a further result of
    an operation). It computes nothing, but replay and inlining propagate through it.

    A step that is refused raises ScheduleError and changes nothing.
    """

    def __init__(self, tensor: Tensor, dims: Sequence[Var], journal: Journal) -> None:
        self._tensor, self._dims, self.journal = tensor, tuple(dims), journal
        self.operation: Stage | None = None
        """For a sibling, the stage that computes it."""
        self.roots: tuple[Var, ...] = tuple(dims)
        """The loops before any step."""
        self.loops: list[Var] = list(dims)
        self.marks: dict[Var, Mark] = {}
        self.broadcasts: frozenset[Var] = frozenset()
        """The axes of extent 1, each represented by the reader's loop that broadcasts it."""
        self.trivial: frozenset[Var] = frozenset()
        """The broadcasts that are reduced."""
        self.torn: frozenset[Var] = frozenset()
        """The broadcasts that readers expand to different loops."""
        self.labels: dict[Var, str] = {}
        """The user's names for the roots."""
        self.compute_at = 0
        """How many of `loops` are shared with every consumer."""
        self.max_producer = 0
        """How many of `loops` are shared with some producer."""

    @property
    def results(self) -> tuple[Tensor, ...]:
        return (self._tensor,)

    @property
    def dims(self) -> tuple[Var, ...]:
        """One variable for each axis of the tensor."""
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
        """Whether iterations of `axis` depend on each other, as those of a reduction do."""
        return self.operation is not None and self.operation.carries(axis)

    def keeps_order(self, axis: Var) -> bool:
        """Whether the iterations of `axis` must run one by one, as those of a scan must."""
        return False

    def is_scanned(self, axis: Var) -> bool:
        """Whether `axis` is the last loop of a scan. It may be split, and a vector may scan it."""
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
        position = self._free_position(axis, stays_in_order=self.is_scanned(axis))
        if not 1 <= factor <= _LARGEST_FACTOR:
            raise self.refusal(axis, f"a split needs a factor from 1 to 2**30, not {factor}")
        self.record("split", axis, factor)
        parts = Outer(axis, factor), Inner(axis, factor)
        self.loops[position : position + 1] = parts
        return parts

    def merge(self, outer: Var, inner: Var) -> Var:
        """Replace two loops by their product, in the place of `inner`."""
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
        """Drop the broadcasts from the loops, as if the tensor had no such axes."""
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
        if mark is Mark.VECTORIZE and self.keeps_order(axis) and not self.is_scanned(axis):
            raise self.refusal(axis, "its iterations depend on each other")
        if mark is Mark.VECTORIZE and self.lane not in (None, axis):
            raise self.refusal(axis, "another of the tensor's loops is vectorized already")
        if mark is Mark.VECTORIZE and axis is not self.loops[-1]:
            self._refuse_if_shared(self.loops.index(axis))
        self.record(mark.value, axis)
        self.marks[axis] = mark

    def derive(self, axis: Var) -> Var:
        """Repeat the splits and merges that make `axis` from the current loops."""
        if axis not in self.loops and isinstance(axis, Derived):
            parents = list(map(self.derive, axis.parents))
            if isinstance(axis, Outer | Inner):
                self.split(axis.whole, axis.factor)
            else:
                self.merge(*parents)
        return axis

    def can_derive(self, axis: Var) -> bool:
        """Whether `axis` is a loop already, or can be made from the loops."""
        if axis in self.loops:
            return True
        return isinstance(axis, Derived) and all(map(self.can_derive, axis.parents))

    def lead_with(self, axes: Sequence[Var]) -> None:
        """Derive those of `axes` that can be derived from the loops, and put them first."""
        self.move_first([self.derive(axis) for axis in axes if self.can_derive(axis)])

    def replace_loops(self, loops: Sequence[Var]) -> None:
        """A loop that disappears loses its mark."""
        self.marks = {axis: mark for axis, mark in self.marks.items() if axis in loops}
        self.check_new_loops(loops)
        self.loops = list(loops)

    def check_new_loops(self, loops: Sequence[Var]) -> None:
        """Refuse `loops` if they would remove or move a loop that is marked, shared or ordered."""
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
        """The tensors that a recorded step on these loops names."""
        return (self.name,)

    def reference(self, axis: Var) -> str | int:
        """How a script refers to `axis`: by name, or by number if the name is ambiguous."""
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

    def _free_position(self, axis: Var, stays_in_order: bool = False) -> int:
        position = self._position(axis)
        self._refuse_if_shared(position)
        if axis in self.marks:
            raise self.refusal(axis, f"it is marked {self.marks[axis].value}, so cannot change")
        if self.keeps_order(axis) and not stays_in_order:
            raise self.refusal(axis, "its updates must keep their order")
        return position


def names_of(domains: Iterable[Domain]) -> tuple[str, ...] | None:
    """The `selected` argument of a recorded step."""
    return tuple(domain.name for domain in domains) or None


Anchor: TypeAlias = "tuple[Stage, Var]"


class Stage(Domain):
    """An operation and its loops. A scatter's stage only applies the updates; a map before it
    copies the base. A sort's stage orders a whole row at once, so has only the batch's loops."""

    def __init__(self, node: Compute, journal: Journal) -> None:
        own = real_axes(node.over if isinstance(node, Scatter) else node.loops)
        own = real_axes(node.batch) if isinstance(node, Sort) else own
        super().__init__(node.result, own, journal)
        self.node = node
        self.siblings: list[Domain] = []
        """The domains of the results after the first. Only a user's schedule has them."""
        self.anchors: frozenset[Anchor] = frozenset()
        """Loops of later stages that enclose this stage, which has no matching loops."""
        self.sliding: Var | None = None
        """The root along which values are reused from one iteration of those loops to the next."""
        self.storage_order: list[Var] | None = None
        """The axes of the temporary in memory, if not `default_storage`."""
        self.prefetches: list[Prefetch] = []
        """Each prefetch is issued in the innermost loop that its address depends on."""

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
        carried: Collection[Var] = node.inner_axes
        if isinstance(node, AlongRows):
            carried = [node.axes[node.dim]]
        elif isinstance(node, Scatter):
            carried = () if node.unordered else set(node.over) - free_loops(node)
        return bool(carried) and not set(carried).isdisjoint(lineage(axis))

    @property
    def is_elementwise(self) -> bool:
        """Whether this is a map, or an in-place write whose iterations are as independent."""
        node = self.node
        if isinstance(node, Scatter) and node.in_place and not node.combiner:
            return is_injective(node.result[node.at], node.over)
        return isinstance(node, Map)

    def keeps_order(self, axis: Var) -> bool:
        return isinstance(self.node, (Scan, Scatter)) and self.carries(axis)

    def is_scanned(self, axis: Var) -> bool:
        return isinstance(self.node, Scan) and [*filter(self.carries, self.loops)][-1:] == [axis]

    @property
    def storage(self) -> Sequence[Var]:
        return self.storage_order or self.default_storage

    @property
    def default_storage(self) -> list[Var]:
        """One axis for each loop that is not reduced, with the vectorized axis last."""
        kept = [a for a in self.loops if isinstance(self.node, Scan) or not self.carries(a)]
        families = [unsplit(axis) for axis in kept]
        last = self.lane and unsplit(self.lane)
        return sorted(
            kept, key=lambda a: (unsplit(a) is last, families.index(unsplit(a)), significance(a))
        )

    def for_sibling(self, result: Tensor) -> Domain:
        """A copy of these loops, for another result of the operation."""
        sibling = Domain(result, self.dims, self.journal)
        sibling.operation = self
        for name in ("roots", "broadcasts", "trivial", "labels", "compute_at", "max_producer"):
            setattr(sibling, name, getattr(self, name))
        sibling.loops = list(self.loops)
        return sibling

    def lay_out(self, order: Sequence[Var]) -> None:
        """Store the temporary with these loops as its axes, even if they are transformed later."""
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

    def prefetch(self, tensor: Tensor, offset: Index, is_near: bool = False) -> None:
        def name(atom: Atom) -> str:
            return self.label(atom) if isinstance(atom, Var) else repr(atom)

        if self.journal.is_open:
            self.record("prefetch", tensor.name, format_index(offset, name))
        self.prefetches.append(Prefetch(tensor, offset, is_near))

    def check_new_loops(self, loops: Sequence[Var]) -> None:
        super().check_new_loops(loops)
        made = {ancestor for axis in loops for ancestor in lineage(axis)}
        for axis in (a for a in self.storage_order or () if a not in made and not self.is_idle(a)):
            raise self.refusal(axis, "it is an axis of the layout, so cannot be undone")


def free_loops(node: Scatter) -> frozenset[Var]:
    """The loops whose iterations update different elements. A scatter into a copy can only share
    the loops that are axes of that copy."""
    if node.in_place:
        return determined_loops(node.result[node.at])
    return frozenset(index for index in node.at if isinstance(index, Var))


def own_element(node: Compute, result: Tensor) -> Read:
    """The element of `result` that an iteration of `node` writes."""
    return result[node.at if isinstance(node, Scatter) else point_of(node.axes)]
