"""New arrays. Constructors do not dispatch, so traced code reaches these by its own `np`."""

from __future__ import annotations

from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import Number, example_of, is_host_scalar
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_item,
    as_operand,
    converted,
    index_of,
    never_scalar,
    promoted,
    scalar_element,
    shape_of,
    spread,
)
from axloom.frontend.numpy.operations.pointwise import astype, laid_out
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, ir_dtype, require
from axloom.ir.builder import Point
from axloom.ir.expr import Expr, const, index_value, when
from axloom.ir.index import ceil_div
from axloom.nesting import leaves


@lowers(np.full, constructs=True)
def full(trace: Trace, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tracer:
    extents = shape_of(trace, shape)
    dtype = as_array(trace, fill_value).dtype if dtype is None else np.dtype(dtype)
    return laid_out(
        trace, trace.build.map(extents, spread(trace, fill_value, extents, dtype)), order
    )


@lowers(np.zeros, np.empty, constructs=True)
def zeros(trace: Trace, shape: Any, dtype: Any = None, order: str = "C") -> Tracer:
    return full(trace, shape, 0, np.dtype(dtype), order)


@lowers(np.ones, constructs=True)
def ones(trace: Trace, shape: Any, dtype: Any = None, order: str = "C") -> Tracer:
    return full(trace, shape, 1, np.dtype(dtype), order)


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
    filled = full(trace, x.shape if shape is None else shape, fill_value, dtype)
    if filled.ndim != x.ndim:
        require(order in "CK", "its order depends on an array of another rank")
        return filled
    return laid_out(trace, filled.tensor, order, x)


@lowers(np.zeros_like, np.empty_like)
def zeros_like(trace: Trace, a: Any, *args: Any, **options: Any) -> Tracer:
    return full_like(trace, a, 0, *args, **options)


@lowers(np.ones_like)
def ones_like(trace: Trace, a: Any, *args: Any, **options: Any) -> Tracer:
    return full_like(trace, a, 1, *args, **options)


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
    offset, one = index_of(trace, k), const(1, ir_dtype(dtype))

    def element(i: Point) -> Expr:
        distance = i[1] - i[0] - offset
        return when([distance, -distance], one, 0)

    shape = shape_of(trace, (N, N if M is None else M))
    return laid_out(trace, trace.build.map(shape, element), order)


@lowers(np.identity, constructs=True)
def identity(trace: Trace, n: Any, dtype: Any = None) -> Tracer:
    return eye(trace, n, dtype=dtype)


@lowers(np.tri, constructs=True)
def tri(trace: Trace, N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Tracer:
    offset, one = index_of(trace, k), const(1, ir_dtype(dtype))
    shape = shape_of(trace, (N, N if M is None else M))
    return laid_out(
        trace, trace.build.map(shape, lambda i: when([i[0] + offset - i[1]], one, 0)), "C"
    )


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
    """Each item goes straight to `dtype`, with no common type on the way to round it."""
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


@lowers(np.ascontiguousarray)
def ascontiguousarray(trace: Trace, a: Any, dtype: Any = None) -> Any:
    return array(trace, a, dtype, copy=None, order="C", ndmin=1)


@lowers(np.asfortranarray)
def asfortranarray(trace: Trace, a: Any, dtype: Any = None) -> Any:
    return array(trace, a, dtype, copy=None, order="F", ndmin=1)


@lowers(np.meshgrid)
def meshgrid(
    trace: Trace, *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> tuple[Any, ...]:
    require(copy and indexing in ("xy", "ij"), "it gives writable broadcast views")
    places = list(range(len(xi)))
    if indexing == "xy":
        places[:2] = places[:2][::-1]
    lines = [
        as_array(trace, x).reshape([-1 if axis == place else 1 for axis in range(len(xi))])
        for x, place in zip(xi, places)
    ]
    return tuple(grid.copy() for grid in (lines if sparse else np.broadcast_arrays(*lines)))


def _scalar_type(kind: type[np.generic]) -> None:
    @lowers(kind)
    def cast(trace: Trace, value: Any) -> Tracer:
        x = as_array(trace, value)
        if x.ndim:
            return astype(trace, x, kind, copy=False)
        return Tracer.fresh(trace, converted(x, kind).tensor)


for _code in "?bhilBHILefd":
    _scalar_type(np.dtype(_code).type)
