"""Views and other rearrangements of one tensor. Each is a map that only changes indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axloom.frontend.rearranging import permuted, replaced, reshaped
from axloom.frontend.torch.lowerings.operands import axis_of, broadcast
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers, prims
from axloom.frontend.torch.unsupported import require
from axloom.ir.builder import Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ir.index import (
    Index,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    maximum,
    unflatten,
)


def from_end(position: Index, extent: Index) -> Index:
    """Counts a negative position from the end. PyTorch has guarded a symbolic one's sign."""
    return position + extent if hint(position) < 0 else position


def slice_start(start: Index | None, extent: Index) -> Index:
    if start is None:
        return 0
    return maximum(start + extent, 0) if hint(start) < 0 else start


@lowers(aten.alias, aten.detach, aten.lift_fresh, prims.view_of)
def alias(site: Site, x: Tensor) -> Tensor:
    return x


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
    rank = len(x.shape)
    a, b = axis_of(first, rank), axis_of(second, rank)
    return permuted(site.build, x, [{a: b, b: a}.get(k, k) for k in range(rank)])


@lowers(aten.expand)
def expand(site: Site, x: Tensor, size: Shape, implicit: bool) -> Tensor:
    return x if x.shape == site.shape else site.result(lambda i: broadcast(x, i, site.shape))


@lowers(prims.broadcast_in_dim)
def broadcast_in_dim(site: Site, x: Tensor, shape: Shape, dims: Sequence[int]) -> Tensor:
    return site.result(lambda i: broadcast(x, tuple(i[k] for k in dims), [shape[k] for k in dims]))


@lowers(aten.slice.Tensor)
def slice_(site: Site, x: Tensor, dim: int, start: Index | None, end: Any, step: Index) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    first = slice_start(start, x.shape[axis])
    if (first, step, x.shape) == (0, 1, site.shape):
        return x
    return site.result(lambda i: x[replaced(i, axis, first + i[axis] * step)])


@lowers(aten.select.int)
def select_(site: Site, x: Tensor, dim: int, index: Index) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    position = from_end(index, x.shape[axis])
    return site.result(lambda i: x[(*i[:axis], position, *i[axis:])])


@lowers(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
def split(site: Site, x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    axis = axis_of(dim, len(x.shape))

    def part(number: int, start: Index) -> Tensor:
        return site.result(lambda i: x[replaced(i, axis, start + i[axis])], number)

    parts: list[Tensor] = []
    start: Index = 0
    for number, layout in enumerate(site.results):
        parts.append(part(number, start))
        start += layout.shape[axis]
    return parts


@lowers(aten.unbind.int)
def unbind(site: Site, x: Tensor, dim: int) -> list[Tensor]:
    return [select_(site, x, dim, position) for position in range(len(site.results))]


@lowers(aten.diagonal.default)
def diagonal(site: Site, x: Tensor, offset: Index, first: int, second: int) -> Tensor:
    rank = len(x.shape)
    starts = {axis_of(first, rank): maximum(-offset, 0), axis_of(second, rank): maximum(offset, 0)}

    def element(i: Point) -> Expr:
        others = iter(i)
        return x[tuple(starts[k] + i[-1] if k in starts else next(others) for k in range(rank))]

    return site.result(element)


@lowers(aten.unfold)
def unfold(site: Site, x: Tensor, dim: int, size: Index, step: Index) -> Tensor:
    axis = axis_of(dim, len(x.shape))
    return site.result(lambda i: x[replaced(i[:-1], axis, i[axis] * step + i[-1])])


@lowers(aten.flip, prims.rev)
def flip(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    axes = {axis_of(dim, len(x.shape)) for dim in dims}
    return site.result(
        lambda i: x[tuple(x.shape[k] - 1 - at if k in axes else at for k, at in enumerate(i))]
    )


@lowers(aten.repeat)
def repeat(site: Site, x: Tensor, repeats: Shape) -> Tensor:
    added = len(site.shape) - len(x.shape)
    return site.result(lambda i: x[tuple(at % extent for at, extent in zip(i[added:], x.shape))])


@lowers(aten.as_strided)
def as_strided(site: Site, x: Tensor, shape: Shape, strides: Shape, offset: Index | None) -> Tensor:
    # An explicit offset counts from the start of a storage, which no guard ties to the tensor.
    require(offset is None, "it addresses storage directly")
    actual = site.sizes.indices(site.examples[0].stride())
    order = [k for k, extent in enumerate(x.shape) if extent != 1]
    order.sort(key=lambda k: -hint(actual[k]))
    extents = [x.shape[k] for k in order]
    dense = tuple(actual[k] for k in order) == dense_strides(extents)
    inside = is_nonnegative(x.size - 1 - dot([extent - 1 for extent in shape], strides))
    require(dense and inside, "it may reach outside its argument")

    def element(i: Point) -> Expr:
        at = dict(zip(order, unflatten(dot(i, strides), extents)))
        return x[tuple(at.get(k, 0) for k in range(len(x.shape)))]

    return site.result(element)
