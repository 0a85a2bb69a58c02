"""What `axloom.jit` returns. A call tries the guards of each compiled variant in turn. If none
holds, the function is traced and compiled again, or else runs in plain NumPy."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np
from numpy._core import _ufunc_config

from axloom import costs, pipeline
from axloom.diagnosis.recovery import Recovery
from axloom.errors import EscapedTracerError, FallbackError, FallbackWarning
from axloom.frontend.numpy.guards import MISS, GuardCode, GuardedCall, History
from axloom.frontend.numpy.objects.capture import Inlined
from axloom.frontend.numpy.objects.known import acts_on_errors
from axloom.frontend.numpy.trace import Untraceable, origin_of, words_of
from axloom.frontend.numpy.tracing import AbandonedTrace, FinishedTrace, trace_call
from axloom.frontend.numpy.variants import Variant, native_call
from axloom.frontend.recognition import holds_torch
from axloom.interruptions import reraise_interruption
from axloom.ir.checks import can_raise, with_unused_checked
from axloom.ir.graph import Compute, External, Graph, Origin
from axloom.nesting import leaves
from axloom.options import Options
from axloom.progress import progress
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.extension.direct import DirectCalls
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.runner import is_failure

MOST_VARIANTS = 32
_FOR_TORCH = 'jit traces only NumPy. For PyTorch code, use torch.compile(..., backend="axloom").'
_NOTHING_FUSES = "Nothing fuses across them. Where that matters, move them out of the function."
_STAY_COMPILED = "Calls without this fault stay compiled."
_KERNELS_ARE_SILENT = "np.errstate or np.seterr asks for floating-point errors, which kernels omit"
_WARNINGS_RAISE = "a warnings filter makes RuntimeWarning an error, and kernels give none"
_LET_WARNINGS_PASS = 'To stay compiled, add the filter default::RuntimeWarning, or use "strict".'


class Jitted(Inlined):
    __slots__ = ("_call",)
    _call: Callable[..., Any]
    """What a call runs: `call_in_python`, until the function has been called often."""
    __call__: Callable[..., Any]
    is_numpy_code = True
    """Whether a call must report floating-point errors as NumPy would. Loop kernels need not."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.options, self.history = options, History()
        self.recompilations: list[str] = []
        self.origin = origin_of(function)
        self._call = self.call_in_python
        self._variants: tuple[Variant, ...] = ()
        self._cold_calls = 0
        """How many more calls are to run in Python, before the latest variant is made native."""
        self._warned: set[str] = set()
        self._recovery = Recovery(options, f"{self.origin.operation} runs in plain NumPy instead.")

    def call_in_python(self, /, *args: Any, **kwargs: Any) -> Any:
        if has_error_handling(error_state()) and self.is_numpy_code:
            way_out = "Check the result with np.isfinite instead."
            failure = Untraceable(self.origin, _KERNELS_ARE_SILENT, way_out)
            return self._in_numpy(failure, may_raise=True)(args, kwargs)
        if self._cold_calls:
            self._count_call()
        variants = self._variants
        for variant in variants:
            result = variant.entry(args, kwargs)
            if result is not MISS:
                return result
        return self._call_anew(variants, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        """Pickled by name, as a function is."""
        return str(getattr(self, "__qualname__", self.origin.operation))

    def __repr__(self) -> str:
        return f"<axloom.jit of {self.__wrapped__!r}>"

    def trace(self, args: Any, kwargs: Any, history: History) -> FinishedTrace | AbandonedTrace:
        outcome = trace_call(self.__wrapped__, args, kwargs, history)
        if isinstance(outcome, AbandonedTrace) and holds_torch(
            self.__wrapped__, leaves((args, kwargs))
        ):
            outcome.failure.way_out = _FOR_TORCH
        return outcome

    def _count_call(self) -> None:
        self._cold_calls = max(self._cold_calls - 1, 1)
        # Never wait: the thread that is compiling may be waiting for this one.
        if self._cold_calls == 1 and compilation_lock.acquire(blocking=False):
            try:
                self.go_native()
            except Exception as error:  # Only speed is lost, and the call itself is not at fault.
                reraise_interruption(error)
                self._cold_calls = 0
            finally:
                compilation_lock.release()

    def go_native(self) -> None:
        """From now on, a call that one of today's variants serves runs no Python of ours."""
        self._call = native_call(self._variants, self._acts_on_errors, self.call_in_python)
        self._cold_calls = 0

    def _acts_on_errors(self, guards: GuardCode) -> str:
        """Code for the test with which `call_in_python` starts."""
        if not self.is_numpy_code:
            return "False"
        state, usual = guards.call(error_state, ""), error_state()
        is_new = f"{state} is not {guards.constant(None if has_error_handling(usual) else usual)}"
        return f"{is_new} and {guards.call(has_error_handling, state)}"

    def _call_anew(self, tried: Sequence[Variant], args: Any, kwargs: Any) -> Any:
        with compilation_lock, progress(f"compiling {self.origin.operation}"):
            is_stale = self._variants is not tried
            entry = None if is_stale else self._add_variant(args, kwargs)
        if entry is None:  # Another thread has compiled meanwhile, perhaps for this very call.
            return self(*args, **kwargs)
        result = entry(args, kwargs)
        if result is not MISS:
            return result
        reason = "something that it reads changed while it was being traced"
        return self._in_numpy(Untraceable(self.origin, reason, "Pass that value in."))(args, kwargs)

    def _add_variant(self, args: Any, kwargs: Any) -> GuardedCall:
        if len(self._variants) >= MOST_VARIANTS:
            reason = f"it has been traced {MOST_VARIANTS} times, last as {self.recompilations[-1]}"
            way_out = "Pass what changes as an array, or keep it fixed."
            return self._in_numpy(Untraceable(self.origin, reason, way_out))
        history = self.history.continued()
        try:
            outcome = self.trace(args, kwargs, history)
        except Exception as error:
            reraise_interruption(error)
            if self.options.strict or isinstance(error, EscapedTracerError):
                raise
            # A run in NumPy raises the error again, after the writes and draws that precede it.
            reason = f"tracing it raised {type(error).__name__}{words_of(error)}"
            return self._in_numpy(Untraceable(self.origin, reason, _STAY_COMPILED), may_raise=True)
        guards = outcome.trace.guards
        if isinstance(outcome, FinishedTrace):
            body = [*self._unless_warnings_raise(guards), *self._compiled(outcome)]
        else:
            body = self._abandoned(outcome)
        if self._variants:
            latest = self._variants[-1].guards
            reason = "; ".join(history.changes) or latest.first_change(args, kwargs)
            self.recompilations.append(reason or "something that it reads changed")
        variant = Variant(guards, body, isinstance(outcome, FinishedTrace))
        self._variants, self.history = (*self._variants, variant), history
        self._cold_calls = costs.COLD_CALLS
        return variant.entry

    def _unless_warnings_raise(self, guards: GuardCode) -> list[str]:
        if self.options.strict or self.options.verify:
            return []
        filters, run = guards.constant(WarningFilters()), guards.constant(self._with_warnings)
        are_new = f"{guards.constant(warnings)}.filters != {filters}.harmless"
        return [f"if {are_new} and {filters}.raise_numpys(): return {run}(args, kwargs)"]

    def _with_warnings(self, args: Any, kwargs: Any) -> Any:
        """Runs in NumPy while RuntimeWarnings are errors. The function did compile, so a filter
        that makes `FallbackWarning` an error too must not fail the call."""
        if _WARNINGS_RAISE not in self._warned:
            failure = Untraceable(self.origin, _WARNINGS_RAISE, _LET_WARNINGS_PASS)
            message = failure.message(f"{self.origin.operation} runs in plain NumPy")
            with contextlib.suppress(FallbackWarning):
                self._warn_once(_WARNINGS_RAISE, message, self.origin)
        return self.__wrapped__(*args, **kwargs)

    def _compiled(self, traced: FinishedTrace) -> list[str]:
        """Compiles the graph, and returns the Python statements that call it."""
        trace, graph = traced.trace, with_unused_checked(traced.graph)
        externals = graph.externals
        if not (graph.needed or externals):
            return traced.lines
        guards, host = trace.guards, NumpyHost()
        job = graph, self.options, host
        executable = self._recovery.attempt(
            lambda: pipeline.compile_graph(*job), lambda: pipeline.reproducer(*job)
        )
        if executable is None:
            return [f"return {guards.constant(self.__wrapped__)}(*args, **kwargs)"]
        call = traced.call(DirectCalls(executable, host), is_flat=True)
        self._warn_of([node for node in externals if not node.is_library])
        if self.options.strict:
            return [call, *traced.lines]
        draws, rerun = ", ".join(dict.fromkeys(trace.draws)), guards.constant(self._rerun)
        saves = draws and may_fail_after_drawing(graph)
        return [
            f"saved = {guards.constant(saved_generators)}({draws})" if saves else "saved = ()",
            f"try: {call}",
            "except Exception as error:",
            f"    if not {guards.constant(is_failure)}(error): raise",
            "    fault = str(error)",
            "else:",
            *(f"    {line}" for line in traced.lines),
            f"return {rerun}(fault, saved, args, kwargs)",
        ]

    def _rerun(self, fault: str, generators: Any, args: Any, kwargs: Any) -> Any:
        """Repeats a failed call in NumPy, which raises its own error where the code can handle it.
        The failed call has changed nothing but the random generators."""
        restore_generators(generators)
        failure = Untraceable(self.origin, fault, _STAY_COMPILED)
        return self._in_numpy(failure, may_raise=True)(args, kwargs)

    def _abandoned(self, outcome: AbandonedTrace) -> list[str]:
        if self.options.strict and outcome.error:
            raise outcome.error
        run = self._in_numpy(outcome.failure, may_raise=outcome.error is not None)
        return [f"return {outcome.trace.guards.constant(run)}(args, kwargs)"]

    def _in_numpy(self, failure: Untraceable, may_raise: bool = False) -> GuardedCall:
        """The function in plain NumPy, with a warning. If it `may_raise`, the warning is given only
        after it has returned, since a call that fails in NumPy too is not a fallback."""
        if self.options.strict:
            raise refusal(self.origin.operation, failure)
        origin, function = failure.origin, self.__wrapped__
        message = failure.message(f"{self.origin.operation} runs in plain NumPy")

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
            message = "\n".join([heading, *lines, _NOTHING_FUSES])
            self._warn_once(message, message, next(iter(lines.values())))

    def _warn_once(self, subject: str, message: str, origin: Origin) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn_explicit(message, FallbackWarning, origin.file, origin.line)


# Python looks for `__call__` on the class. There the slot's descriptor gives each object its own,
# which a method could do only at the cost of a frame.
Jitted.__call__ = vars(Jitted)["_call"]  # type: ignore[method-assign]


def refusal(name: str, failure: Untraceable) -> FallbackError:
    message = failure.message(f"{name} cannot be compiled")
    return FallbackError(f'{message}\nWithout the option "strict" it would run in plain NumPy.')


def unjitted(function: Callable[..., Any]) -> Callable[..., Any]:
    if isinstance(function, MethodType) and type(function.__func__) is Jitted:
        return MethodType(function.__func__.__wrapped__, function.__self__)
    return function.__wrapped__ if type(function) is Jitted else function


error_state: Callable[[], object] = vars(_ufunc_config)["_extobj_contextvar"].get
"""Returns an object that `np.errstate` and `np.seterr` replace. Calling `np.geterr` is slower."""
_NUMPYS_WORDS = re.compile("encountered|divide|overflow|underflow|invalid|slice|freedom")


@functools.lru_cache(maxsize=16)
def has_error_handling(state: object) -> bool:
    """Whether NumPy now acts on floating-point errors. `state`, from `error_state`, is the key."""
    return acts_on_errors(np.geterr().values())


class WarningFilters:
    """Remembers the last filters under which NumPy's RuntimeWarnings were not errors."""

    harmless: list[Any] | None = None

    def raise_numpys(self) -> bool:
        filters = list(warnings.filters)
        for action, message, category, module, line in filters:
            if not issubclass(RuntimeWarning, category):
                continue
            may_match = not message or message.match("") or _NUMPYS_WORDS.search(message.pattern)
            if action == "error" and may_match:
                return True
            if not (message or module or line):
                break
        self.harmless = filters
        return False


def may_fail_after_drawing(graph: Graph) -> bool:
    """Whether a call must save its random generators, which is slow for a `RandomState`. If a draw
    is the only step that can fail, it need not: a draw checks its arguments first."""
    return sum(not isinstance(node, Compute) or can_raise(node) for node in graph.nodes) > 1


def saved_generators(*methods: Any) -> list[tuple[Any, Any]]:
    """Each random generator that has one of these methods, with its state."""
    return [
        (each, each.get_state(False) if _is_legacy(each) else each.bit_generator.state)
        for each in {method.__self__ for method in methods}
    ]


def restore_generators(saved: Sequence[tuple[Any, Any]]) -> None:
    for generator, state in saved:
        if _is_legacy(generator):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


def _is_legacy(generator: Any) -> bool:
    return type(generator) is np.random.RandomState
