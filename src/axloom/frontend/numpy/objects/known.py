"""Which values are immutable, and which functions have no side effects. Traced code uses those
directly. Any other object gets a proxy."""

from __future__ import annotations

import builtins
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from types import EllipsisType, FunctionType, NoneType, NotImplementedType
from typing import Any

import numpy as np

_SINGLETONS = (NoneType, EllipsisType, NotImplementedType)
_IMMUTABLE = (*_SINGLETONS, bool, int, float, complex, str, bytes, range)
_DEFINED_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_PURE_BUILTINS = """
    abs all any ascii bin chr divmod enumerate format hash hex issubclass iter
    max min next oct ord pow repr round setattr sorted sum
"""
_PURE_IN_NUMPY = """
    ndarray dtype finfo iinfo ndindex issubdtype isdtype promote_types broadcast_shapes s_ index_exp
"""
_TRACED_IN_NUMPY = """
    array asarray asanyarray ascontiguousarray asfortranarray zeros ones empty full arange eye
    identity tri indices fromfunction fromiter isscalar iterable hanning hamming bartlett blackman
    kaiser tril_indices triu_indices diag_indices
"""
_AS_THEY_ARE = {
    id(value)
    for value in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *(getattr(np, name) for name in _PURE_IN_NUMPY.split()),
        *(getattr(operator, name) for name in operator.__all__),
        *(value for name, value in vars(itertools).items() if name[0] != "_"),
        *(functools.reduce, functools.partial),
    )
}
_NUMPY_FUNCTIONS = {id(getattr(np, name)) for name in _TRACED_IN_NUMPY.split()}
_NAMED_TUPLE_METHODS = {
    "__new__", "__repr__", "__getnewargs__", "__replace__", "_make", "_replace", "_asdict",
    "__annotate__", "__annotate_func__",
}  # fmt: skip
_NAMED_TUPLE_PARTS = {"_fields", "_field_defaults", *_NAMED_TUPLE_METHODS}


def _subscript_as_function(name: str) -> Callable[[Any], Any]:
    def function(key: Any) -> Any:
        return getattr(np, name)[key]

    function.__name__ = name
    return function


SUBSCRIPTED = {name: _subscript_as_function(name) for name in ("r_", "c_", "mgrid", "ogrid")}
"""`np.r_[key]` and the like, as functions of the key."""


def may_vary(value: Any) -> bool:
    """Whether `value` is a number that can become symbolic."""
    kind = type(value)
    is_numpy = _is_numpy_scalar(kind) and value.dtype.kind in "iuf"
    return kind in (int, float) or (is_numpy and value.itemsize <= 8)


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_constant, value)) and (kind is frozenset or not any(map(may_vary, value)))
    if issubclass(kind, np.generic):
        return _is_numpy_scalar(kind) and kind is not np.void
    return kind in _IMMUTABLE or issubclass(kind, np.dtype) or _is_plain_enum(kind)


def is_key(value: Any) -> bool:
    return all(map(is_key, value)) if type(value) is tuple else is_constant(value)


def needs_no_stand_in(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        is_builtin = value.__module__ == "builtins" and not value.__flags__ & _DEFINED_IN_PYTHON
        is_error = issubclass(value, BaseException) and not _additions(value)
        is_plain = is_builtin or is_error or _is_numpy_scalar(value)
        if is_plain or is_plain_named_tuple(value) or _is_plain_enum(value):
            return True
    is_annotation = kind.__module__ == "typing" or kind.__name__ in ("GenericAlias", "UnionType")
    # A ufunc made by `frompyfunc` runs Python that the trace would not see.
    is_native_ufunc = kind is np.ufunc and any("O" not in loop for loop in value.types)
    return id(value) in _AS_THEY_ARE or is_native_ufunc or is_annotation


def is_numpy_function(value: Any) -> bool:
    dispatches = type(value) is type(np.sum) and value.__module__.split(".")[0] == "numpy"
    return dispatches or id(value) in _NUMPY_FUNCTIONS


def acts_on_errors(modes: Iterable[object]) -> bool:
    return any(mode not in ("ignore", "warn", None) for mode in modes)


def is_random_draw(value: Any) -> bool:
    is_method = type(value).__name__ in ("method", "builtin_function_or_method")
    return is_method and type(value.__self__) in (np.random.Generator, np.random.RandomState)


def is_plain_named_tuple(kind: type) -> bool:
    """Whether a named tuple class adds nothing to its fields. Any additions could be changed."""
    is_named = kind.__mro__[1:] == (tuple, object) and hasattr(kind, "_fields")
    return is_named and _methods(kind) <= _NAMED_TUPLE_METHODS and not _additions(kind)


def open_namespaces(value: Any) -> list[Any]:
    """The classes and enum members to which code could add an attribute that `value` then shows."""
    if type(value) in (tuple, frozenset) and is_constant(value):
        return [space for item in value for space in open_namespaces(item)]
    kind = value if isinstance(value, type) else type(value)
    if not kind.__flags__ & _DEFINED_IN_PYTHON or not needs_no_stand_in(kind):
        return []
    return [*_own_bases(kind), *(kind if issubclass(kind, enum.Enum) else ())]


def _is_numpy_scalar(kind: type) -> bool:
    return issubclass(kind, np.generic) and not kind.__flags__ & _DEFINED_IN_PYTHON


def _own_bases(kind: type) -> list[type]:
    return [
        base
        for base in kind.__mro__
        if base.__flags__ & _DEFINED_IN_PYTHON and base.__module__ != "enum"
    ]


def _additions(kind: type) -> set[str]:
    """The attributes that the user has added to a class or to its enum members."""
    members = getattr(kind, "__members__", {})
    names = {name for space in (*_own_bases(kind), *members.values()) for name in vars(space)}
    names -= {*members, *getattr(kind, "_fields", ()), *_NAMED_TUPLE_PARTS}
    return {name for name in names if not name[0] == name[-1] == "_"}


def _is_plain_enum(kind: type) -> bool:
    if not issubclass(kind, enum.Enum):
        return False
    own = _own_bases(kind)
    has_code = any(_methods(base) - {"__new__", "_generate_next_value_"} for base in own)
    return not (has_code or _additions(kind)) and all(is_key(member.value) for member in kind)


def _methods(kind: type) -> set[str]:
    code = FunctionType, property, classmethod, staticmethod
    return {name for name, value in vars(kind).items() if isinstance(value, code)}
