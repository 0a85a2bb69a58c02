"""Makes stand-ins for all that a function can reach: arguments, globals, closures, attributes.

The trace never touches a real mutable object. It runs copies of functions on copies of containers
and proxies of objects, so every read is guarded and every write is recorded. Arrays become inputs
of the graph, wherever they were found.
"""

from __future__ import annotations

import builtins
import collections
import functools
import itertools
import math
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer, array_input
from axloom.frontend.numpy.guards import GuardCode
from axloom.frontend.numpy.objects import known
from axloom.frontend.numpy.objects.bytecode import Handlers
from axloom.frontend.numpy.objects.proxy import Proxy, Subject
from axloom.frontend.numpy.objects.substitutes import Substitutes
from axloom.frontend.numpy.trace import Trace, TracedGlobals
from axloom.ops import Unsupported

_LARGEST_TABLE = 256
"""A captured integer array of up to this many elements may be used in control flow or as a shape.
Its contents are then guarded."""
_MOST_COMPARED_PAIRWISE = 6
"""Of more objects than this, a set of their ids is quicker than `is not` for each pair."""
_NAMED_FLOATS = {id(each): each for each in (np.nan, np.inf, math.nan, math.inf)}
"""These floats get no stand-in, since code may test whether a number `is np.nan`."""


class Inlined:
    """A wrapper, such as a jitted function, whose inner function a trace inlines."""

    __wrapped__: Callable[..., Any]

    def stand_in(self, trace: Trace, variable: str, function: Callable[..., Any]) -> Any:
        """What traced code calls in its place, given the traced copy of `__wrapped__`."""
        return function


class Captured(NamedTuple):
    real: Any
    variable: str
    label: str
    stand_in: Any


