"""Subscripts, and the functions that read or write at positions that arrays give."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import example_of, is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import AxisKey, Slice, View
from axloom.frontend.numpy.operations.elementwise import loop_dtypes
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_item,
    as_operand,
    axis_of,
    converted,
    delivered,
    index_of,
    never_scalar,
    on_axis,
    shape_of,
    spread,
    with_axis,
    write,
    write_where,
)
from axloom.frontend.numpy.operations.reductions import combiner_of
from axloom.frontend.numpy.operations.registry import expect, lowers, ufunc_method
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, index_value
from axloom.ir.index import Index, ceil_div
from axloom.ops import require
from axloom.ops.indexing import checked, indexed, scatter, scatter_sum, slices_at
from axloom.ops.rearranging import Selection, Span, replaced


@dataclass(frozen=True)
class Indexed(View):
    """A subscript with index arrays. `indices` has one of those, or None, for each axis."""

    indices: tuple[Tensor | None, ...]
    selection: Selection

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return self.selection.read(build, base)

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return scatter(build, base, self.selection, value.__getitem__)


def _span(trace: Trace, key: slice, extent: Index) -> Span:
    sizes = trace.sizes
    step = 1 if key.step is None else operator.index(key.step)
    expect(step != 0, "slice step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def bound(given: Any, default: Index) -> Index:
        if given is None:
            return default
        position = index_of(trace, given)
        if sizes.at_most(0, position):
            return sizes.smaller(position, high)
        return sizes.larger(position + extent, low)

    start = bound(key.start, low if step > 0 else high)
    stop = bound(key.stop, high if step > 0 else low)
    distance = sizes.larger(stop - start if step > 0 else start - stop, 0)
    count = sizes.extent(ceil_div(distance, abs(step)))
    return Span(start if count != 0 else 0, count, 1 if count in (0, 1) else step)


def _position(trace: Trace, key: Any, extent: Index) -> Index:
    position = index_of(trace, key)
    if not trace.sizes.at_most(0, position):
        position += extent
    if not (trace.sizes.at_most(0, position) and trace.sizes.at_most(position, extent - 1)):
        raise IndexError("index out of bounds")
    return position


def _parts(trace: Trace, key: Any) -> list[Any]:
    """The parts of a subscript, each a slice, None, Ellipsis, an integer or a traced array."""
    parts = []
    for part in key if isinstance(key, tuple) else (key,):
        if is_host_scalar(part):
            require(not isinstance(part, bool | np.bool_), "it is indexed by one boolean")
            if not isinstance(example_of(part), int | np.integer):
                raise IndexError("an index is no integer")
        elif part is not None and part is not ... and type(part) is not slice:
            is_empty_list = type(part) in (list, tuple) and not part
            part = as_array(trace, np.zeros(0, int) if is_empty_list else part)
            expect(part.dtype.kind != "f", "an index array holds no integers", IndexError)
        parts.append(part)
    return parts


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tracer) and part.dtype == bool


def _expanded(parts: list[Any], rank: int) -> list[Any]:
    """Add a whole slice for each axis that no part names.

    An Ellipsis stays, since index arrays on either side of one do not count as adjacent.
    """
    ellipses = [k for k, part in enumerate(parts) if part is ...]
    named = sum(p.ndim if _is_mask(p) else 1 for p in parts if p is not None and p is not ...)
    expect(named <= rank and len(ellipses) <= 1, "too many indices", IndexError)
    place = ellipses[0] if ellipses else len(parts)
    return [*parts[:place], *[slice(None)] * (rank - named), *parts[place:]]


def _sliced(x: Tracer, parts: Sequence[Any]) -> Tracer:
    entries: list[AxisKey] = []
    extents = iter(x.extents)
    for part in parts:
        if part is None:
            entries.append(None)
        elif part is not ...:
            resolve = _span if type(part) is slice else _position
            entries.append(resolve(x.owner, part, next(extents)))
    if entries == [Span(0, extent) for extent in x.extents]:
        return x.viewed(None, x.extents, x.steps)
    view = Slice(tuple(entries))
    return x.viewed(view, view.shape, view.strides(x.steps))


def _without_masks(x: Tracer, parts: list[Any]) -> list[Any]:
    """A mask that is known while tracing becomes the positions that it selects."""
    trace, axis = x.owner, 0
    result: list[Any] = []
    for part in parts:
        if _is_mask(part):
            require(part.ndim, "it is indexed by one boolean")
            if not trace.sizes.same_shape(part.extents, x.extents[axis : axis + part.ndim]):
                raise IndexError("the mask has the wrong shape")
            if (mask := part.contents()) is None:
                trace.give_up(
                    "a boolean mask selects a number of elements that depends on data",
                    "Keep the shape with np.where(mask, x, other), or pass where=mask.",
                )
            result += [as_array(trace, positions) for positions in np.nonzero(mask)]
            axis += part.ndim
        else:
            result.append(part)
            axis += part is not None and part is not ...
    return result


def _selected(x: Tracer, parts: list[Any]) -> tuple[Tracer, Indexed]:
    """The view that the slices give, and what the index arrays select from it."""
    trace, parts = x.owner, _without_masks(x, parts)
    chosen = [k for k, p in enumerate(parts) if isinstance(p, Tracer) or is_host_scalar(p)]
    is_adjacent = chosen[-1] - chosen[0] == len(chosen) - 1
    first = sum(part is not ... for part in parts[: chosen[0]]) if is_adjacent else 0
    base = _sliced(x, [slice(None) if isinstance(part, Tracer) else part for part in parts])
    kept = [part for part in parts if part is not ... and not is_host_scalar(part)]
    indices = tuple(part.tensor if isinstance(part, Tracer) else None for part in kept)
    try:
        common = trace.sizes.broadcast(index.shape for index in indices if index)
    except ValueError as error:
        raise IndexError("the index arrays do not broadcast") from error
    require(all(n != 0 for n, index in zip(base.extents, indices) if index), "its axis is empty")
    selection = indexed(base.extents, indices, first)
    if (0 in selection.shape or not common) and 0 not in common:
        # Nothing may ever read through the selection, so an unused map makes NumPy's checks.
        for index, extent in zip(indices, base.extents):
            if index:
                _check_bounds(trace.build, index, extent)
    return base, Indexed(indices, selection)


def _check_bounds(build: GraphBuilder, index: Tensor, extent: Index) -> None:
    build.map(index.shape, lambda i: index_value(checked(index[i].to(DType.INT64), extent, True)))


@lowers(operator.getitem)
def getitem(trace: Trace, x: Tracer, key: Any) -> Tracer:
    parts = _expanded(_parts(trace, key), x.ndim)
    arrays = [part for part in parts if isinstance(part, Tracer)]
    if not arrays:
        result = _sliced(x, parts)
    else:
        base, view = _selected(x, parts)
        if all(array.is_scalar and array.dtype != bool for array in arrays):
            # NumPy's integer scalars index as Python's do, and give a view.
            steps = tuple(s for s, index in zip(base.steps, view.indices) if index is None)
            result = base.viewed(view, view.selection.shape, steps)
        else:
            result = Tracer.fresh(trace, view.read(trace.build, base.tensor))
    if result.ndim or any(part is ... for part in parts):
        return never_scalar(result)
    return Tracer.fresh(trace, result.tensor)


@lowers(operator.setitem)
def setitem(trace: Trace, x: Tracer, key: Any, value: Any) -> None:
    expect(not x.is_scalar, "a scalar is immutable", TypeError)
    parts = _expanded(_parts(trace, key), x.ndim)
    arrays = [part for part in parts if isinstance(part, Tracer)]
    if type(value) in (list, tuple):
        value = trace.call(np.array, value, x.dtype)
    elif not any(array.ndim for array in arrays):
        value = as_item(trace, value, x.dtype)
    if not arrays:
        target = _sliced(x, parts)
        require(target.ndim or not np.ndim(value), "it assigns an array to one element")
        write(target, value)
    elif not (len(arrays) == 1 and _is_mask(arrays[0]) and _put_under_mask(x, parts, value)):
        base, view = _selected(x, parts)
        write(base.viewed(view, view.selection.shape, ()), value)


def _put_under_mask(x: Tracer, parts: list[Any], value: Any) -> bool:
    """Writes `value` if it is the same for every selected element, and says whether it was."""
    trace = x.owner
    place, mask = next((k, part) for k, part in enumerate(parts) if _is_mask(part))
    value = as_operand(trace, value)
    before, after = parts[:place], parts[place + 1 :]
    trailing = sum(part is None or type(part) is slice for part in after)
    has_integers = any(map(is_host_scalar, parts))
    if mask.ndim == 0 or np.ndim(value) > (0 if has_integers else trailing):
        return False
    target = _sliced(x, [*before, *[slice(None)] * mask.ndim, *after])
    end = target.ndim - trailing
    if not trace.sizes.same_shape(mask.extents, target.extents[end - mask.ndim : end]):
        raise IndexError("the mask has the wrong shape")
    write_where(target, mask[(..., *[None] * trailing)], value)
    return True


@ufunc_method("at")
def fold_at(ufunc: np.ufunc, trace: Trace, a: Any, indices: Any, b: Any) -> None:
    require(isinstance(a, Tracer) and a.dtype != np.float16, "it folds into an unusual array")
    value = as_array(trace, b)
    parts = _expanded(_parts(trace, indices), a.ndim)
    require(any(isinstance(part, Tracer) for part in parts), "it is given no index array")
    base, view = _selected(a, parts)
    wide = loop_dtypes(ufunc, [a, value])[-1]
    # Integers wrap alike in any width, and floats may be summed more exactly than NumPy does.
    is_narrowed = wide.kind == a.dtype.kind == "f" or (
        wide.kind in "iu" and a.dtype.kind in "iu" and ufunc in (np.add, np.subtract)
    )
    adds_integers = a.dtype.kind == "f" and value.dtype.kind != "f"
    require(wide == a.dtype or is_narrowed or adds_integers, "it rounds after each step")
    value = converted(value, a.dtype)
    if ufunc is np.subtract:
        ufunc, value = np.add, trace.call(np.negative, value)
    terms = spread(trace, value, view.selection.shape, a.dtype)
    base.assign(
        scatter(trace.build, base.tensor, view.selection, terms, combiner_of(ufunc, a.dtype))
    )


@lowers(np.bincount)
def bincount(trace: Trace, x: Any, weights: Any = None, minlength: Any = 0) -> Tracer:
    """A value of `minlength` or more faults, and NumPy then runs the call."""
    labels = as_array(trace, x)
    require(minlength > 0, "the length of its result depends on data, unless `minlength` is given")
    if labels.ndim != 1 or not np.can_cast(labels.dtype, np.int64):
        raise (ValueError if labels.ndim != 1 else TypeError)("it takes a vector of integers")
    amounts = 1 if weights is None else as_array(trace, weights)
    if isinstance(amounts, Tracer) and not trace.sizes.same_shape(amounts.extents, labels.extents):
        raise ValueError("the weights have another length")
    shape, dtype = shape_of(trace, minlength), np.dtype(int if weights is None else float)
    bins = slices_at(shape, 0, converted(labels, np.int64).tensor)
    terms = spread(trace, amounts, labels.extents, dtype)
    return Tracer.fresh(trace, scatter_sum(trace.build, shape, ir_dtype(dtype), bins, terms))


@lowers(np.take)
def take(
    trace: Trace, a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise"
) -> Any:
    x, axis = with_axis(trace, a, axis)
    positions: Any = as_array(trace, indices)
    is_usual = positions.dtype.kind in "iu" and mode in ("raise", "wrap", "clip")
    require(is_usual, "its arguments are unusual")
    positions = converted(positions, np.int64)
    if mode != "raise":
        length = x.shape[axis]
        positions = positions % length if mode == "wrap" else positions.clip(0, length - 1)
    return delivered(x[(*[slice(None)] * axis, positions)].copy(), out)


def _key_along(trace: Trace, x: Tracer, indices: Tracer, axis: int) -> tuple[Any, ...]:
    """A subscript with `indices` along `axis`, and each element's own position along the rest."""
    expect(indices.ndim == x.ndim, "the indices have another rank")
    require(indices.dtype.kind in "iu", "its indices are no integers")
    ranges = open_mesh(trace, *(trace.call(np.arange, extent) for extent in x.shape))
    return replaced(ranges, axis_of(axis, x.ndim), indices)


@lowers(np.take_along_axis)
def take_along_axis(trace: Trace, arr: Any, indices: Any, axis: int | None = -1) -> Any:
    x, axis = with_axis(trace, arr, axis)
    return x[_key_along(trace, x, as_array(trace, indices), axis)]


@lowers(np.put_along_axis)
def put_along_axis(trace: Trace, arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    require(isinstance(arr, Tracer) and axis is not None, "it writes to a flattened array")
    arr[_key_along(trace, arr, as_array(trace, indices), axis or 0)] = values


@lowers(np.ix_)
def open_mesh(trace: Trace, *args: Any) -> tuple[Any, ...]:
    lines = [as_array(trace, arg) for arg in args]
    require(all(x.ndim == 1 and x.dtype.kind in "iu" for x in lines), "it is given a mask")
    return tuple(on_axis(x, axis, len(lines)) for axis, x in enumerate(lines))
