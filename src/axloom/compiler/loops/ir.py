"""The loop IR: a tree of loops, branches and stores. Its values are the graph's scalar expressions,
and its buffers are tensors."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias, cast

from axloom.ir.combiners import Combiner
from axloom.ir.expr import Expr, Read, Tensor, lookups_in, masked_parts, reads_in
from axloom.ir.index import Index, Symbol, Var, minimum, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute


class Mark(enum.Enum):
    """How a loop runs. A loop without a mark is serial."""

    PARALLEL = "parallel"
    """A CPU's threads share the iterations of all the parallel loops, which must be the outermost.
    A statement between two parallel loops is run by every thread that needs it."""
    VECTORIZE = "vectorize"
    UNROLL = "unroll"
    GROUP = "group"
    """Reductions that run as one batch. A CPU unrolls them."""
    BLOCK = "block"
    THREAD = "thread"
    """A GPU's blocks and threads. Sibling thread loops with one variable are the same threads."""
    COMBINE = "combine"
    """A reduction across a GPU's threads. Each supplies one term, and receives the total."""
    HOLD = "hold"
    MATRIX = "matrix"
    """Serial loops over terms. Matrix instructions run all of a `MATRIX` loop at once, and keep
    its sums in their own form through the `HOLD` loop around it."""


TILE_MARKS = (Mark.VECTORIZE, Mark.UNROLL)
"""Loops that are emitted as straight-line code. A nest of such loops is a *tile*."""


@dataclass(frozen=True, eq=False)
class Store:
    """`targets = values`. With a combiner, the values are folded into the targets instead,
    atomically among the threads of a GPU."""

    targets: tuple[Read, ...]
    values: tuple[Expr, ...]
    combiner: Combiner | None = None
    padded: bool = False
    """Whether masked-off vector lanes would only write padding, so that no mask is needed."""

    @property
    def masked(self) -> tuple[Expr, Expr] | None:
        """(mask, value), if this is `t = select(mask, value, t)`: a store under a mask."""
        is_plain = len(self.targets) == 1 and not self.combiner
        return masked_parts(self.values[0], self.targets[0]) if is_plain else None

    @cached_property
    def loads(self) -> list[Read]:
        """What the values and the targets' indices read."""
        return reads_in([*self.values, *(child for t in self.targets for child in t.children)])


@dataclass(frozen=True)
class SortPlan:
    block: int
    """How many keys are sorted in registers. It divides the length of the row."""
    selects: bool
    """Whether so few keys are wanted that most are discarded before any is sorted."""
    run: int
    """As in `Sort`."""


@dataclass(frozen=True, eq=False)
class SortRow:
    """Puts the `wanted` least of the `keys` along `var` first, in order, and spoils the others.

    Each of `keys` is a contiguous row of a temporary, and later ones break the ties of the first.
    """

    keys: tuple[Read, ...]
    var: Var
    wanted: Index
    plan: SortPlan


@dataclass(frozen=True, eq=False)
class Prefetch:
    """A hint that the element at `offset` from the start of `tensor` is wanted soon."""

    tensor: Tensor
    offset: Index
    is_near: bool = False
    """Whether it is wanted so soon that it should go to the L1 cache."""


@dataclass(frozen=True, eq=False)
class For:
    var: Var
    body: Block
    mark: Mark | None = None
    conditions: tuple[Index, ...] = ()
    """An iteration runs only if every condition is >= 0. These guard uneven splits."""
    label: str = ""
    """The name to print for the loop, if not its variable's."""

    @property
    def scan(self) -> tuple[Store, Store] | None:
        """If each iteration folds into one state and then stores that state, those two stores."""
        match self.body:
            case (Store(state) as fold, Store() as keep) if fold.combiner and keep.values == state:
                return None if self.var in state[0].variables else (fold, keep)
        return None


@dataclass(frozen=True, eq=False)
class If:
    conditions: tuple[Index, ...]
    then: Block
    otherwise: Block = ()


@dataclass(frozen=True, eq=False)
class Let:
    """Names for indices. Each value may use the loops around it and the names before it."""

    bindings: tuple[tuple[Var, Index], ...]
    body: Block


@dataclass(frozen=True, eq=False)
class Barrier:
    """Every thread of a block waits here for the others, even one that a guard switches off."""