class Capture:
    guards_type = GuardCode
    steering_arguments = False
    """Whether small integer arguments may be used in control flow, as captured arrays may."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self.guards = trace, trace.guards
        self.substitutes = Substitutes(trace, self.value)
        self.if_called = self.substitutes.if_called
        self.seen: dict[int, Captured] = {}
        """Every mutable object met so far, by the real object's id."""
        self.handlers = Handlers(trace, self.seen)
        self.containers: list[tuple[Captured, Any]] = []
        """Each list and dict, with what its copy held at first."""
        self._cells: dict[int, CellType] = {}
        self._filled: dict[int, str] = {}
        self._variables: list[tuple[str, CellType, Any]] = []
        """Each closure variable's name, its copied cell, and what that held at first."""
        self._globals: dict[int, _Globals] = {}

    def value(self, real: Any, code: str, label: str, is_argument: bool = False) -> Any:
        """The stand-in for `real`. `code` finds it at each call, and `label` names it to users."""
        guards, kind = self.guards, type(real)
        if kind in (Tracer, Number):
            real.owner.require_open()
        self.trace.limit_length()
        if real is type and label != "type":
            self.substitutes.refuse_type()
        change = f"{label} changed"
        variable = guards.let(code, change)
        if id(real) in self.seen:
            first = self.seen[id(real)]
            if first.variable != variable:
                change = f"{label} is no longer {first.label}"
                guards.require(f"{variable} is {first.variable}", change)
            return first.stand_in
        for space in known.open_namespaces(real):
            count = f"len({guards.constant(space)}.__dict__) == {len(vars(space))}"
            guards.require(count, f"{label}: its class gained an attribute")
        if known.is_constant(real) and not known.may_vary(real):
            guards.require_same(variable, real, change)
            return real
        if (substitute := self.substitutes.of(real)) is not None:
            guards.require_identical(variable, real, change)
            return substitute
        guards.require_identical(f"type({variable})", kind, f"{label}: its type changed")
        if known.may_vary(real):
            return self._number(real, variable, label, is_argument)
        if isinstance(real, np.ndarray):
            return self._array(real, variable, label, is_argument)
        if kind in (tuple, list) or known.is_plain_named_tuple(kind):
            return self._sequence(real, variable, label, is_argument)
        if kind in (dict, collections.OrderedDict) and all(map(known.is_key, real)):
            return self._mapping(real, variable, label, is_argument)
        if kind is FunctionType:
            return self._function(real, variable, label)
        return self._other(real, variable, label)

    def lacks(self, variable: str, name: str, label: str) -> None:
        """Guards that an object still lacks an attribute that the traced code asked for."""
        self.guards.require(f"not hasattr({variable}, {name!r})", f"{label} changed")

    def require_distinct(self) -> None:
        """Guards that distinct objects stay distinct: the code may compare them, or write one."""
        groups = collections.defaultdict(list)
        for found in self.seen.values():
            kind = type(found.real)
            if not isinstance(found.real, type | ModuleType):
                groups[found.real.__code__ if kind is FunctionType else kind].append(found.variable)
        for variables in groups.values():
            change = "two objects that were distinct are now one"
            if len(variables) <= _MOST_COMPARED_PAIRWISE:
                for pair in itertools.combinations(variables, 2):
                    self.guards.require(" is not ".join(pair), change)
            else:
                identities = ", ".join(f"id({variable})" for variable in variables)
                self.guards.require(f"len({{{identities}}}) == {len(variables)}", change)

    def refuse_rebinding(self) -> None:
        names = [name for space in self._globals.values() for name in space.rebound()]
        names += [name for name, cell, first in self._variables if _contents(cell) is not first]
        if names:
            way_out = "Return the new value, and assign it outside the function."
            self.trace.give_up(f"it assigns to {names[0]}, which lies outside it", way_out)

    def release(self) -> None:
        """Drops the caller's arrays. This object is in a reference cycle, so it is freed late."""
        self.handlers.stop()
        self.seen.clear()
        self.containers.clear()

    def _remember(self, real: Any, variable: str, label: str, stand_in: Any) -> Captured:
        self.seen[id(real)] = Captured(real, variable, label, stand_in)
        return self.seen[id(real)]

    def _number(self, real: Any, variable: str, label: str, is_argument: bool) -> Any:
        """A float argument is expected to vary. Any other number is constant until it changes."""
        guards, expects_change = self.guards, is_argument and isinstance(real, float | np.floating)
        if id(real) in _NAMED_FLOATS:
            guards.require_identical(variable, real, f"{label} changed")
            return real
        if type(real) is float:
            others = (f"{variable} is not {guards.constant(x)}" for x in _NAMED_FLOATS.values())
            guards.require(" and ".join(others), f"{label} changed to np.nan or np.inf")
        if not (expects_change or self.trace.history.varies(label, real, type(real))):
            guards.require_same(variable, real, f"{label} changed")
            return real
        index = self.trace.sizes.symbolic(variable, real) if type(real) is int else None
        return Number(self.trace, real, variable, label, index)

    def _array(self, real: Any, variable: str, label: str, is_argument: bool) -> Tracer:
        def fix() -> Any:
            change = f"the contents of {label} changed"
            self.guards.require(f"{variable}.tobytes() == {real.tobytes()!r}", change)
            self.guards.require(f"{variable}.shape == {real.shape}", change)
            return np.array(real)

        may_steer = self.steering_arguments or not is_argument
        is_table = may_steer and real.dtype.kind in "biu" and real.size <= _LARGEST_TABLE
        try:
            if type(real) not in (np.ndarray, np.memmap):
                raise Unsupported(f"it is a {type(real).__name__}, whose operations differ")
            tracer = array_input(self.trace, real, variable, label, fix if is_table else None)
        except Unsupported as problem:
            way_out = "Pass a plain array of booleans, integers or floats."
            self.trace.give_up(f"{label} cannot be compiled: {problem}", way_out)
        tracer.memory.caller, tracer.is_writable = variable, real.flags.writeable
        tracer.memory.label = label
        self._remember(real, variable, label, tracer)
        return tracer

    def _sequence(self, real: Any, variable: str, label: str, is_argument: bool) -> Any:
        self.guards.require(f"len({variable}) == {len(real)}", f"{label}: its length changed")
        items: list[Any] = []
        found = self._remember(real, variable, label, items) if type(real) is list else None
        for k, item in enumerate(real):
            items.append(self.value(item, f"{variable}[{k}]", f"{label}[{k}]", is_argument))
        if found is None:
            return tuple.__new__(type(real), items)
        self.containers.append((found, items.copy()))
        return items

    def _mapping(self, real: Any, variable: str, label: str, is_argument: bool) -> Any:
        keys, change = tuple(real), f"{label}: its keys changed"
        if not keys:
            self.guards.require(f"not {variable}", change)
        elif all(type(key) is str for key in keys):
            self.guards.require(f"tuple({variable}) == {keys!r}", change)
        else:
            self.guards.require_same(self.guards.let(f"tuple({variable})"), keys, change)
        items = type(real)()
        found = self._remember(real, variable, label, items)
        for key, item in real.items():
            code = f"{variable}[{self.guards.constant(key)}]"
            items[key] = self.value(item, code, f"{label}[{key!r}]", is_argument)
        self.containers.append((found, items.copy()))
        return items

    def _function(self, real: FunctionType, variable: str, label: str) -> FunctionType:
        """A copy of a function, with traced globals and closure. The code and the closure's values
        are guarded, not the function itself, so a closure made anew for each call is not
        retraced."""
        guards, code = self.guards, real.__code__
        self.handlers.watch(code)
        parts = {"__code__": code, "__globals__": real.__globals__}
        parts |= {name: None for name in _FUNCTION_PARTS if getattr(real, name) is None}
        same = (f"{variable}.{name} is {guards.constant(part)}" for name, part in parts.items())
        guards.require(" and ".join(same), f"{label} changed")
        if id(real.__globals__) not in self._globals:
            self._globals[id(real.__globals__)] = _Globals(self, real)
        closure = real.__closure__ or ()
        cells = tuple(self._cells.setdefault(id(cell), CellType()) for cell in closure)
        copy = FunctionType(code, self._globals[id(real.__globals__)], real.__name__, None, cells)
        self._remember(real, variable, label, copy)
        for number, name in enumerate(code.co_freevars):
            self._fill(cells[number], closure[number], f"{variable}.__closure__[{number}]", name)
        for name, noun in _FUNCTION_PARTS.items():
            if name not in parts:
                part, owner = getattr(real, name), f"{noun} of {real.__name__}"
                setattr(copy, name, self.value(part, f"{variable}.{name}", owner))
        return copy

    def _fill(self, copy: CellType, real: CellType, code: str, name: str) -> None:
        """Fills the copy of a closure cell, once: closures that share a cell share its copy."""
        label = f"closure variable {name}"
        if id(copy) in self._filled:
            self.guards.require(f"{code} is {self._filled[id(copy)]}", f"{label} changed")
            return
        self._filled[id(copy)] = code
        if (contents := _contents(real)) is not _EMPTY:
            copy.cell_contents = self.value(contents, f"{code}.cell_contents", label)
        self._variables.append((name, copy, _contents(copy)))

    def _other(self, real: Any, variable: str, label: str) -> Any:
        def part(name: str) -> Any:
            return self.value(getattr(real, name), f"{variable}.{name}", f"{label}.{name}")

        if isinstance(real, Inlined):
            return real.stand_in(self.trace, variable, part("__wrapped__"))
        if known.is_random_draw(real):
            return self.substitutes.random_draw(real, variable, label)
        if type(real) is MethodType:
            return MethodType(part("__func__"), part("__self__"))
        if type(real) is functools.partial:
            return functools.partial(part("func"), *part("args"), **part("keywords"))
        if type(real) is slice:
            return slice(part("start"), part("stop"), part("step"))
        if isinstance(real, type | ModuleType):
            self.guards.require_identical(variable, real, f"{label} changed")
        return self.proxy(real, variable, label)

    def proxy(self, real: Any, variable: str, label: str, is_new: bool = False) -> Any:
        stand_in = Proxy(Subject(self, real, variable, label, is_new))
        return self._remember(real, variable, label, stand_in).stand_in


