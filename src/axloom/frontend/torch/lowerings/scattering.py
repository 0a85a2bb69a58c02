"""Writes at positions that tensors give. Every position is checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from axloom.frontend.torch.lowerings.indexing import Selection, checked, with_an_axis
from axloom.frontend.torch.lowerings.masking import put_under_mask
from axloom.frontend.torch.lowerings.operands import (
    Operand,
    axis_of,
    broadcast,
    fitting_scalar,
    require_one_dtype,
)
from axloom.frontend.torch.lowerings.pointwise import scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point, Shape
from axloom.ir.combiners import MAX, MIN, PRODUCT, SUM, Combiner, for_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, select
from axloom.ir.index import Index, unflatten
from axloom.ops import require
from axloom.ops.rearranging import replaced, reshaped
from axloom.ops.scalars import Scalar, floor_divide, scalar, widened

Update: TypeAlias = Callable[[Point], tuple[Point, Expr]]

_COMBINERS = {
    "sum": SUM,
    "add": SUM,
    "prod": PRODUCT,
    "multiply": PRODUCT,
    "amax": MAX,
    "amin": MIN,
}


def _scattered(
    site: Site, x: Tensor, over: Shape, update: Update, combiner: Combiner | None = None
) -> Tensor:
    if 0 in over:
        return x
    combiner = combiner and for_dtype(combiner, x.dtype)
    dtype = x.dtype.computed_as if combiner else x.dtype

    def converted(u: Point) -> tuple[Point, Expr]:
        at, value = update(u)
        return at, value.to(dtype)

    def cast(tensor: Tensor, to: DType) -> Tensor:
        return tensor if tensor.dtype is to else site.build.map(x.shape, lambda i: tensor[i].to(to))

    return cast(site.build.scatter(cast(x, dtype), over, converted, combiner), x.dtype)


def summed_into_zeros(
    site: Site, shape: Shape, dtype: DType, over: Shape, update: Update
) -> Tensor:
    return _scattered(site, site.build.map(shape, lambda _: const(0, dtype)), over, update, SUM)


def _as_result(site: Site, x: Tensor) -> Tensor:
    """Without the axis that `with_an_axis` added, if it did."""
    return x if site.shape else site.result(lambda _: x[0])


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    require_one_dtype(x, values)
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and given[0][1].dtype is DType.BOOL:
        return put_under_mask(site, x, *given[0], values, accumulate)
    selection = Selection(site, x, indices)
    over = selection.shape
    site.require_broadcast(values.shape, over)

    def update(u: Point) -> tuple[Point, Expr]:
        return selection.source(u), broadcast(values, u, over)

    return _scattered(site, x, over, update, SUM if accumulate else None)


@lowers(aten.put.default)
def put(site: Site, x: Tensor, positions: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    require_one_dtype(x, source)
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")
    site.require_shape([source.size], [positions.size])
    rows, values = (reshaped(site.build, t, [positions.size]) for t in (positions, source))

    def update(u: Point) -> tuple[Point, Expr]:
        return unflatten(checked(rows[u], x.size, wraps=True), x.shape), values[u]

    require(x.size != 1, "its one element hides the check of its index")
    return _scattered(site, x, rows.shape, update, SUM if accumulate else None)


def _along(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Operand
) -> tuple[Point, Update]:
    """The updates of `scatter`, for an `x` that has an axis."""
    positions, axis = with_an_axis(site, positions), axis_of(dim, len(x.shape))
    if isinstance(source, Tensor):
        require_one_dtype(x, source)
        source = with_an_axis(site, source)
    ranks = {len(t.shape) for t in (x, positions, source) if isinstance(t, Tensor)}
    require(len(ranks) == 1 or 0 in positions.shape, "its arguments differ in rank")

    def update(u: Point) -> tuple[Point, Expr]:
        value = source[u] if isinstance(source, Tensor) else fitting_scalar(source, x.dtype)
        return replaced(u, axis, checked(positions[u], x.shape[axis])), value

    return positions.shape, update


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    x, combiner = with_an_axis(site, x), _COMBINERS[reduce] if reduce else None
    return _as_result(site, _scattered(site, x, *_along(site, x, dim, positions, source), combiner))


@lowers(aten.scatter_add.default)
def scatter_add(site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    return scatter(site, x, dim, positions, source, "sum")


def _reduced(
    site: Site, x: Tensor, over: Shape, update: Update, how: str, include_self: bool
) -> Tensor:
    require(how in _COMBINERS or (how == "mean" and x.dtype is not DType.BOOL), f"it takes a {how}")
    combiner = _COMBINERS.get(how, SUM)
    if not include_self:
        (neutral,) = combiner.start([x.dtype])
        x = _scattered(site, x, over, lambda u: (update(u)[0], neutral))
    if how != "mean":
        return _as_result(site, _scattered(site, x, over, update, combiner))
    sums = _scattered(site, site.build.map(x.shape, lambda i: widened(x[i])), over, update, SUM)
    counts = summed_into_zeros(
        site, x.shape, DType.INT64, over, lambda u: (update(u)[0], index_value(1))
    )

    def mean(i: Point) -> Expr:
        count = call("max", counts[i] + int(include_self), 1).to(sums.dtype)
        return (sums[i] / count if x.dtype.is_float else floor_divide(sums[i], count)).to(x.dtype)

    return _as_result(site, site.build.map(x.shape, mean))


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    x = with_an_axis(site, x)
    return _reduced(site, x, *_along(site, x, dim, positions, source), how, include_self)


def _slices(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Operand, wraps: bool = False
) -> tuple[Point, Update]:
    """The updates that write the slices which `positions` names, for an `x` that has an axis."""
    require(len(positions.shape) <= 1, "its index is no vector")
    positions, axis = with_an_axis(site, positions), axis_of(dim, len(x.shape))
    over = replaced(x.shape, axis, positions.size)
    if isinstance(source, Tensor):
        require_one_dtype(x, source)
        source = with_an_axis(site, source)
        site.require_shape(source.shape, over)

    def update(u: Point) -> tuple[Point, Expr]:
        value = source[u] if isinstance(source, Tensor) else scalar(source, x.dtype)
        return replaced(u, axis, checked(positions[u[axis]], x.shape[axis], wraps)), value

    return over, update


@lowers(aten.index_add.default)
def index_add(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, alpha: Scalar
) -> Tensor:
    x, factor = with_an_axis(site, x), scalar(alpha, x.dtype.computed_as)
    over, update = _slices(site, x, dim, positions, source)

    def term(u: Point) -> tuple[Point, Expr]:
        at, value = update(u)
        return at, scaled(widened(value), factor)

    return _as_result(site, _scattered(site, x, over, term, SUM))


@lowers(aten.index_reduce.default)
def index_reduce(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    require(how in ("prod", "mean", "amax", "amin"), f"it takes a {how}")
    require(x.dtype is not DType.BOOL, "its argument is a bool")
    x = with_an_axis(site, x)
    return _reduced(site, x, *_slices(site, x, dim, positions, source), how, include_self)


@lowers(aten.index_copy.default)
def index_copy(site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")
    x = with_an_axis(site, x)
    return _as_result(site, _scattered(site, x, *_slices(site, x, dim, positions, source)))


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(site: Site, x: Tensor, dim: int, positions: Tensor, value: Operand) -> Tensor:
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")
    filler = value[()] if isinstance(value, Tensor) else fitting_scalar(value, x.dtype)
    x = with_an_axis(site, x)
    return _as_result(site, _scattered(site, x, *_slices(site, x, dim, positions, filler, True)))


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    site: Site, grad: Tensor, rows: Tensor, count: Index, padding: Index, by_frequency: bool
) -> Tensor:
    site.require_shape(grad.shape[:-1], rows.shape)
    dtype = site.dtype.computed_as

    def is_padding(u: Point) -> Expr:
        return rows[u].to(DType.INT64).eq(scalar(padding, DType.INT64))

    def row(u: Point) -> Index:
        return checked(rows[u], count)

    if by_frequency:
        uses = summed_into_zeros(
            site, [count], DType.INT64, rows.shape, lambda u: ((row(u),), index_value(1))
        )

    def update(u: Point) -> tuple[Point, Expr]:
        value = widened(grad[u])
        if by_frequency:
            value = value / gather(uses, [row(u[:-1])]).to(dtype)
        return (row(u[:-1]), u[-1]), select(is_padding(u[:-1]), 0, value)

    return summed_into_zeros(site, site.shape, site.dtype, grad.shape, update)
