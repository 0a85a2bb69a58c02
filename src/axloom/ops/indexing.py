"""Reads and writes at positions that tensors give. Every position is checked at run time.

A `Selection` says which elements are meant. Its `read` gathers them, and `scatter` writes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM, Combiner, for_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, gather, index_value, lookup, select
from axloom.ir.index import Index, dense_strides, dot, is_nonnegative, product, unflatten
from axloom.ops import axis_of, require, require_broadcast, require_one_dtype, require_shape
from axloom.ops.rearranging import (
    Selection,
    broadcast,
    broadcast_shape,
    filled,
    replaced,
    reshaped,
    with_dtype,
)
from axloom.ops.scalars import ElementAt, add, faulting_if, floor_divide, widened


def checked(position: Expr, extent: Index, wraps: bool = False) -> Index:
    """`position` as an index. If it `wraps`, a negative one counts from the end."""
    require(position.dtype in (DType.INT32, DType.INT64), f"an index is of {position.dtype}")
    require(extent != 0, "it indexes an empty axis")
    position = position.to(DType.INT64)
    if wraps:
        position = select(position < 0, position + index_value(extent), position)
    return lookup(position, extent)


def position_dtype(extent: Index) -> DType:
    """int32 if that holds `extent` at every size, since a vector then has twice the positions."""
    return DType.INT32 if is_nonnegative(int(DType.INT32.highest) - extent) else DType.INT64


def indexed(shape: Shape, indices: Sequence[Tensor | None], first: int) -> Selection:
    """NumPy's `x[indices]`, with a tensor of integers or None for each axis.

    The index tensors broadcast together, and their axes come after `first` of the whole axes.
    """
    common = broadcast_shape([index.shape for index in indices if index])
    whole, end = [n for n, index in zip(shape, indices) if not index], first + len(common)

    def source(i: Point) -> Point:
        others = iter((*i[:first], *i[end:]))
        return tuple(
            checked(broadcast(index, i[first:end], common).to(DType.INT64), extent, wraps=True)
            if index
            else next(others)
            for index, extent in zip(indices, shape)
        )

    return Selection((*whole[:first], *common, *whole[first:]), source)


def slices_at(shape: Shape, axis: int, positions: Tensor, wraps: bool = False) -> Selection:
    """A whole slice for each of `positions`, whose axes replace `axis`. As in an embedding."""
    axis = axis_of(axis, len(shape))
    end = axis + len(positions.shape)
    return Selection(
        (*shape[:axis], *positions.shape, *shape[axis + 1 :]),
        lambda i: (*i[:axis], checked(positions[i[axis:end]], shape[axis], wraps), *i[end:]),
    )


def elements_at(shape: Shape, axis: int, positions: Tensor) -> Selection:
    """One element for each of `positions`, which gives its index along `axis` alone."""
    axis = axis_of(axis, len(shape))
    shape_fits = len(positions.shape) == len(shape) or 0 in positions.shape
    require(shape_fits, "its index has another rank")
    return Selection(
        positions.shape, lambda i: replaced(i, axis, checked(positions[i], shape[axis]))
    )


def scatter(
    build: GraphBuilder,
    x: Tensor,
    where: Selection,
    value: ElementAt,
    combiner: Combiner | None = None,
) -> Tensor:
    """`x` with `value` written to each selected element in turn, or folded into it."""
    if 0 in where.shape:
        return x
    combiner = combiner and for_dtype(combiner, x.dtype)
    base = with_dtype(build, x, x.dtype.computed_as if combiner else x.dtype)
    result = build.scatter(
        base, where.shape, lambda u: (where.source(u), value(u).to(base.dtype)), combiner
    )
    return with_dtype(build, result, x.dtype)


def scatter_sum(
    build: GraphBuilder, shape: Shape, dtype: DType, where: Selection, value: ElementAt
) -> Tensor:
    """Zeros with `value` added to each selected element, which is the gradient of a gather."""
    return scatter(build, filled(build, shape, dtype), where, value, SUM)


def times_selected(build: GraphBuilder, shape: Shape, where: Selection) -> Tensor:
    return scatter_sum(build, shape, DType.INT64, where, lambda _: index_value(1))


def scatter_mean(
    build: GraphBuilder, x: Tensor, where: Selection, value: ElementAt, counts_old: bool
) -> Tensor:
    """`scatter` with sums, each divided by its number of terms. The old element may be one."""
    sums = scatter(build, with_dtype(build, x, x.dtype.computed_as), where, value, SUM)
    counts = times_selected(build, x.shape, where)

    def mean(i: Point) -> Expr:
        count = call("max", counts[i] + int(counts_old), 1).to(sums.dtype)
        return (sums[i] / count if x.dtype.is_float else floor_divide(sums[i], count)).to(x.dtype)

    return build.map(x.shape, mean)


def put_under_mask(
    build: GraphBuilder, x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool
) -> Tensor:
    """`x[..., mask] = values`, or `+=`, where the mask's axes begin at `axis` of `x`."""
    end = axis + len(mask.shape)
    require_shape(build, mask.shape, x.shape[axis:end])
    own_axis = len(values.shape) - 1 - len(x.shape[end:])
    given = values.shape[own_axis] if own_axis >= 0 else 1
    shape = (*x.shape[:axis], given, *x.shape[end:])
    require_broadcast(build, values.shape, shape)
    if given != 1:
        count, number = _numbered(build, mask.shape, mask.__getitem__, given)

    def update(i: Point) -> tuple[Expr, Expr]:
        picked: Expr = mask[i[axis:end]]
        if given != 1:
            picked = faulting_if(count.ne(index_value(given)), picked)
        if given == 0:
            return picked, x[i]
        row = number(i[axis:end]) if given != 1 else 0
        new = broadcast(values, (*i[:axis], row, *i[end:]), shape)
        return picked, add(widened(x[i]), widened(new)).to(x.dtype) if accumulate else new

    return build.write_where(x, update)


