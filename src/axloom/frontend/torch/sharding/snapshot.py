"""Guards on all that traced code can have read. They are the generated guards of `jit`.

Python cannot report a read, but every read follows a path from the model, an argument or a global,
by names that the running code mentions. So the snapshot grows along those names before the code
that mentions them starts. It needs no list of settings: an object is its identity, its class, its
attributes, and whatever else the garbage collector or the pickler finds in it.
"""

from __future__ import annotations

import builtins
import collections
import contextlib
import contextvars
import ctypes
import functools
import gc
import io
import operator
import pickle
import random
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from axloom.frontend.numpy.guards import GuardCode
from axloom.frontend.numpy.objects.capture import Inlined
from axloom.frontend.numpy.objects.known import is_constant
from axloom.frontend.torch.sharding.holders import current
from axloom.frontend.torch.sharding.mentions import CodeOwner, mentions_of, owner_of
from axloom.interruptions import reraise_interruption
from axloom.nesting import leaves

_READ_BY_PYTORCH = "__call__", "forward", "backward", "setup_context"
_BOOKKEEPING = frozenset(
    (
        *("_flat_weights", "_flat_weight_refs"),  # An RNN renews these whenever it is traced.
        *("_forward_hooks_with_kwargs", "_forward_pre_hooks_with_kwargs"),
        *("_forward_hooks_always_called", "_is_full_backward_hook", "_abc_impl", "_is_param"),
    )
)
"""Attributes that follow from others."""
_OPAQUE = sys.modules, random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
"""Draws from the two global generators are refused, so their states do not matter."""
_C_DATA: Any = ctypes.Array.__base__
"""The base of all `ctypes` objects, such as the one inside a `multiprocessing.Value`."""
_HEAP_TYPE = 1 << 9
_LONGEST_LISTED = 32
"""More constants than this in one container share a guard."""
_LONGEST_COMPARED = 128
"""A larger namespace, such as a module, is searched for new names only if its size changed."""


@dataclass
class _Namespace:
    """An object's attributes."""

    variable: str
    label: str
    entries: dict[str, Any]
    """As they were when the object was reached."""
    is_librarys: bool
    """Whether it is a library's module, of which only what users do replace counts."""
    is_open: bool = False
    """Whether code reads it by names that it computes."""
    guarded: set[str] = field(default_factory=set)


