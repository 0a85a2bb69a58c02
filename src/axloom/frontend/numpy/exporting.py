"""Traces NumPy code for `axloom.export`.

Only the named sizes vary in such a trace. A file can check conditions on those but runs no Python,
so a trace that needs any other computation in its guard code is refused.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from typing import Any

import numpy as np

from axloom.errors import ExportError
from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer, constant_input
from axloom.frontend.numpy.arrays.views import ArrayMemory
from axloom.frontend.numpy.guards import History
from axloom.frontend.numpy.jitted import unjitted
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.objects.proxy import Proxy, assignments, subject_of
from axloom.frontend.numpy.trace import Trace, TracedInput, ir_dtype, origin_of, origin_of_error
from axloom.frontend.numpy.tracing import AbandonedTrace, trace_call
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Origin
from axloom.ir.index import Index, Symbol, dense_strides, nested_atoms
from axloom.ir.rewrite import substitute
from axloom.nesting import map_leaves
from axloom.ops import Unsupported
from axloom.shipping.container import Weight
from axloom.shipping.encoding import flat_nodes
from axloom.shipping.examples import Example, ExportTrace, TraceRequest
from axloom.shipping.trees import Tree, tree_of


def is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) or issubclass(type(value), np.generic)


def dtype_of(name: str, example: Any) -> DType:
    try:
        return ir_dtype(example.dtype)
    except Unsupported as problem:
        raise ExportError(f"{name} cannot be exported: {problem}") from None


def trace(request: TraceRequest) -> ExportTrace:
    found = _Findings(request)

    class Exporting(Capture):
        def value(self, real: Any, code: str, label: str, is_argument: bool = False) -> Any:
            self.trace.build.has_libraries = False
            if id(real) in found.positions:
                return found.argument(self, real, code)
            # Only the example arrays are inputs, so a float argument is traced as a constant.
            stand_in = super().value(real, code, label)
            if type(stand_in) is Tracer:
                found.labels.setdefault(stand_in.memory.tensor, label.rpartition(" ")[2])
            if label == "the function":
                return lambda *args, **kwargs: found.returned(self, stand_in(*args, **kwargs))
            return stand_in

    args, kwargs = request.arguments(found.copies)
    try:
        outcome = trace_call(unjitted(request.function), tuple(args), kwargs, History(), Exporting)
    except Exception as error:  # NumPy's own, for these shapes and dtypes.
        origin = origin_of_error(error, origin_of(request.function))
        raise ExportError(f"the function cannot be traced: {error}\n{origin.quoted}") from error
    if isinstance(outcome, AbandonedTrace):
        if isinstance(outcome.error, ExportError):
            raise outcome.error
        message = outcome.failure.message("the function cannot be exported", with_way_out=False)
        raise ExportError(message) from outcome.error
    if outcome.has_stores:
        raise ExportError(
            "the function writes to an argument, or to something outside it, and an exported one "
            "changes nothing.\nReturn the new value."
        )
    graph = replace(outcome.graph, outputs=found.outputs)
    sizes: dict[Symbol, Index] = {own: request.symbols[name] for name, own in found.symbols.items()}
    _refuse_python_on_sizes(graph, outcome.trace, sizes)
    values = outcome.trace.guards.entry([f"return {outcome.inputs}"])(tuple(args), kwargs)
    if not isinstance(values, list):
        raise ExportError("something that the function reads changed while it was being traced")
    weights = {
        tensor: (found.labels.get(tensor, "constant"), Weight(tensor.dtype, value))
        for tensor, value in zip(outcome.trace.inputs, values)
        if tensor not in found.arguments
    }
    conditions = {
        (test, substitute(index, sizes)): f"\n  (otherwise {change})"
        for (test, index), change in outcome.trace.sizes.conditions.items()
    }
    return ExportTrace(graph, found.arguments, weights, sizes, conditions, found.results)


class _Findings:
    """The graph's inputs and outputs, with their names, collected while the function is traced."""

    def __init__(self, request: TraceRequest) -> None:
        self._request = request
        # One array may be passed twice, but a loaded model treats its arguments as distinct.
        self.copies = [np.array(each.value) for each in request.examples]
        self.positions = {id(copy): position for position, copy in enumerate(self.copies)}
        self.symbols: dict[str, Symbol] = {}
        self.arguments: dict[Tensor, int] = {}
        self.labels: dict[Tensor, str] = {}
        self.outputs: tuple[Tensor, ...] = ()
        self.results: Tree = {}

    def argument(self, capture: Capture, real: Any, code: str) -> Tracer:
        trace, position = capture.trace, self.positions[id(real)]
        example = self._request.examples[position]
        variable, shape = trace.guards.let(code), self._shape(trace, example)
        tensor = trace.input(TracedInput(variable), shape, real.dtype)
        self.arguments[tensor] = position
        memory = ArrayMemory(tensor, dense_strides(shape))
        memory.caller, memory.label = variable, example.name
        tracer = Tracer(trace, memory, isinstance(example.value, np.generic))
        capture._remember(real, variable, example.name, tracer)
        return tracer

    def returned(self, capture: Capture, returned: Any) -> None:
        trace, value = capture.trace, map_leaves(_as_object, returned)
        for each in capture.seen.values():
            if _is_new_object(each.stand_in):  # Setting its attributes is not a side effect.
                assignments(each.stand_in).clear()
        trace.build.origin = Origin("return")
        arrays: list[tuple[str, Any]] = []
        self.results = tree_of(value, "result", _is_result, arrays)
        for name, array in arrays:
            if type(array) is Number:
                raise ExportError(f"{name} is a free size, and only arrays can vary")
        tracers = (a if type(a) is Tracer else constant_input(trace, a) for _, a in arrays)
        self.outputs = tuple(trace.build.pin(tracer.tensor) for tracer in tracers)

    def _shape(self, trace: Trace, example: Example) -> tuple[Index, ...]:
        for name, named in self._request.symbols.items():
            if name not in self.symbols:
                variable = trace.guards.let(f"{named.hint}  # {name!r}")
                self.symbols[name] = Symbol(variable, named.hint, 2)
                trace.sizes.used(self.symbols[name])
        return tuple(n if isinstance(n, int) else self.symbols.get(n, 1) for n in example.shape)


