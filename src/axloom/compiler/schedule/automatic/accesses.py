"""How a stage's loops walk memory, and the choices that follow from it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from axloom.compiler.schedule.automatic.sharing import merge_everywhere
from axloom.compiler.schedule.axes import roots, values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded
from axloom.ir.expr import IndexValue, Read, When, walk
from axloom.ir.graph import Map, Reduce, Scan, Scatter, example_count
from axloom.ir.index import Index, Var, hint, stride_along, variables_of
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_bytes, instructions

Lanes: TypeAlias = Mapping[Stage, Var | None]


def argument_offsets(schedule: Schedule, stage: Stage) -> dict[Read, Index]:
    """The stage's accesses to the kernel's arguments, largest tensor and writes first."""
    node = stage.node
    accesses = [*(own_element(node, result) for result in node.results), *node.reads]
    accesses.sort(key=lambda access: -example_bytes(access.tensor))
    return {a: schedule.offset(stage, a) for a in accesses if not schedule.is_temporary(a.tensor)}


def in_memory_order(schedule: Schedule, stages: Sequence[Stage], axes: Iterable[Var]) -> list[Var]:
    """`axes` from the longest stride to the shortest, as the largest tensors have them."""
    found = [item for stage in stages for item in argument_offsets(schedule, stage).items()]
    found.sort(key=lambda item: -example_bytes(item[0].tensor))

    def strides(axis: Var) -> list[float]:
        steps = (stride_along(offset, axis) for _, offset in found)
        return [-math.inf if step is None else -abs(hint(step)) for step in steps]

    return sorted(axes, key=strides)


def coalesce(schedule: Schedule, keep_apart: Sequence[Iterable[Var]] = ()) -> None:
    """Merge loops that every access walks as one, so that vectors run on across short rows.

    No loop is merged across the boundary of a group in `keep_apart`.
    """
    groups = [set(group) for group in keep_apart]
    while True:
        walks = {stage: index_walks(schedule, stage) for stage in schedule.stages}
        pairs = dict.fromkeys(
            p for s in schedule.stages for p in itertools.permutations(s.loops, 2)
        )
        for outer, inner in pairs:
            apart = any((roots(outer)[0] in g) != (roots(inner)[0] in g) for g in groups)
            if not apart and _can_coalesce(schedule, walks, outer, inner):
                merge_everywhere(schedule, outer, inner)
                break
        else:
            return


def walks_as_one(index: Index, outer: Var, inner: Var) -> bool:
    step = stride_along(index, inner)
    return step is not None and stride_along(index, outer) == step * inner.extent


def element_bytes(stage: Stage) -> int:
    """The width that sizes the stage's vectors. Narrow types are mostly widened on the way."""
    node = stage.node
    if node.result.dtype.itemsize >= 4 or not isinstance(node, Map):
        return max(node.result.dtype.itemsize, 4)
    return min(max(expr.dtype.itemsize for expr in walk(node.bodies)), 4)


def lane_cost(
    schedule: Schedule, stage: Stage, axis: Var | None, target: Target, chosen: Lanes | None = None
) -> float:
    """About how many instructions the stage takes with vectors along `axis`, or with none.

    `chosen` has the axes of earlier stages, along which their temporaries lie.
    """
    node = stage.node
    points, each = example_count(stage.loops), instructions(node.expressions) + 1.0
    if axis is None:
        return points * each
    if stage.carries(axis) and isinstance(node, Scan | Scatter):
        return math.inf
    lanes, extent = target.lanes(element_bytes(stage)), max(hint(axis.extent), 1)
    per_row = math.ceil(extent / lanes)
    for access, offset in argument_offsets(schedule, stage).items():
        step, is_write = stride_along(offset, axis), access.tensor in node.results
        if step in (0, 1) or (step == -1 and not is_write):
            each += 8 / per_row if is_write and step == 1 and extent % lanes else 0
        elif is_write:
            each += 3 * lanes
        elif is_unguarded(access) and any(stride_along(offset, a) == 1 for a in stage.loops):
            each += lanes * example_count(variables_of(offset)) / points
        else:
            each += 3 if step == 2 else 2 * lanes
    for read in node.reads:
        producer = schedule.producer(read.tensor)
        laid_along = (chosen or {}).get(producer) if producer else None
        if producer and laid_along and not producer.carries(laid_along):
            dims = producer.node.axes
            runs = {
                v for root in roots(laid_along) for v in variables_of(read.at[dims.index(root)])
            }
            if runs.isdisjoint(roots(axis)) and not read.variables.isdisjoint(roots(axis)):
                each += lanes * example_count(read.variables) / points
    cost = points / extent * per_row * each
    if stage.carries(axis) and isinstance(node, Reduce):
        # Folding the lanes together is a chain of shuffles, which nothing overlaps.
        cost += example_count(node.axes) * 8 * len(node.results) * math.log2(lanes)
    return cost


def best_lane(
    schedule: Schedule,
    stage: Stage,
    axes: Iterable[Var],
    target: Target,
    chosen: Lanes | None = None,
) -> tuple[float, Var | None]:
    choices = [*reversed(list(axes)), None]
    costs = ((lane_cost(schedule, stage, axis, target, chosen), axis) for axis in choices)
    return min(costs, key=lambda choice: choice[0])


def index_walks(schedule: Schedule, stage: Stage) -> list[Index]:
    to_loops = Rewriter(values_of(stage.loops))
    exprs = walk(stage.node.expressions)
    positions = [i for e in exprs if isinstance(e, When | IndexValue) for i in e.indices]
    return [*argument_offsets(schedule, stage).values(), *map(to_loops.index, positions)]


def _can_coalesce(
    schedule: Schedule, walks: dict[Stage, list[Index]], outer: Var, inner: Var
) -> bool:
    if (outer in schedule.shared) != (inner in schedule.shared):
        return False
    for stage, indices in walks.items():
        if (outer in stage.loops) != (inner in stage.loops):
            return False
        if outer in stage.loops:
            ordered = isinstance(stage.node, Scan | Scatter) and stage.carries(outer)
            if ordered or stage.carries(outer) != stage.carries(inner):
                return False
            if not all(walks_as_one(index, outer, inner) for index in indices):
                return False
        for edge in schedule.edges_from(stage) if outer in stage.loops else ():
            if not stage.carries(outer) and not (edge.shares(outer) and edge.shares(inner)):
                return False
    return True
