"""The scheduler for maps, reductions and normalisations. Every stage gets the loops

    [block, thread of the rows, other loops, thread within the row, step, lane]

as far as it has their axes. A reduction within the row becomes each thread's partial result, and
a combination of those. A row that several passes read is loaded once, into registers.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from axloom.compiler.loops.ir import Mark
from axloom.compiler.loops.threads import Threads
from axloom.compiler.schedule.automatic.vectors import short_chain
from axloom.compiler.schedule.axes import roots, unsplit
from axloom.compiler.schedule.gpu.shapes import (
    MOST_HELD,
    BlockShape,
    Groups,
    choose_shape,
    merge_alike,
)
from axloom.compiler.schedule.gpu.traffic import streams_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.compiler.schedule.staging import (
    cache_write,
    can_run_ahead,
    read_from,
    recompute,
    rfactor,
    stage_value,
)
from axloom.errors import ScheduleError
from axloom.hardware import Gpu
from axloom.ir.axes import is_unguarded
from axloom.ir.dtype import DType
from axloom.ir.expr import Read
from axloom.ir.graph import Map, Reduce, example_count
from axloom.ir.index import Var, product


@dataclass
class _Roles:
    """What the loops that splitting has made are for."""

    block: Var | None = None
    row: Var | None = None
    lane: Var | None = None
    helpers: set[Var] = field(default_factory=set)


def schedule_rows(schedule: Schedule, target: Gpu) -> Threads:
    groups = merge_alike(schedule)
    shape = choose_shape(schedule, groups, streams_of(schedule), target)
    roles = _Roles()
    for stage in schedule.stages:
        _split(stage, groups, shape, roles)
    for stage in reversed(schedule.stages):
        is_long = stage.node.result.size != 1 and not _fits(stage, groups, roles)
        if is_long and isinstance(stage.node, Map) and schedule.consumers(stage):
            with contextlib.suppress(ScheduleError), schedule.atomic():
                recompute(schedule, stage)
    is_stencil = schedule.cluster.is_pointwise and bool(groups.private)
    loads = [] if is_stencil else _load_ahead(schedule, groups, shape, roles, target)
    for stage in [stage for stage in schedule.stages if isinstance(stage.node, Reduce)]:
        _accumulate(schedule, stage, roles)
    for stage in schedule.stages:
        _mark(stage, roles)
    for load in loads:  # No reader then stands among the loads, to wait for each in turn.
        for axis in _own_loops(load, groups, roles):
            if axis is not roles.lane:
                load.mark(axis, Mark.UNROLL)
    rows = shape.rows, frozenset(filter(None, [roles.row]))
    helpers = shape.helpers, frozenset(roles.helpers)
    return Threads.of(*((helpers, rows) if shape.rows_are_neighbours else (rows, helpers)))


def _split(stage: Stage, groups: Groups, shape: BlockShape, roles: _Roles) -> None:
    private = [axis for axis in groups.private if axis in stage.loops]
    helped = shape.helped if shape.helped in private else None
    if helped is None and shape.helpers > 1 and example_count(private) >= shape.helpers:
        helped = max(private, key=lambda axis: example_count([axis]))
    coarse = {axis: axis for axis in stage.loops}
    lanes = []
    if shape.vectorized in coarse:
        coarse[shape.vectorized], roles.lane = stage.split(shape.vectorized, shape.lanes)
        lanes.append(roles.lane)
    order: list[Var] = []
    if groups.shared:
        block, roles.row = stage.split(coarse[groups.shared], shape.rows)
        roles.block, *turn = stage.split(block, shape.turns) if shape.turns > 1 else [block]
        order += [roles.block, roles.row, *turn]
    others = [axis for axis in private if axis is not helped]
    # A thread's own terms go innermost, unless all the stages are to stand in their loop.
    is_late = {a: stage.carries(a) and not _is_common(a, groups, shape) for a in others}
    order += (coarse[axis] for axis in others if not is_late[axis])
    inner = [coarse[axis] for axis in others if is_late[axis]]
    if helped and shape.helpers > 1:
        step, helper = stage.split(coarse[helped], shape.helpers)
        roles.helpers.add(helper)
        order += [helper, *inner, step] if stage.carries(helped) else [helper, step, *inner]
    elif helped:
        order += [coarse[helped], *inner]
    stage.reorder([*order, *(() if helped else inner), *lanes])


def _is_common(axis: Var, groups: Groups, shape: BlockShape) -> bool:
    return axis in groups.passing and shape.helped not in (None, *groups.passing)


def _own_loops(stage: Stage, groups: Groups, roles: _Roles) -> list[Var]:
    """Those that one thread runs through, inside the loops that all the stages can stand in."""
    helped = {unsplit(helper) for helper in roles.helpers}
    loops = [axis for axis in stage.loops if axis not in (roles.block, roles.row, *roles.helpers)]
    is_awaited = len(groups.passing) < len(groups.private)
    while is_awaited and loops and loops[0] in groups.passing and loops[0] not in helped:
        del loops[0]
    return loops


def _fits(stage: Stage, groups: Groups, roles: _Roles) -> bool:
    held = product(axis.extent for axis in _own_loops(stage, groups, roles))
    return isinstance(held, int) and held <= MOST_HELD


def _load_ahead(
    schedule: Schedule, groups: Groups, shape: BlockShape, roles: _Roles, target: Gpu
) -> list[Stage]:
    """Stage the reads that stream, as far as the registers go."""
    readers: dict[Read, list[Stage]] = {}
    for stage in schedule.stages:
        if isinstance(stage.node, Map | Reduce) and _fits(stage, groups, roles):
            for read in stage.node.reads:
                if _streams(schedule, stage, read):
                    readers.setdefault(read, []).append(stage)
    room = (
        target.vector_registers * target.block_threads // max(shape.helpers, target.block_threads)
    )
    loads: list[Stage] = []
    for read, (first, *others) in sorted(readers.items(), key=lambda item: -len(item[1])):
        own = _own_loops(first, groups, roles)
        size = example_count(own) * max(read.dtype.itemsize, 4) // 4
        others = [other for other in others if set(other.loops) == set(first.loops)]
        takes_steps = example_count(axis for axis in own if axis is not roles.lane) > 1
        if (others or takes_steps) and (size <= room or not loads):
            room -= size
            loads.append(stage_value(schedule, first, read, f"{read.tensor.name}_held"))
            for other in others:
                read_from(schedule, other, loads[-1])
    return loads


def _streams(schedule: Schedule, stage: Stage, read: Read) -> bool:
    """Whether each iteration of the stage reads an element of its own."""
    return (
        read.tensor in schedule.cluster.inputs
        and read.variables.issuperset(root for axis in stage.loops for root in roots(axis))
        and is_unguarded(read)
        and can_run_ahead(stage.node, read)
    )


def _accumulate(schedule: Schedule, stage: Stage, roles: _Roles) -> None:
    reduced = list(filter(stage.carries, stage.loops))
    if helpers := [axis for axis in reduced if axis in roles.helpers]:
        reduced.remove(helpers[0])
        total, stage = stage, rfactor(schedule, stage, reduced)
        total.move_last(helpers)
    if (chain := short_chain(stage, reduced)) != reduced:  # Float64 adds up the chains' totals.
        if chain:
            rfactor(schedule, stage, chain)
        cache_write(schedule, stage, DType.FLOAT64)


def _mark(stage: Stage, roles: _Roles) -> None:
    combines = any(axis in roles.helpers and stage.carries(axis) for axis in stage.loops)
    for axis in stage.loops:
        if axis is roles.block:
            stage.mark(axis, Mark.BLOCK)
        elif axis is roles.row or axis in roles.helpers:
            stage.mark(axis, Mark.COMBINE if stage.carries(axis) else Mark.THREAD)
        elif axis is roles.lane and not combines:
            stage.mark(axis, Mark.VECTORIZE)
