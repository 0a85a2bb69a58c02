"""Rounds the large weights that calls only pick rows from, such as embeddings.

    e[i, k] = table[ids[i], k]     =>     e[i, k] = restored(q[ids[i]], scales[ids[i]])[k]

A table is rounded exactly as an output layer with the same weight is. A file stores equal tensors
once, so a tied table takes no room of its own. In memory this would only add a copy, so nothing but
export runs it.
"""

from __future__ import annotations

from collections.abc import Mapping

from axloom import costs
from axloom.compiler.precision.integers import Quantiser
from axloom.compiler.precision.rounding import (
    RoundedGraph,
    halving,
    origin_of,
    reading_halves,
    with_nodes,
)
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read, Tensor, example_bytes, lookups_in, unconditional
from axloom.ir.graph import Compute, Map, Node
from axloom.ir.index import hint
from axloom.ir.rewrite import Rewriter, replacing


def round_tables(rounded: RoundedGraph, wanted: str) -> RoundedGraph:
    graph, build = rounded.graph, GraphBuilder()
    readers = [node for node in rounded.nodes_after_rounding if isinstance(node, Compute)]
    reads = [(node, read) for node in readers for read in node.reads]
    tables = set(graph.weights.intersection(read.tensor for _, read in reads))
    tables -= {read.tensor for _, read in reads if not _picks_a_row(read)}
    tables = {t for t in tables if example_bytes(t) >= costs.SMALLEST_ROUNDED_TABLE}
    tied = {weight for weight, role in rounded.weights.values() if role == "int8"}
    as_bytes = {t for t in tables if wanted != "bfloat16" and (t in tied or _is_huge(t))}
    as_bytes -= {read.tensor for node, read in reads if not _may_run_ahead(node, read)}
    as_halves = {table for table in tables - as_bytes if table.dtype is DType.FLOAT32}
    halved, quantiser = halving(build), Quantiser(build, {}, (), ())
    weights = {halved(t): (t, "bfloat16") for t in graph.inputs if t in as_halves}
    changed: Mapping[Node, Compute] = {n: n for n in readers if not tables.isdisjoint(n.inputs)}
    for node in graph.nodes:
        if reader := changed.get(node):
            build.origin, restored = origin_of(node), dict[Expr, Expr]()
            for read in (read for read in reader.reads if read.tensor in as_bytes):
                restored[read], stored = quantiser.looked_up(read, reader.axes)
                weights |= {tensor: (read.tensor, role) for role, tensor in stored.items()}
            reader = reader.rewritten(Rewriter(replace=replacing(restored)))
            node = reading_halves(reader, as_halves, halved)
        build.extend([node])
    return RoundedGraph(with_nodes(graph, build), rounded.layers, rounded.weights | weights)


def _picks_a_row(read: Read) -> bool:
    is_row = lookups_in(read.at[:-1]) and not lookups_in(read.at[-1:])
    return bool(is_row) and read.dtype.computed_as is DType.FLOAT32


def _is_huge(table: Tensor) -> bool:
    least, narrowest = costs.SMALLEST_INT8_TABLE
    return example_bytes(table) >= least and hint(table.shape[-1]) >= narrowest


def _may_run_ahead(node: Compute, read: Read) -> bool:
    """Whether whole rows may be restored before the node: it reads them all, with no guard. In a
    reduction, such as a bag of embeddings, they would take far more memory than its result."""
    return isinstance(node, Map) and len(read.at) == 2 and read in unconditional(node.bodies)
