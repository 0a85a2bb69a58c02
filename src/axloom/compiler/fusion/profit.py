"""The cost model of merging: whether two patterns are likely to be faster in one loop nest.

Nothing here decides what is legal. Any merge without a cycle is legal: at worst no loop is shared,
and one thread runs the operations one after another.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence

from axloom import costs
from axloom.compiler.fusion.mapping import (
    are_siblings,
    halo_width,
    has_offsets,
    mixes_members,
    tile_length,
)
from axloom.compiler.fusion.patterns import Pattern, connecting
from axloom.compiler.fusion.terms import fewest_tasks
from axloom.hardware import CACHE_LINE, Gpu, Target
from axloom.ir.axes import has_windows, is_window, offset, real_axes, shuffled_axes
from axloom.ir.checks import can_raise
from axloom.ir.contraction import Factor, is_in_panels, tiled_factors
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.graph import Compute, Map, Node, example_count
from axloom.ir.index import Index, bounds_of, hint, product, stride_along, variables_of
from axloom.ir.work import example_step, largest_read


class Reason(enum.Enum):
    """Why two patterns stayed apart. Each value is the sentence that `explain` shows."""

    FEW_LOOPS = "{producer} and {reader} share too few loops to divide among the threads"
    # `records.py` refines FEW_LOOPS into one of the next five, for a particular read.
    PARTIALS = "the partial results of {producer} are too many for one thread to combine"
    ACROSS = "{reader} combines elements of {producer} that different threads compute"
    MUST_FINISH = "{producer} must finish before {reader} reads it"
    OTHER_POSITIONS = "{reader} reads {producer} at positions that other threads compute"
    REUSED = "{reader} reads each element of {producer} many times, so it is computed once, ahead"

    CACHE = "what {reader} needs of {producer} at a time would not stay in cache"
    SLIVERS = "fused, {producer} and {reader} would read a sliver of each row at a time"
    CYCLE = "another kernel must run after {producer} and before {reader}"
    OPERATIONS = "the loop nest for {producer} and {reader} would hold too many operations"
    OPERANDS = "the kernel for {producer} and {reader} would take too many operands"
    WHOLE_FACTORS = "{contraction} needs whole rows and columns of its factors"
    LARGE_CONTRACTION = "{contraction} is faster alone, tiled along both its rows and its columns"
    WINDOWS = "{reader} reads {producer} through windows, which cross the tiles of {contraction}"
    TRANSPOSED_WINDOWS = "fused, {contraction} would have to transpose every window of its image"
    WIDE_WINDOWS = "wide windows share their loads only if {producer} and {reader} stay apart"
    SHUFFLES = "{reader} mixes neighbours in a row, which the tiles of {contraction} hold apart"
    DIFFERENT_ROWS = "the contractions around {producer} and {reader} have different rows"
    REREAD = "fused, each tile of {contraction} would read a whole factor again, past the cache"
    FEW_TILES = "too few tiles of rows of {contraction} would be left to share among the threads"
    WIDE_HALO = "tiles of {reader} would compute too much of {producer} twice"
    CHECKED = "all of {producer} must be computed, since any element may raise an error"
    BARRIER = "axloom.barrier stands between {producer} and {reader}"
    ORDERED = "{ordered} makes its updates in order, in a loop nest of its own"
    PART = "{ordered} writes to part of an argument, in a loop nest of its own"
    SCHEDULED = "{scheduled} has a schedule, and so a loop nest, of its own"
    BEFORE_SCHEDULED = "{producer} updates an argument, which waits for every scheduled kernel"
    OLD_VALUE = "{producer} updates an argument whose old values are still needed, so it is copied"
    MAY_FAIL = "{producer} updates an argument, which waits until nothing else can raise an error"
    LAYOUT = "{producer} updates an argument that is not row-major, so it is copied"
    DISABLED = "fusion is disabled"


class Refusals:
    """The merges that were refused, and why."""

    def __init__(self) -> None:
        self.recent: dict[tuple[int, int], Reason] = {}
        """Those of the current stage, by pair of patterns."""
        self._by_read: dict[tuple[Tensor, Tensor | None], Reason] = {}

    def add(self, pair: tuple[int, int], halves: tuple[Pattern, Pattern], reason: Reason) -> None:
        self.recent[pair] = reason
        for tensor in connecting(*halves):
            for reader in halves[1].readers[tensor.storage]:
                self._by_read[_key(tensor, reader)] = reason

    def latest(self, tensor: Tensor, reader: Node) -> Reason | None:
        return self._by_read.get(_key(tensor, reader))


def _key(tensor: Tensor, reader: Node) -> tuple[Tensor, Tensor | None]:
    """Identifies a reader by its result, which stays the same when the node is rewritten."""
    return tensor.storage, next(iter(reader.results), None)


# Each rule takes the two patterns as `halves`, and gives a reason to keep them apart, or None.


def over_the_cap(halves: Sequence[Pattern], target: Target) -> Reason | None:
    """The target's size limits. Every result counts as an operand, since it may be read outside."""
    if sum(len(half.nodes) for half in halves) > target.most_operations:
        return Reason.OPERATIONS
    if sum(half.instructions for half in halves) > target.most_instructions:
        return Reason.OPERATIONS
    if max(len(half.inputs) for half in halves) > target.most_operands:
        return Reason.OPERANDS
    operands = {tensor for half in halves for tensor in (*half.inputs, *half.results)}
    return Reason.OPERANDS if len(operands) > target.most_operands else None


