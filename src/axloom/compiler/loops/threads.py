"""Give the thread loops of all stages the variables of the block's own two dimensions.

    thread ji < 32: t[ji] = ...          thread x < 32: t[x] = ...
    thread ri < 32: use(t[ri])     =>    thread x < 32: use(t[x])

That shows which values stay with one thread.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from axloom.compiler.loops.bindings import without_bindings
from axloom.compiler.loops.ir import (
    Block,
    For,
    LoopNest,
    Mark,
    Statement,
    blocks_of,
    rewritten,
    with_blocks,
)
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter
from axloom.ir.verify import require


@dataclass(frozen=True)
class Threads:
    y: Var
    x: Var
    """Consecutive threads differ in this one."""
    of_loop: Mapping[Var, Var]

    @staticmethod
    def of(y: tuple[int, frozenset[Var]], x: tuple[int, frozenset[Var]]) -> Threads:
        """From the extent of each dimension, and the loops that run over it."""
        slow, fast = Var("y", y[0]), Var("x", x[0])
        return Threads(slow, fast, dict.fromkeys(y[1], slow) | dict.fromkeys(x[1], fast))

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.y.extent, self.x.extent
        assert isinstance(rows, int) and isinstance(columns, int)
        return rows, columns

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]


def bind_threads(nest: LoopNest, threads: Threads) -> LoopNest:
    def visit(block: Block, bound: Mapping[Var, Var]) -> Iterator[Statement]:
        for statement in block:
            inner = bound
            if isinstance(statement, For) and statement.mark in (Mark.THREAD, Mark.COMBINE):
                axis = threads.of_loop[statement.var]
                require(axis not in bound.values(), f"the threads {axis} are nested in themselves")
                inner = {**bound, statement.var: axis}
                statement = replace(statement, var=axis, label="")
            children = [tuple(visit(child, inner)) for child in blocks_of(statement)]
            yield with_blocks(rewritten(statement, Rewriter(inner)), children)

    return replace(nest, body=tuple(visit(without_bindings(nest).body, {})))
