"""Recovery of flat indices, the first step of CINN's buffer-axis pass.

A *flat* access gives an element's row-major position, in place of an index for each axis. Lowering
makes one where the user's temporary has one axis and its buffer has several, as when a schedule
computes `t[i*n + j]` one row at a time:

    temporary t[4, 8]
    for i < 4: for j < 8: use(t.flat[8*i + j])    =>    for i < 4: for j < 8: use(t[i, j])

Both forms name the same element. Only the second shows that each iteration of `i` keeps to one
row, which compaction needs. So this pass runs once, right after lowering, and no later pass
accepts a flat access.
"""

from __future__ import annotations

from dataclasses import replace

from axloom.compiler.loops.ir import LoopNest, substituted
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.index import unflatten


class FlatView(Tensor):
    """A temporary seen as one axis. Statements use it, but the nest does not declare it."""


def flat_view(buffer: Tensor) -> FlatView:
    return FlatView(f"{buffer.name}.flat", (buffer.size,), buffer.dtype, alias_of=buffer)


def recover_flat_indices(nest: LoopNest) -> LoopNest:
    """Bindings are substituted first, since dividing an index relies on the ranges of its loops."""

    def by_axes(expr: Expr) -> Expr:
        if isinstance(expr, Read) and isinstance(expr.tensor, FlatView):
            return expr.tensor.storage[unflatten(expr.at[0], expr.tensor.storage.shape)]
        return expr

    return replace(nest, body=tuple(substituted(nest.body, {}, by_axes)))
