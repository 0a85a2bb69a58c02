"""Tracing a kernel for PyTorch's tensors, with the NumPy front end's stand-ins and guards.

Under `torch.compile` the guards run once, on symbolic sizes. Each comparison that they make
then becomes a guard of PyTorch's own, and what they leave alone stays dynamic.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np
import torch

from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer, guarded_shape
from axloom.frontend.numpy.arrays.views import Memory
from axloom.frontend.numpy.guards import Guards
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.trace import TracedInput
from axloom.frontend.torch.aten.layouts import IR_DTYPES
from axloom.frontend.torch.aten.sizes import SymScalar

_PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@dataclass(frozen=True)
class _Blank:
    """All that the guards read of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


_TENSORS = (torch.Tensor, _Blank)


def example_of(value: Any) -> Any:
    """`value` at the example sizes. A number that depends on data has none, and gives None."""
    if isinstance(value, torch.Tensor):
        return _Blank(tuple(map(example_of, value.shape)), value.dtype)
    if type(value) is torch.Size:
        return torch.Size(map(example_of, value))
    return value.node.hint if isinstance(value, SymScalar) else value


class TensorCapture(Capture):
    """Takes tensors among the arguments. Their strides are not guarded, and nor is identity."""

    def value(self, real: Any, code: str, label: str, is_argument: bool = False) -> Any:
        if type(real) is torch.Size:
            is_size = f"type({code}) is {self.guards.constant(torch.Size)}"
            self.guards.require(is_size, f"{label}: its type changed")
            return super().value(tuple(real), f"tuple({code})", label, is_argument)
        if not (is_argument and isinstance(real, _TENSORS)):
            return super().value(real, code, label, is_argument)
        trace, guards, variable = self.trace, self.guards, self.guards.let(code)
        if real.dtype not in IR_DTYPES:
            trace.give_up(f"{label} is of {real.dtype}", "Pass booleans, integers or floats.")
        is_tensor = f"isinstance({variable}, {guards.constant(_TENSORS)})"
        same_dtype = f"{variable}.dtype is {guards.constant(real.dtype)}"
        guards.require(f"{is_tensor} and {same_dtype}", f"{label}: its dtype changed")
        extents = [self._example(extent, f"a size of {label}") for extent in real.shape]
        dynamic = [isinstance(extent, torch.SymInt) for extent in real.shape]
        shape = guarded_shape(trace, extents, variable, label, dynamic)
        tensor = trace.build.input(f"x{len(trace.inputs)}", shape, IR_DTYPES[real.dtype])
        trace.inputs[tensor] = TracedInput(variable)
        return Tracer(trace, Memory(tensor, tensor.layout))

    def _example(self, number: Any, label: str) -> Any:
        if (example := example_of(number)) is None:
            self.trace.give_up(f"{label} depends on data", "Call the kernel after a graph break.")
        return example


class SymbolicGuards(Guards):
    """Guards that accept PyTorch's symbolic numbers, and fix one only where its value is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.objects_read: set[int] = set()
        """The ids of the containers and cells that the kernel captures."""
        self.names_read: set[str] = set()
        """Those of the globals and attributes that it reads."""
        self.arrays_read: list[str] = []
        """The variables that hold the NumPy arrays that it captures."""
        self._namespace["type"] = lambda value: _PLAIN_TYPES.get(type(value), type(value))

    def call(self, function: Callable[..., Any], arguments: str) -> str:
        def on_values(*args: Any, **kwargs: Any) -> Any:
            if function is np.array and isinstance(args[0], SymScalar) and args[1:]:
                return _as_tensor(*args)
            return function(*map(_specialised, args), **kwargs)

        return super().call(on_values, arguments)

    def require_same(self, variable: str, value: object, change: str = "") -> None:
        super().require_same(self.let(super().call(_specialised, variable)), value, change)


class SymbolicCapture(TensorCapture):
    """While PyTorch compiles, it alone decides which numbers vary."""

    guards_type = SymbolicGuards
    guards: SymbolicGuards

    def value(self, real: Any, code: str, label: str, is_argument: bool = False) -> Any:
        if not is_argument:
            self.guards.names_read.add(re.split("[ .]", label)[-1])
            self.guards.objects_read.update([id(real)] if isinstance(real, list | dict) else [])
        if type(real) not in (torch.SymInt, torch.SymFloat):
            return super().value(real, code, label, is_argument)
        variable, example = self.guards.let(code), self._example(real, label)
        index = self.trace.sizes.symbolic(variable, example) if type(example) is int else None
        return Number(self.trace, example, variable, label, index)

    def lacks(self, variable: str, name: str, label: str) -> None:
        self.guards.names_read.add(name)
        super().lacks(variable, name, label)

    def _array(self, real: Any, variable: str, label: str, is_argument: bool) -> Tracer:
        self.guards.arrays_read.append(variable)
        return super()._array(real, variable, label, is_argument)

    def _number(self, real: Any, variable: str, label: str, is_argument: bool) -> Any:
        return super()._number(real, variable, label, is_argument=False)

    def _fill(self, copy: CellType, real: CellType, code: str, name: str) -> None:
        self.guards.objects_read.add(id(real))
        super()._fill(copy, real, code, name)


def _specialised(value: Any) -> Any:
    """`value` as a plain number. PyTorch then compiles again for any other."""
    return _PLAIN_TYPES[type(value)](value) if type(value) in _PLAIN_TYPES else value


def _as_tensor(number: Any, dtype: np.dtype[Any]) -> Any:
    if dtype.kind != "f":
        return np.array(_specialised(number), dtype)  # Which refuses one that does not fit.
    # A product is one of the few uses that keep a Python float dynamic.
    wide = torch.ones((), dtype=torch.float64, device="cpu") * number
    return wide.to(getattr(torch, dtype.name))
