"""Direct calls: `direct.ll` allocates a program's outputs and launches it, with no Python.

Each size has a table, which never changes. A call's slots, arena and scratch lie in working memory
of its own, on the stack or allocated as an output is. So any number of calls may share a table,
and neither a fork nor an interruption can leave one in use.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from axloom.ir.dtype import DType
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.cpu.extension.loading import Extension, Records, Table
from axloom.runtime.cpu.launcher import RUN_WORDS, Segment, launcher
from axloom.runtime.cpu.numpy_host import NumpyHost, OutputLayout, output_layout, output_pool
from axloom.runtime.cpu.runner import CpuRunner
from axloom.runtime.program import SizeValues
from axloom.runtime.replanning import REMEMBERED_SIZES, GrowingPlans, LoadedProgram
from axloom.runtime.runner import Runner, concrete_layout
from axloom.runtime.workspace import SMALLEST_WATCHED

_STACK_BYTES = 3072
"""The working memory that `make_call` has on its stack."""


class DirectCalls:
    """A program on NumPy's arrays. Call it with the symbols' values, and then the inputs."""

    def __init__(self, program: LoadedProgram, host: NumpyHost) -> None:
        self._program, self._host = program, host
        self._tables: dict[SizeValues, Table] = {}
        self._seen: set[SizeValues] = set()

    def __call__(self, sizes: SizeValues, *inputs: Any) -> Sequence[Any]:
        return self._program(inputs, sizes)

    def native(self, extension: Extension) -> Callable[..., Sequence[Any]]:
        """A function that does the same, by direct calls if the program allows them."""
        program = self._program
        plans = program.runners.copy().values() if isinstance(program, GrowingPlans) else [program]
        if not any(map(_sole_segment, plans)):
            return self
        return extension.function("run", (self._tables, self._in_python))

    def _in_python(self, sizes: SizeValues, *inputs: Any) -> list[Any]:
        """A call that has no table. Sizes get one if they come a second time.

        None is kept while there is a large arena, which only calls made in Python can free.
        """
        workspaces = self._program.workspaces
        if sizes in self._seen and not workspaces.has_watched_arena():
            self._add_table(sizes)
        elif len(self._seen) >= REMEMBERED_SIZES:
            self._seen.clear()
            self._tables.clear()
        self._seen.add(sizes)
        try:
            return self._program(inputs, sizes)
        finally:
            if workspaces.has_watched_arena():
                self._tables.clear()

    def _add_table(self, sizes: SizeValues) -> None:
        program = self._program
        runner: Any = program.runner_for(sizes) if isinstance(program, GrowingPlans) else program
        segment = _sole_segment(runner)
        if segment and (table := _table(runner, segment, self._host, sizes)):
            self._tables[sizes] = table


def _sole_segment(runner: Runner) -> Segment | None:
    """The segment, if the whole call is to allocate the outputs and launch that."""
    if not isinstance(runner, CpuRunner) or len(runner.parts) != 1:
        return None
    entry, part = runner.entry, runner.parts[0]
    are_new = len(set(entry.outputs) - set(entry.inputs)) == len(entry.outputs)
    return part if isinstance(part, Segment) and are_new and not entry.state else None


class _Base(enum.IntEnum):
    """What a word of the working memory is computed from."""

    NOTHING = 0
    WORKING_MEMORY = 1
    INPUT = 2
    OUTPUT = 3


class _Word(NamedTuple):
    base: _Base
    value: int
    """The word itself, an offset in the working memory, or the position of an array."""


def _table(
    runner: CpuRunner, segment: Segment, host: NumpyHost, values: SizeValues
) -> Table | None:
    entry, threads, records = runner.entry, host.threads(), Records()
    sizes = entry.conditions.bound(values)
    arena = runner.arena(sizes, threads)
    if arena.size >= SMALLEST_WATCHED:
        return None
    call = arena.calls[segment]
    start = 8 * (RUN_WORDS + len(segment.given) + len(segment.in_arena) + len(segment.symbols))
    start += -start % ALIGNMENT

    def inside(offset: int) -> _Word:
        return _Word(_Base.WORKING_MEMORY, offset)

    arrays = {tensor: _Word(_Base.INPUT, n) for n, tensor in enumerate(entry.inputs)}
    arrays |= {tensor: _Word(_Base.OUTPUT, n) for n, tensor in enumerate(entry.outputs)}
    words = [
        *call.run(inside(8 * RUN_WORDS), lambda n: inside(start + arena.scratch + n), host.openmp),
        *(arrays[tensor] for tensor in segment.given),
        *(inside(start + arena.offsets[tensor]) for tensor in segment.in_arena),
        *(sizes[symbol] for symbol in segment.symbols),
    ]
    pairs = (word if isinstance(word, _Word) else _Word(_Base.NOTHING, word) for word in words)
    layouts = [output_layout(*concrete_layout(t, sizes), t.dtype) for t in entry.outputs]
    working = output_layout((start + arena.size + ALIGNMENT,), (1,), DType.UINT8)

    def fail(status: int, address: int, outputs: Sequence[Any], *inputs: Any) -> None:
        runner.fail(runner.arena(sizes, threads), address + start, status, inputs, outputs)

    code = launcher()[0]
    records.address((call, code))  # The words point into these.
    fields = [
        id(np.ndarray),
        0 if call.is_brief else records.address(host.threads),
        threads,
        not call.is_brief,
        code.addresses["launch"],
        records.address(functools.partial(functools.partial, fail)),
        len(entry.inputs),
        len(entry.outputs),
        records.record(field for each in layouts for field in _allocation(each, records)),
        0 if start + arena.size <= _STACK_BYTES else records.record(_allocation(working, records)),
        len(words),
        records.record(field for pair in pairs for field in pair),
    ]
    return records.table(fields)


def _allocation(layout: OutputLayout, records: Records) -> list[int]:
    """An `Allocation` of `direct.ll`."""
    blocks = 0
    if size := layout.block_bytes:
        objects = *output_pool().for_native_code(size), False, "memory", np.dtype(np.uint8)
        blocks = records.record([*map(records.address, objects), size + ALIGNMENT])
    return [
        records.address(layout.allocator()),
        records.address(layout.dtype),
        len(layout.shape),
        records.record(layout.shape),
        0 if layout.order else records.record(layout.strides),
        layout.order == "F",
        blocks,
    ]
