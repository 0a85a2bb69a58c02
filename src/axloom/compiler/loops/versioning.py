"""Loop versioning: the usual tile gets a copy of its code without the masks that a few tiles need.

`separate_tails` does so for the guards of uneven splits. Where the size is a constant, the last
tile's length is too:

    for o < 13:                              for o < 13:
      vectorize i < 8 if 8*o + i < 100   =>    if 8*o + 7 < 100: vectorize i < 8
                                               else:             vectorize i < 8 if i < 4

`separate_interiors` does so for choices by position, such as the padding at an image's border. Both
are exact: a copy omits only conditions that its branch has decided for the whole tile.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from axloom import costs
from axloom.compiler.loops.ir import (
    TILE_MARKS,
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Statement,
    Store,
    blocks_of,
    map_statements,
    parallel_loops,
    statements_in,
    stores_in,
    substituted,
    trip_count,
    with_blocks,
)
from axloom.hardware import Target
from axloom.ir.axes import offset
from axloom.ir.combiners import Combiner
from axloom.ir.expr import Expr, When, lookups_in, walk, when
from axloom.ir.index import (
    Atom,
    Index,
    Var,
    bounds_of,
    evaluate,
    hint,
    is_nonnegative,
    stride_along,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ir.work import instructions


def separate_tails(nest: LoopNest) -> LoopNest:
    return replace(nest, body=_with_tails(nest.body, (), frozenset()))


def _with_tails(block: Block, outer: tuple[For, ...], tested: frozenset[Index]) -> Block:
    statements: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and statement.mark not in TILE_MARKS:
            around = (*outer, statement)
            body = statement.body
            # The parallel loops must stay one nest, so only what precedes them is versioned.
            cut = len(body) - 1 if parallel_loops(body) else len(body)
            body = _versions(body[:cut], around, tested) + _with_tails(body[cut:], around, tested)
            statement = replace(statement, body=body)
        elif isinstance(statement, If):  # Such as one part of a stack.
            sides = [_with_tails(side, outer, tested) for side in blocks_of(statement)]
            statement = with_blocks(statement, sides)
        statements.append(statement)
    return tuple(statements)


def _versions(block: Block, around: tuple[For, ...], tested: frozenset[Index]) -> Block:
    """Branch on the guards of tiles that the loops `around` decide, unless already `tested`."""
    known = {loop.var for loop in around}
    slacks: dict[Index, dict[Index, int]] = {}
    for condition, slack, span in _tile_conditions(block, ()):
        is_open = slack not in tested and not is_nonnegative(span - 1 - slack)
        if variables_of(slack) and variables_of(slack) <= known and is_open:
            slacks.setdefault(slack, {})[condition] = span
    if not slacks:
        return _with_tails(block, around, tested)
    is_full = tuple(slack - max(spans.values()) for slack, spans in slacks.items())
    full = _with_conditions(block, {c: 0 for spans in slacks.values() for c in spans})
    tail = block
    if len(slacks) == 1:
        ((slack, spans),) = slacks.items()
        left = _last_slack(slack, max(spans.values()))
        if left is not None and _is_never_negative(slack, around):
            tail = _with_conditions(block, {c: c - slack + left for c in spans})
    return (
        If(
            is_full,
            _with_tails(full, around, tested),
            _with_tails(tail, around, tested.union(slacks)),
        ),
    )


def _tile_conditions(block: Block, tile: tuple[Var, ...]) -> Iterator[tuple[Index, Index, int]]:
    """Each guard of a tile, its *slack* (its value at the tile's start), and how far it falls
    within the tile."""
    for statement in block:
        inner = tile
        if isinstance(statement, For) and statement.mark in TILE_MARKS:
            inner = (*tile, statement.var)
            for condition in statement.conditions:
                if all(isinstance(stride_along(condition, var), int) for var in inner):
                    slack = substitute(condition, dict.fromkeys(inner, 0))
                    span = bounds_of(slack - condition)[1]
                    if isinstance(span, int):
                        yield condition, slack, span
        for child in blocks_of(statement):
            yield from _tile_conditions(child, inner)


def _last_slack(slack: Index, span: int) -> int | None:
    """The slack of a partial tile, if only one value in `range(span)` is possible."""
    step = _granularity(slack)
    return dict(terms_of(slack)).get((), 0) % step if step > span else None


def _is_never_negative(slack: Index, around: Sequence[For]) -> bool:
    """Whether a partial tile has at least one iteration."""
    guards = (guard // (_granularity(guard) or 1) for loop in around for guard in loop.conditions)
    return any(is_nonnegative(slack // _granularity(slack) - guard) for guard in (0, *guards))


def _granularity(index: Index) -> int:
    """A number that divides every change of `index`."""
    return math.gcd(*(coefficient for monomial, coefficient in terms_of(index) if monomial))


def _with_conditions(block: Block, replacements: Mapping[Index, Index]) -> Block:
    def change(loop: Statement) -> Statement:
        if not (isinstance(loop, For) and loop.mark in TILE_MARKS and loop.conditions):
            return loop
        conditions = (replacements.get(c, c) for c in loop.conditions)
        return replace(loop, conditions=tuple(c for c in conditions if not is_nonnegative(c)))

    return map_statements(block, change)


def without_idle_registers(nest: LoopNest, target: Target) -> LoopNest:
    """A vector's width is a power of two, so a sum that fills three registers would take four.

    vectorize i < 64 if i < 48: t[i] += ...   =>   vectorize i < 32: t[i] += ...
                                                   vectorize i < 16: t[32 + i] += ...
    """

    def divided(loop: Statement) -> Statement | Block:
        match loop:
            case For(var, (Store((total,), combiner=Combiner.sum),), Mark.VECTORIZE, conditions):
                count, others = trip_count(var, conditions)
            case _:
                return loop
        lanes = target.lanes(total.dtype.itemsize)
        if others or not isinstance(count, int) or stride_along(offset(total), var) != 1:
            return loop
        registers = math.ceil(count / lanes)
        if registers < 3 or registers.bit_count() == 1:
            return loop
        pieces, done = [], 0
        for bit in reversed(range(registers.bit_length())):
            if width := lanes * (registers & 1 << bit):
                lane = Var(var.name, width)
                tests = () if done + width <= count else (count - done - 1 - lane,)
                body = tuple(substituted(loop.body, {var: done + lane}))
                pieces.append(For(lane, body, loop.mark, tests))
                done += width
        return tuple(pieces)

    return replace(nest, body=map_statements(nest.body, divided))


_SAMPLES = 32
"""Points at which `_share_holding` evaluates conditions."""


def separate_interiors(nest: LoopNest) -> LoopNest:
    def visit(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.mark in TILE_MARKS:
            return _interior_version(statement)
        return with_blocks(statement, [tuple(map(visit, block)) for block in blocks_of(statement)])

    return replace(nest, body=tuple(map(visit, nest.body)))


def _interior_version(tile: For) -> Statement:
    loops = [each for each in statements_in([tile]) if isinstance(each, For)]
    if any(loop.conditions or loop.mark not in TILE_MARKS for loop in loops):
        return tile  # A partial tile runs too seldom to be worth a second version.
    values = [value for store in stores_in([tile]) for value in store.values]
    choices = [expr for expr in walk(values) if isinstance(expr, When)]
    if not choices or instructions(values) > costs.VERSIONED_INSTRUCTIONS:
        return tile
    assumed: dict[Index, bool] = {}
    tests: list[Index] = []
    for condition in dict.fromkeys(c for choice in choices for c in choice.conditions):
        for outcome, side in ((True, condition), (False, -1 - condition)):
            least = _least_over(side, [loop.var for loop in loops])
            if least is not None and _share_holding([least]) >= costs.INTERIOR_SHARE_OF_ONE_TEST:
                assumed[condition] = outcome
                tests.append(least)
    general = _exterior_version(tile, choices) if all(assumed.values()) else tile
    if not tests or _share_holding(tests) < costs.INTERIOR_SHARE:
        return general
    return If(tuple(dict.fromkeys(tests)), _assuming((tile,), assumed), (general,))


def _exterior_version(tile: For, choices: Sequence[When]) -> Statement:
    """A reduction's last chunk may end far past its tensor. A masked load from a page that is not
    mapped is very slow, so the vectors that lie wholly outside load nothing."""
    conditions = {condition for choice in choices for condition in choice.conditions}
    folds = all(s.combiner or s.targets[0] in s.loads for s in stores_in([tile]))
    if tile.mark is not Mark.VECTORIZE or not folds or len(conditions) != 1:
        return tile
    (condition,) = conditions
    outside = _least_over(-1 - condition, [tile.var])
    if outside is None or stride_along(condition, tile.var) != -1:
        return tile
    return If((outside,), _assuming((tile,), {condition: False}), (tile,))


def _least_over(condition: Index, variables: Sequence[Var]) -> Index | None:
    """The least value of `condition` within a tile, if it is linear there and reads no memory."""
    if any(lookups_in([condition])):
        return None
    if not all(isinstance(stride_along(condition, variable), int) for variable in variables):
        return None
    start = substitute(condition, dict.fromkeys(variables, 0))
    fall = bounds_of(condition - start)[0]
    return None if fall is None else start + fall


def _share_holding(conditions: Sequence[Index]) -> float:
    """Estimate the share of iterations in which all `conditions` hold, at the example sizes."""
    variables = sorted({v for c in conditions for v in variables_of(c)}, key=lambda v: v.serial)

    def samples(atom: Atom) -> Any:
        """Each variable sweeps its range evenly, in an order of its own."""
        if not isinstance(atom, Var):
            return hint(atom)
        order = np.arange(_SAMPLES) * (6 * variables.index(atom) + 1) % _SAMPLES
        return (2 * order + 1) * hint(atom.extent) // (2 * _SAMPLES)

    holds = np.ones(_SAMPLES, bool)
    for condition in conditions:
        holds &= evaluate(condition, samples) >= 0
    return float(holds.mean())


def _assuming(block: Block, assumed: Mapping[Index, bool]) -> Block:
    """`block` without the choices whose conditions have the `assumed` outcomes."""
    rewriter = deciding(assumed.get)

    def change(statement: Statement) -> Statement:
        if not isinstance(statement, Store):
            return statement
        return replace(statement, values=tuple(map(rewriter, statement.values)))

    return map_statements(block, change)


def deciding(outcome: Callable[[Index], bool | None]) -> Rewriter:
    """Removes from choices each condition whose `outcome` is known."""

    def decide(expr: Expr) -> Expr:
        if not isinstance(expr, When):
            return expr
        outcomes = {condition: outcome(condition) for condition in expr.conditions}
        if False in outcomes.values():
            return expr.otherwise
        return when((c for c, holds in outcomes.items() if not holds), expr.then, expr.otherwise)

    return Rewriter(replace=decide)
