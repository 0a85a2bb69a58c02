"""The entry point of `torch.compile(model, backend="axloom")`."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import torch
from torch.fx import GraphModule

from axloom import pipeline
from axloom.diagnosis.recovery import Recovery
from axloom.errors import DeviceError, FallbackError, FallbackWarning
from axloom.frontend.torch.aten.nodes import example_tensors, origin_of
from axloom.frontend.torch.cuda_host import host_for
from axloom.frontend.torch.dynamo.aot import Compiled, through_aot
from axloom.frontend.torch.dynamo.eager import (
    ReportedFailure,
    as_written,
    compiled_or_eager,
    is_within_limits,
)
from axloom.frontend.torch.dynamo.recompilations import note_compilation
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.training import partition
from axloom.frontend.torch.translation.calling import Translation
from axloom.frontend.torch.translation.reproducer import aten_script, training_script
from axloom.frontend.torch.translation.translate import translate
from axloom.options import Options
from axloom.progress import progress
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.replanning import LoadedProgram

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""Those of `torch.compile`. All are accepted, so that switching back ends takes one edit."""


@progress("compiling a PyTorch graph")
def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    if mode is not None and mode not in MODES:
        raise ValueError(f"unknown mode {mode!r}; the modes are {', '.join(MODES)}")
    parsed = Options.parse(options)
    note_compilation()
    if not is_within_limits(gm, parsed):
        return as_written(gm)
    recovery = Recovery(parsed, "It runs in eager PyTorch instead.")
    lifetime, hosts = ModelLifetime(), Hosts(parsed, replays=mode == "reduce-overhead")

    def compile_aten(
        aten: GraphModule, is_backward: bool, weights: Container[int]
    ) -> Compiled | None:
        with progress(f"compiling the {'backward' if is_backward else 'forward'} pass"):
            return hosts.attempt(aten, lambda host: compile_on(host, aten, is_backward, weights))

    def compile_on(
        host: TorchHost, aten: GraphModule, is_backward: bool, weights: Container[int]
    ) -> Compiled | None:
        translation = recovery.attempt(lambda: translate_for(aten, host), lambda: aten_script(aten))
        if translation is None:
            return None
        frozen = translation.inputs_at(weights if parsed.freeze else ())
        job = replace(translation.graph, consumes_inputs=is_backward, weights=frozen), parsed, host
        executable = recovery.attempt(
            lambda: lifetime.resident(lambda: pipeline.compile_graph(*job)),
            lambda: pipeline.reproducer(*job),
        )
        return None if executable is None else (translation, executable)

    def divide(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        halves = recovery.attempt(
            lambda: partition(joint, inputs, **settings),
            lambda: training_script(joint, settings["num_fwd_outputs"]),
        )
        if halves is None:
            raise ReportedFailure
        return halves

    run = compiled_or_eager(
        lambda: through_aot(gm, example_inputs, compile_aten, divide), gm, parsed
    )
    return lifetime.watching(run, example_inputs)


# The device that a graph is compiled for: the first GPU that it uses, or else the CPU.

Result = TypeVar("Result")


def translate_for(module: GraphModule, host: TorchHost) -> Translation:
    return translate(module, host.torch_device, isinstance(host, GpuHost))


class Hosts:
    """For the graphs of one piece of code, which share one warning."""

    def __init__(self, options: Options, replays: bool) -> None:
        self._strict, self._replays = options.strict, replays
        self._has_warned = False

    def attempt(self, module: GraphModule, work: Callable[[TorchHost], Result]) -> Result | None:
        """What `work` gives for the graph's host, or None if the device cannot be used."""
        try:
            host = host_for(module, self._replays)
            if host.torch_device.type == "cuda" and not self._strict:
                self._warn_of_other_devices(module, host.torch_device)
            return work(host)
        except DeviceError as error:
            if self._strict:
                raise FallbackError(f"this code cannot be compiled: {error}") from error
            self._warn(f"this code runs in eager PyTorch: {error}")
            return None

    def _warn_of_other_devices(self, module: GraphModule, device: torch.device) -> None:
        """A tensor with no axes is only a number."""
        for node, tensor in example_tensors(module):
            if tensor.device != device and tensor.dim() and node.users:
                origin = origin_of(node if node.op == "call_function" else next(iter(node.users)))
                self._warn(
                    f"this code is compiled for {device}, and what touches a tensor on "
                    f"{tensor.device} runs in eager PyTorch\n{origin.quoted}\n"
                    f"Put its tensors on {device}, or compile each device's part by itself."
                )
                return

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self._has_warned = True


# Dynamo keeps a compiled graph for as long as the model's class exists. This frees the machine
# code and the arenas sooner: when the last model that has called the graph is gone.

Compile: TypeAlias = Callable[[], LoadedProgram]


class _Resident:
    """An executable that is made again, mostly from the disk cache, if it is called once freed."""

    def __init__(self, make: Compile) -> None:
        self._make = make
        self.executable: LoadedProgram | None = make()
        self._has_returned = False

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
        if (executable := self.executable) is None:
            self._has_returned = True
            self.executable = executable = self._make()
        return executable(inputs, sizes)

    def release(self) -> None:
        """A program that makes one model after another keeps the code, so it pays only once."""
        if self._has_returned and (executable := self.executable):
            executable.workspaces.idle.clear()
        else:
            self.executable = None


class ModelLifetime:
    """That of the executables for one of Dynamo's graphs, forward and backward."""

    def __init__(self) -> None:
        self._residents: list[_Resident] = []
        self._models: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        """By one weight's storage. A weak reference to the parameter would stop its swap."""

    def resident(self, make: Compile) -> _Resident:
        self._residents.append(_Resident(make))
        return self._residents[-1]

    def watching(self, run: Callable[..., Any], examples: Sequence[Any]) -> Callable[..., Any]:
        """`run`, noting whose weights each call is given."""
        weights = (
            position
            for position, example in enumerate(examples)
            if type(example) is torch.nn.Parameter and example.layout is torch.strided
        )
        if (position := next(weights, None)) is None:
            return run

        def watched(*args: Any) -> Any:
            if id(storage := args[position].untyped_storage()) not in self._models:
                self._watch(storage)
            return run(*args)

        return watched

    def _watch(self, storage: torch.UntypedStorage) -> None:
        def forget(_: object) -> None:
            self._models.pop(key, None)
            for resident in () if self._models else self._residents:
                resident.release()

        key = id(storage)
        self._models[key] = weakref.ref(storage, forget)
