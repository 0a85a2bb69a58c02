"""Cuts the attention of a few queries into chunks of keys, as flash decoding does.

                                            s[c, t] = q . k[256*c + t];  peak[c] = max of s[c, t]
    s[t] = q . k[t];  m = max of s[t]       part[c] = sum of exp(s[c, t] - peak[c]) * v[256*c + t]
    y = sum of exp(s[t] - m) * v[t]    =>   m = max of peak[c]
                                            y = sum of part[c] * exp(peak[c] - m)

Threads can then share one head's keys, and no score leaves the L1 cache. This only regroups sums
and factors an exponential. A chunk that is all masked takes the peak 0, and has the weight 0.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from axloom import costs
from axloom.compiler.simplify.writes import with_old_values_saved
from axloom.ir.axes import KeyChunk, element_at, is_unguarded, offset, point_of, real_axes
from axloom.ir.checks import can_raise
from axloom.ir.combiners import SUM
from axloom.ir.contraction import is_sum_of_products, narrowed
from axloom.ir.expr import (
    Expr,
    Operand,
    Read,
    Tensor,
    call,
    const,
    reads_in,
    select,
    unconditional,
    when,
)
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce
from axloom.ir.index import Index, Var, ceil_div, minimum, product, stride_along
from axloom.ir.rewrite import Rewriter, with_parts
from axloom.ir.softmax import Dataflow, Softmax, row_read

_MOST_MAPS = 8
"""Between the products and the softmax. It bounds the size of their joined expression."""


def with_keys_in_chunks(graph: Graph) -> Graph:
    flow, new = Dataflow(graph), dict[Node, Sequence[Node]]()
    for softmax in flow.softmaxes():
        keys = softmax.key.extent
        if not isinstance(keys, int) or keys >= 2 * costs.KEYS_PER_CHUNK:
            chunked = _in_chunks(flow, softmax)
            new |= chunked if new.keys().isdisjoint(chunked) else {}
    # A read may have moved past a write to its tensor.
    return with_old_values_saved(flow.with_replaced(new)) if new else flow.graph


def _in_chunks(flow: Dataflow, softmax: Softmax) -> dict[Node, Sequence[Node]]:
    """What replaces each node, or nothing unless this is attention with few queries."""
    terms, peak, key = softmax.terms, softmax.peak, softmax.key
    rows = tuple(axis for axis in terms.axes if axis is not key)
    found = _scores(flow, softmax.score, [peak, terms], _MOST_MAPS)
    sums = [_sum_of(node, softmax) for node in flow.readers[terms.result]]
    if not (found and all(sums) and any(is_sum_of_products(each and each[0]) for each in sums)):
        return {}
    (score, read, products), wide = found, softmax.score.to(terms.result.dtype)
    score = score.to(wide.dtype)
    dot = Rewriter(dict(zip(products.axes, read.at)))(products.bodies[0])
    is_thin = _has_few_queries(dot, key, products.over[-1], (*terms.axes, *products.over))
    peak_term = Rewriter(dict(zip(peak.loops, point_of((*rows, key)))))(peak.bodies[0])
    is_by_row = peak.result.shape == tuple(a.extent for a in rows) and peak_term is wide
    if not (is_thin and is_by_row and all(loop not in terms.axes for loop in products.over)):
        return {}

    chunks = _Chunks(key.extent)
    by_row, origins = (*rows, chunks.chunk), terms.origins
    by_key, again = (*by_row, chunks.within), Var("chunk", chunks.chunk.extent)

    def element(name: str, axes: Sequence[Var]) -> Read:
        return Tensor(name, tuple(axis.extent for axis in axes), score.dtype)[point_of(axes)]

    def mapping(result: Read, axes: tuple[Var, ...], body: Expr) -> Map:
        return Map((result.tensor,), axes, (body,), origins)

    dots = Tensor("products", tuple(axis.extent for axis in by_key), dot.dtype)[point_of(by_key)]
    scores, weights = element("scores", by_key), element("weights", by_key)
    peaks, shifts = element("peaks", by_row), element("shifts", by_row)
    scales = element("scales", (*rows, again))
    score = chunks.guarded(with_parts(score, {read: dots}), key, -math.inf)
    weight = with_parts(terms.body, {wide: scores, softmax.shift: shifts})
    nothing = call("negligible", const(0, weight.dtype))
    scale = call("exp", peaks.tensor[scales.at] - softmax.shift)
    new: dict[Node, Sequence[Node]] = {
        peak: [
            replace(products, results=(dots.tensor,), axes=by_key, bodies=(chunks.at(dot, key),)),
            mapping(scores, by_key, score),
            replace(peak, results=(peaks.tensor,), axes=by_row, over=by_key[-1:], bodies=(scores,)),
            replace(peak, over=(again,), bodies=(peaks.tensor[point_of((*peak.axes, again))],)),
        ],
        terms: [
            mapping(shifts, by_row, select(peaks.eq(-math.inf), 0, peaks)),
            mapping(weights, by_key, chunks.guarded(weight, key, nothing)),
            mapping(scales, (*rows, again), scale),
        ],
    }
    for node, read in filter(None, sums):
        row = read.at[: softmax.axis] + read.at[softmax.axis + 1 :]
        own = weights.tensor[(*row, chunks.chunk, chunks.within)]
        body = chunks.at(with_parts(node.bodies[0], {read: own}), node.over[0])
        features = [a for a in real_axes(node.axes) if a not in read.variables]
        others = [axis for axis in node.axes if axis not in features]
        axes = (*others, chunks.chunk, *features)
        parts = element(f"{node.result.name}_partial", axes).tensor
        total = parts[point_of((*others, again, *features))] * scales.tensor[(*row, again)]
        new[node] = [
            replace(node, results=(parts,), axes=axes, over=by_key[-1:], bodies=(body,)),
            replace(node, over=(again,), bodies=(total,)),
        ]
    return new


class _Chunks:
    def __init__(self, keys: Index) -> None:
        self.chunk = KeyChunk("chunk", ceil_div(keys, costs.KEYS_PER_CHUNK))
        self.within = Var("key", costs.KEYS_PER_CHUNK)
        self._position, self._last = self.chunk * costs.KEYS_PER_CHUNK + self.within, keys - 1

    def at(self, term: Expr, key: Var) -> Expr:
        """Past the end it repeats the last key, which needs no guard, and has no weight there."""
        return Rewriter({key: minimum(self._position, self._last)})(term)

    def guarded(self, value: Expr, key: Var, otherwise: Operand) -> Expr:
        return when(
            [self._last - self._position], Rewriter({key: self._position})(value), otherwise
        )


def _scores(
    flow: Dataflow, read: Read, readers: Sequence[Node], depth: int
) -> tuple[Expr, Read, Reduce] | None:
    """`read` in terms of one read of a sum of products, if only `readers` need what is between."""
    node = flow.producers.get(read.tensor)
    if not (isinstance(node, Compute) and depth and flow.readers[read.tensor] == readers):
        return None
    if read.tensor.strides is not None or read.children or can_raise(node):
        return None
    if not isinstance(node, Map):
        return (read, read, node) if is_sum_of_products(node) and node.over else None
    body = element_at(node, read.at)
    for inner in (each for each in reads_in([body]) if each.variables == read.variables):
        is_safe = inner in unconditional([body]) or is_unguarded(inner)
        is_only = len(node.reads_of[inner.tensor]) == 1 and is_safe
        if is_only and (found := _scores(flow, inner, [node], depth - 1)):
            return with_parts(body, {inner: found[0]}), *found[1:]
    return None


def _sum_of(node: Node, softmax: Softmax) -> tuple[Reduce, Read] | None:
    """`node` and its read, if it sums the softmax's terms, alone or times rows of values."""
    read = row_read(node, softmax.terms.result, softmax.axis)
    if not (read and isinstance(node, Reduce) and node.combiner is SUM and not can_raise(node)):
        return None
    if node.bodies[0] is read:
        return node, read
    features = [axis for axis in real_axes(node.axes) if axis not in read.variables]
    if not (is_sum_of_products(node) and read in node.bodies[0].operands and features):
        return None
    is_thin = _has_few_queries(node.bodies[0], node.over[0], features[-1], node.loops)
    return (node, read) if is_thin else None


def _has_few_queries(term: Expr, key: Var, feature: Var, loops: Sequence[Var]) -> bool:
    """Whether one factor of a product is rows in memory, one for each key, that few others meet."""
    for stored in map(narrowed, term.operands):
        if isinstance(stored, Read) and key in stored.variables and not stored.children:
            queries = product(loop.extent for loop in loops if loop not in stored.variables)
            is_few = isinstance(queries, int) and queries <= costs.MOST_CHUNKED_QUERIES
            if is_few and stride_along(offset(stored), feature) == 1:
                return True
    return False
