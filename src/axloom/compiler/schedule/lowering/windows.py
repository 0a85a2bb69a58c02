"""A stage that is read through a window computes only that, and a sliding one only what is new.

    for i:                                  for i:
      for p: t[p] = f(p)             =>       for w < 3, or w = 2 alone if i > 0:
      y[i] = t[i] + t[i + 2]                    t[i + w] = f(i + w)
                                              y[i] = t[i] + t[i + 2]

Sliding is exact if the loop runs in order from its first iteration, and the stage's other loops
cover the same points each time. Compaction then folds `t` to three elements.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.axes import Derived, Merged, lineage, roots
from axloom.compiler.schedule.lowering.placed import Loop, Placed, Window
from axloom.compiler.schedule.lowering.placement import Conflict, Placement
from axloom.compiler.schedule.lowering.regions import Region, region_of
from axloom.ir.axes import can_raise
from axloom.ir.graph import Map, Reduce
from axloom.ir.index import Var, hint, is_nonnegative, stride_along, variables_of


def narrow(placement: Placement) -> None:
    """Give each temporary the windows that its readers need, from the last stage back. One that
    shares a reader's window slides if the reader does."""
    loops = list(placement.loops())
    for member in reversed(placement.stages.values()):
        stage, slides = member.stage, member.stage.sliding not in member.windows
        for root in stage.dims if _may_skip_elements(placement, member) else ():
            if root not in stage.roots or not _may_be_read_in_part(placement, member, root):
                continue
            name = member.name_of(root)
            first = next(x for x in loops if member in x.owners and name in roots(x.axis))
            is_private = first.depth >= member.depth and not (
                name in member.loops and member.mark(name) is Mark.VECTORIZE
            )
            region = _needed(placement, member, root) if is_private else None
            if region and region.high - region.low + 1 < hint(root.extent):
                _narrow_root(placement, member, first, name, region)
            elif region and root is stage.sliding and variables_of(region.base):
                slides = False  # The axis is no longer than the window.
        if stage.sliding and slides:
            _slide(placement, member, stage.sliding, loops)


def _may_skip_elements(placement: Placement, member: Placed) -> bool:
    node, escapes = member.stage.node, placement.schedule.escapes(member.stage)
    return not escapes and isinstance(node, Map | Reduce) and not can_raise(node)


def _may_be_read_in_part(placement: Placement, member: Placed, root: Var) -> bool:
    edges = placement.schedule.edges_from(member.stage)
    if isinstance(root, Derived) or root in member.windows or not edges:
        return False
    return member.name_of(root) is not root or all(
        root not in edge.tied or root in placement.stages[edge.consumer].windows for edge in edges
    )


def _needed(placement: Placement, member: Placed, root: Var) -> Region | None:
    total, *others = _regions(placement, member, root)
    for region in others:
        total = total and region and total.union(region)
    return total


def _regions(placement: Placement, member: Placed, root: Var) -> Iterator[Region | None]:
    fixed, number = set(member.nest[: member.depth]), member.stage.dims.index(root)
    for edge in placement.schedule.edges_from(member.stage):
        reader = placement.stages[edge.consumer]
        reads = (r for t in member.stage.results for r in edge.consumer.node.reads_of.get(t, ()))
        for index in dict.fromkeys(read.at[number] for read in reads):
            yield region_of(index, reader.point(), fixed)


def _narrow_root(
    placement: Placement, member: Placed, first: Loop, name: Var, region: Region
) -> None:
    """The other stages in the root's loops follow, if they are there only to feed this one."""
    others = (other for other in first.members if other is not member)
    if not all(o.depth > first.depth and _may_skip_elements(placement, o) for o in others):
        return
    window = Window(
        Var(name.name, region.high - region.low + 1), region.base + region.low, name.extent
    )
    for each in first.members:
        each.windows.update((r, window) for r in each.stage.real_roots if each.name_of(r) is name)
        each.rename({name: window.axis}, first.depth)


def _slide(placement: Placement, member: Placed, root: Var, loops: list[Loop]) -> None:
    def refuse(rule: str) -> Conflict:
        return Conflict(member, member.stage.label(root), f"it cannot slide: {rule}", [member])

    window, context = member.windows.get(root), member.nest[: member.depth]
    if window is None or window.axis not in member.nest[member.depth :]:
        raise refuse("it is no window of its own; first compute the tensor at a reader's loop")
    movers = [axis for axis in context if axis in variables_of(window.start)]
    step = stride_along(window.start, movers[-1]) if movers else None
    if not isinstance(step, int) or not 0 < step < hint(window.axis.extent):
        raise refuse("its windows do not overlap, moving forward in equal steps")
    along = next(x for x in loops if member in x.members and x.axis is movers[-1])
    axis, label = along.axis, along.label
    if along.mark not in (None, Mark.UNROLL):
        raise refuse(f"{label} is marked {along.mark.value}, so does not run in order")
    others = (variables_of(each.start) for each in member.windows.values() if each is not window)
    if member in along.owners or any(axis in each for each in others):
        raise refuse(f"{label} also moves it along another axis")
    if any(_may_skip(placement, inner, inner is axis) for inner in context[along.depth :]):
        raise refuse(f"{label} or a loop in it may skip iterations; compute it further out")
    member.windows[root] = replace(window, sliding=axis)


def _may_skip(placement: Placement, loop: Var, is_sliding_loop: bool) -> bool:
    """Stopping early does no harm in the loop that a window slides along."""
    if is_sliding_loop and any(isinstance(axis, Merged) for axis in lineage(loop)):
        return True
    windows = (w for each in placement.stages.values() for w in each.windows.values())
    return any(
        w.sliding or not all(map(is_nonnegative, w.bounds[: 1 if is_sliding_loop else 2]))
        for w in windows
        if w.axis is loop
    )
