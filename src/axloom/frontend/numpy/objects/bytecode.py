"""What tracing learns from the bytecode of the running function.

Stand-ins cannot see everything: neither which errors the code handles, nor what a name that it
looks up is used for, as in `float(x)` against `dtype=float`.
"""

from __future__ import annotations

import dis
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Container
from types import CodeType, FrameType, ModuleType
from typing import Any

from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.objects import known
from axloom.frontend.numpy.trace import Trace, TracedGlobals, Untraceable, origin_of_error, words_of
from axloom.interruptions import is_interruption, reraise_interruption, was_raised_by_a_statement

_WAY_OUT = "Move that `try` out of the jitted function."
_NAMES_A_STAND_IN = re.compile(r"\b(Tracer|Number|Proxy|Super|_FixedModule|functools\.partial)\b")
_NAMES_A_PLAIN_TYPE = re.compile(
    r"'(NoneType|bool|int|float|complex|str|tuple|list|dict|numpy\.\w+)'|unsized|0-d"
)


class Handlers:
    """Watches the errors that traced code handles. A handler may be compiled only if real arrays
    would reach it too. A bare `except` calls no stand-in, so this needs `sys.settrace`."""

    def __init__(self, trace: Trace, captured: Container[int]) -> None:
        self._trace, self._captured = trace, captured
        self._previous, self._is_watching = sys.gettrace(), False
        self._suspect: BaseException | None = None
        """The first error that reached a handler, and that tracing itself may have caused."""

    def watch(self, code: CodeType) -> None:
        """Called for each function before it runs. Only one with a `try` starts the watching."""
        if not self._is_watching and _has_try(code):
            self._is_watching = True
            sys.settrace(self._on_call)

    def stop(self) -> None:
        if self._is_watching:
            sys.settrace(self._previous)
        self._suspect = None

    def note(self, error: BaseException) -> None:
        """Records that `error` has reached a `try` or a `with`."""
        if type(error) is not Untraceable and not self._is_real(error):
            self.refuse_handled(error)
            self._suspect = error

    def refuse_handled(self, unhandled: BaseException | None = None) -> None:
        error, trace = self._suspect, self._trace
        if error is not None and error is not unhandled:
            reraise_interruption(error)
            reason = f"it handles an error that only tracing raised{words_of(error)}"
            origin = origin_of_error(error, trace.start)
            trace.failure = trace.failure or Untraceable(origin, reason, _WAY_OUT)
            raise trace.failure

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        is_traced = isinstance(frame.f_globals, TracedGlobals)
        return self._on_event if is_traced and _has_try(frame.f_code) else None

    def _on_event(self, frame: FrameType, event: str, details: Any) -> Any:
        if event == "exception":
            self.note(details[1].with_traceback(details[2]))
        elif event == "line":
            for variable, name, is_set in _attributes_used(frame.f_code).get(frame.f_lineno, ()):
                if _hides_an_error(frame.f_locals.get(variable), name, is_set):
                    self._trace.give_up(f"it uses .{name} of a traced value", _WAY_OUT)
        return self._on_event

    def _is_real(self, error: BaseException) -> bool:
        """Whether real arguments would raise `error` too. False if that is uncertain."""
        # A warning is an error under this call's filters, and the next call's may differ.
        if isinstance(error, Warning) or is_interruption(error):
            return False
        if any(error is each for each in self._trace.own_errors):
            return True
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if was_raised_by_a_statement(error) and isinstance(frames[-1].f_globals, TracedGlobals):
            return True
        if any(frame.f_code is Trace.call.__code__ for frame in frames):
            return False
        if isinstance(error, AttributeError):
            return error.name is not None and self._really_lacks(error.obj, error.name)
        words = words_of(error)
        if isinstance(error, RecursionError | MemoryError) or _NAMES_A_STAND_IN.search(words):
            return False
        return not isinstance(error, TypeError) or bool(_NAMES_A_PLAIN_TYPE.search(words))

    def _really_lacks(self, value: Any, name: str) -> bool:
        if type(value) in (Tracer, Number):
            return not hasattr(value.__class__, name)
        is_plain = type(value) in (tuple, list, dict, ModuleType) or known.is_constant(value)
        is_real = known.needs_no_stand_in(value) or known.needs_no_stand_in(type(value))
        return is_plain or id(value) in self._captured or (is_real and not callable(value))


