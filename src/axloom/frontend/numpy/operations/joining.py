"""Putting arrays end to end, and cutting them apart."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.objects.known import SUBSCRIPTED
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_operand,
    axis_of,
    delivered,
    promoted,
)
from axloom.frontend.numpy.operations.pointwise import laid_out
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, ir_dtype, require
from axloom.frontend.rearranging import few_enough, joined, replaced
from axloom.frontend.numpy.recording.failures import require
from axloom.frontend.numpy.recording.trace import Trace, ir_dtype
from axloom.ir.expr import const
from axloom.ops.rearranging import few_enough, joined, replaced


def along(x: Any, axis: int, start: Any, stop: Any, step: int = 1) -> Any:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


@lowers(np.concatenate)
def concatenate(
    trace: Trace, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None
) -> Tracer:
    parts = [as_array(trace, part) for part in arrays]
    if axis is None:
        require(not any(map(is_host_scalar, arrays)), "it joins Python numbers")
        parts, axis = [part.flatten() for part in parts], 0
    first = parts[0]
    axis = axis_of(axis, first.ndim)
    dtype = np.result_type(*(part.dtype for part in parts)) if dtype is None else np.dtype(dtype)
    for part in parts:
        if not trace.sizes.same_shape(*(replaced(x.extents, axis, 1) for x in (first, part))):
            raise ValueError("the parts differ in shape")
        if not np.can_cast(part.dtype, dtype, "same_kind"):
            raise TypeError("the cast is not allowed")
    shape = replaced(first.extents, axis, sum(part.extents[axis] for part in parts))
    filled, target = [part.tensor for part in parts if 0 not in part.extents], ir_dtype(dtype)
    pieces = few_enough(trace.build, filled, axis, target)
    tensor = trace.build.map(
        shape, lambda i: joined(pieces, axis, i, target) if pieces else const(0, target)
    )
    return delivered(Tracer.fresh(trace, tensor, parts), out)


@lowers(np.stack)
def stack(
    trace: Trace, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None
) -> Tracer:
    parts = [as_array(trace, part) for part in arrays]
    if not all(trace.sizes.same_shape(part.extents, parts[0].extents) for part in parts):
        raise ValueError("all input arrays must have the same shape")
    key = (*[slice(None)] * axis_of(axis, parts[0].ndim + 1), None)
    return concatenate(trace, [part[key] for part in parts], axis, out, dtype=dtype)


def _padded_rank(trace: Trace, function: Any, parts: Any) -> list[Tracer]:
    return [function(as_array(trace, part)) for part in parts]


@lowers(np.vstack)
def vstack(trace: Trace, tup: Any, *, dtype: Any = None) -> Tracer:
    return concatenate(trace, _padded_rank(trace, np.atleast_2d, tup), 0, dtype=dtype)


@lowers(np.hstack)
def hstack(trace: Trace, tup: Any, *, dtype: Any = None) -> Tracer:
    parts = _padded_rank(trace, np.atleast_1d, tup)
    return concatenate(trace, parts, int(parts[0].ndim > 1), dtype=dtype)


@lowers(np.dstack)
def dstack(trace: Trace, tup: Any) -> Tracer:
    return concatenate(trace, _padded_rank(trace, np.atleast_3d, tup), 2)


@lowers(np.column_stack)
def column_stack(trace: Trace, tup: Any) -> Tracer:
    parts = _padded_rank(trace, np.atleast_1d, tup)
    return concatenate(trace, [x[:, None] if x.ndim == 1 else x for x in parts], 1)


@lowers(np.append)
def append(trace: Trace, arr: Any, values: Any, axis: Any = None) -> Tracer:
    return concatenate(trace, [as_array(trace, arr), as_array(trace, values)], axis)


def _in_one_dtype(trace: Trace, key: Any) -> list[Any]:
    """The items of `np.r_[key]`, with numbers in the dtype of the arrays beside them."""
    items = key if type(key) is tuple else (key,)
    require(not any(type(item) in (str, slice) for item in items), "it is given a directive")
    operands = [as_operand(trace, item) for item in items]
    return [trace.call(np.asarray, operand, promoted(*operands)) for operand in operands]


lowers(SUBSCRIPTED["r_"])(
    lambda trace, key: concatenate(
        trace, _padded_rank(trace, np.atleast_1d, _in_one_dtype(trace, key))
    )
)


@lowers(SUBSCRIPTED["c_"])
def columns(trace: Trace, key: Any) -> Tracer:
    parts = _padded_rank(trace, np.atleast_1d, _in_one_dtype(trace, key))
    return concatenate(trace, [x[:, None] if x.ndim == 1 else x for x in parts], -1)


def _around(x: Tracer, position: Any, axis: Any, gap: int) -> tuple[Any, Any, int]:
    """What comes before `position`, what comes `gap` after it, and the axis."""
    require(
        is_host_scalar(position) and type(position) is not bool, "it is given several positions"
    )
    x, axis = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if not -x.shape[axis] <= position <= x.shape[axis] - gap:
        raise IndexError("the position is out of bounds")
    position = position + x.shape[axis] if position < 0 else position
    return along(x, axis, None, position), along(x, axis, position + gap, None), axis


@lowers(np.delete)
def delete(trace: Trace, arr: Any, obj: Any, axis: Any = None) -> Tracer:
    before, after, axis = _around(as_array(trace, arr), obj, axis, gap=1)
    return laid_out(
        trace, concatenate(trace, [before, after], axis).tensor, "A", as_array(trace, arr)
    )


@lowers(np.insert)
def insert(trace: Trace, arr: Any, obj: Any, values: Any, axis: Any = None) -> Tracer:
    require(not np.ndim(values), "it inserts an array")
    before, after, axis = _around(as_array(trace, arr), obj, axis, gap=0)
    new = trace.call(np.full, replaced(before.shape, axis, 1), values, before.dtype)
    return laid_out(
        trace, concatenate(trace, [before, new, after], axis).tensor, "A", as_array(trace, arr)
    )


@lowers(np.array_split)
def array_split(trace: Trace, ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    require(-ary.ndim <= axis < ary.ndim, "its axis is out of range")
    length = ary.shape[axis]
    if np.ndim(indices_or_sections):
        borders = [0, *indices_or_sections, length]
    else:
        count = int(indices_or_sections)
        if count <= 0:
            raise ValueError("number sections must be larger than 0.")
        extra = 0 if length % count == 0 else int(length % count)
        borders = [k * (length // count) + min(k, extra) for k in range(count + 1)]
    return [along(ary, axis % ary.ndim, start, stop) for start, stop in pairwise(borders)]


@lowers(np.split)
def split(trace: Trace, ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = array_split(trace, ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(parts):
        raise ValueError("array split does not result in an equal division")
    return parts


@lowers(np.hsplit)
def hsplit(trace: Trace, ary: Tracer, indices_or_sections: Any) -> list[Any]:
    return split(trace, ary, indices_or_sections, int(ary.ndim > 1))


@lowers(np.vsplit)
def vsplit(trace: Trace, ary: Tracer, indices_or_sections: Any) -> list[Any]:
    require(ary.ndim > 1, "its array has too few axes")
    return split(trace, ary, indices_or_sections)
