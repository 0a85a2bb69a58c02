"""Softmax, and layer, group and batch normalisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from axloom.frontend.torch.lowerings.operands import rows_of
from axloom.frontend.torch.lowerings.pointwise import rsqrt
from axloom.frontend.torch.lowerings.reductions import as_result
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point, Shape
from axloom.ir.combiners import MAX_IGNORING_NAN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, select
from axloom.ir.index import Index
from axloom.ops import require
from axloom.ops.rearranging import reshaped
from axloom.ops.reductions import Element, Rows
from axloom.ops.scalars import Scalar, scalar, widened


def exponentials(
    rows: Rows,
    score: Element,
    safe: bool,
    masked: Callable[[Point, Expr], Expr] = lambda at, term: term,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's maximum, `exp(score - maximum)`, and each row's sum of those.

    If `safe`, a row that is all -inf has the maximum 0 and the sum 1, so its softmax is zero.
    """
    peak = rows.fold(MAX_IGNORING_NAN, score)
    if safe:
        peak = rows.each(peak, lambda value: select(value.eq(-math.inf), 0, value))
    terms = rows.build.map(
        rows.shape, lambda i: masked(i, call("exp", score(i) - peak[rows.row(i)]))
    )
    sums = rows.fold(SUM, lambda at: terms[at])
    if safe:
        sums = rows.each(sums, lambda value: select(value.eq(0), 1, value))
    return peak, terms, sums


def _may_widen(site: Site, x: Tensor) -> bool:
    """Eager does on a GPU, under autocast, and refuses to on a CPU."""
    return site.device.type == "cuda" and x.dtype is DType.FLOAT16


@lowers(aten._softmax, aten._safe_softmax)
def softmax(site: Site, x: Tensor, dim: int, conversion: object) -> Sequence[Tensor]:
    safe = site.op.overloadpacket is aten._safe_softmax
    require(safe or x.dtype is site.dtype or _may_widen(site, x), "it converts its argument")
    rows = rows_of(site.build, x.shape, dim)

    def define() -> list[Tensor]:
        _, terms, sums = exponentials(rows, lambda at: widened(x[at].to(site.dtype)), safe)
        inverse = rows.each(sums, lambda value: 1 / value)
        return [site.result(lambda i: terms[i] * inverse[rows.row(i)])]

    return site.build.composite("softmax", define)


@lowers(aten._log_softmax)
def log_softmax(site: Site, x: Tensor, dim: int, half_to_float: bool) -> Sequence[Tensor]:
    require(not half_to_float or _may_widen(site, x), "it converts its argument")
    rows = rows_of(site.build, x.shape, dim)

    def define() -> list[Tensor]:
        peak, _, sums = exponentials(rows, lambda at: widened(x[at]), safe=False)
        logs = rows.each(sums, lambda value: call("log", value))
        return [site.result(lambda i: widened(x[i]) - peak[rows.row(i)] - logs[rows.row(i)])]

    return site.build.composite("log_softmax", define)


def _standardisers(rows: Rows, x: Tensor, eps: Scalar) -> tuple[Tensor, Tensor]:
    """Each row's mean, and the reciprocal of its standard deviation."""
    require(rows.length != 0, "it normalises nothing")
    mean, variance = rows.moments(x)
    return mean, rows.each(variance, lambda value: rsqrt(value + scalar(eps, value.dtype)))


def _affine(value: Expr, weight: Tensor | None, bias: Tensor | None, at: Point) -> Expr:
    value = value * widened(weight[at]) if weight else value
    return value + widened(bias[at]) if bias else value


def _require_parameters(site: Site, x: Tensor, shape: Shape, *parameters: Tensor | None) -> None:
    given = [parameter for parameter in parameters if parameter]
    dtypes = {parameter.dtype for parameter in given}
    mixed = x.dtype.is_half and dtypes == {DType.FLOAT32}
    require(dtypes <= {x.dtype} or mixed, "its operands differ in dtype")
    for parameter in given:
        site.require_shape(parameter.shape, shape)


@lowers(aten.native_layer_norm)
def layer_norm(
    site: Site, x: Tensor, shape: Shape, weight: Tensor | None, bias: Tensor | None, eps: Scalar
) -> Sequence[Tensor]:
    _require_parameters(site, x, shape, weight, bias)
    rows = rows_of(site.build, x.shape, range(-len(shape), 0))

    def define() -> list[Tensor]:
        mean, rstd = _standardisers(rows, x, eps)

        def element(i: Point) -> Expr:
            standard = (widened(x[i]) - mean[rows.row(i)]) * rstd[rows.row(i)]
            return _affine(standard, weight, bias, i[-len(shape) :])

        return [
            site.result(element),
            as_result(site, rows, mean, 1),
            as_result(site, rows, rstd, 2),
        ]

    return site.build.composite("layer_norm", define)


@lowers(aten.native_group_norm)
def group_norm(
    site: Site,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Index,
    channels: Index,
    area: Index,
    groups: Index,
    eps: Scalar,
) -> list[Tensor]:
    _require_parameters(site, x, [channels], weight, bias)
    members = x.shape[1] // groups
    grouped = reshaped(site.build, x, (x.shape[0], groups, members, *x.shape[2:]))
    rows = rows_of(site.build, grouped.shape, range(2, len(grouped.shape)))
    mean, rstd = _standardisers(rows, grouped, eps)

    def element(i: Point) -> Expr:
        standard = (widened(grouped[i]) - mean[i[:2]]) * rstd[i[:2]]
        return _affine(standard, weight, bias, (i[1] * members + i[2],)).to(site.dtype)

    result = reshaped(site.build, site.build.map(grouped.shape, element), site.shape)
    return [result, as_result(site, rows, mean, 1), as_result(site, rows, rstd, 2)]


@lowers(aten._native_batch_norm_legit_no_training)
def batch_norm(
    site: Site,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: Scalar,
    eps: Scalar,
) -> list[Tensor]:
    channels, dtype = x.shape[1:2], x.dtype.computed_as
    _require_parameters(site, x, channels, weight, bias, mean, variance)

    def rstd(c: Point) -> Expr:
        return rsqrt(widened(variance[c]) + scalar(eps, dtype))

    scale = site.build.map(channels, lambda c: _affine(rstd(c), weight, None, c))
    shift = site.build.map(
        channels, lambda c: _affine(-(widened(mean[c]) * scale[c]), None, bias, c)
    )
    result = site.result(lambda i: widened(x[i]) * scale[i[1]] + shift[i[1]])
    if all(0 in saved.shape for saved in site.results[1:]):  # Only a GPU saves them.
        return [result, *(site.result(lambda _: const(0, dtype), number) for number in (1, 2))]
    return [result, site.result(lambda c: widened(mean[c]), 1), site.result(rstd, 2)]
