"""Sums, extremes, statistics, norms, distances, losses and running totals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from axloom.frontend.torch.lowerings.registry import (
    MEAN,
    NO_REDUCTION,
    NUMBERS,
    Site,
    aten,
    lowers,
    prims,
)
from axloom.ir.builder import Point
from axloom.ir.combiners import ARGMAX, ARGMIN, MAX, MIN, PRODUCT, SUM, for_dtype
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const
from axloom.ir.index import Index
from axloom.ops import Unsupported, axis_of, distances, require, require_one_dtype
from axloom.ops.rearranging import with_dtype
from axloom.ops.reductions import Rows, total
from axloom.ops.scalars import Scalar, widened

Dims: TypeAlias = Sequence[int] | int | None

_COMBINERS = {"sum": SUM, "prod": PRODUCT, "max": MAX, "amax": MAX, "min": MIN, "amin": MIN}


def _rows(site: Site, x: Tensor, dims: Dims) -> Rows:
    """None, or an empty list, means every axis."""
    axes = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    return Rows(site.build, x.shape, axes)


def _results(site: Site, rows: Rows, *statistics: Tensor) -> list[Tensor]:
    """As many statistics as there are results, with their dtypes, and their shapes by `keepdim`."""
    keepdims = len(site.shape) == len(rows.shape)
    return [rows.result(each, own.dtype, keepdims) for each, own in zip(statistics, site.results)]


@lowers(aten.sum, aten.prod, aten.amax, aten.amin, aten.aminmax, aten.max.default, aten.min.default)
def reduce(site: Site, x: Tensor, dim: Dims = None, *_: bool, **options: Any) -> list[Tensor]:
    require(0 not in x.shape or site.name in ("sum", "prod"), "it takes the extreme of nothing")
    rows, names = _rows(site, x, dim), ("min", "max") if site.name == "aminmax" else [site.name]
    combiners = [for_dtype(_COMBINERS[name], site.dtype) for name in names]
    folded = [rows.fold(each, lambda at: widened(x[at].to(site.dtype))) for each in combiners]
    return _results(site, rows, *folded)


@lowers(aten.any, aten.all)
def any_or_all(site: Site, x: Tensor, dims: Dims = None, *_: bool) -> list[Tensor]:
    if isinstance(dims, Sequence) and not dims:  # Here alone, an empty list means no axis.
        return [site.result(lambda i: x[i].to(DType.BOOL))]
    rows, combiner = _rows(site, x, dims), MAX if site.name == "any" else MIN
    return _results(site, rows, rows.fold(combiner, lambda at: x[at].to(DType.BOOL)))


@lowers(aten.mean, aten.logsumexp.default)
def mean_or_logsumexp(
    site: Site, x: Tensor, dims: Dims = None, *_: bool, **__: Any
) -> list[Tensor]:
    rows = _rows(site, x, dims)
    statistic = rows.mean if site.name == "mean" else rows.logsumexp
    return _results(site, rows, statistic(lambda at: x[at].to(site.dtype.computed_as)))


@lowers(aten.var.correction, aten.var_mean.correction, aten.std.correction)
@lowers(aten.std_mean.correction, prims.var)
def spread(site: Site, x: Tensor, dims: Dims, correction: Any = None, **_: Any) -> list[Tensor]:
    rows = _rows(site, x, dims)
    # As in eager, a CPU takes the squares in float64, where they neither overflow nor vanish.
    squares = DType.FLOAT64 if site.device.type == "cpu" else None
    mean, variance = rows.moments(x, 1 if correction is None else correction, squares)
    if site.name.startswith("std"):
        variance = rows.each(variance, lambda value: call("sqrt", value))
    return _results(site, rows, variance, mean)


@lowers(aten.argmax, aten.argmin, dtypes=NUMBERS)
@lowers(aten.max.dim, aten.min.dim)
def arg_extreme(site: Site, x: Tensor, dim: int | None, keepdim: bool) -> list[Tensor]:
    rows = _rows(site, x, dim)
    require(rows.length != 0, "it takes the extreme of nothing")
    found = rows.arg_extreme(ARGMAX if "max" in site.name else ARGMIN, x)
    return _results(site, rows, *found[-len(site.results) :])


@lowers(aten.linalg_vector_norm)
def vector_norm(
    site: Site, x: Tensor, order: Scalar, dims: Dims, *_: Any, **__: Any
) -> list[Tensor]:
    if not isinstance(order, int | float):
        raise Unsupported("its order is symbolic")
    rows = _rows(site, x, dims)
    return _results(site, rows, rows.norm(order, lambda at: x[at].to(site.dtype.computed_as)))


_DISTANCES: dict[object, Any] = {
    aten._cdist_forward.default: lambda build, a, b, p, _: distances.cdist(build, a, b, p),
    aten._cdist_backward.default: distances.cdist_gradient,
    aten._pdist_forward.default: distances.pdist,
    aten._pdist_backward.default: distances.pdist_gradient,
}


@lowers(*_DISTANCES, dtypes=(DType.FLOAT32, DType.FLOAT64))
def distance(site: Site, *args: Any) -> Any:
    """The order is the first argument that is no tensor."""
    require_one_dtype(*(arg for arg in args if isinstance(arg, Tensor)))
    order = next(arg for arg in args if not isinstance(arg, Tensor))
    require(isinstance(order, int | float) and order >= 0, "its order is negative or symbolic")
    return _DISTANCES[site.op](site.build, *args)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    site: Site, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Index
) -> list[Tensor]:
    """The loss, and the total weight of the targets that count."""
    require(target.dtype is DType.INT64, f"its target is of {target.dtype}")
    loss, share = distances.negative_log_likelihood(site.build, x, target, weight, ignored)
    if reduction == NO_REDUCTION and target.shape:
        return [site.result(loss), site.result(lambda _: const(0, x.dtype), 1)]
    losses = total(site.build, (), target.shape, lambda _, r: loss(r))[()]
    shares = total(site.build, (), target.shape, lambda _, r: share(r))[()]
    result = site.result(lambda _: losses / shares if reduction == MEAN else losses)
    return [result, site.result(lambda _: shares, 1)]


@lowers(aten.cumsum.default, aten.cumprod.default)
def running(site: Site, x: Tensor, dim: int, dtype: object) -> Tensor:
    return running_totals(site, [x], dim)[0]


def running_totals(site: Site, parts: Sequence[Tensor], dim: int) -> list[Tensor]:
    """The running sums or products of tensors of one shape, in one scan."""
    shape, combiner = parts[0].shape, SUM if site.name == "cumsum" else PRODUCT
    axis = axis_of(dim, len(shape))
    # Eager keeps a float32 running total in float64, and a long one would drift without it.
    wide = DType.FLOAT64 if site.dtype is DType.FLOAT32 else site.dtype.computed_as

    def terms(i: Point) -> list[Expr]:
        return [x[i].to(site.dtype).to(wide) for x in parts]

    totals = site.build.scan(shape, axis, combiner, terms) if shape else parts
    return [with_dtype(site.build, each, site.dtype) for each in totals]
