"""Planning a NumPy function for a mesh."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import MethodType
from typing import Any

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.explanation.plan import Plan
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.jitted import Jitted
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.recording.guards import MISS
from axloom.frontend.numpy.recording.sizes import History
from axloom.frontend.numpy.tracing import Abandoned, trace_call
from axloom.ir.expr import Tensor
from axloom.options import Options
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.sharding.annotations import MeshDims, pin_by_name, require_matches
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Request
from axloom.sharding.placement import shape_of


def plan_numpy(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mesh: Mesh,
    shardings: Mapping[str, MeshDims],
    options: Options,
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
    if isinstance(outcome, Abandoned):
        failure, origin = outcome.failure, outcome.failure.origin
        raise ShardingError(
            f"the function cannot be sharded: {failure.reason}\n{origin.quoted}"
        ) from outcome.error
    graph, guards = outcome.graph, outcome.trace.guards
    names = {tensor: each[0] for tensor, each in aliases.items() if tensor in outcome.trace.inputs}
    require_matches(shardings, [name for tensor in names for name in aliases[tensor]])
    found = ((t, pin_by_name(shardings, aliases[t], shape_of(t), mesh)) for t in names)
    pins = {tensor: pin for tensor, pin in found if pin}
    names |= {value: f"the new {names[target]}" for target, value in graph.updates}
    names |= {tensor: f"output {number}" for number, tensor in enumerate(graph.outputs)}
    partition = pipeline.shard(Request(graph, mesh, names, pins, strict=options.strict))
    simulation = functools.cache(lambda: pipeline.simulation(partition, options, NumpyHost()))

    def run(inputs: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
        return simulation()(inputs, sizes)

    entry = guards.entry([outcome.call(run), *outcome.lines])

    def simulate(*args: Any, **kwargs: Any) -> Any:
        result = entry(args, kwargs)
        if result is MISS:
            raise ShardingError(
                f"the plan is for another call: {guards.first_change(args, kwargs)}"
            )
        return result

    return Plan(partition, simulate)


def unjitted(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, MethodType) and type(function.__func__) is Jitted:
        return MethodType(function.__func__.__wrapped__, function.__self__)
    return function.__wrapped__ if type(function) is Jitted else function
