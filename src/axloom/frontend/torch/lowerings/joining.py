"""Operators whose elements come from one place or another, by position."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from axloom.frontend.torch.lowerings.operands import axis_of, fitting_scalar
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.lowerings.views import from_end, slice_start
from axloom.ir.builder import Point, Shape
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, hint, is_nonnegative, maximum, minimum
from axloom.ops import require
from axloom.ops.rearranging import few_enough, inside, joined, replaced, reshaped, rolled
from axloom.ops.scalars import Scalar


@lowers(aten.cat.default)
def cat(site: Site, tensors: Sequence[Tensor], dim: int) -> Tensor:
    axis = axis_of(dim, len(site.shape))
    filled = [tensor for tensor in tensors if 0 not in tensor.shape]
    parts = few_enough(site.build, filled, axis, site.dtype)
    return site.result(lambda i: joined(parts, axis, i, site.dtype))


@lowers(aten.roll.default)
def roll(site: Site, x: Tensor, shifts: Shape, dims: Sequence[int]) -> Tensor:
    require(len(shifts) == max(len(dims), 1), "its shifts and axes do not pair off")
    require(x.shape or not dims, "it has no axis")
    moved = x if dims else reshaped(site.build, x, [x.size])
    for shift, dim in zip(shifts, dims or [0]):
        axis = axis_of(dim, len(moved.shape))
        require(is_nonnegative(moved.shape[axis] - 1), "an axis may be empty")
        moved = rolled(site.build, moved, shift % moved.shape[axis], axis)
    return reshaped(site.build, moved, x.shape)


@lowers(aten.constant_pad_nd)
def pad(site: Site, x: Tensor, amounts: Shape, value: Scalar) -> Tensor:
    before = [0] * (len(x.shape) - len(amounts) // 2) + list(amounts[::2])[::-1]
    filler = fitting_scalar(value, x.dtype)

    def element(i: Point) -> Expr:
        at = tuple(index - amount for index, amount in zip(i, before))
        return filler if 0 in x.shape else when(inside(at, x.shape), x[at], filler)

    return site.result(element)


@lowers(aten.slice_scatter)
def slice_scatter(
    site: Site,
    x: Tensor,
    part: Tensor,
    dim: int,
    start: Index | None,
    end: Index | None,
    step: Index,
) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    first = slice_start(start, x.shape[axis])
    sliced = len(range(hint(x.shape[axis]))[hint(first) : _hint(end) : hint(step)])
    require(len(part.shape) == len(x.shape), "the part has another rank")
    site.require_shape(part.shape, replaced(x.shape, axis, part.shape[axis]))
    require(hint(part.shape[axis]) == sliced, "the part does not fit the slice")
    return _written(site, x, part, lambda u: replaced(u, axis, first + u[axis] * step))


def _written(site: Site, x: Tensor, part: Tensor, place: Callable[[Point], Point]) -> Tensor:
    return site.build.write(x, part.shape, lambda u: (place(u), part[u].to(x.dtype)))


def _hint(bound: Index | None) -> int | None:
    return None if bound is None else hint(bound)


@lowers(aten.select_scatter)
def select_scatter(site: Site, x: Tensor, part: Tensor, dim: int, index: Index) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    position = from_end(index, x.shape[axis])
    site.require_shape(part.shape, (*x.shape[:axis], *x.shape[axis + 1 :]))
    require(0 <= hint(position) < hint(x.shape[axis]), "its index is out of range")
    return _written(site, x, part, lambda u: (*u[:axis], position, *u[axis:]))


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    site: Site, x: Tensor, part: Tensor, offset: Index, first: int, second: int
) -> Tensor:
    row, column = axis_of(first, len(x.shape)), axis_of(second, len(x.shape))
    others = [k for k in range(len(x.shape)) if k not in (row, column)]
    top, left = maximum(-offset, 0), maximum(offset, 0)
    length = maximum(minimum(x.shape[row] - top, x.shape[column] - left), 0)
    site.require_shape(part.shape, [*(x.shape[k] for k in others), length])

    def place(u: Point) -> Point:
        at = {row: top + u[-1], column: left + u[-1], **dict(zip(others, u))}
        return tuple(at[k] for k in range(len(x.shape)))

    return _written(site, x, part, place)


@lowers(aten.tril)
def tril(site: Site, x: Tensor, diagonal: Index) -> Tensor:
    return site.result(lambda i: when([i[-2] + diagonal - i[-1]], x[i], 0))


@lowers(aten.triu)
def triu(site: Site, x: Tensor, diagonal: Index) -> Tensor:
    return site.result(lambda i: when([i[-1] - i[-2] - diagonal], x[i], 0))
