"""The reference interpreter for loop nests: one element at a time.

Every thread of a GPU runs the whole nest, and takes one iteration of each block and thread loop.
It has its own copy of each local temporary, and its block has one of each shared temporary. A
thread runs alone until its next barrier, so a barrier that is missing shows as a wrong value.
Likewise, a store wipes every temporary that the nest's lifetimes allow to share its memory.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from axloom.compiler.loops.ir import (
    Barrier,
    Block,
    For,
    If,
    LoopNest,
    Mark,
    SortRow,
    Store,
    is_collective,
    loops_marked,
    without_bindings,
)
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Var, size_value, variables_of
from axloom.ir.interpret import Array, Evaluator, fold, in_order
from axloom.ir.verify import require

_Values: TypeAlias = Mapping[Any, int]


def interpret_nest(
    nest: LoopNest, inputs: Sequence[Array], sizes: Sequence[int] = (), backwards: bool = False
) -> list[Array]:
    """The outputs. Memory starts as NaN or another odd value, so that reading it early shows.

    With `backwards`, blocks, threads and parallel iterations take their turns in reverse.
    """
    nest = without_bindings(nest)
    symbols: _Values = dict(zip(nest.symbols, sizes, strict=True))

    def allocated(buffers: Iterable[Tensor]) -> dict[Tensor, Array]:
        return {buffer: _unwritten(buffer, symbols) for buffer in buffers}

    def places(mark: Mark) -> list[dict[Var, int]]:
        axes = list(dict.fromkeys(loop.var for loop in loops_marked(nest.body, mark)))
        # An empty loop must not take with it the threads that run the rest of the nest.
        steps = itertools.product(*(range(max(size_value(a.extent, symbols), 1)) for a in axes))
        return [dict(zip(axes, each)) for each in steps][:: -1 if backwards else 1]

    arguments = dict(zip(nest.inputs, inputs, strict=True)) | allocated(nest.outputs)
    for block in places(Mark.BLOCK):
        common = arguments | allocated(nest.shared)
        runs, peers = [], {}
        for thread in places(Mark.THREAD):
            arrays = _Memory(common | allocated(set(nest.temporaries) - nest.shared))
            for lifetime in nest.lifetimes:
                arrays |= dict.fromkeys(lifetime.buffers, arrays[lifetime.buffers[0]])
            peers[frozenset(thread.items())] = arrays
            own = _Thread(nest, arrays, block, thread, backwards, peers)
            runs.append(own.run(nest.body, symbols))
        for barriers in itertools.zip_longest(*runs):
            require(len(set(barriers)) == 1, "the threads of a block wait at different barriers")
    return [arguments[output] for output in nest.outputs]


def _unwritten(buffer: Tensor, symbols: _Values) -> Array:
    shape = [size_value(extent, symbols) for extent in buffer.shape]
    return np.full(shape, _odd_value(buffer), buffer.dtype.numpy)


def _odd_value(buffer: Tensor) -> float:
    return np.nan if buffer.dtype.is_float else 77


class _Memory(dict[Tensor, Array]):
    def __missing__(self, flat_view: Tensor) -> Array:
        if flat_view.alias_of is None:
            raise KeyError(flat_view)
        return self[flat_view.alias_of].reshape(-1)


@dataclass(frozen=True)
class _Thread:
    nest: LoopNest
    arrays: Mapping[Tensor, Array]
    block: dict[Var, int]
    thread: dict[Var, int]
    backwards: bool
    peers: Mapping[frozenset[tuple[Var, int]], Mapping[Tensor, Array]]
    """The memory of each thread of the block."""

    def run(self, block: Block, values: _Values, active: bool = True) -> Iterator[Barrier | For]:
        """Pauses at each barrier. A thread that is not `active` does nothing else."""
        if not active and not is_collective(block):
            return
        for statement in block:
            if isinstance(statement, Barrier):
                yield statement
            elif isinstance(statement, Store) and active:
                self._store(statement, values)
            elif isinstance(statement, SortRow):
                self._sort(statement, values)
            elif isinstance(statement, For) and statement.mark is Mark.COMBINE:
                yield statement
                if active:
                    self._combine(statement, values)
                yield statement
            elif isinstance(statement, For):
                yield from self._loop(statement, values, active)
            elif isinstance(statement, If):
                yield from self._choice(statement, values, active)

    def _loop(self, loop: For, values: _Values, active: bool) -> Iterator[Barrier | For]:
        steps = range(size_value(loop.var.extent, values))
        if loop.mark in (Mark.BLOCK, Mark.THREAD):
            steps = steps[(self.block | self.thread)[loop.var] :][:1]
        elif loop.mark is Mark.PARALLEL and self.backwards:
            steps = steps[::-1]
        # All the lanes of a vector finish one statement before any starts the next.
        in_lanes = loop.mark is Mark.VECTORIZE and not loop.scan
        for body in [(statement,) for statement in loop.body] if in_lanes else [loop.body]:
            guarded = If(loop.conditions, body)
            for step in steps:
                yield from self._choice(guarded, {**values, loop.var: step}, active)

    def _choice(self, choice: If, values: _Values, active: bool) -> Iterator[Barrier | For]:
        evaluator = Evaluator(self.arrays, values, active)
        failed = next((c for c in choice.conditions if evaluator.index(c) < 0), None)
        if any(map(self._diverges, choice.conditions)):
            yield from self.run(choice.then, values, active and failed is None)
            yield from self.run(choice.otherwise, values, active and failed is not None)
        else:
            yield from self.run(choice.then if failed is None else choice.otherwise, values, active)

    def _combine(self, loop: For, values: _Values) -> None:
        (store,) = loop.body
        assert isinstance(store, Store)
        for step in range(size_value(loop.var.extent, values)):
            peer = self.peers[frozenset((self.thread | {loop.var: step}).items())]
            evaluator = Evaluator(peer, {**values, loop.var: step})
            if all(evaluator.index(condition) >= 0 for condition in loop.conditions):
                self._store(store, values, evaluator)

    def _sort(self, statement: SortRow, values: _Values) -> None:
        positions = np.arange(size_value(statement.var.extent, values))
        evaluator = Evaluator(self.arrays, {**values, statement.var: positions})
        is_wanted = positions < size_value(statement.wanted, values)
        for key, row in zip(statement.keys, in_order(list(map(evaluator, statement.keys)))):
            at = tuple(map(evaluator.index, key.at))
            self.arrays[key.tensor][at] = np.where(is_wanted, row, _odd_value(key.tensor))

    def _diverges(self, condition: Index) -> bool:
        return not variables_of(condition).isdisjoint(self.thread)

    def _store(self, statement: Store, values: _Values, terms: Evaluator | None = None) -> None:
        writes = [self._writes(target.tensor, values) for target in statement.targets]
        if not any(writes):
            return
        evaluator = Evaluator(self.arrays, values)
        results = [(terms or evaluator)(value) for value in statement.values]
        if statement.combiner:
            state = [evaluator(target) for target in statement.targets]
            results = fold(statement.combiner, [t.dtype for t in statement.targets], state, results)
        places = [tuple(int(evaluator.index(i)) for i in t.at) for t in statement.targets]
        parts = zip(statement.targets, places, results)
        for target, at, result in itertools.compress(parts, writes):
            array = self.arrays[target.tensor]
            inside = all(0 <= index < extent for index, extent in zip(at, array.shape))
            require(inside, f"a write to {target.tensor.name} is out of bounds")
            array[at] = result
            self._wipe_rivals(target.tensor)

    def _wipe_rivals(self, written: Tensor) -> None:
        lifetimes = self.nest.lifetimes
        for own in (lifetime for lifetime in lifetimes if written in lifetime.buffers):
            for rival in (each.buffers[0] for each in lifetimes if not each.overlaps(own)):
                self.arrays[rival].fill(_odd_value(rival))

    def _writes(self, buffer: Tensor, values: _Values) -> bool:
        """Outside a block or thread loop, the first of those that have `buffer` in common does."""
        if buffer not in self.nest.outputs:
            peers = self.thread if buffer.storage in self.nest.shared else {}
        else:
            peers = self.block | self.thread
        return all(step == 0 or axis in values for axis, step in peers.items())
