"""Running an entry point on a GPU. All memory comes from the framework, which knows the streams."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, cast

from axloom.errors import DeviceError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.runtime.cuda.host import GpuHost, Stream
from axloom.runtime.cuda.launch import BoundLaunch, FaultWatch, fits_32_bits
from axloom.runtime.host import Host
from axloom.runtime.program import EntryPoint, HostCall, KernelLaunch, ProgramStep, SizeValues
from axloom.runtime.runner import Picker, Runner, Stopwatch
from axloom.runtime.workspace import BoundStep, Workspace


class GpuRunner(Runner):
    def __init__(
        self,
        entry: EntryPoint,
        host: GpuHost,
        state: Picker | None = None,
        stopwatch: Stopwatch | None = None,
    ) -> None:
        super().__init__(entry, [step.buffers for step in entry.steps], cast(Host, host), state)
        self._gpu, self._stopwatch = host, stopwatch
        # Loading the likely variants together lets NVRTC compile them in parallel.
        examples = {symbol: symbol.hint for symbol in entry.conditions.symbols}
        distinct = {step.code: step for step in entry.steps if isinstance(step, KernelLaunch)}
        host.device.load(
            [(k.name, k.source(fits_32_bits(launch, examples))) for k, launch in distinct.items()]
        )

    def _bind(self, workspace: Workspace, values: SizeValues, threads: int) -> list[BoundStep]:
        entry, sizes, position = self.entry, self.entry.conditions.bound(values), self._position
        used = {tensor for step in entry.steps for tensor in step.buffers}
        inputs = {position[t]: t for t in (*entry.inputs, *entry.state) if t in used}
        updated = frozenset(position[tensor] for tensor in entry.updated)
        call = GpuCall(self._gpu, inputs, updated, [position[tensor] for tensor in entry.outputs])
        is_capturable = not self._stopwatch
        for part, born, dying in zip(entry.steps, self._born, self._dying):
            if _must_not_follow_a_fault(part, set(entry.updated)) and call.check_faults_here():
                is_capturable = False
            call.steps += [self._allocating(born, sizes)] if born else []
            if isinstance(part, KernelLaunch):
                launch = BoundLaunch(part, sizes, self._gpu.device)
                call.add_launch(launch, self._timed(part, self._launching(launch, call), call))
            else:
                is_capturable &= part.is_library
                call.steps.append(self._timed(part, self._calling(part, sizes), call))
            call.steps += [self._releasing(dying)] if dying else []
        call.steps += [self._allocating(self._born[-1], sizes)] if self._born[-1] else []
        call.check_faults_here()
        steps = [self._gpu.with_replay(call) if is_capturable and entry.steps else call]
        workspace.remember((values, threads, self.entry), steps, 0)
        return steps

    def _launching(self, launch: BoundLaunch, call: GpuCall) -> BoundStep:
        address, pick, stream = self._host.address, self._picker(launch.tensors), call.stream
        allocators = [self._host.allocator((n,), (1,), DType.UINT8) for n in launch.scratch_bytes]

        def with_scratch(values: list[Any]) -> None:
            tensors = [*pick(values), *(allocate() for allocate in allocators)]
            launch([*map(address, tensors)], stream[0])

        if allocators:
            return with_scratch
        return lambda values: launch([*map(address, pick(values))], stream[0])

    def _timed(self, part: ProgramStep, step: BoundStep, call: GpuCall) -> BoundStep:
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
    """The steps of a call at given sizes. It serves one call at a time."""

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
        """The stream of the call in flight. Steps hold this list, since holding the call would
        make a reference cycle."""
        self.steps: list[BoundStep] = []
        self._stretches: list[tuple[list[BoundStep], list[BoundStep]]] = []
        """Each has the steps up to a kernel that can fail, then those that may run unchecked."""
        self._fallible: list[BoundLaunch] = []
        self._until_fallible: list[BoundStep] = []
        self._watch: FaultWatch | None = None

    def add_launch(self, launch: BoundLaunch, step: BoundStep) -> None:
        self.steps.append(step)
        if launch.fallible:
            self._fallible.append(launch)
            self._until_fallible, self.steps = self._until_fallible + self.steps, []

    def check_faults_here(self) -> bool:
        """Have the call check for faults at this point. Returns whether there can be any."""
        if not self._until_fallible:
            return False
        self._stretches.append((self._until_fallible, self.steps))
        self._until_fallible, self.steps = [], []
        return True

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


def _run(steps: Sequence[BoundStep], values: list[Any]) -> None:
    for step in steps:
        step(values)


def _must_not_follow_a_fault(step: ProgramStep, updated: Container[Tensor]) -> bool:
    """A fallback may have effects, or stop the GPU over the same bad index. A write to an argument
    must wait too, unless it skips its own bad indices."""
    if isinstance(step, HostCall):
        return not step.is_library
    waiting = (nest for nest in step.nests if not nest.code.skips_bad_indices)
    return any(tensor in updated for nest in waiting for tensor in nest.outputs)
