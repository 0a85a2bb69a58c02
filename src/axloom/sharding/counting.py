"""Indexing by a tensor that only counts is indexing by a loop.

    rows[i] = i
    out[i] = x[lookup(rows[i]), lookup(labels[i])]     =>     out[i] = x[i, lookup(labels[i])]

That is `x[arange(n), labels]`. A lookup may read any row, but the loop links the two first axes.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, IndexValue, Lookup, Read, Tensor, lookups_in, walk
from axloom.ir.graph import Compute, External, Map
from axloom.ir.index import Index, Var, is_within
from axloom.ir.rewrite import Rewriter, substitute
from axloom.sharding.labels import Operator

_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

_Counters: TypeAlias = Mapping[Tensor, tuple[tuple[Var, ...], Index]]
"""Tensors whose values are an index expression of their axes."""


def without_counting(operators: Iterable[Operator | External]) -> Iterator[Operator | External]:
    counters: dict[Tensor, tuple[tuple[Var, ...], Index]] = {}
    for node in operators:
        if isinstance(node, Compute) and not counters.keys().isdisjoint(node.inputs):
            node = _resolved(node, counters)
        if isinstance(node, Map) and (index := _as_index(node.body, counters)) is not None:
            counters[node.result] = node.axes, index
        yield node


def _resolved(node: Compute, counters: _Counters) -> Compute:
    loops: dict[Lookup, Index] = {}
    for lookup in lookups_in(i for expr in walk(node.expressions) for i in expr.indices):
        index = _as_index(lookup.value, counters)
        if index is not None and is_within(index, lookup.extent):
            loops[lookup] = index
    return node.rewritten(Rewriter(loops, _without_idle_checks)) if loops else node


def _without_idle_checks(expr: Expr) -> Expr:
    if not (isinstance(expr, Call) and expr.op == "checking"):
        return expr
    value, *checks = expr.args
    checks = [check for check in checks if any(lookups_in(check.indices))]
    return Call("checking", (value, *checks), expr.dtype) if checks else value


def _as_index(expr: Expr, counters: _Counters) -> Index | None:
    if expr.dtype is not DType.INT64 or any(lookups_in(expr.indices)):
        return None
    match expr:
        case Const(value):
            return int(value)
        case IndexValue(index):
            return index
        case Read(tensor, at) if tensor in counters:
            axes, index = counters[tensor]
            return substitute(index, dict(zip(axes, at)))
        case Call(op, (left, right)) if op in _ARITHMETIC:
            first = _as_index(left, counters)
            second = None if first is None else _as_index(right, counters)
            return None if second is None else _ARITHMETIC[op](first, second)
        case Call("select", (Call("lt", (position, Const(0))), _, same)) if same is position:
            # A negative position would count from the end.
            found = _as_index(position, counters)
            return found if found is not None and is_within(found, 2**63) else None
    return None
