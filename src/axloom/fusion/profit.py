"""Whether a merge pays. Any acyclic merge is legal: at worst no loop is shared, and one thread
runs the operations one after another."""

from __future__ import annotations

from axloom.fusion.patterns import Kind, Pattern
from axloom.ir.axes import real_axes
from axloom.ir.cost import PARALLEL_WORK, example_bytes, example_work, side_length, tileable_factors
from axloom.ir.graph import Compute, Map, example_count
from axloom.ir.index import hint
from axloom.targets.description import CACHE_LINE, Target

_MOST_OPERANDS = 384
"""CUDA's limit on a kernel's arguments."""
_MOST_OPERATIONS = 40
_THIN = 256
"""A contraction with a side this short moves more in its result than in its factors."""


def objection(merged: Pattern, parts: tuple[Pattern, Pattern], target: Target) -> str | None:
    """Why `parts` should stay apart, or None."""
    if len(merged.nodes) > _MOST_OPERATIONS:
        return f"a kernel holds at most {_MOST_OPERATIONS} tensors"
    if len(merged.inputs) + len(merged.producers) >= _MOST_OPERANDS:
        return f"a kernel takes fewer than {_MOST_OPERANDS} operands"
    light, heavy = sorted(parts, key=_volume)
    is_small = _work(merged) < PARALLEL_WORK
    is_slight = 4 * _volume(light) <= _volume(heavy)
    if is_slight and len(merged.loops) < len(heavy.loops) and not is_small:
        return "the smaller lacks a loop that the larger shares among threads"
    if merged.kind is Kind.CONTRACTION:
        return None if _is_epilogue(merged) else _objection_to_tile(merged, target)
    if is_small or all(len(part.loops) == len(merged.loops) for part in parts):
        return None
    largest = _largest(merged)
    strip = _strip(merged, largest)
    tasks = example_count(merged.shared_axes(largest)) // strip
    if tasks < min(2 * target.cores, _tasks(heavy)):
        return "all of one must finish before the other reads it, which needs every thread"
    if _footprint(merged) * strip > 2 * target.l2_bytes:
        return "the values between them would not stay in cache"
    return None


def _is_epilogue(merged: Pattern) -> bool:
    """One contraction, then maps over the same elements: they apply to its tiles."""
    others = [node for node in merged.nodes if not isinstance(node, Map)]
    return (
        len(others) == 1
        and merged.producers.keys().isdisjoint(others[0].inputs)
        and all(len(real_axes(node.axes)) == len(merged.loops) for node in merged.nodes)
    )


def _objection_to_tile(merged: Pattern, target: Target) -> str | None:
    """Operations can follow each other through a tile of rows, as those of attention do."""
    row_loops = set()
    reread = 0
    for node in merged.nodes:
        factors = tileable_factors(node)
        if factors is None:
            continue
        shared = merged.shared_axes(node)
        rows, columns = sorted(factors, key=lambda factor: shared.isdisjoint(factor.axes))
        if not shared.issuperset(rows.axes) or not shared.isdisjoint(columns.axes):
            return "a contraction needs whole rows and columns of its factors"
        height, width = side_length(rows.axes), side_length(columns.axes)
        depth = example_count(node.inner_axes)
        if min(width, depth) > _THIN or height < target.lanes(node.result.dtype.itemsize):
            return "the contraction is faster when tiled along both its rows and its columns"
        if height < 4 * min(width, depth):
            reread += width * depth * node.result.dtype.itemsize
        row_loops.add(
            frozenset(n for n, loop in enumerate(merged.loops) if loop[node] in rows.axes)
        )
    if len(row_loops) > 1:
        return "the contractions have different rows"
    if reread > target.l2_bytes // 2:
        return "each tile of rows would read the other factors again, from beyond the cache"
    tiles = example_count(merged.shared_axes(merged.nodes[0])) // (target.vector_bytes // 2)
    if tiles < 2 * target.cores and _work(merged) >= PARALLEL_WORK:
        return "too few tiles of rows would be left to share among the threads"
    return None


def _work(pattern: Pattern) -> int:
    return sum(map(example_work, pattern.nodes))


def _volume(pattern: Pattern) -> int:
    """The most elements that one of its operations streams."""
    sizes = (n.result.size if tileable_factors(n) else n.iterations for n in pattern.nodes)
    return max(map(hint, sizes))


def _largest(pattern: Pattern) -> Compute:
    return max(pattern.nodes, key=lambda node: (hint(node.iterations), len(node.axes)))


def _strip(pattern: Pattern, node: Compute) -> int:
    """How many iterations go together, where a shared loop is the one that walks memory."""
    reads = [*node.reads, node.result[node.axes]]
    innermost = max(reads, key=lambda read: example_bytes(read.tensor)).at[-1:]
    columns = example_count(pattern.shared_axes(node).intersection(innermost))
    return max(min(columns, CACHE_LINE), 1)


def _tasks(pattern: Pattern) -> int:
    largest = _largest(pattern)
    return example_count(pattern.shared_axes(largest)) // _strip(pattern, largest)


def _footprint(pattern: Pattern) -> int:
    """The bytes of the largest result that one iteration of the shared loops must keep."""
    read = {tensor for node in pattern.nodes for tensor in node.inputs}
    iterations = max(example_count(pattern.shared_axes(pattern.nodes[0])), 1)
    return max((example_bytes(t) for t in read & pattern.producers.keys()), default=0) // iterations
