"""What traced code gets in place of NumPy's functions, `math` and a few builtins."""

from __future__ import annotations

import copy
import functools
import math
import operator
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from axloom.frontend.numpy.arrays.external import random_draw
from axloom.frontend.numpy.arrays.number import Number, computed, example_of, size_number
from axloom.frontend.numpy.arrays.tracer import Shaped, Tracer
from axloom.frontend.numpy.objects import known
from axloom.frontend.numpy.objects.bytecode import callee_around, loads_a_callee, next_attribute
from axloom.frontend.numpy.objects.proxy import Proxy, Super, subject_of
from axloom.frontend.numpy.trace import Trace
from axloom.frontend.recognition import INTRINSICS
from axloom.nesting import leaves

_FIXED_MODULES = ("numpy", "math", "operator", "itertools", "axloom")
_INTRINSICS = set(map(id, INTRINSICS.values()))


class Substitutes:
    def __init__(self, trace: Trace, stand_in: Callable[[Any, str, str], Any]) -> None:
        self._trace, self._stand_in = trace, stand_in
        replaced: dict[Any, Any] = {
            len: self._len,
            isinstance: _isinstance,
            hasattr: _hasattr,
            getattr: _getattr,
            callable: _callable,
            np.errstate: self._errstate,
        }
        replaced[math.prod] = lambda items, start=1: functools.reduce(operator.mul, items, start)
        replaced[INTRINSICS["jit"]] = lambda fn=None, /, **options: fn or (lambda inner: inner)
        replaced[INTRINSICS["kernel"]] = self._kernel
        replaced |= dict.fromkeys((copy.copy, copy.deepcopy), self._copy)
        for name, function in known.SUBSCRIPTED.items():
            replaced[getattr(np, name)] = _Subscripted(functools.partial(trace.call, function))
        self._made: dict[int, Any] = {id(real): new for real, new in replaced.items()}

    def of(self, real: Any) -> Any:
        """The substitute for a function or module of a known library, or None for anything else."""
        if id(real) not in self._made:
            if known.needs_no_stand_in(real):
                return real
            if known.is_numpy_function(real) or id(real) in _INTRINSICS:
                made: Any = functools.partial(self._trace.call, real)
            elif type(real) is BuiltinFunctionType and real.__self__ is math:
                made = self._on_numbers(real)
            elif type(real) is ModuleType and real.__name__.split(".")[0] in _FIXED_MODULES:
                made = _FixedModule(self, real)
            else:
                return None
            if callable(made):
                made.__name__ = real.__name__
            self._made[id(real)] = made
        return self._made[id(real)]

    def if_called(self, value: Any, frame: FrameType) -> Any:
        """Substitutes a class only where it is called by name. In `dtype=float` it stays itself."""
        if type(value) is np.ufunc and next_attribute(frame) == "reduce":
            return SimpleNamespace(reduce=functools.partial(self._reduce, value))
        if value is type and not loads_a_callee(frame):
            if (callee := callee_around(frame)) == "map":
                return _type
            if callee not in ("is", "isinstance", "issubclass"):
                self.refuse_type()
        if not issubclass(type(value), type) or not loads_a_callee(frame):
            return value
        if value is float or value is int:
            return self._on_numbers(value)
        if value is np.finfo or value is np.iinfo:
            return lambda dtype: value(example_of(dtype))
        if issubclass(value, np.generic):
            return functools.partial(self._trace.call, value)
        return {type: _type, super: _super, np.ndarray: self._ndarray}.get(value, value)

    def refuse_type(self) -> NoReturn:
        """Code that is given `type` may call it, and would then see the stand-ins' own classes."""
        self._trace.give_up("it passes `type` around as a value", "Call it by name, as type(x).")

    def random_draw(self, real: Any, variable: str, label: str) -> Callable[..., Any]:
        guards, kind = self._trace.guards, type(real.__self__)
        same = f"type({variable}.__self__) is {guards.constant(kind)}"
        guards.require(f"{same} and {variable}.__name__ == {real.__name__!r}", f"{label} changed")
        return lambda *args, **kwargs: random_draw(self._trace, real, variable, args, kwargs)

    def _on_numbers(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if function is int and not kwargs and [type(example_of(arg)) for arg in args] == [int]:
                return args[0]
            return function(*args, **kwargs) if kwargs else computed(self._trace, function, *args)

        return call

    def _reduce(self, ufunc: np.ufunc, /, array: Any, *args: Any, **kwargs: Any) -> Any:
        """NumPy does not dispatch on the items of a list, as in `np.maximum.reduce([a, b])`."""
        if type(array) in (list, tuple) and Tracer in map(type, leaves(array)):
            array = self._trace.call(np.array, array)
        return ufunc.reduce(array, *args, **kwargs)

    def _ndarray(self, shape: Any, dtype: Any = float, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return np.ndarray(shape, dtype, *args, **kwargs)
        return self._trace.call(np.empty, shape, dtype)

    def _kernel(self, fn: Any = None, /, **options: Any) -> Any:
        return self._kernel if fn is None else INTRINSICS["kernel"](fn).called_in(self._trace, fn)

    def _len(self, value: Any) -> Any:
        is_array = issubclass(type(value), Shaped) and value.extents
        return size_number(self._trace, value.extents[0]) if is_array else len(value)

    def _copy(self, value: Any) -> Any:
        if type(value) is not Tracer:
            self._trace.give_up("it copies an object", "Copy the arrays in it, with .copy().")
        return copy.copy(value)

    def _errstate(self, **settings: Any) -> Any:
        if known.acts_on_errors(settings.values()):
            way_out = "Check the result with np.isfinite instead."
            self._trace.give_up("kernels do not report floating-point errors", way_out)
        return np.errstate(**settings)


class _Subscripted:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


class _FixedModule:
    """A module such as `numpy`, whose functions are assumed never to be rebound, so need no
    guards."""

    def __init__(self, substitutes: Substitutes, module: ModuleType) -> None:
        vars(self).update(_substitutes=substitutes, _module=module, __name__=module.__name__)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ModuleType

    def __getattr__(self, name: str) -> Any:
        substitutes, real = self._substitutes, getattr(self._module, name)
        found = real if known.is_constant(real) else substitutes.of(real)
        if found is None and real is not None:
            code = f"{substitutes._trace.guards.constant(self._module)}.{name}"
            found = substitutes._stand_in(real, code, f"{self.__name__}.{name}")
        return substitutes.if_called(found, sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        way_out = "Do that outside the function."
        self._substitutes._trace.give_up(f"it changes {self.__name__}", way_out)


def _type(*args: Any) -> Any:
    if len(args) != 1 or type(args[0]) not in (Proxy, Tracer, Number):
        return type(*args)
    return subject_of(args[0]).kind() if type(args[0]) is Proxy else args[0].__class__


def _super(*args: Any) -> Super:
    if not args:
        frame = sys._getframe(1)
        args = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
    return Super(*args)


def _isinstance(value: Any, kinds: Any) -> bool:
    """Aliases such as `typing.Iterable` ask for `type(value)` and not its `__class__`."""
    if type(kinds) is tuple:
        return any(_isinstance(value, kind) for kind in kinds)
    if type(kinds).__module__ == "typing" and type(value) in (Tracer, Number, Proxy):
        return issubclass(value.__class__, kinds)
    return isinstance(value, kinds)


def _hasattr(value: Any, name: str) -> bool:
    return hasattr(value.__class__ if type(value) in (Tracer, Number) else value, name)


def _getattr(value: Any, name: str, *default: Any) -> Any:
    """`getattr`, but a stand-in shows only the attributes that the real value has."""
    if name == "__class__":
        return _type(value)
    if type(value) not in (Tracer, Number):
        return getattr(value, name, *default)
    if not _hasattr(value, name):
        return getattr(value.__class__, name, *default)
    if not hasattr(value, name):
        value.owner.give_up(f"it reads {name} of a traced value", "Do that outside the function.")
    return getattr(value, name)


def _callable(value: Any) -> bool:
    return callable(subject_of(value).real if type(value) is Proxy else value)
