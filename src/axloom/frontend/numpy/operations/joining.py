"""Functions whose elements come from one place or another, by position."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from axloom.frontend.numpy.failures import require
from axloom.frontend.numpy.number import is_host_scalar
from axloom.frontend.numpy.operations.operands import (
    as_array,
    axis_of,
    delivered,
    index_of,
    indices_of,
    shape_of,
    spread,
)
from axloom.frontend.numpy.operations.pointwise import laid_out
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.frontend.numpy.tracer import Tracer
from axloom.frontend.rearranging import inside, joined, replaced, reshaped
from axloom.ir.builder import Point
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.index import Index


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
    tensor = trace.build.map(
        shape, lambda i: joined(filled, axis, i, target) if filled else const(0, target)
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
    require(
        x.ndim and 0 not in x.extents and type(pad_width) is not dict, "its arguments are unusual"
    )
    require(mode in ("constant", "edge", "wrap", "reflect", "symmetric"), f"its mode is {mode}")
    values = options.pop("constant_values", 0) if mode == "constant" else 0
    require(not options, "it is given an unusual option")
    widths = _pairs(pad_width, x.ndim)
    amounts = [shape_of(trace, pair) for pair in widths]
    if mode == "constant" and not np.ndim(values):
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
    require(width + skipped <= length, "its margin is wider than the array")
    if mode == "wrap":
        return along(x, axis, length - width, None)
    return along(along(x, axis, skipped, width + skipped), axis, None, None, -1)


@lowers(np.roll)
def roll(trace: Trace, a: Any, shift: Any, axis: Any = None) -> Tracer:
    x: Any = as_array(trace, a)
    if axis is None:
        rolled: Tracer = roll(trace, x.flatten(), shift, 0).reshape(x.shape)
        return rolled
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

    def element(i: Point) -> Expr:
        source = i[axis] - shift
        return when([source], x[replaced(i, axis, source)], x[replaced(i, axis, source + length)])

    return trace.build.map(x.shape, element)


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
    require(is_host_scalar(repeats), "the size of its result depends on data")
    x = as_array(trace, a)
    x, axis = (x.flatten(), 0) if axis is None else (x, axis_of(axis, x.ndim))
    ones: list[Index] = [1] * x.ndim
    return _repeated(trace, x, replaced(ones, axis, *shape_of(trace, repeats)), is_inner=True)
