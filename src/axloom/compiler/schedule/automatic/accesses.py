"""Orders, merges, shares and prices loops by how they walk memory. Every scheduler starts here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom import costs
from axloom.compiler.schedule.axes import Inner, Merged, Outer, roots, unsplit, values_of
from axloom.compiler.schedule.replay import replay
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, is_window, repeating_loops, shuffled_axes, walks_as_one
from axloom.ir.combiners import PRODUCT, SUM
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, IndexValue, Read, When, example_bytes, lookups_in, walk
from axloom.ir.graph import Compute, Map, Reduce, Scan, Sort, example_count
from axloom.ir.index import Index, Quotient, Var, hint, stride_along, terms_of, variables_of
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ir.work import instructions

VectorAxes: TypeAlias = Mapping[Stage, Var | None]
"""The loop that each stage vectorizes, or None for a scalar stage."""


@dataclass(frozen=True)
class OuterLoops:
    """What a scheduler has decided about the loops that all stages have in common."""

    parallel: int
    """How many of them the threads divide."""
    repeated: Sequence[Stage] = ()
    """Stages to compute inside all of them, even the ones that they do not depend on."""


def is_worth_threads(schedule: Schedule) -> bool:
    work = schedule.cluster.work
    return not isinstance(work, int) or work >= costs.PARALLEL_WORK


def merge_everywhere(schedule: Schedule, outer: Var, inner: Var) -> Var:
    """Merge two loops in every stage that has both."""
    for stage in schedule.stages:
        if outer in stage.loops and inner in stage.loops:
            stage.merge(outer, inner)
    merged = Merged(outer, inner)
    if outer in schedule.shared and inner in schedule.shared:
        schedule.shared = [merged if a is inner else a for a in schedule.shared if a is not outer]
    return merged


def share(schedule: Schedule, loops: Sequence[Var]) -> None:
    """Make `loops`, which are derived from the shared axes, the outermost of every stage.

    The last stage is transformed and replayed onto its producers. A stage that the replay does not
    reach, such as one that only reads the same input, is then transformed in the same way.
    """
    for stage in reversed(schedule.stages):
        own = [axis for axis in loops if stage.can_derive(axis)]
        if stage.loops[: len(own)] != own:
            stage.lead_with(own)
            if schedule.edges_into(stage):
                replay(schedule, stage, len(own), schedule.selection)
    schedule.common = list(loops)


def share_loops(
    schedule: Schedule, outer: Sequence[Var], target: Target, task_work: int | None = None
) -> OuterLoops:
    """Make `outer` the first loops of every stage, and divide them into tasks for the threads."""
    loops, parallel = list(outer), 0
    if is_worth_threads(schedule):
        fewest = costs.STREAMING_TASKS_PER_CORE * target.cores
        tasks = hint(schedule.cluster.work) // (task_work or costs.TASK_WORK)
        grain = example_count(loops) // max(tasks, fewest)
        if example_count(loops[:-1]) >= fewest:  # Then no row need be cut.
            grain = max(grain, example_count(loops[-1:]))
        parallel = len(loops)
        while parallel > 1 and grain >= example_count(loops[parallel - 1 : parallel]):
            parallel -= 1
            grain //= max(hint(loops[parallel].extent), 1)
        if grain > 1:
            factor, axis = 1 << (grain.bit_length() - 1), loops[parallel - 1]
            loops[parallel - 1 : parallel] = Outer(axis, factor), Inner(axis, factor)
    share(schedule, loops)
    return OuterLoops(parallel)


def argument_offsets(schedule: Schedule, stage: Stage) -> dict[Read, Index]:
    """The offset of each access to an argument: the largest tensor first, then writes first."""
    node = stage.node
    accesses = [*(own_element(node, result) for result in node.results), *node.reads]
    accesses.sort(key=lambda access: -example_bytes(access.tensor))
    return {a: schedule.offset(stage, a) for a in accesses if not schedule.is_temporary(a.tensor)}


def in_memory_order(schedule: Schedule, stages: Sequence[Stage], axes: Iterable[Var]) -> list[Var]:
    """`axes` from the longest stride to the shortest. The largest tensor decides first.

    A position that only one of them looks up counts as moving one step at a time, as in resizing.
    """
    axes = list(axes)
    found = [item for stage in stages for item in argument_offsets(schedule, stage).items()]
    found.sort(key=lambda item: -example_bytes(item[0].tensor))

    lookups = lookups_in(offset for _, offset in found)

    def strides(axis: Var) -> list[float]:
        own = {each: axis for each in lookups if each.variables.intersection(axes) == {axis}}
        steps = (stride_along(substitute(offset, own), axis) for _, offset in found)
        return [-math.inf if step is None else -abs(hint(step)) for step in steps]

    return sorted(axes, key=strides)


def coalesce(schedule: Schedule, keep_apart: Sequence[Iterable[Var]] = ()) -> None:
    """Merge loops that every access walks as one, so that a vector can span several short rows.

    No loop is merged across the boundary of a group in `keep_apart`.
    """
    groups = [set(group) for group in keep_apart]
    while True:
        walks = {stage: index_walks(schedule, stage) for stage in schedule.stages}
        pairs = (p for s in schedule.stages for p in itertools.permutations(s.loops, 2))
        for outer, inner in dict.fromkeys(pairs):
            apart = any((roots(outer)[0] in g) != (roots(inner)[0] in g) for g in groups)
            if not apart and _can_coalesce(schedule, walks, outer, inner):
                merge_everywhere(schedule, outer, inner)
                break
        else:
            return


def coalesce_parts(schedule: Schedule) -> None:
    """Merge the rows of a copy whose parts meet only between rows, as in a `cat` of whole tensors.
    `loops/pieces.py` then copies each part as one run."""
    stage, *others = schedule.stages
    if others or not isinstance(stage.node, Map) or len(schedule.shared) < 2:
        return
    *_, rows, row = in_memory_order(schedule, [stage], schedule.shared)
    first, *rest = *roots(rows), *roots(row)
    exprs, offsets = walk(stage.node.bodies), argument_offsets(schedule, stage).values()
    borders = [condition for e in exprs if isinstance(e, When) for condition in e.conditions]
    if (
        all(isinstance(expr, When | Read | Const) for expr in exprs)
        and all(stride_along(at, row) == 1 and walks_as_one(at, rows, row) for at in offsets)
        and all(stride_along(border, first) in (-1, 0, 1) for border in borders)
        and all(variables_of(border).isdisjoint(rest) for border in borders)
    ):
        merge_everywhere(schedule, rows, row)


def element_bytes(stage: Stage) -> int:
    """The element size that sets the vector width. Narrow types are usually widened to 4 bytes."""
    node = stage.node
    if node.result.dtype.itemsize >= 4 or not isinstance(node, Map):
        return max(node.result.dtype.itemsize, 4)
    return min(max(expr.dtype.itemsize for expr in walk(node.bodies)), 4)


def is_short_stride(offset: Index, axis: Var) -> bool:
    """Whether vectors along `axis` can be shuffled out of whole registers."""
    return stride_along(offset, axis) in range(-1, costs.SHUFFLED_STRIDE + 1)


def interleaved_loop(
    schedule: Schedule, stage: Stage, lane: Var, among: Iterable[Var]
) -> Var | None:
    """A short loop that fills the gaps between the elements that a map writes along `lane`, as a
    pixel's colours do. Unrolled around the lanes, it lets whole registers be stored."""
    node = stage.node
    if not isinstance(node, Map) or schedule.is_temporary(node.result):
        return None
    at = schedule.offset(stage, own_element(node, node.result))
    short = next((axis for axis in among if stride_along(at, axis) == 1), None)
    if short is None or short is lane or short.extent != stride_along(at, lane):
        return None
    return short if may_interleave(node, short.extent) else None


