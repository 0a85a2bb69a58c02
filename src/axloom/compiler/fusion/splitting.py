"""Cuts a long reduction's terms into chunks, which later stages can share or parallelise."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from axloom import costs
from axloom.compiler.fusion.terms import TermLayout, fewest_tasks
from axloom.hardware import Gpu, Target
from axloom.ir.axes import (
    element_at,
    has_key_chunks,
    has_windows,
    offset,
    point_of,
    real_axes,
    walks_as_one,
)
from axloom.ir.combiners import SUM, estimated_mean, squared_deviations
from axloom.ir.contraction import is_sum_of_products, tiled_contraction, tiled_factors
from axloom.ir.expr import Call, Expr, Read, Tensor, index_value, reads_in, select, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import (
    Index,
    Var,
    ceil_div,
    dense_strides,
    dot,
    hint,
    is_nonnegative,
    minimum,
    product,
)
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_step, example_work, largest_read


@dataclass(frozen=True)
class Chunks:
    """A division of a reduction's terms. It applies to any reduction with the same loops."""

    cut: Var
    """The reduced loop that is cut in two."""
    across: tuple[Var, ...]
    """The loops over the chunks. The last is the outer part of `cut`."""
    within: tuple[Var, ...]
    """The loops over one chunk's terms. The first is the inner part of `cut`."""
    kept: tuple[Var, ...]
    beside: tuple[Var, ...] = ()
    """Reduced loops that are left to the total, so that a chunk's vectors can run along them."""

    @staticmethod
    def of(node: Reduce, terms: int, beside: Sequence[Var] = ()) -> Chunks:
        outer, inner = [a for a in real_axes(node.over) if a not in beside], list[Var]()
        terms = max(terms // example_count(beside), 1)
        while len(outer) > 1 and example_count([outer[-1], *inner]) <= terms:
            inner.insert(0, outer.pop())
        cut = outer.pop()
        length = _chunk_length(cut.extent, max(terms // example_count(inner), 1))
        # Under a guard, a factor could not be read in place. A whole image needs none.
        while outer and cut.extent % length != 0 and _is_gradient(node):
            cut, inner, length = outer.pop(), [cut, *inner], 1
        chunk = Var("chunk", ceil_div(cut.extent, length))
        within = Var(cut.name, length), *inner
        return Chunks(cut, (*outer, chunk), within, node.axes, tuple(beside))

    def with_length(self, length: int) -> Chunks:
        chunk, within = Var("chunk", ceil_div(self.cut.extent, length)), Var(self.cut.name, length)
        return replace(self, across=(*self.across[:-1], chunk), within=(within, *self.within[1:]))

    @property
    def length(self) -> int:
        return hint(self.within[0].extent)

    @property
    def axes(self) -> tuple[Var, ...]:
        """The axes of a partial result."""
        return self.across + self.kept + self.beside

    @property
    def point(self) -> tuple[Index, ...]:
        return point_of(self.axes)

    @property
    def terms(self) -> Index:
        """The number of terms in a chunk. The last chunk may be short."""
        left = minimum(self.length, self.cut.extent - self._start)
        return left * product(axis.extent for axis in self.within[1:])

    def moved(self, term: Expr) -> Expr:
        """A term of the whole reduction, in terms of the chunks' loops."""
        return Rewriter({self.cut: self._position})(term)

    def tensor(self, name: str, like: Expr) -> Tensor:
        return Tensor(name, tuple(axis.extent for axis in self.axes), like.dtype)

    def partial(self, node: Reduce, terms: Sequence[Expr]) -> Reduce:
        start = node.combiner.start([term.dtype for term in terms])
        exists = [self.cut.extent - 1 - self._position]
        if _walk_as_one(terms, self.within) and not tiled_contraction(node):
            # The same test, of a term's flat position. It lets the loops be merged.
            inner = self.within[1:]
            flat = dot(point_of(inner), dense_strides(axis.extent for axis in inner))
            count = product(axis.extent for axis in inner)
            exists = exists if is_nonnegative(exists[0]) else [(exists[0] + 1) * count - 1 - flat]
        bodies = tuple(when(exists, term, identity) for term, identity in zip(terms, start))
        if tiled_contraction(node) or _is_gradient(node):  # It stays a sum of products.
            left, right = (when(exists, factor, 0) for factor in terms[0].operands)
            bodies = (left * right,)
        results = tuple(self.tensor(f"{node.result.name}_partial", term) for term in terms)
        return replace(node, results=results, axes=self.axes, over=self.within, bodies=bodies)

    def total(self, node: Reduce, partials: Sequence[Expr]) -> Reduce:
        return replace(node, over=self.across + self.beside, bodies=tuple(partials))

    @property
    def _start(self) -> Index:
        return point_of(self.across)[-1] * self.length

    @property
    def _position(self) -> Index:
        return self._start + point_of(self.within)[0]


def _is_gradient(node: Reduce) -> bool:
    """Of a convolution's weight. Other sums over windows are seldom long enough to be split."""
    return is_sum_of_products(node) and has_windows(node)


def _walk_as_one(terms: Sequence[Expr], loops: Sequence[Var]) -> bool:
    offsets, pairs = map(offset, reads_in(terms)), list(itertools.pairwise(loops))
    return all(walks_as_one(at, *pair) for at in offsets for pair in pairs)


def _chunk_length(extent: Index, wanted: int) -> int:
    """A length near `wanted`, if possible a divisor of `extent`, which then needs no guard."""
    rounded = 1 << (wanted.bit_length() - 1)
    if isinstance(extent, int):
        lengths = (rounded, *range(wanted, wanted // 2, -1))
        return next((length for length in lengths if extent % length == 0), rounded)
    return rounded


_ChunkedSum: TypeAlias = tuple[Reduce, Chunks, Tensor]
"""A sum, its chunks, and the tensor of its partial results."""


def split_long_reductions(graph: Graph, target: Target) -> Graph:
    """Do a reduction in two steps if it would leave cores idle or walk memory by columns.

        total[j] = sum over i < 4096 of x[i, j]
        =>  partial[c, j] = sum over i < 64 of x[64*c + i, j]
            total[j] = sum over c of partial[c, j]

    This is legal because every combiner is associative. The chunks depend only on sizes, not on
    which thread takes them, so results repeat bit for bit.
    """
    reductions = [node for node in graph.nodes if isinstance(node, Reduce) and not node.ragged]
    reductions = [node for node in reductions if not has_key_chunks(node)]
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
    sums: dict[Tensor, _ChunkedSum] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Reduce) and (variance := _variance_by_chunks(node, maps, sums)):
            nodes += variance
        elif isinstance(node, Reduce) and (chunks := planned.get(node)):
            partial = chunks.partial(node, [chunks.moved(body) for body in node.bodies])
            nodes += [partial, chunks.total(node, [t[chunks.point] for t in partial.results])]
            if node.combiner is SUM:
                sums[node.result] = node, chunks, partial.result
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _agreed_chunks(
    nodes: Sequence[Reduce], read_once: Container[Tensor], target: Target
) -> dict[Reduce, Chunks]:
    """Reductions over equally long axes are cut alike, so that they can share a loop of chunks."""
    wanted: dict[Reduce, Chunks] = {}
    for node in nodes:
        if isinstance(target, Gpu):
            terms = _block_terms(node, target)
        elif tiled_contraction(node):
            terms = None if node.has_panels else _depth_terms(node, target)
        else:
            terms = _chunk_terms(node, read_once, target)
        if terms:
            wanted[node] = Chunks.of(node, terms, _short_run(node, target))
    shortest: dict[object, int] = {}
    keys = {node: (c.cut.extent, bool(tiled_contraction(node))) for node, c in wanted.items()}
    for node, chunks in wanted.items():
        shortest[keys[node]] = min(shortest.get(keys[node], chunks.length), chunks.length)
    return {
        node: chunks.with_length(shortest[keys[node]])
        if shortest[keys[node]] * example_count(chunks.within[1:]) >= costs.FEWEST_CHUNK_TERMS
        else chunks
        for node, chunks in wanted.items()
    }


def _block_terms(node: Reduce, target: Gpu) -> int | None:
    """The terms in a chunk on a GPU: what one block can hold in registers. None for no split."""
    layout = TermLayout.of(node)
    columns, run = layout.columns, layout.run
    terms, results = example_count(node.over), example_count(node.axes)
    if columns == 1 or run >= target.warp:
        is_long = terms > target.block_elements and 2 * results < target.cores
        return target.block_elements // 8 if is_long else None
    if terms * min(columns, target.warp) <= target.block_elements // 4:
        return None
    # A chunk has whole rows, so that a block can share its read with reductions along them.
    rows_of_blocks = -(-results // (4 * target.most_threads))
    if rows_of_blocks >= target.cores // 4:
        return None
    most = max(
        target.block_elements // 16 // min(columns, target.warp), costs.GPU_FEWEST_CHUNK_ROWS
    )
    chunk = min(
        max(
            terms * rows_of_blocks // (costs.GPU_BLOCKS_PER_CORE * target.cores),
            costs.GPU_FEWEST_CHUNK_ROWS,
        ),
        most,
    )
    return chunk if terms >= 2 * chunk else None


def _depth_terms(node: Reduce, target: Target) -> int | None:
    """The terms in a chunk of a contraction that is far deeper than it is wide, like `x.T @ x`.

    Unsplit, it would have too few tiles for the threads, and pack more than the cache holds.
    """
    sides = [factor.length for factor in tiled_factors(node)]
    depth, itemsize = example_count(node.over), node.result.dtype.itemsize
    chunk = max(
        target.l2_bytes // 2 // (min(sides) * itemsize), 2 * min(sides), costs.FEWEST_CHUNK_TERMS
    )
    chunk = min(chunk, max(depth // (4 * target.cores), 8 * costs.FEWEST_CHUNK_TERMS))
    return chunk if depth >= costs.CHUNKED_DEPTH * max(sides) and depth >= 4 * chunk else None


def _chunk_terms(node: Reduce, read_once: Container[Tensor], target: Target) -> int | None:
    """The terms in a chunk, if there are too few results for the cores or rows outgrow L2."""
    if not node.reads or example_work(node) < 2 * costs.PARALLEL_WORK:
        return None
    layout = TermLayout.of(node)
    itemsize, columns, run = layout.itemsize, layout.columns, layout.run
    strip = min(columns, max(costs.STRIP_BYTES // itemsize // run, 1))
    terms, tasks = example_count(node.over), example_count(node.axes) // strip
    outgrows_cache = strip > 1 and terms * strip * itemsize > target.l2_bytes // 2
    if tasks >= fewest_tasks([node], target) and not (outgrows_cache or layout.has_slivers):
        return None
    chunk = min(target.l2_bytes // 4 // (columns * itemsize), terms * tasks // (4 * target.cores))
    if outgrows_cache and largest_read(node.reads).tensor in read_once:
        chunk = terms // (4 * target.cores)  # Nothing else needs these rows to stay in cache.
    chunk = min(chunk, terms // 2) if layout.has_slivers else chunk
    chunk = max(chunk, costs.FEWEST_CHUNK_TERMS * (run if strip > 1 else 32))
    return chunk if terms >= 2 * chunk else None


def _short_run(node: Reduce, target: Target) -> Sequence[Var]:
    """The reduced loops of a short, contiguous run that the last kept axis continues in memory.

    In a channels-last group norm, it is the loop over the channels of one group.
    """
    if isinstance(target, Gpu) or tiled_contraction(node):
        return ()
    layout, at = TermLayout.of(node), offset(largest_read(node.reads))
    is_continued = layout.columns > 1 and example_step(at, real_axes(node.axes)[-1]) == layout.run
    is_short = layout.run * layout.itemsize < costs.STRIP_BYTES
    return layout.contiguous if is_continued and is_short else ()


def _variance_by_chunks(
    node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, _ChunkedSum]
) -> list[Compute] | None:
    """If `node` is a variance whose mean `m` comes from one of `sums`, use the same chunks for it.

    Then both need only one pass over memory. Each chunk finds its own mean `c` and its deviations
    while it is in cache. Chan, Golub and LeVeque's update, which is as accurate as two passes,
    corrects them afterwards:

        sum of (x - m)^2  =  sum of (x - c)^2  +  n * (c - m)^2;    sum of (x - m)  =  n * (c - m)
    """
    match node.bodies:
        case (Call("mul", (Call("sub", (wide, mean)) as distance, right)), *others) if (
            right is distance and all(other is distance for other in others)
        ):
            source = _sum_behind(mean, node, maps, sums)
        case _:
            return None
    if source is None or node.combiner is not SUM or not distance.dtype.is_float:
        return None
    whole, chunks, partial_sums = source
    value, dtype = whole.bodies[0], distance.dtype
    if whole.loops != node.loops or value.to(dtype) is not wide:
        return None
    count = index_value(chunks.terms)
    estimate = estimated_mean(partial_sums[chunks.point], count.to(value.dtype), dtype)
    centres = Map((chunks.tensor("centre", wide),), chunks.axes, (estimate,), node.origins)
    centre = centres.result[chunks.point]
    near = chunks.moved(wide) - centre
    partial = chunks.partial(node, [near * near, near])
    squares, drift = (result[chunks.point] for result in partial.results)
    offset = drift / count.to(dtype)
    own = squared_deviations(squares, drift, offset)
    # The mean of a constant chunk is that constant, which rounding restores.
    constant = (centre + offset).to(value.dtype).to(dtype)
    shift = select(own.eq(0), constant - mean, centre - mean + offset)
    moved = count.to(dtype) * shift
    return [centres, partial, chunks.total(node, [own + moved * shift, *[moved] * len(others)])]


def _sum_behind(
    mean: Expr, node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, _ChunkedSum]
) -> _ChunkedSum | None:
    """The one sum that `mean` is a function of, read at the element that `node` computes."""
    if isinstance(mean, Read) and mean.tensor in maps:
        mean = element_at(maps[mean.tensor], mean.at)
    match reads_in([mean]):
        case [Read(tensor, at)] if at == point_of(node.axes):
            return sums.get(tensor) if mean.variables.isdisjoint(node.over) else None
    return None