def masked_scatter(build: GraphBuilder, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`x` with the elements of `source` at the places that `mask` picks, in row-major order."""
    require_one_dtype(x, source)
    require(mask.dtype is DType.BOOL, f"its mask is of {mask.dtype}")
    require_broadcast(build, mask.shape, x.shape)
    number = _element_numbers(build, x.shape, mask, source.size)
    flat = reshaped(build, source, [source.size]) if source.size != 0 else None

    def update(i: Point) -> tuple[Expr, Expr]:
        picked = broadcast(mask, i, x.shape)
        return picked, gather(flat, [number(i)]) if flat else faulting_if(picked, x[i])

    return build.write_where(x, update)


def masked_scatter_gradient(
    build: GraphBuilder, grad: Tensor, mask: Tensor, shape: Shape
) -> Tensor:
    """The gradient of a `source` of `shape`."""
    if 0 in grad.shape:
        return filled(build, shape, grad.dtype)
    require_broadcast(build, mask.shape, grad.shape)

    def picked(at: Point) -> Expr:
        return broadcast(mask, at, grad.shape)

    size = product(shape)
    number = _element_numbers(build, grad.shape, mask, size)
    where = Selection(grad.shape, lambda u: (number(u),))
    sums = scatter_sum(build, [size], grad.dtype, where, lambda u: select(picked(u), grad[u], 0))
    return reshaped(build, sums, shape)


def _element_numbers(
    build: GraphBuilder, shape: Shape, mask: Tensor, most: Index
) -> Callable[[Point], Index]:
    """Like `_numbered`. Where the mask is broadcast along the last axes, only its rows are counted,
    and each row's numbers are consecutive."""
    extents = (1,) * (len(shape) - len(mask.shape)) + mask.shape
    rank = max((axis + 1 for axis, extent in enumerate(extents) if extent != 1), default=0)
    length = product(shape[rank:])
    is_filled = is_nonnegative(length - 1)
    if not (is_filled and (is_nonnegative(most // length - 1) or build.at_most(length, most))):
        rank, length = len(shape), 1

    def picked(row: Point) -> Expr:
        return broadcast(mask, (*row, *[0] * (len(shape) - rank)), shape)

    _, number = _numbered(build, shape[:rank], picked, most // length)
    return lambda at: number(at[:rank]) * length + dot(at[rank:], dense_strides(shape[rank:]))


def _numbered(
    build: GraphBuilder, shape: Shape, picked: ElementAt, most: Index
) -> tuple[Expr, Callable[[Point], Index]]:
    """How many places are `picked`, and the number of each among them, checked to be below `most`.

    A running count in row-major order numbers them. A place that is not picked gets the number 0.
    """

    def number(at: Point) -> Index:
        return checked(select(picked(at), counts[dot(at, dense_strides(shape))] - 1, 0), most)

    size, wide = product(shape), DType.INT64
    (counts,) = build.scan([size], 0, SUM, lambda i: [picked(unflatten(i[0], shape)).to(wide)])
    return counts[size - 1], number
