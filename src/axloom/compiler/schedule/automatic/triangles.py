"""Skip the part of a tile's loops that a causal mask rules out for all of its lanes.

for panel:                                     for panel:
  for j: e[j, i] = ... if i >= j else 0   =>     for j <= the panel's last i: e[j, i] = ...
  for j: total[i] += e[j, i]                     for j <= the panel's last i: total[i] += ...
"""

from __future__ import annotations

from axloom.compiler.schedule.axes import values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.ir.axes import point_of, ties
from axloom.ir.combiners import SUM
from axloom.ir.expr import Call, Expr, Read, When, walk
from axloom.ir.graph import Compute, Map, Reduce
from axloom.ir.index import Index, Var, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, substitute


def limit_masked_loops(schedule: Schedule, lane: Var) -> None:
    """Call once the common loops are settled, and before any stage is added."""
    nodes, around = [stage.node for stage in schedule.stages], {*schedule.common, lane}
    choices = (e for node in nodes for e in walk(node.bodies) if _is_negligible_outside(e))
    for condition in dict.fromkeys(c for choice in choices for c in choice.indices):
        in_loops = substitute(condition, values_of([*schedule.common, lane]))
        step, inner = stride_along(in_loops, lane), list(variables_of(in_loops) - around)
        if not isinstance(step, int) or len(inner) != 1 or stride_along(in_loops, inner[0]) != -1:
            continue
        if _changes_nothing(schedule, nodes, inner[0], condition):
            most_open = lane.extent - 1 if step > 0 else 0
            schedule.limits[inner[0]] = substitute(in_loops, {lane: most_open, inner[0]: 0})


def _is_negligible_outside(expr: Expr) -> bool:
    return isinstance(expr, When) and _is_negligible(expr.otherwise)


def _is_negligible(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.op == "negligible"


def _changes_nothing(schedule: Schedule, nodes: list[Compute], axis: Var, condition: Index) -> bool:
    """Whether every result is the same without the points of `axis` where `condition` fails."""
    producers = {result: node for node in nodes for result in node.results}

    def masked(expr: Expr) -> Expr:
        if isinstance(expr, When) and condition in expr.conditions:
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
        if (
            isinstance(node, Reduce)
            and axis in node.over
            and (len(node.bodies) > 1 or not _adds_nothing(node, outside(node.bodies[0])))
        ):
            return False
    return True


def _adds_nothing(node: Reduce, term: Expr) -> bool:
    factors = term.args if isinstance(term, Call) and term.op == "mul" else [term]
    vanishes = node.combiner is SUM and any(map(_is_negligible, factors))
    return vanishes or term is node.combiner.start([term.dtype])[0]
