"""Reductions that would leave cores idle or walk memory by columns are done in two steps.

    total[j] = sum over i < 4096 of x[i, j]
    =>  partial[c, j] = sum over i < 64 of x[64*c + i, j];  total[j] = sum over c of partial[c, j]

Legal since every combiner is associative. The chunks depend on sizes alone, not on which thread
takes them, so results repeat bit for bit.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace

from axloom.compiler.simplify.canonical import element_at
from axloom.costs import PARALLEL_WORK
from axloom.hardware import CACHE_LINE, Gpu, Target
from axloom.ir.axes import offset, point_of, real_axes
from axloom.ir.combiners import SUM, estimated_mean, squared_deviations
from axloom.ir.contraction import tiled_contraction, tiled_factors
from axloom.ir.expr import Call, Expr, Read, Tensor, index_value, reads_in, select, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, ceil_div, hint, minimum, product, stride_along
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_step, example_work, largest_read


# A reduction's terms cut into chunks, for partial results and their total.
@dataclass(frozen=True)
class Chunks:
    """It serves every reduction with the loops of the one that it was made for."""

    cut: Var
    across: tuple[Var, ...]
    """The loops that tell chunks apart. The last is the outer part of `cut`."""
    within: tuple[Var, ...]
    """The loops over one chunk's terms. The first is the inner part of `cut`."""
    kept: tuple[Var, ...]
    beside: tuple[Var, ...] = ()
    """Reduced loops that a chunk keeps as well, so that its vectors run across them."""

    @staticmethod
    def of(node: Reduce, terms: int, beside: Sequence[Var] = ()) -> Chunks:
        outer, inner = [a for a in real_axes(node.over) if a not in beside], list[Var]()
        terms = max(terms // example_count(beside), 1)
        while len(outer) > 1 and example_count([outer[-1], *inner]) <= terms:
            inner.insert(0, outer.pop())
        cut = outer.pop()
        length = _chunk_length(cut.extent, max(terms // example_count(inner), 1))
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
        """Those of a partial result."""
        return self.across + self.kept + self.beside

    @property
    def point(self) -> tuple[Index, ...]:
        return point_of(self.axes)

    @property
    def terms(self) -> Index:
        """How many the chunk has; the last may be short."""
        left = minimum(self.length, self.cut.extent - self._start)
        return left * product(axis.extent for axis in self.within[1:])

    def moved(self, term: Expr) -> Expr:
        """A term of the whole reduction, as one of a chunk."""
        return Rewriter({self.cut: self._position})(term)

    def tensor(self, name: str, like: Expr) -> Tensor:
        return Tensor(name, tuple(axis.extent for axis in self.axes), like.dtype)

    def partial(self, node: Reduce, terms: Sequence[Expr]) -> Reduce:
        start = node.combiner.start([term.dtype for term in terms])
        exists = [self.cut.extent - 1 - self._position]
        bodies = tuple(when(exists, term, identity) for term, identity in zip(terms, start))
        if tiled_contraction(node):  # It stays a product, of two guarded factors.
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


def _chunk_length(extent: Index, wanted: int) -> int:
    """A length near `wanted`; one that divides `extent` needs no guard."""
    rounded = 1 << (wanted.bit_length() - 1)
    if isinstance(extent, int):
        lengths = (rounded, *range(wanted, wanted // 2, -1))
        return next((length for length in lengths if extent % length == 0), rounded)
    return rounded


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
    keys = {node: (c.cut.extent, bool(tiled_contraction(node))) for node, c in wanted.items()}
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
    if tiled_contraction(node):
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
    sides = [factor.length for factor in tiled_factors(node)]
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
    if isinstance(target, Gpu) or tiled_contraction(node):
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


# A long variance in the same read as its mean.
#
# Each chunk finds its own mean `c` and deviations while it is in cache, and is moved to `m` after:
#
#     sum of (x - m)^2  =  sum of (x - c)^2  +  n * (c - m)^2;    sum of (x - m)  =  n * (c - m)
#
# This is Chan, Golub and LeVeque's update, and is as accurate as two passes.
@dataclass(frozen=True)
class ChunkedSum:
    whole: Reduce
    chunks: Chunks
    partial: Tensor


def variance_by_chunks(
    node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, ChunkedSum]
) -> list[Compute] | None:
    """The nodes that replace `node`, if it sums the squared distances from what follows from one
    of `sums`, and perhaps the distances as well."""
    match node.bodies:
        case (Call("mul", (Call("sub", (wide, mean)) as distance, right)), *others) if (
            right is distance and all(other is distance for other in others)
        ):
            source = _sum_behind(mean, node, maps, sums)
        case _:
            return None
    if source is None or node.combiner is not SUM or not distance.dtype.is_float:
        return None
    value, dtype = source.whole.bodies[0], distance.dtype
    if source.whole.loops != node.loops or value.to(dtype) is not wide:
        return None
    chunks, count = source.chunks, index_value(source.chunks.terms)
    estimate = estimated_mean(source.partial[chunks.point], count.to(value.dtype), dtype)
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
    mean: Expr, node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, ChunkedSum]
) -> ChunkedSum | None:
    """The one sum that `mean` follows from, at the element that `node` computes."""
    if isinstance(mean, Read) and mean.tensor in maps:
        mean = element_at(maps[mean.tensor], mean.at)
    match reads_in([mean]):
        case [Read(tensor, at)] if at == point_of(node.axes):
            return sums.get(tensor) if mean.variables.isdisjoint(node.over) else None
    return None
