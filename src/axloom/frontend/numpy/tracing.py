"""Traces one call of a function, giving a graph and the guards under which it is valid."""

from __future__ import annotations

import collections
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from axloom.errors import EscapedTracerError
from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import (
    ArrayMemory,
    Broadcast,
    View,
    common_order,
    strides_in_order,
)
from axloom.frontend.numpy.dispatch import dispatch
from axloom.frontend.numpy.guards import GuardedCall, History
from axloom.frontend.numpy.objects import known
from axloom.frontend.numpy.objects.capture import Capture, Captured
from axloom.frontend.numpy.objects.overlaps import guard_writing
from axloom.frontend.numpy.objects.proxy import Proxy, assignments
from axloom.frontend.numpy.operations.indexing import Indexed
from axloom.frontend.numpy.trace import (
    MOVE_OUT,
    Trace,
    Untraceable,
    origin_of,
    origin_of_error,
    words_of,
)
from axloom.interruptions import interruptible, reraise_interruption
from axloom.ir.builder import Point
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Origin
from axloom.nesting import leaves


class FinishedTrace(NamedTuple):
    trace: Trace
    graph: Graph
    lines: list[str]
    """Python statements that follow the kernels: they make the stores and return the result."""
    has_stores: bool
    """Whether a call changes anything outside the function."""

    @property
    def inputs(self) -> str:
        """Code for the list of the graph's inputs."""
        return f"[{', '.join(source.variable for source in self.trace.inputs.values())}]"

    def call(self, run: Callable[..., Any], is_flat: bool = False) -> str:
        """The statement `run(inputs, sizes)`, or `run(sizes, *inputs)` if it `is_flat`."""
        sizes = self.trace.sizes.tuple_code(self.graph.symbols)
        arguments = f"{sizes}, {self.inputs[1:-1]}" if is_flat else f"{self.inputs}, {sizes}"
        return f"outputs = {self.trace.guards.constant(run)}({arguments})"

    def entry(self, run: Callable[..., Any]) -> GuardedCall:
        """The whole call: the guards, then `run` in place of the graph, then `lines`."""
        return self.trace.guards.entry([self.call(run), *self.lines])


class AbandonedTrace(NamedTuple):
    trace: Trace
    failure: Untraceable
    error: Exception | None = None
    """What the code raised, if anything. Only a run in NumPy shows whether tracing caused it."""


@interruptible
def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: History,
    capture_type: type[Capture] = Capture,
) -> FinishedTrace | AbandonedTrace:
    """Runs a copy of `function` on stand-ins. This has no side effects, even if it fails."""
    trace = Trace(history, capture_type.guards_type(), origin_of(function), dispatch)
    capture = capture_type(trace)
    try:
        arguments, keywords = _arguments(capture, function, args, kwargs)
        copy = capture.value(function, trace.guards.constant(function), "the function")
        results = Results(capture, _returned(capture, copy, arguments, keywords))
        if trace.failure is None:
            return FinishedTrace(
                trace, trace.graph(results.outputs), results.lines, results.has_stores
            )
        return AbandonedTrace(trace, trace.failure)
    except Untraceable as failure:
        return AbandonedTrace(trace, failure.with_traceback(None))
    except Exception as error:
        reraise_interruption(error)
        if trace.failure:
            return AbandonedTrace(trace, trace.failure)
        if isinstance(error, EscapedTracerError) or any(error is e for e in trace.own_errors):
            raise
        reason = f"tracing it raised {type(error).__name__}{words_of(error)}"
        origin = origin_of_error(error, trace.start)
        return AbandonedTrace(trace, Untraceable(origin, reason, MOVE_OUT), error)
    finally:
        trace.finished = True
        trace.own_errors.clear()
        capture.release()