def _is_new_object(value: Any) -> bool:
    return type(value) is Proxy and subject_of(value).is_new


def _as_object(value: Any) -> Any:
    """Turns the proxy of an object that the function made into an instance of its class, whose
    attributes are still stand-ins."""
    if not _is_new_object(value):
        return value
    made = object.__new__(type(subject_of(value).real))
    for name, attribute in assignments(value).items():
        object.__setattr__(made, name, map_leaves(_as_object, attribute))
    return made


def _is_result(value: Any) -> bool:
    return type(value) in (Tracer, Number) or is_array(value)


def _refuse_python_on_sizes(graph: Graph, trace: Trace, named: Container[Symbol]) -> None:
    for node in flat_nodes(graph):
        for tensor in node.inputs:
            if tensor in trace.inputs and trace.inputs[tensor].is_computed:
                origin = node.origins[0] if node.origins else trace.start
                raise ExportError(
                    f"{origin.operation} uses a value that Python computes from a free size.\n"
                    f"{origin.quoted}\n"
                    "Use the size itself in an array operation, as in x / len(x), or fix the size."
                )
    on_other_numbers = (
        change
        for (_, index), change in trace.sizes.conditions.items()
        if any(isinstance(atom, Symbol) and atom not in named for atom in nested_atoms(index))
    )
    for change in (*trace.opaque_guards, *on_other_numbers):
        raise ExportError(
            f"the trace would be wrong once {change}, and a file cannot say when.\n"
            "On free sizes, a file can hold only +, -, *, // and %. Use those, or fix the size."
        )
