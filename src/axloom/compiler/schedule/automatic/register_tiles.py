"""One contraction's inner loops: its accumulators, and the copies of its factors."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import (
    best_lane,
    in_memory_order,
    lane_cost,
    walks_as_one,
)
from axloom.compiler.schedule.automatic.factor_hints import (
    prefetch_along_band,
    prefetch_next_band,
    prefetch_next_block,
    prefetch_next_panel,
    prefetch_next_tile,
)
from axloom.compiler.schedule.automatic.roles import Roles, guarding_variables
from axloom.compiler.schedule.automatic.tiles import Tile
from axloom.compiler.schedule.automatic.vectors import (
    TRANSPOSE_ROWS,
    contiguous_loop,
    unroll_for_transpose,
    unroll_terms,
    vectorize,
)
from axloom.compiler.schedule.axes import roots, unsplit
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import cache_write, read_from, rfactor, stage_value
from axloom.hardware import Target
from axloom.ir.expr import Expr, Read, reads_in
from axloom.ir.graph import example_count
from axloom.ir.index import Var, hint, next_power_of_two, product, stride_along
from axloom.ir.work import example_step, side_length


def give_tile(
    schedule: Schedule,
    stage: Stage,
    roles: Roles,
    rows: Var,
    panels: list[Var],
    lane: Var,
    tile: Tile,
    target: Target,
    copies: dict[Expr, list[Stage]],
) -> list[Stage]:
    """Give a contraction its register tile, and stage those of its factors not yet in `copies`.

    Returns the stages that it made for the factor that is broadcast.
    """
    row_tiles, row = stage.split(rows, min(tile.rows, side_length([rows])))
    packed, broadcast = roles.packed.value, roles.broadcast.value
    reduced = _reduced_in_order(schedule, stage, packed if roles.is_streamed else broadcast)
    blocks: list[Var] = []
    packs_weights = roles.is_streamed and not roles.panels
    if roles.is_banded or roles.stages_rows:
        blocks, reduced = _depth_blocks(stage, reduced, tile.depth)
    elif packs_weights and hint(rows.extent) >= side_length([unsplit(rows)]):
        blocks, reduced = _even_blocks(stage, reduced, tile.depth)
    is_packed_by_block = bool(blocks)
    tiles = [*panels, row_tiles] if roles.is_in_place else [row_tiles, *panels]
    stage.move_last([*blocks, *tiles, *reduced, row, lane])
    if not (roles.panels or _serves_as_it_lies(schedule, stage, roles, lane)):
        pack = partial(_pack, schedule, stage, packed, panels, reduced, lane, target)
        _copy_once(schedule, stage, packed, copies, pack)
    repeated = []
    if not isinstance(broadcast, Read):
        stage_rows = partial(_stage_rows, schedule, stage, broadcast, target)
        repeated = _copy_once(schedule, stage, broadcast, copies, stage_rows)
    elif roles.stages_rows:
        pack_rows = partial(_pack_rows, schedule, stage, broadcast, row_tiles, row)
        repeated = _copy_once(schedule, stage, broadcast, copies, pack_rows)
    if packs_weights and isinstance(broadcast, Read):
        # The panel is in cache, in any order. An image's channels go last.
        at = schedule.offset(stage, broadcast)
        reduced.sort(key=lambda a: stride_along(at, a) == 1 and hint(a.extent) >= TRANSPOSE_ROWS)
    if not is_packed_by_block:
        blocks, reduced = _depth_blocks(stage, reduced, tile.depth)
    stage.move_last([*blocks, *tiles, *reduced, row, lane])
    if blocks:
        part, total = rfactor(schedule, stage, reduced), stage
    else:
        part, (total,) = stage, cache_write(schedule, stage)
    for member in (part, total):
        member.mark(row, Mark.UNROLL)
        member.mark(lane, Mark.VECTORIZE)
    # More copies of a whole tile would spill its accumulators.
    unroll_terms(part, [axis for axis in reduced[1:][-1:] if hint(axis.extent) <= 4])
    # Streamed panels find their rows in the cache.
    if isinstance(broadcast, Read) and not (roles.is_streamed or roles.stages_rows):
        prefetch_next_tile(schedule, part, broadcast, row, panels, target)
    if roles.is_streamed and isinstance(packed, Read):
        count = math.ceil(min(side_length([unsplit(rows)]), hint(rows.extent)) / tile.rows)
        if roles.is_in_place:
            prefetch_along_band(schedule, part, packed)
        elif not roles.is_banded:
            prefetch = prefetch_next_block if is_packed_by_block else prefetch_next_panel
            prefetch(schedule, part, packed, blocks, row_tiles, count)
        elif blocks:
            prefetch_next_band(schedule, part, packed, row_tiles, count)
    return repeated


def _copy_once(
    schedule: Schedule,
    stage: Stage,
    value: Expr,
    copies: dict[Expr, list[Stage]],
    make: Callable[[], None],
) -> list[Stage]:
    """Let `stage` read a sibling's copy of `value`, or else `make` one. Returns the new stages."""
    if value in copies:
        for step in copies[value]:  # A copy may itself be made from copies of its parts.
            read_from(schedule, stage, step)
        return []
    earlier = set(schedule.stages)
    make()
    copies[value] = [each for each in schedule.stages if each not in earlier]
    return copies[value]


