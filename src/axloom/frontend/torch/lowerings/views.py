"""Views, writes to views, joining and padding.

Reshapes, broadcasts, slices and splits take their extents from PyTorch, which has resolved each -1
and clamped each bound, with guards where sizes are symbolic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axloom.frontend.torch.lowerings.registry import (
    NUMBERS,
    Site,
    aten,
    fitting_scalar,
    forwards,
    lowers,
    prims,
)
from axloom.ir.builder import Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, dot, hint, is_nonnegative, maximum
from axloom.ops import axis_of, joining, rearranging, require, require_shape
from axloom.ops.convolution import Slide, windows_gradient
from axloom.ops.margins import padding_gradient
from axloom.ops.rearranging import Selection, Span, along, broadcast, filled, permuted, reshaped
from axloom.ops.scalars import Scalar

lowers(aten.alias, aten.detach, aten.lift_fresh, prims.view_of)(lambda site, x: x)
lowers(aten.expand)(lambda site, x, *_, **__: rearranging.expand(site.build, x, site.shape))
forwards(rearranging.flip, aten.flip, prims.rev)
forwards(rearranging.repeat, aten.repeat)
forwards(joining.triangle, aten.tril, lower=True)
forwards(joining.triangle, aten.triu, lower=False)


@lowers(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
def reshape(site: Site, x: Tensor, *_: Any) -> Tensor:
    return reshaped(site.build, x, site.shape)


@lowers(aten.view.dtype)
def reinterpret(site: Site, x: Tensor, dtype: object) -> Tensor:
    plain = x.dtype.itemsize == site.dtype.itemsize and DType.BOOL not in (x.dtype, site.dtype)
    require(plain, f"it views {x.dtype} as {site.dtype}")
    return x if x.dtype is site.dtype else site.result(lambda i: x[i].bitcast(site.dtype))


@lowers(aten.permute)
def permute(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    return permuted(site.build, x, [axis_of(dim, len(x.shape)) for dim in dims])


@lowers(aten.transpose.int, aten.t)
def transpose(site: Site, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    a, b = (axis_of(dim, len(x.shape)) for dim in (first, second))
    return permuted(site.build, x, [{a: b, b: a}.get(k, k) for k in range(len(x.shape))])


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(site: Site, x: Tensor, shape: Shape, dims: Sequence[int]) -> Tensor:
    return site.result(lambda i: broadcast(x, tuple(i[k] for k in dims), [shape[k] for k in dims]))


@lowers(aten.unfold)
def unfold(site: Site, x: Tensor, dim: int, size: Index, step: Index) -> Tensor:
    return rearranging.windows(x.shape, dim, size, step).read(site.build, x, site.shape)


@lowers(aten.unfold_backward.default)
def unfold_backward(
    site: Site, grad: Tensor, shape: Shape, dim: int, size: Index, step: Index
) -> Tensor:
    if 0 in grad.shape:
        return filled(site.build, site.shape, grad.dtype)
    if not shape:
        return reshaped(site.build, grad, ())
    axis = axis_of(dim, len(shape))
    return windows_gradient(site.build, grad, site.shape, axis, Slide(size, step))


@lowers(aten.as_strided)
def as_strided(site: Site, x: Tensor, shape: Shape, strides: Shape, offset: Index | None) -> Tensor:
    """Only a window that stays within `x`. For others, the translator finds the storage."""
    # An explicit offset counts from the start of a storage, which no guard ties to the tensor.
    require(offset is None, "it addresses storage directly")
    inside = is_nonnegative(x.size - 1 - dot([extent - 1 for extent in shape], strides))
    require(inside, "it may reach outside its argument")
    own_strides = site.sizes.indices(site.examples[0].stride())
    return rearranging.strided_window(site.build, x, own_strides, site.shape, strides, 0)


def _span(extent: Index, start: Index | None, length: Index, step: Index) -> Span:
    """A negative `start` counts from the end. PyTorch has guarded a symbolic one's sign."""
    start = start or 0
    return Span(maximum(start + extent, 0) if hint(start) < 0 else start, length, step)


@lowers(aten.slice.Tensor)
def slice_(site: Site, x: Tensor, dim: int, start: Index | None, end: Any, step: Index) -> Tensor:
    span = _span(x.shape[dim], start, site.shape[dim], step)
    return x if span == Span(0, x.shape[dim]) else along(x.shape, dim, span).read(site.build, x)


