"""The scheduler for kernels around matmuls and convolutions.

One factor is *packed*: copied into panels one vector wide, whatever its layout or padding. The
other is read in place, one element broadcast at a time, so weights need no copy. For `x @ w.T`:

    parallel block of x's rows:
      packed[panel, k, lane] = x[...]
      parallel block of w's rows:
        for k block, row tile, panel:
          for k: unroll row: vectorize lane: part[row, lane] += packed[panel, k, lane] * w[row, k]
          total += part
        epilogue over the block

Where several operations follow each other through the same rows, as in attention, a block is
one panel, and every stage runs on it before the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from axloom.ir.axes import Factor, offset
from axloom.ir.cost import PARALLEL_WORK, side_length, tileable_factors
from axloom.ir.expr import Expr, Read, When, reads_in, walk
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var, hint, product, stride_along, variables_of
from axloom.loops.ir import Mark
from axloom.schedule.automatic.accesses import (
    argument_offsets,
    best_lane,
    coalesce,
    in_memory_order,
    walks_as_one,
)
from axloom.schedule.automatic.panels import Panels, panels_of
from axloom.schedule.automatic.prefetching import prefetch_next_panel, prefetch_next_tile
from axloom.schedule.automatic.sharing import Sharing, merge_everywhere, share
from axloom.schedule.automatic.tiles import (
    Tile,
    block_depth,
    block_panels,
    register_tile,
    rows_for_panels,
)
from axloom.schedule.automatic.vectors import (
    contiguous_loop,
    finish,
    order_private_loops,
    unroll_for_transpose,
    unroll_terms,
    vectorize,
)
from axloom.schedule.axes import Inner, Outer, roots, unsplit
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.schedule.staging import cache_write, read_from, rfactor, stage_value
from axloom.targets.description import Target


@dataclass(frozen=True)
class _Roles:
    packed: Factor
    broadcast: Factor
    panels: Panels | None = None
    """Where the packed factor is a frozen weight, which needs no copy."""


def schedule_contractions(schedule: Schedule, target: Target) -> Sharing:
    roles = {
        stage: _assign_roles(schedule, stage, factors, target)
        for stage in schedule.stages
        if (factors := tileable_factors(stage.node))
    }
    first, role = next(iter(roles.items()))
    sides = [factor.axes for r in roles.values() for factor in (r.packed, r.broadcast)]
    coalesce(schedule, [*sides, [role.panels.columns]] if role.panels else sides)
    columns = (
        role.panels.columns if role.panels else _merged_columns(schedule, first, role.packed.axes)
    )
    tile = register_tile(side_length([columns]), first.node.result.dtype.itemsize, target)
    if set(role.broadcast.axes) <= set(schedule.cluster.shared):
        alike = {stage: _like(each, role) for stage, each in roles.items()}
        repeated = _schedule_blocks(schedule, alike, columns, tile, target)
    else:
        repeated = _schedule_chain(schedule, roles, columns, tile, target)
    work = schedule.cluster.work
    is_parallel = not isinstance(work, int) or work >= PARALLEL_WORK
    return Sharing(len(schedule.common) if is_parallel else 0, repeated)


def _assign_roles(
    schedule: Schedule, stage: Stage, factors: tuple[Factor, Factor], target: Target
) -> _Roles:
    choices = [_Roles(*factors), _Roles(*factors[::-1])]
    for choice in choices:
        if panels := panels_of(choice.packed, schedule.cluster):
            return _Roles(choice.packed, choice.broadcast, panels)
    possible = [c for c in choices if set(c.packed.axes) <= set(schedule.shared)]
    return min(possible, key=lambda choice: _cycles(schedule, stage, choice, target))


def _like(roles: _Roles, model: _Roles) -> _Roles:
    is_alike = set(roles.packed.axes) == set(model.packed.axes)
    return roles if is_alike else _Roles(roles.broadcast, roles.packed)


def _cycles(schedule: Schedule, stage: Stage, roles: _Roles, target: Target) -> float:
    """A rough time for one batch element."""
    node, itemsize = stage.node, stage.node.result.dtype.itemsize
    columns, rows = side_length(roles.packed.axes), side_length(roles.broadcast.axes)
    depth, lanes = example_count(node.inner_axes), target.lanes(itemsize)

    def runs_along(value: Expr, axes: Sequence[Var]) -> bool:
        return all(any(stride_along(offset(r), a) == 1 for a in axes) for r in reads_in([value]))

    multiplying = math.ceil(columns / lanes) * rows * depth / 2
    packing = 0.15 if runs_along(roles.packed.value, roles.packed.axes) else 0.4
    if columns * depth * itemsize > target.l2_bytes:
        packing += 0.5  # Nothing overlaps the wait for memory.
    cycles = multiplying + packing * columns * depth
    if not isinstance(roles.broadcast.value, Read):
        cycles += (3 if _guards(roles.broadcast.value) else 0.2) * rows * depth
    elif not runs_along(roles.broadcast.value, node.inner_axes):
        cycles += multiplying * 0.3
    output = schedule.cluster.outputs[-1]
    writer = schedule.producer(output)
    if writer and not runs_along(output[writer.node.axes], roles.packed.axes):
        cycles += 0.4 * rows * columns
    return cycles


def _merged_columns(schedule: Schedule, stage: Stage, packed_axes: Sequence[Var]) -> Var:
    """The loop that panels are cut from: the packed factor's, as far as results stay in line."""
    *outer_axes, columns = _loops_of(stage, packed_axes)
    for outer in reversed(outer_axes):
        offsets = (
            at
            for other in schedule.stages
            for access, at in argument_offsets(schedule, other).items()
            if not (tileable_factors(other.node) and access in other.node.reads)
        )
        if not all(
            walks_as_one(o, outer, columns) for o in offsets if stride_along(o, columns) == 1
        ):
            break
        columns = merge_everywhere(schedule, outer, columns)
    return columns


