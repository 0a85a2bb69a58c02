"""NumPy's rules for operands: conversion, promotion, broadcasting, axis numbers and `out`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from axloom.frontend.numpy.arrays.number import Number, computed, example_of, fixed, is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer, constant_input
from axloom.frontend.numpy.operations.registry import expect
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.builder import Point, Shape
from axloom.ir.expr import Expr, call, const
from axloom.ir.index import Index
from axloom.nesting import leaves
from axloom.ops import require
from axloom.ops.rearranging import broadcast, reshaped
from axloom.ops.scalars import ElementAt, faulting_if


def as_array(trace: Trace, value: Any) -> Tracer:
    if isinstance(value, Tracer):
        return value
    if is_host_scalar(value):
        element = scalar_element(value, np.asarray(example_of(value)).dtype)
        return Tracer.fresh(trace, trace.build.map((), lambda _: element))
    if type(value) in (list, tuple) and (kinds := {Tracer, Number} & set(map(type, leaves(value)))):
        if Tracer in kinds:
            return as_array(trace, trace.call(np.stack, [as_array(trace, item) for item in value]))
        return as_array(trace, trace.call(np.array, value))
    is_plain = type(value) in (list, tuple, range, np.ndarray)
    require(is_plain, f"it is given a {value.__class__.__name__}")
    array = np.asarray(value)
    ir_dtype(array.dtype)
    result = constant_input(trace, array)
    result.memory.is_snapshot = array is value
    return result


def with_axis(trace: Trace, value: Any, axis: Any) -> tuple[Any, int]:
    """An array and one of its axes. The axis None means that of the flattened array."""
    x = as_array(trace, value)
    return (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))


def as_mask(trace: Trace, where: Any) -> Tracer:
    mask = as_array(trace, where)
    expect(mask.dtype == bool, "a mask must be boolean", TypeError)
    return mask


def as_operand(trace: Trace, value: Any) -> Any:
    """A traced array, or a scalar that is still free to take another's dtype."""
    return value if is_host_scalar(value) else as_array(trace, value)


def scalar_element(value: Any, dtype: np.dtype[Any]) -> Expr:
    target = ir_dtype(dtype)
    if isinstance(value, Number):
        return value.element(dtype)
    return const(np.array(value, dtype).item(), target)


def reader(operand: Any, dtype: np.dtype[Any]) -> ElementAt:
    """The element of `operand` as `dtype`, at a point of any shape that it broadcasts to."""
    if not isinstance(operand, Tracer):
        element = scalar_element(operand, dtype)
        return lambda at: element
    tensor, target = operand.tensor, ir_dtype(dtype)
    return lambda at: broadcast(tensor, at).to(target)


def promoted(*operands: Any) -> np.dtype[Any]:
    """Python's numbers are weak: they take the width of the arrays beside them."""
    return np.result_type(*(x.dtype if isinstance(x, Tracer) else example_of(x) for x in operands))


def elementwise(
    trace: Trace,
    formula: Callable[..., Expr],
    operands: Sequence[Any],
    dtypes: Sequence[np.dtype[Any]],
) -> Tracer:
    arrays = [operand for operand in operands if isinstance(operand, Tracer)]
    shape = trace.sizes.broadcast(array.extents for array in arrays)
    readers = list(map(reader, operands, dtypes))
    tensor = trace.build.map(shape, lambda i: formula(*(read(i) for read in readers)))
    return Tracer.fresh(trace, tensor, arrays)


def converted(x: Tracer, dtype: Any) -> Tracer:
    return x if x.dtype == dtype else elementwise(x.owner, lambda v: v, [x], [np.dtype(dtype)])


def never_scalar(x: Tracer) -> Tracer:
    """`x`, but a 0-d array in place of a NumPy scalar."""
    return x.viewed(None, (), ()) if x.is_scalar else x


