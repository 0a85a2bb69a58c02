"""Explaining a NumPy function: trace and compile it, and run nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict
from types import MethodType
from typing import Any

from axloom import pipeline
from axloom.frontend.numpy.host import NumpyHost
from axloom.frontend.numpy.jitted import Jitted, refusal
from axloom.frontend.numpy.sizes import History
from axloom.frontend.numpy.tracing import Abandoned, Traced, trace_call
from axloom.ir.builder import GraphBuilder
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.report import Report, make_report


def explain_numpy(
    function: Callable[..., Any], args: tuple[Any, ...], given: Mapping[str, Any]
) -> Report:
    """A jitted function is explained with its own options, and the sizes that it has seen vary."""
    history, recompilations = History(), []
    trace: Callable[..., Traced | Abandoned] = functools.partial(trace_call, function)
    jitted = function.__func__ if isinstance(function, MethodType) else function
    if isinstance(jitted, Jitted):
        args = (function.__self__, *args) if isinstance(function, MethodType) else args
        history, recompilations = jitted.history.continued(), list(jitted.recompilations)
        trace, given = jitted.trace, {**asdict(jitted.options), **given}
    options = Options.parse(given)
    outcome = trace(args, {}, history)
    graph = _left_to_numpy(outcome, options) if isinstance(outcome, Abandoned) else outcome.graph
    executable, clustering = pipeline.compile_and_record(graph, options, NumpyHost())
    return make_report([(executable.steps, clustering)], recompilations)


def _left_to_numpy(outcome: Abandoned, options: Options) -> Graph:
    """The whole function as one external call."""
    failure = outcome.failure
    if options.strict:
        raise outcome.error or refusal(outcome.trace.start.operation, failure)
    build = GraphBuilder()
    build.origin = failure.origin
    reason = f"the whole function runs in plain NumPy, as {failure.reason}. {failure.way_out}"
    build.external([], [], lambda arrays, sizes: [], reason)
    return build.finish([])