@lowers(aten.slice_scatter)
def slice_scatter(site: Site, x: Tensor, part: Tensor, dim: int, *bounds: Any) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    require(len(part.shape) == len(x.shape), "the part has another rank")
    sliced = range(hint(x.shape[axis]))[slice(*(bound and hint(bound) for bound in bounds))]
    require(hint(part.shape[axis]) == len(sliced), "the part does not fit the slice")
    span = _span(x.shape[axis], bounds[0], part.shape[axis], bounds[2])
    return _written(site, x, part, along(x.shape, axis, span))


def _selected(x: Tensor, dim: int, index: Index) -> Selection:
    extent = x.shape[axis_of(dim, len(x.shape))]
    require(-hint(extent) <= hint(index) < hint(extent), "its index is out of range")
    return along(x.shape, dim, index + extent if hint(index) < 0 else index)


def _written(site: Site, x: Tensor, part: Tensor, where: Selection) -> Tensor:
    require_shape(site.build, part.shape, where.shape)
    return where.write(site.build, x, part)


lowers(aten.select.int)(lambda site, x, *at: _selected(x, *at).read(site.build, x))
lowers(aten.select_scatter)(lambda site, x, part, *at: _written(site, x, part, _selected(x, *at)))


@lowers(aten.diagonal.default)
def diagonal(site: Site, x: Tensor, *which: Any) -> Tensor:
    return rearranging.diagonal(x.shape, *which).read(site.build, x, site.shape)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(site: Site, x: Tensor, part: Tensor, *which: Any) -> Tensor:
    return _written(site, x, part, rearranging.diagonal(x.shape, *which))


@lowers(aten.unbind.int)
def unbind(site: Site, x: Tensor, dim: int) -> list[Tensor]:
    return [along(x.shape, dim, k).read(site.build, x) for k in range(len(site.results))]


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def split(site: Site, x: Tensor, sizes: Any, dim: int) -> Sequence[Tensor]:
    return joining.split(site.build, x, dim, [part.shape[dim] for part in site.results])


@lowers(aten.cat.default)
def cat(site: Site, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return joining.concatenate(site.build, tensors, dim, site.dtype)


@lowers(aten.stack.default)
def stack(site: Site, tensors: Sequence[Tensor], dim: int) -> Tensor:
    return joining.stack(site.build, tensors, dim, site.dtype)


@lowers(aten.roll.default)
def roll(site: Site, x: Tensor, shifts: Shape, dims: Sequence[int]) -> Tensor:
    require(len(shifts) == max(len(dims), 1), "its shifts and axes do not pair off")
    require(x.shape or not dims, "it has no axis")
    moved = x if dims else reshaped(site.build, x, [x.size])
    for shift, dim in zip(shifts, dims or [0]):
        extent = moved.shape[axis_of(dim, len(moved.shape))]
        moved = joining.roll(site.build, moved, shift % maximum(extent, 1), dim)
    return reshaped(site.build, moved, x.shape)


def _pairs(x: Tensor, amounts: Shape) -> list[Shape]:
    """A (before, after) for each axis. PyTorch lists them flat, from the last axis backwards."""
    return [amounts[2 * k : 2 * k + 2] or (0, 0) for k in reversed(range(len(x.shape)))]


def _pad_mode(site: Site) -> str:
    return "reflect" if "reflection" in site.name else "edge"


@lowers(aten.constant_pad_nd)
def constant_pad(site: Site, x: Tensor, amounts: Shape, value: Scalar) -> Tensor:
    return joining.pad(site.build, x, _pairs(x, amounts), fitting_scalar(value, x.dtype))


_PADS = [f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3)]


@lowers(*(getattr(aten, name) for name in _PADS), dtypes=NUMBERS)
def pad(site: Site, x: Tensor, amounts: Shape) -> Tensor:
    return joining.pad(site.build, x, _pairs(x, amounts), _pad_mode(site))


@lowers(*(getattr(aten, f"{name}_backward") for name in _PADS), dtypes=NUMBERS)
def pad_backward(site: Site, grad: Tensor, x: Tensor, amounts: Shape) -> Tensor:
    unpadded = len(x.shape) - len(amounts) // 2
    require_shape(site.build, grad.shape[:unpadded], x.shape[:unpadded])
    return padding_gradient(site.build, grad, x.shape, _pairs(x, amounts), _pad_mode(site))
