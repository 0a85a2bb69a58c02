"""Explaining a PyTorch function: compile it, and run it only at a graph break or to profile."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.eval_frame import OptimizedModule, innermost_fn
from torch._dynamo.exc import BackendCompilerFailed

from axloom import pipeline
from axloom.compiler.fusion.clustering import Clustering
from axloom.errors import DeviceError, FallbackError, ShardingError
from axloom.explanation.report import Report
from axloom.explanation.steps import Profile, Recording
from axloom.frontend.recognition import name_of
from axloom.frontend.torch.cuda_host import host_for
from axloom.frontend.torch.dynamo.aot import aot_backend
from axloom.frontend.torch.dynamo.recompilations import current_subject, recompilations, subjects_of
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.translation.calling import GraphCall, Translation
from axloom.frontend.torch.translation.translate import translate
from axloom.hardware import H100
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.runtime.cuda.host import GpuHost
from axloom.runtime.runner import Stopwatch

_RECURRENT = (
    "PyTorch does not trace nn.LSTM, nn.GRU or nn.RNN, and may leave the whole function that calls "
    "one to eager. To compile it, set torch._dynamo.config.allow_rnn = True."
)


class _CompiledWhole(Exception):
    """Stops the call just before its only graph would run, so the function has no effects."""


def explain_torch(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    profile: bool,
    for_gpu: bool,
) -> Report:
    """With `for_gpu`, the report treats tensors on the CPU as if they were on a GPU."""
    function = _uncompiled(function)
    if getattr(getattr(function, "forward", None), "is_on_a_mesh", False):
        raise ShardingError(
            "explain cannot see inside a sharded model.\n"
            "Explain it before axloom.parallelize; axloom.plan shows its collectives."
        )
    whole = _enclosing(function)
    subjects = list(subjects_of(function))
    compiled: list[Clustering] = []
    runs: list[Clustering] = []
    stopwatch, timed = Stopwatch() if profile else None, None
    hosts: list[TorchHost] = []

    def translated(aten: torch.fx.GraphModule) -> Translation:
        hosts.append(host_for(aten))
        return translate(aten, hosts[-1].torch_device, for_gpu or isinstance(hosts[-1], GpuHost))

    def make_executable(graph: Graph) -> GraphCall:
        host = hosts[-1]
        if for_gpu and not isinstance(host, GpuHost):
            if profile:
                raise DeviceError('a profile for target="cuda" needs tensors that are on a GPU')
            clustering = pipeline.record_for(graph, options, H100)
            executable = _on_first_call(lambda: pipeline.compile_graph(graph, options, host))
        else:
            executable, clustering = pipeline.compile_and_record(graph, options, host, stopwatch)
        compiled.append(clustering)

        def run(inputs: Sequence[Any], sizes: tuple[int, ...]) -> Sequence[Any]:
            runs.append(clustering)
            return executable(inputs, sizes)

        return run

    def backend(gm: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        subjects.append(current_subject())
        compiled.clear()
        run = aot_backend(gm, example_inputs, make_executable, options.freeze, translated)
        is_whole = subjects[-1] is whole.__code__ and not _ends_at_break(gm)
        return _stop if is_whole and not profile else run

    # Dynamo stops compiling a function after a few versions of it. Explaining must not use
    # those up: PyTorch can keep them apart from 2.13 on, and before that they are dropped.
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    apart: dict[str, Any] = {"isolate_recompiles": True} if can_isolate else {}
    refusals, uncompiled = _recurrent_refusals(), list[str]()
    try:
        call = torch.compile(whole, backend=backend, dynamic=False, **apart)
        call(*args, **kwargs)
        if _recurrent_refusals() > refusals:
            if options.strict:
                raise FallbackError(f"{name_of(function)} cannot be compiled: {_RECURRENT}")
            uncompiled.append(_RECURRENT)
        if stopwatch and hosts:
            first = len(runs)
            timed = Profile(stopwatch.measure(lambda: call(*args, **kwargs)), hosts[-1])
            del runs[first:]
    except _CompiledWhole:
        runs = compiled[:1]  # Any other is the backward graph.
    except BackendCompilerFailed as failure:
        if isinstance(failure.inner_exception, FallbackError | DeviceError):
            raise failure.inner_exception from None
        raise
    finally:
        # Only the pieces around a graph break are cached on the user's code.
        if not can_isolate and subjects[-1] is not whole.__code__:
            torch._dynamo.reset_code_caches()
    changes = recompilations(subjects)
    return Report(Recording(name_of(function), runs, options, changes, timed, uncompiled))


def _recurrent_refusals() -> int:
    """How often Dynamo has stopped at a recurrent module. It tells no back end of that."""
    counters = torch._dynamo.utils.counters
    stops = (*counters["unimplemented"].items(), *counters["graph_break"].items())
    return sum(count for reason, count in stops if "RNN, GRU, or LSTM" in reason)


def _on_first_call(make: Callable[[], GraphCall]) -> GraphCall:
    """Compile only when called, which happens only for code with a graph break."""
    made = functools.cache(make)
    return lambda inputs, sizes: made()(inputs, sizes)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, OptimizedModule):
        function = function._orig_mod
    function = innermost_fn(function)
    code = getattr(function, "__code__", None)
    if code and code.co_filename == torch._dynamo.external_utils.__file__:
        return inspect.getclosurevars(function).nonlocals.get("fn", function)  # type: ignore[no-any-return]
    return function


def _enclosing(function: Callable[..., Any]) -> Callable[..., Any]:
    """A caller of `function`. Dynamo compiles it only if the call, hooks and all, is one graph."""

    def whole(*args: Any, **kwargs: Any) -> Any:
        # Dynamo skips code that neither holds a tensor nor names torch.
        torch.compiler.is_compiling()
        return function(*args, **kwargs)

    # Dynamo caches by code object, so a copy starts with an empty cache that dies with it.
    whole.__code__ = whole.__code__.replace()
    return whole


def _ends_at_break(gm: torch.fx.GraphModule) -> bool:
    return bool(getattr(getattr(gm, "compile_subgraph_reason", None), "graph_break", False))


def _stop(*args: Any) -> NoReturn:
    raise _CompiledWhole