class Snapshot:
    def __init__(self, unguarded: Iterable[object] = ()) -> None:
        self.guards = GuardCode()
        self.tensors: dict[int, torch.Tensor] = {}
        """The real tensors that have been reached, by id."""
        self.cells: dict[str, list[CellType]] = collections.defaultdict(list)
        """The closure variables that have been reached."""
        self._unguarded = set(map(id, unguarded))
        self._opaque = set(map(id, _OPAQUE))
        self._names: set[str] = set(_READ_BY_PYTORCH)
        self._opening_names: set[str] = set()
        self._opened: set[int] = set()
        self._seen: dict[int, tuple[Any, str]] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._started: set[CodeType] = set()
        self._waiting: dict[CodeType, list[Callable[[], None]]] = collections.defaultdict(list)
        """What needs guarding only if this code runs."""
        self._noted: set[tuple[CodeType, int]] = set()
        self._pending: collections.deque[tuple[Any, str, str]] = collections.deque()

    def add(self, value: object, label: str, code: str = "") -> None:
        """Guard a value that is given, or that the guards find by `code`."""
        self._pending.append((value, code or self.guards.constant(value), label))
        self._settle()

    def add_attributes(self, tensor: torch.Tensor, code: str, label: str) -> None:
        """For one of the call's tensors, which may be another at each call."""
        self._namespace(tensor, f"{code}.__dict__", label)
        self._settle()

    def add_cell(self, cell: CellType, name: str) -> None:
        self._cell(cell, name)
        self._settle()

    def add_names(self, names: Iterable[str]) -> None:
        self._add_names(names)
        self._settle()

    def add_code(self, code: CodeType, space: dict[str, Any] | None) -> None:
        """Code that is about to run, with its globals if those are known and matter."""
        self._start(code)
        if space is not None:
            self._add_globals(code, space)
        self._settle()

    def open(self, values: Iterable[object], names: Iterable[str] = ()) -> None:
        """Guard every attribute of these values, and of whatever has one of these names."""
        if new := set(names) - self._opening_names:
            self._opening_names |= new
            for space in list(self._namespaces.values()):
                for name in new & space.entries.keys():
                    self._open(space.entries[name])
        for value in values:
            self._open(value)
        self._settle()

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def finish(self) -> GuardCode:
        """The guards, which now also say that no attribute that the code might read is new."""
        guards, names = self.guards, self.guards.constant(frozenset(self._names - _BOOKKEEPING))
        for space in self._namespaces.values():
            if space.is_librarys:
                continue
            variable, known = space.variable, guards.constant(frozenset(space.entries))
            same = f"{known}.issuperset({variable})"
            if len(space.entries) > _LONGEST_COMPARED:
                same = f"len({variable}) == {len(space.entries)}"
            unread = "" if space.is_open else f" or {names}.isdisjoint({variable}.keys() - {known})"
            guards.require(same + unread, f"the attributes of {space.label}")
        self._waiting.clear()  # It refers to this object, which must go at once.
        return guards

    def _settle(self) -> None:
        with torch._C.DisableTorchFunction():
            while self._pending:
                self._visit(*self._pending.popleft())

    def _start(self, code: CodeType) -> None:
        self._started.add(code)
        self._add_names(mentions_of(code).lines)
        for action in self._waiting.pop(code, ()):
            action()

    def _if_it_runs(self, function: FunctionType, action: Callable[[], None]) -> None:
        is_watched = _owner_of_globals(function.__globals__) is CodeOwner.MODEL
        if is_watched and function.__code__ not in self._started:
            self._waiting[function.__code__].append(action)
        else:
            action()

    def _add_names(self, names: Iterable[str]) -> None:
        if new := set(names) - self._names:
            self._names |= new
            for space in list(self._namespaces.values()):
                if not new.isdisjoint(space.entries):
                    self._follow(space, new & space.entries.keys())

    def _add_globals(self, code: CodeType, space: dict[str, Any]) -> None:
        if (code, id(space)) in self._noted:
            return
        self._noted.add((code, id(space)))
        variable, mentions = self.guards.constant(space), mentions_of(code)
        names = mentions.globals
        if not names.isdisjoint(("globals", "eval")):
            names |= {name for name in space if not name.startswith("__")}
        for name in sorted(names):
            if name not in space:
                self.guards.require(f"{name!r} not in {variable}", f"global {name}")
                self._add_builtin(name)
                continue
            self._pending.append((space[name], f"{variable}[{name!r}]", f"global {name}"))
            if mentions.computes_names:
                self._open(space[name])

    def _add_builtin(self, name: str) -> None:
        """One that a program has put there."""
        space = vars(builtins)
        if name in space and getattr(space[name], "__module__", None) != "builtins":
            self._pending.append((space[name], f"{self.guards.constant(space)}[{name!r}]", name))

    def _visit(self, value: Any, code: str, label: str) -> None:
        guards, kind = self.guards, type(value)
        if id(value) in self._unguarded:
            return
        if kind is FunctionalTensor or kind is FakeTensor:
            return guards.require("False", label)
        if is_constant(value):
            return guards.require_same(code, value, label)
        if id(value) in self._seen:
            return guards.require(f"{code} is {self._seen[id(value)][1]}", label)
        is_opaque = id(value) in self._opaque or _is_opaque(value)
        if issubclass(kind, tuple | list | dict | MethodType) and not is_opaque:
            variable = guards.let(code, label)  # An equal one will do.
            same = f"type({variable}) is {guards.constant(kind)}"
        else:
            variable = guards.constant(value)
            same = f"{code} is {variable} and type({variable}) is {guards.constant(kind)}"
        self._seen[id(value)] = value, variable
        if kind in (dict, collections.OrderedDict, list) and not value:
            return guards.require(f"{same} and not {variable}", label)
        guards.require(same, label)
        if issubclass(kind, Inlined):
            self._inlined(value.__wrapped__)
            self._pending.append((value.__wrapped__, f"{variable}.__wrapped__", label))
        elif not is_opaque:
            self._parts(value, variable, label)

    def _parts(self, value: Any, variable: str, label: str) -> None:
        guards, kind = self.guards, type(value)
        if kind is FunctionType:
            if vars(value).keys() - {"__wrapped__"}:  # They can be read without a call.
                self._namespace(value, f"vars({variable})", label)
            else:
                guards.require(f"len({variable}.__dict__) == {len(vars(value))}", label)
            return self._if_it_runs(value, lambda: self._function(value, variable, label))
        if issubclass(kind, type):
            self._classes(value.__mro__[1:])
        elif issubclass(kind, torch.Tensor):
            self.tensors[id(value)] = value
            form = guards.constant(_form(value))
            guards.require(f"{guards.call(_form, variable)} == {form}", label)
        elif kind is staticmethod or kind is classmethod:
            return self._pending.append((value.__func__, guards.constant(value.__func__), label))
        elif not issubclass(kind, ModuleType) and _is_more_than_attributes(kind):
            self._contents(value, variable, label)
        self._classes([kind])
        if kind is not MethodType:
            self._namespace(value, f"vars({variable})", label)

    def _classes(self, classes: Iterable[type]) -> None:
        for kind in classes:
            if id(kind) not in self._seen and not _is_opaque(kind):
                self._pending.append((kind, self.guards.constant(kind), kind.__name__))

    def _function(self, function: FunctionType, variable: str, label: str) -> None:
        code, guards = function.__code__, self.guards
        is_models = _owner_of_globals(function.__globals__) is CodeOwner.MODEL
        if is_models:
            # A loop kernel runs as a copy of its function, whose frame has other globals.
            self._add_globals(code, function.__globals__)
            guards.require(f"{variable}.__code__ is {guards.constant(code)}", label)
            for part in ("__defaults__", "__kwdefaults__"):
                defaults = getattr(function, part), f"{variable}.{part}"
                self._pending.append((*defaults, f"the defaults of {function.__name__}"))
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # It is empty.
                if is_models or callable(cell.cell_contents):  # A library's decorator.
                    self._cell(cell, name)
        self._namespace(function, f"vars({variable})", label)

    def _cell(self, cell: CellType, name: str) -> None:
        code = f"{self.guards.constant(cell)}.cell_contents"
        self._pending.append((cell.cell_contents, code, f"closure variable {name}"))
        self.cells[name].append(cell)

    def _inlined(self, function: Any) -> None:
        """A jitted function that has been compiled reads its globals without running."""
        if type(function) is not FunctionType:
            return
        space, codes = function.__globals__, [function.__code__]
        for code in codes:
            if (code, id(space)) not in self._noted and _owner_of_globals(space) is CodeOwner.MODEL:
                codes += [each for each in code.co_consts if type(each) is CodeType]
                self._start(code)
                self._add_globals(code, space)
                for name in mentions_of(code).globals:
                    self._inlined(space.get(name))

    def _contents(self, value: Any, variable: str, label: str) -> None:
        guards, held = self.guards, _held(value)
        found = guards.let(guards.call(_held, variable), label)
        is_registry = issubclass(type(value), set) and all(isinstance(each, type) for each in held)
        if len(held) > _LONGEST_LISTED and (is_registry or all(map(is_constant, held))):
            return guards.require(
                guards.call(_same_items, f"{found}, {guards.constant(held)}"), label
            )
        guards.require(f"len({found}) == {len(held)}", label)
        labels = _labels(value, len(held), label)
        self._pending += ((item, f"{found}[{k}]", labels[k]) for k, item in enumerate(held))
        if type(value) in (operator.attrgetter, operator.methodcaller):
            self._add_names(name for name in leaves(held) if type(name) is str)
        if _may_have_native_state(value, held):
            with contextlib.suppress(Exception):  # Pickling may raise anything.
                guards.require(f"{guards.call(_pickled, variable)} == {_pickled(value)}", label)

    def _namespace(self, value: Any, code: str, label: str) -> None:
        if id(value) in self._namespaces:
            return
        try:
            entries = {name: entry for name, entry in vars(value).items() if type(name) is str}
        except Exception as error:  # It has none, or its class makes them up.
            reraise_interruption(error)
            return
        is_library = issubclass(type(value), ModuleType) and (
            _owner_of_globals(entries) is not CodeOwner.MODEL
        )
        if is_library:
            entries = {
                name: entry
                for name, entry in entries.items()
                if name[0] != "_" and _may_be_replaced(entry)
            }
        space = _Namespace(self.guards.let(code, label), label, entries, is_library)
        self._namespaces[id(value)] = space
        self._follow(space, self._names & entries.keys())
        for name, entry in entries.items() if issubclass(type(value), type) else ():
            if name.startswith("__") and type(entry) is FunctionType:  # Python calls it unnamed.
                self._if_it_runs(entry, functools.partial(self._follow, space, [name]))
        for name in self._opening_names & entries.keys():
            self._open(entries[name])
        # Native code compares and prints a SimpleNamespace, by all of its attributes.
        if id(value) in self._opened or type(value) is SimpleNamespace:
            self._open(value)

    def _follow(self, space: _Namespace, names: Iterable[str]) -> None:
        for name in sorted(set(names) - space.guarded - _BOOKKEEPING):
            if _describes_code(name, space.entries[name]):
                continue
            space.guarded.add(name)
            entry = space.entries[name], f"{space.variable}[{name!r}]"
            self._pending.append((*entry, f"{space.label}.{name}"))

    def _open(self, value: Any) -> None:
        """What has not been reached is remembered by its id alone: it may hold traced tensors."""
        is_new = id(value) not in self._opened
        self._opened.add(id(value))
        space = self._namespaces.get(id(value))
        if space and not (space.is_librarys or space.is_open):
            space.is_open = True
            self._follow(space, (name for name in space.entries if not name.startswith("__")))
            kind = value if issubclass(type(value), type) else type(value)
            for base in kind.__mro__:
                self._open(base)
        elif is_new and type(value) in (tuple, list, dict) and id(value) not in self._opaque:
            for item in _held(value):
                self._open(item)