def _serves_as_it_lies(schedule: Schedule, stage: Stage, roles: Roles, lane: Var) -> bool:
    packed = roles.packed.value
    return (
        isinstance(packed, Read)
        and (roles.is_in_place or schedule.is_temporary(packed.tensor))
        and stride_along(schedule.offset(stage, packed), lane) == 1
    )


def _pack_rows(schedule: Schedule, stage: Stage, read: Read, row_tiles: Var, row: Var) -> None:
    """Each tile of rows gets its terms one after another."""
    copy = stage_value(schedule, stage, read, "rows")
    whole, lane = copy.split(row, next_power_of_two(max(hint(row.extent), 2)))
    copy.lay_out(copy.loops)
    copy.move_last([row_tiles, whole, lane])
    copy.mark(lane, Mark.VECTORIZE)


def _stage_rows(schedule: Schedule, stage: Stage, value: Expr, target: Target) -> None:
    copy = stage_value(schedule, stage, value, "rows")
    _, axis = best_lane(schedule, copy, (a for a in copy.loops if a not in schedule.common), target)
    vectorize(schedule, copy, axis, target)


def _pack(
    schedule: Schedule,
    stage: Stage,
    value: Expr,
    panels: list[Var],
    reduced: list[Var],
    lane: Var,
    target: Target,
) -> None:
    copy = stage_value(schedule, stage, value, "packed")
    copy.lay_out(copy.loops)
    if not isinstance(value, Read) and (along := _quicker_along(schedule, copy, lane, target)):
        source = stage_value(schedule, copy, value, "unpacked")
        vectorize(schedule, source, along, target)
        value = copy.node.bodies[0]
    offsets = [schedule.offset(copy, read) for read in reads_in([value])]
    rows = contiguous_loop(copy, offsets[0], lane) if offsets else None
    if guards := guarding_variables(value):
        # Masks are worked out once for all the channels.
        guarded = [axis for axis in reduced if not guards.isdisjoint(roots(axis))]
        copy.move_last([*guarded, *(axis for axis in reduced if axis not in guarded), lane])
    elif rows is not None and rows in reduced:
        while outer := next((a for a in reduced if walks_as_one(offsets[0], a, rows)), None):
            reduced, rows = [a for a in reduced if a is not outer], copy.merge(outer, rows)
            offsets = [schedule.offset(copy, read) for read in reads_in([value])]
        if hint(lane.extent) > (lanes := target.lanes(value.dtype.itemsize)):
            register, lane = copy.split(lane, lanes)
            copy.move_last([register, rows, lane])
        unroll_for_transpose(copy, rows, lane)
    else:
        copy.move_last([*panels, lane])
    copy.mark(lane, Mark.VECTORIZE)


def _quicker_along(schedule: Schedule, copy: Stage, lane: Var, target: Target) -> Var | None:
    """A loop along which a value is so much quicker to compute that it pays to transpose it."""
    terms = [a for a in copy.loops if a not in schedule.common and unsplit(a) is not unsplit(lane)]
    cost, along = best_lane(schedule, copy, (a for a in terms if hint(a.extent) >= 16), target)
    transposing = example_count(copy.loops)
    return along if cost + transposing < lane_cost(schedule, copy, lane, target) else None


def _reduced_in_order(schedule: Schedule, stage: Stage, factor: Expr) -> list[Var]:
    """The reduced loops, ordered so that `factor`, which comes from memory, is read in sequence."""
    reduced = list(filter(stage.carries, stage.loops))
    if not isinstance(factor, Read) or schedule.is_temporary(factor.tensor):
        return in_memory_order(schedule, [stage], reduced)
    at = schedule.offset(stage, factor)
    return sorted(reduced, key=lambda axis: -example_step(at, axis))


def _even_blocks(stage: Stage, reduced: list[Var], most: int) -> tuple[list[Var], list[Var]]:
    """As `_depth_blocks`, but only into whole squares of a transpose, or else not at all.

    A panel that meets its rows only once is then packed a block at a time, and stays near.
    """
    first, *rest = reduced
    each, most = product(axis.extent for axis in rest), most * 9 // 8
    if isinstance(first.extent, int) and isinstance(each, int) and first.extent * each > most:
        for length in range(most // each // TRANSPOSE_ROWS * TRANSPOSE_ROWS, 0, -TRANSPOSE_ROWS):
            if first.extent % length == 0 and length * each >= most // 4:
                outer, inner = stage.split(first, length)
                return [outer], [inner, *rest]
    return [], reduced


def _depth_blocks(stage: Stage, reduced: list[Var], most: int) -> tuple[list[Var], list[Var]]:
    """Cut the reduced loops into blocks of about `most` terms: (over blocks, within one).

    A block of the packed factor then stays in cache, and no chain of additions grows long.
    """
    within: list[Var] = []
    for position in reversed(range(len(reduced))):
        axis = reduced[position]
        terms = product(loop.extent for loop in (axis, *within))
        if not isinstance(terms, int) or terms > most:
            length = max(most // example_count(within), 1)
            if isinstance(axis.extent, int):
                length = math.ceil(axis.extent / math.ceil(axis.extent / length))
            outer, inner = stage.split(axis, length)
            return [*reduced[:position], outer], [inner, *within]
        within.insert(0, axis)
    return [], within
