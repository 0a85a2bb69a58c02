"""New arrays, copies and casts, and the order in which NumPy lays them out.

NumPy's dispatch protocols skip constructors, so traced code reaches those by a stand-in for `np`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import Number, example_of, is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import (
    Annotated,
    ArrayMemory,
    is_contiguous,
    strides_in_order,
)
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_item,
    as_mask,
    as_operand,
    converted,
    index_of,
    never_scalar,
    on_axis,
    promoted,
    scalar_element,
    shape_of,
    spread,
    write,
    write_where,
)
from axloom.frontend.numpy.operations.registry import expect, lowers, lowers_each
from axloom.frontend.numpy.trace import Trace, ir_dtype
from axloom.frontend.recognition import INTRINSICS
from axloom.ir.expr import Tensor, index_value
from axloom.ir.index import ceil_div, hint
from axloom.nesting import leaves
from axloom.ops import require
from axloom.ops.joining import triangle
from axloom.sharding.annotations import fault_in


@lowers(np.full, constructs=True)
def full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    extents = shape_of(trace, shape)
    dtype = as_array(trace, fill_value).dtype if dtype is None else np.dtype(dtype)
    value = spread(trace, fill_value, extents, dtype)
    return laid_out(trace, trace.build.map(extents, value), order)


@lowers_each({np.zeros: 0, np.empty: 0, np.ones: 1}, constructs=True)
def filled(value: int, trace: Trace, shape: Any, dtype: Any = None, order: str = "C") -> Tracer:
    return full(trace, shape, value, np.dtype(dtype), order)


@lowers(np.full_like)
def full_like(
    trace: Trace,
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Tracer:
    x = as_array(trace, a)
    dtype = x.dtype if dtype is None else dtype
    result = full(trace, x.shape if shape is None else shape, fill_value, dtype)
    if result.ndim != x.ndim:
        require(order in "CK", "its order depends on an array of another rank")
        return result
    return laid_out(trace, result.tensor, order, x)


@lowers_each({np.zeros_like: 0, np.empty_like: 0, np.ones_like: 1})
def filled_like(value: int, trace: Trace, a: Any, *args: Any, **options: Any) -> Tracer:
    return full_like(trace, a, value, *args, **options)


@lowers(np.arange, constructs=True)
def arange(trace: Trace, *bounds: Any, dtype: Any = None) -> Tracer:
    require(all(type(example_of(bound)) is int for bound in bounds), "its bounds are no integers")
    kind = np.dtype(np.int64 if dtype is None else dtype)
    require(kind in (np.int64, np.float64) or len(bounds) == 1, "its dtype may round its bounds")
    require(kind.kind != "b" and kind != np.float16, "its dtype is unusual")
    require(all(abs(bound) < 2**53 for bound in bounds), "its bounds are too large")
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    first, last, stride = index_of(trace, start), index_of(trace, stop), int(step)
    distance = last - first if stride > 0 else first - last
    count = trace.sizes.extent(trace.sizes.larger(ceil_div(distance, abs(stride)), 0))
    target = ir_dtype(kind)
    tensor = trace.build.map((count,), lambda i: index_value(first + i[0] * stride).to(target))
    return laid_out(trace, tensor, "C")


@lowers(np.linspace)
def linspace(trace: Trace, start: Any, stop: Any, num: Any = 50, endpoint: bool = True) -> Any:
    require(not (np.ndim(start) or np.ndim(stop)) and num > 1, "its arguments are unusual")
    dtype = promoted(as_operand(trace, start), as_operand(trace, stop), 1.0)
    first, last = (trace.call(np.asarray, end, dtype) for end in (start, stop))
    points = arange(trace, num, dtype=dtype) * ((last - first) / (num - int(endpoint))) + first
    if endpoint:
        points[-1] = last
    return points


@lowers(np.eye, constructs=True)
def eye(
    trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: str = "C"
) -> Tracer:
    lower = tri(trace, N, M, k, dtype).tensor
    return laid_out(trace, triangle(trace.build, lower, index_of(trace, k), lower=False), order)


@lowers(np.tri, constructs=True)
def tri(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tracer:
    ones = filled(1, trace, (N, N if M is None else M), dtype).tensor
    return laid_out(trace, triangle(trace.build, ones, index_of(trace, k), lower=True), "C")


lowers(np.identity, constructs=True)(lambda trace, n, dtype=None: eye(trace, n, dtype=dtype))


@lowers(np.array)
def array(
    trace: Trace,
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
) -> Any:
    if dtype is not None and not isinstance(object, Tracer):
        object = _with_scalars_as(trace, object, np.dtype(dtype))
    x = never_scalar(as_array(trace, object))
    result = astype(trace, x, x.dtype if dtype is None else dtype, order or "K", copy=bool(copy))
    require(copy is not False or result is object, "it may not copy")
    return result[(None,) * (ndmin - result.ndim)] if ndmin > result.ndim else result


def _with_scalars_as(trace: Trace, value: Any, dtype: np.dtype[Any]) -> Any:
    """Convert each item straight to `dtype`, since promoting them together first could round."""
    if is_host_scalar(value):
        return Tracer.fresh(trace, trace.build.map((), lambda _: scalar_element(value, dtype)))
    if type(value) in (list, tuple) and any(isinstance(v, Tracer | Number) for v in leaves(value)):
        return [_with_scalars_as(trace, as_item(trace, item, dtype), dtype) for item in value]
    if type(value) in (list, tuple):
        return as_array(trace, np.array(value, dtype))
    return converted(as_array(trace, value), dtype)


@lowers(np.asarray, np.asanyarray)
def asarray(
    trace: Trace, a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None
) -> Any:
    return array(trace, a, dtype, copy=copy, order=order)


@lowers_each({np.ascontiguousarray: "C", np.asfortranarray: "F"})
def in_order(order: str, trace: Trace, a: Any, dtype: Any = None) -> Any:
    return array(trace, a, dtype, copy=None, order=order, ndmin=1)


@lowers(np.meshgrid)
def meshgrid(
    trace: Trace, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Any, ...]:
    require(copy and indexing in ("xy", "ij"), "it gives writable broadcast views")
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    lines = [on_axis(as_array(trace, x), place, len(xi)) for x, place in zip(xi, places)]
    return tuple(grid.copy() for grid in (lines if sparse else np.broadcast_arrays(*lines)))


@lowers_each({np.dtype(code).type: np.dtype(code) for code in "?bhilBHILefd"})
def scalar_type(dtype: np.dtype[Any], trace: Trace, value: Any) -> Tracer:
    """A call such as `np.float32(x)`."""
    x = as_array(trace, value)
    if x.ndim:
        return astype(trace, x, dtype, copy=False)
    return Tracer.fresh(trace, converted(x, dtype).tensor)


def laid_out(trace: Trace, tensor: Tensor, order: str | None, like: Tracer | None = None) -> Tracer:
    """A new array in the order "C" or "F", or as "K" and "A" take it from `like`."""
    axes, order = list(range(len(tensor.shape))), (order or ("C" if like is None else "K")).upper()
    if order not in ("C", "F") and (like is None or order not in ("A", "K")):
        raise ValueError("order not understood")
    is_certain = True
    if like is not None and order in "AK":
        is_certain = like.memory.is_layout_certain
        if has_order(like, "C") or (order == "A" and not has_order(like, "F")):
            order = "C"
        elif has_order(like, "F"):
            order = "F"
        else:
            axes.sort(key=lambda axis: -abs(hint(like.steps[axis])))
    strides = strides_in_order(tensor.shape, axes[::-1] if order == "F" else axes)
    return Tracer(trace, ArrayMemory(tensor, strides, is_certain))


def has_order(x: Tracer, order: str) -> bool:
    way = -1 if order == "F" else 1
    return is_contiguous(x.owner.sizes, x.extents[::way], x.steps[::way])


@lowers(np.ndarray.astype)
def astype(
    trace: Trace,
    x: Tracer,
    dtype: Any,
    order: str = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tracer:
    expect(np.can_cast(x.dtype, dtype, casting), "the cast is not allowed", TypeError)
    if x.is_scalar:
        return converted(x, np.dtype(dtype))
    reusable = not copy and x.dtype == np.dtype(dtype)
    fits = order == "K" or any(has_order(x, way) for way in ("CF" if order == "A" else order))
    if reusable and fits and (order == "K" or x.memory.is_layout_certain):
        return x
    result = laid_out(trace, converted(x, np.dtype(dtype)).tensor, order, x)
    if reusable and not x.memory.is_layout_certain:
        x.memory.entangle(result.memory)
    return result


lowers(np.astype)(lambda trace, x, dtype, *, copy=True: astype(trace, x, dtype, copy=copy))


@lowers(np.copy)
def copy_function(trace: Trace, a: Any, order: str = "K") -> Tracer:
    x = as_array(trace, a)
    return laid_out(trace, x.tensor, order, x)


@lowers(np.ndarray.copy)
def copy_method(trace: Trace, x: Tracer, order: str = "C") -> Tracer:
    return x if x.is_scalar else laid_out(trace, x.tensor, order, x)


@lowers(np.ndarray.fill)
def fill(trace: Trace, x: Tracer, value: Any) -> None:
    require(np.ndim(value) == 0, "it is given an array")
    write(x, as_item(trace, value, x.dtype))


@lowers(np.copyto)
def copyto(trace: Trace, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    require(isinstance(dst, Tracer), "it writes to an array that is not traced")
    source = as_operand(trace, src)
    is_weak = type(example_of(source)) in (int, float)
    if not np.can_cast(promoted(source, dst) if is_weak else promoted(source), dst.dtype, casting):
        raise TypeError("the cast is not allowed")
    if where is True:
        write(dst, source)
    else:
        write_where(dst, as_mask(trace, where), source)


@lowers(np.putmask)
def putmask(trace: Trace, a: Any, mask: Any, values: Any) -> None:
    chosen, shape = converted(as_array(trace, mask), bool), as_array(trace, a).extents
    require(trace.sizes.same_shape(chosen.extents, shape), "it flattens its mask")
    require(not np.ndim(values) or np.shape(values) == np.shape(a), "it repeats its values")
    copyto(trace, a, values, "safe", chosen)


@lowers(INTRINSICS["barrier"])
def barrier(trace: Trace, x: Any) -> Any:
    """Returns `x` itself, as it does outside a trace, so the barrier covers the base of a view."""
    require(isinstance(x, Tracer), "it takes one array")
    whole = Tracer(trace, x.memory).tensor
    if whole not in trace.inputs:
        x.memory.tensor = trace.build.barrier(whole)
    return x


@lowers(INTRINSICS["shard"])
def shard(trace: Trace, x: Any, *mesh_dims: str | None) -> Any:
    require(isinstance(x, Tracer), "it takes one array")
    if problem := fault_in(mesh_dims, len(x.extents), "the tensor"):
        trace.give_up(*problem)
    view = Annotated(mesh_dims, trace.build.origin)
    return x.viewed(view, x.extents, x.steps) if x.extents else x
