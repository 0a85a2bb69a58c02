"""The schedule of a cluster on a GPU: transform loops, bind them to blocks and threads, inline.

Except for transposes, which have their own scheduler, every stage gets the loops

    [block, thread of the rows, other loops, thread within the row, step, lane]

as far as it has their axes. A reduction within the row becomes a partial result in each thread, and
a combination of those. A row that several stages read is loaded once, into registers.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.loops.threads import Threads
from axloom.compiler.schedule.automatic.vectors import short_chain
from axloom.compiler.schedule.axes import roots, unsplit
from axloom.compiler.schedule.gpu.shapes import (
    BlockShape,
    GpuLoops,
    choose_shape,
    global_accesses,
    merge_alike,
)
from axloom.compiler.schedule.gpu.transposes import schedule_transposes
from axloom.compiler.schedule.inlining import inline_by_footprint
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
from axloom.ir.axes import LoopGroups, is_unguarded, offset, point_of, real_axes, with_loops
from axloom.ir.dtype import DType
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute, Map, Reduce, example_count
from axloom.ir.index import Var, product, stride_along
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter, redirecting


def gpu_schedule(cluster: Cluster, target: Gpu, inlining: bool = True) -> tuple[Schedule, Threads]:
    """Even without `inlining`, one thread runs the same iterations of every stage."""
    schedule = Schedule(_with_write_only_outputs(_tied_through_inputs(cluster)))
    threads = schedule_transposes(schedule, target) or schedule_rows(schedule, target)
    if inlining and len(schedule.stages) > 1:
        # Repeating a stage would nest a thread loop in itself.
        inline_by_footprint(schedule, target, may_repeat=False)
    return schedule, threads


def _tied_through_inputs(cluster: Cluster) -> Cluster:
    """Tie loops that walk an input alike, so that their stages can share its loads."""
    if cluster.is_pointwise or len(cluster.nodes) == 1:
        return cluster
    groups = LoopGroups((node, loop) for node in cluster.nodes for loop in node.loops)
    first: dict[object, tuple[Compute, Var]] = {}
    for node, loop in list(groups.groups):
        groups.tie(first.setdefault(loop, (node, loop)), (node, loop))
    for node in cluster.nodes:
        for read in (read for read in node.reads if read.tensor in cluster.inputs):
            for loop in real_axes(node.loops):
                if step := stride_along(offset(read), loop):
                    walk = read.tensor, step, loop.extent
                    groups.tie(first.setdefault(walk, (node, loop)), (node, loop))
    names = {key: next(iter(group.values())) for key, group in groups.groups.items()}
    nodes = (with_loops(n, {loop: names[n, loop] for loop in n.loops}) for n in cluster.nodes)
    return replace(cluster, nodes=tuple(nodes))


def _with_write_only_outputs(cluster: Cluster) -> Cluster:
    """Compute in temporaries and copy to the outputs, so that no thread reads an output."""
    read = {tensor for node in cluster.nodes for tensor in node.inputs}
    local = {
        result: Tensor(f"{result.name}_local", result.shape, result.dtype)
        for node in cluster.nodes
        for result in node.results
        if result in cluster.outputs and (result in read or isinstance(node, Reduce))
    }
    rewriter, nodes = Rewriter(replace=redirecting(local)), list[Compute]()
    for node in cluster.nodes if local else ():
        results = tuple(local.get(result, result) for result in node.results)
        nodes.append(node.rewritten(rewriter, results=results))
        nodes += (
            Map((result,), node.axes, (local[result][point_of(node.axes)],), node.origins)
            for result in node.results
            if result in local
        )
    return replace(cluster, nodes=tuple(nodes)) if local else cluster


@dataclass
class _LoopRoles:
    """The loops that splitting has made, by the mark that each will get."""

    block: Var | None = None
    row: Var | None = None
    lane: Var | None = None
    helpers: set[Var] = field(default_factory=set)


def schedule_rows(schedule: Schedule, target: Gpu) -> Threads:
    groups = merge_alike(schedule)
    shape = choose_shape(schedule, groups, global_accesses(schedule), target)
    roles = _LoopRoles()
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
    for load in loads:  # Unrolled, so that all the loads are issued before their first use.
        for axis in _own_loops(load, groups, roles):
            if axis is not roles.lane:
                load.mark(axis, Mark.UNROLL)
    rows = shape.rows, frozenset(filter(None, [roles.row]))
    helpers = shape.helpers, frozenset(roles.helpers)
    return Threads.of(*((helpers, rows) if shape.rows_are_neighbours else (rows, helpers)))


def _split(stage: Stage, groups: GpuLoops, shape: BlockShape, roles: _LoopRoles) -> None:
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
    # A thread's own reduced loops go innermost, unless all the stages will share them.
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


def _is_common(axis: Var, groups: GpuLoops, shape: BlockShape) -> bool:
    return axis in groups.passing and shape.helped not in (None, *groups.passing)


def _own_loops(stage: Stage, groups: GpuLoops, roles: _LoopRoles) -> list[Var]:
    """The loops that one thread runs for `stage`, inside those that all the stages can share."""
    helped = {unsplit(helper) for helper in roles.helpers}
    loops = [axis for axis in stage.loops if axis not in (roles.block, roles.row, *roles.helpers)]
    is_awaited = len(groups.passing) < len(groups.private)
    while is_awaited and loops and loops[0] in groups.passing and loops[0] not in helped:
        del loops[0]
    return loops


def _fits(stage: Stage, groups: GpuLoops, roles: _LoopRoles) -> bool:
    held = product(axis.extent for axis in _own_loops(stage, groups, roles))
    return isinstance(held, int) and held <= costs.GPU_HELD_ELEMENTS


def _load_ahead(
    schedule: Schedule, groups: GpuLoops, shape: BlockShape, roles: _LoopRoles, target: Gpu
) -> list[Stage]:
    """Copy the streamed reads into registers ahead of their use, while registers last."""
    readers: dict[Read, list[Stage]] = {}
    for stage in schedule.stages:
        if isinstance(stage.node, Map | Reduce) and _fits(stage, groups, roles):
            for read in stage.node.reads:
                if _is_streamed(schedule, stage, read):
                    readers.setdefault(read, []).append(stage)
    threads = max(shape.helpers, target.block_threads)
    room = target.vector_registers * target.block_threads // threads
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


def _is_streamed(schedule: Schedule, stage: Stage, read: Read) -> bool:
    """Whether each iteration of the stage reads an element of its own."""
    return (
        read.tensor in schedule.cluster.inputs
        and read.variables.issuperset(root for axis in stage.loops for root in roots(axis))
        and is_unguarded(read)
        and can_run_ahead(stage.node, read)
    )


def _accumulate(schedule: Schedule, stage: Stage, roles: _LoopRoles) -> None:
    reduced = list(filter(stage.carries, stage.loops))
    if helpers := [axis for axis in reduced if axis in roles.helpers]:
        reduced.remove(helpers[0])
        total, stage = stage, rfactor(schedule, stage, reduced)
        total.move_last(helpers)
    if (chain := short_chain(stage, reduced)) != reduced:  # Partial sums are added in float64.
        if chain:
            rfactor(schedule, stage, chain)
        cache_write(schedule, stage, DType.FLOAT64)


def _mark(stage: Stage, roles: _LoopRoles) -> None:
    combines = any(axis in roles.helpers and stage.carries(axis) for axis in stage.loops)
    for axis in stage.loops:
        if axis is roles.block:
            stage.mark(axis, Mark.BLOCK)
        elif axis is roles.row or axis in roles.helpers:
            stage.mark(axis, Mark.COMBINE if stage.carries(axis) else Mark.THREAD)
        elif axis is roles.lane and not combines:
            stage.mark(axis, Mark.VECTORIZE)
