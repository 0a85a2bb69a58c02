"""Buffer compaction: an axis of a temporary that holds one live slice is given extent 1.

    for i:                              for i:
      for j: t[i, j] = f(i, j)    =>      for j: t[0, j] = f(i, j)
      for j: use(t[i, j])                 for j: use(t[0, j])

Take the innermost loop around all accesses to a buffer. An axis goes if every access indexes it
by one expression of that loop and those around it, and each load there reads what the same
iteration stored. That holds when the iteration's first statement to touch the buffer does all
its plain stores, and which elements those reach depends on no loop but the ones that go.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from axloom.ir.expr import Expr, Read, Tensor, lookups_in
from axloom.ir.index import Index, variables_of
from axloom.ir.rewrite import Rewriter
from axloom.loops.bindings import without_bindings
from axloom.loops.ir import (
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Statement,
    Store,
    blocks_of,
    map_statements,
)


@dataclass(frozen=True)
class _Access:
    at: tuple[Index, ...]
    path: tuple[Statement, ...]
    """The statements around it, ending in its own."""
    overwrites: bool


def compact(nest: LoopNest) -> LoopNest:
    nest = without_bindings(nest)
    accesses: dict[Tensor, list[_Access]] = defaultdict(list)
    for tensor, access in _accesses(nest.body, ()):
        accesses[tensor].append(access)
    dropped = {buffer: _single_slice_axes(accesses[buffer]) for buffer in nest.temporaries}
    smaller = {
        buffer: replace(
            buffer, shape=tuple(1 if n in axes else e for n, e in enumerate(buffer.shape))
        )
        for buffer, axes in dropped.items()
    }

    def shrink(read: Read) -> Read:
        if read.tensor not in smaller:
            return read
        axes = dropped[read.tensor]
        return smaller[read.tensor][tuple(0 if n in axes else i for n, i in enumerate(read.at))]

    def shrink_reads(expr: Expr) -> Expr:
        return shrink(expr) if isinstance(expr, Read) else expr

    rewriter = Rewriter(replace=shrink_reads)

    def rewrite(statement: Statement) -> Statement:
        if not isinstance(statement, Store):
            return statement
        targets = tuple(shrink(t.tensor[rewriter.indices(t.at)]) for t in statement.targets)
        return replace(statement, targets=targets, values=tuple(map(rewriter, statement.values)))

    return replace(
        nest, temporaries=tuple(smaller.values()), body=map_statements(nest.body, rewrite)
    )


def _accesses(block: Block, path: tuple[Statement, ...]) -> Iterator[tuple[Tensor, _Access]]:
    """In the order in which they run."""
    for statement in block:
        here = (*path, statement)
        if isinstance(statement, Store):
            for load in statement.loads:
                yield load.tensor, _Access(load.at, here, overwrites=False)
            for target in statement.targets:
                yield target.tensor, _Access(target.at, here, statement.combiner is None)
        for inner in blocks_of(statement):
            yield from _accesses(inner, here)


def _single_slice_axes(accesses: Sequence[_Access]) -> set[int]:
    if not accesses:
        return set()
    first = accesses[0]
    depth = 0
    while isinstance(first.path[depth], For) and all(
        access.path[depth] is first.path[depth] for access in accesses
    ):
        depth += 1
    around = [loop for loop in first.path[:depth] if isinstance(loop, For)]
    if any(access.overwrites != (access.path[depth] is first.path[depth]) for access in accesses):
        return set()
    # Lanes run together, so each keeps its own element.
    one_at_a_time = {loop.var for loop in around if loop.mark is not Mark.VECTORIZE}
    axes = {
        number
        for number, index in enumerate(first.at)
        if all(access.at[number] == index for access in accesses)
        and variables_of(index) <= one_at_a_time
        and not any(lookups_in([index]))
    }
    free = {loop.var for loop in around}.difference(first.at[number] for number in axes)
    for store in (access for access in accesses if access.overwrites):
        reach = [index for number, index in enumerate(store.at) if number not in axes]
        reach += (c for s in store.path[depth:] if isinstance(s, For | If) for c in s.conditions)
        if any(lookups_in(reach)) or any(variables_of(index) & free for index in reach):
            return set()
    return axes