def of_shared_loops(merged: Pattern, halves: Sequence[Pattern], target: Target) -> Reason | None:
    """Maps and reductions must keep enough loops for the threads, and their rows in cache."""
    is_wide = not isinstance(target, Gpu) and any(map(_has_wide_windows, halves))
    if is_wide and not _is_small(merged) and any(map(_transposes, merged.nodes)):
        return Reason.WIDE_WINDOWS
    if _is_small(merged) or all(len(half.loops) == len(merged.loops) for half in halves):
        return None
    if isinstance(target, Gpu):
        return None if _fills_blocks(merged, halves, target) else Reason.FEW_LOOPS
    if len(halves[0].loops) > len(merged.loops) and _has_wide_windows(halves[0]):
        return Reason.WIDE_WINDOWS
    if _reads_thin_columns(merged, target) and not any(
        _reads_thin_columns(h, target) for h in halves
    ):
        return Reason.SLIVERS
    largest = _largest(merged)
    shared, strip = merged.shared_axes(largest), _strip(merged, largest)
    tasks = example_count(shared) // strip
    fewest = fewest_tasks(merged.nodes, target)
    keeps_rows = shared == set(real_axes(largest.axes)[: len(shared)]) and tasks >= 2 * fewest
    if not keeps_rows and (_loses_a_loop(merged, halves) or has_offsets(*halves)):
        return Reason.FEW_LOOPS  # A stencil does better in tiles of rows than in columns.
    if tasks < min(fewest, _tasks(max(reversed(halves), key=lambda half: half.volume))):
        return Reason.FEW_LOOPS
    return Reason.CACHE if _footprint(merged) * strip > 2 * target.l2_bytes else None


def of_epilogue(merged: Pattern, halves: Sequence[Pattern], target: Target) -> Reason | None:
    """Allows independent contractions, then maps over the same elements, applied to each tile."""
    if _mixes_a_small_batch(merged, target):
        return None
    fits = all(
        len(real_axes(node.axes)) == len(merged.loops)
        and (
            merged.producers.keys().isdisjoint(node.inputs)
            if node in merged.contractions
            else isinstance(node, Map)
        )
        for node in merged.nodes
    )
    return None if fits and are_siblings(merged) else Reason.WHOLE_FACTORS


def of_halo(merged: Pattern, halves: Sequence[Pattern], target: Target) -> Reason | None:
    """A tile must be much longer than its halo, and must not skip elements that may raise."""
    if any(map(can_raise, halves[0].nodes)):
        return Reason.CHECKED
    shortest = max(3 * halo_width(merged), 2)
    return Reason.WIDE_HALO if tile_length(merged, target) < shortest else None


def of_tile(merged: Pattern, halves: Sequence[Pattern], target: Target) -> Reason | None:
    """Allows operations that run one after another on each tile of rows, as in attention."""
    reason = of_epilogue(merged, halves, target) and _of_rows(merged, target)
    if reason is None and not _is_small(merged) and (has_offsets(*halves) or _has_pooling(merged)):
        return Reason.WINDOWS
    is_chain = all(half.contractions for half in halves)
    if reason is None and not is_chain and _loses_a_loop(merged, halves) and not _is_small(merged):
        return Reason.FEW_LOOPS
    return reason


