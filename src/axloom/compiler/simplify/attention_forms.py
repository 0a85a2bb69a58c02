"""Brings the attention of a generation step, however the model writes it, to one form.

    s = q @ k.T, then any maps;  e = exp(s - shift);  y = (e @ v) * inverse

That is what `masks.py` and `key_chunks.py` recognise. These rewrites change only rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from axloom.ir.axes import element_at, point_of
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import ARGMAX, MAX, MAX_IGNORING_NAN, SUM
from axloom.ir.contraction import is_sum_of_products, narrowed
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Read, Tensor, When, call, when
from axloom.ir.graph import Graph, Map, Node, Reduce
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter, with_parts
from axloom.ir.softmax import Dataflow, Softmax, row_read


def in_one_form(graph: Graph) -> Graph:
    return _normalised_late(_with_sinks_apart(_reading_stored_state(graph)))


def _reading_stored_state(graph: Graph) -> Graph:
    """Products widen a narrow cache themselves, so later passes see which dtype it is kept in."""
    flow = Dataflow(graph)

    def stored(expr: Expr) -> Expr:
        node = flow.map_behind(expr)
        read = narrowed(node.body) if node else expr
        is_widened = isinstance(read, Read) and read.dtype is DType.BFLOAT16
        return element_at(node, expr.indices) if node and is_widened else expr

    products = (node for node in graph.nodes if is_sum_of_products(node))
    return flow.with_replaced({n: [n.rewritten(Rewriter(replace=stored))] for n in products})


def _normalised_late(graph: Graph) -> Graph:
    """Divide by a softmax's sum after the product with the values, as `ops/attention.py` does.

    p[i, j] = e[i, j] * inverse[i]
    y[i, d] = sum over j of p[i, j] * v[j, d]   =>   (sum over j of e[i, j] * v[j, d]) * inverse[i]
    """
    flow, new = Dataflow(graph), dict[Node, Sequence[Node]]()
    terms = {softmax.terms.result for softmax in flow.softmaxes()}
    for node in filter(is_sum_of_products, graph.nodes):
        for read in node.bodies[0].operands:
            weights = flow.map_behind(read)
            match weights and element_at(weights, read.indices):
                case Call("mul", (Read() as term, Read() as inverse)) if term.tensor in terms:
                    if inverse.variables.isdisjoint(node.over):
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
        if key in sink.variables or key is not terms.axes[-1] or isinstance(terms.body, When):
            continue
        build, shape = GraphBuilder(), (*terms.result.shape[:-1], key.extent - 1)
        build.origin = terms.origins[0] if terms.origins else build.origin
        scores = build.map(shape, _at(own, terms.axes))
        sunk, weights, total = _softmax_with_sink(build, scores, _at(sink, rows))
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


def _joined_scores(flow: Dataflow, softmax: Softmax) -> Expr | None:
    """The expression of a score. Subtracting its row's maximum first changes no softmax."""
    node = flow.map_behind(softmax.score)
    body = element_at(node, softmax.score.at) if node else None
    match body:
        case Call("sub", (Read() as score, Read() as shift)) if softmax.key not in shift.variables:
            peak, node = flow.producers.get(shift.tensor), flow.map_behind(score)
            if node and isinstance(peak, Reduce) and peak.combiner in (MAX, ARGMAX):
                is_its_peak = (
                    Rewriter(dict(zip(peak.loops, (*shift.at, softmax.key))))(peak.bodies[0])
                    is score
                )
                return element_at(node, score.at) if is_its_peak else None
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
