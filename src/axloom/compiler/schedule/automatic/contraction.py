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

Where the weights are the ones packed, as for an odd number of rows, a block is one panel. Its
source is fetched while the panel before it is at work. For `x @ w`, one panel would take a sliver
of each row of `w`, so a block is a *band* of panels, packed a few terms at a time.

Where several operations follow each other through the same rows, as in attention, a block is
one panel, and every stage runs on it before the next.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.schedule.automatic.accesses import (
    argument_offsets,
    best_lane,
    coalesce,
    walks_as_one,
)
from axloom.compiler.schedule.automatic.register_tiles import give_tile
from axloom.compiler.schedule.automatic.roles import Roles, assign_roles
from axloom.compiler.schedule.automatic.sharing import Sharing, merge_everywhere, share
from axloom.compiler.schedule.automatic.tiles import (
    MOST_PACKED_COLUMNS,
    Tile,
    band_width,
    block_panels,
    block_rows,
    register_tile,
    streamed_rows,
)
from axloom.compiler.schedule.automatic.triangles import limit_masked_loops
from axloom.compiler.schedule.automatic.vectors import (
    finish,
    order_private_loops,
    vectorize,
)
from axloom.compiler.schedule.axes import Inner, Outer, roots
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import cache_write
from axloom.costs import PARALLEL_WORK
from axloom.hardware import Target
from axloom.ir.expr import Expr, Read
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var, hint, stride_along
from axloom.ir.work import example_bytes, side_length, tileable_factors

_SLIGHT = 32
"""A tensor this much smaller than the result may as well be gathered."""
_BAND_BYTES = 2048
"""So much of a row is read at the speed of memory."""
_FEW = 64
_LONG = 1024
"""So many rows lose little to their last tile."""


def schedule_contractions(schedule: Schedule, target: Target) -> Sharing:
    roles = {
        stage: assign_roles(schedule, stage, factors, target)
        for stage in schedule.stages
        if (factors := tileable_factors(stage.node))
    }
    first, role = next(iter(roles.items()))
    sides = [factor.axes for r in roles.values() for factor in (r.packed, r.broadcast)]
    coalesce(schedule, [*sides, [role.panels.columns]] if role.panels else sides)
    columns = (
        role.panels.columns if role.panels else _merged_columns(schedule, first, role.packed.axes)
    )
    # A narrow panel wastes less on a length that varies, and is quicker to fetch and to pack,
    # but each one reads all the rows again.
    has_few_rows = role.is_streamed and side_length(role.broadcast.axes) < _FEW
    is_narrow = not isinstance(columns.extent, int) or (has_few_rows and not role.panels)
    itemsize = first.node.result.dtype.itemsize
    tile = register_tile(side_length([columns]), itemsize, target, is_narrow)
    if set(role.broadcast.axes) <= set(schedule.cluster.shared):
        alike = {stage: each.like(role) for stage, each in roles.items()}
        repeated = _schedule_blocks(schedule, alike, columns, _with_depth(tile, role), target)
    else:
        repeated = _schedule_chain(schedule, roles, columns, tile, target)
    work = schedule.cluster.work
    is_parallel = not isinstance(work, int) or work >= PARALLEL_WORK
    return Sharing(len(schedule.common) if is_parallel else 0, repeated)


def _with_depth(tile: Tile, roles: Roles) -> Tile:
    """Where terms lie far apart, a block has fewer of them and more columns."""
    if roles.is_banded:
        return replace(tile, depth=16 if roles.is_in_place else 64)
    return replace(tile, depth=128) if roles.stages_rows else tile


def _merged_columns(schedule: Schedule, stage: Stage, packed_axes: Sequence[Var]) -> Var:
    """The loop that panels are cut from: the packed factor's, as far as results stay in line."""
    *outer_axes, columns = _loops_of(stage, packed_axes)
    slight = max(map(example_bytes, schedule.cluster.outputs)) // _SLIGHT
    for outer in reversed(outer_axes):
        offsets = (
            at
            for other in schedule.stages
            for access, at in argument_offsets(schedule, other).items()
            if not (tileable_factors(other.node) and access in other.node.reads)
            if example_bytes(access.tensor) > slight
        )
        if not all(
            walks_as_one(o, outer, columns) for o in offsets if stride_along(o, columns) == 1
        ):
            break
        columns = merge_everywhere(schedule, outer, columns)
    return columns


