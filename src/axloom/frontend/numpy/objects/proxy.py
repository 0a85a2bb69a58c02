"""The stand-in for any other object, class or module. Reads are guarded and writes are recorded."""

from __future__ import annotations

import abc
import inspect
import sys
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Protocol

from axloom.frontend.numpy.guards import GuardCode
from axloom.frontend.numpy.objects.bytecode import Handlers, loads_an_attribute
from axloom.frontend.numpy.trace import Trace

_MISSING = object()


class Captor(Protocol):
    """The part of `Capture` that a proxy uses to make stand-ins for what is reached through it."""

    trace: Trace
    guards: GuardCode
    handlers: Handlers
    if_called: Callable[..., Any]

    def value(self, real: Any, code: str, label: str) -> Any: ...

    def proxy(self, real: Any, variable: str, label: str, is_new: bool) -> Any: ...

    def lacks(self, variable: str, name: str, label: str) -> None: ...


class Subject(NamedTuple):
    """The real object behind a proxy."""

    capture: Captor
    real: Any
    variable: str
    label: str
    is_new: bool = False
    """Whether the traced code made it."""

    def refuse(self, action: str) -> NoReturn:
        self.capture.trace.give_up(
            f"it {action} {self.label}, which cannot be traced and may differ from call to call",
            "Do that outside the function, and pass the result in.",
        )

    def kind(self) -> Any:
        kind = type(self.real)
        return self.capture.value(kind, self.capture.guards.constant(kind), kind.__name__)

    def defines(self, name: str) -> bool:
        """Whether the object's class has a special method. If it does not, that is guarded here."""
        kind, guards = type(self.real), self.capture.guards
        if not hasattr(kind, name):
            absent = f"not hasattr({guards.constant(kind)}, {name!r})"
            guards.require(absent, f"{kind.__name__}.{name} changed")
        return hasattr(kind, name)

    def inherits(self, *names: str) -> bool:
        """Whether the object's class inherits these methods from `object`, which is then
        guarded."""
        kind, guards = type(self.real), self.capture.guards
        if any(getattr(kind, name) is not getattr(object, name) for name in names):
            return False
        for name in names:
            same = f"{guards.constant(kind)}.{name} is object.{name}"
            guards.require(same, f"{kind.__name__}.{name} changed")
        return True

    def from_class(self, kind: type, name: str) -> Any:
        """The traced copy of a method of `kind`, or None if that is not a Python function."""
        found = getattr(kind, name, None)
        if type(found) is not FunctionType:
            return None
        code = f"{self.capture.guards.constant(kind)}.{name}"
        return self.capture.value(found, code, f"{kind.__name__}.{name}")

    def attribute(self, proxy: Proxy, name: str) -> Any:
        real, kind, capture = self.real, type(self.real), self.capture
        label = f"{self.label}.{name}"
        static = inspect.getattr_static(real, name, _MISSING)
        if type(static) is property and not isinstance(real, type):
            code = f"{capture.guards.constant(kind)}.{name}.fget"
            return capture.value(static.fget, code, label)(proxy)
        hooks = [getattr(kind, "__getattribute__", None), getattr(type(static), "__get__", None)]
        hooks.append(getattr(kind, "__getattr__", None) if static is _MISSING else None)
        exposes_memory = name == "__dict__" or (name.startswith("__array") and hasattr(real, name))
        if exposes_memory or FunctionType in map(type, hooks):
            self.refuse(f"reads the attribute {name} of")
        if not hasattr(real, name):
            capture.lacks(self.variable, name, label)
        return capture.value(getattr(real, name), f"getattr({self.variable}, {name!r})", label)

    def instance(self, args: Any, kwargs: Any) -> Any:
        """Traces a call of this class. At run time the guard code makes an empty instance, whose
        attributes are stored after the kernels have run."""
        kind, guards = self.real, self.capture.guards
        is_plain = type(kind) in (type, abc.ABCMeta) and kind.__new__ is object.__new__
        initialise = self.from_class(kind, "__init__") if is_plain else None
        if initialise is None or hasattr(kind, "__del__"):
            self.refuse("calls")
        variable = guards.let(f"object.__new__({self.variable})  # {len(guards)}")
        proxy = self.capture.proxy(object.__new__(kind), variable, f"a new {kind.__name__}", True)
        initialise(proxy, *args, **kwargs)
        return proxy


