"""Watch which Python code a trace runs, so that what it reads is guarded before it starts."""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import io
import linecache
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch.autograd.function import FunctionCtx

from axloom.errors import ShardingError
from axloom.frontend.numpy.guards import MISS, GuardCode
from axloom.frontend.numpy.objects.known import is_constant
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.mentions import CodeOwner, mentions_of, owner_of
from axloom.frontend.torch.sharding.snapshot import Snapshot

Ran: TypeAlias = dict[tuple[CodeType, int], dict[str, Any] | None]
"""Code that has run, with its globals if they matter."""

_ASKS_FOR_A_SETTING = re.compile(r"_?(is|are|get)_\w+|[a-z]\w*_enabled")
_UNREPEATABLE = open, input, os.urandom, os.open, os.stat, os.listdir, os.scandir
_MESSENGERS = "logging", "warnings"
_LOOKS_UP_ATTRIBUTES = torch.nn.Module.__module__
"""Its use of `__dict__` only finds the parameters and the submodules."""


class Guarded:
    """Says whether all that a trace read is as it was."""

    def __init__(self, guards: GuardCode, of_backward: GuardCode) -> None:
        self._guards, self._entry = guards, guards.entry(["return None"])
        self._of_backward = of_backward
        self._backward_entry = of_backward.entry(["return None"]) if len(of_backward) else None
        self.effect = ""
        """What the code does that only running it again can repeat. If so, these never hold."""

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        return self._entry(tuple(tensors), {}) is not MISS

    def first_change(self, tensors: Sequence[torch.Tensor]) -> str:
        return "" if self.effect else self._guards.first_change(tuple(tensors), {})

    def expire(self, effect: str) -> None:
        """Guards that were made in mid-change may refer to traced tensors, so they are dropped."""
        self.effect, self._guards, self._entry = effect, GuardCode(), lambda *call: MISS
        if self._backward_entry and self._backward_entry((), {}) is MISS:
            self._of_backward, self._backward_entry = GuardCode(), None

    def require_for_backward(self) -> None:
        if self._backward_entry and self._backward_entry((), {}) is MISS:
            raise ShardingError(
                f"{self._of_backward.first_change((), {})} has changed since the forward pass, "
                "and a hook or a custom backward function reads it.\nChange it before the forward "
                "pass."
            )