def _hides_an_error(value: Any, name: str, is_set: bool) -> bool:
    """Whether using this attribute works on the stand-in but would raise on the real value."""
    if type(value) not in (Tracer, Number) or hasattr(value.__class__, name):
        return False
    return is_set or name in vars(value) or hasattr(type(value), name)


@functools.lru_cache(maxsize=1024)
def _has_try(code: CodeType) -> bool:
    """Whether `code` or a function in it has a `try`. For `with`, a proxy sees `__exit__`
    called."""
    steps = (step.opname for step in dis.get_instructions(code)) if code.co_exceptiontable else ()
    return any(
        step == "PUSH_EXC_INFO" and following != "WITH_EXCEPT_START"
        for step, following in itertools.pairwise(steps)
    ) or any(_has_try(inner) for inner in code.co_consts if type(inner) is CodeType)


@functools.lru_cache(maxsize=1024)
def _attributes_used(code: CodeType) -> dict[int | None, list[tuple[str, str, bool]]]:
    """For each line number, the attribute accesses on it: (variable, attribute, is assigned)."""
    found: dict[int | None, list[tuple[str, str, bool]]] = {}
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        is_variable = "LOAD_FAST" in step.opname or step.opname == "LOAD_DEREF"
        is_set = following.opname == "STORE_ATTR"
        is_used = is_set or following.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if is_variable and is_used and step.positions:
            variable = step.argval[-1] if type(step.argval) is tuple else step.argval
            found.setdefault(step.positions.lineno, []).append((variable, following.argval, is_set))
    return found


def loads_a_callee(frame: FrameType) -> bool:
    """Whether the name that `frame` is loading is called: `float(x)`, but not `dtype=float`."""
    return _current_offset(frame) in _callee_offsets(frame.f_code)


def callee_around(frame: FrameType) -> str | None:
    """The name of the function whose argument `frame` is loading, or "is" in a comparison."""
    steps = [
        (step, (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset))
        for step in dis.get_instructions(frame.f_code)
        if (at := step.positions) and None not in at
    ]
    offset = _current_offset(frame)
    for here, start, end in steps:
        for step, first, last in steps if here.offset == offset else ():
            if step.offset > offset and first <= start and end <= last:
                if step.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
                    return "is"
                if step.opname.startswith("CALL"):
                    names = (s.argval for s, at, _ in steps if at == first and "LOAD" in s.opname)
                    return next(names, None)
    return None


def next_attribute(frame: FrameType) -> str | None:
    """The attribute that `frame` loads next: "reduce" after `np.add` in `np.add.reduce`."""
    return _next_attributes(frame.f_code).get(_current_offset(frame))


@functools.lru_cache(maxsize=1024)
def _next_attributes(code: CodeType) -> dict[int, str]:
    steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return {
        step.offset: following.argval
        for step, following in itertools.pairwise(steps)
        if following.opname in ("LOAD_ATTR", "LOAD_METHOD")
    }


def loads_an_attribute(frame: FrameType) -> bool:
    """Whether traced code is loading an attribute itself, rather than through a builtin."""
    step = dis.opname[frame.f_code.co_code[_current_offset(frame)]]
    return isinstance(frame.f_globals, TracedGlobals) and step.startswith("LOAD")


def _current_offset(frame: FrameType) -> int:
    """The running instruction. After specialisation, `f_lasti` may point into its inline cache."""
    offset, code = frame.f_lasti, frame.f_code.co_code
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return offset


@functools.lru_cache(maxsize=1024)
def _callee_offsets(code: CodeType) -> frozenset[int]:
    """The offsets of the instructions that load a callee, whose source starts where a call's
    does."""
    starts = [
        (step, (step.positions.lineno, step.positions.col_offset))
        for step in dis.get_instructions(code)
        if step.positions and step.positions.col_offset is not None
    ]
    calls = {start for step, start in starts if step.opname.startswith("CALL")}
    offsets = {step.offset for step, start in starts if start in calls and "LOAD" in step.opname}
    # In `np.float32.mro()`, the callee is the attribute that comes next.
    return frozenset(offsets - _next_attributes(code).keys())
