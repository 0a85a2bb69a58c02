"""Sorts a long row in chunks, which threads can share and which stay in cache.

    t[j] = the j-th least over r < 4096 of x[r],     for j < 5
    =>  partial[c, j] = the j-th least over r < 1024 of x[1024*c + r]
        t[j] = the j-th least over r < 20 of partial[r // 5, r % 5]

Each of the least keys is among the least of its own chunk. If most keys are wanted, the chunks are
sorted whole, and the second step only merges them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from axloom import costs
from axloom.hardware import Target
from axloom.ir.axes import point_of
from axloom.ir.expr import Tensor, when
from axloom.ir.graph import Graph, Node, Sort, example_count
from axloom.ir.index import Var, ceil_div, hint, next_power_of_two
from axloom.ir.rewrite import Rewriter


def split_long_sorts(graph: Graph, target: Target) -> Graph:
    parts = (_parts(node, target) if isinstance(node, Sort) else [node] for node in graph.nodes)
    return replace(graph, nodes=tuple(node for part in parts for node in part))


def _parts(node: Sort, target: Target) -> Sequence[Node]:
    length, wanted = hint(node.over[0].extent), node.axes[node.dim].extent
    rows, shortest = example_count(node.batch), costs.SHORTEST_SORTED_CHUNK
    if length < 2 * shortest:
        return [node]
    if hint(wanted) * costs.KEYS_PER_GROUP <= length:
        cached = target.l2_bytes // costs.RESIDENT_L2_SHARE // node.result.dtype.itemsize
        chunk = next_power_of_two(max(min(length * rows // (4 * target.cores), cached), shortest))
        is_short = isinstance(wanted, int) and wanted * costs.KEYS_PER_GROUP <= chunk
        pays = is_short and length >= 2 * chunk
        return _in_chunks(node, chunk, hint(wanted)) if pays else [node]
    if not isinstance(node.over[0].extent, int):
        return [node]  # A later call with a short row would still sort one whole chunk.

    def time(chunk: int) -> float:
        count = math.ceil(length / chunk)
        own = math.ceil(rows * count / target.cores) * chunk * _stages(chunk)
        merging = _stages(count * chunk) - _stages(chunk) + costs.SORTED_COPY_STAGES
        return own + math.ceil(rows / target.cores) * count * chunk * merging

    chunk = min((shortest << n for n in range((length // shortest).bit_length())), key=time)
    whole = math.ceil(rows / target.cores) * length * _stages(length)
    return _in_chunks(node, chunk, chunk) if time(chunk) < whole else [node]


def _stages(length: int) -> float:
    """The comparisons that a bitonic network makes of each key."""
    levels = math.log2(length)
    return levels * (levels + 1) / 2


def _in_chunks(node: Sort, length: int, kept: int) -> Sequence[Node]:
    (row,) = node.over
    chunk, within = Var("chunk", ceil_div(row.extent, length)), Var(row.name, length)
    position = chunk * length + within
    moved, exists = Rewriter({row: position}), [row.extent - 1 - position]
    bodies = tuple(when(exists, moved(body), body.dtype.highest) for body in node.bodies)
    axes = (*node.batch, chunk, Var("kept", kept))
    shape = tuple(axis.extent for axis in axes)
    results = tuple(Tensor(f"{t.name}_partial", shape, t.dtype) for t in node.results)
    partial = Sort(results, axes, bodies, node.origins, len(axes) - 1, (within,))
    each = Var(row.name, chunk.extent * kept)
    keys = tuple(t[(*point_of(node.batch), each // kept, each % kept)] for t in results)
    return [partial, replace(node, bodies=keys, over=(each,), run=length if kept == length else 1)]
