"""Divides a scatter of whole rows among threads, by the row that it writes.

                                        parallel part < 2:
    for k: for c:                         for k: if rows[k] // 16 % 2 == part: for c:
      y[rows[k], c] += x[k, c]    =>        y[rows[k], c] += x[k, c]

Each row has one owner, which makes its updates in their order, and no other thread reads it. Strips
of columns would be legal too, but threads would then share cache lines in every row.
"""

from __future__ import annotations

from dataclasses import replace

from axloom import costs
from axloom.compiler.loops.ir import Block, For, If, LoopNest, Mark, Store, stores_in
from axloom.ir.index import Index, Var, variables_of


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


def _row(store: Store) -> Index:
    return store.targets[0].at[0]


def _keeps_to_its_row(store: Store) -> bool:
    (target,) = store.targets
    own = (load for load in store.loads if load.tensor.storage is target.tensor.storage)
    return all(load.at == target.at and load.tensor.layout == target.tensor.layout for load in own)
