"""Plans a cluster of contractions: which loops to merge, and the sizes of tiles and tasks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

from axloom import costs
from axloom.compiler.contraction.plan import (
    ContractionPlan,
    Product,
    Strategy,
    TaskShape,
    Tile,
    frozen_tile,
    instruction_for,
    register_tile,
)
from axloom.compiler.contraction.strategies import (
    choose_strategy,
    is_contiguous,
    is_frozen,
    panels_of,
)
from axloom.compiler.schedule.automatic.accesses import (
    argument_offsets,
    best_lane,
    coalesce,
    merge_everywhere,
)
from axloom.compiler.schedule.automatic.limits import masked_loops
from axloom.compiler.schedule.axes import Merged, Outer, lineage, roots
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import cache_write
from axloom.hardware import Target
from axloom.ir.axes import walks_as_one
from axloom.ir.contraction import Contraction, Factor, side_length, tiled_contraction
from axloom.ir.expr import Read, example_bytes
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint, stride_along, variables_of
from axloom.ir.kernel import Cluster

_ACCUMULATED_BYTES = 2048
"""The most terms that one accumulator sums, times their itemsize. Twice as many were a little
faster on thin panels, but let a sum of equal terms drift past the documented bound."""


def plan_contractions(cluster: Cluster, target: Target) -> ContractionPlan:
    """The plan for a cluster with at least one tiled contraction.

    The whole cluster matters, since its other operations decide which loops can merge and how the
    result is written. Merges are tried on a private schedule, so nothing outside changes.
    """
    draft = Schedule(cluster)
    found = {stage: each for stage in draft.stages if (each := tiled_contraction(stage.node))}
    stage, contraction = next(iter(found.items()))
    first, strategy = choose_strategy(contraction, cluster, target)
    products = tuple(oriented_like(first, each) for each in found.values())
    columns = _merge_columns(draft, stage, products)

    # A narrow panel wastes less of a symbolic length, and is quicker to fetch and to pack. But
    # each panel reads all the rows again.
    has_few_rows = strategy.streams and first.broadcast.length < costs.NARROW_PANEL_ROWS
    widest = 2 if has_few_rows or not isinstance(columns.extent, int) else 4
    tile = register_tile(contraction, side_length([columns]), target, widest)
    if is_frozen(first.packed, cluster):
        tile = frozen_tile(first, target)
    depth = {
        Strategy.BAND: costs.BAND_TERMS,
        Strategy.BAND_IN_PLACE: costs.BAND_IN_PLACE_TERMS,
        Strategy.BOTH_PACKED: costs.BOTH_PACKED_TERMS,
    }.get(strategy, _most_terms(contraction))

    if strategy in (Strategy.CHAIN, Strategy.ONE_ROW):
        task, loops = None, [a for a in draft.shared if a is not columns]
        loops.append(Outer(columns, tile.width))
    else:
        members = example_count(set(contraction.node.axes).difference(cluster.shared))
        sizes = _TaskSizes(strategy, products, tile, depth, members, target)
        task, loops = _divide(draft, list(found), columns, sizes)
    made = (a for each in draft.stages for loop in each.loops for a in reversed(lineage(loop)))
    merges = tuple(dict.fromkeys(axis for axis in made if isinstance(axis, Merged)))
    instruction = instruction_for(contraction, target)
    return ContractionPlan(
        strategy, products, instruction, tile, depth, merges, columns, task, tuple(loops)
    )


def _most_terms(contraction: Contraction) -> int:
    dtype = contraction.accumulator
    return (_ACCUMULATED_BYTES if dtype.is_float else costs.INTEGER_BLOCK_BYTES) // dtype.itemsize


def loops_of(stage: Stage, axes: Sequence[Var]) -> list[Var]:
    """The stage's loops that are made from `axes`, in the order of `axes`."""
    loops = [loop for loop in stage.loops if roots(loop)[0] in axes]
    return sorted(loops, key=lambda loop: axes.index(roots(loop)[0]))


def oriented_like(first: Product, contraction: Contraction) -> Product:
    left, right = contraction.factors
    is_swapped = set(left.axes).isdisjoint(first.packed.axes)
    return Product(contraction, right, left) if is_swapped else Product(contraction, left, right)


