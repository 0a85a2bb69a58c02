"""The passes that give block and thread loops their meaning, on a GPU and on a CPU.

    thread ji < 32: t[ji] = ...               shared t
    thread ri < 32: use(t[31 - ri])     =>    thread x < 32: t[x] = ...
                                              barrier
                                              thread x < 32: use(t[31 - x])

`bind_threads` gives the thread loops of all stages the same variables, which shows the values that
stay with one thread. `synchronize_threads` puts every other temporary in shared memory, and adds a
barrier between any two accesses that could race. That keeps the result of running the loops in
order.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from axloom.compiler.loops.dependences import (
    Access,
    AccessTable,
    common_loops,
    equal_variables,
    is_stored_anew,
)
from axloom.compiler.loops.ir import (
    Barrier,
    Block,
    For,
    LoopNest,
    Mark,
    Statement,
    blocks_of,
    has_barrier,
    loops_marked,
    map_statements,
    rewritten,
    statements_in,
    stores_in,
    with_blocks,
    without_bindings,
)
from axloom.ir.expr import Guard, Tensor
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter
from axloom.ir.verify import require


@dataclass(frozen=True)
class Threads:
    """The two dimensions of a block of threads."""

    y: Var
    x: Var
    """Consecutive threads differ in `x`."""
    of_loop: Mapping[Var, Var]
    """For each thread loop of a schedule, the dimension that it runs over."""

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


_Touch: TypeAlias = tuple[Tensor, Access]


def synchronize_threads(nest: LoopNest, outputs_may_race: bool = True) -> LoopNest:
    """Raises InvalidIRError if no barrier would help, as when a block needs another's values."""
    outputs = nest.outputs if outputs_may_race else ()
    nest = without_bindings(nest)
    accesses = AccessTable(nest.body).accesses
    blocks, threads = (
        {loop.var for loop in loops_marked(nest.body, mark)} for mark in (Mark.BLOCK, Mark.THREAD)
    )
    shared = nest.shared.union(
        buffer for buffer in nest.temporaries if _passes_between(accesses[buffer], Mark.THREAD)
    )
    for store in stores_in(nest.body):  # One thread folds all the parts of a tuple's state.
        state = {target.tensor for target in store.targets}.intersection(nest.temporaries)
        shared |= state if state & shared else set()
    crossing = [t for t in nest.temporaries if _passes_between(accesses[t], Mark.BLOCK)]
    for output in outputs:
        pairs = itertools.combinations(accesses[output], 2)
        crossing += [output] if any(_may_race(*pair, blocks) for pair in pairs) else []
    names = ", ".join(tensor.name for tensor in crossing)
    require(not crossing, f"blocks cannot wait for each other, but would pass on {names}")
    common = {t: each for t, each in accesses.items() if each and (t in shared or t in outputs)}
    for buffer, touches in common.items():
        pairs_in_a_step = ((a, b) for a in touches for b in touches if a.step == b.step)
        require(
            not any(_may_race(*pair, threads) for pair in pairs_in_a_step),
            f"several threads would use one element of {buffer.name} while one writes it",
        )
    body, _ = _BarrierInserter(common, threads, shared).block(nest.body, 0)
    return replace(nest, body=body, shared=shared)


def _passes_between(accesses: Sequence[Access], mark: Mark) -> bool:
    """Whether a load could miss a store, if each iteration of the loops with `mark` had its own
    copy of the buffer. A store outside those loops goes to every copy."""
    stores = [access for access in accesses if not access.reads]

    def stores_its_own(load: Access, axis: Var) -> bool:
        return all(
            axis in store.scope.marked(mark)
            and is_stored_anew(store, load, equal_variables(store, load), also=[axis])
            for store in stores
        )

    return any(
        axis not in load.scope.marked(mark)
        or not (axis in equal_variables(write, load) or stores_its_own(load, axis))
        for write, load in itertools.product(accesses, repeat=2)
        if write.writes and load.reads
        for axis in write.scope.marked(mark)
    )


