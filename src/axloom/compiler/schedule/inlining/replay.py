"""Transform replay: one tensor's splits, merges and order, repeated on its neighbours.

    y: [io, jo, ii, ji]    replayed at position 2 on its producer
    s: [i, j, r]       =>  s: [io, jo, ii, ji, r]

A neighbour that already matches is left alone.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Iterable, Sequence

from axloom.compiler.schedule.axes import Derived, Inner, Merged, Outer, lineage, restricted, roots
from axloom.compiler.schedule.domain import Domain, names_of
from axloom.compiler.schedule.inlining.walk import Direction, Hop, operation_of, spanning_tree
from axloom.compiler.schedule.schedule import Schedule
from axloom.ir.index import Var


def replay(
    schedule: Schedule, reference: Domain, position: int, selected: Collection[Domain] = ()
) -> None:
    """Give the `selected` tensors, or with none all, the reference's first `position` loops, as
    far as they have the roots."""
    reference.record("replay", position, selected=names_of(selected))
    chosen = {operation_of(schedule, domain) for domain in selected}
    hops = spanning_tree(
        schedule,
        reference,
        reference.loops[:position],
        lambda hop: not chosen or hop.target in chosen,
    )
    replay_along(list(hops), position)


def replay_along(hops: Sequence[Hop], position: int | None) -> None:
    """With no `position`, each hop replays the whole of its source."""
    positions = {hop.source: position for hop in hops[:1]}
    for hop in hops:
        own = positions[hop.source]
        count = len(hop.source.loops) if own is None else own
        if hop.match(count) is None:
            _repair(hop, count)
        while (matched := hop.match(count)) is None:
            count -= 1
        positions[hop.target] = None if own is None else matched


def _repair(hop: Hop, count: int) -> None:
    source, target, edge = hop.source, hop.target, hop.edge
    if edge is None:
        target.replace_loops(source.loops)
        target.marks = target.marks | source.marks
        return
    # Where the target has merged a paired axis with an unpaired one, that stands for it.
    forwarded = {
        parent: axis
        for axis in _steps_behind(target.loops, target.roots)
        if isinstance(axis, Merged) and target.broadcasts
        for parent, other in (axis.parents, axis.parents[::-1])
        if target.is_idle(other) and restricted(other, edge.paired) is None
    }

    def counterpart(axis: Var) -> Var:
        if isinstance(axis, Derived) and axis not in edge.paired:
            axis = axis.made_from(*map(counterpart, axis.parents))
        while axis in forwarded:
            axis = forwarded[axis]
        return axis

    wanted: list[Var] = []
    for axis in source.loops[:count]:
        if hop.direction is Direction.TO_CONSUMER and not edge.shares(axis):
            if source.carries(axis):
                continue
            break
        if own := restricted(axis, edge.paired):
            if not _can_make(target, own := counterpart(own), wanted):
                break
            wanted.append(own)
    target.replace_loops(_regrown(target, wanted))


def _can_make(domain: Domain, axis: Var, made: Sequence[Var]) -> bool:
    merges = (a for a in _steps_behind([axis], domain.roots) if isinstance(a, Merged))
    if not all(domain.can_merge(*merge.parents) for merge in merges):
        return False
    return {*made, axis}.issubset(_regrown(domain, [*made, axis]))


def _regrown(domain: Domain, wanted: Sequence[Var]) -> list[Var]:
    """The domain's loops made afresh from its roots: `wanted` first, then what its own steps
    still make of the rest, in their old order."""
    loops, old = list(domain.roots), domain.loops
    for axis in (*_steps_behind(wanted, loops), *_steps_behind(old, loops)):
        if all(parent in loops and parent not in wanted for parent in axis.parents):
            position = loops.index(axis.parents[-1])
            if isinstance(axis, Outer | Inner):
                parts = Outer(axis.whole, axis.factor), Inner(axis.whole, axis.factor)
                loops[position : position + 1] = parts
            else:
                loops[position] = axis
                loops.remove(axis.parents[0])

    def old_place(axis: Var) -> int:
        related = (loop for loop in old if not set(roots(loop)).isdisjoint(roots(axis)))
        return old.index(axis if axis in old else next(related))

    made = [axis for axis in wanted if axis in loops]
    return [*made, *sorted((axis for axis in loops if axis not in wanted), key=old_place)]


def _steps_behind(axes: Iterable[Var], starts: Iterable[Var]) -> list[Derived]:
    """What was derived on the way from `starts` to `axes`, parents first."""
    given: Container[Var] = {ancestor for start in starts for ancestor in lineage(start)}
    made = {a for axis in axes for a in lineage(axis) if isinstance(a, Derived) and a not in given}
    return sorted(made, key=lambda axis: axis.serial)