def _schedule_blocks(
    schedule: Schedule, siblings: dict[Stage, _Roles], columns: Var, tile: Tile, target: Target
) -> list[Stage]:
    """Contractions with the same loops, and their epilogue, in blocks of rows and columns."""
    for stage in siblings:
        if schedule.consumers(stage) == []:
            cache_write(schedule, stage)
    epilogue = [other for other in schedule.stages if other not in siblings]
    first, roles = next(iter(siblings.items()))
    *outer_rows, rows = _loops_of(first, roles.broadcast.axes)
    batch = [a for a in schedule.shared if a not in (columns, rows, *outer_rows)]
    _, along = best_lane(schedule, epilogue[-1], (rows, columns), target)
    depth, packs = example_count(first.node.inner_axes), {r.packed.value for r in siblings.values()}
    count = block_panels(side_length([columns]), depth, len(packs), tile, target)
    width = tile.width * (1 if roles.panels else count)
    other_tasks = example_count([*batch, *outer_rows, Outer(columns, width)])
    unit = math.lcm(tile.rows, target.lanes(tile.itemsize)) if along is rows else tile.rows
    wanted = min(48, side_length([rows]) * other_tasks // (4 * target.cores))
    height = unit * max(wanted // unit, 1)
    if roles.panels:
        height = rows_for_panels(side_length([rows]), depth, other_tasks, unit, tile, target)
        of_weight = _loops_of(first, roles.packed.axes)[:-1]
        others = [axis for axis in batch if axis not in of_weight]
        share(
            schedule, [*others, *outer_rows, Outer(rows, height), *of_weight, Outer(columns, width)]
        )
    else:
        share(schedule, [*batch, Outer(columns, width), *outer_rows, Outer(rows, height)])
    columns, rows, along_rows = Inner(columns, width), Inner(rows, height), along is rows
    copies: dict[Expr, Stage] = {}
    repeated: list[Stage] = []
    for stage, roles in siblings.items():
        panel, lane = stage.split(columns, tile.width)
        repeated += _tile(schedule, stage, roles, rows, [panel], lane, tile, target, copies)
    for other in epilogue:
        if along_rows:
            _, row_lane = other.split(rows, math.gcd(height, 2 * target.lanes(tile.itemsize)))
            other.move_first([*schedule.common, columns])
            finish(schedule, other, [], row_lane)
        else:
            other.derive(lane)
            other.move_first([*schedule.common, rows])
            finish(schedule, other, [], lane)
    return repeated


def _schedule_chain(
    schedule: Schedule, roles: dict[Stage, _Roles], columns: Var, tile: Tile, target: Target
) -> list[Stage]:
    """Every stage runs on one panel of columns."""
    for stage in roles:
        if not schedule.is_temporary(stage.node.result):
            cache_write(schedule, stage)
    lane = Inner(columns, tile.width)
    share(schedule, [*(a for a in schedule.shared if a is not columns), Outer(columns, tile.width)])
    repeated: list[Stage] = []
    for stage in list(schedule.stages):
        node = stage.node
        order_private_loops(schedule, stage)
        if stage in roles:
            rows = _loops_of(stage, roles[stage].broadcast.axes)[-1]
            repeated += _tile(schedule, stage, roles[stage], rows, [], lane, tile, target, {})
            continue
        axis: Var | None = lane
        inside = schedule.is_temporary(node.result) and any(map(schedule.is_temporary, node.inputs))
        if isinstance(node, Map) and not inside:
            _, axis = best_lane(schedule, stage, stage.loops[len(schedule.common) :], target)
        if axis is lane:
            finish(schedule, stage, [], lane)
        else:
            vectorize(schedule, stage, axis, target)
    return repeated


def _tile(
    schedule: Schedule,
    stage: Stage,
    roles: _Roles,
    rows: Var,
    panels: list[Var],
    lane: Var,
    tile: Tile,
    target: Target,
    copies: dict[Expr, Stage],
) -> list[Stage]:
    """Give a contraction its register tile, and stage those of its factors not yet in `copies`.

    Returns the copy of the factor that is broadcast, if it made one.
    """
    row_tiles, row = stage.split(rows, min(tile.rows, side_length([rows])))
    reduced = _reduced_in_order(schedule, stage, roles.broadcast.value)
    stage.move_last([row_tiles, *panels, *reduced, row, lane])
    packed, broadcast = roles.packed.value, roles.broadcast.value
    if packed in copies:
        read_from(schedule, stage, copies[packed])
    elif not roles.panels and not (
        isinstance(packed, Read)
        and schedule.is_temporary(packed.tensor)
        and stride_along(schedule.offset(stage, packed), lane) == 1
    ):
        copies[packed] = _pack(schedule, stage, packed, panels, reduced, lane)
    repeated = []
    if broadcast in copies:
        read_from(schedule, stage, copies[broadcast])
    elif not isinstance(broadcast, Read):
        copies[broadcast] = copy = stage_value(schedule, stage, broadcast, "rows")
        repeated.append(copy)
        _, axis = best_lane(
            schedule, copy, (a for a in copy.loops if a not in schedule.common), target
        )
        vectorize(schedule, copy, axis, target)
    blocks, reduced = _depth_blocks(stage, reduced, block_depth(tile, target))
    stage.move_last([*blocks, row_tiles, *panels, *reduced, row, lane])
    if blocks:
        part, total = rfactor(schedule, stage, reduced), stage
    else:
        part, (total,) = stage, cache_write(schedule, stage)
    for member in (part, total):
        member.mark(row, Mark.UNROLL)
        member.mark(lane, Mark.VECTORIZE)
    unroll_terms(part, reduced[1:][-1:])
    if isinstance(broadcast, Read):
        prefetch_next_tile(schedule, part, broadcast, row, panels, target)
    if roles.panels and isinstance(packed, Read):
        tiles = math.ceil(min(side_length([unsplit(rows)]), hint(rows.extent)) / tile.rows)
        prefetch_next_panel(schedule, part, packed, row_tiles, tiles)
    return repeated


def _pack(
    schedule: Schedule, stage: Stage, value: Expr, panels: list[Var], reduced: list[Var], lane: Var
) -> Stage:
    copy = stage_value(schedule, stage, value, "packed")
    copy.lay_out(copy.loops)
    offsets = [schedule.offset(copy, read) for read in reads_in([value])]
    rows = contiguous_loop(copy, offsets[0], lane) if offsets else None
    if guards := _guards(value):
        # Masks are worked out once for all the channels.
        guarded = [axis for axis in reduced if not guards.isdisjoint(roots(axis))]
        copy.move_last([*guarded, *(axis for axis in reduced if axis not in guarded), lane])
    elif rows is not None and rows in reduced:
        unroll_for_transpose(copy, rows, lane)
    else:
        copy.move_last([*panels, lane])
    copy.mark(lane, Mark.VECTORIZE)
    return copy


def _reduced_in_order(schedule: Schedule, stage: Stage, broadcast: Expr) -> list[Var]:
    """The reduced loops, ordered so that the factor read in place is read in sequence."""
    reduced = list(filter(stage.carries, stage.loops))
    if not isinstance(broadcast, Read) or schedule.is_temporary(broadcast.tensor):
        return in_memory_order(schedule, [stage], reduced)
    at = schedule.offset(stage, broadcast)
    return sorted(reduced, key=lambda axis: -abs(hint(stride_along(at, axis) or 0)))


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


def _loops_of(stage: Stage, axes: Sequence[Var]) -> list[Var]:
    """The loops made from `axes`, in their order."""
    loops = [loop for loop in stage.loops if roots(loop)[0] in axes]
    return sorted(loops, key=lambda loop: axes.index(roots(loop)[0]))


def _guards(value: Expr) -> set[Var]:
    conditions = (c for expr in walk([value]) if isinstance(expr, When) for c in expr.conditions)
    return {variable for condition in conditions for variable in variables_of(condition)}
