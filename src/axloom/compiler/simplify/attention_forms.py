"""Brings the attention of a generation step, however the model writes it, to one form.

    s = q @ k.T, then any maps;  e = exp(s - shift);  y = (e @ v) * inverse

That is what `masks.py` and `key_chunks.py` recognise. These rewrites change only rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from axloom.compiler.simplify.constants import weights_behind
from axloom.ir.axes import element_at, point_of
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import ARGMAX, MAX, MAX_IGNORING_NAN, SUM
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.expr import Call, Expr, Read, Tensor, When, call, when
from axloom.ir.graph import Graph, Map, Node, Reduce
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter, with_parts
from axloom.ir.softmax import Dataflow, Softmax, row_read


def in_one_form(graph: Graph) -> Graph:
    return _normalised_late(_with_sinks_apart(_reading_unrounded(graph)))


def _reading_unrounded(graph: Graph) -> Graph:
    """Attention multiplies the cache as it is stored, and the softmax's terms as they are.

    Later passes then see which dtype the cache has, and round only where that is quicker.
    """
    flow, constants = Dataflow(graph), weights_behind(graph)
    terms = {softmax.terms.result for softmax in flow.softmaxes()}

    def unrounded(factor: Expr) -> Expr:
        source = _before_casts(flow, factor)
        is_stored = isinstance(source, Read) and source.tensor.strides is not None
        is_term = isinstance(source, Read) and source.tensor in terms
        return source.to(factor.dtype) if is_stored or is_term else factor

    new: dict[Node, Sequence[Node]] = {}
    for node in filter(is_sum_of_products, graph.nodes):
        if constants.keys().isdisjoint(node.inputs):
            left, right = map(unrounded, node.bodies[0].operands)
            new[node] = [replace(node, bodies=(left * right,))]
    return flow.with_replaced(new)


def _before_casts(flow: Dataflow, value: Expr) -> Expr:
    """`value` before any casts between floats, which maps of their own may make."""
    while True:
        node = flow.map_behind(value)
        match element_at(node, value.indices) if node else value:
            case Call("cast", (inner,), dtype) if dtype.is_float and inner.dtype.is_float:
                value = inner
            case _:
                return value


def _normalised_late(graph: Graph) -> Graph:
    """Divide by a softmax's sum after the product with the values, as `ops/attention.py` does.

    p[i, j] = e[i, j] * inverse[i]
    y[i, d] = sum over j of p[i, j] * v[j, d]   =>   (sum over j of e[i, j] * v[j, d]) * inverse[i]
    """
    flow, new = Dataflow(graph), dict[Node, Sequence[Node]]()
    terms = {softmax.terms.result for softmax in flow.softmaxes()}
    for node in filter(is_sum_of_products, graph.nodes):
        for read in node.bodies[0].operands:
            source = _before_casts(flow, read)
            weights = flow.map_behind(source)
            match element_at(weights, source.indices) if weights else source:
                case Call("mul", (Read() as term, Read() as inverse)) if term.tensor in terms:
                    if inverse.variables.isdisjoint(node.over) and term.dtype is read.dtype:
                        total = Tensor(node.result.name, node.result.shape, node.result.dtype)
                        body = with_parts(node.bodies[0], {read: term})
                        scaled = total[point_of(node.axes)] * inverse
                        new[node] = [
                            replace(node, results=(total,), bodies=(body,)),
                            Map(node.results, node.axes, (scaled,), node.origins),
                        ]
    return flow.with_replaced(new)


def _with_sinks_apart(graph: Graph) -> Graph:
    """A *sink* is one more score after the keys', which only takes weight from them.

    x[j] = s[j] if j < n else sink                 e[j] = exp(s[j] - max(peak of s, sink))
    e[j] = exp(x[j] - peak of x)             =>    total = sum of e[j], plus the sink's term
    """
    flow, new = Dataflow(graph), dict[Node, Sequence[Node]]()
    for softmax in flow.softmaxes():
        terms, key = softmax.terms, softmax.key
        match _joined_scores(flow, softmax):
            case When((is_key,), own, sink) if is_key == key.extent - 2 - key:
                rows = tuple(axis for axis in terms.axes if axis is not key)
            case _:
                continue
        is_plain = softmax.shift.tensor is softmax.peak.result and isinstance(terms.body, Call)
        if key in sink.variables or key is not terms.axes[-1] or not is_plain:
            continue
        build, shape = GraphBuilder(), (*terms.result.shape[:-1], key.extent - 1)
        build.origin = terms.origins[0] if terms.origins else build.origin
        scores = build.map(shape, _at(own.to(terms.result.dtype), terms.axes))
        sunk, weights, total = _softmax_with_sink(
            build, scores, _at(sink.to(terms.result.dtype), rows)
        )
        point = point_of(terms.axes)
        joined = when([is_key], weights[point], sunk[point[:-1]])
        whole = Map(terms.results, terms.axes, (joined,), terms.origins)
        new[terms] = [*build.added_since(0), whole]
        for node in flow.readers[terms.result]:
            read = row_read(node, terms.result, softmax.axis)
            if isinstance(node, Reduce) and node.combiner is SUM and read and read in node.bodies:
                new[node] = [Map(node.results, node.axes, (total[read.at[:-1]],), node.origins)]
            elif isinstance(node, Map):
                reads = node.reads_of[terms.result]
                inlined: dict[Expr, Expr] = {each: element_at(whole, each.at) for each in reads}
                new[node] = [replace(node, bodies=(with_parts(node.body, inlined),))]
    return flow.with_replaced(new)


def _joined_scores(flow: Dataflow, softmax: Softmax) -> Expr:
    """The expression of a score. Subtracting its row's maximum first changes no softmax."""

    def expression(value: Expr) -> Expr:
        node = flow.map_behind(value := _before_casts(flow, value))
        return element_at(node, value.indices) if node else value

    match body := expression(softmax.score):
        case Call("sub", (score, shift)) if softmax.key not in shift.variables:
            shift = _before_casts(flow, shift)
            peak = flow.producers.get(shift.tensor) if isinstance(shift, Read) else None
            if isinstance(peak, Reduce) and peak.combiner in (MAX, ARGMAX):
                term = Rewriter(dict(zip(peak.loops, (*shift.indices, softmax.key))))(
                    peak.bodies[0]
                )
                return expression(score) if expression(term) is expression(score) else body
    return body


def _at(expr: Expr, axes: Sequence[Var]) -> Callable[[Point], Expr]:
    return lambda point: Rewriter(dict(zip(axes, point)))(expr)


def _softmax_with_sink(
    build: GraphBuilder, scores: Tensor, sink: Callable[[Point], Expr]
) -> tuple[Tensor, Tensor, Tensor]:
    """The sink's term, the keys' terms, and the total of both."""
    rows, keys = scores.shape[:-1], scores.shape[-1:]
    (peak,) = build.reduce(rows, keys, MAX_IGNORING_NAN, lambda i, j: [scores[(*i, *j)]])
    shift = build.map(rows, lambda i: call("max", peak[i], sink(i)))
    weights = build.map(scores.shape, lambda i: call("exp", scores[i] - shift[i[:-1]]))
    (sums,) = build.reduce(rows, keys, SUM, lambda i, j: [weights[(*i, *j)]])
    sunk = build.map(rows, lambda i: call("exp", sink(i) - shift[i]))
    return sunk, weights, build.map(rows, lambda i: sums[i] + sunk[i])
