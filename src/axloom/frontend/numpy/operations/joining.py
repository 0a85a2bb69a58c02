"""Joining, splitting, padding, rolling and repeating arrays."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, starmap
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.objects.known import SUBSCRIPTED
from axloom.frontend.numpy.operations.creation import laid_out
from axloom.frontend.numpy.operations.operands import (
    along,
    as_array,
    as_operand,
    axis_of,
    delivered,
    index_of,
    indices_of,
    promoted,
    shape_of,
    spread,
    with_axis,
)
from axloom.frontend.numpy.operations.registry import expect, lowers, lowers_each
from axloom.frontend.numpy.operations.shapes import at_least
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.builder import Point, Shape
from axloom.ir.expr import Expr
from axloom.ir.index import hint
from axloom.ops import joining, rearranging, require
from axloom.ops.rearranging import replaced


@lowers(np.concatenate)
def concatenate(
    trace: Trace, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None
) -> Any:
    parts = [as_array(trace, part) for part in arrays]
    if axis is None:
        require(not any(map(is_host_scalar, arrays)), "it joins Python numbers")
        parts, axis = [part.flatten() for part in parts], 0
    axis, dtype = axis_of(axis, parts[0].ndim), promoted(*parts) if dtype is None else dtype
    for part in parts:
        others = (replaced(x.extents, axis, 1) for x in (parts[0], part))
        expect(trace.sizes.same_shape(*others), "the parts differ in shape")
        expect(np.can_cast(part.dtype, dtype, "same_kind"), "the cast is not allowed", TypeError)
    tensor = joining.concatenate(trace.build, [x.tensor for x in parts], axis, ir_dtype(dtype))
    return delivered(Tracer.fresh(trace, tensor, parts), out)


@lowers(np.stack)
def stack(trace: Trace, arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Any:
    parts = [as_array(trace, part) for part in arrays]
    expect(all(trace.sizes.same_shape(x.extents, parts[0].extents) for x in parts), "they differ")
    key = (*[slice(None)] * axis_of(axis, parts[0].ndim + 1), None)
    return concatenate(trace, [part[key] for part in parts], axis, out, dtype=dtype)


def _stacked(trace: Trace, arrays: Any, rank: int, axis: int, dtype: Any = None) -> Any:
    """Concatenate the arrays, once each has at least `rank` axes."""
    return concatenate(trace, [at_least(rank, trace, x) for x in arrays], axis, dtype=dtype)


def _as_columns(trace: Trace, arrays: Any) -> list[Any]:
    parts = [at_least(1, trace, x) for x in arrays]
    return [x[:, None] if x.ndim == 1 else x for x in parts]


@lowers(np.hstack)
def hstack(trace: Trace, tup: Any, *, dtype: Any = None) -> Any:
    parts = [as_array(trace, part) for part in tup]
    return _stacked(trace, parts, 1, int(parts[0].ndim > 1), dtype)


def _in_one_dtype(trace: Trace, key: Any) -> list[Any]:
    """The items of `np.r_[key]`, with numbers in the dtype of the arrays beside them."""
    items = key if type(key) is tuple else (key,)
    require(not any(type(item) in (str, slice) for item in items), "it is given a directive")
    operands = [as_operand(trace, item) for item in items]
    return [trace.call(np.asarray, operand, promoted(*operands)) for operand in operands]


lowers(np.vstack)(lambda trace, tup, *, dtype=None: _stacked(trace, tup, 2, 0, dtype))
lowers(np.dstack)(lambda trace, tup: _stacked(trace, tup, 3, 2))
lowers(np.column_stack)(lambda trace, tup: concatenate(trace, _as_columns(trace, tup), 1))
lowers(SUBSCRIPTED["r_"])(lambda trace, key: _stacked(trace, _in_one_dtype(trace, key), 1, 0))


@lowers(SUBSCRIPTED["c_"])
def columns(trace: Trace, key: Any) -> Any:
    return concatenate(trace, _as_columns(trace, _in_one_dtype(trace, key)), -1)


@lowers(np.append)
def append(trace: Trace, arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate(trace, [as_array(trace, arr), as_array(trace, values)], axis)


def _spliced(trace: Trace, arr: Any, position: Any, axis: Any, removed: int, *new: Any) -> Any:
    """Take `removed` slices out of `arr` at `position`, and put in one of each `new` value."""
    is_single = is_host_scalar(position) and type(position) is not bool
    require(is_single, "it is given several positions")
    x, axis = with_axis(trace, arr, axis)
    if not -x.shape[axis] <= position <= x.shape[axis] - removed:
        raise IndexError("the position is out of bounds")
    position = position + x.shape[axis] if position < 0 else position
    added = [trace.call(np.full, replaced(x.shape, axis, 1), value, x.dtype) for value in new]
    parts = [along(x, axis, None, position), *added, along(x, axis, position + removed, None)]
    return laid_out(trace, concatenate(trace, parts, axis).tensor, "A", as_array(trace, arr))


lowers(np.delete)(lambda trace, arr, obj, axis=None: _spliced(trace, arr, obj, axis, 1))


@lowers(np.insert)
def insert(trace: Trace, arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    require(not np.ndim(values), "it inserts an array")
    return _spliced(trace, arr, obj, axis, 0, values)


@lowers(np.array_split)
def array_split(trace: Trace, ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    require(-ary.ndim <= axis < ary.ndim, "its axis is out of range")
    length = ary.shape[axis]
    if np.ndim(indices_or_sections):
        borders = [0, *indices_or_sections, length]
    else:
        count = int(indices_or_sections)
        expect(count > 0, "number sections must be larger than 0.")
        extra = 0 if length % count == 0 else int(length % count)
        borders = [k * (length // count) + min(k, extra) for k in range(count + 1)]
    return [along(ary, axis % ary.ndim, start, stop) for start, stop in pairwise(borders)]


@lowers(np.split)
def split(trace: Trace, ary: Tracer, indices_or_sections: Any, axis: int = 0) -> list[Any]:
    parts = array_split(trace, ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(parts):
        raise ValueError("array split does not result in an equal division")
    return parts


@lowers_each({np.hsplit: 1, np.vsplit: 0})
def split_along(axis: int, trace: Trace, ary: Tracer, indices_or_sections: Any) -> list[Any]:
    require(ary.ndim > 1 - axis, "its array has too few axes")
    return split(trace, ary, indices_or_sections, min(axis, ary.ndim - 1))


def _pairs(given: Any, rank: int) -> Sequence[Sequence[Any]]:
    """A (before, after) for each axis, from any of the ways to write them."""
    if not np.ndim(given):
        return [(given, given)] * rank
    rows = [list(row) for row in given] if np.ndim(given[0]) else [list(given)]
    if len(rows) not in (1, rank) or any(len(row) not in (1, 2) for row in rows):
        raise ValueError("the pairs do not broadcast")
    return [(row[0], row[-1]) for row in rows] * (rank // len(rows))


@lowers(np.pad)
def pad(trace: Trace, array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    x = as_array(trace, array)
    require(x.ndim and type(pad_width) is not dict, "its arguments are unusual")
    require(mode == "constant" or 0 not in x.extents, "its array is empty")
    require(mode in ("constant", "edge", "wrap", "reflect", "symmetric"), f"its mode is {mode}")
    values = options.pop("constant_values", 0) if mode == "constant" else 0
    if mode in ("reflect", "symmetric"):
        require(options.pop("reflect_type", "even") == "even", "its reflection is odd")
    require(not options, "it is given an unusual option")
    amounts, tensor = [shape_of(trace, pair) for pair in _pairs(pad_width, x.ndim)], x.tensor

    def filler(value: Any) -> Expr:
        return spread(trace, value, (), x.dtype)(())

    if mode != "constant":
        margins = [(n + (mode == "reflect"), e) for two, e in zip(amounts, x.extents) for n in two]
        is_wide = mode != "edge" and not all(starmap(trace.sizes.at_most, margins))
        tensor = joining.extend(trace.build, tensor, amounts, mode, is_wide)
    elif not np.ndim(values):
        tensor = joining.pad(trace.build, tensor, amounts, filler(values))
    else:
        for axis, (before, after) in enumerate(amounts):
            for pair, value in zip([(before, 0), (0, after)], _pairs(values, x.ndim)[axis]):
                side: Sequence[Shape] = replaced([(0, 0)] * x.ndim, axis, pair)
                tensor = joining.pad(trace.build, tensor, side, filler(value))
    return laid_out(trace, tensor, "A", x)


@lowers(np.roll)
def roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Any:
    x: Any = as_array(trace, a)
    if axis is None:
        return roll(trace, x.flatten(), shift, 0).reshape(x.shape)
    shifts, axes, tensor = indices_of(trace, shift), indices_of(trace, axis), x.tensor
    for k in range(*np.broadcast_shapes(len(shifts), len(axes))):
        dim, by = axis_of(trace.sizes.fixed(axes[k % len(axes)]), x.ndim), shifts[k % len(shifts)]
        if 0 not in x.extents:
            length = x.extents[dim]
            # A guard spares the kernel a remainder by a symbolic length.
            is_short = isinstance(by, int) and trace.sizes.at_most(abs(by), length)
            by = by + length * (hint(by) < 0) if is_short else by % length
            tensor = joining.roll(trace.build, tensor, by, dim)
    return laid_out(trace, tensor, "K", x)


@lowers_each({np.tril: True, np.triu: False})
def triangle(lower: bool, trace: Trace, m: Any, k: Any = 0) -> Tracer:
    x, offset = as_array(trace, m), index_of(trace, k)
    require(x.ndim > 1, "it is given a vector")
    return Tracer.fresh(trace, joining.triangle(trace.build, x.tensor, offset, lower))


@lowers(np.tile)
def tile(trace: Trace, A: Any, reps: Any) -> Any:
    x, copies = as_array(trace, A), shape_of(trace, reps)
    copies = (1,) * (x.ndim - len(copies)) + copies
    return Tracer.fresh(trace, rearranging.repeat(trace.build, x.tensor, copies))[...]


@lowers(np.repeat)
def repeat(trace: Trace, a: Any, repeats: Any, axis: Any = None) -> Any:
    x, axis = with_axis(trace, a, axis)
    if not is_host_scalar(repeats):
        counts = as_array(trace, repeats).contents()
        require(counts is not None, "the size of its result depends on data")
        sources = np.repeat(np.arange(trace.sizes.fixed(x.extents[axis])), counts)
        return trace.call(np.take, x, sources, axis)
    copies: Point = replaced([1] * x.ndim, axis, shape_of(trace, repeats)[0])
    return Tracer.fresh(trace, rearranging.repeat(trace.build, x.tensor, copies, True), [])
