"""Depthwise convolution and pooling: neighbouring windows are folded side by side in registers.

They share their loads, and their chains of additions hide each other's latency.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import element_bytes
from axloom.compiler.schedule.automatic.vectors import (
    LONGEST_CHAIN,
    stage_strided_reads,
    windows_of,
)
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import cache_write
from axloom.hardware import Target
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var
from axloom.ir.work import instructions

_MOST_TILED = 48
"""Instructions of a kernel that is written out for each tap of several windows."""
_MOST_WINDOWS = 7


def moving_window(stages: Sequence[Stage], loops: Sequence[Var]) -> Var | None:
    """The last of `loops` along which the one reduction among `stages` moves its window."""
    reductions = [stage for stage in stages if not isinstance(stage.node, Map)]
    if len(reductions) != 1 or sum(instructions(s.node.bodies) for s in stages) > _MOST_TILED:
        return None
    (stage,) = reductions
    windows = windows_of(stage) if example_count(stage.node.inner_axes) <= LONGEST_CHAIN else {}
    return next((a for a in reversed(loops) if a in windows and windows[a] in stage.loops), None)


def own_moving_window(
    stages: Sequence[Stage], shared: Sequence[Var], width: int, target: Target
) -> Var | None:
    """The same among the loops that are not `shared`, if enough windows fit to repay a tile."""
    own = moving_window(stages, [a for stage in stages for a in stage.loops if a not in shared])
    return own if own and windows_at_once(stages, own, width, target) > 2 else None


def windows_at_once(stages: Sequence[Stage], moving: Var, width: int, target: Target) -> int:
    """As many as fill half the registers, if each has `width` lanes."""
    vectors = math.ceil(width / target.lanes(element_bytes(stages[-1])))
    most = min(max(target.vector_registers // 2 // vectors, 1), _MOST_WINDOWS)
    if not isinstance(moving.extent, int):
        return min(most, 4)
    length = max(moving.extent, 1)
    return math.ceil(length / math.ceil(length / most))


def fold_side_by_side(
    schedule: Schedule, stage: Stage, moving: Var, row: Var, lane: Var, is_near: bool
) -> None:
    """Unroll a tile's windows, `row`, under their taps. Unless its results are `is_near`, as a
    temporary of one tile is, a reduction gets accumulators."""
    taps = [t for a, t in windows_of(stage).items() if a is moving and isinstance(t.extent, int)]
    stage.move_last([*taps, row, lane])
    for loop in (*taps, row):
        stage.mark(loop, Mark.UNROLL)
    stage.mark(lane, Mark.VECTORIZE)
    if not (isinstance(stage.node, Map) or is_near):
        cache_write(schedule, stage)
    stage_strided_reads(schedule, stage, lane)
