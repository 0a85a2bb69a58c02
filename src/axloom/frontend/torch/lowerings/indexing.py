"""Gathers, scatters and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axloom.frontend.torch.lowerings.registry import (
    NUMBERS,
    Site,
    TensorOrScalar,
    aten,
    fitting_scalar,
    forwards,
    lowers,
)
from axloom.ir.builder import Shape
from axloom.ir.combiners import MAX, MIN, PRODUCT, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, index_value, when
from axloom.ir.index import hint, is_nonnegative, unflatten
from axloom.ops import indexing, require, require_broadcast, require_one_dtype, require_shape
from axloom.ops.embeddings import Bags, bag_maxima_gradient, embedding_gradient
from axloom.ops.indexing import scatter, slices_at
from axloom.ops.rearranging import Selection, broadcast, broadcast_shape, expand, filled, reshaped
from axloom.ops.scalars import ElementAt, Scalar, scalar, scaled, widened

_COMBINERS = {"sum": SUM, "prod": PRODUCT, "amax": MAX, "amin": MIN, "mean": SUM}
_BAG_SUM, _BAG_MEAN, _BAG_MAX = range(3)

forwards(embedding_gradient, aten.embedding_dense_backward)


def _require_int64(positions: Tensor) -> None:
    require(positions.dtype is DType.INT64, f"an index is of {positions.dtype}")


def _indexed(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Selection:
    """The index tensors' axes replace the indexed ones if those are adjacent, or come first."""
    given = {axis: index for axis, index in enumerate(indices) if index}
    require(given and max(given) < len(x.shape), "its indices do not fit the tensor")
    common = broadcast_shape([index.shape for index in given.values()])
    for index in given.values():
        require(index.dtype in (DType.INT32, DType.INT64), f"an index is of {index.dtype}")
        require_broadcast(site.build, index.shape, common)
    first = min(given) if max(given) - min(given) == len(given) - 1 else 0
    return indexing.indexed(x.shape, [given.get(axis) for axis in range(len(x.shape))], first)


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _indexed(site, x, indices).read(site.build, x)


@lowers(aten.index_put.default, aten._unsafe_index_put)
def index_put(site: Site, x: Tensor, indices: Any, values: Tensor, accumulate: bool) -> Tensor:
    require_one_dtype(x, values)
    given = [(axis, index) for axis, index in enumerate(indices) if index]
    if len(given) == 1 and given[0][1].dtype is DType.BOOL:
        return indexing.put_under_mask(site.build, x, *given[0], values, accumulate)
    where, combiner = _indexed(site, x, indices), SUM if accumulate else None
    require_broadcast(site.build, values.shape, where.shape)
    return scatter(site.build, x, where, lambda u: broadcast(values, u, where.shape), combiner)


