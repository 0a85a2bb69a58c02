"""Exceptions that come from outside the running code, such as a signal handler's timeout.

They can be of any class and arise at any line, so an `except` that is meant for axloom's own
faults may catch one. Work that compiles is `interruptible`, which carries them past every handler
inside it. A call of compiled code cannot afford that, and uses `reraise_interruption`.
"""

from __future__ import annotations

import ctypes
import dis
import functools
import inspect
import itertools
import os
import re
import signal
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# An exception in these is lost, or leaves a lock held, a module half made or memory freed twice.
_FRAGILE_PACKAGES = {"llvmlite", "threading", "concurrent", "importlib", "weakref", "_weakrefset"}
_FRAGILE_METHODS = {"__enter__", "__exit__", "__del__"}
_FRAME_NAMES = re.compile("frame|frm|stack")
_SIGACTION_BYTES = 256

_raised: list[BaseException] = []
"""What signal handlers have raised during the main thread's interruptible work."""


class _Interrupted(BaseException):
    """Unwinds interruptible work in place of a signal handler's exception."""


def interruptible(work: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`work` raises whatever interrupts it, even if code inside catches or wraps that."""

    @functools.wraps(work)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if threading.current_thread() is not threading.main_thread():
            return _run(work, args, kwargs, [])
        if _frames_of_work(sys._getframe()):
            return _run(work, args, kwargs, _raised)
        try:
            result = _run_with_relays(work, args, kwargs)
        except BaseException:
            if not _raised:
                raise
        if not _raised:
            return result
        del _raised[:-1]
        raise _raised.pop()

    return call


def is_interruption(error: BaseException) -> bool:
    if error.__traceback__ is None:
        return False
    # The first frame has caught `error`. A snapshot of its locals would keep both alive in a cycle.
    deeper = traceback.walk_tb(error.__traceback__.tb_next)
    return any(_is_signal_handler(frame) for frame, _ in deeper) or _was_sent_by_a_thread(error)


def reraise_interruption(error: BaseException) -> None:
    """Call first in an `except` block: raises the interruption that `error` is or replaced."""
    if is_interruption(error):
        raise error
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    earlier = error.__context__
    # One that was caught outside these frames is an old one, which the caller is handling.
    if earlier and earlier.__traceback__ and earlier.__traceback__.tb_frame in frames:
        reraise_interruption(earlier)


def was_raised_by_a_statement(error: BaseException) -> bool:
    """Whether a `raise` statement raised it, and not an operator or a builtin."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    step = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] if last else ""
    return step in ("RAISE_VARARGS", "RERAISE")


def _run(work: Callable[..., Result], args: Any, kwargs: Any, raised: list[Any]) -> Result:
    try:
        result = work(*args, **kwargs)
    except Exception as error:
        reraise_interruption(error)
        raise
    if raised:
        raise _Interrupted
    return result


def _run_with_relays(work: Callable[..., Result], args: Any, kwargs: Any) -> Result:
    relays = {
        number: _Relay(handler)
        for number in range(1, signal.NSIG)
        if callable(handler := signal.getsignal(number))
    }
    try:
        for number, relay in relays.items():
            _set_handler(number, relay)
        return _run(work, args, kwargs, _raised)
    finally:
        if sys.getprofile() is _unwind_when_safe:
            sys.setprofile(None)
        for number, relay in relays.items():
            installed: object = signal.getsignal(number)
            if installed is relay:  # A handler may have replaced itself.
                _set_handler(number, relay.handler)


class _Relay:
    """Stands in for a signal handler. Outside interruptible work, it only calls that."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler: Callable[..., Any] = handler.handler if type(handler) is _Relay else handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as error:
            if not (frames := _frames_of_work(frame)):
                raise
            _raised.append(error)
            if not any(each.f_code is _run.__code__ for each in frames):
                return
            if len(_raised) > 1 or not _is_fragile(frames):  # A second Ctrl-C does not wait.
                raise _Interrupted from None
            if sys.getprofile() is None:
                sys.setprofile(_unwind_when_safe)


def _unwind_when_safe(frame: FrameType, event: str, _: Any) -> None:
    if event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR:
        frames = _frames_of_work(frame)
        if frames and not _is_fragile(frames):
            raise _Interrupted


def _frames_of_work(frame: FrameType | None) -> list[FrameType]:
    """The stack from `frame` up to where the relays were installed. Empty if they were not."""
    frames = []
    while frame:
        frames.append(frame)
        if frame.f_code is _run_with_relays.__code__:
            return frames
        frame = frame.f_back
    return []


def _is_fragile(frames: list[FrameType]) -> bool:
    return any(
        frame.f_code.co_name in _FRAGILE_METHODS
        or str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAGILE_PACKAGES
        for frame in frames
    )


def _set_handler(number: int, handler: Any) -> None:
    """Keeps the flags and the C handler that the system has, which `signal.signal` resets."""
    sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else lambda *_: 0
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(number, None, action)
    signal.signal(number, handler)
    sigaction(number, action, None)


def _is_signal_handler(frame: FrameType) -> bool:
    """A signal handler is known by its arguments, a number and a frame, even once uninstalled."""
    names, rest, _, values = inspect.getargvalues(frame)
    names = names[: frame.f_code.co_argcount]
    given = [values.get(name) for name in names]
    given += extra if type(extra := values.get(rest or "")) is tuple else ()
    if any(type(a) is int and type(b) is FrameType for a, b in itertools.pairwise(given)):
        return True
    # Some styles begin with `del signum, frame`, but any function may delete what it does not use.
    if rest and rest not in values:
        return names in ([], ["self"]) and not frame.f_code.co_filename.startswith(LIBRARIES)
    return any(
        type(values.get(number, 0)) is int and name not in values and _FRAME_NAMES.search(name)
        for number, name in itertools.pairwise(names)
    )


def _was_sent_by_a_thread(error: BaseException) -> bool:
    """`PyThreadState_SetAsyncExc` takes a class, whereas errors from C code have a message."""
    is_silent = isinstance(error, MemoryError | StopIteration | GeneratorExit)
    return not (error.args or is_silent or was_raised_by_a_statement(error))
