"""Carries out a contraction plan, with the same schedule steps that a user has.

Each step checks that it is legal, so a bad plan can be slow but cannot be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from axloom import costs
from axloom.compiler.contraction.plan import ContractionPlan, Product, Strategy, TaskShape
from axloom.compiler.contraction.planner import loops_of
from axloom.compiler.contraction.strategies import guarding_variables, is_contiguous, panels_of
from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    OuterLoops,
    best_lane,
    in_memory_order,
    is_worth_threads,
    lane_cost,
    merge_everywhere,
    share,
)
from axloom.compiler.schedule.automatic.limits import limit_masked_loops
from axloom.compiler.schedule.automatic.prefetching import (
    FactorPrefetcher,
    prefetch_columns,
    prefetch_epilogue,
    prefetch_next_columns,
    prefetch_panels,
)
from axloom.compiler.schedule.automatic.vectors import (
    coefficient_loops,
    contiguous_loop,
    finish,
    order_private_loops,
    unroll_around,
    unroll_for_transpose,
    vectorize,
)
from axloom.compiler.schedule.axes import Inner, roots, unsplit
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import cache_write, read_from, rfactor, stage_value
from axloom.hardware import Target
from axloom.ir.axes import walks_as_one
from axloom.ir.contraction import Factor, is_in_panels, side_length
from axloom.ir.expr import Expr, Read, reads_in, walk
from axloom.ir.graph import Map, example_count
from axloom.ir.index import (
    Index,
    Var,
    ceil_div,
    hint,
    maximum,
    minimum,
    next_power_of_two,
    product,
    stride_along,
)
from axloom.ir.rewrite import substitute
from axloom.ir.work import instructions


def apply_plan(schedule: Schedule, plan: ContractionPlan, target: Target) -> OuterLoops:
    """`schedule` has had no steps yet, and `plan` was made for its cluster."""
    for merged in plan.merges:
        merge_everywhere(schedule, merged.outer, merged.inner)
    tiler = _Tiler(schedule, plan, target)
    if plan.task:
        tiler.schedule_blocks(plan.task)
    elif plan.strategy is Strategy.ONE_ROW:
        tiler.schedule_one_row()
    else:
        tiler.schedule_chain()
    return OuterLoops(len(schedule.common) if is_worth_threads(schedule) else 0, tiler.repeated)


@dataclass
class _TileLoops:
    """The loops of one contraction inside a task."""

    stage: Stage
    blocks: list[Var]
    """Over blocks of terms."""
    tiles: list[Var]
    """Over tiles of rows, and then panels. A chain's task has one panel."""
    terms: list[Var]
    row: Var
    lane: Var

    def put_in_order(self, strategy: Strategy) -> None:
        tiles = self.tiles[::-1] if strategy is Strategy.BAND_IN_PLACE else self.tiles
        self.stage.move_last([*self.blocks, *tiles, *self.terms, self.row, self.lane])

    def mark(self, *stages: Stage) -> None:
        for stage in stages:
            stage.mark(self.row, Mark.UNROLL)
            stage.mark(self.lane, Mark.VECTORIZE)

    def split_terms(self, most: int) -> None:
        """Make blocks of about `most` terms, so that a block of the packed factor stays in cache
        and no chain of additions grows long."""
        for position in reversed(range(len(self.terms))):
            axis, *within = self.terms[position:]
            count = product(loop.extent for loop in (axis, *within))
            if not isinstance(count, int) or count > most:
                length = max(most // example_count(within), 1)
                if isinstance(axis.extent, int):
                    length = math.ceil(axis.extent / math.ceil(axis.extent / length))
                outer, inner = self.stage.split(axis, length)
                self.blocks, self.terms = [*self.terms[:position], outer], [inner, *within]
                return

    def split_terms_evenly(self, depth: int) -> None:
        """Make equal blocks of whole transposed squares, if any are near `depth` terms. A panel
        that meets its rows only once is then packed a block at a time, and stays in cache."""
        (first, *rest), square = self.terms, costs.TRANSPOSE_ROWS
        each, most = product(axis.extent for axis in rest), int(depth * costs.EVEN_BLOCK_SLACK)
        if isinstance(first.extent, int) and isinstance(each, int) and first.extent * each > most:
            for length in range(most // each // square * square, 0, -square):
                if first.extent % length == 0 and length * each >= most // costs.EVEN_BLOCK_RANGE:
                    outer, inner = self.stage.split(first, length)
                    self.blocks, self.terms = [outer], [inner, *rest]
                    return


class _Tiler:
    def __init__(self, schedule: Schedule, plan: ContractionPlan, target: Target) -> None:
        self._schedule, self._plan, self._target = schedule, plan, target
        stages = {stage.node: stage for stage in schedule.stages}
        self._products = {stages[each.contraction.node]: each for each in plan.products}
        self._copies: dict[Expr, list[Stage]] = {}
        """The stages that copy each factor, for siblings to share."""
        self.repeated: list[Stage] = []
        """The copies of factors that each task makes for itself."""

    def _add_epilogue(self) -> list[Stage]:
        """The stages after the products. A product that has none gets one that stores it."""
        for stage in self._products:
            if not self._schedule.consumers(stage):
                cache_write(self._schedule, stage)
        return [other for other in self._schedule.stages if other not in self._products]

    def schedule_blocks(self, task: TaskShape) -> None:
        """Sibling contractions, and then their epilogue, on one block of rows and columns."""
        schedule, plan = self._schedule, self._plan
        epilogue = self._add_epilogue()
        share(schedule, plan.outer_loops)
        limit_masked_loops(schedule, Var("whole", 1))  # Only masks that hold for a whole block.
        columns, rows = Inner(plan.columns, task.width), Inner(task.rows, task.height)
        for stage in self._products:
            panel, lane = stage.split(columns, plan.tile.width)
            part = self._tile(stage, rows, [panel], lane)
        lanes = self._target.lanes(plan.products[0].contraction.accumulator.itemsize)
        for other in epilogue:
            if task.epilogue_axis is task.rows:
                outer, (_, lane) = columns, other.split(rows, math.gcd(task.height, 2 * lanes))
            else:
                outer = rows
                other.derive(lane)
            other.move_first([*schedule.common, outer])
            if unrolled := coefficient_loops([other], other.loops[len(schedule.common) :]):
                unroll_around(other, unrolled, other.split(lane, lanes)[1])
            else:
                finish(schedule, other, [], lane)
        if task.epilogue_axis is not task.rows:
            prefetch_epilogue(schedule, part, epilogue, rows, self._target)
            if plan.products[0].contraction.node.has_panels:
                prefetch_columns(schedule, part, epilogue)
        if plan.strategy is Strategy.BLOCK and side_length([task.rows]) <= costs.MEMORY_BOUND_ROWS:
            copies = [stage for each in self._copies.values() for stage in each]
            prefetch_next_columns(schedule, [*copies, *epilogue], task.width, self._target)

    def schedule_chain(self) -> None:
        """Every stage on one panel of columns, as attention's are on one panel of queries."""
        schedule, plan, target = self._schedule, self._plan, self._target
        for stage in self._products:
            if not schedule.is_temporary(stage.node.result):
                cache_write(schedule, stage)
        lane = Inner(plan.columns, plan.tile.width)
        share(schedule, plan.outer_loops)
        limit_masked_loops(schedule, lane)
        for stage in list(schedule.stages):
            order_private_loops(schedule, stage)
            if each := self._products.get(stage):
                self._copies.clear()
                self._tile(stage, loops_of(stage, each.broadcast.axes)[-1], [], lane)
                continue
            node, is_temporary = stage.node, schedule.is_temporary
            is_inside = is_temporary(node.result) and any(map(is_temporary, node.inputs))
            axis: Var | None = lane
            if isinstance(node, Map) and not is_inside:
                _, axis = best_lane(schedule, stage, stage.loops[len(schedule.common) :], target)
            if axis is lane:
                finish(schedule, stage, [], lane)
            else:
                vectorize(schedule, stage, axis, target)

    def schedule_one_row(self) -> None:
        """Sibling contractions, and then their epilogue, on one panel. Neighbouring terms take the
        place of a tile's rows, so that no multiplication waits for the one before."""
        schedule, plan = self._schedule, self._plan
        epilogue = self._add_epilogue()
        share(schedule, plan.outer_loops)
        lane = Inner(plan.columns, plan.tile.width)
        for stage, each in self._products.items():
            if not isinstance(each.broadcast.value, Read):
                self._copy_computed_rows(each.broadcast.value, stage)
            terms = self._ordered_terms(stage, each.packed)
            turns = math.gcd(hint(terms[-1].extent), costs.ONE_ROW_SUMS)
            *terms[-1:], turn = stage.split(terms[-1], turns)
            loops = _TileLoops(stage, [], [], terms, turn, lane)
            loops.split_terms(plan.depth * turns)
            loops.put_in_order(plan.strategy)
            part = rfactor(schedule, stage, loops.terms)
            loops.mark(part, stage)
            self._unroll_fields(part, each)
            prefetch_panels(schedule, part, each.packed.value)
        for other in epilogue:
            finish(schedule, other, [], lane)
        prefetch_columns(schedule, part, epilogue)

    def _tile(self, stage: Stage, rows: Var, panels: list[Var], lane: Var) -> Stage:
        """Give a contraction the copies of its factors. Returns its tile of accumulators."""
        schedule, plan, strategy = self._schedule, self._plan, self._plan.strategy
        each = self._products[stage]
        self._compute_rows_whole(stage, each, rows)
        row_tiles, row = stage.split(rows, min(plan.tile.rows, side_length([rows])))
        terms = self._ordered_terms(stage, each.packed if strategy.streams else each.broadcast)
        loops = _TileLoops(stage, [], [row_tiles, *panels], terms, row, lane)

        # Terms that are split before the factors are copied are packed a block at a time.
        if strategy.is_banded or strategy is Strategy.BOTH_PACKED:
            loops.split_terms(plan.depth)
        elif strategy is Strategy.STREAMED and hint(rows.extent) >= side_length([unsplit(rows)]):
            loops.split_terms_evenly(plan.depth)
        is_packed_by_block = bool(loops.blocks)
        loops.put_in_order(strategy)
        self._copy_factors(each, loops)
        if not is_packed_by_block:
            loops.split_terms(plan.depth)
        loops.put_in_order(strategy)

        if loops.blocks:
            part, total = rfactor(schedule, stage, loops.terms), stage
        else:
            part, (total,) = stage, cache_write(schedule, stage)
        loops.mark(part, total)

        if strategy in (Strategy.BLOCK, Strategy.CHAIN) and isinstance(each.broadcast.value, Read):
            fetch = FactorPrefetcher(schedule, part, each.broadcast.value)
            fetch.next_rows(row, panels, self._target)
        elif strategy is Strategy.FROZEN and (is_in_panels(part.node) or self._is_decoded(each)):
            for member in (part, *self._copies.get(each.packed.value, ())):
                self._unroll_fields(member, each)
            count = ceil_div(minimum(unsplit(rows).extent, rows.extent), row.extent)
            prefetch_panels(schedule, part, each.packed.value, row_tiles, maximum(count, 1))
        elif strategy.streams and (read := self._source_of(each.packed)):
            fetch = FactorPrefetcher(schedule, part, read)
            tiles = math.ceil(min(side_length([unsplit(rows)]), hint(rows.extent)) / plan.tile.rows)
            if strategy is Strategy.BAND_IN_PLACE:
                fetch.along_band()
            elif strategy is not Strategy.BAND:
                ahead = fetch.next_block if is_packed_by_block else fetch.next_panel
                ahead(loops.blocks, row_tiles, tiles)
            elif loops.blocks:
                fetch.next_band(loops.blocks, loops.tiles, tiles)
        return part

    def _is_decoded(self, each: Product) -> bool:
        return len(reads_in([each.packed.value])) > 1

    def _unroll_fields(self, stage: Stage, each: Product) -> None:
        """Unroll the terms that share an element, as int4's do, so that each shift is constant."""
        read = self._source_of(each.packed)
        for loop in stage.loops if read and not self._plan.instruction.matrix else ():
            is_field = read and loop in each.contraction.terms and loop not in read.variables
            if is_field and hint(loop.extent) <= costs.ONE_ROW_SUMS:
                stage.mark(loop, Mark.UNROLL)

    def _source_of(self, factor: Factor) -> Read | None:
        return panels_of(factor, self._schedule.cluster) or factor.stored

    def _ordered_terms(self, stage: Stage, factor: Factor) -> list[Var]:
        """The reduced loops, in the order in which `factor` lies in memory."""
        terms = list(filter(stage.carries, stage.loops))
        read = self._source_of(factor) if self._plan.strategy.streams else factor.value
        if not isinstance(read, Read) or self._schedule.is_temporary(read.tensor):
            return in_memory_order(self._schedule, [stage], terms)
        at = self._schedule.offset(stage, read)
        return sorted(terms, key=lambda axis: -_mean_step(at, axis))

    def _copy_factors(self, each: Product, loops: _TileLoops) -> None:
        strategy, stage = self._plan.strategy, loops.stage
        columns, rows = each.packed.value, each.broadcast.value
        if not self._is_read_in_place(each, loops):
            copies = self._copy_once(columns, stage, lambda: self._pack_panels(columns, loops))
            self.repeated += copies if strategy is Strategy.FROZEN else []
        if rows not in walk(stage.node.bodies):
            return
        if strategy is Strategy.BOTH_PACKED and each.broadcast.stored:
            self.repeated += self._copy_once(rows, stage, lambda: self._pack_rows(rows, loops))
        elif not isinstance(rows, Read):
            self._copy_computed_rows(rows, stage)
        elif strategy.streams and strategy is not Strategy.FROZEN:
            # The packed panel is in cache and suits any order, so follow the rows in memory.
            at, long = self._schedule.offset(loops.stage, rows), costs.TRANSPOSE_ROWS
            loops.terms.sort(key=lambda a: stride_along(at, a) == 1 and hint(a.extent) >= long)

    def _is_read_in_place(self, each: Product, loops: _TileLoops) -> bool:
        schedule, packed, read = self._schedule, each.packed, each.packed.stored
        if panels_of(packed, schedule.cluster):  # Every tile of rows would decode them again.
            is_plain = instructions([packed.value]) <= costs.MOST_REPEATED_DECODING
            tile, rows, target = self._plan.tile, example_count(each.broadcast.axes), self._target
            sums = min(rows, tile.rows) * tile.width // target.lanes(packed.value.dtype.itemsize)
            has_room = sums + costs.DECODING_REGISTERS <= target.vector_registers
            return is_plain or (has_room and rows <= costs.MOST_DECODED_TILES * tile.rows)
        if read is None:
            return False
        is_near = read is packed.value and schedule.is_temporary(read.tensor)
        is_adjacent = stride_along(schedule.offset(loops.stage, read), loops.lane) == 1
        return is_adjacent and (is_near or self._plan.strategy is Strategy.BAND_IN_PLACE)

    def _copy_once(self, value: Expr, stage: Stage, make: Callable[[], None]) -> list[Stage]:
        """Read a sibling's copy of `value`, or else `make` one. Returns the new stages."""
        if value in self._copies:
            for step in self._copies[value]:  # A copy may itself be made from copies of its parts.
                read_from(self._schedule, stage, step)
            return []
        earlier = set(self._schedule.stages)
        make()
        self._copies[value] = [stage for stage in self._schedule.stages if stage not in earlier]
        return self._copies[value]

    def _pack_rows(self, value: Expr, loops: _TileLoops) -> None:
        """Store each tile of rows term by term, as the tile will read it."""
        copy = stage_value(self._schedule, loops.stage, value, "rows")
        whole, lane = copy.split(loops.row, next_power_of_two(max(hint(loops.row.extent), 2)))
        copy.lay_out(copy.loops)
        copy.move_last([loops.tiles[0], whole, lane])
        copy.mark(lane, Mark.VECTORIZE)

    def _compute_rows_whole(self, stage: Stage, each: Product, rows: Var) -> None:
        """Vectors along a computed factor's rows would be mostly empty once those are in tiles."""
        value, strategy = each.broadcast.value, self._plan.strategy
        axes = roots(rows)
        is_along_rows = is_contiguous(value, axes) and not guarding_variables(value) & set(axes)
        if is_along_rows and not isinstance(value, Read) and strategy is not Strategy.BOTH_PACKED:
            self._copy_computed_rows(value, stage)

    def _copy_computed_rows(self, value: Expr, stage: Stage) -> None:
        copies = self._copy_once(value, stage, lambda: self._compute_rows(value, stage))
        # Frozen panels are the inner loop over tasks, so one copy of the rows serves them all.
        is_frozen = self._plan.strategy in (Strategy.FROZEN, Strategy.ONE_ROW)
        self.repeated += [] if is_frozen else copies

    def _compute_rows(self, value: Expr, stage: Stage) -> None:
        schedule, target = self._schedule, self._target
        copy = stage_value(schedule, stage, value, "rows")
        own = [axis for axis in copy.loops if axis not in schedule.common]
        _, along = best_lane(schedule, copy, own, target)
        if along and (unrolled := coefficient_loops([copy], own)):
            copy.move_last([axis for axis in own if axis not in unrolled])
            outer, lane = copy.split(along, target.lanes(value.dtype.itemsize))
            copy.move_last([outer, lane])
            copy.lay_out(copy.loops)
            unroll_around(copy, unrolled, lane)
        else:
            vectorize(schedule, copy, along, target)

    def _pack_panels(self, value: Expr, loops: _TileLoops) -> None:
        schedule, terms, lane = self._schedule, loops.terms, loops.lane
        copy = stage_value(schedule, loops.stage, value, "packed")
        copy.lay_out(copy.loops)
        if not isinstance(value, Read) and (along := self._cheaper_axis(copy, lane)):
            vectorize(schedule, stage_value(schedule, copy, value, "unpacked"), along, self._target)
            value = copy.node.bodies[0]
        reads = reads_in([value])
        run = contiguous_loop(copy, schedule.offset(copy, reads[0]), lane) if reads else None
        if guards := guarding_variables(value):
            # With the guarded loops outermost, a mask is computed once for all the channels.
            copy.move_last([*sorted(terms, key=lambda a: guards.isdisjoint(roots(a))), lane])
        elif run is not None and run in terms:
            at = schedule.offset(copy, reads[0])
            while outer := next((a for a in terms if walks_as_one(at, a, run)), None):
                terms, run = [a for a in terms if a is not outer], copy.merge(outer, run)
                at = schedule.offset(copy, reads[0])
            if hint(lane.extent) > (lanes := self._target.lanes(value.dtype.itemsize)):
                register, lane = copy.split(lane, lanes)
                copy.move_last([register, run, lane])
            unroll_for_transpose(copy, run, lane)
        else:
            copy.move_last([*loops.tiles[1:], lane])
        copy.mark(lane, Mark.VECTORIZE)

    def _cheaper_axis(self, copy: Stage, lane: Var) -> Var | None:
        """A loop along which the value is so much cheaper to compute that a transpose pays."""
        schedule, target = self._schedule, self._target
        own = (a for a in copy.loops if a not in schedule.common)
        long = (a for a in own if hint(a.extent) >= costs.TRANSPOSE_ROWS)
        others = (a for a in long if unsplit(a) is not unsplit(lane))
        cost, along = best_lane(schedule, copy, others, target)
        transposing = example_count(copy.loops)
        return along if cost + transposing < lane_cost(schedule, copy, lane, target) else None


def _mean_step(at: Index, loop: Var) -> float:
    """The stride along `loop`, also where that is uneven, as over int4's pairs of blocks."""
    count = max(hint(loop.extent), 1)
    return abs(hint(substitute(at, {loop: count})) - hint(at)) / count