def _may_race(first: Access, second: Access, axes: Collection[Var]) -> bool:
    """Whether different iterations of `axes` can touch one element of a buffer, one of them
    writing. Outside a block or thread loop, all its iterations read but only the first writes."""
    are_updates = all(access.reads and access.writes for access in (first, second))
    if not (first.writes or second.writes) or (are_updates and first.step == second.step):
        return False
    around, other = (access.scope.marked(Mark.BLOCK, Mark.THREAD) for access in (first, second))
    same_thread = equal_variables(first, second) & around & other
    same_thread.update(
        a for a in axes if all(Guard((-a,)) in x.scope.guards for x in (first, second))
    )
    if first.step == second.step or (first.writes and second.writes):
        same_thread |= set(axes) - around - other
    return not same_thread.issuperset(axes)


class _BarrierInserter:
    def __init__(
        self,
        accesses: Mapping[Tensor, Sequence[Access]],
        threads: Collection[Var],
        shared: Collection[Tensor],
    ) -> None:
        self._accesses, self._threads = accesses, threads
        around = (common_loops(each) for buffer, each in accesses.items() if buffer in shared)
        self._reusing = {loops[-1].first for loops in around if loops}
        """The loops whose iterations can reuse a shared buffer, given a barrier between them."""

    def block(
        self, block: Block, step: int, pending: Sequence[_Touch] = ()
    ) -> tuple[Block, list[_Touch]]:
        """`block` with barriers, and the accesses that may run after its last barrier. `pending`
        are the earlier accesses that no barrier has followed yet."""
        statements: list[Statement] = []
        pending = list(pending)
        for statement in block:
            steps = range(step, step + _count([statement]))
            if isinstance(statement, Barrier):
                pending = []
            elif self._conflict(pending, self._touches(steps)):
                statements.append(Barrier())
                pending = []
            fenced, unfenced = self._statement(statement, steps)
            statements += fenced
            pending += unfenced
            step = steps.stop
        return tuple(statements), pending

    def _statement(self, statement: Statement, steps: range) -> tuple[Block, list[_Touch]]:
        if isinstance(statement, For) and statement.mark is Mark.COMBINE:
            return (statement,), self._touches(steps)
        own, step = self._touches(steps[:1]), steps.start + 1
        blocks: list[Block] = []
        pending: list[_Touch] = []
        for child in blocks_of(statement):
            fenced, unfenced = self.block(child, step, own)
            blocks.append(fenced)
            pending += unfenced
            step += _count(child)
        if not isinstance(statement, For) or statement.mark in (Mark.BLOCK, Mark.THREAD):
            return (with_blocks(statement, blocks),), own + pending
        (body,) = blocks
        if statement.mark is Mark.VECTORIZE:
            loops = (s if isinstance(s, Barrier) else replace(statement, body=(s,)) for s in body)
            return tuple(loops) if has_barrier(body) else (statement,), own + pending
        reuses = steps.start in self._reusing and not isinstance(body[-1], Barrier)
        if reuses or self._conflict(pending, self._touches(steps)):
            body, pending = (*body, Barrier()), []
        return (with_blocks(statement, [body]),), own + pending

    def _touches(self, steps: range) -> list[_Touch]:
        return [(t, a) for t, each in self._accesses.items() for a in each if a.step in steps]

    def _conflict(self, earlier: Iterable[_Touch], later: Iterable[_Touch]) -> bool:
        return any(
            buffer is other and _may_race(first, second, self._threads)
            for (buffer, first), (other, second) in itertools.product(earlier, later)
        )


def _count(block: Sequence[Statement]) -> int:
    return sum(1 for _ in statements_in(block))


_ON_A_CPU = {Mark.GROUP: Mark.UNROLL, Mark.BLOCK: None, Mark.THREAD: None}


def for_cpu(nest: LoopNest) -> LoopNest:
    """Make block and thread loops serial, and unroll groups. This must precede compaction, which
    assumes that each iteration of a thread loop has its own temporaries."""

    def change(loop: Statement) -> Statement | Block:
        if not isinstance(loop, For) or loop.mark not in _ON_A_CPU:
            return () if isinstance(loop, Barrier) else loop
        return replace(loop, mark=_ON_A_CPU[loop.mark])

    for loop in loops_marked(nest.body, Mark.THREAD):
        problem = f"the threads {loop.var} wait for each other, so cannot take turns"
        require(not has_barrier(loop.body), problem)
    return replace(nest, body=map_statements(nest.body, change), shared=frozenset())
