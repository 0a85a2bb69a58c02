"""Guards on everything that traced code can have read, generated as those of `jit` are.

Python cannot report a read. But every read follows a path from the model, an argument or a global,
by names that the running code mentions. So the snapshot grows along those names before the code
that mentions them starts. It needs no list of settings: an object is guarded by its identity, its
class, its attributes, and whatever else the garbage collector or the pickler finds in it.

Labels name values in messages. A `code` string is a Python expression by which guards find a value.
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
    GetSetDescriptorType,
    MemberDescriptorType,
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
from axloom.frontend.torch.sharding.mentions import CodeOwner, mentions_of, owner_of
from axloom.frontend.torch.sharding.state import current
from axloom.frontend.torch.sharding.witness import versions_follow_attributes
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
"""Attributes that need no guard, because others determine them."""
_OPAQUE = sys.modules, random.random.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
"""Draws from the two global generators are refused, so their states do not matter."""
_C_DATA: Any = ctypes.Array.__base__
"""The base of all `ctypes` objects, such as the one inside a `multiprocessing.Value`."""
_HEAP_TYPE = 1 << 9
_LONGEST_LISTED = 32
"""A container with more constants than this gets one guard for all of them."""
_LONGEST_COMPARED = 128
"""A larger namespace, such as a module, is searched for new names only if its size changed."""


@dataclass
class _Namespace:
    """An object's attributes."""

    variable: str
    label: str
    entries: dict[str, Any]
    """The attributes' values when the object was reached."""
    is_librarys: bool
    """Whether the object is a library's module. Then only what users tend to replace is guarded."""
    is_open: bool = False
    """Whether code reads it by computed names, so that every attribute is guarded."""
    guarded: set[str] = field(default_factory=set)


