"""Replace each bound name by its value.

for io: for ii:                    for io: for ii:
  let i = 8*io + ii:         =>      y[8*io + ii] = t[io, ii]
    y[i] = t[i // 8, i % 8]
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from axloom.compiler.loops.ir import (
    Block,
    For,
    Let,
    LoopNest,
    Statement,
    blocks_of,
    rewritten,
    statements_in,
    with_blocks,
)
from axloom.ir.index import Index, Var, variables_of
from axloom.ir.rewrite import Rewriter, substitute


def without_bindings(nest: LoopNest) -> LoopNest:
    if not any(isinstance(statement, Let) for statement in statements_in(nest.body)):
        return nest
    return replace(nest, body=tuple(_substituted(nest.body, {})))


def _substituted(block: Block, values: Mapping[Var, Index]) -> Iterator[Statement]:
    for statement in block:
        inner = dict(values)
        if isinstance(statement, Let):
            for name, value in statement.bindings:
                is_plain = variables_of(value).isdisjoint(inner)
                inner[name] = value if is_plain else substitute(value, inner)
            yield from _substituted(statement.body, inner)
            continue
        if isinstance(statement, For):
            inner.pop(statement.var, None)
        if inner:
            statement = rewritten(statement, Rewriter(inner))
        yield with_blocks(statement, [tuple(_substituted(b, inner)) for b in blocks_of(statement)])
