"""Watch which Python code a trace runs, so that what it reads is guarded before it starts.

The watcher is a `sys.setprofile` hook, which sees each call of a Python or a built-in function.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib.util
import io
import linecache
import os
import re
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from types import CodeType, FrameType
from typing import Any, TypeAlias

import torch
from torch.autograd.function import FunctionCtx
from torch.fx.experimental import sym_node

from axloom.errors import ShardingError
from axloom.frontend.numpy.guards import MISS, GuardCode
from axloom.frontend.numpy.objects.known import is_constant
from axloom.frontend.torch.sharding.calls import ModelCall
from axloom.frontend.torch.sharding.mentions import CodeOwner, mentions_of, owner_of
from axloom.frontend.torch.sharding.snapshot import Snapshot
from axloom.frontend.torch.sharding.witness import Witness

CodeSeen: TypeAlias = dict[tuple[CodeType, int], dict[str, Any] | None]
"""Code that has run, by itself and the id of its globals. A library's globals are given as None."""

_GETTER = re.compile(r"_?(is|are|get)_\w+|[a-z]\w*_enabled")
_SYSTEM_MODULES = {os.name, "time", "select", "resource", "pwd", "grp", "_socket", "_locale"}
"""Native modules that ask the operating system, whose state no guard can see."""
_PRINTS_MESSAGES = "logging", "warnings"
_ON_SYMBOLS = vars(sym_node)
"""The globals of arithmetic on symbolic sizes, which makes most of a trace's calls."""
_LOOKS_UP_ATTRIBUTES = torch.nn.Module.__module__
"""This module uses `__dict__` only to find parameters and submodules, which are guarded anyway."""


class TraceGuards:
    """Says whether everything that a trace read is unchanged."""

    def __init__(
        self,
        guards: GuardCode,
        of_backward: GuardCode,
        effect: str = "",
        probes: Sequence[Callable[[], Any]] | None = None,
        state: int = 0,
    ) -> None:
        """With `probes`, a `Witness` can stand in for `guards`. The call's tensors start with
        `state` parameters and buffers."""
        self.effect = effect
        """A side effect that only tracing again can repeat. If there is one, no guard holds."""
        self._guards, self._of_backward = guards, of_backward
        self._check, self._check_backward = (
            each.entry([ending]) if len(each) else lambda *call: {}
            for each, ending in ((guards, "return globals() | locals()"), (of_backward, "pass"))
        )
        self._probes, self._state = probes, state
        self._witnessed: tuple[list[int], Witness] | None = None

    def hold(self, tensors: Sequence[torch.Tensor]) -> bool:
        if self.effect:
            return False
        state, tables = tensors[: self._state], list(map(vars, tensors))
        # Arguments are new at each call, so a witness covers only those that have no attributes.
        is_plain = not any(tables[self._state :])
        given = [*map(id, state), *map(id, tables[: self._state])]
        if is_plain and (known := self._witnessed) and known[0] == given and known[1].holds():
            return True
        self._witnessed, names = None, self._check(tuple(tensors), {})
        if names is MISS:
            return False
        if is_plain and self._probes is not None:
            # The guard code's constants are c0, c1 and so on, and its variables v0, v1.
            named = [value for name, value in names.items() if name[0] in "cv"]
            self._witnessed = given, Witness([*named, *tables[: self._state]], self._probes)
        return True

    def first_change(self, tensors: Sequence[torch.Tensor]) -> str:
        return "" if self.effect else self._guards.first_change(tuple(tensors), {})

    def expired(self, effect: str) -> TraceGuards:
        """Guards that fail already are dropped, since they may refer to traced tensors."""
        has_failed = self._check_backward((), {}) is MISS
        return TraceGuards(GuardCode(), GuardCode() if has_failed else self._of_backward, effect)

    def require_for_backward(self) -> None:
        if self._check_backward((), {}) is MISS:
            raise ShardingError(
                f"{self._of_backward.first_change((), {})} has changed since the forward pass, "
                "and a hook or a custom backward function reads it.\nChange it before the forward "
                "pass."
            )


