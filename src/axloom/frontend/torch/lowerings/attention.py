"""Scaled dot-product attention."""

from __future__ import annotations

import math

from axloom.frontend.formulas import Scalar, scalar, widened
from axloom.frontend.rearranging import permuted
from axloom.frontend.rows import total
from axloom.frontend.torch.lowerings.normalisation import exponentials
from axloom.frontend.torch.lowerings.operands import broadcast, require_one_dtype, rows_of
from axloom.frontend.torch.lowerings.pointwise import rsqrt
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.unsupported import require
from axloom.ir.builder import Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, when
from axloom.ir.index import Index, ceil_div, hint


@lowers(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: Scalar,
    causal: bool,
    attn_mask: Tensor | None,
    scale: Scalar | None,
) -> list[Tensor]:
    """The result, and each query's logsumexp. Tensors are (batch, head, position, feature)."""
    require(dropout == 0, "it has dropout")
    require_one_dtype(query, key, value)
    require(not attn_mask or attn_mask.dtype.is_float, "its mask is not added to the scores")
    build, dtype = site.build, query.dtype.computed_as
    (batch, heads, queries, features), keys = query.shape, key.shape[2]
    site.require_shape(key.shape, (batch, key.shape[1], keys, features))
    site.require_shape(value.shape, key.shape)
    require(0 not in key.shape, "it has no keys")
    require(hint(heads) % hint(key.shape[1]) == 0, "its heads do not divide into groups")
    sharing = 1 if site.sizes.equal(heads, key.shape[1]) else ceil_div(heads, key.shape[1])
    rows = rows_of(build, (batch, heads, queries, keys), -1)
    if attn_mask:
        site.require_broadcast(attn_mask.shape, rows.shape)
    factor = _default_scale(features, dtype) if scale is None else scalar(scale, dtype)

    def product(i: Point, r: Point) -> Expr:
        b, h, s, t = i
        return widened(query[b, h, s, r[0]]) * widened(key[b, h // sharing, t, r[0]])

    def define() -> list[Tensor]:
        products = total(build, rows.shape, [features], product)

        def score(i: Point) -> Expr:
            scaled = products[i] * factor
            if causal:
                scaled = when([i[2] - i[3]], scaled, -math.inf)
            return scaled + broadcast(attn_mask, i, rows.shape).to(dtype) if attn_mask else scaled

        scores = build.map(rows.shape, score)
        peak, weights, sums = exponentials(rows, lambda at: scores[at], safe=True)

        def weighted(i: Point, r: Point) -> Expr:
            b, h, s, d = i
            return weights[b, h, s, r[0]] * widened(value[b, h // sharing, r[0], d])

        mixed = total(build, query.shape, [keys], weighted)
        inverse = rows.each(sums, lambda value: 1 / value)

        def normalised(i: Point) -> Expr:
            b, s, h, d = i
            return (mixed[b, h, s, d] * inverse[b, h, s]).to(site.dtype)

        # Heads inside positions: the order in which the next projection reads them.
        result = build.map((batch, queries, heads, features), normalised)
        return [result, site.result(lambda i: peak[i] + call("log", sums[i]), 1)]

    result, logsumexp = build.composite("attention", define)
    return [permuted(build, result, (0, 2, 1, 3)), logsumexp]


def _default_scale(features: Index, dtype: DType) -> Expr:
    if isinstance(features, int):
        return const(1 / math.sqrt(features), dtype)
    return rsqrt(scalar(features, DType.FLOAT64)).to(dtype)
