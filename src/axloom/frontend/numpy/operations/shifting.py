"""Padding, rolling, repeating and triangles: a choice by position among one array's elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.operations.joining import along, concatenate
from axloom.frontend.numpy.operations.operands import (
    as_array,
    axis_of,
    index_of,
    indices_of,
    shape_of,
    spread,
)
from axloom.frontend.numpy.operations.pointwise import laid_out
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, require
from axloom.frontend.rearranging import inside, replaced, reshaped, rolled
from axloom.frontend.numpy.recording.failures import require
from axloom.frontend.numpy.recording.trace import Trace
from axloom.ir.builder import Point
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index
from axloom.ops.rearranging import inside, replaced, reshaped, rolled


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
