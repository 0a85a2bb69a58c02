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

from axloom.compiler.loops.ir import (
    TILE_MARKS,
    Block,
    For,
    If,
    LoopNest,
    Statement,
    blocks_of,
    map_statements,
    parallel_loops,
)
from axloom.ir.index import (
    Index,
    Var,
    bounds_of,
    is_nonnegative,
    stride_along,
    terms_of,
    variables_of,
)
from axloom.ir.rewrite import substitute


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
