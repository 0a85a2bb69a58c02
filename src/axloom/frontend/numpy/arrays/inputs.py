"""Real arrays as inputs of the graph, read where they lie, whatever their strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axloom.frontend.numpy.arrays.memory import Memory
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.recording.failures import require
from axloom.frontend.numpy.recording.trace import Input, Trace, ir_dtype
from axloom.ir.builder import Point
from axloom.ir.index import Index, hint


def array_input(
    trace: Trace,
    array: NDArray[Any],
    variable: str,
    label: str,
    fix: Callable[[], NDArray[Any]] | None = None,
    follows_sizes: bool = False,
) -> Tracer:
    """`follows_sizes` says that its extents are probably other symbols' values."""
    guards = trace.guards
    change = f"{label}: its dtype is no longer {array.dtype}"
    guards.require(f"{variable}.dtype == {guards.constant(array.dtype)}", change)
    ir_dtype(array.dtype)
    guards.require(
        f"{variable}.flags.aligned is {array.flags.aligned}", f"{label}: its alignment changed"
    )
    require(array.flags.aligned, "its elements are not aligned")
    follows = [follows_sizes and trace.sizes.has_symbol_for(extent) for extent in array.shape]
    shape = guarded_shape(trace, array.shape, variable, label, follows)
    strides = _strides(trace, array, variable, label, shape)
    tensor = trace.input(Input(variable, fix), shape, array.dtype, strides)
    return Tracer(trace, Memory(tensor, strides))


def constant_input(trace: Trace, array: NDArray[Any]) -> Tracer:
    """An array that the traced code made from constants alone."""
    kept = np.array(array)
    strides = tuple(stride // kept.itemsize for stride in kept.strides)
    source = Input(trace.guards.constant(kept), lambda: kept)
    tensor = trace.input(source, kept.shape, kept.dtype, strides)
    return Tracer(trace, Memory(tensor, strides, kept.strides == array.strides))


def guarded_shape(
    trace: Trace, extents: Sequence[int], variable: str, label: str, dynamic: Sequence[bool]
) -> Point:
    """An extent is symbolic if it is `dynamic`, or has been seen to change."""
    guards, sizes = trace.guards, trace.sizes
    shape: list[Index] = []
    for axis, extent in enumerate(extents):
        varies = trace.history.varies(f"{label}: axis {axis}", extent, len(extents))
        if extent > 1 and (varies or dynamic[axis]):
            held = guards.let(f"{variable}.shape[{axis}]", f"{label}: its shape changed")
            shape.append(sizes.extent(sizes.used(sizes.symbolic(held, extent, least=2))))
        else:
            shape.append(extent)
    expected = "".join(f"{sizes.code(extent)}, " for extent in shape)
    guards.require(f"{variable}.shape == ({expected})", f"{label}: its shape changed")
    return tuple(shape)


def _strides(trace: Trace, array: NDArray[Any], variable: str, label: str, shape: Point) -> Point:
    """In elements. One that steps over a whole inner axis is taken to keep doing so."""
    guards, sizes, unit = trace.guards, trace.sizes, array.itemsize
    change = f"{label}: its strides changed"
    strides: list[Index] = [0] * array.ndim
    if not array.size:
        return tuple(strides)
    real = sorted((k for k, n in enumerate(shape) if n != 1), key=lambda k: abs(array.strides[k]))
    dense: Index = 1
    inner: Index = 0
    for axis in real:
        step = array.strides[axis] // unit
        length: Index = abs(step)
        if length == hint(dense):
            length = dense
        elif step and trace.history.varies(f"{label}: stride {axis}", length, array.ndim):
            held = guards.let(f"abs({variable}.strides[{axis}]) // {unit}", change)
            length = sizes.used(sizes.symbolic(held, abs(step), least=1))
        sizes.at_most(inner, length)  # Results are laid out by the order of the strides.
        strides[axis] = length if step > 0 else -length
        if step:
            inner, dense = length, length * shape[axis]
    if len(real) == array.ndim:
        expected = "".join(f"{sizes.code(stride * unit)}, " for stride in strides)
        guards.require(f"{variable}.strides == ({expected})", change)
    else:
        for axis in real:
            guards.require(
                f"{variable}.strides[{axis}] == {sizes.code(strides[axis] * unit)}", change
            )
    return tuple(strides)
