"""A cheaper step for an `argmax` or `argmin` whose loops meet the positions in rising order.

    best, at  argmax=  x[i], i     =>     best, at = x[i], i   if x[i] beats best, or at is unset

A tie goes to the lower position, which the state already has, so positions need not be compared.
Where the state can start at the position of its first term, it is never unset either.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.placement import Placed
from axloom.ir.combiners import ARGMAX, ARGMIN
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, IndexValue, When, index_value, lookups_in, select, when
from axloom.ir.graph import Reduce
from axloom.ir.index import Index, bounds_of, is_nonnegative, stride_along, variables_of
from axloom.ir.rewrite import substitute

_ON_ONE_THREAD = {Mark.PARALLEL, Mark.UNROLL, Mark.VECTORIZE}


def meets_positions_in_order(member: Placed) -> bool:
    """Whether the stage is such a reduction, with a state for each lane of a CPU's vectors."""
    stage, node = member.stage, member.stage.node
    if not (isinstance(node, Reduce) and node.combiner in (ARGMAX, ARGMIN) and stage.lane):
        return False
    position = _position(node)
    if position is None or stage.carries(stage.lane) or {*stage.marks.values()} - _ON_ONE_THREAD:
        return False
    position, reach = substitute(position, member.point()), list[Index]()
    for loop in filter(member.carries, reversed(member.loops)):
        step = stride_along(position, loop)
        if step is None or not is_nonnegative(step - sum(reach)):
            return False
        reach.append(step * (loop.extent - 1))
    return bool(reach)


def first_position(member: Placed) -> Expr | None:
    """For such a stage, where each state's first term is, if the state can start there.

    Guards may only cut terms off the ends, so a state with no first term has none. A lane beyond
    an uneven split holds the identity at a position that is too high. That matters only if all
    terms are the identity, and the very first position then still wins.
    """
    node, point = member.stage.node, member.point()
    assert isinstance(node, Reduce)
    at, position, guards = node.bodies[1], _position(node), list[Index]()
    while isinstance(at, When):
        guards += [substitute(each, point) for each in at.conditions]
        at = at.then
    if position is None or node.ragged or member.windows or lookups_in([position, *guards]):
        return None
    rising = [position := substitute(position, point), *(-each for each in guards)]
    steps = [stride_along(each, loop) for each in rising for loop in variables_of(each)]
    steps += (loop.extent - 1 for loop in member.loops)
    at_start = dict.fromkeys(filter(member.carries, member.loops), 0)
    most = bounds_of(first := substitute(position, at_start))[1]
    fits = at.dtype is DType.INT64 or (isinstance(most, int) and most < at.dtype.highest)
    if not (fits and all(step is not None and is_nonnegative(step) for step in steps)):
        return None
    exists = [substitute(each, at_start) for each in guards]
    return when(exists, index_value(first).to(at.dtype), at.dtype.highest)


def _position(node: Reduce) -> Index | None:
    """The position of each term that is not just the identity."""
    value, at = node.bodies
    start = node.combiner.start([value.dtype, at.dtype])
    while isinstance(value, When) and isinstance(at, When) and value.conditions == at.conditions:
        if [value.otherwise, at.otherwise] != list(start):
            return None
        value, at = value.then, at.then
    at = at.args[0] if isinstance(at, Call) and at.op == "cast" else at
    return at.index if isinstance(at, IndexValue) else None


def next_state(member: Placed, state: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, ...]:
    node = member.stage.node
    assert isinstance(node, Reduce)
    (best, best_at), (value, at) = state, new
    loses = value <= best if node.combiner is ARGMAX else value >= best
    is_set = first_position(member) is not None
    wins = ~loses if is_set else ~loses | best_at.eq(at.dtype.highest)
    wins = wins & best.eq(best) if best.dtype.is_float else wins
    # This is `select(wins, value, best)`, but the next step need not wait for the comparisons.
    better = select(value > best if node.combiner is ARGMAX else value < best, value, best)
    better = select(value.ne(value), value, better) if best.dtype.is_float else better
    return better, select(wins, at, best_at)