def as_item(trace: Trace, value: Any, dtype: np.dtype[Any]) -> Any:
    """`value` as it is assigned to one element of an array of `dtype`.

    NumPy converts its scalars to signed integers by way of `int`, so one that does not fit raises.
    """
    is_traced = isinstance(value, Tracer)
    is_scalar = value.is_scalar if is_traced else isinstance(example_of(value), np.number)
    if not is_scalar or dtype.kind != "i" or np.can_cast(value.dtype, dtype):
        return value
    if not is_traced:
        return computed(trace, int, value)
    end = 2 ** (8 * dtype.itemsize - 1)

    def checked(v: Expr) -> Expr:
        if v.dtype.is_float:
            fits = (call("trunc", v) >= -float(end)) & (v < float(end))
        else:
            fits = (v < end) & (v >= (-end if v.dtype.is_signed else 0))
        return faulting_if(~fits, v.to(ir_dtype(dtype)))

    wide = np.dtype(float) if value.dtype.kind == "f" else value.dtype
    return elementwise(trace, checked, [value], [wide])


def spread(trace: Trace, value: Any, shape: Shape, dtype: np.dtype[Any]) -> ElementAt:
    """`value` as an assignment reads it: cast, broadcast, and without extra leading axes of 1."""
    value = as_operand(trace, value)
    if isinstance(value, Tracer):
        extra = max(value.ndim - len(shape), 0)
        if extra and all(extent == 1 for extent in value.extents[:extra]):
            value = Tracer.fresh(trace, reshaped(trace.build, value.tensor, value.extents[extra:]))
        trace.sizes.require_broadcast(value.extents, shape)
    return reader(value, dtype)


def write(target: Tracer, value: Any) -> None:
    """`target[...] = value`."""
    trace, layout = target.owner, (target.extents, target.dtype)
    if isinstance(value, Tracer) and value.memory is target.memory and value.views == target.views:
        expect(target.is_writable, "read-only")
    elif isinstance(value, Tracer) and (value.extents, value.dtype) == layout:
        target.assign(value.tensor)
    else:
        target.assign(trace.build.map(target.extents, spread(trace, value, *layout)))


def write_where(target: Tracer, mask: Tracer, value: Any) -> None:
    """`np.copyto(target, value, where=mask)`."""
    trace, shape = target.owner, target.extents
    picked, new = spread(trace, mask, shape, mask.dtype), spread(trace, value, shape, target.dtype)
    target.assign(trace.build.write_where(target.tensor, lambda i: (picked(i), new(i))))


def delivered(result: Tracer, out: Any) -> Any:
    """`result`, or `out` with the result written to it. A ufunc has other rules for `out`."""
    (out,) = out if type(out) is tuple else (out,)
    if out is None:
        return result
    require(isinstance(out, Tracer), "its `out` is not traced")
    require(out.dtype == result.dtype, "its `out` has another dtype")
    expect(result.owner.sizes.same_shape(out.extents, result.extents), "`out` has the wrong shape")
    write(out, result)
    return out


def along(x: Any, axis: int, start: Any, stop: Any, step: int = 1) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def on_axis(x: Tracer, axis: int, rank: int) -> Any:
    """The elements of `x` along one of `rank` axes, so that they broadcast along the others."""
    return x.reshape([-1 if k == axis else 1 for k in range(rank)])


def index_of(trace: Trace, value: Any) -> Index:
    """An integer argument, which stays symbolic if it is."""
    if isinstance(value, Number):
        return trace.sizes.used(value.as_index())
    return operator.index(value)


def indices_of(trace: Trace, values: Any) -> Point:
    """One integer, or a sequence of them."""
    is_single = is_host_scalar(values) or getattr(values, "ndim", 1) == 0
    return tuple(index_of(trace, value) for value in ([values] if is_single else values))


def shape_of(trace: Trace, given: Any) -> Point:
    shape = tuple(map(trace.sizes.extent, indices_of(trace, given)))
    if any(isinstance(extent, int) and extent < 0 for extent in shape):
        raise ValueError("negative dimensions are not allowed")
    return shape


def axis_of(axis: Any, rank: int) -> int:
    return int(normalize_axis_index(operator.index(axis), rank))


def axes_of(axis: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axis is None else normalize_axis_tuple(fixed(axis), rank)
