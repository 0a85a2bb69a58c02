"""From a function and one call's arguments, a graph and the conditions under which it holds."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from axloom.errors import EscapedTracerError
from axloom.frontend.numpy.dispatch import dispatch
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.recording.failures import Untraceable, words_of
from axloom.frontend.numpy.recording.origins import origin_of, origin_of_error
from axloom.frontend.numpy.recording.sizes import History
from axloom.frontend.numpy.recording.trace import Trace
from axloom.frontend.numpy.results import Results
from axloom.interruptions import interruptible, reraise_interruption
from axloom.ir.graph import Graph


@dataclass(frozen=True)
class Traced:
    trace: Trace
    graph: Graph
    lines: list[str]
    """The statements that follow the kernels."""
    has_stores: bool
    """Whether a call changes anything outside the function."""

    @property
    def inputs(self) -> str:
        """Code for the list of the graph's inputs."""
        return f"[{', '.join(source.variable for source in self.trace.inputs.values())}]"

    def call(self, run: Callable[..., Any]) -> str:
        """The statement that gives `run` the graph's inputs and sizes."""
        sizes = "".join(f"{symbol}, " for symbol in self.graph.symbols)
        return f"outputs = {self.trace.guards.constant(run)}({self.inputs}, ({sizes}))"


@dataclass(frozen=True)
class Abandoned:
    trace: Trace
    failure: Untraceable
    error: Exception | None = None
    """What the code raised, if it did. Only running it in NumPy shows whose fault that is."""


@interruptible
def trace_call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    history: History,
    capture_type: type[Capture] = Capture,
) -> Traced | Abandoned:
    """Changes nothing outside, whether or not it succeeds."""
    trace = Trace(history, capture_type.guards_type(), origin_of(function), dispatch)
    capture = capture_type(trace)
    try:
        arguments, keywords = _arguments(capture, function, args, kwargs)
        copy = capture.value(function, trace.guards.constant(function), "the function")
        results = Results(capture, _returned(capture, copy, arguments, keywords))
        if trace.failure is None:
            return Traced(trace, trace.graph(results.outputs), results.lines, results.has_stores)
        return Abandoned(trace, trace.failure)
    except Untraceable as failure:
        return Abandoned(trace, failure.with_traceback(None))
    except Exception as error:
        reraise_interruption(error)
        if trace.failure:
            return Abandoned(trace, trace.failure)
        if isinstance(error, EscapedTracerError) or any(error is e for e in trace.own_errors):
            raise
        reason = f"tracing it raised {type(error).__name__}{words_of(error)}"
        way_out = "Move that line out of the jitted function."
        origin = origin_of_error(error, trace.start)
        return Abandoned(trace, Untraceable(origin, reason, way_out), error)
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
