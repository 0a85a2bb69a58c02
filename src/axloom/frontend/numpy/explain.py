"""Explaining a NumPy function: trace and compile it, and run it only to profile."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict
from types import MethodType
from typing import Any

from axloom import pipeline
from axloom.explanation.recording import Profile, Recording, name_of
from axloom.explanation.report import Report
from axloom.frontend.numpy.jitted import Jitted, refusal
from axloom.frontend.numpy.recording.sizes import History
from axloom.frontend.numpy.tracing import Abandoned, Traced, trace_call
from axloom.ir.builder import GraphBuilder
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.runner import Runner
from axloom.runtime.stopwatch import Stopwatch


def explain_numpy(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    given: Mapping[str, Any],
    profile: bool,
) -> Report:
    """A jitted function is explained with its own options, and the sizes that it has seen vary."""
    history, recompilations = History(), []
    plain = function
    trace: Callable[..., Traced | Abandoned] = functools.partial(trace_call, function)
    jitted = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(jitted, Jitted):
        args = (function.__self__, *args) if isinstance(function, MethodType) else args
        history, recompilations = jitted.history.continued(), list(jitted.recompilations)
        trace, given = jitted.trace, {**asdict(jitted.options), **given}
        plain = jitted.__wrapped__
    options = Options.parse(given)
    outcome = trace(args, kwargs, history)
    graph = (
        _left_to_numpy(outcome, options, lambda: plain(*args, **kwargs))
        if isinstance(outcome, Abandoned)
        else outcome.graph
    )
    host, stopwatch, timed = NumpyHost(), Stopwatch() if profile else None, None
    executable, clustering = pipeline.compile_and_record(graph, options, host, stopwatch)
    if stopwatch:
        call = _caller(outcome, executable, args, kwargs)
        call()
        timed = Profile(stopwatch.measure(call), host)
    return Report(Recording(name_of(plain), [clustering], options, recompilations, timed))


def _caller(
    outcome: Traced | Abandoned, executable: Runner, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], object]:
    if isinstance(outcome, Abandoned):
        return lambda: executable([])
    entry = outcome.trace.guards.entry([outcome.call(executable), *outcome.lines])
    return lambda: entry(args, kwargs)


def _left_to_numpy(outcome: Abandoned, options: Options, run: Callable[[], object]) -> Graph:
    """The whole function as one external call."""
    failure = outcome.failure
    if options.strict:
        raise outcome.error or refusal(outcome.trace.start.operation, failure)

    def whole(arrays: object, sizes: object) -> list[Any]:
        run()
        return []

    build = GraphBuilder()
    build.origin = failure.origin
    reason = f"the whole function runs in plain NumPy, as {failure.reason}. {failure.way_out}"
    build.external([], [], whole, reason)
    return build.finish([])
