"""Ends loops where the rest of their work is masked."""

from __future__ import annotations

from axloom.compiler.schedule.axes import values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.ir.axes import point_of, ties
from axloom.ir.combiners import SUM
from axloom.ir.contraction import is_dot, is_negligible
from axloom.ir.expr import Call, Expr, Read, When, walk
from axloom.ir.graph import Compute, Map, Reduce
from axloom.ir.index import Index, Var, is_nonnegative, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute


def limit_masked_loops(schedule: Schedule, lane: Var) -> None:
    """Skip the iterations that a causal mask rules out for every lane of a panel.

        for j: e[j, i] = ... if i >= j else 0   =>   for j <= the panel's last i: e[j, i] = ...
        for j: total[i] += e[j, i]                   for j <= the panel's last i: total[i] += ...

    Data may give the limit too, as it gives the rows that an expert has.

    This is legal if the skipped values are temporaries, and every reduction over them would only
    add its identity. It must run after the common loops are settled and before stages are added.
    """
    nodes, around = [stage.node for stage in schedule.stages], {*schedule.common, lane}
    exprs = (expr for node in nodes for expr in walk(node.bodies))
    choices = (e for e in exprs if isinstance(e, When) and is_negligible(e.otherwise))
    for condition in dict.fromkeys(c for choice in choices for c in choice.indices):
        in_loops = substitute(condition, values_of([*schedule.common, lane]))
        step, inner = stride_along(in_loops, lane), list(variables_of(in_loops) - around)
        fall = stride_along(-in_loops, inner[0]) if len(inner) == 1 else None
        if not (isinstance(step, int) and isinstance(fall, int) and fall > 0):
            continue
        if _changes_nothing(schedule, nodes, inner[0], condition):
            most_open = lane.extent - 1 if step > 0 else 0
            schedule.limits[inner[0]] = substitute(in_loops, {lane: most_open, inner[0]: 0}) // fall


def _changes_nothing(schedule: Schedule, nodes: list[Compute], axis: Var, condition: Index) -> bool:
    """Whether every result is the same without the points of `axis` where `condition` fails."""
    producers = {result: node for node in nodes for result in node.results}

    def masked(expr: Expr) -> Expr:
        if isinstance(expr, When) and any(is_nonnegative(condition - c) for c in expr.conditions):
            return expr.otherwise
        producer = producers.get(expr.tensor) if isinstance(expr, Read) else None
        if isinstance(producer, Map) and expr.indices == point_of(producer.axes):
            return outside(producer.body)
        return expr

    outside = Rewriter(replace=masked)
    for node in nodes:
        for tensor in (t for t in node.inputs if t in producers and axis in producers[t].axes):
            if ties(node, tensor).get(producers[tensor].axes.index(axis)) is not axis:
                return False
        if not isinstance(node, Map | Reduce):
            return False
        if axis in node.axes and not all(map(schedule.is_temporary, node.results)):
            return False
        if isinstance(node, Reduce) and axis in node.over and not _adds_nothing(node, outside):
            return False
    return True


def _adds_nothing(node: Reduce, outside: Rewriter) -> bool:
    if len(node.bodies) > 1:
        return False
    term = outside(node.bodies[0])
    is_product = isinstance(term, Call) and (term.op == "mul" or is_dot(term))
    factors = term.operands if is_product else (term,)
    vanishes = node.combiner is SUM and any(map(is_negligible, factors))
    return vanishes or term is node.combiner.start([term.dtype])[0]
