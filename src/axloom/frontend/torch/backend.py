"""The entry point of `torch.compile(model, backend="axloom")`."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from axloom import pipeline
from axloom.diagnosis.recovery import Recovery
from axloom.frontend.torch.aot import Compiled, through_aot
from axloom.frontend.torch.dynamo.eager_calls import as_written
from axloom.frontend.torch.dynamo.eager_graphs import Abandoned, compiled_or_eager, is_within_limits
from axloom.frontend.torch.dynamo.lifetime import Lifetime
from axloom.frontend.torch.dynamo.recompilations import note_compilation
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.training import partition
from axloom.frontend.torch.translation.devices import Hosts, translate_for
from axloom.frontend.torch.translation.reproducer import aten_script, training_script
from axloom.options import Options

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""Those of `torch.compile`. All are accepted, so that switching back ends takes one edit."""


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
    lifetime, hosts = Lifetime(), Hosts(parsed, replays=mode == "reduce-overhead")

    def compile_aten(
        aten: GraphModule, is_backward: bool, weights: Container[int]
    ) -> Compiled | None:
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
            raise Abandoned
        return halves

    run = compiled_or_eager(
        lambda: through_aot(gm, example_inputs, compile_aten, divide), gm, parsed
    )
    return lifetime.watching(run, example_inputs)
