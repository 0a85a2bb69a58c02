"""Reductions that would leave cores idle or walk memory by columns are done in two steps.

    total[j] = sum over i < 4096 of x[i, j]
    =>  partial[c, j] = sum over i < 64 of x[64*c + i, j];  total[j] = sum over c of partial[c, j]

Legal since every combiner is associative. The chunks depend on sizes alone, not on which thread
takes them, so results repeat bit for bit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from axloom.compiler.fusion.chunks import Chunks
from axloom.compiler.fusion.variances import ChunkedSum, variance_by_chunks
from axloom.costs import PARALLEL_WORK
from axloom.hardware import CACHE_LINE, Gpu, Target
from axloom.ir.axes import offset, real_axes
from axloom.ir.combiners import SUM
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Var, stride_along
from axloom.ir.work import example_step, example_work, largest_read, side_length, tileable_factors

STRIP_BYTES = 4 * CACHE_LINE
"""The narrowest strip of columns that is worth reading by itself."""
_FEWEST_TERMS = 32
"""Shorter chunks would write nearly as much as they read."""
_FEWEST_ROWS = 8
"""A GPU needs many blocks even more."""
_BLOCKS_A_CORE = 8


def split_long_reductions(graph: Graph, target: Target) -> Graph:
    reductions = [node for node in graph.nodes if isinstance(node, Reduce)]
    readers = Counter(tensor for node in graph.nodes for tensor in set(node.inputs))
    read_once = {tensor for tensor in graph.inputs if readers[tensor] == 1}
    graph = _split(graph, _agreed_chunks(reductions, read_once, target))
    if not isinstance(target, Gpu):
        return graph
    # A GPU's chunks are short, so the total of a very long reduction is a long one too.
    whole = {node.result for node in reductions}
    totals = [
        node
        for node in graph.nodes
        if isinstance(node, Reduce) and node.result in whole
        if example_count(node.over) > target.block_elements // target.warp
    ]
    return _split(graph, _agreed_chunks(totals, read_once, target))


def _split(graph: Graph, planned: Mapping[Reduce, Chunks]) -> Graph:
    maps = {node.result: node for node in graph.nodes if isinstance(node, Map)}
    sums: dict[Tensor, ChunkedSum] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if not isinstance(node, Reduce):
            nodes.append(node)
        elif variance := variance_by_chunks(node, maps, sums):
            nodes += variance
        elif chunks := planned.get(node):
            partial = chunks.partial(node, [chunks.moved(body) for body in node.bodies])
            nodes += [partial, chunks.total(node, [t[chunks.point] for t in partial.results])]
            if node.combiner is SUM:
                sums[node.result] = ChunkedSum(node, chunks, partial.result)
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _agreed_chunks(
    nodes: Sequence[Reduce], read_once: Container[Tensor], target: Target
) -> dict[Reduce, Chunks]:
    """Reductions over equally long axes are cut alike, so that they can share a loop of chunks."""
    lengths = {node: _terms(node, read_once, target) for node in nodes}
    wanted = {
        node: Chunks.of(node, terms, _short_run(node, target))
        for node, terms in lengths.items()
        if terms
    }
    shortest: dict[object, int] = {}
    keys = {node: (c.cut.extent, bool(tileable_factors(node))) for node, c in wanted.items()}
    for node, chunks in wanted.items():
        shortest[keys[node]] = min(shortest.get(keys[node], chunks.length), chunks.length)
    return {
        node: chunks.with_length(shortest[keys[node]])
        if shortest[keys[node]] * example_count(chunks.within[1:]) >= _FEWEST_TERMS
        else chunks
        for node, chunks in wanted.items()
    }


def _terms(node: Reduce, read_once: Container[Tensor], target: Target) -> int | None:
    """How many terms a chunk should fold, or None to leave the reduction whole."""
    if isinstance(target, Gpu):
        return _block_terms(node, target)
    if tileable_factors(node):
        return _depth_terms(node, target)
    return _chunk_terms(node, read_once, target)


def _block_terms(node: Reduce, target: Gpu) -> int | None:
    """A chunk is what a block can hold in its registers."""
    _, columns, run = _walk(node)
    terms, results = example_count(node.over), example_count(node.axes)
    if columns == 1 or run >= target.warp:
        is_long = terms > target.block_elements and 2 * results < target.cores
        return target.block_elements // 8 if is_long else None
    if terms * min(columns, target.warp) <= target.block_elements // 4:
        return None
    # Whole rows, so that a block can share its read with reductions along them.
    rows_of_blocks = -(-results // (4 * target.most_threads))
    if rows_of_blocks >= target.cores // 4:
        return None
    most = max(target.block_elements // 16 // min(columns, target.warp), _FEWEST_ROWS)
    chunk = min(max(terms * rows_of_blocks // (_BLOCKS_A_CORE * target.cores), _FEWEST_ROWS), most)
    return chunk if terms >= 2 * chunk else None


def _depth_terms(node: Reduce, target: Target) -> int | None:
    """A contraction far deeper than it is wide, as `x.T @ x` is, has too few tiles for the threads
    and packs more than the cache holds."""
    sides = [side_length(factor.axes) for factor in tileable_factors(node) or ()]
    depth, itemsize = example_count(node.over), node.result.dtype.itemsize
    chunk = max(target.l2_bytes // 2 // (min(sides) * itemsize), 2 * min(sides), _FEWEST_TERMS)
    chunk = min(chunk, max(depth // (4 * target.cores), 8 * _FEWEST_TERMS))
    return chunk if depth >= 16 * max(sides) and depth >= 4 * chunk else None


def _chunk_terms(node: Reduce, read_once: Container[Tensor], target: Target) -> int | None:
    if not node.reads or example_work(node) < 2 * PARALLEL_WORK:
        return None
    itemsize, columns, run = _walk(node)
    strip = min(columns, max(STRIP_BYTES // itemsize // run, 1))
    terms, tasks = example_count(node.over), example_count(node.axes) // strip
    outgrows_cache = strip > 1 and terms * strip * itemsize > target.l2_bytes // 2
    if tasks >= 2 * target.cores and not outgrows_cache:
        return None
    chunk = min(target.l2_bytes // 4 // (columns * itemsize), terms * tasks // (4 * target.cores))
    if outgrows_cache and largest_read(node.reads).tensor in read_once:
        chunk = terms // (4 * target.cores)  # No other pass is to find these rows in the cache.
    chunk = max(chunk, _FEWEST_TERMS * (run if strip > 1 else 32))
    return chunk if terms >= 2 * chunk else None


def _short_run(node: Reduce, target: Target) -> list[Var]:
    """A reduced loop over a few neighbours, if the last kept axis goes on where they end, as do
    the groups of a pixel's channels."""
    if isinstance(target, Gpu) or tileable_factors(node):
        return []
    (itemsize, columns, run), at = _walk(node), offset(largest_read(node.reads))
    over, last = real_axes(node.over), real_axes(node.axes)[-1:]
    found = [axis for axis in over if stride_along(at, axis) == 1]
    is_continued = columns > 1 and stride_along(at, last[0]) == run
    is_short = len(found) == 1 < len(over) and run * itemsize < STRIP_BYTES
    return found if is_continued and is_short else []


def _walk(node: Reduce) -> tuple[int, int, int]:
    """For the largest tensor that it reads: the bytes of an element, how many kept elements lie
    between one term and the next, and how many terms lie side by side."""
    if not node.reads:
        return node.result.dtype.itemsize, 1, 1
    main = largest_read(node.reads)
    steps = {a: example_step(offset(main), a) for a in real_axes(node.loops)}
    widest = max(steps[axis] for axis in real_axes(node.over))
    columns = example_count(a for a in real_axes(node.axes) if 0 < steps[a] < widest)
    run = example_count(a for a in real_axes(node.over) if steps[a] == 1)
    return main.dtype.itemsize, columns, run
