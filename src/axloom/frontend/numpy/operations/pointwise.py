"""Elementwise functions that are no ufunc, casts and copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import example_of
from axloom.frontend.numpy.arrays.tracer import Tracer
from axloom.frontend.numpy.arrays.views import Annotated, Memory, is_contiguous, strides_in_order
from axloom.frontend.numpy.operations.operands import (
    as_array,
    as_item,
    as_mask,
    as_operand,
    converted,
    delivered,
    elementwise,
    never_scalar,
    promoted,
    write,
    write_where,
)
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, require
from axloom.frontend.recognition import INTRINSICS
from axloom.ir.builder import Point
from axloom.ir.expr import Tensor, select
from axloom.ir.index import hint
from axloom.sharding.annotations import fault_in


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
    return Tracer(trace, Memory(tensor, strides, is_certain))


def has_order(x: Tracer, order: str) -> bool:
    way = -1 if order == "F" else 1
    shape: Point = x.extents[::way]
    return is_contiguous(x.owner.sizes, shape, x.steps[::way])


@lowers(np.where)
def where(trace: Trace, condition: Any, *sides: Any) -> Tracer:
    require(sides, "the size of its result depends on data")
    a, b = (as_operand(trace, side) for side in sides)
    dtype = promoted(a, b)
    operands = [as_operand(trace, condition), a, b]
    return never_scalar(elementwise(trace, select, operands, [np.dtype(bool), dtype, dtype]))


@lowers(np.select)
def choose_first(trace: Trace, condlist: Any, choicelist: Any, default: Any = 0) -> Tracer:
    choices = [as_operand(trace, choice) for choice in (*choicelist, default)]
    dtype, result = promoted(*choices), choices.pop()
    for condition, choice in list(zip(condlist, choices, strict=True))[::-1]:
        mask = as_array(trace, condition)
        if mask.dtype != bool:
            raise TypeError("a condition is not boolean")
        result = elementwise(trace, select, [mask, choice, result], [mask.dtype, dtype, dtype])
    return never_scalar(result)


@lowers(np.clip, np.ndarray.clip)
def clip(
    trace: Trace,
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Tracer:
    x = as_array(trace, a)
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    if x.dtype.kind in "iu":  # A Python integer beyond the dtype's range is no bound.
        limits = np.iinfo(x.dtype)
        low = None if type(example_of(low)) is int and low < limits.min else low
        high = None if type(example_of(high)) is int and high > limits.max else high
    bounds = [as_operand(trace, bound) for bound in (low, high) if bound is not None]
    result: Any = converted(x, promoted(x, *bounds))
    result = result if low is None else np.maximum(result, low)
    result = result if high is None else np.minimum(result, high)
    return delivered(result if bounds else result.copy("K"), out)


@lowers(np.round, np.around)
def round_(trace: Trace, a: Tracer, decimals: int = 0, out: Any = None) -> Tracer:
    x: Any = a
    decimals = int(decimals)
    require(a.dtype.kind == "f" or (a.dtype != bool and decimals >= 0), "it rounds integers")
    require(abs(decimals) < 23, "its power of ten is not exact")
    unit = 10.0 ** abs(decimals)
    if a.dtype.kind != "f":
        return delivered(+x, out)
    if decimals == 0:
        return delivered(np.rint(x), out)
    return delivered(np.rint(x * unit) / unit if decimals > 0 else np.rint(x / unit) * unit, out)


@lowers(np.nan_to_num)
def nan_to_num(
    trace: Trace, x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    result: Any = x.copy("K") if copy else x
    if x.dtype.kind == "f":
        limits, old = np.finfo(x.dtype), x.copy()
        result = result[...]
        np.copyto(result, nan, where=np.isnan(old))
        np.copyto(result, limits.max if posinf is None else posinf, where=old == np.inf)
        np.copyto(result, limits.min if neginf is None else neginf, where=old == -np.inf)
    return (result if copy else x) if result.ndim else result[()]


@lowers(np.isposinf)
def isposinf(trace: Trace, x: Any) -> Any:
    return x == np.inf


@lowers(np.isneginf)
def isneginf(trace: Trace, x: Any) -> Any:
    return x == -np.inf


@lowers(np.isclose)
def isclose(
    trace: Trace, a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Any:
    a, b = as_operand(trace, a), as_operand(trace, b) * 1.0
    close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@lowers(np.sinc)
def sinc(trace: Trace, x: Any) -> Any:
    angle = np.pi * x
    angle = np.where(angle, angle, np.finfo(angle.dtype).eps)
    return np.sin(angle) / angle


@lowers(np.polyval)
def polyval(trace: Trace, p: Any, x: Any) -> Any:
    points: Any = as_array(trace, x)
    total = np.zeros_like(points)
    for coefficient in as_array(trace, p):
        total = total * points + coefficient
    return total


@lowers(np.real)
def real(trace: Trace, val: Tracer) -> Tracer:
    return val


@lowers(np.fix)
def fix(trace: Trace, x: Any) -> Any:
    return np.trunc(x)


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
    if not np.can_cast(x.dtype, dtype, casting):
        raise TypeError("the cast is not allowed")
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


@lowers(np.astype)
def astype_function(trace: Trace, x: Tracer, dtype: Any, *, copy: bool = True) -> Tracer:
    return astype(trace, x, dtype, copy=copy)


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
    chosen = converted(as_array(trace, mask), bool)
    require(
        trace.sizes.same_shape(chosen.extents, as_array(trace, a).extents), "it flattens its mask"
    )
    require(not np.ndim(values) or np.shape(values) == np.shape(a), "it repeats its values")
    copyto(trace, a, values, "safe", chosen)


@lowers(INTRINSICS["barrier"])
def barrier(trace: Trace, x: Any) -> Any:
    """`x` itself, as outside a trace, so the barrier is around all the memory that it views."""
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
