"""The loop IR. Its values are the graph's scalar expressions, and its buffers are tensors."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from axloom.ir.combiners import Combiner
from axloom.ir.expr import Expr, Read, Tensor, reads_in
from axloom.ir.index import Index, Symbol, Var


class Mark(enum.Enum):
    PARALLEL = "parallel"
    """Threads share the iterations of all the parallel loops, which are the outermost. A
    statement between two of them is run by every thread that needs it."""
    VECTORIZE = "vectorize"
    UNROLL = "unroll"
    GROUP = "group"
    """Reductions that run as one batch. A CPU unrolls them."""
    BLOCK = "block"
    THREAD = "thread"
    """A GPU's two levels. Thread loops side by side, with one variable, are the same threads."""


TILE_MARKS = (Mark.VECTORIZE, Mark.UNROLL)
"""Loops that are written out as straight-line code."""


@dataclass(frozen=True, eq=False)
class Store:
    """`targets = values`; or, with a combiner, the values are folded into the targets."""

    targets: tuple[Read, ...]
    values: tuple[Expr, ...]
    combiner: Combiner | None = None
    padded: bool = False
    """Vector lanes that are switched off would only land in padding, so need no mask."""

    @cached_property
    def loads(self) -> list[Read]:
        """What the values and the targets' indices read."""
        return reads_in([*self.values, *(child for t in self.targets for child in t.children)])


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint that the element at `offset` from the start of `tensor` is wanted soon."""

    tensor: Tensor
    offset: Index


@dataclass(frozen=True, eq=False)
class For:
    var: Var
    body: Block
    mark: Mark | None = None
    conditions: tuple[Index, ...] = ()
    """Iterations run only where each is >= 0. These guard uneven splits."""
    label: str = ""
    """What the user calls the loop here, if not by its variable's name."""


@dataclass(frozen=True, eq=False)
class If:
    conditions: tuple[Index, ...]
    then: Block
    otherwise: Block = ()


Statement: TypeAlias = Store | Prefetch | For | If
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class LoopNest:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]
    temporaries: tuple[Tensor, ...]
    """Each thread has its own."""
    body: Block


def after(earlier: Sequence[LoopNest], nest: LoopNest) -> LoopNest:
    """`nest`, preceded by serial nests whose outputs become its temporaries."""
    private = tuple(buffer for each in earlier for buffer in (*each.outputs, *each.temporaries))
    body = tuple(statement for each in (*earlier, nest) for statement in each.body)
    return replace(nest, temporaries=private + nest.temporaries, body=body)


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, For):
        return (statement.body,)
    return (statement.then, statement.otherwise) if isinstance(statement, If) else ()


def statements_in(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement, outer ones first."""
    for statement in block:
        yield statement
        for inner in blocks_of(statement):
            yield from statements_in(inner)


def stores_in(block: Sequence[Statement]) -> Iterator[Store]:
    return (statement for statement in statements_in(block) if isinstance(statement, Store))


def parallel_loops(block: Sequence[Statement]) -> list[For]:
    return [s for s in statements_in(block) if isinstance(s, For) and s.mark is Mark.PARALLEL]


def map_statements(block: Block, change: Callable[[Statement], Statement]) -> Block:
    """Apply `change` to every statement, inner ones first."""

    def visit(statement: Statement) -> Statement:
        inner = [map_statements(child, change) for child in blocks_of(statement)]
        if isinstance(statement, For):
            statement = replace(statement, body=inner[0])
        elif isinstance(statement, If):
            statement = If(statement.conditions, *inner)
        return change(statement)

    return tuple(map(visit, block))