class Reads:
    def __init__(self, call: ModelCall, earlier: Ran) -> None:
        """What ran `earlier` is guarded at once."""
        self.snapshot = Snapshot(call.unguarded())
        self._of_backward = Snapshot(call.unguarded())
        """What the user's own backward code reads, which must last until that pass."""
        self._is_backward = False
        self.ran: Ran = {}
        self._lines: dict[str, tuple[str, int]] = {}
        self._modules: set[str] = set()
        self._questions: dict[Callable[[], Any], None] = {}
        self._reflecting: set[CodeType] = set()
        self._watched: set[CodeType] = set()
        self._paused_in: FrameType | None = None
        """A frame that imports, prints or logs. What that runs is no part of the model."""
        self._resuming: tuple[str, ...] = ()
        self._effect = ""
        for label, root in call.roots():
            self.snapshot.add(root, label)
        for position, (tensor, names) in enumerate(zip(call.tensors, call.names())):
            self.snapshot.add_attributes(tensor, f"args[{position}]", names[0])
        for (code, _), space in earlier.items():
            self._note(code, space)

    @contextlib.contextmanager
    def watching(self, is_backward: bool) -> Iterator[None]:
        self._is_backward = is_backward
        profiler = sys.getprofile()
        sys.setprofile(self._event)
        try:
            yield
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # cProfile
                profiler.enable()  # type: ignore[union-attr]

    def finish(self, tensors: Sequence[torch.Tensor]) -> Guarded:
        """To be called once the tracer has put PyTorch's settings back."""
        self._add_modules()
        guards = self.snapshot.finish()
        for question in self._questions:
            with contextlib.suppress(Exception):  # It needs arguments, or a GPU.
                if is_constant(answer := question()):
                    asked = guards.let(guards.call(question, ""), f"{question.__name__}()")
                    guards.require_same(asked, answer, f"{question.__name__}()")
        guarded = Guarded(guards, self._of_backward.finish())
        self.snapshot = self._of_backward = Snapshot()  # They may hold traced tensors.
        if self._effect:
            guarded.expire(self._effect)
        elif not guarded.holds(tensors):
            change = guarded.first_change(tensors) or "something that it reads"
            guarded.expire(f"changes {change} while it runs.{self._line_of(change)}")
        return guarded

    def _line_of(self, label: str) -> str:
        """A line that mentions what `label` names, for a message."""
        for name in reversed(re.findall(r"\w+", label)):
            if name in self._lines:
                return _quoted(*self._lines[name])
        return ""

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        code, caller = frame.f_code, frame.f_back
        if self._paused_in:
            if frame is self._paused_in and event in self._resuming:
                self._paused_in = None
                self._add_modules()
            return
        if event == "call":
            self._start(frame)
        elif code not in self._watched:
            return
        elif event == "c_call":
            self._native_call(frame, argument)
        elif event == "return" and caller and self._computes_names(caller.f_code):
            self.snapshot.open([argument])
        if code in self._reflecting and event != "c_return":
            self._reflect(frame)

    def _computes_names(self, code: CodeType) -> bool:
        return code in self._reflecting and mentions_of(code).computes_names

    def _start(self, frame: FrameType) -> None:
        code, space, caller = frame.f_code, frame.f_globals, frame.f_back
        owner = _owner(frame)
        if code.co_name == "_find_and_load" or space.get("__name__") in _MESSENGERS:
            self._paused_in, self._resuming = frame, ("return",)
        if code.co_qualname == "Module.__init__" and space.get("__name__") == _LOOKS_UP_ATTRIBUTES:
            # It names every table of hooks, and reads none.
            return
        if owner is CodeOwner.MODEL:
            self._note(code, space if type(space) is dict else None)
            if self._is_backward and not _is_recomputing() and type(space) is dict:
                self._note_backward(frame)
        elif owner is CodeOwner.LIBRARY and caller and caller.f_code in self._watched:
            self._note(code, None)
            if _owner(caller) is CodeOwner.MODEL:
                self._note_question(space.get(code.co_name))
        if code in self._watched and space.get("__name__") != _LOOKS_UP_ATTRIBUTES:
            mentions = mentions_of(code)
            if mentions.computes_names or mentions.name_variables:
                self._reflecting.add(code)

    def _note(self, code: CodeType, space: dict[str, Any] | None) -> None:
        if (code, id(space)) in self.ran:
            return
        self.ran[code, id(space)] = space
        self._watched.add(code)
        self.snapshot.add_code(code, space)
        if space is not None:
            mentions = mentions_of(code)
            if not str(space.get("__name__")).startswith("torch."):
                self._lines |= {n: (code.co_filename, line) for n, line in mentions.lines.items()}
            if "sys" in mentions.globals and "modules" in mentions.lines:
                self._modules |= {str(space.get("__name__")), *mentions.lines}
                self._add_modules()
            for name in mentions.imports:
                with contextlib.suppress(ImportError):
                    name = importlib.util.resolve_name(name, space.get("__package__"))
                    self._modules |= {name, name.partition(".")[0]}
                    self._add_modules()

    def _note_backward(self, frame: FrameType) -> None:
        code, variables, lasting = frame.f_code, frame.f_locals, self._of_backward
        lasting.add_code(code, frame.f_globals)
        given = dict(variables)
        for value in variables.values():
            if isinstance(value, FunctionCtx):
                given |= vars(value)
        for name, value in given.items():
            if self.snapshot.has(value):
                lasting.add(value, name)
        for name in variables.keys() & code.co_freevars:
            for cell in self.snapshot.cells[name]:
                if cell.cell_contents is variables[name]:
                    lasting.add_cell(cell, name)

    def _add_modules(self) -> None:
        """Those that functions import for themselves, or take from `sys.modules`."""
        for name in sorted(self._modules):
            if name in sys.modules and not self.snapshot.has(sys.modules[name]):
                self.snapshot.add(sys.modules[name], name)

    def _reflect(self, frame: FrameType) -> None:
        """The code reads attributes by names that are not in its text."""
        mentions, variables = mentions_of(frame.f_code), frame.f_locals
        names = (variables.get(variable) for variable in mentions.name_variables)
        self.snapshot.add_names(name for name in names if isinstance(name, str))
        if mentions.computes_names:
            self.snapshot.open(variables.values(), mentions.lines)

    def _native_call(self, frame: FrameType, function: Any) -> None:
        if function is print or function is warnings.warn:
            self._paused_in, self._resuming = frame, ("c_return", "c_exception")
        module = str(frame.f_globals.get("__name__"))
        is_models = owner_of(module) is CodeOwner.MODEL
        if is_models or module.startswith("torch.backends"):
            self._note_question(function)
        counts = is_models or not module.startswith("torch.")
        if counts and not self._effect and _is_unrepeatable(function):
            while frame.f_back and _owner(frame) is not CodeOwner.MODEL:
                frame = frame.f_back
            line = _quoted(frame.f_code.co_filename, frame.f_lineno)
            self._effect = f"uses {function.__qualname__}.{line}"

    def _note_question(self, function: Any) -> None:
        """PyTorch keeps its settings where only a function such as `get_num_threads` finds them."""
        is_torchs = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
        if is_torchs and _ASKS_FOR_A_SETTING.fullmatch(getattr(function, "__name__", "")):
            self._questions[function] = None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """For the tracer's own work, which watching would slow."""
    watcher = sys.getprofile()
    if not isinstance(getattr(watcher, "__self__", None), Reads):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)


def _owner(frame: FrameType) -> CodeOwner:
    return owner_of(str(frame.f_globals.get("__name__")))


def _is_recomputing() -> bool:
    """A checkpoint repeats the forward pass under hooks of its own, and should read as that did."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def _is_unrepeatable(function: Any) -> bool:
    """Whether it reads the clock or the system's random numbers, or uses a file."""
    subject = getattr(function, "__self__", None)
    if issubclass(type(subject), io.IOBase):
        return subject is not sys.stdout and subject is not sys.stderr
    if subject is datetime.datetime or subject is datetime.date:
        return function.__name__ in ("now", "utcnow", "today")
    return subject is time or function in _UNREPEATABLE


def _quoted(file: str, line: int) -> str:
    return f"\n  {file}:{line}  {linecache.getline(file, line).strip()}"