class Proxy:
    """The proxy's own `__dict__` holds the attributes that the traced code has assigned."""

    __slots__ = ("__dict__", "_subject")

    def __init__(self, subject: Subject) -> None:
        object.__setattr__(self, "_subject", subject)

    def __getattribute__(self, name: str) -> Any:
        subject, frame = subject_of(self), sys._getframe(1)
        subject.capture.trace.require_open()
        if name == "__class__":
            # `isinstance` needs the real class, whose attributes the user's code must not reach.
            return subject.kind() if loads_an_attribute(frame) else type(subject.real)
        written = assignments(self)
        found = written[name] if name in written else subject.attribute(self, name)
        return subject.capture.if_called(found, frame)

    def __setattr__(self, name: str, value: Any) -> None:
        subject = subject_of(self)
        kind: Any = type(subject.real)
        static = inspect.getattr_static(kind, name, None)
        has_setter = hasattr(type(static), "__set__") and type(static) is not MemberDescriptorType
        is_plain = kind.__setattr__ in (object.__setattr__, SimpleNamespace.__setattr__)
        has_room = hasattr(subject.real, "__dict__") or type(static) is MemberDescriptorType
        if has_setter or not (is_plain and has_room) or isinstance(subject.real, type | ModuleType):
            subject.refuse(f"sets the attribute {name} of")
        assignments(self)[name] = value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        subject = subject_of(self)
        if isinstance(subject.real, type):
            return subject.instance(args, kwargs)
        method = subject.from_class(type(subject.real), "__call__") or subject.refuse("calls")
        return method(self, *args, **kwargs)

    def __bool__(self) -> bool:
        subject = subject_of(self)
        for name in ("__bool__", "__len__"):
            if subject.defines(name):
                return bool(_forwarded(name)(self))
        return True

    def __instancecheck__(self, value: Any) -> bool:
        return Proxy.__subclasscheck__(self, value.__class__)

    def __subclasscheck__(self, kind: Any) -> bool:
        subject = subject_of(self)
        if type(subject.real) not in (type, abc.ABCMeta):
            subject.refuse("asks for instances of")
        return issubclass(subject_of(kind).real if type(kind) is Proxy else kind, subject.real)


class Super:
    def __init__(self, after: Proxy, instance: Proxy) -> None:
        self._parts = subject_of(after).real, instance

    def __getattribute__(self, name: str) -> Any:
        after, instance = object.__getattribute__(self, "_parts")
        subject = subject_of(instance)
        bases = type(subject.real).__mro__
        guards = subject.capture.guards
        for base in bases[bases.index(after) + 1 :]:
            if name in vars(base):
                break
            absent = f"{name!r} not in {guards.constant(base)}.__dict__"
            guards.require(absent, f"{base.__name__}.{name} changed")
        else:
            raise AttributeError(f"'super' object has no attribute {name!r}")
        if (base, name) == (object, "__init__"):
            return lambda: None
        if type(vars(base)[name]) is not FunctionType:
            subject.refuse(f"reads the inherited {name} of")
        return MethodType(subject.from_class(base, name), instance)


def subject_of(proxy: Proxy) -> Subject:
    subject: Subject = object.__getattribute__(proxy, "_subject")
    return subject


def assignments(proxy: Proxy) -> dict[str, Any]:
    written: dict[str, Any] = object.__getattribute__(proxy, "__dict__")
    return written


def _forwarded(name: str) -> Callable[..., Any]:
    def method(self: Proxy, *args: Any, **kwargs: Any) -> Any:
        subject = subject_of(self)
        kind: Any = type(subject.real)
        if name == "__exit__" and args[1] is not None:
            subject.capture.handlers.note(args[1])
        if name in ("__eq__", "__ne__", "__hash__") and subject.inherits("__eq__", name):
            return getattr(object, name)(self, *args)
        if name[2:-2] in _OPTIONAL and not subject.defines(name):
            return NotImplemented
        return (subject.from_class(kind, name) or subject.refuse("uses"))(self, *args, **kwargs)

    return method


_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_OPTIONAL = [f"{way}{name}" for way in ("", "r", "i") for name in _ARITHMETIC.split()]
_OTHERS = """
    eq ne lt le gt ge hash neg pos abs invert len iter next reversed contains getitem setitem
    delitem delattr enter exit int float complex index round str repr format array
"""
for _name in (*_OPTIONAL, *_OTHERS.split()):
    setattr(Proxy, f"__{_name}__", _forwarded(f"__{_name}__"))
