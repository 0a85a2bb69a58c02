"""Chooses which factor of a contraction to pack, and how, by a rough count of cycles."""

from __future__ import annotations

import math
from collections.abc import Sequence

from axloom import costs
from axloom.compiler.contraction.plan import Product, Strategy, instruction_for, register_tile
from axloom.hardware import CACHE_LINE, Target
from axloom.ir.axes import has_windows, is_window, offset
from axloom.ir.contraction import Contraction, Factor
from axloom.ir.expr import Expr, Read, When, example_bytes, lookups_in, reads_in, walk
from axloom.ir.index import Var, hint, stride_along, variables_of
from axloom.ir.kernel import Cluster
from axloom.ir.work import example_step, instructions

_MOST_BANDED_TERMS = 1 << 14
"""A band sums only a few terms in registers, so a longer sum would lose accuracy."""


def choose_strategy(
    contraction: Contraction, cluster: Cluster, target: Target
) -> tuple[Product, Strategy]:
    """Threads divide the columns, so only a factor whose axes the whole cluster shares can pack."""
    choices, shared = [], set(cluster.shared)
    for packed, broadcast in (contraction.factors, contraction.factors[::-1]):
        product = Product(contraction, packed, broadcast)
        if not broadcast.axes:
            return product, Strategy.ONE_ROW
        if panels := panels_of(packed, cluster):
            streams = is_frozen(packed, cluster) and not _stays_in_cache(product, panels, target)
            return product, Strategy.FROZEN if streams else _block_strategy(product)
        if packed.axes and shared.issuperset(packed.axes):
            is_chain = not shared.issuperset(broadcast.axes)
            choices.append((product, Strategy.CHAIN if is_chain else _strategy(product, target)))
    return min(choices, key=lambda choice: _cycles(choice[0], choice[1], cluster, target))


def panels_of(factor: Factor, cluster: Cluster) -> Read | None:
    """The factor's read, if `packing.py` has already put the factor in panels."""
    reads = (read for read in reads_in([factor.value]) if read.tensor in cluster.panels)
    return max(reads, key=lambda read: example_bytes(read.tensor), default=None)


def is_frozen(factor: Factor, cluster: Cluster) -> bool:
    """Whether it was packed before the call. Shared panels are intermediate values instead."""
    panels = panels_of(factor, cluster)
    return panels is not None and panels.tensor.strides is not None


def guarding_variables(value: Expr) -> set[Var]:
    """The loops that decide whether `value` is padding."""
    conditions = (c for expr in walk([value]) if isinstance(expr, When) for c in expr.conditions)
    return {variable for condition in conditions for variable in variables_of(condition)}


def is_contiguous(value: Expr, axes: Sequence[Var]) -> bool:
    """Whether every read in `value` has a stride of 1 along one of `axes`."""
    return all(any(stride_along(offset(r), a) == 1 for a in axes) for r in _data_reads(value))


def _data_reads(value: Expr) -> list[Read]:
    """The reads in `value`, but for those that only give an index or a limit."""
    parts = walk([value])
    found = lookups_in(index for part in parts for index in part.indices)
    indexing = set(reads_in(each.value for each in found))
    return [part for part in parts if isinstance(part, Read) and part not in indexing]


def _strategy(product: Product, target: Target) -> Strategy:
    packed, broadcast, terms = product.packed, product.broadcast, product.contraction.terms
    if not _can_stream(product, target):
        return _block_strategy(product)
    is_fixed = all(isinstance(axis.extent, int) for axis in terms)
    is_shallow = is_fixed and product.contraction.depth <= _MOST_BANDED_TERMS
    rows_are_contiguous = is_contiguous(broadcast.value, terms)
    # Each panel passes over all the rows, which is slow if their terms lie far apart.
    rows_are_near = rows_are_contiguous or 0 < _pitch(broadcast, terms) <= costs.FAR_PITCH
    # A band's few terms follow the packed factor, and would skip about in the rows' windows.
    indices = (index for read in reads_in([broadcast.value]) for index in read.at)
    rows_are_near &= not any(is_window(index, product.contraction.node) for index in indices)
    if is_shallow and rows_are_near and _pitch(packed, terms) >= costs.FAR_PITCH:
        is_repaid = broadcast.length > costs.MOST_ROWS_IN_PLACE
        return Strategy.BAND if is_repaid else Strategy.BAND_IN_PLACE
    return Strategy.STREAMED if rows_are_contiguous else _block_strategy(product)


def _stays_in_cache(product: Product, panels: Read, target: Target) -> bool:
    """Whether frozen panels are few, and the rows so many that they are what comes from memory."""
    is_small = example_bytes(panels.tensor) <= costs.RESIDENT_PANELS_L2 * target.l2_bytes
    is_stored = isinstance(product.broadcast.value, Read)
    return is_small and is_stored and product.broadcast.length > costs.MOST_STREAMED_ROWS