class Reads:
    def __init__(self, call: ModelCall, earlier: CodeSeen) -> None:
        """What the code in `earlier` reads is guarded from the start."""
        self.snapshot = Snapshot(call.unguarded())
        self._of_backward = Snapshot(call.unguarded())
        """What the user's own backward code reads. It must not change between the two passes."""
        self._is_backward, self._state = False, len(call.state)
        self.seen: CodeSeen = {}
        self._lines: dict[str, tuple[str, int]] = {}
        self._modules: set[str] = set()
        self._getters: dict[Callable[[], Any], None] = {}
        self._reflecting: dict[CodeType, bool] = {}
        """Code that reads attributes by names outside its text, and whether it computes them."""
        self._watched: set[CodeType] = set()
        self._paused_in: FrameType | None = None
        """A frame that imports, prints or logs. The code that it runs is not part of the model."""
        self._resuming: tuple[str, ...] = ()
        self._effect = ""
        for label, root in call.roots():
            self.snapshot.add(root, label)
        for position, (tensor, names) in enumerate(zip(call.tensors, call.names)):
            self.snapshot.add_attributes(tensor, f"args[{position}].__dict__", names[0])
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

    def require_faithful(self, call: ModelCall, is_symbolic: bool) -> None:
        """Refuse code that could tell a symbol from a number, or an argument from its copy."""
        own = (code for (code, _), space in self.seen.items() if space and not _is_torchs(space))
        mutable = (each for each in call.parts.objects if not isinstance(each, tuple | Enum))
        is_shared = any(self.snapshot.has(each) and not callable(each) for each in mutable)
        for code in own:
            if is_symbolic and mentions_of(code).tests_number_types:
                raise ShardingError(f"{code.co_name} tests the exact type of a number.")
            is_users = not code.co_filename.startswith(sysconfig.get_path("purelib"))
            if is_shared and is_users and (line := mentions_of(code).identity_test):
                raise ShardingError(
                    "an argument holds an object that the model or a global holds too, but "
                    "the code sees a copy, which `is` could tell apart."
                    f"{_quoted(code.co_filename, line)}\nPass a copy, or compare with `==`."
                )

    def finish(self, tensors: Sequence[torch.Tensor]) -> TraceGuards:
        """Call this once the tracer has restored PyTorch's settings."""
        self._add_modules()
        guards = self.snapshot.finish()
        for getter in self._getters:
            with contextlib.suppress(Exception):  # The getter needs arguments, or a GPU.
                if is_constant(answer := getter()):
                    asked = guards.let(guards.call(getter, ""), f"{getter.__name__}()")
                    guards.require_same(asked, answer, f"{getter.__name__}()")
                    self.snapshot.probe(getter)
        probes = self.snapshot.probes
        made = TraceGuards(guards, self._of_backward.finish(), "", probes, self._state)
        self.snapshot = self._of_backward = Snapshot()  # The old ones may hold traced tensors.
        if not self._effect and not made.hold(tensors):
            change = made.first_change(tensors) or "something that it reads"
            lines = [
                self._lines[name] for name in re.findall(r"\w+", change) if name in self._lines
            ]
            self._effect = f"changes {change} while it runs.{_quoted(*lines[-1]) if lines else ''}"
        return made.expired(self._effect) if self._effect else made

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._paused_in:
            if frame is self._paused_in and event in self._resuming:
                self._paused_in = None
                if frame.f_globals is not _ON_SYMBOLS:
                    self._add_modules()
            return
        code, caller = frame.f_code, frame.f_back
        if event == "call" and frame.f_globals is _ON_SYMBOLS:
            self._paused_in, self._resuming = frame, ("return",)
        elif event == "call":
            self._start(frame)
        elif code not in self._watched:
            return
        elif event == "c_call":
            self._native_call(frame, argument)
        elif event == "return" and caller and self._reflecting.get(caller.f_code):
            self.snapshot.open([argument])
        if code in self._reflecting and event != "c_return":
            mentions, variables = mentions_of(code), frame.f_locals
            names = (variables.get(variable) for variable in mentions.name_variables)
            self.snapshot.add_names(name for name in names if isinstance(name, str))
            if mentions.computes_names:
                self.snapshot.open(variables.values(), mentions.lines)

    def _start(self, frame: FrameType) -> None:
        code, space, caller = frame.f_code, frame.f_globals, frame.f_back
        owner = _owner(frame)
        if code.co_name == "_find_and_load" or space.get("__name__") in _PRINTS_MESSAGES:
            self._paused_in, self._resuming = frame, ("return",)
        if code.co_qualname == "Module.__init__" and space.get("__name__") == _LOOKS_UP_ATTRIBUTES:
            return  # This constructor names every table of hooks, but reads none.
        if owner is CodeOwner.MODEL:
            self._note(code, space if type(space) is dict else None)
            if self._is_backward and not _is_recomputing() and type(space) is dict:
                self._note_backward(frame)
        elif owner is CodeOwner.LIBRARY and caller and caller.f_code in self._watched:
            self._note(code, None)
            if _owner(caller) is CodeOwner.MODEL:
                self._note_getter(space.get(code.co_name))
        if code in self._watched and space.get("__name__") != _LOOKS_UP_ATTRIBUTES:
            mentions = mentions_of(code)
            if mentions.computes_names or mentions.name_variables:
                self._reflecting[code] = mentions.computes_names

    def _note(self, code: CodeType, space: dict[str, Any] | None) -> None:
        if (code, id(space)) in self.seen:
            return
        self.seen[code, id(space)] = space
        self._watched.add(code)
        self.snapshot.add_code(code, space)
        if space is None:
            return
        mentions, module = mentions_of(code), str(space.get("__name__"))
        if not _is_torchs(space):
            self._lines |= {n: (code.co_filename, line) for n, line in mentions.lines.items()}
        if "sys" in mentions.globals and "modules" in mentions.lines:
            self._modules |= {module, *mentions.lines}
        for name in mentions.imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, space.get("__package__"))
                self._modules |= {name, name.partition(".")[0]}
        if mentions.imports or "modules" in mentions.lines:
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
        """Guard the modules that functions import for themselves, or take from `sys.modules`."""
        for name in sorted(self._modules):
            if name in sys.modules and not self.snapshot.has(sys.modules[name]):
                self.snapshot.add(sys.modules[name], name)

    def _native_call(self, frame: FrameType, function: Any) -> None:
        if function is print or function is warnings.warn:
            self._paused_in, self._resuming = frame, ("c_return", "c_exception")
        module = str(frame.f_globals.get("__name__"))
        is_models = owner_of(module) is CodeOwner.MODEL
        if is_models or module.startswith("torch.backends"):
            self._note_getter(function)
        counts = is_models or not module.startswith("torch.")
        if counts and not self._effect and _is_unrepeatable(function):
            while frame.f_back and _owner(frame) is not CodeOwner.MODEL:
                frame = frame.f_back
            line = _quoted(frame.f_code.co_filename, frame.f_lineno)
            self._effect = f"uses {function.__qualname__}.{line}"

    def _note_getter(self, function: Any) -> None:
        """PyTorch's settings are native state, so a getter such as `get_num_threads` is guarded."""
        is_torchs = str(getattr(function, "__module__", "")).partition(".")[0] == "torch"
        if is_torchs and _GETTER.fullmatch(getattr(function, "__name__", "")):
            self._getters[function] = None


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """Switch the watcher off during the tracer's own work, which it would slow down."""
    watcher = sys.getprofile()
    if not isinstance(getattr(watcher, "__self__", None), Reads):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(watcher)


def _is_torchs(space: dict[str, Any]) -> bool:
    return str(space.get("__name__")).startswith("torch.")


def _owner(frame: FrameType) -> CodeOwner:
    return owner_of(str(frame.f_globals.get("__name__")))


def _is_recomputing() -> bool:
    """Whether a checkpoint is repeating forward code, which should see the values it saw before."""
    return bool(torch._C._autograd._top_saved_tensors_default_hooks(True))


def _is_unrepeatable(function: Any) -> bool:
    """Whether a built-in asks the operating system, as for the time or for a file."""
    subject = getattr(function, "__self__", None)
    if issubclass(type(subject), io.IOBase):
        return subject is not sys.stdout and subject is not sys.stderr
    if subject is datetime.datetime or subject is datetime.date:
        return function.__name__ in ("now", "utcnow", "today")
    module = getattr(function, "__module__", None) or type(subject).__module__
    is_pure = function.__name__.startswith(("fspath", "_path_"))  # These only work on text.
    return function in (open, input) or (module in _SYSTEM_MODULES and not is_pure)


def _quoted(file: str, line: int) -> str:
    return f"\n  {file}:{line}  {linecache.getline(file, line).strip()}"
