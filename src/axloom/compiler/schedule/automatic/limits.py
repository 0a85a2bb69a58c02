"""Ends loops where the rest of their work is masked."""

from __future__ import annotations

import math

from axloom.compiler.schedule.axes import values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.ir.axes import point_of
from axloom.ir.combiners import SUM
from axloom.ir.contraction import is_dot, is_negligible
from axloom.ir.expr import Call, Expr, Read, When, walk
from axloom.ir.graph import Compute, Map, Reduce
from axloom.ir.index import (
    Index,
    Quotient,
    Var,
    is_nonnegative,
    product,
    stride_along,
    terms_of,
    variables_of,
)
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
    for condition in _masks(schedule):
        in_loops = substitute(condition, values_of([*schedule.common, lane]))
        most_open, inner = _most_open(in_loops, lane), list(variables_of(in_loops) - around)
        fall = stride_along(-in_loops, inner[0]) if len(inner) == 1 else None
        if most_open is None or not (isinstance(fall, int) and fall > 0):
            continue
        words = _loops_over_words(nodes, inner[0])
        if _changes_nothing(schedule, nodes, inner[0], words, condition):
            last = substitute(in_loops, {lane: most_open, inner[0]: 0}) // fall
            size = math.lcm(*words.values())  # All of a word that is read must be computed.
            schedule.limits[inner[0]] = last // size * size + size - 1
            schedule.limits.update((loop, last // count) for loop, count in words.items())


def masked_loops(schedule: Schedule) -> set[Var]:
    """The loops that decide which values are `negligible`."""
    return {loop for condition in _masks(schedule) for loop in variables_of(condition)}


def _masks(schedule: Schedule) -> list[Index]:
    exprs = (expr for stage in schedule.stages for expr in walk(stage.node.bodies))
    choices = (e for e in exprs if isinstance(e, When) and is_negligible(e.otherwise))
    return list(dict.fromkeys(c for choice in choices for c in choice.indices))


def _most_open(condition: Index, lane: Var) -> Index | None:
    """The lane where `condition` is greatest, if it moves one way."""
    steps = set[int | None]()
    for atoms, count in terms_of(condition):
        term = product(atoms)
        if isinstance(term, Quotient) and isinstance(term.divisor, int):
            term = term.numerator
        step = stride_along(term, lane)
        steps.add((step * count > 0) - (step * count < 0) if isinstance(step, int) else None)
    return 0 if steps <= {0, -1} else lane.extent - 1 if steps <= {0, 1} else None


def _loops_over_words(nodes: list[Compute], axis: Var) -> dict[Var, int]:
    """The reduced loops that take `axis` a few elements at a time, with how many."""
    numbers = {
        t: node.axes.index(axis) for node in nodes if axis in node.axes for t in node.results
    }
    return {
        loop: step
        for node in nodes
        for read in node.reads
        for loop in (node.inner_axes if read.tensor in numbers else ())
        if isinstance(step := stride_along(read.at[numbers[read.tensor]], loop), int) and step > 1
    }


def _changes_nothing(
    schedule: Schedule, nodes: list[Compute], axis: Var, words: dict[Var, int], condition: Index
) -> bool:
    """Whether every result is the same without the points of `axis` where `condition` fails."""
    producers = {result: node for node in nodes for result in node.results}

    def is_along(index: Index) -> bool:
        places = ((index - loop * size, size) for loop, size in words.items())
        return index is axis or any(isinstance(n, int) and 0 <= n < size for n, size in places)

    def masked(expr: Expr) -> Expr:
        if isinstance(expr, When) and any(is_nonnegative(condition - c) for c in expr.conditions):
            return expr.otherwise
        producer = producers.get(expr.tensor) if isinstance(expr, Read) else None
        if isinstance(producer, Map):
            pairs = zip(expr.indices, point_of(producer.axes))
            if all(is_along(index) if own is axis else index == own for index, own in pairs):
                return outside(producer.body)
        return expr

    outside = Rewriter(replace=masked)
    for node in nodes:
        for read in (r for r in node.reads if r.tensor in producers):
            axes = producers[read.tensor].axes
            if axis in axes and not is_along(read.at[axes.index(axis)]):
                return False
        if not isinstance(node, Map | Reduce) or not words.keys().isdisjoint(node.axes):
            return False
        if axis in node.axes and not all(map(schedule.is_temporary, node.results)):
            return False
        along = {axis, *words}.intersection(node.loops)
        if len(along) > 1:
            return False
        if isinstance(node, Reduce) and along & {*node.over} and not _adds_nothing(node, outside):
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