def may_interleave(node: Compute, count: Index) -> bool:
    is_few = count in range(2, costs.MOST_INTERLEAVED + 1)
    return is_few and hint(count) * instructions(node.bodies) <= costs.SHORT_ROWS_INSTRUCTIONS


def lane_cost(
    schedule: Schedule,
    stage: Stage,
    axis: Var | None,
    target: Target,
    chosen: VectorAxes | None = None,
) -> float:
    """About how many instructions the stage takes with vectors along `axis`, or with none.

    `chosen` has the vector axes of earlier stages, along which their temporaries are contiguous.
    """
    node = stage.node
    points, each = example_count(stage.loops), instructions(node.expressions) + 1.0
    if axis is None:
        return points * each
    if isinstance(node, Reduce) and node.ragged and node.ragged.loop in roots(axis):
        return math.inf
    if isinstance(node, Sort) or (stage.keeps_order(axis) and not scans_in_any_order(node)):
        return math.inf
    lanes, extent = target.lanes(element_bytes(stage)), max(hint(axis.extent), 1)
    per_row = math.ceil(extent / lanes)
    private = [loop for loop in stage.loops if loop not in schedule.shared]
    offsets = argument_offsets(schedule, stage)
    for access, offset in offsets.items():
        step, is_write = stride_along(offset, axis), access.tensor in node.results
        if step in (0, 1) or (step == -1 and not is_write):
            has_masked_tail = is_write and step == 1 and extent % lanes
            each += costs.MASKED_STORE_INSTRUCTIONS / per_row if has_masked_tail else 0
        elif is_sum_of_products(node) and unsplit(axis) in repeating_loops(access):
            each += 1
        elif is_write and interleaved_loop(schedule, stage, axis, private):
            each += hint(step or 0)
        elif is_write:
            each += costs.SCATTER_LANE_INSTRUCTIONS * lanes
        elif step and is_short_stride(offset, axis) and extent >= lanes:
            each += costs.ALTERNATE_LOAD_INSTRUCTIONS * hint(step) / 2
        elif isinstance(node, Map) and _repeats_a_run(offset, axis):
            each += costs.ALTERNATE_LOAD_INSTRUCTIONS
        elif is_unguarded(access) and any(stride_along(offset, a) == 1 for a in stage.loops):
            each += lanes * example_count(variables_of(offset)) / points  # It is transposed once.
        elif (
            step == 2 or axis in shuffled_axes(access).values() or _is_margin(access, offsets, axis)
        ):
            each += costs.ALTERNATE_LOAD_INSTRUCTIONS
        else:
            each += costs.GATHER_LANE_INSTRUCTIONS * lanes
    for read in node.reads:
        producer = schedule.producer(read.tensor)
        laid_along = (chosen or {}).get(producer) if producer else None
        if producer and laid_along and not producer.carries(laid_along):
            at = dict(zip(producer.node.axes, read.at))
            runs = {v for root in roots(laid_along) for v in variables_of(at[root])}
            if runs.isdisjoint(roots(axis)) and not read.variables.isdisjoint(roots(axis)):
                each += lanes * example_count(read.variables) / points
    if isinstance(node, Scan) and stage.carries(axis):
        each += costs.SCAN_STEP_INSTRUCTIONS * len(node.results) * math.log2(lanes)
    cost = points / extent * per_row * each
    if stage.carries(axis) and isinstance(node, Reduce):
        folds = example_count(node.axes) * len(node.results)
        cost += folds * costs.LANE_FOLD_INSTRUCTIONS * math.log2(lanes)
    return cost