Statement: TypeAlias = Store | SortRow | Prefetch | For | If | Let | Barrier
Block: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Lifetime:
    """The range of statements, in program order, during which some memory is in use."""

    buffers: tuple[Tensor, ...]
    """These have one shape and dtype, and each overwrites the one before it in place."""
    first: int
    last: int

    def overlaps(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


@dataclass(frozen=True, eq=False)
class LoopNest:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    symbols: tuple[Symbol, ...]
    temporaries: tuple[Tensor, ...]
    """Each thread has its own copy, except of those that are `shared`."""
    body: Block
    shared: frozenset[Tensor] = frozenset()
    """The temporaries of which a GPU block has one copy, for all its threads."""
    lifetimes: tuple[Lifetime, ...] = ()
    """Temporaries can share memory only if they have lifetimes that do not overlap."""
    views: tuple[tuple[Tensor, Tensor], ...] = ()
    """(view, buffer) pairs. A view reads the memory of a buffer as another dtype. The buffer is an
    input, or is complete before the view is read."""


def after(earlier: Sequence[LoopNest], nest: LoopNest) -> LoopNest:
    """`nest`, preceded by serial nests whose outputs become its temporaries."""
    private = tuple(buffer for each in earlier for buffer in (*each.outputs, *each.temporaries))
    body = tuple(statement for each in (*earlier, nest) for statement in each.body)
    shared = nest.shared.union(*(each.shared for each in earlier))
    lifetimes: list[Lifetime] = []
    for each in (*earlier, nest):
        start = max((lifetime.last + 1 for lifetime in lifetimes), default=0)
        lifetimes += [Lifetime(t.buffers, start + t.first, start + t.last) for t in each.lifetimes]
    temporaries = private + nest.temporaries
    views = tuple(view for each in (*earlier, nest) for view in each.views)
    nest = replace(nest, temporaries=temporaries, body=body, shared=shared)
    return replace(nest, lifetimes=tuple(lifetimes), views=views)


def trip_count(var: Var, conditions: Iterable[Index]) -> tuple[Index, list[Index]]:
    """A loop's count under the conditions that are upper bounds, and the other conditions."""
    count, others = var.extent, []
    for condition in conditions:
        step = stride_along(condition, var)
        if isinstance(step, int) and step < 0:
            count = minimum(count, substitute(condition, {var: 0}) // -step + 1)
        else:
            others.append(condition)
    return count, others


def blocks_of(statement: Statement) -> tuple[Block, ...]:
    if isinstance(statement, (For, Let)):
        return (statement.body,)
    return (statement.then, statement.otherwise) if isinstance(statement, If) else ()


def loads_of(statement: Statement) -> list[Read]:
    """The reads in a statement's values, indices and conditions, but not in its blocks."""
    if isinstance(statement, Store):
        return statement.loads
    indices = statement.conditions if isinstance(statement, For | If) else ()
    indices = (statement.offset,) if isinstance(statement, Prefetch) else indices
    return reads_in(found.value for found in lookups_in(indices)) if indices else []


def statements_in(block: Sequence[Statement]) -> Iterator[Statement]:
    """Every statement in program order, a loop before its body."""
    waiting = [*reversed(block)]
    while waiting:
        yield (statement := waiting.pop())
        for inner in reversed(blocks_of(statement)):
            waiting += reversed(inner)


def stores_in(block: Sequence[Statement]) -> Iterator[Store]:
    return (statement for statement in statements_in(block) if isinstance(statement, Store))


def loops_marked(block: Sequence[Statement], *marks: Mark) -> list[For]:
    return [s for s in statements_in(block) if isinstance(s, For) and s.mark in marks]


def is_collective(block: Sequence[Statement]) -> bool:
    """Whether all the threads of a GPU's block must reach `block` together."""
    return has_barrier(block) or bool(loops_marked(block, Mark.COMBINE))


def parallel_loops(block: Sequence[Statement]) -> list[For]:
    return loops_marked(block, Mark.PARALLEL)


def has_barrier(block: Sequence[Statement]) -> bool:
    return any(isinstance(statement, Barrier) for statement in statements_in(block))


def with_blocks(statement: Statement, blocks: Sequence[Block]) -> Statement:
    """`statement` around other `blocks`, which stand in the order of `blocks_of`."""
    if isinstance(statement, (For, Let)):
        return statement if blocks[0] == statement.body else replace(statement, body=blocks[0])
    return If(statement.conditions, *blocks) if isinstance(statement, If) else statement


def map_statements(block: Block, change: Callable[[Statement], Statement | Block]) -> Block:
    """Replace each statement, inner ones first, by the statement or block that `change` gives."""
    statements: list[Statement] = []
    for old in block:
        new = change(with_blocks(old, [map_statements(child, change) for child in blocks_of(old)]))
        statements += new if isinstance(new, tuple) else [new]
    return tuple(statements)


def rewritten(statement: Statement, rewriter: Rewriter) -> Statement:
    """`statement` with its own values and indices rewritten, but not its nested statements."""
    if isinstance(statement, Store):
        targets = cast(tuple[Read, ...], tuple(map(rewriter, statement.targets)))
        values = tuple(map(rewriter, statement.values))
        return Store(targets, values, statement.combiner, statement.padded)
    if isinstance(statement, SortRow):
        return replace(statement, keys=cast(tuple[Read, ...], tuple(map(rewriter, statement.keys))))
    if isinstance(statement, Prefetch):
        return Prefetch(statement.tensor, rewriter.index(statement.offset), statement.is_near)
    if isinstance(statement, For | If) and statement.conditions:
        return replace(statement, conditions=rewriter.indices(statement.conditions))
    return statement


def without_bindings(nest: LoopNest) -> LoopNest:
    if not any(isinstance(statement, Let) for statement in statements_in(nest.body)):
        return nest
    return replace(nest, body=tuple(substituted(nest.body, {})))


def substituted(
    block: Block, values: Mapping[Var, Index], change: Callable[[Expr], Expr] | None = None
) -> Iterator[Statement]:
    """`block` with each bound name replaced by its value, then `change` made to each expression."""
    for statement in block:
        inner = dict(values)
        if isinstance(statement, Let):
            for name, value in statement.bindings:
                is_plain = variables_of(value).isdisjoint(inner)
                inner[name] = value if is_plain else substitute(value, inner)
            yield from substituted(statement.body, inner, change)
            continue
        if isinstance(statement, For):
            inner.pop(statement.var, None)
        blocks = [tuple(substituted(child, inner, change)) for child in blocks_of(statement)]
        yield with_blocks(rewritten(statement, Rewriter(inner, change)), blocks)
