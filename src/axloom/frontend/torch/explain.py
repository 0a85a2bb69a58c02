"""Explaining a PyTorch function: compile it, run it once, and note what ran."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed

from axloom import pipeline
from axloom.errors import FallbackError
from axloom.frontend.torch.backend import aot_backend
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.translation import Executable
from axloom.fusion.clustering import Clustering
from axloom.ir.graph import External, Graph
from axloom.ir.kernel import Kernel
from axloom.options import Options
from axloom.report import Report, make_report


def explain_torch(function: Callable[..., Any], args: Sequence[Any], options: Options) -> Report:
    runs: list[tuple[Sequence[Kernel | External], Clustering]] = []

    def make_executable(graph: Graph) -> Executable:
        executable, clustering = pipeline.compile_and_record(graph, options, TorchHost())

        def run(inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
            runs.append((executable.steps, clustering))
            return executable(inputs, sizes)

        return run

    def backend(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        return aot_backend(gm, example_inputs, make_executable)

    # Dynamo stops compiling a function after a few versions of it. Explaining must not use
    # those up: PyTorch can keep them apart from 2.13 on, and before that they are dropped.
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    apart: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    try:
        torch.compile(function, backend=backend, dynamic=False, **apart)(*args)
    except BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, FallbackError):
            raise failure.inner_exception from None
        raise
    finally:
        if not can_isolate:
            torch._dynamo.reset_code_caches()
    return make_report(runs)