def _repeats_a_run(offset: Index, axis: Var) -> bool:
    """Whether lanes take each of some adjacent elements a few times, as in `x[k // 2]`."""
    match [term for term in terms_of(offset) if any(axis in a.variables for a in term[0])]:
        case [((Quotient(numerator=numerator, divisor=int()),), 1)]:
            return stride_along(numerator, axis) == 1
    return False


def _is_margin(read: Read, offsets: Mapping[Read, Index], axis: Var) -> bool:
    """Whether `read` is chosen only beside a plain run of the same tensor, as a reflection is."""
    runs = (
        r for r, at in offsets.items() if r.tensor is read.tensor and stride_along(at, axis) == 1
    )
    return not read.children and any(not is_unguarded(run) for run in runs)


def scans_in_any_order(node: Compute) -> bool:
    """Whether `node` is a scan that vectors may regroup. A sum or product of floats would round
    and overflow where a plain loop does not, unless its terms were widened to float64."""
    if not isinstance(node, Scan):
        return False
    if node.combiner not in (SUM, PRODUCT) or not node.result.dtype.is_float:
        return True
    body = node.bodies[0]
    is_widened = isinstance(body, Call) and body.op == "cast"
    return node.result.dtype is DType.FLOAT64 and is_widened


def best_lane(
    schedule: Schedule,
    stage: Stage,
    axes: Iterable[Var],
    target: Target,
    chosen: VectorAxes | None = None,
) -> tuple[float, Var | None]:
    """The cost and the axis of the cheapest vectorization. Inner loops win ties."""
    choices = [*reversed(list(axes)), None]
    priced = ((lane_cost(schedule, stage, axis, target, chosen), axis) for axis in choices)
    return min(priced, key=lambda choice: choice[0])


def index_walks(schedule: Schedule, stage: Stage) -> list[Index]:
    """The stage's offsets into arguments, conditions and index values, in terms of its loops.

    A lookup counts as 0, since what it reads is listed too.
    """
    to_loops = Rewriter(values_of(stage.loops))
    exprs = walk(stage.node.expressions)
    positions = [i for e in exprs if isinstance(e, When | IndexValue) for i in e.indices]
    walks = [*argument_offsets(schedule, stage).values(), *map(to_loops.index, positions)]
    return list(map(Rewriter(dict.fromkeys(lookups_in(walks), 0)).index, walks))


def _can_coalesce(
    schedule: Schedule, walks: dict[Stage, list[Index]], outer: Var, inner: Var
) -> bool:
    if (outer in schedule.shared) != (inner in schedule.shared):
        return False
    for stage, indices in walks.items():
        if (outer in stage.loops) != (inner in stage.loops):
            return False
        if outer not in stage.loops:
            continue
        if stage.keeps_order(outer) or stage.carries(outer) != stage.carries(inner):
            return False
        if not all(walks_as_one(index, outer, inner) for index in indices):
            return False
        own = (i for r in stage.node.reads if schedule.is_temporary(r.tensor) for i in r.at)
        windows = {v for index in own if is_window(index, stage.node) for v in variables_of(index)}
        if not windows.isdisjoint((*roots(outer), *roots(inner))):
            return False  # The rows of a padded temporary are longer than these loops.
        edges = () if stage.carries(outer) else schedule.edges_from(stage)
        if not all(edge.shares(outer) and edge.shares(inner) for edge in edges):
            return False
    return True
