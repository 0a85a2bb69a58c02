"""`explain`, `plan` and a reference answer for an exported file, which has no function to trace."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from axloom import pipeline
from axloom.errors import ShardingError
from axloom.explanation.plan import Plan
from axloom.explanation.report import Report
from axloom.explanation.steps import Profile, Recording
from axloom.ir.dtype import DType
from axloom.ir.graph import Compute
from axloom.ir.index import hint
from axloom.ir.interpret import interpret
from axloom.options import PASSES, Options
from axloom.runtime.runner import Stopwatch
from axloom.sharding.annotations import Goal, MeshDims, pin_by_name, require_matches
from axloom.sharding.mesh import Mesh
from axloom.sharding.partition import Request
from axloom.sharding.placement import shape_of
from axloom.shipping.host import ModelHost
from axloom.shipping.interface import CAPACITY, Form
from axloom.shipping.model import Model, bound_call
from axloom.shipping.source import ModelFile
from axloom.shipping.vocabulary import held_as

_MOST_INTERPRETED = 1 << 24
"""The most loop iterations for the interpreter, which holds them all in memory."""


class Inspection:
    """Works on the graph that serves `sizes`, with those sizes fixed."""

    def __init__(self, source: ModelFile, sizes: Mapping[str, int], as_run: bool = False) -> None:
        """If `as_run`, a step has its state as the loader stores it, and gives its last result."""
        variant, form = source.interface.variant_for(sizes), Form()
        if as_run and (grows := source.interface.grows):
            sizes = {**sizes, CAPACITY: sizes[grows]}
            form = Form((CAPACITY,), tuple(range(variant.result_count))[-1:])
        decoded, self._values = source.decoded(variant.graph, sizes, form), form.values(sizes)
        self._graph, self._names = decoded.graph, decoded.input_names
        self._precision, self._layers = decoded.precision, decoded.layers
        weights = source.contents.weights
        self._weights = [weights[name].array for name in self._names if name in weights]
        self._name = source.path.name
        self._results = variant.results

    def explain(self, options: Options, arrays_to_profile: Sequence[Any] | None) -> Report:
        stopwatch, timed = None if arrays_to_profile is None else Stopwatch(), None
        host, options = ModelHost(), replace(options, precision=self._precision)
        run, clustering = pipeline.compile_and_record(self._graph, options, host, stopwatch)
        if stopwatch:
            given = self._blank_step() if self._values else arrays_to_profile or ()
            call = functools.partial(run, [*given, *self._weights], self._values)
            call()
            timed = Profile(stopwatch.measure(call), host)
        graphs = [replace(clustering, layers=self._layers)]
        return Report(Recording(self._name, graphs, options, profile=timed))

    def _blank_step(self) -> list[Any]:
        """Zeros, with no padding."""
        tensors = self._graph.inputs[: len(self._graph.inputs) - len(self._weights)]
        return [
            np.full(hint(t.span), t.dtype is DType.BOOL, held_as(t.dtype).numpy) for t in tensors
        ]

    def plan(self, mesh: Mesh, shardings: Mapping[str, MeshDims], goal: Goal) -> Plan:
        graph = replace(self._graph, weights=frozenset())
        require_matches(shardings, self._names)
        names = dict(zip(graph.inputs, self._names))
        found = {t: pin_by_name(shardings, [name], shape_of(t), mesh) for t, name in names.items()}
        pins = {tensor: pin for tensor, pin in found.items() if pin}
        names |= {tensor: f"output {number}" for number, tensor in enumerate(graph.outputs)}
        weights = dict.fromkeys(graph.inputs[len(graph.inputs) - len(self._weights) :], ())
        request = Request(graph, mesh, names, pins, parameters=weights, goal=goal)
        return Plan(pipeline.shard(request), _cannot_simulate)

    def reference(self, arrays: Sequence[Any]) -> tuple[str, Any]:
        """A description of the reference that was used, and its result."""
        graph, inputs = replace(self._graph, weights=frozenset()), [*arrays, *self._weights]
        points = sum(hint(node.iterations) for node in graph.nodes if isinstance(node, Compute))
        if points <= _MOST_INTERPRETED and all(t.dtype is not DType.BFLOAT16 for t in graph.inputs):
            return "the reference interpreter", self._results(interpret(graph, inputs))
        plain = pipeline.compile_graph(graph, Options(disable=frozenset(PASSES)), ModelHost())
        return "the same graph, unoptimised", self._results(plain(inputs))


def explain_loaded(
    model: Model,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
    profile: bool,
) -> Report:
    source, sizes, arrays = bound_call(model, args, kwargs)
    if problem := other_precision(source, options.get("precision")):
        raise ValueError(problem)
    if profile:
        model(*args, **kwargs)  # This checks the call against the model's limits.
    return Inspection(source, sizes, as_run=True).explain(
        Options.parse(options), arrays if profile else None
    )


def other_precision(source: ModelFile, asked: str | None) -> str | None:
    """The complaint, if a precision is asked for that the file does not have."""
    if asked in (None, own := source.interface.precision):
        return None
    return f"{source.path.name} was exported in {own}. For {asked}, export the model again."


def _cannot_simulate(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError("the plan of an exported file can only be shown")
