"""The reference interpreter for graphs: slow, and plain enough to trust."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from axloom.ir.evaluate import Array, Evaluator, fold
from axloom.ir.expr import Expr, IndexValue, Tensor
from axloom.ir.graph import (
    Composite,
    Compute,
    External,
    Graph,
    Node,
    Reduce,
    Scan,
    Scatter,
    Scheduled,
)
from axloom.ir.index import Symbol, Var, next_power_of_two, size_value


def interpret(graph: Graph, inputs: Sequence[Any], sizes: Sequence[int] = ()) -> list[Any]:
    """Run `graph` on NumPy arrays, writing its updates into them. `sizes` follows its symbols."""
    values = dict(zip(graph.inputs, inputs, strict=True))
    bound = dict(zip(graph.symbols, sizes, strict=True))
    interpret_nodes(graph.nodes, values, bound)
    for target, value in graph.updates:
        values[target][...] = values[value]
    return [values[output] for output in graph.outputs]


def interpret_nodes(
    nodes: Sequence[Node], values: dict[Tensor, Any], sizes: Mapping[Symbol, int]
) -> None:
    """Add the results of `nodes` to `values`."""
    for node in nodes:
        if isinstance(node, Composite):
            interpret_nodes(node.nodes, values, sizes)
            continue
        if isinstance(node, External):
            results = node.call([values[tensor] for tensor in node.inputs], sizes)
        elif isinstance(node, Scheduled):
            inner = {own: values[tensor] for own, tensor in zip(node.parameters, node.inputs)}
            interpret_nodes(node.nodes, inner, sizes)
            results = [inner[output] for output in node.outputs]
        else:
            results = _compute(node, values, sizes)
        for tensor, value in zip(node.results, results, strict=True):
            values[tensor] = value
            if tensor.alias_of:
                shape = [size_value(extent, sizes) for extent in tensor.alias_of.shape]
                values[tensor.alias_of] = value.reshape(shape)


def _compute(
    node: Compute, values: Mapping[Tensor, Array], sizes: Mapping[Symbol, int]
) -> Sequence[Array]:
    def tabulate(axes: Sequence[Var], exprs: Sequence[Expr]) -> list[Array]:
        shape = [size_value(axis.extent, sizes) for axis in axes]
        if 0 in shape:
            return [np.zeros(shape, expr.dtype.numpy) for expr in exprs]
        bindings: dict[Any, Any] = dict(zip(axes, np.indices(shape, sparse=True)))
        evaluator = Evaluator(values, {**bindings, **sizes})
        return [np.broadcast_to(evaluator(expr), shape).copy() for expr in exprs]

    if isinstance(node, Reduce):
        return _reduce(node, tabulate(node.loops, node.bodies))
    tables = tabulate(node.axes, node.bodies)
    dtypes = [result.dtype for result in node.results]
    if isinstance(node, Scan):
        rows = [np.moveaxis(table, node.dim, 0) for table in tables]
        for step in range(1, len(rows[0])):
            state = fold(node.combiner, dtypes, *([r[s] for r in rows] for s in (step - 1, step)))
            for row, value in zip(rows, state):
                row[step] = value
    elif isinstance(node, Scatter):
        updates = tabulate(node.over, [node.value, *map(IndexValue, node.at)])
        for value, *at in zip(*(table.reshape(-1) for table in updates)):
            if node.combiner:
                (value,) = fold(node.combiner, dtypes, [tables[0][tuple(at)]], [value])
            tables[0][tuple(at)] = value
    return tables


def _reduce(node: Reduce, tables: list[Array]) -> list[Array]:
    """Fold pairwise, which keeps long sums accurate."""
    dtypes = [result.dtype for result in node.results]
    kept, reduced = tables[0].shape[: len(node.axes)], tables[0].shape[len(node.axes) :]
    count = math.prod(reduced)
    width = next_power_of_two(count)
    starts = [Evaluator({}, {})(start) for start in node.combiner.start(dtypes)]
    state = [np.full((*kept, width), start) for start in starts]
    # Values become states by being folded into the start, which is where nanmax drops a NaN.
    for padded, table in zip(state, fold(node.combiner, dtypes, starts, tables)):
        padded[..., :count] = table.reshape(*kept, count)
    while width := width // 2:
        halves = [s[..., :width] for s in state], [s[..., width:] for s in state]
        state = fold(node.combiner, dtypes, *halves)
    return [s[..., 0] for s in state]
