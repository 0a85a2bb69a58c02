"""Writes at positions that tensors give. Every position is checked."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from axloom.frontend.formulas import Scalar, scalar, widened
from axloom.frontend.rearranging import replaced
from axloom.frontend.torch.lowerings.indexing import Selection, checked, require_axes
from axloom.frontend.torch.lowerings.operands import (
    Operand,
    axis_of,
    broadcast,
    fitting_scalar,
    require_one_dtype,
)
from axloom.frontend.torch.lowerings.pointwise import add, scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.unsupported import require
from axloom.ir.builder import Point, Shape
from axloom.ir.combiners import MAX, MIN, PRODUCT, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, gather, index_value, select
from axloom.ir.index import Index, product, unflatten

Update: TypeAlias = Callable[[Point], tuple[Point, Expr]]

_COMBINERS = {
    "sum": SUM,
    "add": SUM,
    "prod": PRODUCT,
    "multiply": PRODUCT,
    "amax": MAX,
    "amin": MIN,
}
_ON_BOOLS = {SUM: MAX, PRODUCT: MIN}


def _scattered(
    site: Site, x: Tensor, over: Shape, update: Update, combiner: Combiner | None = None
) -> Tensor:
    if 0 in over:
        return x
    if combiner and x.dtype is DType.BOOL:
        combiner = _ON_BOOLS.get(combiner, combiner)
    dtype = x.dtype.computed_as if combiner else x.dtype

    def converted(u: Point) -> tuple[Point, Expr]:
        at, value = update(u)
        return at, value.to(dtype)

    base = x if dtype is x.dtype else site.build.map(x.shape, lambda i: x[i].to(dtype))
    result = site.build.scatter(base, over, converted, combiner)
    return result if dtype is site.dtype else site.result(lambda i: result[i])


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    require_one_dtype(x, values)
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and given[0][1].dtype is DType.BOOL:
        return _put_under_mask(site, x, *given[0], values, accumulate)
    selection = Selection(site, x, indices)
    over = selection.shape
    site.require_broadcast(values.shape, over)

    def update(u: Point) -> tuple[Point, Expr]:
        return selection.source(u), broadcast(values, u, over)

    return _scattered(site, x, over, update, SUM if accumulate else None)


def _put_under_mask(
    site: Site, x: Tensor, axis: int, mask: Tensor, values: Tensor, accumulate: bool
) -> Tensor:
    end = axis + len(mask.shape)
    require(values.size == 1 and len(values.shape) <= 1, "the number of writes depends on data")
    site.require_shape(mask.shape, x.shape[axis:end])
    value = values[(0,) * len(values.shape)]

    def element(i: Point) -> Expr:
        new: Expr = value
        if accumulate:
            new = add(widened(x[i]), widened(value), const(1, x.dtype.computed_as)).to(x.dtype)
        return select(mask[i[axis:end]], new, x[i])

    return site.result(element)


def _along(x: Tensor, dim: int, positions: Tensor, source: Operand) -> Update:
    require(x.shape and len(x.shape) == len(positions.shape), "it indexes a 0-d tensor")
    axis = axis_of(dim, len(x.shape))
    if isinstance(source, Tensor):
        require_one_dtype(x, source)
        require(len(source.shape) == len(x.shape), "its source has another rank")

    def update(u: Point) -> tuple[Point, Expr]:
        value = source[u] if isinstance(source, Tensor) else fitting_scalar(source, x.dtype)
        return replaced(u, axis, checked(positions[u], x.shape[axis])), value

    return update


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Operand, reduce: str | None = None
) -> Tensor:
    combiner = _COMBINERS[reduce] if reduce else None
    return _scattered(site, x, positions.shape, _along(x, dim, positions, source), combiner)


@lowers(aten.scatter_add.default)
def scatter_add(site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    return scatter(site, x, dim, positions, source, "sum")


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, how: str, include_self: bool
) -> Tensor:
    require(how in _COMBINERS and x.dtype is not DType.BOOL, f"it takes the {how} of {x.dtype}")
    if not include_self:
        (neutral,) = _COMBINERS[how].start([x.dtype])
        x = scatter(site, x, dim, positions, neutral)
    return scatter(site, x, dim, positions, source, how)


def _slices(
    x: Tensor, dim: int, positions: Tensor, wraps: bool
) -> tuple[Point, Callable[..., Point]]:
    """The shape of the slices of `x` that `positions` names, and where each element lies."""
    require_axes(x)
    require(len(positions.shape) <= 1, "its index is no vector")
    axis = axis_of(dim, len(x.shape))

    def place(u: Point) -> Point:
        position = positions[(u[axis],) * len(positions.shape)]
        return replaced(u, axis, checked(position, x.shape[axis], wraps))

    return replaced(x.shape, axis, positions.size), place


@lowers(aten.index_add.default)
def index_add(
    site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor, alpha: Scalar
) -> Tensor:
    over, place = _slices(x, dim, positions, wraps=False)
    require_one_dtype(x, source)
    site.require_shape(source.shape, over)
    factor = scalar(alpha, x.dtype.computed_as)
    return _scattered(site, x, over, lambda u: (place(u), scaled(widened(source[u]), factor)), SUM)


@lowers(aten.index_copy.default)
def index_copy(site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor) -> Tensor:
    over, place = _slices(x, dim, positions, wraps=False)
    require_one_dtype(x, source)
    site.require_shape(source.shape, over)
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")
    return _scattered(site, x, over, lambda u: (place(u), source[u]))


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(site: Site, x: Tensor, dim: int, positions: Tensor, value: Operand) -> Tensor:
    over, place = _slices(x, dim, positions, wraps=True)
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")
    filler = value[()] if isinstance(value, Tensor) else fitting_scalar(value, x.dtype)
    return _scattered(site, x, over, lambda u: (place(u), filler))


@lowers(aten.max_pool2d_with_indices_backward, aten.adaptive_max_pool2d_backward)
def max_pool_backward(site: Site, grad: Tensor, x: Tensor, *settings: Tensor) -> Tensor:
    positions, area = settings[-1], site.shape[-2:]

    def update(u: Point) -> tuple[Point, Expr]:
        return (*u[:-2], *unflatten(checked(positions[u], product(area)), area)), grad[u]

    return _scattered(site, site.result(lambda _: const(0, site.dtype)), grad.shape, update, SUM)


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
        none = site.build.map([count], lambda _: const(0, DType.INT64))
        uses = site.build.scatter(none, rows.shape, lambda u: ((row(u),), index_value(1)), SUM)

    def update(u: Point) -> tuple[Point, Expr]:
        value = widened(grad[u])
        if by_frequency:
            value = value / gather(uses, [row(u[:-1])]).to(dtype)
        return (row(u[:-1]), u[-1]), select(is_padding(u[:-1]), 0, value)

    return _scattered(site, site.result(lambda _: const(0, site.dtype)), grad.shape, update, SUM)