@lowers(aten.masked_scatter.default)
def masked_scatter(site: Site, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    require_broadcast(site.build, x.shape, site.shape)
    whole = expand(site.build, x, site.shape)
    return indexing.masked_scatter(site.build, whole, _unexpanded(site, mask, whole), source)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(site: Site, grad: Tensor, mask: Tensor, shape: Shape) -> Tensor:
    return indexing.masked_scatter_gradient(site.build, grad, _unexpanded(site, mask, grad), shape)


def _unexpanded(site: Site, mask: Tensor, x: Tensor) -> Tensor:
    """The second argument, a mask of `x`, with the extent 1 where `expand` repeats it."""
    if 0 in x.shape or 0 in mask.shape:
        return mask
    require_broadcast(site.build, mask.shape, x.shape)
    steps = site.sizes.indices(site.examples[1].stride())
    shape = [1 if step == 0 and is_nonnegative(n - 1) else n for n, step in zip(mask.shape, steps)]
    return site.build.map(shape, mask.__getitem__)


@lowers(aten.take)
def take(site: Site, x: Tensor, positions: Tensor) -> Tensor:
    _require_int64(positions)
    flat = reshaped(site.build, x, [x.size])
    return slices_at(flat.shape, 0, positions, wraps=True).read(site.build, flat)


@lowers(aten.put.default)
def put(site: Site, x: Tensor, positions: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    require_one_dtype(x, source)
    _require_int64(positions)
    require_shape(site.build, [source.size], [positions.size])
    require(x.size != 1, "its one element hides the check of its index")
    rows, values = (reshaped(site.build, t, [positions.size]) for t in (positions, source))
    flat = slices_at([x.size], 0, rows, wraps=True)
    where = Selection(flat.shape, lambda u: unflatten(flat.source(u)[0], x.shape))
    return scatter(site.build, x, where, values.__getitem__, SUM if accumulate else None)


# The operators named `index_*` take a vector of positions, and select a whole slice for each.
# `gather` and `scatter*` select one element for each position. All treat a 0-d tensor as a vector.


def _with_an_axis(site: Site, x: Tensor) -> Tensor:
    return reshaped(site.build, x, x.shape or [1])


def _along(site: Site, x: Tensor, dim: int, positions: Tensor) -> tuple[Tensor, Selection]:
    """`x` with at least one axis, and what the operator selects from that."""
    x, positions = _with_an_axis(site, x), _with_an_axis(site, positions)
    if not site.name.startswith("index_"):
        return x, indexing.elements_at(x.shape, dim, positions)
    require(len(positions.shape) == 1, "its index is no vector")
    return x, slices_at(x.shape, dim, positions, wraps=site.name == "index_fill")


def _as_result(site: Site, x: Tensor) -> Tensor:
    """Without the axis that `_with_an_axis` added, if it did."""
    require(site.shape or x.size == 1, "it takes several elements of a 0-d tensor")
    return x if site.shape else reshaped(site.build, x, ())


@lowers(aten.gather.default, aten.index_select.default)
def gather(site: Site, x: Tensor, dim: int, positions: Tensor, sparse_grad: bool = False) -> Tensor:
    x, where = _along(site, x, dim, positions)
    return _as_result(site, where.read(site.build, x))


def _written(site: Site, x: Tensor, where: Selection, source: TensorOrScalar) -> ElementAt:
    """The value that goes to each point of `where`."""
    if not isinstance(source, Tensor) or site.name == "index_fill":
        return lambda _: fitting_scalar(source, x.dtype)
    require_one_dtype(x, source)
    values = _with_an_axis(site, source)
    if site.name.startswith("index_"):
        require_shape(site.build, values.shape, where.shape)
    require(len(values.shape) == len(x.shape) or 0 in where.shape, "its arguments differ in rank")
    return values.__getitem__


@lowers(aten.scatter_reduce.two, aten.scatter.src, aten.scatter.value)
def scatter_along(
    site: Site,
    x: Tensor,
    dim: int,
    positions: Tensor,
    source: TensorOrScalar,
    how: str | None = None,
    include_self: bool = True,
) -> Tensor:
    is_known = how in (None, *_COMBINERS) and (how, x.dtype) != ("mean", DType.BOOL)
    require(is_known, f"it takes a {how}")
    x, where = _along(site, x, dim, positions)
    value, combiner = _written(site, x, where, source), _COMBINERS[how] if how else None
    if combiner and not include_self:
        x = scatter(site.build, x, where, lambda _: combiner.start([site.dtype])[0])
    if how == "mean":
        return _as_result(site, indexing.scatter_mean(site.build, x, where, value, include_self))
    return _as_result(site, scatter(site.build, x, where, value, combiner))


@lowers(aten.scatter.reduce, aten.scatter.value_reduce, aten.scatter_add.default)
def scatter_add_or_multiply(site: Site, *args: Any, reduce: str = "add") -> Tensor:
    args = *args, {"add": "sum", "multiply": "prod"}[reduce]
    return scatter_along(site, *args)


@lowers(aten.index_reduce.default, dtypes=NUMBERS)
def index_reduce(site: Site, *args: Any, **options: Any) -> Tensor:
    require(args[-1] != "sum", "it takes a sum")
    return scatter_along(site, *args, **options)


@lowers(aten.index_copy.default, aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_copy(site: Site, x: Tensor, dim: int, positions: Tensor, source: Any) -> Tensor:
    _require_int64(positions)
    return scatter_along(site, x, dim, positions, source)


@lowers(aten.index_add.default)
def index_add(site: Site, x: Tensor, dim: int, at: Tensor, source: Tensor, alpha: Scalar) -> Tensor:
    x, where = _along(site, x, dim, at)
    value, factor = _written(site, x, where, source), scalar(alpha, x.dtype.computed_as)
    sums = scatter(site.build, x, where, lambda u: scaled(widened(value(u)), factor), SUM)
    return _as_result(site, sums)


@lowers(aten.embedding)
def embedding(site: Site, table: Tensor, rows: Tensor, *_: object) -> Tensor:
    return slices_at(table.shape, 0, rows).read(site.build, table)


@lowers(aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
def embedding_bag(site: Site, table: Tensor, rows: Tensor, offsets: Tensor, *rest: Any) -> Any:
    """The result, and for its gradient each entry's bag, each bag's size and the maxima's rows."""
    _by_frequency, mode, _sparse, factors, _closing_offset, padding = rest
    require_one_dtype(table, factors)
    is_known = mode == _BAG_SUM or (mode in (_BAG_MEAN, _BAG_MAX) and not factors)
    require(len(table.shape) == 2 and is_known, "its arguments are unusual")
    results = [site.result(lambda _: index_value(0), number) for number in range(4)]
    if 0 in (*rows.shape, site.shape[0]):
        return results
    bags = Bags(site.build, rows, offsets, site.shape[0], padding)
    sizes = bags.sizes()
    if mode == _BAG_MAX:
        results[0], best = bags.maxima(table, sizes)
        results[3] = site.result(best.__getitem__, 3)
    else:
        results[0] = bags.sums(table, factors, sizes if mode == _BAG_MEAN else None)
    if 0 not in site.results[1].shape:
        results[1] = site.result(lambda i: bags.number(i[0]), 1)
    # Eager leaves the sizes of a sum's bags at zero, and repeats a mean's as its last result.
    for number in {_BAG_SUM: (), _BAG_MEAN: (2, 3), _BAG_MAX: (2,)}[mode]:
        results[number] = site.result(lambda i: when([bags.count - 1 - i[0]], sizes[i], 0), number)
    return results


@lowers(aten._embedding_bag_backward.default)
def bag_backward(site: Site, grad: Tensor, rows: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    _numbers, sizes, best, table_rows, by_frequency, mode, sparse, factors, padding = rest
    require(not by_frequency and not sparse, "it is sparse or scales by frequency")
    if 0 in (*rows.shape, *grad.shape):
        return filled(site.build, site.shape, site.dtype)
    require(mode == _BAG_SUM or hint(sizes.size) >= hint(grad.shape[0]), "a bag lacks its size")
    if factors:
        require_shape(site.build, factors.shape, rows.shape)
    if mode == _BAG_MAX:
        return bag_maxima_gradient(site.build, grad, table_rows, best, sizes)
    bags = Bags(site.build, rows, offsets, grad.shape[0], padding)
    return bags.table_gradient(grad, table_rows, factors, sizes if mode == _BAG_MEAN else None)


@lowers(aten._embedding_bag_per_sample_weights_backward.default)
def bag_factors_backward(site: Site, grad: Tensor, table: Tensor, *rest: Any) -> Tensor:
    rows, offsets, _numbers, _mode, padding = rest
    return Bags(site.build, rows, offsets, grad.shape[0], padding).factor_gradient(grad, table)
