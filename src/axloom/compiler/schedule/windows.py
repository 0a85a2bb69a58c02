"""Windows, after Halide: a stage computes only the range that its readers need, and a sliding
window only the elements that are new.

    for i:                                  for i:
      for p: t[p] = f(p)             =>       for w < 3, or w = 2 alone if i > 0:
      y[i] = t[i] + t[i + 2]                    t[i + w] = f(i + w)
                                              y[i] = t[i] + t[i + 2]

Sliding is exact if the loop runs in order from its first iteration, and the stage's other loops
cover the same points each time. Compaction then folds `t` to three elements.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import Derived, Merged, lineage, roots
from axloom.compiler.schedule.placement import (
    LoopTree,
    Placed,
    PlacedLoop,
    PlacementError,
    StageWindow,
)
from axloom.ir.checks import can_raise
from axloom.ir.expr import lookups_in
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import (
    Index,
    Minimum,
    Quotient,
    Var,
    bounds_of,
    from_terms,
    hint,
    is_nonnegative,
    map_atoms,
    nested_atoms,
    stride_along,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import substitute


def narrow(placement: LoopTree) -> None:
    """Give each temporary the windows that its readers need, from the last stage to the first."""
    for member in reversed(placement.stages.values()):
        stage, slides = member.stage, member.stage.sliding not in member.windows
        for root in stage.dims if _may_skip_elements(placement, member) else ():
            if root not in stage.roots or not _may_be_read_in_part(placement, member, root):
                continue
            name = member.name_of(root)
            first = next(x for x in placement.loops if member in x.owners and name in roots(x.axis))
            is_private = first.depth >= member.depth and not (
                name in member.loops and member.mark(name) is Mark.VECTORIZE
            )
            region = _needed(placement, member, root) if is_private else None
            if region and region.high - region.low + 1 < hint(root.extent):
                _narrow_root(placement, member, first, name, region)
            elif region and root is stage.sliding and variables_of(region.base):
                slides = False  # The window covers the whole axis, so there is nothing to slide.
        if stage.sliding and slides:
            _slide(placement, member, stage.sliding)


def _may_skip_elements(placement: LoopTree, member: Placed) -> bool:
    node, escapes = member.stage.node, placement.schedule.escapes(member.stage)
    return not escapes and isinstance(node, Map | Reduce) and not can_raise(node)


def _may_be_read_in_part(placement: LoopTree, member: Placed, root: Var) -> bool:
    edges = placement.schedule.edges_from(member.stage)
    if isinstance(root, Derived) or root in member.windows or not edges:
        return False
    return member.name_of(root) is not root or all(
        root not in edge.tied or root in placement.stages[edge.consumer].windows for edge in edges
    )


def _needed(placement: LoopTree, member: Placed, root: Var) -> Interval | None:
    """The part of `root` that all readers need in one iteration of the loops that they share."""
    fixed, number = set(member.nest[: member.depth]), member.stage.dims.index(root)
    regions = []
    for edge in placement.schedule.edges_from(member.stage):
        point = placement.stages[edge.consumer].point()
        for index in dict.fromkeys(read.at[number] for read in edge.reads):
            if not (region := _region_of(index, point, fixed)):
                return None
            regions.append(region)
    bases, lows, highs = zip(*regions)
    return Interval(bases[0], min(lows), max(highs)) if len(set(bases)) == 1 else None


def _narrow_root(
    placement: LoopTree, member: Placed, first: PlacedLoop, name: Var, region: Interval
) -> None:
    """Other stages in the root's loops get the same window, if they only feed `member`."""
    others = (other for other in first.members if other is not member)
    if not all(o.depth > first.depth and _may_skip_elements(placement, o) for o in others):
        return
    axis = Var(name.name, region.high - region.low + 1)
    window = StageWindow(axis, region.base + region.low, name.extent)
    for each in first.members:
        each.windows.update((r, window) for r in each.stage.real_roots if each.name_of(r) is name)
        each.rename({name: window.axis}, first.depth)


