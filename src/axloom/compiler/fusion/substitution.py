"""Sinking and recomputation: a map is substituted into its readers where that is cheaper.

    e[i, j] = exp(x[i, j])
    s[i] = sum over j of e[i, j]     =>     s[i] = sum over j of exp(x[i, j])

Each copy does the same arithmetic in the same order, so results keep their bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.compiler.fusion.patterns import Pattern
from axloom.compiler.simplify.canonical import element_at
from axloom.hardware import Gpu, Target
from axloom.ir.axes import is_unguarded, offset, real_axes, ties
from axloom.ir.checks import can_raise
from axloom.ir.contraction import tiled_factors
from axloom.ir.expr import Call, Expr, Read, When, walk
from axloom.ir.graph import Compute, Map, example_count, in_place_writes, joined_origins
from axloom.ir.index import Index, hint, nested_atoms, stride_along, terms_of
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_bytes, instructions

# Bounds the depth of expressions, and the time that one kernel takes to compile.
_LARGEST_BODY = 96
# What storing a value and reading it back costs, in instructions an element.
_THROUGH_CACHE = 2
_THROUGH_MEMORY = 30
_THROUGH_A_TILE = 16  # High, as the copies in neighbouring rows share work once unrolled.
_THROUGH_A_PADDED_TILE = 30
_THROUGH_ANOTHER_CORE = 12
_THROUGH_A_GPUS_MEMORY = 80
# A GPU's thread issues this many instructions while it waits for an element anyway.
_HIDDEN_BY_A_LOAD = 32
# A body of this many instructions costs no more than reading its result from memory.
_CHEAP = 8
# From this many bytes on, the memory saved matters more than a little time.
_HUGE = 32 << 20
# A tensor this much smaller than the loops that read it stays in cache by itself.
_REUSED = 4
# A contraction evaluates a factor once for each block of this many rows of the other.
_BLOCK_SIDE = 256


def substituted(pattern: Pattern, maps: Sequence[Map]) -> Pattern:
    sunk = {node.result: node for node in maps}

    def inline(expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in sunk:
            return element_at(sunk[expr.tensor], expr.at)
        return expr

    rewriter, new = Rewriter(replace=inline), {node: node for node in pattern.nodes}
    for node in pattern.nodes:
        if absorbed := [sunk[tensor] for tensor in node.inputs if tensor in sunk]:
            new[node] = node.rewritten(rewriter, origins=joined_origins([*absorbed, node]))
    return pattern.with_nodes(new)


def keeps_contractions(before: Pattern, after: Pattern) -> bool:
    """A pattern's shared loops were chosen for its contractions, so none may come, go or change."""

    def sides(pattern: Pattern) -> list[object]:
        return [[factor.axes for factor in tiled_factors(node)] for node in pattern.nodes]

    return sides(before) == sides(after)


def beats_a_cached_copy(
    node: Map, consumers: Sequence[Pattern], own_producers: Sequence[Pattern], target: Target
) -> bool:
    """Before any merge: the alternative is a stage in its readers' loop nest."""
    uses = _uses(node, consumers)
    if uses is None:
        return False
    evaluations = _evaluations(node, uses)
    if any(consumer.is_ordered for consumer in consumers) and not _is_cheap(node):
        return False  # A scan or a scatter may run on one thread, an element at a time.
    if node.result.size == 1 and len(consumers) > 1 and not own_producers and _is_cheap(node):
        return True  # Each computes it ahead of its loops, and they stay independent.
    if any(producer.contractions for producer in own_producers):
        # Applied to the contraction's tiles, it costs no traffic at all.
        return evaluations <= 1 and not any(consumer.contractions for consumer in consumers)
    if any(consumer.contractions for consumer in consumers):
        # It may yet share a loop nest with its own producers, which packing would rule out.
        return _is_cast(node.body) or (evaluations <= 1 and not own_producers)
    if evaluations <= 1:
        return True
    if _is_stencil(uses):
        is_padded = not all(is_unguarded(read) for _, read in uses)
        price = _THROUGH_A_PADDED_TILE if is_padded else _THROUGH_A_TILE
        return (evaluations - 1) * instructions(node.bodies) <= price
    if _is_too_large_to_keep(node, evaluations > len(uses), target):
        return True
    streams = _streams(node)
    repeated = instructions(node.bodies) - 1 + 2 * max(streams - 1, 0)
    return (evaluations - 1) * repeated <= _THROUGH_CACHE and streams <= 2


def beats_a_trip_to_memory(
    node: Map, consumers: Sequence[Pattern], own_producers: Sequence[Pattern], target: Target
) -> bool:
    """For a map that joined no loop nest: the alternative is a kernel of its own."""
    uses = _uses(node, consumers)
    if uses is None or any(_exceeds_cap(node, consumer, target) for consumer in consumers):
        return False
    if any(consumer.is_ordered for consumer in consumers):
        return False
    if isinstance(target, Gpu):
        return _beats_a_launch(node, _evaluations(node, uses), len(uses), target)
    if _is_stencil(uses) and len(consumers) == 1:
        return False  # It was priced against a tile with a halo, which is still to come.
    is_for_contraction = any(consumer.contractions for consumer in consumers)
    if is_for_contraction and isinstance(node.body, When) and _evaluations(node, uses) > 1:
        return False  # Once padded, an image's windows can be read in place.
    is_large = example_bytes(node.result) > target.cores * target.l2_bytes
    trip = _THROUGH_MEMORY if is_large else _THROUGH_ANOTHER_CORE
    # Each further stream is read again by each copy, which costs a third of a round trip.
    each = instructions(node.bodies) - 1 + max(_streams(node) - 1, 0) * trip / 3
    return (_evaluations(node, uses) - 1) * each <= trip


