"""Calling a loop kernel on PyTorch tensors, in eager and under `torch.compile`.

The kernel is traced with the NumPy front end's tracers and guards. Under `torch.compile` those
guards run once, on symbolic sizes. Each comparison that they make then becomes one of PyTorch's own
guards, and the sizes that they do not compare stay dynamic.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from types import CellType
from typing import Any

import numpy as np
import torch
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import tls
from torch.autograd import forward_ad

from axloom.frontend.kernels.calls import KERNELS, Definition, Variants, trace_kernel
from axloom.frontend.kernels.values import refusal
from axloom.frontend.numpy.arrays.number import Number
from axloom.frontend.numpy.arrays.tracer import Tracer, guarded_shape
from axloom.frontend.numpy.arrays.views import ArrayMemory
from axloom.frontend.numpy.guards import MISS, GuardCode, History
from axloom.frontend.numpy.objects.capture import Capture
from axloom.frontend.numpy.trace import TracedInput
from axloom.frontend.numpy.tracing import FinishedTrace
from axloom.frontend.torch.aten.layouts import IR_DTYPES, SymScalar, is_compiled_for
from axloom.frontend.torch.kernel_operator import KernelGraph, device_of
from axloom.interruptions import reraise_interruption
from axloom.nesting import leaves, map_leaves
from axloom.options import Options

_PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_on_tensors(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo puts this call in its graph as it is, without looking inside."""
    return _call(token, args, kwargs)