def _owner_of_globals(space: Mapping[str, Any]) -> CodeOwner:
    return owner_of(str(space.get("__name__")))


def _is_opaque(value: Any) -> bool:
    """Whether its identity says all."""
    kind = type(value)
    if value is torch.nn.Module:  # PyTorch's own tracers patch it.
        return True
    if issubclass(kind, type):
        # A class that is made at run time may name `abc` or `builtins` as its module.
        home = getattr(sys.modules.get(str(value.__module__)), "__dict__", {})
        is_made = value.__flags__ & _HEAP_TYPE and home.get(value.__name__) is not value
        return not is_made and owner_of(str(value.__module__)) is not CodeOwner.MODEL
    if kind is BuiltinFunctionType:
        return value.__self__ is None or issubclass(type(value.__self__), ModuleType | type)
    if issubclass(kind, torch.Tensor | torch.nn.Module):
        return False
    is_fixed = issubclass(kind, (io.IOBase, torch.dtype, torch.device, CodeType))
    return is_fixed or owner_of(str(kind.__module__)) is CodeOwner.TRACER


def _may_be_replaced(entry: Any) -> bool:
    """Of a library's globals: a function, a flag or a list such as `sys.argv`, but no cache."""
    return callable(entry) or type(entry) in (ModuleType, list, bool, int, float, str)


