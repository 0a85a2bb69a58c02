"""Finds the loops that copy a long run of memory, which the C library does faster."""

from __future__ import annotations

from typing import NamedTuple

from axloom import costs
from axloom.compiler.loops.ir import For, If, Mark, Store
from axloom.ir.axes import offset
from axloom.ir.expr import Read
from axloom.ir.index import Index, Var, hint, stride_along


class CopiedRun(NamedTuple):
    """A loop each of whose steps copies the next vector, for as long as `conditions` hold.

        for i < n:
          vectorize j < 16:                =>     memmove(&y[a], &x[b], 16 * n elements)
            y[a + 16i + j] = x[b + 16i + j]

    The C library can write whole cache lines without reading them first.
    """

    target: Read
    source: Read
    lane: Var
    conditions: tuple[Index, ...]


def copied_run(loop: For) -> CopiedRun | None:
    body, conditions = loop.body, loop.conditions
    if len(body) == 1 and isinstance(choice := body[0], If):
        body, conditions = choice.then, (*conditions, *choice.conditions)
    match body:
        case (For(lane, (Store((target,), (Read() as source,), None),), Mark.VECTORIZE, ()),):
            steps = [(offset(each), var) for each in (target, source) for var in (lane, loop.var)]
            is_run = [stride_along(*each) for each in steps] == [1, lane.extent] * 2
            size = hint(loop.var.extent * lane.extent) * source.dtype.itemsize
            is_plain = not (target.children or source.children or target.tensor is source.tensor)
            if is_run and is_plain and size >= costs.LIBRARY_COPY_BYTES:
                return CopiedRun(target, source, lane, conditions)
    return None
