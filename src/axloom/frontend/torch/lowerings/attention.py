"""Scaled dot-product attention, and its gradients."""

from __future__ import annotations

import copy
import math

from axloom.frontend.torch.lowerings.normalisation import exponentials
from axloom.frontend.torch.lowerings.operands import broadcast, require_one_dtype, rows_of
from axloom.frontend.torch.lowerings.pointwise import rsqrt
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.combiners import MIN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, select, when
from axloom.ir.index import Index, ceil_div, hint, product
from axloom.ops import require
from axloom.ops.rearranging import permuted
from axloom.ops.reductions import Element, fold, total
from axloom.ops.scalars import Scalar, scalar, widened

_SWAP = (0, 2, 1, 3)
_MOST_STORED_BYTES = 128 << 20
_FEWEST_SKIPPED = 128
"""With fewer queries, few tiles lie wholly in the future."""
_EAGERS_TILE = 512
"""Eager multiplies this many values by their weights at once, future ones by zero."""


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
        self._is_upside_down = False
        self._hides_future = causal and not (isinstance(keys, int) and keys <= _EAGERS_TILE)
        """Whether eager may keep a NaN in the future from a query, so that we must too."""

    def upside_down(self) -> _Scores:
        """With the last query in the first row, so that what a key can skip comes last."""
        flipped = copy.copy(self)
        flipped._is_upside_down = True
        return flipped

    def query(self, row: Index) -> Index:
        return self.shape[2] - 1 - row if self._is_upside_down else row

    def is_worth_recomputing(self) -> bool:
        """Rather than stored: if there may be a great many, or if half can then be skipped."""
        size = product(self.shape[2:])
        is_many = hint(product(self.shape)) * self.factor.dtype.itemsize >= _MOST_STORED_BYTES
        skips = self._causal and hint(self.shape[2]) >= _FEWEST_SKIPPED
        return not isinstance(size, int) or is_many or skips

    def computed(self) -> Tensor:
        products = self.between(self._query, self._key)

        def score(i: Point) -> Expr:
            scaled, at = products[i] * self.factor, (*i[:2], self.query(i[2]), i[3])
            if self._causal:
                scaled = when([at[2] - at[3]], scaled, -math.inf)
            if self._mask:
                scaled += broadcast(self._mask, at, self.shape).to(scaled.dtype)
            return scaled

        return self._build.map(self.shape, score)

    def weight(self, at: Point, value: Expr) -> Expr:
        """Like PyTorch's own kernel, ours need not read the values that lie in the future."""
        nothing = call("negligible", const(0, value.dtype))
        return when([self.query(at[2]) - at[3]], value, nothing) if self._causal else value

    def mixed(self, weights: Tensor, value: Tensor) -> Element:
        """`weights @ value`, in which no query depends on a later value."""
        sums = self.over_keys(weights, value)
        if not self._hides_future:
            return sums.__getitem__

        def positions(i: Point, r: Point) -> list[Expr]:
            own, at = widened(value[(*i[:2], *r, i[2])]), index_value(r[0]).to(DType.INT32)
            is_bounded = own < math.inf, own > -math.inf
            return [select(each, DType.INT32.highest, at) for each in is_bounded]

        # The first position with +inf, and the first with -inf. A NaN counts as both.
        columns = (*value.shape[:2], value.shape[3])
        above, below = fold(self._build, columns, value.shape[2:3], MIN, positions)

        def element(i: Point) -> Expr:
            at, column = index_value(i[2]).to(DType.INT32), (i[0], i[1] // self.sharing, i[3])
            raised = select(at < above[column], sums[i], sums[i] + math.inf)
            return select(at < below[column], raised, raised - math.inf)

        return element

    def between(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        """`by_query @ by_key.mT`."""

        def term(i: Point, r: Point) -> Expr:
            b, h, s, t = *i[:2], self.query(i[2]), i[3]
            return widened(by_query[b, h, s, r[0]]) * widened(by_key[b, h // self.sharing, t, r[0]])

        return total(self._build, self.shape, by_query.shape[3:], term)

    def over_keys(self, weights: Tensor, by_key: Tensor) -> Tensor:
        """`weights @ by_key`. To hide the future, what is not finite in `by_key` counts as 0."""

        def term(i: Point, r: Point) -> Expr:
            b, h, s, d = i
            own = widened(by_key[b, h // self.sharing, r[0], d])
            finite = select(abs(own) < math.inf, own, 0) if self._hides_future else own
            return weights[b, h, s, r[0]] * finite

        return total(self._build, self._query.shape, self.shape[3:], term)

    def over_queries(self, weights: Tensor, by_query: Tensor) -> Tensor:
        """`weights.mT @ by_query`, summed over the heads of a group."""
        members = () if self.sharing == 1 else (self.sharing,)

        def term(i: Point, r: Point) -> Expr:
            b, group, t, d = i
            h, row = group * self.sharing + sum(r[:-1]), r[-1]
            return weights[b, h, row, t] * widened(by_query[b, h, self.query(row), d])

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
        mixed = pairs.mixed(weights, value)
        inverse = rows.each(sums, lambda value: 1 / value)
        result = _by_position(site, query.shape, lambda i: mixed(i) * inverse[i[:3]])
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
    """The weights are computed again from the logsumexp, so that no pass has to keep them.

    The gradients of keys and values follow from one tile of keys. Those of the queries need a
    tile of queries, so they read the scores' gradients from memory, or compute their own.
    """
    pairs = _Scores(site, (query, key, value), dropout, causal, attn_mask, scale)
    build = site.build
    mean = rows_of(build, grad.shape, -1).fold(SUM, lambda i: widened(grad[i]) * widened(result[i]))

    def weights_and_gradients(view: _Scores) -> tuple[Tensor, Tensor]:
        scores, of_weights = view.computed(), view.between(grad, value)

        def row(i: Point) -> Point:
            return *i[:2], view.query(i[2])

        def tile(element: Element) -> Tensor:
            return build.map(view.shape, lambda i: view.weight(i, element(i)))

        weights = tile(lambda i: call("exp", scores[i] - logsumexp[row(i)]))
        return weights, tile(lambda i: weights[i] * (of_weights[i] - mean[row(i)]) * view.factor)

    by_key = pairs.upside_down() if pairs.is_worth_recomputing() else pairs
    weights, of_products = weights_and_gradients(by_key)
    of_key, of_value = by_key.over_queries(of_products, query), by_key.over_queries(weights, grad)
    if by_key is not pairs:
        _, of_products = weights_and_gradients(pairs)
    gradients = pairs.over_keys(of_products, key), of_key, of_value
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
