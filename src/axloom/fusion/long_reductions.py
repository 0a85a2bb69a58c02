"""Reductions that would leave cores idle or walk memory by columns are done in two steps.

    total[j] = sum over i < 4096 of x[i, j]
    =>  partial[c, j] = sum over i < 64 of x[64*c + i, j];  total[j] = sum over c of partial[c, j]

Legal since every combiner is associative. The chunks depend on sizes alone, not on which thread
takes them, so results repeat bit for bit.
"""

from __future__ import annotations

from dataclasses import replace

from axloom.ir.axes import offset, point_of, real_axes
from axloom.ir.cost import PARALLEL_WORK, example_bytes, example_work, tileable_factors
from axloom.ir.expr import Tensor, when
from axloom.ir.graph import Graph, Node, Reduce, example_count
from axloom.ir.index import Index, Var, ceil_div, stride_along
from axloom.ir.rewrite import Rewriter
from axloom.targets.description import CACHE_LINE, Target

_STRIP_BYTES = 4 * CACHE_LINE
"""The narrowest strip of columns that is worth reading by itself."""
_FEWEST_TERMS = 32
"""Shorter chunks would write nearly as much as they read."""


def split_long_reductions(graph: Graph, target: Target) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        terms = _chunk_terms(node, target) if isinstance(node, Reduce) else None
        nodes += _split(node, terms) if terms and isinstance(node, Reduce) else [node]
    return replace(graph, nodes=tuple(nodes))


def _chunk_terms(node: Reduce, target: Target) -> int | None:
    """How many terms a chunk should fold, or None to leave the reduction whole."""
    if not node.reads or example_work(node) < 2 * PARALLEL_WORK or tileable_factors(node):
        return None
    main = max(node.reads, key=lambda read: example_bytes(read.tensor))
    itemsize = main.dtype.itemsize
    columns = example_count(a for a in node.axes if stride_along(offset(main), a) == 1)
    strip = min(columns, _STRIP_BYTES // itemsize)
    terms, tasks = example_count(node.over), example_count(node.axes) // strip
    outgrows_cache = columns > 1 and terms * strip * itemsize > target.l2_bytes // 2
    if tasks >= 2 * target.cores and not outgrows_cache:
        return None
    chunk = min(target.l2_bytes // 4 // (columns * itemsize), terms * tasks // (4 * target.cores))
    chunk = max(chunk, _FEWEST_TERMS if columns > 1 else 1024)
    return chunk if terms >= 2 * chunk else None


def _split(node: Reduce, terms: int) -> list[Node]:
    outer, inner = list(real_axes(node.over)), list[Var]()
    while len(outer) > 1 and example_count([outer[-1], *inner]) <= terms:
        inner.insert(0, outer.pop())
    cut = outer.pop()
    length = _chunk_length(cut.extent, max(terms // example_count(inner), 1))
    chunk, within = Var("chunk", ceil_div(cut.extent, length)), Var(cut.name, length)
    position = chunk * length + (within if length > 1 else 0)
    rewriter = Rewriter({cut: position})
    start = node.combiner.start([result.dtype for result in node.results])
    bodies = tuple(
        when([cut.extent - 1 - position], rewriter(body), identity)
        for body, identity in zip(node.bodies, start)
    )
    axes = (*outer, chunk, *node.axes)
    shape = tuple(axis.extent for axis in axes)
    partials = tuple(
        Tensor(f"{result.name}_partial", shape, result.dtype) for result in node.results
    )
    at = point_of(axes)
    return [
        replace(node, results=partials, axes=axes, over=(within, *inner), bodies=bodies),
        replace(node, over=(*outer, chunk), bodies=tuple(partial[at] for partial in partials)),
    ]


def _chunk_length(extent: Index, wanted: int) -> int:
    """A length near `wanted`; one that divides `extent` needs no guard."""
    rounded = 1 << (wanted.bit_length() - 1)
    if isinstance(extent, int):
        lengths = (rounded, *range(wanted, wanted // 2, -1))
        return next((length for length in lengths if extent % length == 0), rounded)
    return rounded
