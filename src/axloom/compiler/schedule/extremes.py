"""A cheaper step for an `argmax` or `argmin` whose loops meet the positions in rising order.

    best, at  argmax=  x[i], i     =>     best, at = x[i], i   if x[i] beats best, or at is unset

A tie goes to the lower position, which the state already has, so positions need not be compared.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.placement import Placed
from axloom.ir.combiners import ARGMAX, ARGMIN
from axloom.ir.expr import Call, Expr, IndexValue, When, select
from axloom.ir.graph import Reduce
from axloom.ir.index import Index, is_nonnegative, stride_along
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


def next_state(node: Reduce, state: Sequence[Expr], new: Sequence[Expr]) -> tuple[Expr, ...]:
    (best, best_at), (value, at) = state, new
    loses = value <= best if node.combiner is ARGMAX else value >= best
    wins = ~loses | best_at.eq(at.dtype.highest)
    wins = wins & best.eq(best) if best.dtype.is_float else wins
    return select(wins, value, best), select(wins, at, best_at)