def _block_strategy(product: Product) -> Strategy:
    broadcast, terms = product.broadcast, product.contraction.terms
    is_far = not is_contiguous(broadcast.value, terms) and _pitch(broadcast, terms) > CACHE_LINE
    is_repaid = product.packed.length >= costs.FEWEST_COLUMNS_TO_PACK_ROWS
    is_repaid &= product.contraction.depth > costs.BOTH_PACKED_TERMS  # Fewer lines stay in cache.
    return Strategy.BOTH_PACKED if is_far and is_repaid else Strategy.BLOCK


def _can_stream(product: Product, target: Target) -> bool:
    """Whether the rows are few, and the columns many enough to give each core its own panels."""
    contraction, columns = product.contraction, product.packed.length
    is_stored = all(factor.stored and not factor.stored.children for factor in contraction.factors)
    vectors = columns // target.lanes(contraction.accumulator.itemsize)
    fills_the_cores = vectors >= costs.STREAMED_VECTORS_PER_CORE * target.cores
    has_few_rows = product.broadcast.length <= min(columns, costs.MOST_STREAMED_ROWS)
    return is_stored and fills_the_cores and has_few_rows


def _pitch(factor: Factor, terms: Sequence[Var]) -> int:
    """The bytes from one term to the next, if the factor's own axes are contiguous, or else 0."""
    if not (factor.stored and factor.has_contiguous_axis):
        return 0
    steps = (hint(stride_along(offset(factor.stored), term) or 0) for term in terms)
    return min(steps) * factor.storage.itemsize


def _cycles(product: Product, strategy: Strategy, cluster: Cluster, target: Target) -> float:
    """The time of one batch element on one core. The number of cores does not change which factor
    is cheaper to pack, since panels that many threads need are packed once and shared."""
    contraction, broadcast = product.contraction, product.broadcast.value
    columns, rows, depth = product.packed.length, product.broadcast.length, contraction.depth
    output, lanes = cluster.outputs[-1], target.lanes(contraction.accumulator.itemsize)
    written = next((output[node.axes] for node in cluster.nodes if output in node.results), None)

    # A panel ends where the result stops being contiguous, as it does after each image.
    vectors: float = math.ceil(columns / lanes)
    if written and 1 < (run := _run_length(written, product.packed.axes)) < columns:
        width = register_tile(contraction, run, target).width
        vectors = columns / run * math.ceil(run / width) * width / lanes
    multiplying = vectors * rows * depth / instruction_for(contraction, target).per_cycle
    cycles = multiplying + packing_cycles(product, strategy, target) * columns * depth

    is_strided = not is_contiguous(broadcast, contraction.node.over)
    if not isinstance(broadcast, Read):  # The rows are computed again for each block of columns.
        staging = costs.STAGE_STRIDED_CYCLES if is_strided else costs.STAGE_CYCLES
        staging = costs.STAGE_PADDED_CYCLES if guarding_variables(broadcast) else staging
        repeats = math.ceil(columns / costs.MOST_PACKED_COLUMNS) - 1
        cycles += (staging + repeats * instructions([broadcast]) / lanes) * rows * depth
    elif _pitch(product.broadcast, contraction.terms) > costs.FAR_PITCH:
        cycles += multiplying * costs.STRIDED_ROWS_SLOWDOWN + costs.FAR_ROWS_CYCLES * rows * depth
    elif is_strided:
        cycles += multiplying * costs.STRIDED_ROWS_SLOWDOWN
    if written and not is_contiguous(written, product.packed.axes):
        cycles += costs.PACK_TRANSPOSED_CYCLES * rows * columns
    return cycles


def packing_cycles(product: Product, strategy: Strategy, target: Target) -> float:
    """The time to pack one element."""
    contraction, packed = product.contraction, product.packed
    # A decoding's small tables, such as scales, are read once for many terms.
    reads = [packed.stored] if packed.stored else _data_reads(packed.value)
    strided = [read for read in reads if not is_contiguous(read, packed.axes)]
    cycles = costs.PACK_TRANSPOSED_CYCLES if strided else costs.PACK_CYCLES
    if any(_run_length(r, contraction.node.over) < costs.SHORTEST_TRANSPOSED_RUN for r in strided):
        cycles = costs.PACK_GATHERED_CYCLES
    itemsize = contraction.accumulator.itemsize
    # A vector that spans several short runs, as of a group's channels under each tap, is gathered.
    runs = (_run_length(read, packed.axes) for read in reads_in([packed.value]))
    shortest = min(packed.length, 2 * target.lanes(itemsize))
    if not strided and has_windows(contraction.node) and any(1 < run < shortest for run in runs):
        cycles = costs.PACK_GATHERED_CYCLES
    if strategy.streams and not any(is_window(i, contraction.node) for r in strided for i in r.at):
        return cycles * (costs.STREAMED_PACKING_LANES / target.lanes(itemsize))
    outgrows_cache = packed.length * contraction.depth * itemsize > target.l2_bytes
    return cycles + costs.PACK_FROM_MEMORY_CYCLES if outgrows_cache else cycles


def _run_length(read: Read, loops: Sequence[Var]) -> int:
    """How many adjacent elements `loops` walk through, as a filter's channels and taps do."""
    at, length = offset(read), 1
    for axis in sorted(loops, key=lambda axis: example_step(at, axis)):
        length *= hint(axis.extent) if stride_along(at, axis) == length else 1
    return length
