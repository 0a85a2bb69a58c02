"""The cost model of substitution: whether a map is faster recomputed by its readers than stored."""

from __future__ import annotations

from collections.abc import Sequence

from axloom import costs
from axloom.compiler.fusion.mapping import mixes_members
from axloom.compiler.fusion.patterns import Pattern
from axloom.compiler.fusion.terms import TermLayout
from axloom.hardware import Gpu, Target
from axloom.ir.axes import is_injective, is_unguarded, point_of, real_axes, shuffled_axes, ties
from axloom.ir.checks import can_raise
from axloom.ir.contraction import tiled_factors
from axloom.ir.expr import Call, Const, Read, When, example_bytes, walk
from axloom.ir.graph import Compute, Map, Reduce, Sort, example_count, in_place_writes
from axloom.ir.index import hint, nested_atoms, product, terms_of
from axloom.ir.work import executed_instructions, instructions


def beats_a_cached_copy(
    node: Map, consumers: Sequence[Pattern], own_producers: Sequence[Pattern], target: Target
) -> bool:
    """Whether to sink a map, before any merge. Otherwise it is stored inside its readers' nest.

    `own_producers` are the patterns that only this map reads.
    """
    uses = _uses(node, consumers, target)
    if uses is None:
        return False
    evaluations, cost = _evaluations(node, uses), instructions(node.bodies)
    is_cheap = cost <= costs.CHEAP_BODY
    if any(consumer.is_ordered for consumer in consumers) and not is_cheap:
        return False  # A scan or a scatter may run on one thread, an element at a time.
    if node.result.size == 1 and len(consumers) > 1 and not own_producers and is_cheap:
        return True  # Each consumer hoists it out of its loops, and they stay independent.
    if any(mixes_members(node, each) for p in own_producers for each in p.contractions):
        return False  # Sunk into a pooling or a padding, it could no longer be their epilogue.
    if any(producer.contractions for producer in own_producers):
        # As that contraction's epilogue, the map would cost no memory traffic at all.
        return evaluations <= 1 and not any(consumer.contractions for consumer in consumers)
    if any(consumer.contractions for consumer in consumers):
        match node.body:
            case Call("cast", (Read() as read,)) if (
                node.result.dtype.itemsize >= read.dtype.itemsize
            ):
                return True
            case Call("cast", (Read() as read,)):
                # Rounded where it is made, a factor is half as large and is read in place. But
                # an input is made nowhere, and attention's weights never leave the kernel.
                is_chained = all(_has_batch_axes(reader) for reader, _ in uses)
                return evaluations <= 1 and (read.tensor.strides is not None or is_chained)
        # Sunk into the packing of a factor, it could no longer fuse with its own producers.
        return evaluations <= 1 and not own_producers
    if evaluations <= 1:
        return True
    if any(_is_shifted(read) for _, read in uses):
        is_padded = not all(is_unguarded(read) for _, read in uses)
        is_large = example_bytes(node.result) > target.cores * target.l2_bytes
        is_streamed = is_large and not isinstance(target, Gpu)
        price = costs.VIA_STREAMED_TILE if is_streamed else costs.VIA_TILE
        return (evaluations - 1) * cost <= (costs.VIA_PADDED_TILE if is_padded else price)
    if _is_too_large_to_keep(node, evaluations > len(uses), target):
        return True
    streams = _large_inputs(node)
    repeated = cost - 1 + 2 * max(streams - 1, 0)
    is_chunked = not isinstance(target, Gpu) and any(_reduces_columns(use[0]) for use in uses)
    price = costs.VIA_CHUNK if is_chunked else costs.VIA_CACHE
    return (evaluations - 1) * repeated <= price and streams <= 2


def beats_a_cached_chunk(
    node: Map, consumers: Sequence[Pattern], own_producers: Sequence[Pattern], target: Target
) -> bool:
    """The same again, for a map that column reductions read now that other maps have been sunk."""
    readers = (reader for consumer in consumers for reader in consumer.nodes)
    is_chunked = not isinstance(target, Gpu) and any(map(_reduces_columns, readers))
    return is_chunked and beats_a_cached_copy(node, consumers, own_producers, target)


def _reduces_columns(node: Compute) -> bool:
    """Whether what `node` reads would be kept for many rows, beyond the L1 cache."""
    layout = TermLayout.of(node) if isinstance(node, Reduce) and not tiled_factors(node) else None
    return layout is not None and layout.columns > 1 and not layout.has_planes


def beats_a_trip_to_memory(
    node: Map, consumers: Sequence[Pattern], own_producers: Sequence[Pattern], target: Target
) -> bool:
    """Whether to recompute a map that joined no loop nest. Otherwise it is a kernel of its own."""
    uses = _uses(node, consumers, target)
    room = target.most_operands - (len(node.inputs) - 1)
    if uses is None or any(c.is_ordered or len(c.inputs + c.results) > room for c in consumers):
        return False
    evaluations = _evaluations(node, uses)
    is_large = example_bytes(node.result) > target.cores * target.l2_bytes
    trip = costs.VIA_MEMORY if is_large else costs.VIA_ANOTHER_CORE
    trip = costs.VIA_GPU_MEMORY if isinstance(target, Gpu) else trip
    # Each copy reads each further large input again, which costs a third of a round trip.
    each = instructions(node.bodies) - 1 + max(_large_inputs(node) - 1, 0) * trip / 3
    if isinstance(target, Gpu):
        is_hidden = evaluations >= costs.CACHED_REUSE * len(uses) and each <= costs.GPU_LOAD_SHADOW
        launch = target.cores * target.block_elements * costs.VIA_CACHE  # In all, not per element.
        price = trip + launch / max(hint(node.result.size), 1)
        return is_hidden or (evaluations - 1) * each <= price
    if len(consumers) == 1 and any(_is_shifted(read) for _, read in uses):
        return False  # The stencil stage will fuse it, and sinking was already priced against that.
    is_for_contraction = any(consumer.contractions for consumer in consumers)
    if is_for_contraction and isinstance(node.body, When) and evaluations > 1:
        return False  # Once padded, an image's windows can be read in place.
    return (evaluations - 1) * each <= trip


