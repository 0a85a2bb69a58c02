"""Graphs, compiled programs and other plain data as JSON, for the cache and for reproducers.

An encoding is a table with one row for each object, children first. `[n]` refers to row n, so
objects that are shared, and compared by identity, are still shared after decoding:

    x[i, i]   =>   0: ["axloom.ir.expr:Tensor", "x", ["tuple", 4, 4], ...]
                   1: ["axloom.ir.index:Var", "i", 4]
                   2: ["axloom.ir.expr:Read", [0], ["tuple", [1], [1]]]

The same construction gives the same text in every process, so the text can be a cache key. It
names this version's classes, and is not validated: exported files have a format of their own.
"""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import importlib
import json
import math
import struct
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from axloom.ir.expr import Expr, Tensor
from axloom.ir.index import Sum, Symbolic, from_terms

_LONGEST_INLINE_STRING = 40
_DEEPEST_RECURSION = 60
_NESTABLE = Expr, Symbolic, Tensor
"""These may nest to any depth, and never contain themselves."""


class Unstorable(Exception):
    """A value is not plain data, or an encoding was not made by this version."""


class _Kind(NamedTuple):
    name: str
    parts: Callable[[Any], Iterable[Any]]
    """The arguments with which `make` builds the value again."""
    make: Callable[..., Any]
    has_identity: bool = False
    """If not, equal values share a row."""


_KINDS: dict[type, _Kind] = {}
_MAKERS: dict[str, Callable[..., Any]] = {}
_REGISTERED: dict[type, _Kind] = {}


def register(
    kind: type, name: str, to_data: Callable[[Any], Any], from_data: Callable[[Any], Any]
) -> None:
    """Teach the codec a framework's type and its subclasses. `to_data` may raise `Unstorable`."""
    _REGISTERED[kind] = _Kind(name, lambda value: [to_data(value)], from_data)
    _MAKERS[name] = from_data


def encode(value: Any, given: Sequence[object] = ()) -> Any:
    """Lists, strings and numbers. An object in `given` is written as its position there."""
    encoder = Encoder(given)
    root = encoder.add(value)
    return [len(given), encoder.rows, root]


def decode(data: Any, given: Sequence[object] = ()) -> Any:
    """The encoded value, with these objects in the places of those that `encode` was given."""
    count, rows, root = data
    if count != len(given):
        raise Unstorable(f"the encoding needs {count} objects, but {len(given)} were given")
    objects = list(given)

    def built(item: list[Any]) -> Any:
        name, *parts = item
        if type(name) is int:
            return objects[name]
        make = _MAKERS.get(name) or _maker(name)
        return make(*[built(part) if type(part) is list else part for part in parts])

    for row in rows:
        objects.append(built(row))
    return built(root) if type(root) is list else root


def dumps(value: Any, given: Sequence[object] = ()) -> bytes:
    return json.dumps(encode(value, given), separators=(",", ":"), check_circular=False).encode()


def loads(text: bytes | str, given: Sequence[object] = ()) -> Any:
    return decode(json.loads(text), given)


class Encoder:
    def __init__(self, given: Sequence[object] = ()) -> None:
        self.rows: list[list[Any]] = []
        self.objects = list(given)
        """Every object seen. Holding them keeps their ids from being reused."""
        self._by_id = {id(each): [number] for number, each in enumerate(given)}
        self._by_text: dict[str, list[int]] = {}
        self._first_row = len(given)

    def add(self, value: Any, depth: int = 0) -> Any:
        """A scalar, a container written in place, or a reference to a row."""
        kind = type(value)
        if (kind is int and value.bit_length() <= 64) or kind is bool or value is None:
            return value
        if reference := self._by_id.get(id(value)):
            return reference
        if kind is tuple:
            return ["tuple", *[self.add(item, depth) for item in value]]
        if kind is str and len(value) <= _LONGEST_INLINE_STRING:
            return value
        if kind is float and math.isfinite(value):
            return value
        if depth > _DEEPEST_RECURSION and isinstance(value, _NESTABLE):
            return self._add_without_recursion(value)
        return self._add_row(value, depth + 1)

    def _add_without_recursion(self, root: object) -> list[int]:
        pending = [root]
        while pending:
            kind = type(pending[-1])
            inner = _nestable_in((_KINDS.get(kind) or _kind_of(kind)).parts(pending[-1]))
            if missing := [each for each in inner if id(each) not in self._by_id]:
                pending += reversed(missing)
            else:
                self.add(pending.pop())
        return self._by_id[id(root)]

    def _add_row(self, value: Any, depth: int) -> list[int]:
        if depth > 2 * _DEEPEST_RECURSION:
            raise Unstorable(f"a {type(value).__name__} is nested too deeply, or contains itself")
        name, parts, _, has_identity = _KINDS.get(type(value)) or _kind_of(type(value))
        items = [value] if type(value) is str else [self.add(p, depth) for p in parts(value)]
        if isinstance(value, set | frozenset):
            items.sort(key=repr)
        row, reference = [name, *items], [self._first_row + len(self.rows)]
        # Rows are compared as text, since 1, 1.0 and True are equal as values.
        found = reference if has_identity else self._by_text.setdefault(repr(row), reference)
        if found is reference:
            self.rows.append(row)
        self.objects.append(value)
        self._by_id[id(value)] = found
        return found