def _beats_a_launch(node: Map, evaluations: float, reads: int, target: Gpu) -> bool:
    each = instructions(node.bodies) - 1 + max(_streams(node) - 1, 0) * _THROUGH_A_GPUS_MEMORY / 3
    if evaluations >= _REUSED * reads and each <= _HIDDEN_BY_A_LOAD:
        return True
    launch = target.cores * target.block_elements * _THROUGH_CACHE / max(hint(node.result.size), 1)
    return (evaluations - 1) * each <= _THROUGH_A_GPUS_MEMORY + launch


def _is_cheap(node: Map) -> bool:
    return instructions(node.bodies) <= _CHEAP


def _is_too_large_to_keep(node: Map, is_broadcast: bool, target: Target) -> bool:
    """A mask made from positions is far larger than what it reads. Each use of a stored copy
    would come from memory, and a huge one is worth some arithmetic to do without."""
    size = example_bytes(node.result)
    if size < min(2 * target.cores * target.l2_bytes, _HUGE) or _streams(node):
        return False
    is_huge = size >= _HUGE and is_broadcast  # Otherwise it may yet shrink to a row.
    return instructions(node.bodies) <= (3 * _THROUGH_MEMORY if is_huge else _CHEAP)


def _exceeds_cap(node: Map, consumer: Pattern, target: Target) -> bool:
    operands = len(consumer.inputs) + len(consumer.results) + len(node.inputs) - 1
    return operands > target.most_operands


def _uses(node: Map, consumers: Sequence[Pattern]) -> list[tuple[Compute, Read]] | None:
    """Each read of the map's result, or None if it must not be copied."""
    uses = [
        (reader, read)
        for consumer in consumers
        for reader in consumer.nodes
        for read in reader.reads_of.get(node.result, ())
    ]
    skips_checks = can_raise(node) and not any(_covers(*use) for use in uses)
    return None if skips_checks or _complexity(node) > _LARGEST_BODY else uses


def _evaluations(node: Map, uses: Sequence[tuple[Compute, Read]]) -> float:
    """How often the copies would compute each element."""
    total = 0.0
    for reader, read in uses:
        count = float(
            example_count(reader.inner_axes if in_place_writes([reader]) else reader.loops)
        )
        for factor in tiled_factors(reader):
            if read.variables.isdisjoint(factor.axes) and read not in walk([factor.value]):
                # Packing evaluates it for each block of the other side.
                side = factor.length
                blocks = max(-(-side // _BLOCK_SIDE), 1)
                count *= blocks / max(example_count(factor.axes), 1)
        if _is_read_once(reader, read):
            count = min(count, hint(node.result.size))
        total += count
    return total / max(hint(node.result.size), 1)


def _is_read_once(reader: Compute, read: Read) -> bool:
    """As a part of a concatenation is, if it is not cut within rows: vectors take both sides."""
    moves = [index for index in read.at if not isinstance(index, int)]
    return (
        len(moves) == len(read.variables) == len(real_axes(reader.loops))
        and all(any(isinstance(index - v, int) for v in read.variables) for index in moves)
        and len(read.at) - 1 in ties(reader, read.tensor)
    )


def _streams(node: Map) -> int:
    return sum(hint(tensor.size) * _REUSED > hint(node.result.size) for tensor in node.inputs)


def _complexity(node: Map) -> int:
    exprs = walk(node.bodies)
    nested = sum(
        bool(atom.operands) for e in exprs for index in e.indices for atom in nested_atoms(index)
    )
    return len(exprs) + nested


def _is_stencil(uses: Sequence[tuple[Compute, Read]]) -> bool:
    return any(_is_shifted(index) for _, read in uses for index in read.at)


def _is_shifted(index: Index) -> bool:
    """Whether it is `i + 1` or a window's `i + k`, as opposed to a bare loop or a reshape."""
    steps = [abs(step) for monomial, step in terms_of(index) if len(monomial) < 2]
    has_constant = any(not monomial for monomial, _ in terms_of(index))
    return not isinstance(index, int) and (has_constant or len(set(steps)) < len(steps))


def _is_cast(body: Expr) -> bool:
    return isinstance(body, Call) and body.op == "cast" and isinstance(body.args[0], Read)


def _covers(reader: Compute, read: Read) -> bool:
    """Whether `read` surely reaches every element of its tensor, so that no check is skipped."""
    choices = (expr for expr in walk(reader.expressions) if isinstance(expr, When))
    if read.children or read in walk(choices):
        return False
    steps = {axis: stride_along(offset(read), axis) for axis in read.variables}
    reached: Index = 1
    for axis in sorted(steps, key=lambda axis: abs(hint(steps[axis] or 0))):
        if steps[axis] not in (reached, -reached):
            return False
        reached = reached * axis.extent
    return reached == read.tensor.size