def _merge_columns(draft: Schedule, stage: Stage, products: Sequence[Product]) -> Var:
    """The loop that panels are cut from. It takes in as many of the packed factor's axes as leave
    the epilogue's large tensors contiguous."""
    sides = [factor.axes for each in products for factor in each.contraction.factors]
    packed = products[0].packed
    if panels := panels_of(packed, draft.cluster):  # Its indices say which axes were merged.
        node = products[0].contraction.node
        members = panels.variables.intersection(node.axes).difference(draft.cluster.shared)
        panel, lane = panels.at[-2 - len(node.over) - len(members)], panels.at[-1]
        merged = [a for a in packed.axes if a in variables_of(panel) | variables_of(lane)]
        coalesce(draft, [*sides, merged])
        return reduce(partial(merge_everywhere, draft), loops_of(stage, merged))
    coalesce(draft, sides)
    # Where heads share their keys, a panel of few positions and all their heads skips the most.
    masked = masked_loops(draft) if len(products) > 1 else set()
    *outer_axes, columns = sorted(loops_of(stage, packed.axes), key=lambda a: a not in masked)
    small = max(map(example_bytes, draft.cluster.outputs)) // costs.GATHERED_EPILOGUE_SHARE
    for outer in reversed(outer_axes):
        contiguous = (
            at
            for other in draft.stages
            for access, at in argument_offsets(draft, other).items()
            if not (tiled_contraction(other.node) and access in other.node.reads)
            if example_bytes(access.tensor) > small and stride_along(at, columns) == 1
        )
        if not all(walks_as_one(at, outer, columns) for at in contiguous):
            break
        if _would_gather_bytes(draft, stage, packed, outer, columns):
            break
        columns = merge_everywhere(draft, outer, columns)
    return columns


def _would_gather_bytes(
    draft: Schedule, stage: Stage, packed: Factor, outer: Var, columns: Var
) -> bool:
    """Whether a panel would span separate runs of narrow elements, each long enough by itself."""
    if not packed.stored or packed.storage.itemsize >= 4:
        return False
    at, is_long = (
        draft.offset(stage, packed.stored),
        hint(columns.extent) >= costs.SHORTEST_NARROW_RUN,
    )
    return is_long and stride_along(at, columns) == 1 and not walks_as_one(at, outer, columns)


def _merge_rows(draft: Schedule, loops: Sequence[Var], epilogue: Sequence[Stage]) -> None:
    """Let a tile continue from one short line of an image into the next."""
    *outer_axes, rows = loops
    for outer in reversed(outer_axes):
        offsets = (at for other in epilogue for at in argument_offsets(draft, other).values())
        is_long = hint(rows.extent) >= costs.UNMERGED_ROWS
        is_short = isinstance(rows.extent, int) and rows.extent < costs.SMALLEST_TILED[0]
        if is_long or not (is_short or all(walks_as_one(at, outer, rows) for at in offsets)):
            break
        rows = merge_everywhere(draft, outer, rows)


def _divide(
    draft: Schedule, siblings: Sequence[Stage], columns: Var, sizes: _TaskSizes
) -> tuple[TaskShape, list[Var]]:
    """Divide the result into blocks of rows and columns. Returns the loops over blocks too."""
    for stage in siblings:
        if not draft.consumers(stage):
            cache_write(draft, stage)
    epilogue = [other for other in draft.stages if other not in siblings]
    stage, first = siblings[0], sizes.products[0]
    value = first.broadcast.value
    if isinstance(value, Read) or is_contiguous(value, first.contraction.terms):
        # An epilogue that combines the members of a batch does enough to repay a division a row.
        even = epilogue if sizes.members == 1 else []
        _merge_rows(draft, loops_of(stage, first.broadcast.axes), even)
    *outer_rows, rows = loops_of(stage, first.broadcast.axes)
    *outer_columns, _ = loops_of(stage, first.packed.axes)
    batch = [a for a in draft.shared if a not in (columns, rows, *outer_columns, *outer_rows)]
    _, along = best_lane(draft, epilogue[-1], (rows, columns), sizes.target)
    unit = math.lcm(sizes.tile.rows, sizes.lanes) if along is rows else sizes.tile.rows
    batches = example_count([*batch, *outer_columns, *outer_rows])
    width = sizes.width(side_length([columns]), batches)
    is_copied = sizes.strategy is not Strategy.BLOCK or not isinstance(first.broadcast.value, Read)
    if panels_of(first.packed, draft.cluster) and not is_copied:
        # No task copies anything, so narrower blocks cost little, and give every core some work.
        panels = example_count([Outer(columns, sizes.tile.width)])
        most = panels * batches * example_count([Outer(rows, unit)]) // sizes.tasks
        width = min(width, sizes.tile.width * max(most, 1))
    of_columns = [*outer_columns, Outer(columns, width)]
    height = sizes.height(side_length([rows]), unit, batches * example_count(of_columns[-1:]))
    of_rows = [*outer_rows, Outer(rows, height)]
    # A thread reuses what it has packed for every block of rows. Frozen panels need no such care.
    loops = of_rows + of_columns if is_frozen(first.packed, draft.cluster) else of_columns + of_rows
    return TaskShape(rows, height, width, rows if along is rows else columns), batch + loops


