"""The user's line behind what is being traced."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import linecache
import sys
from types import CodeType, FrameType
from typing import Any

from axloom.interruptions import LIBRARIES
from axloom.ir.graph import Origin


class TracedGlobals(dict[str, object]):
    """The globals of a function's traced copy, which is how its frames are recognised."""


def origin_here(operation: str, default: Origin) -> Origin:
    """The innermost traced line outside installed libraries, or else the outermost within them."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame:
        if isinstance(frame.f_globals, TracedGlobals):
            found = frame
            if not frame.f_code.co_filename.startswith(LIBRARIES):
                break
        frame = frame.f_back
    if found is None:
        return Origin(operation, default.file, default.line, default.code)
    return origin_at(operation, found.f_code.co_filename, found.f_lineno)


def origin_at(operation: str, file: str, line: int) -> Origin:
    return Origin(operation, file, line, linecache.getline(file, line).strip())


def origin_of(function: Any) -> Origin:
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return origin_at(name, code.co_filename, code.co_firstlineno) if code else Origin(name)


def origin_of_error(error: BaseException, default: Origin) -> Origin:
    traceback, origin = error.__traceback__, default
    while traceback:
        file = traceback.tb_frame.f_code.co_filename
        is_traced = isinstance(traceback.tb_frame.f_globals, TracedGlobals)
        if is_traced and (origin is default or not file.startswith(LIBRARIES)):
            origin = origin_at(default.operation, file, traceback.tb_lineno)
        traceback = traceback.tb_next
    return origin


def loads_a_callee(frame: FrameType) -> bool:
    """Whether the name that `frame` is looking up is `float` in `float(x)`, not `dtype=float`."""
    return _current_offset(frame) in _callee_offsets(frame.f_code)


def callee_around(frame: FrameType) -> str | None:
    """Where `frame` is looking up `b` in `f(a, b)`, "f". In `a is b`, it is "is"."""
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
    """Where `frame` is looking up `np.add` in `np.add.reduce`, "reduce"."""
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
    """Whether traced code itself asks, and not a builtin that it has called."""
    step = dis.opname[frame.f_code.co_code[_current_offset(frame)]]
    return isinstance(frame.f_globals, TracedGlobals) and step.startswith("LOAD")


def _current_offset(frame: FrameType) -> int:
    """An instruction that Python has specialised may point into the caches that follow it."""
    offset, code = frame.f_lasti, frame.f_code.co_code
    while dis.opname[code[offset]] == "CACHE":
        offset -= 2
    return offset


@functools.lru_cache(maxsize=1024)
def _callee_offsets(code: CodeType) -> frozenset[int]:
    """A call's source text starts where its callee's does."""
    starts = [
        (step, (step.positions.lineno, step.positions.col_offset))
        for step in dis.get_instructions(code)
        if step.positions and step.positions.col_offset is not None
    ]
    calls = {start for step, start in starts if step.opname.startswith("CALL")}
    offsets = {step.offset for step, start in starts if start in calls and "LOAD" in step.opname}
    # In `np.float32.mro()`, the callee is the attribute that comes next.
    return frozenset(offsets - _next_attributes(code).keys())