_FUNCTION_PARTS = {
    "__defaults__": "the defaults",
    "__kwdefaults__": "the defaults",
    "__dict__": "the attributes",
}
_EMPTY = object()


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


class _Globals(TracedGlobals):
    """Makes stand-ins on lookup without storing them, so any stored key was assigned by the
    code."""

    def __init__(self, capture: Capture, function: FunctionType) -> None:
        self._capture, self._real = capture, function.__globals__
        self._given: dict[str, Any] = {}
        self["__name__"] = self._real.get("__name__")
        self["__builtins__"] = {"__import__": self._import}

    def __missing__(self, name: str) -> Any:
        if name not in self._given:
            self._given[name] = self._find(name)
        return self._capture.if_called(self._given[name], sys._getframe(1))

    def rebound(self) -> list[str]:
        """The globals that the code has assigned. `x += 1` on an array rebinds nothing."""
        own = self.keys() - {"__name__", "__builtins__", "__warningregistry__"}
        return sorted(name for name in own if self[name] is not self._given.get(name, _EMPTY))

    def _find(self, name: str) -> Any:
        guards, label = self._capture.guards, f"global {name}"
        space = guards.constant(self._real)
        if name in self._real:
            return self._capture.value(self._real[name], f"{space}[{name!r}]", label)
        guards.require(f"{name!r} not in {space}", f"{label} changed")
        code = f"{guards.constant(vars(builtins))}[{name!r}]"
        return self._capture.value(vars(builtins)[name], code, name)

    def _import(self, name: str, _: Any, local: Any, fromlist: Any, level: int) -> Any:
        module = __import__(name, self._real, None, fromlist, level)
        return self._capture.value(module, self._capture.guards.constant(module), module.__name__)
