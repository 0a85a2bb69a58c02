"""`explain` and `plan` for NumPy functions."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from types import MethodType
from typing import Any

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.explanation.plan import Plan
from axloom.explanation.report import Report
from axloom.explanation.steps import Profile, Recording
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.guards import MISS, History
from axloom.frontend.numpy.jitted import Jitted, refusal, unjitted
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.tracing import AbandonedTrace, FinishedTrace, trace_call
from axloom.frontend.recognition import name_of
from axloom.ir.builder import GraphBuilder
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.options import Options
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.runner import Runner, Stopwatch
from axloom.sharding.annotations import Goal, MeshDims, pin_by_name, require_matches
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Request
from axloom.sharding.placement import shape_of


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
    trace: Callable[..., FinishedTrace | AbandonedTrace] = functools.partial(trace_call, function)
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
        if isinstance(outcome, AbandonedTrace)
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
    outcome: FinishedTrace | AbandonedTrace,
    executable: Runner,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Callable[[], object]:
    if isinstance(outcome, AbandonedTrace):
        return lambda: executable([])
    return functools.partial(outcome.entry(executable), args, kwargs)


def _left_to_numpy(outcome: AbandonedTrace, options: Options, run: Callable[[], object]) -> Graph:
    """A graph that runs the whole function in NumPy, as one external call."""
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


def plan_numpy(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mesh: Mesh,
    shardings: Mapping[str, MeshDims],
    options: Options,
    goal: Goal,
) -> Plan:
    aliases: dict[Tensor, list[str]] = defaultdict(list)

    class Naming(Capture):
        steering_arguments = True

        def value(self, real: Any, code: str, label: str, is_argument: bool = False) -> Any:
            stand_in = super().value(real, code, label, is_argument)
            if type(stand_in) is Tracer:
                aliases[stand_in.memory.tensor].append(label.removeprefix("argument "))
            return stand_in

    outcome = trace_call(unjitted(function), args, kwargs, History(), Naming)
    if isinstance(outcome, AbandonedTrace):
        message = outcome.failure.message("the function cannot be sharded", with_way_out=False)
        raise ShardingError(message) from outcome.error
    graph, guards = outcome.graph, outcome.trace.guards
    names = {tensor: each[0] for tensor, each in aliases.items() if tensor in outcome.trace.inputs}
    require_matches(shardings, [name for tensor in names for name in aliases[tensor]])
    found = ((t, pin_by_name(shardings, aliases[t], shape_of(t), mesh)) for t in names)
    pins = {tensor: pin for tensor, pin in found if pin}
    names |= {value: f"the new {names[target]}" for target, value in graph.updates}
    names |= {tensor: f"output {number}" for number, tensor in enumerate(graph.outputs)}
    partition = pipeline.shard(Request(graph, mesh, names, pins, strict=options.strict, goal=goal))
    simulation = functools.cache(lambda: pipeline.simulation(partition, options, NumpyHost()))
    entry = outcome.entry(lambda inputs, sizes: simulation()(inputs, sizes))

    def simulate(*args: Any, **kwargs: Any) -> Any:
        if (result := entry(args, kwargs)) is not MISS:
            return result
        raise ShardingError(f"the plan is for another call: {guards.first_change(args, kwargs)}")

    return Plan(partition, simulate)