class Snapshot:
    def __init__(self, unguarded: Iterable[object] = ()) -> None:
        self.guards = GuardCode()
        self.has_tensors = False
        """Whether a real tensor has been reached."""
        self.cells: dict[str, list[CellType]] = collections.defaultdict(list)
        """The closure variables that have been reached."""
        self.probes: list[Callable[[], Any]] | None = [] if versions_follow_attributes() else None
        """All that the guards read and a `Witness` would not see. None if none can be made."""
        self._unguarded = set(map(id, unguarded))
        self._opaque = set(map(id, _OPAQUE))
        self._names: set[str] = set(_READ_BY_PYTORCH)
        self._opening_names: set[str] = set()
        self._opened: set[int] = set()
        self._seen: dict[int, tuple[Any, str]] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._started: set[CodeType] = set()
        self._waiting: dict[CodeType, list[Callable[[], None]]] = collections.defaultdict(list)
        """Guards to add when each code object first runs."""
        self._noted: set[tuple[CodeType, int]] = set()
        self._pending: collections.deque[tuple[Any, str, str]] = collections.deque()

    def add(self, value: object, label: str, code: str = "") -> None:
        """Guard a value and, breadth first, all that it leads to. Without `code`, it is a root."""
        self._pending.append((value, code or self.guards.constant(value), label))
        if len(self._pending) == 1:  # Otherwise an outer call is working through the queue.
            with torch._C.DisableTorchFunction():
                try:
                    while self._pending:
                        self._visit(*self._pending[0])
                        self._pending.popleft()
                finally:
                    self._pending.clear()

    def add_cell(self, cell: CellType, name: str) -> None:
        self.cells[name].append(cell)
        code = f"{self.guards.constant(cell)}.cell_contents"
        self.add(cell.cell_contents, f"closure variable {name}", code)

    def add_names(self, names: Iterable[str]) -> None:
        """Guard the attributes that have these names, on every object reached now or later."""
        if new := set(names) - self._names:
            self._names |= new
            for space in list(self._namespaces.values()):
                if not new.isdisjoint(space.entries):
                    self._follow(space, new & space.entries.keys())

    def add_code(self, code: CodeType, space: dict[str, Any] | None) -> None:
        """Guard what `code` can read. `space` holds its globals, unless those do not matter."""
        self._started.add(code)
        self.add_names(mentions_of(code).lines)
        for action in self._waiting.pop(code, ()):
            action()
        if space is not None:
            self._add_globals(code, space)

    def open(self, values: Iterable[object], names: Iterable[str] = ()) -> None:
        """Guard every attribute of these values, and of any value that is stored under `names`."""
        if new := set(names) - self._opening_names:
            self._opening_names |= new
            for space in list(self._namespaces.values()):
                for name in new & space.entries.keys():
                    self._open(space.entries[name])
        for value in values:
            self._open(value)

    def probe(self, function: Callable[..., Any], *args: Any) -> None:
        if self.probes is not None:
            self.probes.append(functools.partial(function, *args))

    def has(self, value: object) -> bool:
        return id(value) in self._seen

    def finish(self) -> GuardCode:
        """Add guards against new attributes that the code might read, and return all the guards."""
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
        self._waiting.clear()  # Break the cycle, so that traced tensors are freed at once.
        return guards

    def _if_it_runs(self, function: FunctionType, action: Callable[[], None]) -> None:
        is_watched = _owner_of_globals(function.__globals__) is CodeOwner.MODEL
        if is_watched and function.__code__ not in self._started:
            self._waiting[function.__code__].append(action)
        else:
            action()

    def _add_globals(self, code: CodeType, space: dict[str, Any]) -> None:
        if (code, id(space)) in self._noted:
            return
        self._noted.add((code, id(space)))
        variable, mentions = self.guards.constant(space), mentions_of(code)
        names = mentions.globals
        if not names.isdisjoint(("globals", "eval")):
            names |= {name for name in space if not name.startswith("__")}
        for name in sorted(names):
            if name in space:
                self.add(value := space[name], f"global {name}", f"{variable}[{name!r}]")
                if mentions.computes_names:
                    self._open(value)
                continue
            self.guards.require(f"{name!r} not in {variable}", f"global {name}")
            # Python's own builtins are trusted, but not those that a program has added.
            added = vars(builtins)
            if name in added and getattr(added[name], "__module__", None) != "builtins":
                self.add(added[name], name, f"{self.guards.constant(added)}[{name!r}]")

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
            variable = guards.let(code, label)  # A container is guarded by contents, not identity.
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
            self.add(value.__wrapped__, label, f"{variable}.__wrapped__")
            self.probe(_identities, lambda: [value.__wrapped__])
        elif not is_opaque:
            self._parts(value, variable, label)

    def _parts(self, value: Any, variable: str, label: str) -> None:
        guards, kind = self.guards, type(value)
        if kind is FunctionType:
            if vars(value).keys() - {"__wrapped__"}:  # Code can read these without calling it.
                self.add_attributes(value, f"vars({variable})", label)
            else:
                table = guards.let(f"vars({variable})", label)
                guards.require(f"len({table}) == {len(vars(value))}", label)
            return self._if_it_runs(value, lambda: self._function(value, variable, label))
        if issubclass(kind, type):
            self._classes(value.__mro__[1:])
        elif issubclass(kind, torch.Tensor):
            self.has_tensors = True
            self.probe(lambda: (type(value), id(vars(value)), _form(value)))
            form = guards.constant(_form(value))
            guards.require(f"{guards.call(_form, variable)} == {form}", label)
        elif kind is staticmethod or kind is classmethod:
            return self.add(value.__func__, label)
        elif not issubclass(kind, ModuleType) and _is_more_than_attributes(kind):
            self._contents(value, variable, label)
        self._classes([kind])
        if kind is not MethodType:
            self.add_attributes(value, f"vars({variable})", label)

    def _classes(self, classes: Iterable[type]) -> None:
        for kind in classes:
            if id(kind) not in self._seen and not _is_opaque(kind):
                self.add(kind, kind.__name__)

    def _function(self, function: FunctionType, variable: str, label: str) -> None:
        code, guards = function.__code__, self.guards
        is_models = _owner_of_globals(function.__globals__) is CodeOwner.MODEL
        if is_models:
            # A loop kernel runs as a copy of its function, whose frame has other globals.
            self._add_globals(code, function.__globals__)
            guards.require(f"{variable}.__code__ is {guards.constant(code)}", label)
            for part in ("__defaults__", "__kwdefaults__"):
                defaults = f"the defaults of {function.__name__}"
                self.add(getattr(function, part), defaults, f"{variable}.{part}")
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is empty.
                # A library's closure matters only as a decorator of another function.
                if is_models or callable(cell.cell_contents):
                    self.add_cell(cell, name)
        self.add_attributes(function, f"vars({variable})", label)

    def _inlined(self, function: Any) -> None:
        """Once compiled, a jitted function depends on its globals without its code ever running."""
        if type(function) is not FunctionType:
            return
        space, codes = function.__globals__, [function.__code__]
        for code in codes:
            if (code, id(space)) not in self._noted and _owner_of_globals(space) is CodeOwner.MODEL:
                codes += [each for each in code.co_consts if type(each) is CodeType]
                self.add_code(code, space)
                for name in mentions_of(code).globals:
                    self._inlined(space.get(name))

    def _contents(self, value: Any, variable: str, label: str) -> None:
        guards, held = self.guards, _held(value)
        found = guards.let(guards.call(_held, variable), label)
        if issubclass(type(value), weakref.ref | contextvars.ContextVar | np.ndarray):
            self.probe(_identities, functools.partial(_held, value))
        is_registry = issubclass(type(value), set) and all(isinstance(each, type) for each in held)
        if len(held) > _LONGEST_LISTED and (is_registry or all(map(is_constant, held))):
            return guards.require(
                guards.call(_same_items, f"{found}, {guards.constant(held)}"), label
            )
        guards.require(f"len({found}) == {len(held)}", label)
        for k, (item, its_label) in enumerate(zip(held, _labels(value, held, label))):
            self.add(item, its_label, f"{found}[{k}]")
        if type(value) in (operator.attrgetter, operator.methodcaller):
            self.add_names(name for name in leaves(held) if type(name) is str)
        if _may_have_native_state(value, held):
            with contextlib.suppress(Exception):  # Pickling may raise anything.
                guards.require(f"{guards.call(_pickled, variable)} == {_pickled(value)}", label)
                self.probe(_pickled, value)

    def add_attributes(self, value: Any, code: str, label: str) -> None:
        """Guard an object's attributes, but not its identity. `code` finds its `__dict__`."""
        if id(value) in self._namespaces:
            return
        try:
            entries = {name: entry for name, entry in vars(value).items() if type(name) is str}
        except Exception as error:  # The object has no attributes, or its class computes them.
            reraise_interruption(error)
            return
        if not issubclass(type(value), type) and not _has_own_table(value):
            self.probes = None
        is_library = issubclass(type(value), ModuleType) and (
            _owner_of_globals(entries) is not CodeOwner.MODEL
        )
        if is_library:  # Keep functions, flags and lists such as `sys.argv`, but not caches.
            plain = ModuleType, list, bool, int, float, str
            public = ((name, entry) for name, entry in entries.items() if name[0] != "_")
            entries = {name: v for name, v in public if callable(v) or type(v) in plain}
        space = _Namespace(self.guards.let(code, label), label, entries, is_library)
        self._namespaces[id(value)] = space
        self._follow(space, self._names & entries.keys())
        for name, entry in entries.items() if issubclass(type(value), type) else ():
            if name.startswith("__") and type(entry) is FunctionType:  # Python calls it implicitly.
                self._if_it_runs(entry, functools.partial(self._follow, space, [name]))
        for name in self._opening_names & entries.keys():
            self._open(entries[name])
        # Native code compares and prints a SimpleNamespace, by all of its attributes.
        if id(value) in self._opened or type(value) is SimpleNamespace:
            self._open(value)

    def _follow(self, space: _Namespace, names: Iterable[str]) -> None:
        for name in sorted(set(names) - space.guarded - _BOOKKEEPING):
            entry = space.entries[name]
            if callable(entry) or not name.startswith("__"):  # Not `__doc__` and the like.
                space.guarded.add(name)
                self.add(entry, f"{space.label}.{name}", f"{space.variable}[{name!r}]")

    def _open(self, value: Any) -> None:
        """A value not yet reached is remembered only by its id, as it may hold traced tensors."""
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
    """Whether the value is guarded by its identity alone."""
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


