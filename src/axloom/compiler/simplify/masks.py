"""Lets the attention of a generation step skip the keys that its mask hides by their position.

    mask[i, j] = 0 if j <= i + past and real[j] else -inf
    e[i, j] = exp(s[i, j] + mask[i, j] - peak[i])
    =>  e[i, j] = exp(s[i, j] + (0 if real[j] else -inf) - peak[i]) if j <= i + past else negligible

The mask of all queries and keys is then never stored. A weight that is skipped was zero, unless its
key was not finite, or its query is padding and the mask's fill is finite. A step may differ there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.simplify.attention_forms import in_one_form
from axloom.compiler.simplify.canonical import gap_of
from axloom.compiler.simplify.writes import with_old_values_saved
from axloom.ir.axes import element_at, point_of
from axloom.ir.checks import can_raise
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Read, call, const, select, when
from axloom.ir.graph import Graph, Map, Node
from axloom.ir.index import Index, is_nonnegative, variables_of
from axloom.ir.rewrite import substitute
from axloom.ir.softmax import Dataflow, Softmax

_HIDING = -65504.0
"""Added to a score, this or less leaves it no weight. It is the least float16."""
_MOST_MAPS = 10
"""How many maps deep a mask is followed. It bounds the size of the result."""
_TRUE = const(True, DType.BOOL)


def with_hidden_keys_skipped(graph: Graph) -> Graph:
    flow = Dataflow(in_one_form(graph))
    new: dict[Node, Sequence[Node]] = {}
    for softmax in flow.softmaxes():
        terms, peak, point = softmax.terms, softmax.peak, point_of(softmax.terms.axes)
        conditions, score = _Opener(flow, softmax).opened(softmax.score, _MOST_MAPS)
        old, is_own = flow.map_behind(softmax.score), softmax.score.at == point
        if not (conditions and old and is_own and flow.readers[old.result] == [peak, terms]):
            continue
        if old.result.shape == terms.result.shape:
            nothing = call("negligible", const(0, terms.result.dtype))
            hidden = when(conditions, score, -math.inf)
            new[old] = [Map(old.results, terms.axes, (hidden,), old.origins)]
            new[terms] = [replace(terms, bodies=(when(conditions, terms.body, nothing),))]
    # A read may have moved past a write to its tensor.
    return with_old_values_saved(flow.with_replaced(new)) if new else flow.graph


class _Opener:
    def __init__(self, flow: Dataflow, softmax: Softmax) -> None:
        self._flow, self._key = flow, softmax.key
        self.opened = functools.cache(self._opened)

    def _opened(self, expr: Expr, depth: int) -> tuple[tuple[Index, ...], Expr]:
        """Conditions without which `expr` is false, or hides its key; and `expr` given those."""
        conditions, rest = tuple[Index, ...](), expr
        match expr:
            case Read() if depth and (node := self._flow.map_behind(expr)) and not can_raise(node):
                conditions, rest = self.opened(element_at(node, expr.at), depth - 1)
            case Call("le" | "lt") if (gap := gap_of(expr)) is not None and self._spares_own(gap):
                conditions, rest = (gap,), _TRUE
            case Call("and", sides, DType.BOOL) | Call("add", sides, DType.FLOAT32):
                (first, left), (second, right) = (self.opened(side, depth) for side in sides)
                conditions = first + second
                rest = (
                    right
                    if left is _TRUE
                    else left
                    if right is _TRUE
                    else call(expr.op, left, right)
                )
            case Call("select", (shown, then, Const(fill) as otherwise)) if fill <= _HIDING:
                conditions, shown = self.opened(shown, depth)
                rest = select(shown, then, otherwise)
            case Call("cast", (inner,), dtype) if dtype.is_float and inner.dtype.is_float:
                conditions, inner = self.opened(inner, depth)
                rest = inner.to(dtype)
            case Call("max", (inner, Const(fill) as least)) if fill <= _HIDING:
                conditions, inner = self.opened(inner, depth)
                rest = call("max", inner, least)
        return conditions, rest if conditions else expr

    def _spares_own(self, condition: Index) -> bool:
        """Whether it holds of each query and its own key. The queries are the last of the keys."""
        key = self._key
        return key in variables_of(condition) and any(
            is_nonnegative(substitute(condition, {key: query + key.extent - query.extent}))
            for query in variables_of(condition) - {key}
        )