def _mixes_a_small_batch(merged: Pattern, target: Target) -> bool:
    """Whether maps combine the few members of a batched contraction, whose result would not stay
    in cache. Each task can then compute its block of every member."""
    first, *others = merged.nodes
    if merged.contractions != (first,) or isinstance(target, Gpu):
        return False
    own = (product(a.extent for a in set(n.axes) - merged.shared_axes(n)) for n in merged.nodes)
    stored = (factor.stored for factor in tiled_factors(first))
    reread = [target.l2_bytes // 2, *(example_bytes(read.tensor) for read in stored if read)]
    return (
        all(merged.shared_axes(first).issuperset(f.axes) for f in tiled_factors(first))
        and all(isinstance(node, Map) for node in others)
        and all(isinstance(count, int) and count <= costs.MOST_MIXED_MEMBERS for count in own)
        and example_bytes(first.result) > costs.MIXED_RESULT_RATIO * max(reread)
    )


def _fills_blocks(merged: Pattern, halves: Sequence[Pattern], target: Gpu) -> bool:
    """A GPU runs each iteration of the shared loops on one block, so they must be many or small.

    Losing a loop is worthwhile only for a reduction, since a map can be recomputed by its readers.
    """
    light, heavy = sorted(halves, key=lambda half: (half.volume, len(half.loops)))
    if len(heavy.loops) > len(merged.loops) and all(isinstance(n, Map) for n in light.nodes):
        return False
    tasks = max(min(_tasks(merged), _strips_of_input(merged)), 1)
    load = max(merged.volume, merged.work // costs.GPU_WORK_PER_ELEMENT) // tasks
    return load <= target.block_elements or 2 * tasks >= target.cores


def _strips_of_input(pattern: Pattern) -> int:
    """Like `_tasks`, but by the largest input's strides, as its last axis may not be contiguous."""
    reads = [(n, r) for n in pattern.nodes for r in n.reads if r.tensor not in pattern.producers]
    if not reads:
        return _tasks(pattern)
    node, read = max(reads, key=lambda pair: example_bytes(pair[1].tensor))
    shared = pattern.shared_axes(node)
    columns = example_count(axis for axis in shared if stride_along(offset(read), axis) == 1)
    return example_count(shared) // max(min(columns, CACHE_LINE), 1)


def _of_rows(merged: Pattern, target: Target) -> Reason | None:
    """The contractions must be thin, share their rows, and keep their other factors in cache."""
    if any(shuffled_axes(read) for node in merged.nodes for read in node.reads):
        return Reason.SHUFFLES
    row_loops = set()
    reread = 0
    for node in merged.contractions:
        shared, factors = merged.shared_axes(node), tiled_factors(node)
        rows, columns = sorted(factors, key=lambda factor: shared.isdisjoint(factor.axes))
        if not shared.issuperset(rows.axes) or not shared.isdisjoint(columns.axes):
            return Reason.WHOLE_FACTORS
        if any(mixes_members(reader, node) for reader in merged.nodes):
            return Reason.WHOLE_FACTORS
        if _has_strided_windows(node, rows):
            return Reason.TRANSPOSED_WINDOWS
        if is_in_panels(node):  # A chain would need a second, unpacked copy of the weight.
            return Reason.LARGE_CONTRACTION
        height, width = rows.length, columns.length
        depth = example_count(node.inner_axes)
        if node.result.dtype is DType.INT32:  # Its words would have to be transposed.
            return Reason.LARGE_CONTRACTION
        if min(width, depth) > costs.THIN_SIDE or height < target.lanes(node.result.dtype.itemsize):
            return Reason.LARGE_CONTRACTION
        if len(merged.contractions) == 1 and _transposes_for_little(merged, rows, width):
            return Reason.LARGE_CONTRACTION
        if height < 4 * min(width, depth):
            reread += width * depth * node.result.dtype.itemsize
        row_loops.add(
            frozenset(n for n, loop in enumerate(merged.loops) if loop[node] in rows.axes)
        )
    if len(row_loops) > 1:
        return Reason.DIFFERENT_ROWS
    if reread > target.l2_bytes // 2:
        return Reason.REREAD
    tiles = example_count(merged.shared_axes(merged.nodes[0])) // (target.vector_bytes // 2)
    return (
        Reason.FEW_TILES
        if tiles < 2 * target.cores and merged.work >= costs.PARALLEL_WORK
        else None
    )


def _transposes_for_little(merged: Pattern, rows: Factor, width: int) -> bool:
    """Whether a lone contraction would transpose its rows, such as a convolution's weights, only
    to pool a far smaller result, or for maps that read along the other axes."""
    (node,) = merged.contractions
    if rows.has_contiguous_axis or not merged.producers.keys().isdisjoint(node.inputs):
        return False
    if all(isinstance(other, Map) for other in merged.nodes if other is not node):
        return node.axes[-1] in rows.axes
    is_deep = example_count(node.inner_axes) >= costs.PARTIALS_RATIO * width
    return is_deep and width >= costs.FEWEST_DEEP_COLUMNS


def _has_strided_windows(node: Compute, rows: Factor) -> bool:
    """Whether the rows are windows of a channels-last image. Packing transposes each of them."""
    read = rows.stored
    return bool(read and any(is_window(i, node) for i in read.at)) and not rows.has_contiguous_axis


def _has_pooling(pattern: Pattern) -> bool:
    return any(has_windows(node) for node in pattern.nodes if node not in pattern.contractions)


def _has_wide_windows(pattern: Pattern) -> bool:
    """Wide, overlapping windows reuse their neighbours' loads, unless a transpose or a reader's
    rows set the loops. A padding may go before them."""
    wide = (node for node in pattern.nodes if example_count(node.inner_axes) >= costs.WIDE_WINDOW)
    return any(
        is_window(i, node) and _overlaps(i, node) for node in wide for r in node.reads for i in r.at
    )


def _transposes(node: Compute) -> bool:
    """Whether `node` is a map whose largest operand is contiguous along another axis than it."""
    if not (isinstance(node, Map) and node.reads):
        return False
    read, written = offset(largest_read(node.reads)), offset(node.result[node.axes])
    return any(example_step(written, a) == 1 < example_step(read, a) for a in real_axes(node.axes))


def _overlaps(index: Index, node: Compute) -> bool:
    """Whether neighbouring windows overlap, as in `i + k` but not in the chunks of `64*i + k`."""
    low, high = bounds_of(index)
    return example_count(variables_of(index)) > 2 * hint((high or 0) - (low or 0))


def _is_small(pattern: Pattern) -> bool:
    """Whether one thread would run it anyway. A symbolic size may be large in another call."""
    is_fixed = all(isinstance(node.iterations, int) for node in pattern.nodes)
    return is_fixed and pattern.work < costs.PARALLEL_WORK


def _loses_a_loop(merged: Pattern, halves: Sequence[Pattern]) -> bool:
    """Whether the much smaller half would cost the larger one of its parallel loops."""
    light, heavy = sorted(halves, key=lambda half: half.volume)
    return 4 * light.volume <= heavy.volume and len(merged.loops) < len(heavy.loops)


def _largest(pattern: Pattern) -> Compute:
    return max(pattern.nodes, key=lambda node: (hint(node.iterations), len(node.axes)))


def _strip(pattern: Pattern, node: Compute) -> int:
    """How many iterations form one task: several, if a shared loop is contiguous in memory."""
    reads = [*node.reads, node.result[node.axes]]
    at = offset(largest_read(reads))
    columns = example_count(a for a in pattern.shared_axes(node) if stride_along(at, a) == 1)
    return max(min(columns, CACHE_LINE), 1)


def _reads_thin_columns(pattern: Pattern, target: Target) -> bool:
    """Whether an iteration reads a few neighbours from each of more rows than the cache holds,
    or from each of so many rows that the idle lanes and shared cache lines add up."""
    node = _largest(pattern)
    reads = [read for read in node.reads if read.tensor not in pattern.producers]
    if not reads:
        return False
    main, shared = largest_read(reads), pattern.shared_axes(node)
    size = main.dtype.itemsize
    steps = {a: size * example_step(offset(main), a) for a in real_axes(node.loops)}
    span = max((step * hint(a.extent) for a, step in steps.items() if a not in shared), default=0)
    is_thin = any(size < steps.get(axis, 0) < costs.STRIP_BYTES for axis in shared)
    run = min((steps[axis] for axis in shared if steps.get(axis)), default=size)
    rows = example_count(a for a, step in steps.items() if a not in shared and step > run)
    has_slivers = size < run < costs.STRIP_BYTES and rows >= costs.FEWEST_SLIVERS
    return has_slivers or (is_thin and span > target.l2_bytes)


def _tasks(pattern: Pattern) -> int:
    largest = _largest(pattern)
    return example_count(pattern.shared_axes(largest)) // _strip(pattern, largest)


def _footprint(pattern: Pattern) -> int:
    """The bytes of the largest result that one iteration of the shared loops must keep."""
    read = {tensor for node in pattern.nodes for tensor in node.inputs}
    iterations = max(example_count(pattern.shared_axes(pattern.nodes[0])), 1)
    return max((example_bytes(t) for t in read & pattern.producers.keys()), default=0) // iterations
