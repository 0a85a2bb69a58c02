"""From a schedule to a loop nest. This is the only place where loops are made.

Every temporary is allocated whole, with one axis for each loop; compaction shrinks it later.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from axloom.compiler.loops.ir import Block, For, LoopNest, Mark, Prefetch, Statement
from axloom.compiler.schedule.axes import Derived, Inner, lineage, roots, values_of
from axloom.compiler.schedule.lowering.buffers import new_elements
from axloom.compiler.schedule.lowering.placed import Loop, Placed
from axloom.compiler.schedule.lowering.placement import Conflict, place
from axloom.compiler.schedule.lowering.stores import Stores
from axloom.compiler.schedule.lowering.windows import narrow
from axloom.compiler.schedule.schedule import Schedule
from axloom.ir.index import Index, Var, is_nonnegative, stride_along, variables_of
from axloom.ir.rewrite import substitute

_MOST_LANES = 256
_MOST_COPIES = 1024
_MOST_ELEMENTS = 16384
"""Copies of one statement by unrolling, and those times its lanes. They bound compile time."""


def lower(schedule: Schedule, windows: bool = True) -> LoopNest:
    """With `windows`, a stage computes only the part that is read, in loops of other extents."""
    placement = place(schedule)
    if windows:
        narrow(placement)
    stores, cluster = Stores(placement), schedule.cluster
    body = _block(stores, schedule.limits, placement.body, copies=1)
    return LoopNest(cluster.inputs, cluster.outputs, cluster.signature[1], stores.temporaries, body)


def _block(
    stores: Stores, limits: Mapping[Var, Index], items: Sequence[Loop | Placed], copies: int
) -> Block:
    statements: list[Statement] = []
    for item in items:
        if isinstance(item, Placed):
            statements.append(stores.step(item, _may_pad(item, item.loops)))
            continue
        axis, owners = item.axis, item.owners
        for member in owners:
            if axis is next(filter(member.carries, member.loops), None):
                statements += _initialisation(stores, member, axis)
        hints = (hint for member in owners for hint in _prefetches(member, axis, item.mark))
        at_hand = [hint for hint in hints if stores.is_argument(hint.tensor)]
        body = _block(stores, limits, item.body, copies * _checked_copies(item, copies))
        guards = [c for member in owners for c in _conditions(member, member.loops, axis)]
        guards += (c for member in owners for c in _limited(member, axis, limits))
        statements += _loop(owners[-1], axis, item.mark, guards, (*at_hand, *body))
    return tuple(statements)


def _initialisation(stores: Stores, member: Placed, first_carried: Var) -> Block:
    position = member.loops.index(first_carried)
    inner = [axis for axis in member.loops[position:] if not member.carries(axis)]
    loops = member.loops[:position] + inner
    body = stores.start(member, _may_pad(member, loops))
    for axis in reversed(inner) if body else ():
        body = _loop(member, axis, member.mark(axis), [*_conditions(member, loops, axis)], body)
    return body


def _may_pad(member: Placed, loops: Sequence[Var]) -> bool:
    """Whether lanes that are switched off lie past the end of an axis of the result."""
    lane = loops[-1] if loops else None
    if lane is None or member.mark(lane) is not Mark.VECTORIZE or member.carries(lane):
        return False
    guards = _conditions(member, loops, lane)
    return not any(member.carries(axis) for guard in guards for axis in variables_of(guard))


def _loop(
    member: Placed, axis: Var, mark: Mark | None, guards: Sequence[Index], body: Block
) -> Block:
    if axis.extent == 1:
        return body
    return (For(axis, body, mark, tuple(dict.fromkeys(guards)), member.label(axis)),)


def _checked_copies(loop: Loop, outside: int) -> int:
    """How many times the loop's body is written out."""
    extent, mark, owner = loop.axis.extent, loop.mark, loop.owners[-1]
    if mark not in (Mark.VECTORIZE, Mark.UNROLL, Mark.GROUP):
        return 1
    if not isinstance(extent, int):
        rule = f"to {mark.value}, it needs a constant extent; split it first"
    elif mark is Mark.VECTORIZE and (extent.bit_count() != 1 or extent > _MOST_LANES):
        rule = f"to vectorize, its extent must be a power of two up to {_MOST_LANES}, not {extent}"
    elif mark is Mark.VECTORIZE and outside * extent > _MOST_ELEMENTS:
        rule = f"{outside} copies of {extent} lanes are more than {_MOST_ELEMENTS} elements"
    elif mark is not Mark.VECTORIZE and outside * extent > _MOST_COPIES:
        rule = (
            f"unrolling would write its body {outside * extent} times; {_MOST_COPIES} is the most"
        )
    else:
        return 1 if mark is Mark.VECTORIZE else extent
    raise Conflict(owner, loop.label, rule, loop.members)


def _prefetches(member: Placed, axis: Var, mark: Mark | None) -> Iterator[Prefetch]:
    """A hint whose loops have since been transformed is dropped."""
    for hint in member.stage.prefetches if mark is not Mark.VECTORIZE else ():
        offset = substitute(hint.offset, {loop: 0 for loop in member.loops if loop.extent == 1})
        used = [loop for loop in member.loops if loop in variables_of(offset)]
        if used[-1:] == [axis] and len(used) == len(variables_of(offset)):
            yield Prefetch(hint.tensor, offset)


def _limited(member: Placed, axis: Var, limits: Mapping[Var, Index]) -> Iterator[Index]:
    """A reduction stops at its limit. A tile of a producer may run on past it."""
    is_tile = member.mark(axis) is not None and not member.carries(axis)
    for root, last in () if is_tile else limits.items():
        outer = member.loops[: member.loops.index(axis) + 1]
        last = substitute(last, {loop: member.name_of(loop) for loop in variables_of(last)})
        if member.name_of(root) in roots(axis) and variables_of(last).issubset(outer):
            yield last - values_of(outer)[member.name_of(root)]


def _conditions(member: Placed, loops: Sequence[Var], axis: Var) -> Iterator[Index]:
    """What keeps `axis` inside each unevenly split axis that it is a part of, or to the elements
    of a window that exist and are new.

    The loops further in are taken at 0, so no loop is entered with nothing to do.
    """
    for window in (w for w in member.windows.values() if w.axis is axis and member.is_guarded(w)):
        yield from (bound for bound in window.bounds if not is_nonnegative(bound))
        yield from [new_elements(window)] if window.sliding else []
    if not isinstance(axis, Derived):
        return
    values = values_of(loops)
    further_in = loops[loops.index(axis) + 1 :]
    inners = (a for loop in loops for a in lineage(loop) if isinstance(a, Inner))
    splits = {(a.whole, a.factor): values[a] for a in inners if a.whole in axis.ancestors}
    for (whole, factor), within in splits.items():
        if whole.extent % factor == 0:
            continue
        room = whole.extent - 1 - values[whole]
        if any(stride_along(room, a) is None for a in further_in):
            continue
        at_start = dict.fromkeys(further_in, 0)
        room = substitute(room, at_start)
        # The outer part alone never leaves the axis: that is how its extent was chosen.
        can_leave = substitute(within, at_start) != 0
        if can_leave and axis in variables_of(room) and not is_nonnegative(room):
            yield room