def _returned(capture: Capture, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        returned = function(*args, **kwargs)
    except (Exception, Untraceable) as error:
        capture.handlers.refuse_handled(error)
        raise
    capture.handlers.refuse_handled()
    return returned


def _arguments(
    capture: Capture, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    guards = capture.guards
    guards.require(f"len(args) == {len(args)}", "the number of arguments changed")
    same_keywords = f"tuple(kwargs) == {tuple(kwargs)!r}" if kwargs else "not kwargs"
    guards.require(same_keywords, "the keywords changed")
    try:
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    except (TypeError, ValueError):
        names = []
    names += map(str, range(len(names), len(args)))

    def argument(value: Any, code: str, name: str) -> Any:
        return capture.value(value, code, f"argument {name}", is_argument=True)

    return (
        [argument(value, f"args[{k}]", names[k]) for k, value in enumerate(args)],
        {name: argument(value, f"kwargs[{name!r}]", name) for name, value in kwargs.items()},
    )


class Results:
    """Turns what the function returned and stored into graph outputs and Python statements."""

    def __init__(self, capture: Capture, returned: Any) -> None:
        self.outputs: list[Tensor] = []
        self.lines: list[str] = []
        """Statements that follow the kernels, which leave their results in `outputs`."""
        self._capture, self._trace, self._guards = capture, capture.trace, capture.guards
        self._trace.build.origin = Origin("return")
        self._names = {id(found.stand_in): found.variable for found in capture.seen.values()}
        self._wholes: dict[ArrayMemory, str] = {}
        capture.refuse_rebinding()
        capture.require_distinct()
        stores = self._stores()
        given = [returned, *(value for _, value in stores)]
        tracers = {id(value): value for value in leaves(given) if type(value) is Tracer}
        self._sharers = collections.Counter(tracer.memory for tracer in tracers.values())
        arrays = [found for found in capture.seen.values() if type(found.stand_in) is Tracer]
        written = [found for found in arrays if _is_written(found)]
        guard_writing(self._trace, written, [found for found in arrays if not _is_written(found)])
        for found in written:
            self._write_back(found)
        self.has_stores = bool(stores) or any(found.stand_in.memory.is_written for found in arrays)
        for statement, value in stores:
            self.lines.append(statement.format(self._code(value)))
        self.lines.append(f"return {self._code(returned)}")

    def _stores(self) -> list[tuple[str, Any]]:
        """For each assigned attribute or item, a statement with `{}` for the value, and that
        value."""
        stores = [
            (f"object.__setattr__({found.variable}, {self._guards.constant(name)}, {{}})", value)
            for found in self._capture.seen.values()
            if type(found.stand_in) is Proxy
            for name, value in assignments(found.stand_in).items()
        ]
        for found, before in self._capture.containers:
            after = found.stand_in
            old_keys = range(len(before)) if type(before) is list else list(before)
            if old_keys != (range(len(after)) if type(after) is list else list(after)):
                way_out = "Return the new items, and store them outside the function."
                self._trace.give_up(f"it adds to or removes from {found.label}", way_out)
            stores += [
                (f"{found.variable}[{self._guards.constant(key)}] = {{}}", after[key])
                for key in old_keys
                if after[key] is not before[key]
            ]
        return stores

    def _write_back(self, found: Captured) -> None:
        inputs, whole = self._trace.inputs, found.stand_in.tensor
        (target,) = (tensor for tensor in inputs if inputs[tensor].variable == found.variable)
        if whole is not target:
            self._trace.build.update(target, whole)

    def _code(self, value: Any) -> str:
        kind = type(value)
        if id(value) in self._names:
            return self._names[id(value)]
        if kind is Number:
            return str(value.variable)
        if kind is Tracer:
            code = self._array(value)
        elif kind in (tuple, list) or known.is_plain_named_tuple(kind):
            items = "".join(f"{self._code(item)}, " for item in value)
            code = f"[{items}]" if kind is list else f"({items})"
            code = code if kind in (tuple, list) else f"{self._guards.constant(kind)}._make({code})"
        elif kind in (dict, collections.OrderedDict):
            items = ", ".join(f"{self._code(k)}: {self._code(v)}" for k, v in value.items())
            code = f"{{{items}}}" if kind is dict else f"{self._guards.constant(kind)}({{{items}}})"
        elif kind is np.ndarray and not value.dtype.hasobject:
            code = f"{self._guards.constant(value)}.copy('K')"
        elif known.is_constant(value) or known.needs_no_stand_in(value):
            return self._guards.constant(value)
        else:
            way_out = "Return arrays and numbers, in tuples, lists, dicts or objects."
            self._trace.give_up(f"it returns or stores a {kind.__name__}", way_out)
        self._names[id(value)] = name = f"r{len(self.lines)}"
        self.lines.append(f"{name} = {code}")
        return name

    def _array(self, x: Tracer) -> str:
        """Code for a returned array. Views share memory with their bases, as they do in NumPy."""
        memory, tensor = x.memory, x.tensor
        is_stretched = any(type(view) is Broadcast for view in x.views)
        is_shared = memory.caller or self._sharers[memory] > 1 or is_stretched or not x.is_writable
        if x.is_scalar or not is_shared:
            return self._output(tensor, x.steps) + "[()]" * x.is_scalar
        if memory not in self._wholes:
            self._wholes[memory] = memory.caller or self._output(memory.tensor, memory.strides)
        return self._replayed(self._wholes[memory], x.views)

    def _replayed(self, code: str, views: Sequence[View]) -> str:
        for view in views:
            if isinstance(view, Indexed):
                keys = (self._output(t, ()) + "[()]" if t else ":" for t in view.indices)
                code = f"{code}[{', '.join(keys)}, ...]"
            else:
                code = view.replay(self._trace, code)
        return code

    def _output(self, tensor: Tensor, steps: Point) -> str:
        shape = tensor.shape
        strides = strides_in_order(shape, common_order(len(shape), [(shape, steps)]))
        is_ready = tensor.strides == strides and tensor not in self._trace.inputs
        is_ready = is_ready and tensor not in self.outputs
        self.outputs.append(tensor if is_ready else self._trace.build.pin(tensor, strides))
        return f"outputs[{len(self.outputs) - 1}]"


def _is_written(found: Captured) -> bool:
    return bool(found.stand_in.memory.is_written or found.stand_in.memory.is_spoiled)