class _TaskSizes:
    """The height and width of a task, from the target's caches and cores."""

    def __init__(
        self,
        strategy: Strategy,
        products: Sequence[Product],
        tile: Tile,
        depth: int,
        members: int,
        target: Target,
    ) -> None:
        """Each task computes its block of this many `members` of a batch."""
        self.members = members
        self.strategy, self.products, self.tile, self.target = strategy, products, tile, target
        contraction = products[0].contraction
        self._itemsize, self._terms = contraction.accumulator.itemsize, contraction.depth
        self._terms_at_once, self.lanes = min(self._terms, depth), target.lanes(self._itemsize)
        self.tasks = costs.CONTRACTION_TASKS_PER_CORE * target.cores

    def width(self, columns: int, batches: int) -> int:
        width, target = self.tile.width, self.target
        if self.strategy.is_banded:
            is_packed = self.strategy is Strategy.BAND
            longest = costs.BAND_BYTES if is_packed else costs.BAND_IN_PLACE_BYTES
            bands = math.ceil(columns / (longest // self._itemsize))
            if bands * batches < self.tasks:  # Give every core the same number of bands.
                step = target.cores // math.gcd(target.cores, batches)
                bands = step * math.ceil(bands / step)
            return width * math.ceil(columns / (bands * width))
        if self.strategy.streams:
            return width
        # One block of terms, of every factor that the siblings pack, fills half the L2 cache.
        copies = self.members * len({each.packed.value for each in self.products})
        fitting = target.l2_bytes // 2 // (copies * self._terms_at_once * width * self._itemsize)
        longest = costs.MOST_PACKED_COLUMNS * (2 if self.strategy is Strategy.BOTH_PACKED else 1)
        panels, most = max(math.ceil(columns / width), 1), max(min(fitting, longest // width), 1)
        return width * math.ceil(panels / math.ceil(panels / most))

    def height(self, rows: int, unit: int, other_tasks: int) -> int:
        """A multiple of `unit`. There are `other_tasks` for each block of rows."""
        if self.strategy.is_banded:
            return unit * math.ceil(rows / unit)
        if self.members > 1:
            row_bytes = self.members * (self._terms + self.tile.width) * self._itemsize
            fitting = max(self.target.l2_bytes // 2 // row_bytes, costs.FEWEST_MIXED_ROWS)
            blocks = max(math.ceil(rows / fitting), math.ceil(self.tasks / max(other_tasks, 1)))
            return unit * math.ceil(rows / (blocks * unit))
        if not self.strategy.streams:
            wanted = min(costs.BLOCK_ROWS, rows * other_tasks // self.tasks)
            if self.strategy is Strategy.BOTH_PACKED:  # Each task packs the panels again.
                fewest = max(rows / costs.BOTH_PACKED_ROWS, self.tasks / max(other_tasks, 1))
                return unit * math.ceil(rows / (math.ceil(fewest) * unit))
            return unit * max(wanted // unit, 1)
        cached = self.target.l2_bytes // costs.STREAMED_ROWS_L2_SHARE
        fewest, most = costs.STREAMED_BLOCK_ROWS
        fitting = min(max(cached // (self._terms * self._itemsize), fewest), most)
        for_cache = math.ceil(rows / fitting - costs.STREAMED_BLOCK_SLACK)
        for_cores = math.ceil(self.tasks / max(other_tasks, 1))
        is_even = other_tasks % self.target.cores == 0 and for_cores == 2
        # A panel that meets all its rows at once is packed a block at a time, and stays in cache.
        blocks = max(for_cache, 1 if is_even and self.strategy is Strategy.STREAMED else for_cores)
        if self.strategy is Strategy.FROZEN and rows >= costs.FEWEST_OWN_ROWS * self.target.cores:
            blocks += -blocks % self.target.cores  # Each core keeps its rows from layer to layer.
        return unit * math.ceil(rows / (blocks * unit))
