"""A graph that is compiled for a GPU. Its memory is the framework's, which knows the streams."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from axloom.errors import DeviceError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph, Scatter
from axloom.ir.kernel import Kernel
from axloom.runtime.cuda.faults import FaultWatch
from axloom.runtime.cuda.host import GpuHost, Stream
from axloom.runtime.cuda.launch import GpuKernelLaunch, own_sizes, usual_variant
from axloom.runtime.frozen import FrozenValues
from axloom.runtime.host import Host
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch
from axloom.runtime.workspace import Step, Workspace
from axloom.targets.cuda.program import Program


class GpuExecutable(Runner):
    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Kernel | External],
        programs: Mapping[Kernel, Program],
        host: GpuHost,
        stopwatch: Stopwatch | None = None,
        frozen: FrozenValues | None = None,
    ) -> None:
        super().__init__(graph, steps, list(map(_used_by, steps)), cast(Host, host), frozen)
        self._graph, self._programs, self._gpu, self._stopwatch = graph, programs, host, stopwatch
        examples = {symbol: symbol.hint for symbol in graph.symbols}
        distinct = {program: kernel for kernel, program in programs.items()}
        host.device.load(
            [
                (
                    program.name,
                    program.source(usual_variant(program, own_sizes(k, program, examples))),
                )
                for program, k in distinct.items()
            ]
        )

    def _prepare(self, workspace: Workspace, values: tuple[int, ...], threads: int) -> list[Step]:
        sizes = dict(zip(self._symbols, values, strict=True))
        updated = frozenset(self._position[target] for target, _ in self._graph.updates)
        used = {tensor for step in self.steps for tensor in _used_by(step)}
        inputs = {n: tensor for n, tensor in enumerate(self._graph.inputs) if tensor in used}
        call = GpuCall(self._gpu, inputs, updated, self._outputs)
        is_capturable = not self._stopwatch
        for part, born, dying in zip(self.steps, self._born, self._dying):
            if _must_not_follow_a_fault(part, self._graph) and call.check_faults_here():
                is_capturable = False
            call.steps += [self._allocating(born, sizes)] if born else []
            if isinstance(part, Kernel):
                launch = GpuKernelLaunch(part, self._programs[part], sizes, self._gpu.device)
                call.add_launch(launch, self._timed(part, self._launching(launch, call), call))
            else:
                is_capturable &= part.is_library
                call.steps.append(self._timed(part, self._calling(part, sizes), call))
            call.steps += [self._releasing(dying)] if dying else []
        call.steps += [self._allocating(self._born[-1], sizes)] if self._born[-1] else []
        call.finish()
        steps = [self._gpu.quickened(call) if is_capturable and self.steps else call]
        workspace.remember((values, threads), steps, 0)
        return steps

    def _launching(self, launch: GpuKernelLaunch, call: GpuCall) -> Step:
        address, pick, stream = self._host.address, self._picker(launch.tensors), call.stream
        allocators = [self._host.allocator((n,), (1,), DType.UINT8) for n in launch.scratch_bytes]

        def with_scratch(values: list[Any]) -> None:
            tensors = [*pick(values), *(allocate() for allocate in allocators)]
            launch([*map(address, tensors)], stream[0])

        if allocators:
            return with_scratch
        return lambda values: launch([*map(address, pick(values))], stream[0])

    def _timed(self, part: Kernel | External, step: Step, call: GpuCall) -> Step:
        if (stopwatch := self._stopwatch) is None:
            return step
        stream, marker = call.stream, self._gpu.device.marker

        def timed(values: list[Any]) -> None:
            start, end = marker(), marker()
            start.record(stream[0])
            step(values)
            end.record(stream[0])
            end.wait()
            stopwatch.record(part, end.seconds_since(start))

        return timed


class GpuCall:
    """The steps of a call at given sizes, for one call at a time."""

    def __init__(
        self,
        host: GpuHost,
        inputs: Mapping[int, Tensor],
        updated: frozenset[int],
        outputs: Sequence[int],
    ) -> None:
        self._host, self.updated, self.outputs = host, updated, outputs
        self.inputs: Sequence[int] = tuple(inputs)
        self.opaque = frozenset(n for n, tensor in inputs.items() if tensor.dtype is DType.OPAQUE)
        self.stream: list[Stream] = [None]
        """That of the call in flight. Steps keep this list, as keeping the call is a cycle."""
        self.steps: list[Step] = []
        self._stretches: list[tuple[list[Step], list[Step]]] = []
        """Each is steps up to a kernel that can fail, and those that need not wait to know."""
        self._fallible: list[GpuKernelLaunch] = []
        self._until_fallible: list[Step] = []
        self._watch: FaultWatch | None = None

    def add_launch(self, launch: GpuKernelLaunch, step: Step) -> None:
        self.steps.append(step)
        if launch.fallible:
            self._fallible.append(launch)
            self._until_fallible, self.steps = self._until_fallible + self.steps, []

    def check_faults_here(self) -> bool:
        """Whether there can be any."""
        if not self._until_fallible:
            return False
        self._stretches.append((self._until_fallible, self.steps))
        self._until_fallible, self.steps = [], []
        return True

    def finish(self) -> None:
        self.check_faults_here()

    def __call__(self, values: list[Any]) -> None:
        host = self._host
        with host.selected(), host.device.current:
            self.stream[0] = stream = host.stream()
            if self._stretches and host.device.is_capturing(stream):
                self._run_unwatched(values)
            elif self._stretches:
                self._run_watched(values, stream)
            for step in self.steps:
                step(values)

    def capture(self, values: list[Any]) -> None:
        with self._host.selected(), self._host.device.current:
            self.stream[0] = self._host.stream()
            for until_fallible, later in self._stretches:
                assert self._watch, "a call has been made, to warm up"
                _run(until_fallible, values)
                self._watch.record(self.stream[0], in_graph=True)
                _run(later, values)
            _run(self.steps, values)

    def raise_faults(self) -> None:
        if self._watch:
            self._watch.check()

    def _run_watched(self, values: list[Any], stream: Stream) -> None:
        watch = self._watch = self._watch or FaultWatch(self._fallible, self._host)
        for until_fallible, later in self._stretches:
            try:
                _run(until_fallible, values)
                watch.record(stream)
                _run(later, values)
            except BaseException:
                with contextlib.suppress(DeviceError):
                    watch.forget(stream)
                raise
            watch.check()

    def _run_unwatched(self, values: list[Any]) -> None:
        arm: Callable[[bool], None] = self._watch.arm if self._watch else lambda _: None
        arm(False)
        try:
            for until_fallible, later in self._stretches:
                _run([*until_fallible, *later], values)
        finally:
            arm(True)


def _run(steps: Sequence[Step], values: list[Any]) -> None:
    for step in steps:
        step(values)


def _used_by(step: Kernel | External) -> list[Tensor]:
    if isinstance(step, External):
        return [*step.inputs, *step.results]
    return list(dict.fromkeys(t.storage for cluster in step.clusters for t in cluster.arguments))


def _must_not_follow_a_fault(step: Kernel | External, graph: Graph) -> bool:
    """A fallback may have effects, or stop the GPU over the same index. A scatter into an argument
    skips its own bad indices, so it need not wait."""
    if isinstance(step, External):
        return not step.is_library
    updated = {target for target, _ in graph.updates}
    waiting = (c for c in step.clusters if not (isinstance(c.nodes[-1], Scatter) and c.can_raise))
    return any(tensor.storage in updated for cluster in waiting for tensor in cluster.outputs)
