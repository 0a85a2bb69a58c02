"""Writes at the places that a mask picks. A running count numbers those places."""

from __future__ import annotations

from collections.abc import Callable

from axloom.frontend.torch.lowerings.indexing import checked, insisting
from axloom.frontend.torch.lowerings.operands import broadcast, require_one_dtype
from axloom.frontend.torch.lowerings.pointwise import add
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point, Shape
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, gather, index_value, select
from axloom.ir.index import Index, dense_strides, dot, product, unflatten
from axloom.ops import require
from axloom.ops.rearranging import reshaped
from axloom.ops.scalars import widened


def _running_counts(site: Site, shape: Shape, picked: Callable[[Point], Expr]) -> Tensor:
    """A vector of how many places are picked up to each one, in row-major order."""
    return site.build.scan(
        [product(shape)], 0, SUM, lambda i: [picked(unflatten(i[0], shape)).to(DType.INT64)]
    )[0]


def _number(counts: Tensor, shape: Shape, at: Point, picked: Expr, most: Index) -> Index:
    """Which of `most` values goes to `at`. The first, if none does."""
    return checked(select(picked, counts[dot(at, dense_strides(shape))] - 1, 0), most)


def put_under_mask(
    site: Site, x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool
) -> Tensor:
    """`x[..., mask] = values`, where the mask begins at `axis`."""
    end = axis + len(mask.shape)
    site.require_shape(mask.shape, x.shape[axis:end])
    own_axis = len(values.shape) - 1 - len(x.shape[end:])
    given = values.shape[own_axis] if own_axis >= 0 else 1
    shape = (*x.shape[:axis], given, *x.shape[end:])
    site.require_broadcast(values.shape, shape)
    counts = None if given == 1 else _running_counts(site, mask.shape, lambda at: mask[at])

    def update(i: Point) -> tuple[Expr, Expr]:
        picked: Expr = mask[i[axis:end]]
        if counts:
            picked = insisting(counts[mask.size - 1].eq(index_value(given)), picked)
        if given == 0:
            return picked, x[i]
        number = _number(counts, mask.shape, i[axis:end], picked, given) if counts else 0
        new = broadcast(values, (*i[:axis], number, *i[end:]), shape)
        if accumulate:
            new = add(widened(x[i]), widened(new), const(1, x.dtype.computed_as)).to(x.dtype)
        return picked, new

    return site.build.write_where(x, update)


@lowers(aten.masked_scatter.default)
def masked_scatter(site: Site, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require_one_dtype(x, source)
    require(mask.dtype is DType.BOOL, f"its mask is of {mask.dtype}")
    for operand in (x, mask):
        site.require_broadcast(operand.shape, site.shape)
    counts = _running_counts(site, site.shape, lambda at: broadcast(mask, at, site.shape))
    flat = reshaped(site.build, source, [source.size]) if source.size != 0 else None
    old = x if x.shape == site.shape else site.result(lambda i: broadcast(x, i, site.shape))

    def update(i: Point) -> tuple[Expr, Expr]:
        picked = broadcast(mask, i, site.shape)
        if flat is None:
            return picked, insisting(~picked, old[i])
        return picked, gather(flat, [_number(counts, site.shape, i, picked, flat.size)])

    return site.build.write_where(old, update)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(site: Site, grad: Tensor, mask: Tensor, shape: Shape) -> Tensor:
    zeros = site.build.map([product(shape)], lambda _: const(0, site.dtype.computed_as))
    if 0 in grad.shape:
        return site.result(lambda _: const(0, site.dtype))
    site.require_broadcast(mask.shape, grad.shape)
    counts = _running_counts(site, grad.shape, lambda at: broadcast(mask, at, grad.shape))

    def update(u: Point) -> tuple[Point, Expr]:
        picked = broadcast(mask, u, grad.shape)
        number = _number(counts, grad.shape, u, picked, zeros.size)
        return (number,), select(picked, widened(grad[u]), 0)

    sums = reshaped(site.build, site.build.scatter(zeros, grad.shape, update, SUM), site.shape)
    return site.result(lambda i: sums[i])