class TensorVariants(Variants):
    def trace(self, args: Any, kwargs: Any, history: History) -> FinishedTrace:
        return _traced(self.__wrapped__, args, kwargs, history, TensorCapture)

    def _compiled(self, traced: FinishedTrace) -> list[str]:
        return _body(traced, self.options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(token: str, args: Any, kwargs: Any) -> Any:
    kernel = KERNELS[token]
    if is_tracing_bytecode():
        try:
            return _call_while_compiling(kernel, args, kwargs)
        except Exception as error:
            reraise_interruption(error)
            # Dynamo takes this for a graph break. The call in eager then raises the real error,
            # or succeeds if the cause was an assignment that Dynamo had deferred.
            raise NotImplementedError(str(error)) from error
    if torch.compiler.is_compiling():
        return _call_while_compiling(kernel, args, kwargs)
    _require_plain(kernel, args, kwargs)
    if kernel.on_tensors is None:
        kernel.on_tensors = TensorVariants(kernel, kernel.options)
    return kernel.on_tensors(*args, **kwargs)


def _require_plain(kernel: Definition, args: Any, kwargs: Any) -> None:
    tensors = [value for value in leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    for tensor in tensors:
        is_strided = tensor.layout is torch.strided and not tensor.is_nested
        if not (is_strided and is_compiled_for(tensor.device)):
            raise refusal(
                "a kernel takes only strided tensors on the CPU or on CUDA", kernel.origin
            )
        if tensor.device != tensors[0].device:
            problem = f"a kernel's tensors are on {tensors[0].device} and on {tensor.device}"
            raise refusal(f"{problem}\nMove them to one device.", kernel.origin)
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise refusal("a kernel has no forward-mode derivative", kernel.origin)


def _call_while_compiling(kernel: Definition, args: Any, kwargs: Any) -> Any:
    _require_plain(kernel, args, kwargs)
    examples = map_leaves(_at_example_sizes, (args, kwargs))
    # Where the guards' arithmetic needs plain numbers, every size is taken as a constant.
    for given, keywords in ((args, kwargs), examples):
        traced = _traced(kernel, given, keywords, History(), SymbolicCapture)
        if traced.trace.guards.entry(["return None"])(args, kwargs) is not MISS:
            break
    else:
        raise refusal("what the kernel reads changed while it was traced", kernel.origin)
    if is_tracing_bytecode():
        _guard_captured_values(kernel, traced, examples)
    return traced.trace.guards.entry(_body(traced, kernel.options))(args, kwargs)


def _guard_captured_values(kernel: Definition, traced: FinishedTrace, examples: Any) -> None:
    guards = traced.trace.guards
    assert isinstance(guards, SymbolicGuards)
    arrays = guards.entry([f"return [{', '.join(guards.arrays_read)}]"])

    def is_captured(tensor: torch.Tensor) -> bool:
        found = arrays(*examples)
        return found is MISS or any(_overlap(tensor, array) for array in found)

    if has_pending_writes(guards.objects_read, guards.names_read) or (
        guards.arrays_read and has_written_to(is_captured)
    ):
        problem = "a kernel reads a value that the compiled code has just changed"
        raise refusal(f"{problem}\nPass that value as an argument.", kernel.origin)
    inputs = guards.entry([f"return {traced.inputs}"])

    def captured() -> object:
        found = inputs(*examples)
        return found is MISS or [x.tobytes() for x in found if isinstance(x, np.ndarray)]

    first = captured()
    recompile_unless(lambda: captured() == first, f"what {kernel!r} reads is unchanged")


def _overlap(tensor: torch.Tensor, array: np.ndarray[Any, Any]) -> bool:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    storage, (low, high) = tensor.untyped_storage(), np.lib.array_utils.byte_bounds(array)
    return storage.data_ptr() < high and low < storage.data_ptr() + storage.nbytes()


def _traced(
    kernel: Any, args: Any, kwargs: Any, history: History, capture_type: type[TensorCapture]
) -> FinishedTrace:
    traced = trace_kernel(kernel, args, kwargs, history, capture_type)
    if traced.has_stores:
        problem = "a kernel on tensors changes something outside it\nReturn the value instead."
        raise refusal(problem, kernel.origin)
    return traced


def _body(traced: FinishedTrace, options: Options) -> list[str]:
    return [
        traced.call(functools.partial(_run, KernelGraph.of(traced.graph, options))),
        *traced.lines,
    ]


def _run(program: KernelGraph, inputs: Sequence[Any], sizes: Sequence[Any]) -> list[torch.Tensor]:
    """Run the kernel. The guards pass its numbers and captured values as NumPy arrays."""
    device = device_of(inputs)
    tensors = [
        x if isinstance(x, torch.Tensor) else torch.tensor(x.copy(), device=device) for x in inputs
    ]
    return program(tensors, sizes)


def is_tracing_bytecode() -> bool:
    return getattr(tls, "current_tx", None) is not None


def recompile_unless(holds: Callable[[], bool], description: str) -> None:
    def add_to(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [description], None)

    install_guard(GlobalStateSource().make_guard(add_to))


def has_pending_writes(objects: Collection[int], names: Collection[str]) -> bool:
    """Whether Dynamo has deferred an assignment to any of these to the end of its graph.

    `objects` are the ids of containers and cells, and `names` those of globals and attributes.
    """
    effects = tls.current_tx.output.side_effects
    assigned = {name for written in effects.store_attr_mutations.values() for name in written}
    tracked = (effects.id_to_variable[key] for key in objects if key in effects.id_to_variable)
    return not assigned.isdisjoint(names) or any(map(effects.is_modified, tracked))


def has_written_to(is_watched: Callable[[Any], bool]) -> bool:
    """Whether the graph so far changes a watched input, of which NumPy arrays are one kind.

    If it does not, Dynamo compiles again for any call in which it would.
    """

    def add_to(builder: Any, guard: Any) -> None:
        manager, description = builder.get_guard_manager(guard), "no kernel captures its memory"
        manager.add_lambda_guard(lambda tensor: not is_watched(tensor), [description], None)

    tracer = tls.current_tx.output.root_tracer
    nodes = list(tracer.graph.nodes)
    written = [nodes[k].meta["grapharg"] for k in tracer.has_input_mutation().mutated_input_indices]
    if any(is_watched(each.example) for each in written):
        return True
    install_guard(*(each.source.make_guard(add_to) for each in written))
    return False


@dataclass(frozen=True)
class _Blank:
    """Stands for a tensor, with only the attributes that the guards read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


_TENSORS = (torch.Tensor, _Blank)


def _at_example_sizes(value: Any) -> Any:
    """`value` at the example sizes. A number that depends on data has none, and gives None."""
    if isinstance(value, torch.Tensor):
        return _Blank(tuple(map(_at_example_sizes, value.shape)), value.dtype)
    if type(value) is torch.Size:
        return torch.Size(map(_at_example_sizes, value))
    return value.node.hint if isinstance(value, SymScalar) else value


class TensorCapture(Capture):
    """Also accepts tensors as arguments. Neither their strides nor their identities are guarded."""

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
        return Tracer(trace, ArrayMemory(tensor, tensor.layout))

    def _example(self, number: Any, label: str) -> Any:
        if (example := _at_example_sizes(number)) is None:
            self.trace.give_up(f"{label} depends on data", "Call the kernel after a graph break.")
        return example


class SymbolicGuards(GuardCode):
    """Guards that accept PyTorch's symbolic numbers, and fix one only where its value is needed."""

    def __init__(self) -> None:
        super().__init__()
        self.objects_read: set[int] = set()
        """The ids of the containers and cells that the kernel captures."""
        self.names_read: set[str] = set()
        """The names of the globals and attributes that the kernel reads."""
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
    """For use while PyTorch compiles, when PyTorch alone decides which numbers are symbolic."""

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
        return np.array(_specialised(number), dtype)  # NumPy refuses a number that does not fit.
    # A product is one of the few uses that keep a Python float dynamic.
    wide = torch.ones((), dtype=torch.float64, device="cpu") * number
    return wide.to(getattr(torch, dtype.name))
