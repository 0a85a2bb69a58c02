"""Calling a kernel on tensors: it is traced, and its nodes are run by one operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from axloom.frontend.kernels.calls import KERNELS, Definition, Variants, trace_kernel
from axloom.frontend.kernels.values import refusal
from axloom.frontend.numpy.guards import MISS, History
from axloom.frontend.numpy.tracing import Traced
from axloom.frontend.torch.aten.layouts import is_compiled_for
from axloom.frontend.torch.kernels import dynamo
from axloom.frontend.torch.kernels.tracing import (
    SymbolicCapture,
    SymbolicGuards,
    TensorCapture,
    example_of,
)
from axloom.frontend.torch.operators.loop_kernel import Program, device_of
from axloom.interruptions import reraise_interruption
from axloom.nesting import leaves, map_leaves
from axloom.options import Options


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_on_tensors(token: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo puts this call in its graph as it is, without looking inside."""
    return _call(token, args, kwargs)


class TensorVariants(Variants):
    def trace(self, args: Any, kwargs: Any, history: History) -> Traced:
        return _traced(self.__wrapped__, args, kwargs, history, TensorCapture)

    def _compiled(self, traced: Traced) -> list[str]:
        return _body(traced, self.options)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call(token: str, args: Any, kwargs: Any) -> Any:
    kernel = KERNELS[token]
    if dynamo.is_tracing_bytecode():
        try:
            return _call_while_compiling(kernel, args, kwargs)
        except Exception as error:
            reraise_interruption(error)
            # Dynamo takes this for a graph break. The call in eager then raises the real error,
            # unless that came of an assignment that Dynamo had yet to make.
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
    examples = map_leaves(example_of, (args, kwargs))
    # Where the guards' arithmetic needs plain numbers, every size is taken as a constant.
    for given, keywords in ((args, kwargs), examples):
        traced = _traced(kernel, given, keywords, History(), SymbolicCapture)
        if traced.trace.guards.entry(["return None"])(args, kwargs) is not MISS:
            break
    else:
        raise refusal("what the kernel reads changed while it was traced", kernel.origin)
    if dynamo.is_tracing_bytecode():
        _guard_captured_values(kernel, traced, examples)
    return traced.trace.guards.entry(_body(traced, kernel.options))(args, kwargs)


def _guard_captured_values(kernel: Definition, traced: Traced, examples: Any) -> None:
    guards = traced.trace.guards
    assert isinstance(guards, SymbolicGuards)
    arrays = guards.entry([f"return [{', '.join(guards.arrays_read)}]"])

    def is_captured(tensor: torch.Tensor) -> bool:
        found = arrays(*examples)
        return found is MISS or any(_overlap(tensor, array) for array in found)

    if dynamo.has_pending_writes(guards.objects_read, guards.names_read) or (
        guards.arrays_read and dynamo.has_written_to(is_captured)
    ):
        problem = "a kernel reads a value that the compiled code has just changed"
        raise refusal(f"{problem}\nPass that value as an argument.", kernel.origin)
    inputs = guards.entry([f"return {traced.inputs}"])

    def captured() -> object:
        found = inputs(*examples)
        return found is MISS or [x.tobytes() for x in found if isinstance(x, np.ndarray)]

    first = captured()
    dynamo.recompile_unless(lambda: captured() == first, f"what {kernel!r} reads is unchanged")


def _overlap(tensor: torch.Tensor, array: np.ndarray[Any, Any]) -> bool:
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        return False
    storage, (low, high) = tensor.untyped_storage(), np.lib.array_utils.byte_bounds(array)
    return storage.data_ptr() < high and low < storage.data_ptr() + storage.nbytes()


def _traced(
    kernel: Any, args: Any, kwargs: Any, history: History, capture_type: type[TensorCapture]
) -> Traced:
    traced = trace_kernel(kernel, args, kwargs, history, capture_type)
    if traced.has_stores:
        problem = "a kernel on tensors changes something outside it\nReturn the value instead."
        raise refusal(problem, kernel.origin)
    return traced


def _body(traced: Traced, options: Options) -> list[str]:
    return [traced.call(functools.partial(_run, Program.of(traced.graph, options))), *traced.lines]


def _run(program: Program, inputs: Sequence[Any], sizes: Sequence[Any]) -> list[torch.Tensor]:
    """The guards leave numbers, and what the kernel captures, in NumPy arrays."""
    device = device_of(inputs)
    tensors = [
        x if isinstance(x, torch.Tensor) else torch.tensor(x.copy(), device=device) for x in inputs
    ]
    return program(tensors, sizes)
