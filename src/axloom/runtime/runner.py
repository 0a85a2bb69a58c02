"""What running a graph takes on any device: the framework's tensors, and its own calls."""

from __future__ import annotations

import functools
import operator
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError, VerificationError
from axloom.interruptions import is_interruption, reraise_interruption
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph
from axloom.ir.index import Symbol, size_value
from axloom.ir.kernel import Kernel
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.host import Host
from axloom.runtime.workspace import Step, Workspace, Workspaces


class Runner(ABC):
    """It can be called from any number of threads."""

    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Kernel | External],
        uses: Sequence[Sequence[Tensor]],
        host: Host,
        frozen: FrozenValues | None,
    ) -> None:
        """`uses` are the framework's tensors that each part of a call needs.

        `frozen` gives the last of the graph's inputs, which a call then leaves out.
        """
        self.steps, self._symbols, self._host = steps, graph.symbols, host
        self._consumes_inputs, self._frozen = graph.consumes_inputs, frozen
        uses = [*uses, graph.outputs]
        hosted = dict.fromkeys([*graph.inputs, *(tensor for used in uses for tensor in used)])
        self._position = {tensor: position for position, tensor in enumerate(hosted)}
        self._padding = [None] * (len(hosted) - len(graph.inputs))
        self._outputs = [self._position[tensor] for tensor in graph.outputs]
        self._pick_outputs = self._picker(graph.outputs)
        # A tensor is allocated just before its first use, and let go after its last.
        returned = (t for step in steps if isinstance(step, External) for t in step.results)
        provided = {*graph.inputs, *returned}
        first = {t: n for n in reversed(range(len(uses))) for t in uses[n] if t not in provided}
        last = {tensor: n for n, used in enumerate(uses) for tensor in used}
        self._born = [
            [t for t in dict.fromkeys(u) if first.get(t) == n] for n, u in enumerate(uses)
        ]
        self._dying = [[t for t in used if last[t] == n] for n, used in enumerate(uses[:-1])]
        self.workspaces = Workspaces()

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        """`inputs` and `sizes` follow the graph's inputs and symbols."""
        idle = self.workspaces.idle
        try:
            workspace = idle.pop() if idle else self.workspaces.another()
        except IndexError as error:  # Another thread has just taken it.
            reraise_interruption(error)
            workspace = self.workspaces.another()
        try:
            key = sizes, self._host.threads()
            values = [*inputs, *(self._frozen(inputs) if self._frozen else ()), *self._padding]
            if self._consumes_inputs and isinstance(inputs, list):
                inputs.clear()
            for step in workspace.steps.get(key) or self._prepare(workspace, *key):
                step(values)
            return list(self._pick_outputs(values))
        finally:
            if idle:
                self.workspaces.keep_spare(workspace)
            else:
                idle.append(workspace)

    @abstractmethod
    def _prepare(self, workspace: Workspace, values: tuple[int, ...], threads: int) -> list[Step]:
        """The steps of a call at these sizes, which `workspace` is to remember."""

    def _allocating(self, tensors: Sequence[Tensor], sizes: Mapping[Symbol, int]) -> Step:
        def allocator(tensor: Tensor) -> Callable[[], Any]:
            shape = tuple(size_value(extent, sizes) for extent in tensor.shape)
            strides = tuple(size_value(stride, sizes) for stride in tensor.layout)
            return self._host.allocator(shape, strides, tensor.dtype)

        allocators = [(self._position[tensor], allocator(tensor)) for tensor in tensors]

        def step(values: list[Any]) -> None:
            for position, allocate in allocators:
                values[position] = allocate()

        return step

    def _calling(self, external: External, sizes: Mapping[Symbol, int]) -> Step:
        pick = self._picker(external.inputs)
        positions = [self._position[result] for result in external.results]

        return functools.partial(_call_host, external, pick, positions, sizes)

    def _releasing(self, tensors: Sequence[Tensor]) -> Step:
        positions = [self._position[tensor] for tensor in tensors]

        def step(values: list[Any]) -> None:
            for position in positions:
                values[position] = None

        return step

    def _picker(self, tensors: Sequence[Tensor]) -> Callable[[list[Any]], Sequence[Any]]:
        return picker(tuple(self._position[tensor] for tensor in tensors))


def _call_host(
    external: External,
    pick: Callable[[list[Any]], Sequence[Any]],
    positions: Sequence[int],
    sizes: Mapping[Symbol, int],
    values: list[Any],
) -> None:
    for position, value in zip(positions, external.call(pick(values), sizes), strict=True):
        values[position] = value


def is_failure(error: Exception) -> bool:
    """Whether a call on the CPU raised it of itself, and so has left its arguments unchanged."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_own = isinstance(error, IndexOutOfRangeError | IntegerDivisionError | MemoryError) or any(
        frame.f_code is _call_host.__code__ for frame in frames
    )
    return is_own and not isinstance(error, VerificationError) and not is_interruption(error)


def picker(positions: tuple[int, ...]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Gives the items at `positions`, with no Python frame."""
    first = positions[0] if positions else 0
    if positions == tuple(range(first, first + len(positions))):
        return operator.itemgetter(slice(first, first + len(positions)))
    return operator.itemgetter(*positions)
