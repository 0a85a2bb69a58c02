"""Which expressions can raise an error, and *checks*: nodes that only raise another's errors.

    y[i, j] = table[rows[i], j]     =>     check = max over (i) of bool(lookup(rows[i]))

The errors are an index out of range and an integer division by zero. A check raises them where
the node itself is dead code, or before a write to an argument has changed anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from axloom.ir.combiners import MAX
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    IndexValue,
    Read,
    Tensor,
    When,
    lookups_in,
    unconditional,
    walk,
    when,
)
from axloom.ir.graph import Compute, Graph, Map, Reduce, Scatter, live_nodes
from axloom.ir.index import Var, is_nonnegative
from axloom.ir.regions import expanded


def can_raise(node: Compute) -> bool:
    return may_raise(node.expressions)


def may_raise(roots: Iterable[Expr]) -> bool:
    return any(lookups_in(expr.indices) or may_divide_by_zero(expr) for expr in walk(roots))


def may_divide_by_zero(expr: Expr) -> bool:
    match expr:
        case Call("quotient" | "remainder", (_, divisor), dtype) if dtype.is_integer:
            return not (isinstance(divisor, Const) and divisor.value != 0)
    return False


def checks_of(node: Compute) -> list[Compute]:
    """The checks that raise what `node` would. Each has a pinned result whose value is unused."""
    checks: list[Compute] = []
    for risk in _risks(node.expressions):
        own = _loops_around(node, risk) if isinstance(node, Scatter) else node.loops
        # A loop that may be empty stays, since `node` then raises nothing.
        over = tuple(v for v in own if v in risk.variables or not is_nonnegative(v.extent - 1))
        parts = (Tensor("check", (), DType.BOOL, ()),), (), (_as_flag(risk),), node.origins
        checks.append(Reduce(*parts, over, MAX) if over else Map(*parts))
    return checks


def with_unused_checked(graph: Graph) -> Graph:
    """Add checks, as further outputs, for the nodes that dead-code elimination may remove."""
    used = set(graph.needed)
    nodes, checks = expanded(graph.nodes), list[Compute]()
    known = {n.bodies for n in nodes if isinstance(n, Compute) and n.result in used}
    for node in reversed(nodes):
        if node.has_effects or not used.isdisjoint(node.results):
            used.update(_always_read(node) if isinstance(node, Compute) else node.inputs)
        elif isinstance(node, Compute) and node.iterations != 0 and can_raise(node):
            own = [check for check in checks_of(node) if check.bodies not in known]
            known.update(check.bodies for check in own)
            checks += own
            used.update(tensor for check in own for tensor in _always_read(check))
    outputs = (*graph.outputs, *(check.result for check in checks))
    return replace(graph, nodes=(*graph.nodes, *reversed(checks)), outputs=outputs)


def with_dead_code_checked(graph: Graph) -> Graph:
    """Add checks only if some dead node can raise, as in `zeros_like(table[rows])`."""
    dead = set(graph.nodes).difference(live_nodes(graph.nodes, graph.needed))
    is_risky = any(isinstance(node, Compute) and can_raise(node) for node in dead)
    return with_unused_checked(graph) if is_risky else graph


def _as_flag(risk: Expr) -> Expr:
    """A choice stays outermost, so that the check of a ragged reduction is ragged too."""
    if isinstance(risk, When) and isinstance(risk.otherwise, Const):
        return when(risk.conditions, risk.then.to(DType.BOOL), False)
    return risk.to(DType.BOOL)


def _loops_around(node: Compute, risk: Expr) -> Sequence[Var]:
    """The loops in which `risk` is evaluated. A scatter's copy and updates have separate ones."""
    is_in_copy = not node.inner_axes or not risk.variables.isdisjoint(node.axes)
    return node.axes if is_in_copy else node.inner_axes


def _risks(roots: Sequence[Expr]) -> list[Expr]:
    """The subexpressions that can raise. A `When` stays whole, since only one side is evaluated."""
    risks: dict[Expr, None] = {}
    for expr in unconditional(roots):
        risks.update(dict.fromkeys(map(IndexValue, lookups_in(expr.indices))))
        if may_divide_by_zero(expr) or (isinstance(expr, When) and may_raise([expr])):
            risks[expr] = None
    return list(risks)


def _always_read(node: Compute) -> list[Tensor]:
    """The inputs read outside any `When`. Fusion may resolve a `When` and drop the other reads."""
    return [expr.tensor for expr in unconditional(node.expressions) if isinstance(expr, Read)]
