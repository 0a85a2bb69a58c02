"""Give full tiles a version of their own, free of the masks and guards that the last one needs.

    for o < 13:                              for o < 13:
      vectorize i < 8 if 8*o + i < 100   =>    if 8*o + 7 < 100: vectorize i < 8
                                               else:             vectorize i < 8 if i < 4

Where the size is a constant, so is what remains for the last tile, as here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from axloom.compiler.loops.ir import (
    TILE_MARKS,
    Block,
    For,
    If,
    LoopNest,
    Statement,
    Store,
    blocks_of,
    map_statements,
    parallel_loops,
    stores_in,
)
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
    return replace(nest, body=_visit(nest.body, (), frozenset()))


def _visit(block: Block, outer: tuple[For, ...], tested: frozenset[Index]) -> Block:
    statements: list[Statement] = []
    for statement in block:
        if isinstance(statement, For) and statement.mark not in TILE_MARKS:
            around = (*outer, statement)
            body = statement.body
            # The parallel loops must stay one nest, so only what precedes them is versioned.
            cut = len(body) - 1 if parallel_loops(body) else len(body)
            body = _versions(body[:cut], around, tested) + _visit(body[cut:], around, tested)
            statement = replace(statement, body=body)
        statements.append(statement)
    return tuple(statements)


def _versions(block: Block, around: tuple[For, ...], tested: frozenset[Index]) -> Block:
    """Branch on the conditions that the loops `around` decide, unless an outer branch has."""
    known = {loop.var for loop in around}
    rooms: dict[Index, dict[Index, int]] = {}
    for condition, room, span in _tile_conditions(block, ()):
        if variables_of(room) and variables_of(room) <= known and room not in tested:
            rooms.setdefault(room, {})[condition] = span
    if not rooms:
        return _visit(block, around, tested)
    is_full = tuple(room - max(spans.values()) for room, spans in rooms.items())
    full = _with_conditions(block, {c: 0 for spans in rooms.values() for c in spans})
    tail = block
    if len(rooms) == 1:
        ((room, spans),) = rooms.items()
        left = _last_room(room, max(spans.values()))
        if left is not None and _is_never_negative(room, around):
            tail = _with_conditions(block, {c: c - room + left for c in spans})
    return (If(is_full, _visit(full, around, tested), _visit(tail, around, tested.union(rooms))),)


def _tile_conditions(block: Block, tile: tuple[Var, ...]) -> Iterator[tuple[Index, Index, int]]:
    """(condition, its value at the start of the tile, how far it falls over the tile)."""
    for statement in block:
        inner = tile
        if isinstance(statement, For) and statement.mark in TILE_MARKS:
            inner = (*tile, statement.var)
            for condition in statement.conditions:
                if all(isinstance(stride_along(condition, var), int) for var in inner):
                    room = substitute(condition, dict.fromkeys(inner, 0))
                    span = bounds_of(room - condition)[1]
                    if isinstance(span, int):
                        yield condition, room, span
        for child in blocks_of(statement):
            yield from _tile_conditions(child, inner)


def _last_room(room: Index, span: int) -> int | None:
    """The one value in `range(span)` that `room` can take, if it moves in larger steps."""
    step = _step(room)
    return dict(terms_of(room)).get((), 0) % step if step > span else None


def _is_never_negative(room: Index, around: Sequence[For]) -> bool:
    """Otherwise the tile may also be empty."""
    guards = (guard // (_step(guard) or 1) for loop in around for guard in loop.conditions)
    return any(is_nonnegative(room // _step(room) - guard) for guard in (0, *guards))


def _step(index: Index) -> int:
    return math.gcd(*(coefficient for monomial, coefficient in terms_of(index) if monomial))


def _with_conditions(block: Block, replacements: Mapping[Index, Index]) -> Block:
    def change(statement: Statement) -> Statement:
        if isinstance(statement, For) and statement.mark in TILE_MARKS:
            conditions = (replacements.get(c, c) for c in statement.conditions)
            return replace(
                statement, conditions=tuple(c for c in conditions if not is_nonnegative(c))
            )
        return statement

    return map_statements(block, change)


_LARGEST_BODY = 256
"""In instructions. Beyond it the masks matter little, and a second version is slow to compile."""
_SAMPLES = 32
_USUAL = 0.7
"""The share of tiles in which a condition must come out one way, to be assumed."""
_WORTH_A_VERSION = 0.4


def separate_interiors(nest: LoopNest) -> LoopNest:
    return replace(nest, body=_with_interiors(nest.body))


def _with_interiors(block: Block) -> Block:
    def visit(statement: Statement) -> Statement:
        if isinstance(statement, If):
            return If(statement.conditions, *map(_with_interiors, blocks_of(statement)))
        if not isinstance(statement, For):
            return statement
        if statement.mark in TILE_MARKS:
            return _interior_version(statement)
        return replace(statement, body=_with_interiors(statement.body))

    return tuple(map(visit, block))


def _interior_version(tile: For) -> Statement:
    loops = list(_loops_in(tile))
    if any(loop.conditions or loop.mark not in TILE_MARKS for loop in loops):
        return tile  # The last tile of its loop, which runs too seldom to matter.
    values = [value for store in stores_in([tile]) for value in store.values]
    if instructions(values) > _LARGEST_BODY:
        return tile
    choices = (expr for expr in walk(values) if isinstance(expr, When))
    assumed: dict[Index, bool] = {}
    tests: list[Index] = []
    for condition in dict.fromkeys(c for choice in choices for c in choice.conditions):
        for outcome, side in ((True, condition), (False, -1 - condition)):
            least = _least_over(side, [loop.var for loop in loops])
            if least is not None and _share_holding([least]) >= _USUAL:
                assumed[condition] = outcome
                tests.append(least)
    if not tests or _share_holding(tests) < _WORTH_A_VERSION:
        return tile
    return If(tuple(dict.fromkeys(tests)), _assuming((tile,), assumed), (tile,))


def _loops_in(loop: For) -> Iterator[For]:
    yield loop
    for statement in loop.body:
        yield from _loops_in(statement) if isinstance(statement, For) else ()


def _least_over(condition: Index, variables: Sequence[Var]) -> Index | None:
    """Its least value in a tile, if it moves in even steps there and reads no memory."""
    if any(lookups_in([condition])):
        return None
    if not all(isinstance(stride_along(condition, variable), int) for variable in variables):
        return None
    start = substitute(condition, dict.fromkeys(variables, 0))
    fall = bounds_of(condition - start)[0]
    return None if fall is None else start + fall


def _share_holding(conditions: Sequence[Index]) -> float:
    """In about what share of the iterations all hold, at the example sizes."""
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
    def decide(expr: Expr) -> Expr:
        if not isinstance(expr, When):
            return expr
        if any(assumed.get(condition) is False for condition in expr.conditions):
            return expr.otherwise
        return when((c for c in expr.conditions if c not in assumed), expr.then, expr.otherwise)

    rewriter = Rewriter(replace=decide)

    def change(statement: Statement) -> Statement:
        if not isinstance(statement, Store):
            return statement
        return replace(statement, values=tuple(map(rewriter, statement.values)))

    return map_statements(block, change)
