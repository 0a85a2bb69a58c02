"""Give the tiles that lie away from every border a version that makes no choice by position.

    vectorize i < 8:                            if 8*o >= 1:
      y[8*o + i] = x[8*o + i - 1]         =>      vectorize i < 8: y[8*o + i] = x[8*o + i - 1]
                   if 8*o + i >= 1 else 0       else: as before

Padding, rolls and assignment to slices all make such choices, and each masks its loads.
"""

from __future__ import annotations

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
    stores_in,
)
from axloom.ir.expr import Expr, When, lookups_in, walk, when
from axloom.ir.index import Atom, Index, Var, bounds_of, evaluate, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ir.work import instructions

_LARGEST_BODY = 256
"""In instructions. Beyond it the masks matter little, and a second version is slow to compile."""
_SAMPLES = 32
_USUAL = 0.7
"""The share of tiles in which a condition must come out one way, to be assumed."""
_WORTH_A_VERSION = 0.4


def separate_interiors(nest: LoopNest) -> LoopNest:
    return replace(nest, body=_visit(nest.body))


def _visit(block: Block) -> Block:
    def visit(statement: Statement) -> Statement:
        if isinstance(statement, If):
            return If(statement.conditions, *map(_visit, blocks_of(statement)))
        if not isinstance(statement, For):
            return statement
        if statement.mark in TILE_MARKS:
            return _versions(statement)
        return replace(statement, body=_visit(statement.body))

    return tuple(map(visit, block))


def _versions(tile: For) -> Statement:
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
