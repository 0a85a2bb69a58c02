"""Scaled dot-product attention, and its gradients."""

from __future__ import annotations

import math

from axloom.frontend.formulas import Scalar, scalar, widened
from axloom.frontend.rearranging import permuted
from axloom.frontend.rows import Element, total
from axloom.frontend.torch.aten.unsupported import require
from axloom.frontend.torch.lowerings.normalisation import exponentials
from axloom.frontend.torch.lowerings.operands import broadcast, require_one_dtype, rows_of
from axloom.frontend.torch.lowerings.pointwise import rsqrt
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, when
from axloom.ir.index import Index, ceil_div, hint

_SWAP = (0, 2, 1, 3)


class _Scores:
    """What both directions start from. Tensors are (batch, head, position, feature)."""

    def __init__(
        self,
        site: Site,
        operands: tuple[Tensor, Tensor, Tensor],
        dropout: Scalar,
        causal: bool,
        mask: Tensor | None,
        scale: Scalar | None,
    ) -> None:
        query, key, value = operands
        require(dropout == 0, "it has dropout")
        require_one_dtype(query, key, value)
        require(not mask or mask.dtype.is_float, "its mask is not added to the scores")
        (batch, heads, queries, features), keys = query.shape, key.shape[2]
        site.require_shape(key.shape, (batch, key.shape[1], keys, features))
        site.require_shape(value.shape, key.shape)
        require(0 not in key.shape, "it has no keys")
        require(hint(heads) % hint(key.shape[1]) == 0, "its heads do not divide into groups")
        self.shape = batch, heads, queries, keys
        if mask:
            site.require_broadcast(mask.shape, self.shape)
        is_grouped = not site.sizes.equal(heads, key.shape[1])
        self.sharing = ceil_div(heads, key.shape[1]) if is_grouped else 1
        """How many heads of queries read one head of keys."""
        dtype = query.dtype.computed_as
        self.factor = _default_scale(features, dtype) if scale is None else scalar(scale, dtype)
        self._build, self._query, self._key = site.build, query, key
        self._causal, self._mask = causal, mask

    def computed(self) -> Tensor:
        products = self.between(self._query, self._key)

        def score(i: Point) -> Expr:
            scaled = products[i] * self.factor
            if self._causal:
                scaled = when([i[2] - i[3]], scaled, -math.inf)
            if self._mask:
                scaled += broadcast(self._mask, i, self.shape).to(scaled.dtype)
            return scaled

        return self._build.map(self.shape, score)

    def weight(self, at: Point, value: Expr) -> Expr:
        """Like PyTorch's own kernel, ours need not read the values that lie in the future."""
        nothing = call("negligible", const(0, value.dtype))
        return when([at[2] - at[3]], value, nothing) if self._causal else value

    def between(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        """`by_query @ by_key.mT`."""

        def term(i: Point, r: Point) -> Expr:
            b, h, s, t = i
            return widened(by_query[b, h, s, r[0]]) * widened(by_key[b, h // self.sharing, t, r[0]])

        return total(self._build, self.shape, by_query.shape[3:], term)

    def over_keys(self, weights: Tensor, by_key: Tensor) -> Tensor:
        """`weights @ by_key`."""

        def term(i: Point, r: Point) -> Expr:
            b, h, s, d = i
            return weights[b, h, s, r[0]] * widened(by_key[b, h // self.sharing, r[0], d])

        return total(self._build, self._query.shape, self.shape[3:], term)

    def over_queries(self, weights: Tensor, by_query: Tensor) -> Tensor:
        """`weights.mT @ by_query`, summed over the heads of a group."""
        members = () if self.sharing == 1 else (self.sharing,)

        def term(i: Point, r: Point) -> Expr:
            b, group, t, d = i
            h, s = group * self.sharing + sum(r[:-1]), r[-1]
            return weights[b, h, s, t] * widened(by_query[b, h, s, d])

        return total(self._build, self._key.shape, (*members, self.shape[2]), term)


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
    """The result, and each query's logsumexp."""
    pairs = _Scores(site, (query, key, value), dropout, causal, attn_mask, scale)
    rows = rows_of(site.build, pairs.shape, -1)

    def define() -> list[Tensor]:
        scores = pairs.computed()
        peak, weights, sums = exponentials(rows, lambda at: scores[at], True, pairs.weight)
        mixed = pairs.over_keys(weights, value)
        inverse = rows.each(sums, lambda value: 1 / value)
        result = _by_position(site, query.shape, lambda i: mixed[i] * inverse[i[:3]])
        return [result, site.result(lambda i: peak[i] + call("log", sums[i]), 1)]

    result, logsumexp = site.build.composite("attention", define)
    return [permuted(site.build, result, _SWAP), logsumexp]


@lowers(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    site: Site,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    dropout: Scalar,
    causal: bool,
    attn_mask: Tensor | None,
    scale: Scalar | None,
) -> list[Tensor]:
    """The weights are computed again from the logsumexp, so that no pass has to keep them."""
    pairs = _Scores(site, (query, key, value), dropout, causal, attn_mask, scale)
    build, scores = site.build, pairs.computed()
    weights = build.map(pairs.shape, lambda i: call("exp", scores[i] - logsumexp[i[:3]]))
    mean = rows_of(build, grad.shape, -1).fold(SUM, lambda i: widened(grad[i]) * widened(result[i]))
    of_weights = pairs.between(grad, value)
    of_products = build.map(
        pairs.shape, lambda i: weights[i] * (of_weights[i] - mean[i[:3]]) * pairs.factor
    )
    gradients = (
        pairs.over_keys(of_products, key),
        pairs.over_queries(of_products, query),
        pairs.over_queries(weights, grad),
    )
    return [permuted(build, _by_position(site, g.shape, g.__getitem__), _SWAP) for g in gradients]


def _by_position(site: Site, shape: Point, element: Element) -> Tensor:
    """Heads inside positions: the order in which the projections read them."""

    def swapped(point: Point) -> Point:
        return tuple(point[axis] for axis in _SWAP)

    return site.build.map(swapped(shape), lambda i: element(swapped(i)).to(site.dtype))


def _default_scale(features: Index, dtype: DType) -> Expr:
    if isinstance(features, int):
        return const(1 / math.sqrt(features), dtype)
    return rsqrt(scalar(features, DType.FLOAT64)).to(dtype)
