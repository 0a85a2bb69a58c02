"""A compiled graph, ready to be called from any number of threads."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph
from axloom.ir.index import Symbol, size_value
from axloom.ir.kernel import Cluster
from axloom.runtime.code import KernelCode
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.host import Host
from axloom.runtime.launcher import Launch, SegmentLayout
from axloom.runtime.plan import Segment, cut_where_inputs_die, segments, share_memory
from axloom.runtime.stopwatch import Stopwatch
from axloom.runtime.workspace import Step, Workspace, Workspaces
from axloom.targets.cpu.abi import ALIGNMENT


class Executable:
    def __init__(
        self,
        graph: Graph,
        plan: Sequence[Segment | External],
        code: Mapping[Cluster, KernelCode],
        host: Host,
        stopwatch: Stopwatch | None = None,
        frozen: FrozenValues | None = None,
    ) -> None:
        """With a `stopwatch`, each kernel is a native call of its own, and is timed.

        `frozen` gives the last of the graph's inputs, which a call then leaves out.
        """
        self.steps = [s for p in plan for s in (p.kernels if isinstance(p, Segment) else [p])]
        self._symbols, self._host, self._stopwatch = graph.symbols, host, stopwatch
        if stopwatch:
            plan = [part for step in self.steps for part in segments([step])]
        self._consumes_inputs, self._frozen = graph.consumes_inputs, frozen
        if graph.consumes_inputs:
            plan = cut_where_inputs_die(plan, graph.inputs)
        externals = [step for step in plan if isinstance(step, External)]
        seen_outside = (t for step in externals for t in (*step.inputs, *step.results))
        hosted = dict.fromkeys([*graph.inputs, *seen_outside, *graph.outputs])
        self._position = {tensor: position for position, tensor in enumerate(hosted)}
        self._padding = [None] * (len(hosted) - len(graph.inputs))
        self._outputs = [self._position[tensor] for tensor in graph.outputs]
        self._bins = share_memory(plan, hosted)
        self._parts = [
            SegmentLayout(step, code, hosted) if isinstance(step, Segment) else step
            for step in plan
        ]
        # A tensor is allocated just before its first use, and let go after its last.
        uses = [
            p.hosted if isinstance(p, SegmentLayout) else (*p.inputs, *p.results)
            for p in self._parts
        ]
        uses.append(graph.outputs)
        provided = {*graph.inputs, *(t for step in externals for t in step.results)}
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
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            key = sizes, self._host.threads()
            values = [*inputs, *(self._frozen(inputs) if self._frozen else ()), *self._padding]
            if self._consumes_inputs and isinstance(inputs, list):
                inputs.clear()
            for step in workspace.steps.get(key) or self._prepare(workspace, *key):
                step(values)
            return [values[position] for position in self._outputs]
        finally:
            idle.append(workspace)

    def _prepare(self, workspace: Workspace, values: tuple[int, ...], threads: int) -> list[Step]:
        sizes, openmp = dict(zip(self._symbols, values, strict=True)), self._host.openmp
        launches = {
            part: Launch(part, sizes, threads if openmp else 1)
            for part in self._parts
            if isinstance(part, SegmentLayout)
        }
        offsets: dict[Tensor, int] = {}
        scratch = 0
        for tensors in self._bins:
            offsets.update(dict.fromkeys(tensors, scratch))
            largest = max(size_value(t.size, sizes) * t.dtype.itemsize for t in tensors)
            scratch += largest + -largest % ALIGNMENT
        total = scratch + max((each.scratch_bytes for each in launches.values()), default=0)
        start = workspace.reserve(total, self.workspaces.most_bytes)
        addresses = {tensor: start + offset for tensor, offset in offsets.items()}
        steps: list[Step] = []
        for number, part in enumerate([*self._parts, None]):
            steps += [self._allocating(self._born[number], sizes)] if self._born[number] else []
            if isinstance(part, SegmentLayout):
                launches[part].place(addresses, start + scratch, openmp)
                steps.append(self._launching(launches[part], part.hosted))
            elif isinstance(part, External):
                steps.append(self._calling(part, sizes))
            if part and self._stopwatch:
                steps[-1] = self._stopwatch.timing(self.steps[number], steps[-1])
            if number < len(self._parts) - 1:
                steps.append(self._releasing(self._dying[number]))
        workspace.remember((values, threads), steps, total)
        return steps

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

    def _launching(self, launch: Launch, tensors: Sequence[Tensor]) -> Step:
        address, pick = self._host.address, self._picker(tensors)
        return lambda values: launch(*map(address, pick(values)))

    def _calling(self, external: External, sizes: Mapping[Symbol, int]) -> Step:
        pick = self._picker(external.inputs)
        positions = [self._position[result] for result in external.results]

        def step(values: list[Any]) -> None:
            for position, value in zip(positions, external.call(pick(values), sizes), strict=True):
                values[position] = value

        return step

    def _releasing(self, tensors: Sequence[Tensor]) -> Step:
        positions = [self._position[tensor] for tensor in tensors]

        def step(values: list[Any]) -> None:
            for position in positions:
                values[position] = None

        return step

    def _picker(self, tensors: Sequence[Tensor]) -> Callable[[list[Any]], Sequence[Any]]:
        positions = [self._position[tensor] for tensor in tensors]
        if len(positions) < 2:
            return lambda values: [values[position] for position in positions]
        return operator.itemgetter(*positions)
