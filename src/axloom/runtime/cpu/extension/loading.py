"""Loads the extension, if the fields of objects are seen to lie where it expects them."""

from __future__ import annotations

import array
import ctypes
import functools
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_char_p, c_int, c_int64, c_uint32, c_void_p, py_object
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from axloom.interruptions import interruptible
from axloom.runtime.cpu.code import support_code
from axloom.runtime.cpu.machines import host_target

Table: TypeAlias = tuple[bytes, list[object]]
"""A record, and everything whose address it holds."""

_SOURCES = "arrays", "direct", "steps", "imports"
_CONVENTIONS = {"run": 0x80, "follow": 0x3}
"""`METH_FASTCALL`, and `METH_VARARGS | METH_KEYWORDS`."""
_NUMPY_ABI = 2
_NUMPY_API = {"PyArray_NewFromDescr": 94, "PyArray_SetBaseObject": 282}
"""Positions in NumPy's table of functions, which are fixed for a major version of its ABI."""
_FLAGS = {"c_contiguous": 0x1, "aligned": 0x100, "writeable": 0x400}


class _MethodDefinition(ctypes.Structure):
    _fields_ = ("name", c_char_p), ("code", c_void_p), ("flags", c_int), ("doc", c_char_p)


class Extension:
    def __init__(self, numpy_api: Any) -> None:
        source = extension_source()
        imports = {
            name: numpy_api[_NUMPY_API[name]] if name in _NUMPY_API else _address_in_python(name)
            for name in re.findall(r"^declare \w+ @(Py\w+)", source, re.MULTILINE)
        }
        exports = [*_CONVENTIONS, "has_layout", "are_apart", "take_error"]
        self._code = support_code(source, host_target(cores=1), exports, imports)
        self._definitions = {
            name: _MethodDefinition(name.encode(), self.address(name), convention)
            for name, convention in _CONVENTIONS.items()
        }
        # A function does not keep its definition alive, and may be called as Python exits.
        _in_python("Py_IncRef", None, py_object)(self)

    def address(self, name: str) -> int:
        """That of one of its own functions, or of Python's."""
        return self._code.addresses.get(name) or _address_in_python(name)

    def function(self, name: str, first_argument: object) -> Callable[..., Any]:
        make = _in_python("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
        definition = ctypes.addressof(self._definitions[name])
        function: Callable[..., Any] = make(definition, py_object(first_argument), None)
        return function


class Records:
    """Lays out records of 64-bit fields, and keeps alive whatever they point to."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def table(self, fields: Iterable[int]) -> Table:
        return array.array("q", fields).tobytes(), self._kept

    def record(self, fields: Iterable[int]) -> int:
        """The address is never null, even with no fields."""
        self._kept.append(words := array.array("q", [*fields, 0]))
        return words.buffer_info()[0]

    def address(self, value: object) -> int:
        self._kept.append(value)
        return id(value)


def extension_source() -> str:
    return "\n".join(Path(__file__).with_name(f"{name}.ll").read_text() for name in _SOURCES)


@functools.cache
@interruptible
def load_extension() -> Extension | None:
    """None where Python or NumPy is not as the code expects, as in a build with no GIL."""
    is_usual = sys.implementation.name == "cpython" and object.__basicsize__ == 16
    if not is_usual or sysconfig.get_config_var("Py_GIL_DISABLED"):
        return None
    opened = _in_python("PyCapsule_GetPointer", POINTER(c_void_p), py_object, c_char_p)
    numpy_api = opened(sys.modules["numpy._core._multiarray_umath"]._ARRAY_API, None)
    if ctypes.PYFUNCTYPE(c_uint32)(numpy_api[0])() >> 24 != _NUMPY_ABI:
        return None
    is_known = numpy_api[2] == id(np.ndarray) and _arrays_are_as_expected()
    return Extension(numpy_api) if is_known else None


@functools.cache
def _address_in_python(name: str) -> int:
    return ctypes.cast(ctypes.pythonapi[name], c_void_p).value or 0


def _in_python(name: str, result: Any, *arguments: Any) -> Any:
    """A prototype of our own, since those of `ctypes.pythonapi` are shared with other code."""
    return ctypes.PYFUNCTYPE(result, *arguments)(_address_in_python(name))


class _Array(ctypes.Structure):
    """`%Array` of `arrays.ll`."""

    _fields_ = (
        *(("references", c_uint32), ("type", c_void_p), ("data", c_void_p), ("rank", c_int)),
        *(("extents", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("base", c_void_p)),
        *(("dtype", POINTER(c_int64)), ("flags", c_int)),
    )


def _arrays_are_as_expected() -> bool:
    held = [np.zeros((3, 5, 7), np.float32)]
    held += [held[0][::-1, 1:, ::2], np.frombuffer(bytes(9), np.int16, 4, 1)]
    only_held = [np.zeros(1)]
    return _Array.from_address(id(only_held[0])).references == 1 and all(map(_is_as_expected, held))


def _is_as_expected(x: Any) -> bool:
    """No pointer is followed until the fields around it have been found in their places."""
    if np.ndarray.__basicsize__ < ctypes.sizeof(_Array):
        return False
    fields, base = _Array.from_address(id(x)), None if x.base is None else id(x.base)
    pointers = fields.type, fields.data, fields.base, ctypes.cast(fields.dtype, c_void_p).value
    return bool(
        pointers == (id(np.ndarray), x.ctypes.data, base, id(x.dtype))
        and fields.rank == x.ndim
        and all(bool(fields.flags & bit) == getattr(x.flags, n) for n, bit in _FLAGS.items())
        and tuple(fields.extents[: x.ndim]) == x.shape
        and tuple(fields.strides[: x.ndim]) == x.strides
        and fields.dtype[5] == x.itemsize
    )
