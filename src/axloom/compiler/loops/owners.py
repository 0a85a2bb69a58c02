"""Divides a scatter among threads, by the row or the element that it writes.

                                        parallel part < 2:
    for k: for c:                         for k: if rows[k] // 16 % 2 == part: for c:
      y[rows[k], c] += x[k, c]    =>        y[rows[k], c] += x[k, c]

Each row has one owner, which makes its updates in their order, and no other thread reads it. Strips
of columns would be legal too, but threads would then share cache lines in every row.
"""

from __future__ import annotations

from dataclasses import replace

from axloom import costs
from axloom.compiler.loops.ir import (
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Prefetch,
    Store,
    stores_in,
    substituted,
)
from axloom.ir.axes import offset
from axloom.ir.expr import index_value, select
from axloom.ir.index import Index, Var, ceil_div, hint, is_nonnegative, variables_of

SCATTERED_LANES = 64
"""The lanes of a vector of updates. Their mask fills one word."""


def divide_among_owners(nest: LoopNest, parts: int) -> LoopNest | None:
    """None unless every store is in a serial loop that settles its row, and reads no other row."""
    part, stores = Var("part", parts), list(stores_in(nest.body))
    if nest.temporaries or not all(map(_keeps_to_its_row, stores)):
        return None

    def guarded(block: Block, scope: frozenset[Var]) -> Block | None:
        rows = {_row(store) for store in stores_in(block)}
        if len(rows) == 1 and variables_of(row := next(iter(rows))) <= scope:
            gap = row // costs.OWNED_ROWS % parts - part
            return (If((gap, -gap), block),)
        found = []
        for each in block:
            if not isinstance(each, For) or each.mark not in (None, Mark.PARALLEL):
                return None
            if (body := guarded(each.body, scope | {each.var})) is None:
                return None
            found.append(replace(each, body=body, mark=None))
        return tuple(found)

    body = guarded(nest.body, frozenset())
    return replace(nest, body=(For(part, body, Mark.PARALLEL),)) if body else None


def divide_elements(nest: LoopNest, threads: int) -> LoopNest | None:
    """The same for single elements, with a mask, since a branch would often be mispredicted.

                              parallel part < 2:
    for k:                      for o: vectorize l < 64: let k = 64*o + l:
      y[at[k]] = x[k]    =>       y[at[k]] = x[k] where at[k] // 32768 % 2 == part

    Lanes are stored first to last, so the last update still wins. None unless the nest is serial
    loops around one store, which reads nothing of its own tensor.
    """
    part = Var("part", 1 << min(threads, costs.MOST_ELEMENT_OWNERS).bit_length() - 1)

    def masked(block: Block) -> For | None:
        match block:
            case (For(mark=None, body=(For(),)) as loop,):
                return (inner := masked(loop.body)) and replace(loop, body=(inner,))
            # A prefetch is dropped, since it would bring the other threads' elements too.
            case (For(var, (*hints, Store((element,), (value,), None) as store), None, ()),):
                is_alone = all(isinstance(each, Prefetch) for each in hints)
            case _:
                return None
        reads_itself = any(load.tensor.storage is element.tensor.storage for load in store.loads)
        if reads_itself or not is_alone or hint(var.extent) < SCATTERED_LANES:
            return None
        owner = index_value(offset(element) // costs.OWNED_ELEMENTS % part.extent)
        store = replace(store, values=(select(owner.eq(index_value(part)), value, element),))
        step = Var(var.name, ceil_div(var.extent, SCATTERED_LANES))
        lane = Var("lane", SCATTERED_LANES)
        position = step * SCATTERED_LANES + lane
        tests = () if is_nonnegative(left := var.extent - 1 - position) else (left,)
        body = tuple(substituted((store,), {var: position}))
        return For(step, (For(lane, body, Mark.VECTORIZE, tests),))

    loop = masked(nest.body)
    return replace(nest, body=(For(part, (loop,), Mark.PARALLEL),)) if loop else None


def _row(store: Store) -> Index:
    return store.targets[0].at[0]


def _keeps_to_its_row(store: Store) -> bool:
    (target,) = store.targets
    own = (load for load in store.loads if load.tensor.storage is target.tensor.storage)
    return all(load.at == target.at and load.tensor.layout == target.tensor.layout for load in own)
