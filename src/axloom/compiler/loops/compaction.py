"""Buffer compaction: each axis of a temporary keeps only the slices that are live at one time.

    for i:                              for i:
      for j: t[i, j] = f(i, j)    =>      for j: t[0, j] = f(i, j)
      for j: use(t[i, j])                 for j: use(t[0, j])

`usage.py` proves which loops no value crosses. `shrinking.py` and `folding.py` say from that what
an axis can be cut down to, and `liveness.py` which temporaries can share memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from axloom.compiler.loops.bindings import without_bindings
from axloom.compiler.loops.flat import without_flat_views
from axloom.compiler.loops.folding import windows
from axloom.compiler.loops.ir import (
    Block,
    LoopNest,
    Prefetch,
    Statement,
    blocks_of,
    rewritten,
    with_blocks,
)
from axloom.compiler.loops.liveness import lifetimes_of
from axloom.compiler.loops.shrinking import Resized, Slots, live_part, single_slice
from axloom.compiler.loops.usage import Usage, usages_of
from axloom.ir.expr import Expr, Read
from axloom.ir.rewrite import Rewriter


def compact(nest: LoopNest) -> LoopNest:
    """Drop, shrink and fold axes, and record the temporaries' lifetimes."""
    nest, temporaries = _resized(nest, _fewest_slots)
    return replace(nest, lifetimes=lifetimes_of(temporaries))


def drop_axes(nest: LoopNest) -> LoopNest:
    """The first step of `compact` alone: an axis that holds one live slice gets extent 1."""
    return _resized(nest, _one_slot_or_all)[0]


def _one_slot_or_all(usage: Usage, axis: int) -> Slots:
    return single_slice(usage, axis) or Slots(usage.buffer.shape[axis])


def _fewest_slots(usage: Usage, axis: int) -> Slots:
    best = _one_slot_or_all(usage, axis)
    if best.extent != 1:
        for slots in (live_part(usage, axis), *windows(usage, axis)):
            best = slots if slots and slots.is_smaller(best) else best
    return best


def _resized(
    nest: LoopNest, choose: Callable[[Usage, int], Slots]
) -> tuple[LoopNest, list[Resized]]:
    nest = without_flat_views(without_bindings(nest))
    temporaries = [
        Resized(usage, [choose(usage, axis) for axis in range(len(usage.buffer.shape))])
        for usage in usages_of(nest)
    ]
    changed = {t.usage.buffer: t for t in temporaries if t.buffer is not t.usage.buffer}

    def moved(expr: Expr) -> Expr:
        if isinstance(expr, Read) and (resized := changed.get(expr.tensor)):
            return resized.buffer[resized.position(expr.at)]
        return expr

    rewriter = Rewriter(replace=moved)

    def visit(block: Block) -> Iterator[Statement]:
        for statement in block:
            # A prefetch names a later slice, which no longer has a place of its own.
            if not (isinstance(statement, Prefetch) and statement.tensor.storage in changed):
                inner = [tuple(visit(child)) for child in blocks_of(statement)]
                yield with_blocks(rewritten(statement, rewriter), inner)

    buffers = {old: changed[old].buffer if old in changed else old for old in nest.temporaries}
    smaller = replace(
        nest,
        temporaries=tuple(buffers.values()),
        body=tuple(visit(nest.body)) if changed else nest.body,
        shared=frozenset(buffers[old] for old in nest.shared),
        lifetimes=(),
    )
    return smaller, temporaries