def _is_more_than_attributes(kind: type) -> bool:
    """Whether instances have slots or native fields, judging by their size."""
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


def _identities(items: Callable[[], Sequence[Any]]) -> list[int]:
    """The guards keep these objects alive, so no others can get their ids."""
    return list(map(id, items()))


def _has_own_table(value: Any) -> bool:
    """False if the object's class computes its `__dict__`."""
    tables = (vars(base).get("__dict__") for base in type(value).__mro__)
    found = next(filter(None, tables), None)
    return type(found) in (GetSetDescriptorType, MemberDescriptorType, type(None))


def _labels(value: Any, held: Sequence[Any], label: str) -> list[str]:
    if issubclass(type(value), dict):
        keys = held[: len(held) // 2]
        form = "{0}.{1}" if label.endswith("._modules") else "{0}[{1!r}]"
        label = label.removesuffix("._modules")
        named = (form.format(label, key) if is_constant(key) else label for key in keys)
        return [*[label] * len(keys), *named]
    return [f"{label}[{k}]" if type(value) in (tuple, list) else label for k in range(len(held))]


def _may_have_native_state(value: Any, held: Sequence[Any]) -> bool:
    """Whether it may be like an array, an iterator or a random generator."""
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
    """A tensor's values need no guard, since the compiled code reads them at each call."""
    tensor = current(tensor)
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.dtype, tensor.requires_grad
