"""Whether a merge pays. Any acyclic merge is legal: at worst no loop is shared, and one thread
runs the operations one after another."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from axloom.compiler.fusion.long_reductions import STRIP_BYTES
from axloom.compiler.fusion.mapping import are_siblings, halo_width, has_offsets, tile_length
from axloom.compiler.fusion.patterns import Pattern, connecting
from axloom.costs import PARALLEL_WORK
from axloom.hardware import CACHE_LINE, Gpu, Target
from axloom.ir.axes import is_window, offset, real_axes
from axloom.ir.checks import can_raise
from axloom.ir.contraction import tiled_factors
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Map, Sealed, example_count
from axloom.ir.index import Index, bounds_of, hint, stride_along, variables_of
from axloom.ir.work import example_bytes, example_step, largest_read


# Why two patterns stayed apart, recorded as each merge is refused.
class Reason(enum.Enum):
    """Each value is a sentence about a `producer` of a value and a `reader` of it."""

    FEW_LOOPS = "{producer} and {reader} share too few loops to divide among the threads"
    # Five ways in which one read loses a loop, which a boundary names in its place.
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
    WIDE_WINDOWS = "wide windows share their loads only if {producer} and {reader} stay apart"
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
    def __init__(self) -> None:
        self.recent: dict[tuple[int, int], Reason] = {}
        """By pair of patterns, since the list was last cleared."""
        self._by_read: dict[tuple[Tensor, Tensor | None], Reason] = {}

    def add(self, pair: tuple[int, int], halves: tuple[Pattern, Pattern], reason: Reason) -> None:
        self.recent[pair] = reason
        for tensor in connecting(*halves):
            for reader in halves[1].readers[tensor.storage]:
                self._by_read[_key(tensor, reader)] = reason

    def latest(self, tensor: Tensor, reader: Compute | Sealed) -> Reason | None:
        return self._by_read.get(_key(tensor, reader))


def _key(tensor: Tensor, reader: Compute | Sealed) -> tuple[Tensor, Tensor | None]:
    """A reader is known by its result, which outlasts changes to its expression."""
    return tensor.storage, next(iter(reader.results), None)


_WIDE_WINDOW = 25
_THIN = 256
"""A contraction with a side this short moves more in its result than in its factors."""
_WORK_AN_ELEMENT = 16
"""Instructions that one block of a GPU issues in the time that it takes to stream an element."""


def over_the_cap(halves: Sequence[Pattern], target: Target) -> Reason | None:
    """Every result counts as an operand, since any may yet be needed outside."""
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
    if _is_small(merged) or all(len(half.loops) == len(merged.loops) for half in halves):
        return None
    if isinstance(target, Gpu):
        return None if _fills_blocks(merged, halves, target) else Reason.FEW_LOOPS
    if any(len(half.loops) > len(merged.loops) and _filters(half) for half in halves):
        return Reason.WIDE_WINDOWS
    if _takes_slivers(merged, target) and not any(_takes_slivers(h, target) for h in halves):
        return Reason.SLIVERS
    largest = _largest(merged)
    shared, strip = merged.shared_axes(largest), _strip(merged, largest)
    tasks = example_count(shared) // strip
    keeps_rows = shared == set(real_axes(largest.axes)[: len(shared)]) and tasks >= 4 * target.cores
    if not keeps_rows and (_holds_back(merged, halves) or has_offsets(*halves)):
        return Reason.FEW_LOOPS  # A stencil does better in tiles of rows than in columns.
    if tasks < min(2 * target.cores, _tasks(max(reversed(halves), key=lambda half: half.volume))):
        return Reason.FEW_LOOPS
    return Reason.CACHE if _footprint(merged) * strip > 2 * target.l2_bytes else None


def of_epilogue(merged: Pattern, halves: Sequence[Pattern], target: Target) -> Reason | None:
    """Contractions side by side, then maps over the same elements, which apply to their tiles."""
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
    if any(map(can_raise, halves[0].nodes)):
        return Reason.CHECKED
    return (
        Reason.WIDE_HALO if tile_length(merged, target) < max(3 * halo_width(merged), 2) else None
    )


def of_tile(merged: Pattern, halves: Sequence[Pattern], target: Target) -> Reason | None:
    """Operations can follow each other through a tile of rows, as those of attention do."""
    reason = of_epilogue(merged, halves, target) and _of_rows(merged, target)
    if reason is None and not _is_small(merged) and (has_offsets(*halves) or _pools(merged)):
        return Reason.WINDOWS
    is_chain = all(half.contractions for half in halves)
    if reason is None and not is_chain and _holds_back(merged, halves) and not _is_small(merged):
        return Reason.FEW_LOOPS
    return reason


def _fills_blocks(merged: Pattern, halves: Sequence[Pattern], target: Gpu) -> bool:
    """A GPU's block takes an iteration of the shared loops, so there must be many or little in
    each. Only a reduction is worth that: a map can be computed again by whoever reads it."""
    light, heavy = sorted(halves, key=lambda half: (half.volume, len(half.loops)))
    if len(heavy.loops) > len(merged.loops) and all(isinstance(n, Map) for n in light.nodes):
        return False
    tasks = max(min(_tasks(merged), _strips_of_input(merged)), 1)
    load = max(merged.volume, merged.work // _WORK_AN_ELEMENT) // tasks
    return load <= target.block_elements or 2 * tasks >= target.cores


def _strips_of_input(pattern: Pattern) -> int:
    """`_tasks`, by the strides of the largest input, whose last axis may not be its innermost."""
    reads = [(n, r) for n in pattern.nodes for r in n.reads if r.tensor not in pattern.producers]
    if not reads:
        return _tasks(pattern)
    node, read = max(reads, key=lambda pair: example_bytes(pair[1].tensor))
    shared = pattern.shared_axes(node)
    columns = example_count(axis for axis in shared if stride_along(offset(read), axis) == 1)
    return example_count(shared) // max(min(columns, CACHE_LINE), 1)


def _of_rows(merged: Pattern, target: Target) -> Reason | None:
    row_loops = set()
    reread = 0
    for node in merged.contractions:
        shared, factors = merged.shared_axes(node), tiled_factors(node)
        rows, columns = sorted(factors, key=lambda factor: shared.isdisjoint(factor.axes))
        if not shared.issuperset(rows.axes) or not shared.isdisjoint(columns.axes):
            return Reason.WHOLE_FACTORS
        height, width = rows.length, columns.length
        depth = example_count(node.inner_axes)
        if min(width, depth) > _THIN or height < target.lanes(node.result.dtype.itemsize):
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
    return Reason.FEW_TILES if tiles < 2 * target.cores and merged.work >= PARALLEL_WORK else None


def _pools(pattern: Pattern) -> bool:
    others = (node for node in pattern.nodes if node not in pattern.contractions)
    return any(is_window(i, node) for node in others for read in node.reads for i in read.at)


def _filters(pattern: Pattern) -> bool:
    """Whether it has wide windows, which share their loads only in loops of their own."""
    wide = (node for node in pattern.nodes if example_count(node.inner_axes) >= _WIDE_WINDOW)
    return any(
        is_window(i, node) and _overlaps(i, node) for node in wide for r in node.reads for i in r.at
    )


def _overlaps(index: Index, node: Compute) -> bool:
    """As `i + k` does, and the chunks of `64*i + k` do not."""
    low, high = bounds_of(index)
    return example_count(variables_of(index)) > 2 * hint((high or 0) - (low or 0))


def _is_small(pattern: Pattern) -> bool:
    """One thread would run it anyway. A size that varies may be large next time."""
    is_fixed = all(isinstance(node.iterations, int) for node in pattern.nodes)
    return is_fixed and pattern.work < PARALLEL_WORK


def _holds_back(merged: Pattern, halves: Sequence[Pattern]) -> bool:
    """Whether a slight half would cost the other a loop that it shares among threads."""
    light, heavy = sorted(halves, key=lambda half: half.volume)
    return 4 * light.volume <= heavy.volume and len(merged.loops) < len(heavy.loops)


def _largest(pattern: Pattern) -> Compute:
    return max(pattern.nodes, key=lambda node: (hint(node.iterations), len(node.axes)))


def _strip(pattern: Pattern, node: Compute) -> int:
    """How many iterations go together, where a shared loop is the one that walks memory."""
    reads = [*node.reads, node.result[node.axes]]
    innermost = largest_read(reads).at[-1:]
    columns = example_count(pattern.shared_axes(node).intersection(innermost))
    return max(min(columns, CACHE_LINE), 1)


def _takes_slivers(pattern: Pattern, target: Target) -> bool:
    """Whether an iteration reads a few neighbours from each of more rows than the cache holds."""
    node = _largest(pattern)
    reads = [read for read in node.reads if read.tensor not in pattern.producers]
    if not reads:
        return False
    main, shared = largest_read(reads), pattern.shared_axes(node)
    size = main.dtype.itemsize
    steps = {a: size * example_step(offset(main), a) for a in real_axes(node.loops)}
    span = max((step * hint(a.extent) for a, step in steps.items() if a not in shared), default=0)
    is_thin = any(size < steps.get(axis, 0) < STRIP_BYTES for axis in shared)
    return is_thin and span > target.l2_bytes


def _tasks(pattern: Pattern) -> int:
    largest = _largest(pattern)
    return example_count(pattern.shared_axes(largest)) // _strip(pattern, largest)


def _footprint(pattern: Pattern) -> int:
    """The bytes of the largest result that one iteration of the shared loops must keep."""
    read = {tensor for node in pattern.nodes for tensor in node.inputs}
    iterations = max(example_count(pattern.shared_axes(pattern.nodes[0])), 1)
    return max((example_bytes(t) for t in read & pattern.producers.keys()), default=0) // iterations
