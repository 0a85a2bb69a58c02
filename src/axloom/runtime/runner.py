"""Running an entry point on any device: the framework's tensors, host calls, and timing."""

from __future__ import annotations

import functools
import operator
import time
import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError, VerificationError
from axloom.interruptions import is_interruption, reraise_interruption
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, size_value
from axloom.runtime.host import Host
from axloom.runtime.program import EntryPoint, HostCall, ProgramStep, SizeValues
from axloom.runtime.workspace import BoundStep, Workspace, Workspaces

Picker: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""From one list of values, another."""

_FEWEST_TIMED_CALLS, _MOST_TIMED_CALLS, _TIMING_SECONDS = 3, 50, 1.0


class Runner(ABC):
    """A loaded entry point. Any number of threads may call it at once."""

    def __init__(
        self, entry: EntryPoint, uses: Sequence[Sequence[Tensor]], host: Host, state: Picker | None
    ) -> None:
        """`uses` lists the framework's tensors that each part of a call needs.

        `state` gives the entry point's state, from a call's inputs.
        """
        self.entry, self._host, self._state = entry, host, state
        self._consumes_inputs = entry.consumes_inputs
        given, uses = (*entry.inputs, *entry.state), [*uses, entry.outputs]
        hosted = dict.fromkeys([*given, *(tensor for used in uses for tensor in used)])
        self._position = {tensor: position for position, tensor in enumerate(hosted)}
        self._padding = [None] * (len(hosted) - len(given))
        self._pick_outputs = self._picker(entry.outputs)
        # A tensor is allocated just before its first use, and released after its last.
        returned = (t for step in entry.steps if isinstance(step, HostCall) for t in step.results)
        provided = {*given, *returned}
        first = {t: n for n in reversed(range(len(uses))) for t in uses[n] if t not in provided}
        last = {tensor: n for n, used in enumerate(uses) for tensor in used}
        self._born = [
            [t for t in dict.fromkeys(u) if first.get(t) == n] for n, u in enumerate(uses)
        ]
        self._dying = [[t for t in used if last[t] == n] for n, used in enumerate(uses[:-1])]
        self.workspaces = Workspaces()

    def __call__(self, inputs: Sequence[Any], sizes: SizeValues = ()) -> list[Any]:
        idle = self.workspaces.idle
        try:
            workspace = idle.pop() if idle else self.workspaces.another()
        except IndexError as error:  # Another thread has just taken the idle one.
            reraise_interruption(error)
            workspace = self.workspaces.another()
        try:
            key = sizes, self._host.threads(), self.entry
            if self._state:
                values = [*inputs, *self._state(inputs), *self._padding]
            else:
                values = [*inputs, *self._padding]
            if self._consumes_inputs and isinstance(inputs, list):
                inputs.clear()
            if (steps := workspace.steps.get(key)) is None:
                steps = self._bind(workspace, sizes, key[1])
            for step in steps:
                step(values)
            return [*self._pick_outputs(values)]
        finally:
            if idle:
                self.workspaces.keep_spare(workspace)
            else:
                idle.append(workspace)

    def run_once(self, inputs: Sequence[Any]) -> list[Any]:
        """A call that gives its arena back, since no other is expected."""
        try:
            return self(inputs)
        finally:
            self.workspaces.release_idle()

    @abstractmethod
    def _bind(self, workspace: Workspace, values: SizeValues, threads: int) -> list[BoundStep]:
        """Make the steps of a call at these sizes, and have `workspace` remember them."""

    def _allocating(self, tensors: Sequence[Tensor], sizes: Mapping[Symbol, int]) -> BoundStep:
        made: dict[object, Callable[[], Any]] = {}  # Layers have tensors alike.

        def allocator(tensor: Tensor) -> Callable[[], Any]:
            if (key := (tensor.shape, tensor.strides, tensor.dtype)) not in made:
                made[key] = self._host.allocator(*concrete_layout(tensor, sizes), tensor.dtype)
            return made[key]

        allocators = [(self._position[tensor], allocator(tensor)) for tensor in tensors]

        def step(values: list[Any]) -> None:
            for position, allocate in allocators:
                values[position] = allocate()

        return step

    def _calling(self, call: HostCall, sizes: Mapping[Symbol, int]) -> BoundStep:
        positions = [self._position[result] for result in call.results]
        return functools.partial(_call_host, call, self._picker(call.inputs), positions, sizes)

    def _releasing(self, tensors: Sequence[Tensor]) -> BoundStep:
        positions = [self._position[tensor] for tensor in tensors]

        def step(values: list[Any]) -> None:
            for position in positions:
                values[position] = None

        return step

    def _picker(self, tensors: Sequence[Tensor]) -> Picker:
        return picker(tuple(self._position[tensor] for tensor in tensors))


def concrete_layout(
    tensor: Tensor, sizes: Mapping[Symbol, int]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the strides."""
    shape = tuple(size_value(extent, sizes) for extent in tensor.shape)
    return shape, tuple(size_value(stride, sizes) for stride in tensor.layout)


def _call_host(
    step: HostCall,
    pick: Picker,
    positions: Sequence[int],
    sizes: Mapping[Symbol, int],
    values: list[Any],
) -> None:
    for position, value in zip(positions, step.call(pick(values), sizes), strict=True):
        values[position] = value


def is_failure(error: Exception) -> bool:
    """Whether a CPU call's own work raised `error`. The call has then undone its writes."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_own = isinstance(error, IndexOutOfRangeError | IntegerDivisionError | MemoryError) or any(
        frame.f_code is _call_host.__code__ for frame in frames
    )
    return is_own and not isinstance(error, VerificationError) and not is_interruption(error)


def picker(positions: tuple[int, ...]) -> Picker:
    """A function that gives the items at `positions`, without the cost of a Python frame."""
    first = positions[0] if positions else 0
    if positions == tuple(range(first, first + len(positions))):
        return operator.itemgetter(slice(first, first + len(positions)))
    return operator.itemgetter(*positions)


class Stopwatch:
    """Times each launch and host call, as part of a whole call."""

    def __init__(self) -> None:
        self.subjects: dict[ProgramStep, Any] = {}
        """What each step's time is reported under: the graph's kernel or external call."""
        self._laps: dict[Any, list[float]] = defaultdict(list)

    def timing(self, subject: ProgramStep, step: BoundStep) -> BoundStep:
        def timed(values: list[Any]) -> None:
            start = time.perf_counter()
            step(values)
            self.record(subject, time.perf_counter() - start)

        return timed

    def record(self, step: ProgramStep, seconds: float) -> None:
        self._laps[self.subjects[step]].append(seconds)

    def measure(
        self,
        call: Callable[[], object],
        summary: Callable[[list[float]], float] = lambda laps: float(np.median(laps)),
    ) -> dict[Any, float]:
        """The seconds of each step that ran. `call` must have been made once, to warm up."""
        cold = {subject: laps[-1:] for subject, laps in self._laps.items()}
        self._laps.clear()
        end = time.perf_counter() + _TIMING_SECONDS
        for made in range(1, _MOST_TIMED_CALLS + 1):
            call()
            if made >= _FEWEST_TIMED_CALLS and time.perf_counter() > end:
                break
        return {subject: summary(laps) for subject, laps in (cold | self._laps).items()}