def _merge_short_rows(
    schedule: Schedule, stage: Stage, axes: Sequence[Var], epilogue: Sequence[Stage]
) -> None:
    """Let tiles run on from one line of an image to the next. Each row has its own address."""
    *outer_axes, rows = _loops_of(stage, axes)
    for outer in reversed(outer_axes):
        offsets = (at for other in epilogue for at in argument_offsets(schedule, other).values())
        if hint(rows.extent) >= _LONG or not all(walks_as_one(o, outer, rows) for o in offsets):
            break
        rows = merge_everywhere(schedule, outer, rows)


def _schedule_blocks(
    schedule: Schedule, siblings: dict[Stage, Roles], columns: Var, tile: Tile, target: Target
) -> list[Stage]:
    """Contractions with the same loops, and their epilogue, in blocks of rows and columns."""
    for stage in siblings:
        if schedule.consumers(stage) == []:
            cache_write(schedule, stage)
    epilogue = [other for other in schedule.stages if other not in siblings]
    first, roles = next(iter(siblings.items()))
    if isinstance(roles.broadcast.value, Read):
        _merge_short_rows(schedule, first, roles.broadcast.axes, epilogue)
    *outer_rows, rows = _loops_of(first, roles.broadcast.axes)
    batch = [a for a in schedule.shared if a not in (columns, rows, *outer_rows)]
    _, along = best_lane(schedule, epilogue[-1], (rows, columns), target)
    unit = math.lcm(tile.rows, target.lanes(tile.itemsize)) if along is rows else tile.rows
    batches = example_count([*batch, *outer_rows])
    height, width = _block_shape(siblings, rows, columns, batches, unit, tile, target)
    of_columns = [*_loops_of(first, roles.packed.axes)[:-1], Outer(columns, width)]
    of_rows, batch = [*outer_rows, Outer(rows, height)], [a for a in batch if a not in of_columns]
    # What is packed at each call stays for every block of rows. Frozen panels pass by each.
    share(schedule, [*batch, *(of_rows + of_columns if roles.panels else of_columns + of_rows)])
    columns, rows, along_rows = Inner(columns, width), Inner(rows, height), along is rows
    copies: dict[Expr, list[Stage]] = {}
    repeated: list[Stage] = []
    for stage, roles in siblings.items():
        panel, lane = stage.split(columns, tile.width)
        repeated += give_tile(schedule, stage, roles, rows, [panel], lane, tile, target, copies)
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


def _block_shape(
    siblings: dict[Stage, Roles],
    rows: Var,
    columns: Var,
    batches: int,
    unit: int,
    tile: Tile,
    target: Target,
) -> tuple[int, int]:
    """The rows, a multiple of `unit`, and the columns of one task."""
    first, roles = next(iter(siblings.items()))
    height, width = side_length([rows]), side_length([columns])
    if roles.is_banded:
        longest = _BAND_BYTES * (2 if roles.is_in_place else 1) // tile.itemsize
        return unit * math.ceil(height / unit), band_width(width, longest, batches, tile, target)
    depth, packs = example_count(first.node.inner_axes), {r.packed.value for r in siblings.values()}
    longest = MOST_PACKED_COLUMNS * (2 if roles.stages_rows else 1)
    count = block_panels(width, depth, len(packs), tile, target, longest)
    width = tile.width * (1 if roles.is_streamed else count)
    other_tasks = batches * example_count([Outer(columns, width)])
    height_for = streamed_rows if roles.is_streamed else block_rows
    return height_for(height, depth, other_tasks, unit, tile, target), width


def _schedule_chain(
    schedule: Schedule, roles: dict[Stage, Roles], columns: Var, tile: Tile, target: Target
) -> list[Stage]:
    """Every stage runs on one panel of columns."""
    for stage in roles:
        if not schedule.is_temporary(stage.node.result):
            cache_write(schedule, stage)
    lane = Inner(columns, tile.width)
    share(schedule, [*(a for a in schedule.shared if a is not columns), Outer(columns, tile.width)])
    limit_masked_loops(schedule, lane)
    repeated: list[Stage] = []
    for stage in list(schedule.stages):
        node = stage.node
        order_private_loops(schedule, stage)
        if stage in roles:
            rows = _loops_of(stage, roles[stage].broadcast.axes)[-1]
            repeated += give_tile(schedule, stage, roles[stage], rows, [], lane, tile, target, {})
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


def _loops_of(stage: Stage, axes: Sequence[Var]) -> list[Var]:
    """The loops made from `axes`, in their order."""
    loops = [loop for loop in stage.loops if roots(loop)[0] in axes]
    return sorted(loops, key=lambda loop: axes.index(roots(loop)[0]))
