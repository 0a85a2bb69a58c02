"""Functions that give views, or only look at shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from axloom.frontend.numpy.arrays.number import size_number
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import (
    Broadcast,
    Diagonal,
    Reshape,
    Transpose,
    Windows,
    reshaped_strides,
)
from axloom.frontend.numpy.operations.creation import laid_out
from axloom.frontend.numpy.operations.operands import (
    as_array,
    axes_of,
    axis_of,
    indices_of,
    never_scalar,
    promoted,
    shape_of,
    write,
)
from axloom.frontend.numpy.operations.registry import expect, lowers, lowers_each
from axloom.frontend.numpy.trace import Trace
from axloom.ir.builder import Point
from axloom.ir.index import product
from axloom.ops import require
from axloom.ops.rearranging import replaced, reshaped


def transposed(x: Tracer, order: Sequence[int]) -> Tracer:
    if x.is_scalar:
        return x
    extents, steps = (tuple(values[axis] for axis in order) for values in (x.extents, x.steps))
    view = None if list(order) == sorted(order) else Transpose(tuple(order))
    return x.viewed(view, extents, steps)


def with_shape(x: Tracer, shape: Point) -> Tracer:
    """A view where NumPy would give one, and else a copy."""
    trace = x.owner
    strides = reshaped_strides(trace.sizes, x.extents, x.steps, shape)
    only_units_move = [n for n in shape if n != 1] == [n for n in x.extents if n != 1]
    splits_a_line = sum(extent != 1 for extent in x.extents) < 2
    is_certain = x.memory.is_layout_certain or only_units_move or splits_a_line
    if strides is not None and is_certain:
        return x if x.is_scalar and not shape else x.viewed(Reshape(shape), shape, strides)
    copy = laid_out(trace, reshaped(trace.build, x.tensor, shape), "C")
    if not is_certain:
        copy.memory.is_layout_certain = len(shape) < 2
        x.memory.entangle(copy.memory)
    return copy


@lowers(np.reshape)
def reshape(trace: Trace, a: Any, shape: Any, order: str = "C") -> Tracer:
    x, sizes = as_array(trace, a), trace.sizes
    require(order in ("C", "F"), "its order depends on the layout")
    extents = [sizes.extent(extent) for extent in indices_of(trace, shape)]
    unknown = [axis for axis, n in enumerate(extents) if isinstance(n, int) and n < 0]
    known = product(n for axis, n in enumerate(extents) if axis not in unknown)
    if len(unknown) > 1 or (unknown and known == 0):
        raise ValueError("the unknown extent cannot be found")
    if unknown:
        extents[unknown[0]] = sizes.extent(product(x.extents) // known)
    expect(sizes.equal(product(extents), product(x.extents)), "the sizes differ")
    if order == "F":
        return transpose(trace, with_shape(transpose(trace, x), tuple(extents[::-1])))
    return with_shape(x, tuple(extents))


@lowers(np.ravel)
def ravel(trace: Trace, a: Any, order: str = "C") -> Any:
    require(order in ("C", "F"), "its order depends on the layout")
    x = as_array(trace, a)
    dense = trace.call(np.ascontiguousarray, x.T if order == "F" else x)
    return with_shape(dense, (product(x.extents),))


@lowers(np.ndarray.flatten)
def flatten(trace: Trace, x: Tracer, order: str = "C") -> Any:
    require(order in ("C", "F"), "its order depends on the layout")
    source = x.T if order == "F" else x
    return laid_out(trace, reshaped(trace.build, source.tensor, (product(x.extents),)), "C")


@lowers(np.transpose)
def transpose(trace: Trace, a: Any, axes: Any = None) -> Tracer:
    x = as_array(trace, a)
    order = range(x.ndim)[::-1] if axes is None else axes_of(axes, x.ndim)
    expect(len(order) == x.ndim, "axes don't match array")
    return transposed(x, order)


@lowers(np.swapaxes)
def swapaxes(trace: Trace, a: Tracer, axis1: int, axis2: int) -> Tracer:
    first, second = axis_of(axis1, a.ndim), axis_of(axis2, a.ndim)
    return transposed(a, [{first: second, second: first}.get(k, k) for k in range(a.ndim)])


lowers(np.matrix_transpose, np.linalg.matrix_transpose)(lambda trace, x: swapaxes(trace, x, -1, -2))


@lowers(np.moveaxis)
def moveaxis(trace: Trace, a: Tracer, source: Any, destination: Any) -> Tracer:
    moved = dict(zip(axes_of(destination, a.ndim), axes_of(source, a.ndim), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return transposed(a, [moved[k] if k in moved else next(others) for k in range(a.ndim)])


@lowers(np.expand_dims)
def expand_dims(trace: Trace, a: Any, axis: Any) -> Tracer:
    x = as_array(trace, a)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    added, old = axes_of(axis, rank), iter(x.extents)
    return with_shape(x, tuple(1 if k in added else next(old) for k in range(rank)))


@lowers(np.squeeze)
def squeeze(trace: Trace, a: Tracer, axis: Any = None) -> Tracer:
    dropped = [k for k in axes_of(axis, a.ndim) if a.extents[k] == 1]
    if axis is not None and len(dropped) < len(axes_of(axis, a.ndim)):
        raise ValueError("an axis is longer than 1")
    return with_shape(a, tuple(n for k, n in enumerate(a.extents) if k not in dropped))


@lowers_each({np.atleast_1d: 1, np.atleast_2d: 2, np.atleast_3d: 3})
def at_least(rank: int, trace: Trace, *values: Any) -> Any:
    def extended(x: Tracer) -> Any:
        """The first two axes are added in front, and the third behind."""
        key = (*[None] * (min(rank, 2) - x.ndim), ..., *[None] * (rank - 2))
        return x[key] if x.ndim < rank else x

    results = tuple(extended(never_scalar(as_array(trace, value))) for value in values)
    return results[0] if len(results) == 1 else results


@lowers(np.broadcast_to)
def broadcast_to(trace: Trace, array: Any, shape: Any) -> Tracer:
    x, extents = as_array(trace, array), shape_of(trace, shape)
    trace.sizes.require_broadcast(x.extents, extents)
    steps = [0 if extent == 1 else step for extent, step in zip(x.extents, x.steps)]
    result = x.viewed(Broadcast(extents), extents, (*[0] * (len(extents) - x.ndim), *steps))
    result.is_writable = False
    return result


@lowers(np.broadcast_arrays)
def broadcast_arrays(trace: Trace, *values: Any) -> tuple[Tracer, ...]:
    arrays = [never_scalar(as_array(trace, value)) for value in values]
    shape = trace.sizes.broadcast(x.extents for x in arrays)
    wanted = [size_number(trace, extent) for extent in shape]
    for position, x in enumerate(arrays):
        if not trace.sizes.same_shape(x.extents, shape):
            arrays[position] = broadcast_to(trace, x, wanted)
            arrays[position].is_writable = x.is_writable  # NumPy allows a write, with a warning.
    return tuple(arrays)


@lowers(np.flip)
def flip(trace: Trace, m: Tracer, axis: Any = None) -> Any:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else 1) for k in range(m.ndim))]


lowers(np.flipud)(lambda trace, m: flip(trace, m, 0))
lowers(np.fliplr)(lambda trace, m: flip(trace, m, 1))


@lowers(np.rot90)
def rot90(trace: Trace, m: Tracer, k: int = 1, axes: Any = (0, 1)) -> Any:
    first, second = axes_of(axes, m.ndim)
    result = m[...]
    for _ in range(k % 4):
        result = swapaxes(trace, flip(trace, result, second), first, second)
    return result


def _diagonal_view(x: Tracer) -> Any:
    """The diagonal of the last two axes. Unlike `np.diagonal`, it can be written to."""
    length = min(x.shape[-2:])
    square = x[..., :length, :length]
    steps = (*square.steps[:-2], square.steps[-2] + square.steps[-1])
    return square.viewed(Diagonal(), square.extents[:-1], steps)


@lowers(np.diagonal)
def diagonal(trace: Trace, a: Tracer, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Any:
    matrices = moveaxis(trace, a, (axis1, axis2), (-2, -1))
    result = _diagonal_view(matrices[..., max(-offset, 0) :, max(offset, 0) :])
    result.is_writable = False
    return result


@lowers(np.fill_diagonal)
def fill_diagonal(trace: Trace, a: Tracer, val: Any) -> None:
    require(a.ndim == 2, "its array is no matrix")
    require(np.ndim(val) < 2, "its values are a matrix")
    write(_diagonal_view(a), val)


@lowers(np.diag)
def diag(trace: Trace, v: Any, k: Any = 0) -> Any:
    x = as_array(trace, v)
    if x.ndim == 2:
        return diagonal(trace, x, k)
    (length,) = x.shape
    result = trace.call(np.zeros, (length + abs(k),) * 2, x.dtype)
    write(_diagonal_view(result[max(-k, 0) :, max(k, 0) :]), x)
    return result


@lowers(sliding_window_view)
def windows(trace: Trace, x: Any, window_shape: Any, axis: Any = None) -> Any:
    axes = range(x.ndim) if axis is None else [axis_of(k, x.ndim) for k in np.atleast_1d(axis)]
    for along, length in zip(axes, shape_of(trace, window_shape), strict=True):
        require(length != 0, "its window is empty")
        expect(trace.sizes.at_most(length, x.extents[along]), "the window is larger than the array")
        count = trace.sizes.extent(x.extents[along] - length + 1)
        shape = (*replaced(x.extents, along, count), length)
        x = x.viewed(Windows(along, length, shape), shape, (*x.steps, x.steps[along]))
        x.is_writable = False
    return x


lowers(np.shape)(lambda trace, a: as_array(trace, a).shape)
lowers(np.ndim)(lambda trace, a: as_array(trace, a).ndim)
lowers(np.isscalar)(lambda trace, element: isinstance(element, Tracer) and element.is_scalar)
lowers(np.iterable)(lambda trace, y: not isinstance(y, Tracer) or y.ndim > 0)
lowers(np.iscomplexobj)(lambda trace, x: as_array(trace, x).dtype.kind == "c")
lowers(np.isrealobj)(lambda trace, x: as_array(trace, x).dtype.kind != "c")


@lowers(np.size)
def size(trace: Trace, a: Any, axis: int | None = None) -> Any:
    x = as_array(trace, a)
    return x.size if axis is None else x.shape[axis]


@lowers(np.result_type, constructs=True)
def result_type(trace: Trace, *values: Any) -> Any:
    return promoted(*values)
