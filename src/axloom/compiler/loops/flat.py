"""Flat accesses, which give an element's row-major position in place of an index for each axis.

for i < 4: for j < 8: t.flat[8*i + j]    =>    t[i, j]
"""

from __future__ import annotations

from dataclasses import replace

from axloom.compiler.loops.ir import (
    LoopNest,
    loads_of,
    map_statements,
    rewritten,
    statements_in,
    stores_in,
)
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.index import unflatten
from axloom.ir.rewrite import Rewriter


def flat_view(buffer: Tensor) -> Tensor:
    """A temporary as one axis. The view is used in statements, and is not declared."""
    return Tensor(f"{buffer.name}.flat", (buffer.size,), buffer.dtype, alias_of=buffer)


def without_flat_views(nest: LoopNest) -> LoopNest:
    accesses = [load for statement in statements_in(nest.body) for load in loads_of(statement)]
    accesses += (target for store in stores_in(nest.body) for target in store.targets)
    declared = set(nest.temporaries)
    views = {each.tensor for each in accesses if each.tensor.alias_of in declared} - declared
    if not views:
        return nest

    def by_axes(expr: Expr) -> Expr:
        if not isinstance(expr, Read) or expr.tensor not in views:
            return expr
        (position,), buffer = expr.at, expr.tensor.storage
        return buffer[unflatten(position, buffer.shape)]

    rewriter = Rewriter(replace=by_axes)
    return replace(nest, body=map_statements(nest.body, lambda s: rewritten(s, rewriter)))
