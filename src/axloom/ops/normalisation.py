"""Softmax, and layer, group and batch normalisation.

Softmax and layer normalisation are composite nodes, so that sharding treats each as one operator.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import MAX_IGNORING_NAN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, select
from axloom.ir.index import Index
from axloom.ops import require, require_shape
from axloom.ops.elementwise import rsqrt
from axloom.ops.rearranging import reshaped
from axloom.ops.reductions import Rows
from axloom.ops.scalars import ElementAt, Scalar, scalar, widened


def exponentials(
    rows: Rows,
    score: ElementAt,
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
    sums = rows.fold(SUM, terms.__getitem__)
    if safe:
        sums = rows.each(sums, lambda value: select(value.eq(0), 1, value))
    return peak, terms, sums


def softmax(build: GraphBuilder, x: Tensor, axis: int, dtype: DType, safe: bool = False) -> Tensor:
    """The softmax of `x` converted to `dtype`. For `safe`, see `exponentials`."""
    rows = Rows(build, x.shape, [axis])

    def define() -> list[Tensor]:
        _, terms, sums = exponentials(rows, lambda at: widened(x[at].to(dtype)), safe)
        inverse = rows.each(sums, lambda value: 1 / value)
        return [build.map(x.shape, lambda i: (terms[i] * inverse[rows.row(i)]).to(dtype))]

    return build.composite("softmax", define)[0]


def log_softmax(build: GraphBuilder, x: Tensor, axis: int, dtype: DType) -> Tensor:
    rows = Rows(build, x.shape, [axis])

    def define() -> list[Tensor]:
        peak, _, sums = exponentials(rows, lambda at: widened(x[at]), safe=False)
        logs = rows.each(sums, lambda value: call("log", value))

        def element(i: Point) -> Expr:
            return (widened(x[i]) - peak[rows.row(i)] - logs[rows.row(i)]).to(dtype)

        return [build.map(x.shape, element)]

    return build.composite("log_softmax", define)[0]


def layer_norm(
    build: GraphBuilder,
    x: Tensor,
    rank: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
) -> Sequence[Tensor]:
    """Normalise over the last `rank` axes. Also returns the statistics, with those axes kept."""
    rows = Rows(build, x.shape, range(-rank, 0))
    _require_parameters(build, x, rows.inner, weight, bias)

    def define() -> list[Tensor]:
        result, *statistics = _normalised(rows, x, eps, weight, bias, lambda i: i[-rank:])
        return [result, *(rows.result(each, each.dtype, keepdims=True) for each in statistics)]

    return build.composite("layer_norm", define)


def group_norm(
    build: GraphBuilder,
    x: Tensor,
    groups: Index,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: Scalar,
) -> list[Tensor]:
    """Normalise each group of channels (axis 1) of each image. Also returns the statistics."""
    _require_parameters(build, x, x.shape[1:2], weight, bias)
    members = x.shape[1] // groups
    grouped = reshaped(build, x, (x.shape[0], groups, members, *x.shape[2:]))
    rows = Rows(build, grouped.shape, range(2, len(grouped.shape)))
    result, *rest = _normalised(
        rows, grouped, eps, weight, bias, lambda i: (i[1] * members + i[2],)
    )
    return [reshaped(build, result, x.shape), *rest]


def batch_norm(
    build: GraphBuilder,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    eps: Scalar,
) -> Tensor:
    """Normalise each channel (axis 1) by given statistics, as one multiplication and addition."""
    channels = x.shape[1:2]
    _require_parameters(build, x, channels, weight, bias, mean, variance)
    scale = build.map(
        channels, lambda c: _affine(inverse_deviation(variance[c], eps), weight, None, c)
    )
    shift = build.map(channels, lambda c: _affine(-(widened(mean[c]) * scale[c]), None, bias, c))
    return build.map(x.shape, lambda i: (widened(x[i]) * scale[i[1]] + shift[i[1]]).to(x.dtype))


def inverse_deviation(variance: Expr, eps: Scalar) -> Expr:
    return rsqrt(widened(variance) + scalar(eps, variance.dtype.computed_as))


def _normalised(
    rows: Rows,
    x: Tensor,
    eps: Scalar,
    weight: Tensor | None,
    bias: Tensor | None,
    parameter: Callable[[Point], Point],
) -> list[Tensor]:
    """The result, and its *statistics*: each row's mean and inverse standard deviation."""
    require(rows.length != 0, "it normalises nothing")
    mean, variance = rows.moments(x)
    inverse = rows.each(variance, lambda value: inverse_deviation(value, eps))

    def element(i: Point) -> Expr:
        standard = (widened(x[i]) - mean[rows.row(i)]) * inverse[rows.row(i)]
        return _affine(standard, weight, bias, parameter(i)).to(x.dtype)

    return [rows.build.map(x.shape, element), mean, inverse]


def _affine(value: Expr, weight: Tensor | None, bias: Tensor | None, at: Point) -> Expr:
    value = value * widened(weight[at]) if weight else value
    return value + widened(bias[at]) if bias else value


def _require_parameters(
    build: GraphBuilder, x: Tensor, shape: Shape, *given: Tensor | None
) -> None:
    """The parameters have the dtype of `x`, or are all float32 beside a 16-bit float."""
    dtypes = {parameter.dtype for parameter in given if parameter}
    require(dtypes <= {x.dtype} or dtypes == {x.dtype.computed_as}, "its operands differ in dtype")
    for parameter in filter(None, given):
        require_shape(build, parameter.shape, shape)
