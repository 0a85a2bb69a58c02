"""Reads at positions that tensors give. Every position is checked."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.frontend.torch.lowerings.operands import (
    MEAN,
    NO_REDUCTION,
    axis_of,
    broadcast,
    require_one_dtype,
)
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Tensor, const, gather, index_value, lookup, select
from axloom.ir.index import Index
from axloom.ops import require
from axloom.ops.rearranging import replaced, reshaped
from axloom.ops.reductions import total
from axloom.ops.scalars import scalar, widened


def checked(position: Expr, extent: Index, wraps: bool = False) -> Index:
    """`position` as an index. If it `wraps`, a negative one counts from the end."""
    require(position.dtype in (DType.INT32, DType.INT64), f"an index is of {position.dtype}")
    require(extent != 0, "it indexes an empty axis")
    position = position.to(DType.INT64)
    if wraps:
        position = select(position < 0, position + scalar(extent, DType.INT64), position)
    return lookup(position, extent)


def insisting(condition: Expr, value: Expr) -> Expr:
    """`value`, which raises as an index out of range does wherever `condition` is false."""
    check = index_value(lookup(select(condition, index_value(0), -1), 1))
    return Call("checking", (value, check), value.dtype)


def with_an_axis(site: Site, x: Tensor) -> Tensor:
    """Gathers and scatters take a 0-d tensor as a vector of one element."""
    return x if x.shape else site.build.map([1], lambda _: x[()])


class Selection:
    """`x[indices]`, where each index is a tensor or None for a whole axis.

    The index tensors broadcast together. Their axes take the place of the indexed ones if those
    are adjacent, and come first if not.
    """

    def __init__(self, site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> None:
        self._extents = x.shape
        self._indices = {axis: index for axis, index in enumerate(indices) if index}
        axes = list(self._indices)
        require(axes and axes[-1] < len(x.shape), "its indices do not fit the tensor")
        self._common = _broadcast_shape(site, [index.shape for index in self._indices.values()])
        self._first = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        whole = [extent for axis, extent in enumerate(x.shape) if axis not in axes]
        self.shape = (*whole[: self._first], *self._common, *whole[self._first :])

    def source(self, i: Point) -> Point:
        """The position in `x` of element `i` of the selection."""
        end = self._first + len(self._common)
        common, whole = i[self._first : end], iter((*i[: self._first], *i[end:]))
        return tuple(
            checked(broadcast(self._indices[axis], common, self._common), extent, wraps=True)
            if axis in self._indices
            else next(whole)
            for axis, extent in enumerate(self._extents)
        )


def _broadcast_shape(site: Site, shapes: Sequence[Shape]) -> Point:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    common = tuple(next((extent for extent in column if extent != 1), 1) for column in columns)
    for shape in shapes:
        site.require_broadcast(shape, common)
    return common


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    selection = Selection(site, x, indices)
    return site.result(lambda i: gather(x, selection.source(i)))


@lowers(aten.embedding)
def embedding(site: Site, table: Tensor, rows: Tensor, *_: object) -> Tensor:
    return site.result(lambda i: gather(table, (checked(rows[i[:-1]], table.shape[0]), i[-1])))


@lowers(aten.index_select.default)
def index_select(site: Site, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    require(len(positions.shape) <= 1, "its index is no vector")
    require(x.shape or positions.size == 1, "it takes several elements of a 0-d tensor")
    x, positions = with_an_axis(site, x), with_an_axis(site, positions)
    axis = axis_of(dim, len(x.shape))

    def element(i: Point) -> Expr:
        i = i or (0,)
        return gather(x, replaced(i, axis, checked(positions[i[axis]], x.shape[axis])))

    return site.result(element)


@lowers(aten.gather.default)
def gather_along(site: Site, x: Tensor, dim: int, positions: Tensor, sparse_grad: bool) -> Tensor:
    x, positions = with_an_axis(site, x), with_an_axis(site, positions)
    require(len(x.shape) == len(positions.shape), "its index has another rank")
    axis = axis_of(dim, len(x.shape))

    def element(i: Point) -> Expr:
        i = i or (0,)
        return gather(x, replaced(i, axis, checked(positions[i], x.shape[axis])))

    return site.result(element)


@lowers(aten.take)
def take(site: Site, x: Tensor, positions: Tensor) -> Tensor:
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")
    flat = reshaped(site.build, x, [x.size])
    return site.result(lambda i: gather(flat, [checked(positions[i], x.size, wraps=True)]))


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    site: Site, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Index
) -> list[Tensor]:
    """The loss, and the total weight of the targets that count."""
    require_one_dtype(x, weight)
    axis, dtype = min(1, len(x.shape) - 1), x.dtype.computed_as
    site.require_shape(target.shape, (*x.shape[:axis], *x.shape[axis + 1 :]))
    if weight:
        site.require_shape(weight.shape, [x.shape[axis]])
    require(target.dtype is DType.INT64, f"its target is of {target.dtype}")

    def counts(i: Point) -> Expr:
        return target[i].ne(scalar(ignored, DType.INT64))

    def label(i: Point) -> Index:
        return checked(select(counts(i), target[i], 0), x.shape[axis])

    def share(i: Point) -> Expr:
        full = widened(gather(weight, [label(i)])) if weight else const(1, dtype)
        return select(counts(i), full, 0)

    def loss(i: Point) -> Expr:
        picked = -widened(gather(x, (*i[:axis], label(i), *i[axis:])))
        return select(counts(i), picked * share(i) if weight else picked, 0)

    if reduction == NO_REDUCTION and target.shape:
        return [site.result(loss), site.result(lambda _: const(0, dtype), 1)]
    losses = total(site.build, (), target.shape, lambda _, r: loss(r))[()]
    shares = total(site.build, (), target.shape, lambda _, r: share(r))[()]
    result = site.result(lambda _: losses / shares if reduction == MEAN else losses)
    return [result, site.result(lambda _: shares, 1)]