def _is_too_large_to_keep(node: Map, is_broadcast: bool, target: Target) -> bool:
    """Whether the map, like a causal mask, is far larger than its inputs and than the caches.

    Every use of a stored copy would then come from memory, so some arithmetic is worth repeating.
    """
    size = example_bytes(node.result)
    if size < min(2 * target.cores * target.l2_bytes, costs.HUGE_BYTES) or _large_inputs(node):
        return False
    is_huge = size >= costs.HUGE_BYTES and is_broadcast  # Otherwise compaction may still shrink it.
    return instructions(node.bodies) <= (3 * costs.VIA_MEMORY if is_huge else costs.CHEAP_BODY)


def _has_batch_axes(node: Compute) -> bool:
    own = sum(len(factor.axes) for factor in tiled_factors(node))
    return len(real_axes(node.axes)) > own


def _uses(
    node: Map, consumers: Sequence[Pattern], target: Target
) -> list[tuple[Compute, Read]] | None:
    """Each read of the map, or None if it is too large to copy, if copies might skip an error, or
    if each would have to shuffle its own operands."""
    uses = [
        (reader, read)
        for consumer in consumers
        for reader in consumer.nodes
        for read in reader.reads_of.get(node.result, ())
    ]
    skips_checks = can_raise(node) and not any(_covers(*use) for use in uses)
    if len(uses) > 1 and any(shuffled_axes(read) for _, read in uses):
        return None
    is_small = _complexity(node) <= costs.LARGEST_SUNK_BODY or _only_moves(node, uses, target)
    return uses if is_small and not skips_checks else None


def _only_moves(node: Map, uses: Sequence[tuple[Compute, Read]], target: Target) -> bool:
    """Whether `node` is a long concatenation that one map reads as it is, so that no code grows."""
    match uses:
        case [(Map() as reader, read)] if read.at == point_of(reader.axes):
            is_tree = 4 * executed_instructions(node.bodies) <= instructions(node.bodies)
            return is_tree and len({*node.inputs, *reader.inputs}) <= target.most_operands
    return False


def _evaluations(node: Map, uses: Sequence[tuple[Compute, Read]]) -> float:
    """How many times, on average, the copies would compute each element of the map."""
    total, choosers = 0.0, set[Compute]()
    for reader, read in uses:
        if reader in choosers:
            continue
        if isinstance(reader, Map) and _only_chooses(reader) and _only_chooses(node):
            choosers.add(reader)  # Each of its elements takes just one of its reads.
        loops = reader.inner_axes if in_place_writes([reader]) else reader.loops
        loops = reader.batch + reader.over if isinstance(reader, Sort) else loops
        count: float = example_count(loops)
        for factor in tiled_factors(reader):
            if read.variables.isdisjoint(factor.axes) and read not in walk([factor.value]):
                # Packing evaluates the map once for each block of the other factor.
                blocks = max(-(-factor.length // costs.REPACKED_SIDE), 1)
                count *= blocks / max(example_count(factor.axes), 1)
        if _is_read_once(reader, read):
            count = min(count, hint(node.result.size))
        total += count
    return total / max(hint(node.result.size), 1)


def _only_chooses(node: Map) -> bool:
    """Whether each element is a copy of one that is chosen by position, as in a padding."""
    return all(isinstance(e, When | Read | Const) for e in walk(node.bodies))


def _is_read_once(reader: Compute, read: Read) -> bool:
    """Whether each element is read at most once, like a part of a concatenation.

    The parts must not meet within a short row, where vector code would evaluate both of them.
    """
    moves = [index for index in read.at if not isinstance(index, int)]
    row = max(map(hint, read.tensor.shape[-1:]), default=1)
    is_long = isinstance(reader, Map) and row >= costs.LONG_ROW and not is_unguarded(read)
    return (
        len(moves) == len(read.variables) == len(real_axes(reader.loops))
        and all(any(isinstance(index - v, int) for v in read.variables) for index in moves)
        and (len(read.at) - 1 in ties(reader, read.tensor) or is_long)
    )


def _large_inputs(node: Map) -> int:
    """How many inputs are too large to stay in cache while the map runs."""
    size = hint(node.result.size)
    return sum(hint(tensor.size) * costs.CACHED_REUSE > size for tensor in node.inputs)


def _complexity(node: Map) -> int:
    """The number of subexpressions, and of quotients and minimums in their indices."""
    exprs = walk(node.bodies)
    nested = sum(
        bool(atom.operands) for e in exprs for index in e.indices for atom in nested_atoms(index)
    )
    return len(exprs) + nested


def _is_shifted(read: Read) -> bool:
    """Whether an index is like `i + 1` or a window's `i + k`, rather than a loop or a reshape."""
    for terms in (terms_of(index) for index in read.at if not isinstance(index, int)):
        steps = [abs(step) for atoms, step in terms if len(atoms) < 2]
        if any(not atoms for atoms, _ in terms) or len(set(steps)) < len(steps):
            return True
    return False


def _covers(reader: Compute, read: Read) -> bool:
    """Whether `read` surely reaches every element of its tensor, so that no check is skipped."""
    choices = (expr for expr in walk(reader.expressions) if isinstance(expr, When))
    if read.children or read in walk(choices):
        return False
    count = product(axis.extent for axis in read.variables)
    return count == read.tensor.size and is_injective(read, read.variables)
