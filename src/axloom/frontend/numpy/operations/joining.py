"""Putting arrays end to end, and cutting them apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.objects.known import SUBSCRIPTED
from axloom.frontend.numpy.operations.creation import laid_out
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_operand,
    axis_of,
    delivered,
    index_of,
    indices_of,
    promoted,
    shape_of,
    spread,
)
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.builder import Point
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.index import Index
from axloom.ops import require
from axloom.ops.rearranging import few_enough, inside, joined, replaced, reshaped, rolled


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


def _pairs(given: Any, rank: int) -> Sequence[Sequence[Any]]:
    """A (before, after) for each axis, from any of the ways to write them."""
    if not np.ndim(given):
        return [(given, given)] * rank
    rows = [list(row) for row in given] if np.ndim(given[0]) else [list(given)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError("the pairs do not broadcast")
    return [(row[0], row[-1]) for row in rows] * (rank // len(rows))


@lowers(np.pad)
def pad(trace: Trace, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Tracer:
    x = as_array(trace, array)
    require(x.ndim and type(pad_width) is not dict, "its arguments are unusual")
    require(mode == "constant" or 0 not in x.extents, "its array is empty")
    require(mode in ("constant", "edge", "wrap", "reflect", "symmetric"), f"its mode is {mode}")
    values = options.pop("constant_values", 0) if mode == "constant" else 0
    if mode in ("reflect", "symmetric"):
        require(options.pop("reflect_type", "even") == "even", "its reflection is odd")
    require(not options, "it is given an unusual option")
    widths = _pairs(pad_width, x.ndim)
    amounts = [shape_of(trace, pair) for pair in widths]
    if mode == "constant" and not np.ndim(values) and 0 not in x.extents:
        tensor, filler = x.tensor, spread(trace, values, (), x.dtype)(())

        def element(i: Point) -> Expr:
            at = tuple(index - before for index, (before, _) in zip(i, amounts))
            return when(inside(at, x.extents), tensor[at], filler)

        shape = [extent + sum(pair) for extent, pair in zip(x.extents, amounts)]
        return laid_out(trace, trace.build.map(shape, element), "A", x)
    result = x
    for axis, (pair, fillers) in enumerate(zip(widths, _pairs(values, x.ndim))):
        before = _margin(result, axis, pair[0], mode, fillers[0])
        after = _margin(along(result, axis, None, None, -1), axis, pair[1], mode, fillers[1])
        result = concatenate(trace, [before, result, along(after, axis, None, None, -1)], axis)
    return laid_out(trace, result.tensor, "A", x)


def _margin(x: Tracer, axis: int, width: Any, mode: str, filler: Any) -> Any:
    """What goes before `x` along `axis`."""
    shape, length = replaced(x.shape, axis, width), x.shape[axis]
    if mode == "constant":
        return x.owner.call(np.full, shape, filler, x.dtype)
    if mode == "edge":
        return np.broadcast_to(along(x, axis, 0, 1), shape)
    skipped = int(mode == "reflect")
    if width + skipped > length:
        return _periodic_margin(x, axis, index_of(x.owner, width), mode)
    if mode == "wrap":
        return along(x, axis, length - width, None)
    return along(along(x, axis, skipped, width + skipped), axis, None, None, -1)


def _periodic_margin(x: Tracer, axis: int, width: Index, mode: str) -> Tracer:
    """One that holds more than a single copy of `x`."""
    trace, tensor, length = x.owner, x.tensor, x.extents[axis]
    period = {"wrap": length, "symmetric": 2 * length, "reflect": 2 * length - 2}[mode] or 1
    mirror = period - int(mode == "symmetric")

    def element(i: Point) -> Expr:
        phase = (i[axis] - width) % period
        forward = tensor[replaced(i, axis, phase)]
        if period == length:
            return forward
        return when([length - 1 - phase], forward, tensor[replaced(i, axis, mirror - phase)])

    shape = replaced(x.extents, axis, trace.sizes.extent(width))
    return Tracer.fresh(trace, trace.build.map(shape, element))


@lowers(np.roll)
def roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Tracer:
    x: Any = as_array(trace, a)
    if axis is None:
        flat: Tracer = roll(trace, x.flatten(), shift, 0).reshape(x.shape)
        return flat
    shifts, axes = indices_of(trace, shift), indices_of(trace, axis)
    (count,) = np.broadcast_shapes(len(shifts), len(axes))
    tensor = x.tensor
    for k in range(count):
        dim = axis_of(trace.sizes.fixed(axes[k % len(axes)]), x.ndim)
        tensor = _rolled(trace, tensor, shifts[k % len(shifts)], dim)
    return laid_out(trace, tensor, "K", x)


def _rolled(trace: Trace, x: Tensor, shift: Index, axis: int) -> Tensor:
    length, sizes = x.shape[axis], trace.sizes
    if 0 in x.shape:
        return x
    if isinstance(shift, int) and sizes.at_most(abs(shift), length):
        shift = shift if shift >= 0 else shift + length
    else:
        shift = shift % length
    return rolled(trace.build, x, shift, axis)


def _triangle(function: Any, sign: int) -> None:
    @lowers(function)
    def lowering(trace: Trace, m: Any, k: Any = 0) -> Tracer:
        x, offset = as_array(trace, m), index_of(trace, k)
        require(x.ndim > 1, "it is given a vector")
        tensor = x.tensor
        kept = trace.build.map(
            x.extents, lambda i: when([(i[-2] + offset - i[-1]) * sign], tensor[i], 0)
        )
        return Tracer.fresh(trace, kept)


_triangle(np.tril, 1)
_triangle(np.triu, -1)


def _repeated(trace: Trace, x: Tracer, copies: Point, is_inner: bool) -> Tracer:
    """Each axis gains one of `copies`, inside or outside it, and the two are merged."""
    tensor, way = x.tensor, 1 if is_inner else -1
    wide = [n for pair in zip(x.extents, copies) for n in pair[::way]]
    spread_out = trace.build.map(wide, lambda i: tensor[i[0 if is_inner else 1 :: 2]])
    shape = [extent * count for extent, count in zip(x.extents, copies)]
    return Tracer.fresh(trace, reshaped(trace.build, spread_out, shape), [] if is_inner else None)


@lowers(np.tile)
def tile(trace: Trace, A: Any, reps: Any) -> Any:
    x, copies = as_array(trace, A), shape_of(trace, reps)
    x = x[(*[None] * (len(copies) - x.ndim), ...)]
    return _repeated(trace, x, (*[1] * (x.ndim - len(copies)), *copies), is_inner=False)[...]


@lowers(np.repeat)
def repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Tracer:
    x = as_array(trace, a)
    x, axis = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if not is_host_scalar(repeats):
        counts = as_array(trace, repeats).contents()
        require(counts is not None, "the size of its result depends on data")
        sources = np.repeat(np.arange(trace.sizes.fixed(x.extents[axis])), counts)
        return as_array(trace, trace.call(np.take, x, sources, axis))
    ones: list[Index] = [1] * x.ndim
    return _repeated(trace, x, replaced(ones, axis, *shape_of(trace, repeats)), is_inner=True)
