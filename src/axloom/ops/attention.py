"""Scaled dot-product attention, and its gradients.

    softmax(query @ key.mT * scale + mask) @ value

It is written as plain matmuls and a softmax. Fusion and compaction then keep only a tile of scores.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import MIN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, select, when
from axloom.ir.index import Index, ceil_div, hint, product
from axloom.ops import require, require_broadcast, require_one_dtype, require_shape
from axloom.ops.elementwise import rsqrt
from axloom.ops.normalisation import exponentials
from axloom.ops.rearranging import broadcast, permuted
from axloom.ops.reductions import Rows, fold, total
from axloom.ops.scalars import ElementAt, Scalar, rounded, scalar, widened

_SWAP_HEADS = (0, 2, 1, 3)


@dataclass(frozen=True)
class Attention:
    """Tensors are (batch, head, position, feature). Heads of queries may share a head of keys."""

    build: GraphBuilder
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    """Added to the scores."""
    scale: Scalar | None = None
    """By default, the inverse square root of the number of features."""
    causal: bool = False
    hides_future: bool = False
    """Under `causal`, whether an infinity or NaN among the values is kept from earlier queries.
    Otherwise it may reach them, as its product with a weight of zero. Hiding it costs time."""
    is_reversed: bool = False
    """Whether the scores have the last query in their first row. The tiles that a key can skip
    then come last, which is where the scheduler can drop them."""

    def __post_init__(self) -> None:
        (batch, heads, _, features), key, mask = self.query.shape, self.key.shape, self.mask
        require_one_dtype(self.query, self.key, self.value)
        require(not mask or mask.dtype.is_float, "its mask is not added to the scores")
        require_shape(self.build, key, (batch, *key[1:3], features))
        require_shape(self.build, self.value.shape, key)
        require(0 not in key, "it has no keys")
        require(hint(heads) % hint(key[1]) == 0, "its heads do not divide into groups")
        require_broadcast(self.build, mask.shape if mask else (), self._shape)

    def forward(self) -> list[Tensor]:
        """The result, and each query's logsumexp, which the gradients need."""
        rows = Rows(self.build, self._shape, [-1])

        def define() -> list[Tensor]:
            scores = self._scores()
            peak, weights, sums = exponentials(rows, lambda at: scores[at], True, self._visible)
            mixed = self._mixed(weights)
            inverse = rows.each(sums, lambda value: 1 / value)
            result = self._by_position(self.query.shape, lambda i: mixed(i) * inverse[i[:3]])
            return [result, self.build.map(rows.outer, lambda i: peak[i] + call("log", sums[i]))]

        result, logsumexp = self.build.composite("attention", define)
        return [permuted(self.build, result, _SWAP_HEADS), logsumexp]

    def gradients(self, grad: Tensor, result: Tensor, logsumexp: Tensor) -> list[Tensor]:
        """The gradients of the query, key and value. The weights are recomputed from `logsumexp`.

        The gradients of keys and values follow from one tile of keys. Those of the queries need a
        tile of queries, so they read the scores' gradients from memory, or compute their own.
        """
        build, rows, factor = self.build, Rows(self.build, grad.shape, [-1]), self._factor
        mean = rows.fold(SUM, lambda i: widened(grad[i]) * widened(result[i]))

        def weights_and_gradients(view: Attention) -> tuple[Tensor, Tensor]:
            scores, of_weights = view._scores(), view._between(grad, self.value)

            def row(i: Point) -> Point:
                return *i[:2], view._query_in(i[2])

            def tile(element: ElementAt) -> Tensor:
                return build.map(self._shape, lambda i: view._visible(i, element(i)))

            weights = tile(lambda i: call("exp", scores[i] - logsumexp[row(i)]))
            return weights, tile(lambda i: weights[i] * (of_weights[i] - mean[row(i)]) * factor)

        by_key = replace(self, is_reversed=True) if self._is_worth_recomputing() else self
        weights, of_products = weights_and_gradients(by_key)
        of_key = by_key._over_queries(of_products, self.query)
        of_value = by_key._over_queries(weights, grad)
        if by_key is not self:
            _, of_products = weights_and_gradients(self)
        sums = self._over_keys(of_products, self.key), of_key, of_value
        by_position = (self._by_position(each.shape, each.__getitem__) for each in sums)
        return [permuted(build, each, _SWAP_HEADS) for each in by_position]

    @property
    def _shape(self) -> Point:
        """The shape of the scores."""
        return *self.query.shape[:3], self.key.shape[2]

    @cached_property
    def _group(self) -> Index:
        """How many heads of queries read one head of keys."""
        heads, shared = self.query.shape[1], self.key.shape[1]
        return 1 if self.build.same_size(heads, shared) else ceil_div(heads, shared)

    @property
    def _factor(self) -> Expr:
        features, dtype = self.query.shape[3], self.query.dtype.computed_as
        if self.scale is not None:
            return scalar(self.scale, dtype)
        if isinstance(features, int):
            return const(1 / math.sqrt(features), dtype)
        return rsqrt(scalar(features, DType.FLOAT64)).to(dtype)

    def _query_in(self, row: Index) -> Index:
        return self._shape[2] - 1 - row if self.is_reversed else row

    def _is_worth_recomputing(self) -> bool:
        """Whether the scores' gradients may be too large to store, or half can be skipped."""
        size = hint(product(self._shape)) * self._factor.dtype.itemsize
        skips = self.causal and hint(self._shape[2]) >= costs.FEWEST_QUERIES_TO_SKIP
        is_symbolic = not isinstance(product(self._shape[2:]), int)
        return is_symbolic or size >= costs.MOST_STORED_SCORE_BYTES or skips

    def _scores(self) -> Tensor:
        products = self._between(self.query, self.key)

        def score(i: Point) -> Expr:
            scaled, at = products[i] * self._factor, (*i[:2], self._query_in(i[2]), i[3])
            if self.causal:
                scaled = when([at[2] - at[3]], scaled, -math.inf)
            if self.mask:
                scaled += broadcast(self.mask, at, self._shape).to(scaled.dtype)
            return scaled

        return self.build.map(self._shape, score)

    def _visible(self, at: Point, weight: Expr) -> Expr:
        """`weight`, or for a later key a `negligible` zero, whose products need not be computed."""
        nothing = call("negligible", const(0, weight.dtype))
        return when([self._query_in(at[2]) - at[3]], weight, nothing) if self.causal else weight

    def _mixed(self, weights: Tensor) -> ElementAt:
        """`weights @ value`. This adds back the non-finite values that `_over_keys` left out."""
        value, sums = self.value, self._over_keys(weights, self.value)
        if not self.hides_future:
            return sums.__getitem__

        def positions(i: Point, r: Point) -> list[Expr]:
            own, at = widened(value[(*i[:2], *r, i[2])]), index_value(r[0]).to(DType.INT32)
            is_bounded = own < math.inf, own > -math.inf
            return [select(each, DType.INT32.highest, at) for each in is_bounded]

        # The first position with +inf, and the first with -inf. A NaN counts as both.
        columns = (*value.shape[:2], value.shape[3])
        above, below = fold(self.build, columns, value.shape[2:3], MIN, positions)

        def element(i: Point) -> Expr:
            at, column = index_value(i[2]).to(DType.INT32), (i[0], i[1] // self._group, i[3])
            raised = select(at < above[column], sums[i], sums[i] + math.inf)
            return select(at < below[column], raised, raised - math.inf)

        return element

    def _narrow(self, weight: Expr) -> Expr:
        """Eager rounds the weights too, so that bfloat16 instructions can multiply them. Under a
        causal mask it saves more to skip the masked products, and one query gains nothing."""
        is_rounded = self.query.dtype is DType.BFLOAT16 and not self.causal and self._shape[2] != 1
        return rounded(weight, DType.BFLOAT16) if is_rounded else weight

    def _between(self, by_query: Tensor, by_key: Tensor) -> Tensor:
        """`by_query @ by_key.mT`."""

        def term(i: Point, r: Point) -> Expr:
            b, h, s, t = *i[:2], self._query_in(i[2]), i[3]
            return widened(by_query[b, h, s, r[0]]) * widened(by_key[b, h // self._group, t, r[0]])

        return total(self.build, self._shape, by_query.shape[3:], term)

    def _over_keys(self, weights: Tensor, by_key: Tensor) -> Tensor:
        """`weights @ by_key`. Under `hides_future`, what is not finite in `by_key` counts as 0."""

        def term(i: Point, r: Point) -> Expr:
            b, h, s, d = i
            own = widened(by_key[b, h // self._group, r[0], d])
            finite = select(abs(own) < math.inf, own, 0) if self.hides_future else own
            return self._narrow(weights[b, h, s, r[0]]) * finite

        return total(self.build, self.query.shape, self._shape[3:], term)

    def _over_queries(self, weights: Tensor, by_query: Tensor) -> Tensor:
        """`weights.mT @ by_query`, summed over the heads of a group."""
        members = () if self._group == 1 else (self._group,)

        def term(i: Point, r: Point) -> Expr:
            b, group, t, d = i
            h, row = group * self._group + sum(r[:-1]), r[-1]
            return self._narrow(weights[b, h, row, t]) * widened(
                by_query[b, h, self._query_in(row), d]
            )

        return total(self.build, self.key.shape, (*members, self._shape[2]), term)

    def _by_position(self, shape: Point, element: ElementAt) -> Tensor:
        """A result as (batch, position, head, feature), the order in which projections read it."""

        def swapped(point: Point) -> Point:
            return tuple(point[axis] for axis in _SWAP_HEADS)

        return self.build.map(swapped(shape), lambda i: element(swapped(i)).to(self.query.dtype))
