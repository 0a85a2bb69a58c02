"""A jitted function: its compiled variants, and what happens when none fits."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from axloom import pipeline
from axloom.diagnosis.recovery import Recovery
from axloom.errors import CompilerFailureWarning, FallbackError, FallbackWarning, VerificationError
from axloom.frontend.frameworks import holds_torch
from axloom.frontend.numpy.objects.capture import Inlined
from axloom.frontend.numpy.recording.failures import Untraceable
from axloom.frontend.numpy.recording.guards import MISS, Entry, Guards
from axloom.frontend.numpy.recording.nesting import leaves
from axloom.frontend.numpy.recording.origins import origin_of
from axloom.frontend.numpy.recording.sizes import History
from axloom.frontend.numpy.tracing import Abandoned, Traced, trace_call
from axloom.ir.graph import External, Origin
from axloom.options import Options
from axloom.runtime.compilation_lock import compilation_lock
from axloom.runtime.cpu.numpy_host import NumpyHost

MOST_VARIANTS = 32
_FOR_TORCH = 'jit traces only NumPy. For PyTorch code, use torch.compile(..., backend="axloom").'
_NOT_FAULTS = CompilerFailureWarning, VerificationError
"""These are about axloom, so running the call again in NumPy would hide them."""


class Jitted(Inlined):
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options, self.history = options, History()
        self.recompilations: list[str] = []
        self.origin = origin_of(function)
        self._entries: tuple[Entry, ...] = ()
        self._latest: Guards | None = None
        self._warned: set[str] = set()
        self._recovery = Recovery(options, f"{self.origin.operation} runs in plain NumPy instead.")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entries = self._entries
        for entry in entries:
            result = entry(args, kwargs)
            if result is not MISS:
                return result
        return self._call_anew(entries, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return str(getattr(self, "__qualname__", self.origin.operation))

    def __repr__(self) -> str:
        return f"<axloom.jit of {self.__wrapped__!r}>"

    def trace(self, args: Any, kwargs: Any, history: History) -> Traced | Abandoned:
        outcome = trace_call(self.__wrapped__, args, kwargs, history)
        if isinstance(outcome, Abandoned) and holds_torch(self.__wrapped__, leaves((args, kwargs))):
            outcome.failure.way_out = _FOR_TORCH
        return outcome

    def _call_anew(self, tried: Sequence[Entry], args: Any, kwargs: Any) -> Any:
        with compilation_lock:
            is_stale = self._entries is not tried
            entry = None if is_stale else self._add_variant(args, kwargs)
        if entry is None:  # Another thread has compiled meanwhile, perhaps for this very call.
            return self(*args, **kwargs)
        result = entry(args, kwargs)
        if result is MISS:
            reason = "something that it reads changed while it was being traced"
            return self._in_numpy(Untraceable(self.origin, reason, "Pass that value in."))(
                args, kwargs
            )
        return result

    def _add_variant(self, args: Any, kwargs: Any) -> Entry:
        if len(self._entries) >= MOST_VARIANTS:
            reason = f"it has been traced {MOST_VARIANTS} times, last as {self.recompilations[-1]}"
            way_out = "Pass what changes as an array, or keep it fixed."
            return self._in_numpy(Untraceable(self.origin, reason, way_out))
        history = self.history.continued()
        outcome = self.trace(args, kwargs, history)
        guards = outcome.trace.guards
        body = self._compiled(outcome) if isinstance(outcome, Traced) else self._abandoned(outcome)
        if self._latest:
            reason = "; ".join(history.changes) or self._latest.first_change(args, kwargs)
            self.recompilations.append(reason or "something that it reads changed")
        entry = guards.entry(body)
        self._entries, self._latest, self.history = (*self._entries, entry), guards, history
        return entry

    def _compiled(self, traced: Traced) -> list[str]:
        trace, graph = traced.trace, traced.graph
        externals = [node for node in graph.nodes if isinstance(node, External)]
        if not (graph.needed or externals):
            return traced.lines
        job = graph, self.options, NumpyHost()
        executable = self._recovery.attempt(
            lambda: pipeline.compile_graph(*job), lambda: pipeline.reproducer(*job)
        )
        if executable is None:
            return [f"return {trace.guards.constant(self.__wrapped__)}(*args, **kwargs)"]
        call = traced.call(executable)
        self._warn_of(externals)
        if self.options.strict or trace.has_effects:
            return [call, *traced.lines]
        rerun = trace.guards.constant(self._rerun)
        return [
            f"try: {call}",
            f"except {trace.guards.constant(_NOT_FAULTS)}: raise",
            "except Exception as fault: outputs = str(fault)",
            f"if type(outputs) is str: return {rerun}(outputs, args, kwargs)",
            *traced.lines,
        ]

    def _rerun(self, fault: str, args: Any, kwargs: Any) -> Any:
        """A fault writes nothing. NumPy then raises its own error, where the code may handle it."""
        failure = Untraceable(self.origin, fault, "Calls without this fault stay compiled.")
        return self._in_numpy(failure, may_raise=True)(args, kwargs)

    def _abandoned(self, outcome: Abandoned) -> list[str]:
        if self.options.strict and outcome.error:
            raise outcome.error
        run = self._in_numpy(outcome.failure, may_raise=outcome.error is not None)
        return [f"return {outcome.trace.guards.constant(run)}(args, kwargs)"]

    def _in_numpy(self, failure: Untraceable, may_raise: bool = False) -> Entry:
        """If the code `may_raise` in NumPy too, the warning waits until it has not."""
        if self.options.strict:
            raise refusal(self.origin.operation, failure)
        origin, function = failure.origin, self.__wrapped__
        message = _message(f"{self.origin.operation} runs in plain NumPy", failure)

        def run(args: Any, kwargs: Any) -> Any:
            if not may_raise:
                self._warn_once("the whole function", message, origin)
            result = function(*args, **kwargs)
            self._warn_once("the whole function", message, origin)
            return result

        return run

    def _warn_of(self, externals: Sequence[External]) -> None:
        lines = {
            f"{origin.quoted}  ({origin.operation}: {node.reason})": origin
            for node in externals
            for origin in node.origins
        }
        if lines:
            heading = f"parts of {self.origin.operation} run in plain NumPy, between kernels:"
            way_out = (
                "Nothing fuses across them. Where that matters, move them out of the function."
            )
            message = "\n".join([heading, *lines, way_out])
            self._warn_once(message, message, next(iter(lines.values())))

    def _warn_once(self, subject: str, message: str, origin: Origin) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn_explicit(message, FallbackWarning, origin.file, origin.line)


def refusal(name: str, failure: Untraceable) -> FallbackError:
    message = _message(f"{name} cannot be compiled", failure)
    return FallbackError(f'{message}\nWithout the option "strict" it would run in plain NumPy.')


def _message(heading: str, failure: Untraceable) -> str:
    origin = failure.origin
    return f"{heading}: {failure.reason}\n{origin.quoted}\n{failure.way_out}"
