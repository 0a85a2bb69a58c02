"""Views and other rearrangements of one tensor. Each is a map that only changes indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axloom.frontend.torch.lowerings.operands import axis_of, broadcast
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers, prims
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, gather, index_value, lookup
from axloom.ir.index import (
    Index,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    is_within,
    maximum,
)
from axloom.ops import require
from axloom.ops.rearranging import parts_of, permuted, replaced, reshaped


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
    return list(parts_of(site.build, x, axis, [layout.shape[axis] for layout in site.results]))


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
    """Where it stays within `x`. Otherwise `storage.py` finds the storage behind that."""
    # An explicit offset counts from the start of a storage, which no guard ties to the tensor.
    require(offset is None, "it addresses storage directly")
    inside = is_nonnegative(x.size - 1 - dot([extent - 1 for extent in shape], strides))
    require(inside, "it may reach outside its argument")
    own_strides = site.sizes.indices(site.examples[0].stride())
    return strided_window(site.build, x, own_strides, site.shape, strides, 0)


def _memory_order(x: Tensor, own_strides: Shape) -> list[int]:
    """The axes of `x`, outermost first, if it fills its memory."""
    order = sorted(range(len(x.shape)), key=lambda k: -hint(own_strides[k]))
    steps = zip(order, dense_strides(x.shape[k] for k in order))
    dense = all(x.shape[k] == 1 or own_strides[k] == step for k, step in steps)
    require(dense and x.size != 0, "it may reach outside its argument")
    return order


def _inside(at: Index, size: Index) -> Index:
    return at if is_within(at, size) else lookup(index_value(at), size)


def strided_window(
    build: GraphBuilder, x: Tensor, own_strides: Shape, shape: Shape, strides: Shape, offset: Index
) -> Tensor:
    """Strided reads of the memory that `x` fills. They are checked, unless proved to be inside."""
    if 0 in shape:
        return build.map(shape, lambda _: const(0, x.dtype))
    memory = reshaped(build, permuted(build, x, _memory_order(x, own_strides)), [x.size])
    return build.map(shape, lambda i: gather(memory, [_inside(offset + dot(i, strides), x.size)]))


def with_strided_window(
    build: GraphBuilder, x: Tensor, own_strides: Shape, part: Tensor, strides: Shape, offset: Index
) -> Tensor:
    """`x`, with `part` written where `strided_window` reads."""
    if 0 in part.shape:
        return x
    order = _memory_order(x, own_strides)
    ordered = permuted(build, x, order)
    written = build.scatter(
        reshaped(build, ordered, [x.size]),
        part.shape,
        lambda u: ((_inside(offset + dot(u, strides), x.size),), part[u].to(x.dtype)),
    )
    places = [order.index(axis) for axis in range(len(order))]
    return permuted(build, reshaped(build, written, ordered.shape), places)