def _describes_code(name: str, entry: Any) -> bool:
    """As `__annotations__` and `__doc__` do."""
    return name.startswith("__") and not callable(entry)


def _is_more_than_attributes(kind: type) -> bool:
    pointers = (kind.__weakrefoffset__ > 0) + (kind.__dictoffset__ > 0)
    plain = object.__basicsize__ + pointers * struct.calcsize("P")
    return kind.__basicsize__ > plain or kind.__itemsize__ > 0


def _held(value: Any) -> Sequence[Any]:
    """What an object holds besides its attributes. No method of a subclass is called."""
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple(value)
    if issubclass(kind, dict):
        base = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        return (*base.__iter__(value), *base.values(value))
    if issubclass(kind, weakref.ref):
        return (weakref.ref.__call__(value),)
    if kind is contextvars.ContextVar:
        with contextlib.suppress(LookupError):
            return (value.get(),)
    if kind is np.ndarray:
        return tuple(value.flat) if value.dtype == object else ()
    attributes = vars(value) if kind.__dictoffset__ else kind
    return [each for each in gc.get_referents(value) if each is not attributes and each is not kind]


def _labels(value: Any, count: int, label: str) -> list[str]:
    if issubclass(type(value), dict):
        keys = _held(value)[: count // 2]
        form = "{0}.{1}" if label.endswith("._modules") else "{0}[{1!r}]"
        label = label.removesuffix("._modules")
        named = (form.format(label, key) if is_constant(key) else label for key in keys)
        return [*[label] * len(keys), *named]
    return [f"{label}[{k}]" if type(value) in (tuple, list) else label for k in range(count)]


def _may_have_native_state(value: Any, held: Sequence[Any]) -> bool:
    """As an array has, an iterator, or a random generator."""
    kind = type(value)
    if issubclass(kind, tuple | list | dict | set | frozenset) or callable(value):
        return False
    is_memory = kind.__module__.startswith("numpy") or issubclass(kind, _C_DATA)
    return not held or hasattr(kind, "__next__") or is_memory


def _pickled(value: Any) -> int:
    return hash(bytes(value) if isinstance(value, _C_DATA) else pickle.dumps(value))


def _same_items(now: Sequence[Any], before: Sequence[Any]) -> bool:
    if len(now) == len(before) and all(map(operator.is_, now, before)):
        return True
    return list(map(type, now)) == list(map(type, before)) and repr(now) == repr(before)


def _form(tensor: torch.Tensor) -> object:
    """The compiled code reads such a tensor's values at each call."""
    tensor = current(tensor)
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.requires_grad