def _nestable_in(parts: Iterable[Any]) -> Iterator[object]:
    for part in parts:
        if type(part) is tuple:
            yield from _nestable_in(part)
        elif isinstance(part, _NESTABLE):
            yield part


def _kind_of(kind: type) -> _Kind:
    """For a registered type, or for one of axloom's own enums, named tuples and dataclasses."""
    name = f"{kind.__module__}:{kind.__qualname__}"
    if found := next((_REGISTERED[base] for base in kind.__mro__ if base in _REGISTERED), None):
        made = found
    elif not name.startswith("axloom.") or "<locals>" in name:
        raise Unstorable(f"a {kind.__name__} is not plain data")
    elif issubclass(kind, enum.Enum):
        made = _Kind(name, lambda member: [member.name], kind.__getitem__)
    elif issubclass(kind, tuple) and hasattr(kind, "_fields"):
        made = _Kind(name, tuple, kind)
    elif dataclasses.is_dataclass(kind) and (settings := vars(kind).get("__dataclass_params__")):
        fields = dataclasses.fields(kind)
        if not settings.frozen or not all(each.init and not each.kw_only for each in fields):
            raise Unstorable(f"a {kind.__name__} must be frozen, with only positional fields")
        names = [each.name for each in fields]
        made = _Kind(name, lambda value: [getattr(value, n) for n in names], kind, not settings.eq)
    else:
        raise Unstorable(f"a {kind.__name__} is not plain data")
    _KINDS[kind] = made
    return made


def _maker(name: str) -> Callable[..., Any]:
    return _MAKERS.setdefault(name, _kind_of(_named(name)).make)


def _named(name: str) -> Any:
    module, _, path = name.partition(":")
    if not module.startswith("axloom."):
        raise Unstorable(f"{name} is neither axloom's nor registered")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def _function_name(function: Any) -> list[str]:
    name = f"{function.__module__}:{function.__qualname__}"
    if "<" in name or _named(name) is not function:
        raise Unstorable(f"{name} is a closure, or cannot be found by its name")
    return [name]


def _sum(terms: Any) -> Any:
    """Terms are ordered by the age of their atoms, which decoding changes."""
    return from_terms((tuple(sorted(atoms, key=lambda a: a.serial)), n) for atoms, n in terms)


def _dtype_name(dtype: np.dtype[Any]) -> str:
    if dtype.kind not in "biufc":
        raise Unstorable(f"the dtype {dtype} is not numeric")
    return dtype.str


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], order: Any, contents: bytes) -> Any:
    return np.frombuffer(contents, dtype).reshape(shape, order=order).copy(order)


def _array_parts(array: Any) -> tuple[Any, ...]:
    return array.dtype, array.shape, "F" if np.isfortran(array) else "C", array.tobytes("A")


def _define(kind: type, parts: Any, make: Any = None, has_identity: bool = False) -> None:
    """`parts` is a function, or the names of attributes."""
    own = kind.__module__.startswith("axloom.")
    name = f"{kind.__module__}:{kind.__name__}" if own else kind.__name__
    get = parts if callable(parts) else lambda value: [getattr(value, n) for n in parts.split()]
    _KINDS[kind] = _Kind(name, get, make or kind, has_identity)
    _MAKERS[name] = make or kind


_define(tuple, iter, lambda *items: items)
_define(list, iter, lambda *items: list(items), has_identity=True)
_define(dict, dict.items, lambda *pairs: dict(pairs), has_identity=True)
_define(set, iter, lambda *items: set(items), has_identity=True)
_define(frozenset, iter, lambda *items: frozenset(items))
_define(str, iter)
# Python refuses to write very large integers in decimal.
_define(int, lambda value: [hex(value)], lambda digits: int(digits, 16))
_define(bytes, lambda value: [base64.b64encode(value).decode()], base64.b64decode)
_define(float, lambda x: [struct.pack("<d", x)], lambda bits: struct.unpack("<d", bits)[0])
_define(complex, "real imag")
_define(slice, "start stop step")
_define(range, "start stop step")
_define(types.EllipsisType, "")
_define(types.FunctionType, _function_name, _named)
_define(functools.partial, "func args keywords", lambda f, a, k: functools.partial(f, *a, **k))
_define(np.ndarray, _array_parts, _array, has_identity=True)
_define(Sum, "terms", _sum, has_identity=True)
register(np.dtype, "dtype", _dtype_name, np.dtype)
register(np.generic, "scalar", np.asarray, lambda array: array[()])