def _slide(placement: LoopTree, member: Placed, root: Var) -> None:
    def refuse(rule: str) -> PlacementError:
        label = member.stage.label(root)
        return PlacementError(member, label, f"it cannot slide: {rule}", [member])

    window, context = member.windows.get(root), member.nest[: member.depth]
    if window is None or window.axis not in member.nest[member.depth :]:
        raise refuse("it is no window of its own; first compute the tensor at a reader's loop")
    movers = [axis for axis in context if axis in variables_of(window.start)]
    step = stride_along(window.start, movers[-1]) if movers else None
    if not isinstance(step, int) or not 0 < step < hint(window.axis.extent):
        raise refuse("its windows do not overlap, moving forward in equal steps")
    along = next(x for x in placement.loops if member in x.members and x.axis is movers[-1])
    axis, label = along.axis, along.label
    if along.mark not in (None, Mark.UNROLL):
        raise refuse(f"{label} is marked {along.mark.value}, so does not run in order")
    others = (variables_of(each.start) for each in member.windows.values() if each is not window)
    if member in along.owners or any(axis in each for each in others):
        raise refuse(f"{label} also moves it along another axis")
    if any(_may_skip(placement, inner, inner is axis) for inner in context[along.depth :]):
        raise refuse(f"{label} or a loop in it may skip iterations; compute it further out")
    member.windows[root] = replace(window, sliding=axis)


def _may_skip(placement: LoopTree, loop: Var, is_sliding_loop: bool) -> bool:
    """Whether `loop` may skip iterations. The sliding loop itself may safely stop early."""
    if is_sliding_loop and any(isinstance(axis, Merged) for axis in lineage(loop)):
        return True
    windows = (w for each in placement.stages.values() for w in each.windows.values())
    return any(
        w.sliding or not all(map(is_nonnegative, w.bounds[: 1 if is_sliding_loop else 2]))
        for w in windows
        if w.axis is loop
    )


_MOST_CLAMPS = 6
"""Minimums in one index. Each doubles the cases that `_greatest` considers."""


class Interval(NamedTuple):
    """From `base + low` to `base + high`."""

    base: Index
    low: int
    high: int


def _region_of(index: Index, point: Mapping[Var, Index], fixed: Set[Var]) -> Interval | None:
    """The range of `index` while the loops in `fixed` keep their values, or None if its width has
    no constant bound. `point` gives the variables of `index` in terms of loops."""
    clamps = {atom for atom in nested_atoms(index) if isinstance(atom, Minimum) and atom.variables}
    if any(lookups_in([index])) or len(clamps) > _MOST_CLAMPS:
        return None
    plain = _unclamped(index) if clamps else index
    below, above = _greatest(plain - index), _greatest(index - plain)
    region = _region(substitute(plain, point), fixed)
    if region is None or math.inf in (below, above):
        return None
    return Interval(region.base, region.low - int(below), region.high + int(above))


def _region(index: Index, fixed: Set[Var]) -> Interval | None:
    base: Index = 0
    low = high = 0
    for monomial, coefficient in terms_of(index):
        term = from_terms([(monomial, 1)])
        if monomial and variables_of(term) <= fixed:
            base = base + term * coefficient
            continue
        part = _mixed_quotient(term, fixed) if variables_of(term) & fixed else None
        if part is None:
            least, most = bounds_of(term)
            if not (isinstance(least, int) and isinstance(most, int)):
                return None
            part = Interval(0, least, most)
        ends = part.low * coefficient, part.high * coefficient
        base, low, high = base + part.base * coefficient, low + min(ends), high + max(ends)
    return Interval(base, low, high)


def _mixed_quotient(term: Index, fixed: Set[Var]) -> Interval | None:
    if not (isinstance(term, Quotient) and isinstance(divisor := term.divisor, int)):
        return None
    inner = _region(term.numerator, fixed)
    if inner is None:
        return None
    return Interval(inner.base // divisor, inner.low // divisor, -(-inner.high // divisor))


def _unclamped(index: Index) -> Index:
    """`index` with each minimum replaced by its operand that depends on loops."""

    def moving_side(atom: Index) -> Index:
        if isinstance(atom, Minimum) and atom.variables:
            return _unclamped(atom.left if variables_of(atom.left) else atom.right)
        return atom

    return map_atoms(index, moving_side)


def _greatest(index: Index) -> float:
    """A number that `index` never exceeds. A minimum is split into cases, so that its sides can
    cancel against the other terms."""
    clamps = [
        (coefficient, monomial[0])
        for monomial, coefficient in terms_of(index)
        if len(monomial) == 1 and isinstance(monomial[0], Minimum)
    ]
    if not clamps:
        most = bounds_of(index)[1]
        return most if isinstance(most, int) else math.inf
    coefficient, clamp = min(clamps, key=lambda found: found[0])
    cases = [_greatest(index + (side - clamp) * coefficient) for side in clamp.operands]
    return max(cases) if coefficient < 0 else min(cases)
