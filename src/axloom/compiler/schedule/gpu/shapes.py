"""The shape of a block: how many rows it takes, and how many threads work on each.

A *row* is one iteration of the loops that all stages share. A pointwise kernel has one thread for
each row, a softmax has a warp or more along each, and a column reduction has consecutive threads on
consecutive rows. The kernel's accesses to global memory decide which applies.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom import costs
from axloom.compiler.loops.ir import Mark
from axloom.compiler.loops.widening import is_aligned_run
from axloom.compiler.schedule.automatic.accesses import in_memory_order, merge_everywhere
from axloom.compiler.schedule.automatic.streaming import overlapping_rows
from axloom.compiler.schedule.axes import Inner, Outer, roots, values_of
from axloom.compiler.schedule.inlining import descendants
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.hardware import Gpu
from axloom.ir.axes import offset
from axloom.ir.expr import Read
from axloom.ir.graph import Reduce, Scan, Scatter, example_count
from axloom.ir.index import Var, hint, next_power_of_two
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_step


@dataclass(frozen=True)
class GpuLoops:
    """A kernel's loops, after those that every stage treats alike have been merged."""

    shared: Var | None
    """The loop over rows, which every stage has and whose iterations are independent."""
    private: tuple[Var, ...]
    """The other loops: the `passing` ones first, and otherwise from the longest stride."""
    passing: frozenset[Var]
    """The private loops that all stages can share, since none waits for a reduction over them."""

    @property
    def loops(self) -> tuple[Var, ...]:
        return (self.shared, *self.private) if self.shared else self.private


def independent_loops(schedule: Schedule) -> list[Var]:
    """The loops whose iterations are independent, from the longest stride to the shortest."""
    last = schedule.stages[-1]
    loops = last.loops if isinstance(last.node, Scatter) else schedule.shared
    return in_memory_order(schedule, schedule.stages, loops)


def merge_alike(schedule: Schedule) -> GpuLoops:
    stages, shared = schedule.stages, independent_loops(schedule)
    merge = functools.partial(merge_everywhere, schedule)
    if schedule.cluster.is_pointwise and (rows := overlapping_rows(stages, shared[:-1])):
        return _with_rows_in_turn(schedule, shared, rows)
    others = dict.fromkeys(axis for stage in stages for axis in stage.loops if axis not in shared)
    alike: dict[object, list[Var]] = defaultdict(list)
    for axis in in_memory_order(schedule, stages, others):
        is_ordered = any(stage.keeps_order(axis) for stage in stages)
        alike[axis if is_ordered else tuple(_role(schedule, s, axis) for s in stages)].append(axis)
    private: list[Var] = []
    for axes in alike.values():
        is_short = example_count(axes) <= costs.GPU_UNROLLED_POINTS
        private += axes if is_short else [functools.reduce(merge, axes)]
    blocking = [s for s in stages if isinstance(s.node, Reduce) and _is_blocking(schedule, s)]
    passing = frozenset(a for a in private if not any(stage.carries(a) for stage in blocking))
    private.sort(key=lambda axis: axis not in passing)
    return GpuLoops(functools.reduce(merge, shared) if shared else None, tuple(private), passing)


def _with_rows_in_turn(schedule: Schedule, shared: list[Var], rows: Var) -> GpuLoops:
    """One thread takes a few rows of a stencil, and loads what they have in common once."""
    (stage,) = schedule.stages
    shared[shared.index(rows)], few = stage.split(rows, costs.GPU_STENCIL_ROWS)
    stage.mark(few, Mark.UNROLL)
    return GpuLoops(functools.reduce(stage.merge, shared), (few,), frozenset([few]))


def _role(schedule: Schedule, stage: Stage, axis: Var) -> object:
    if axis not in stage.loops:
        return None
    return stage.carries(axis), *(edge.shares(axis) for edge in schedule.edges_from(stage))


def _is_blocking(schedule: Schedule, reduction: Stage) -> bool:
    """Whether a stage that depends on `reduction` runs over the reduced loops again."""
    reduced = set(filter(reduction.carries, reduction.loops))
    return any(not reduced.isdisjoint(stage.loops) for stage in descendants(schedule, reduction))


@dataclass(frozen=True)
class BlockShape:
    rows: int
    """How many different rows a block's threads work on."""
    helpers: int
    """How many threads share one row."""
    helped: Var | None
    """The loop that those threads divide among themselves, in the stages that have it."""
    rows_are_neighbours: bool
    """Whether consecutive threads take different rows, rather than parts of one."""
    vectorized: Var | None
    lanes: int
    turns: int = 1
    """How many rows a thread takes in turn, so that more loads are in flight."""


@dataclass(frozen=True)
class _MainAccess:
    """How a thread accesses the kernel's largest tensor."""

    contiguous: Var | None
    lanes: int
    itemsize: int
    rows: int
    """The number of rows. If the lanes lie across rows, each vector counts as one."""

    @property
    def vectors(self) -> tuple[Var | None, int]:
        return (self.contiguous if self.lanes > 1 else None), self.lanes

    @property
    def bytes(self) -> int:
        return self.lanes * self.itemsize

    @property
    def segment(self) -> int:
        """How many threads one memory transaction serves."""
        return max(costs.GPU_SEGMENT_BYTES // self.bytes, 1)


def choose_shape(
    schedule: Schedule, groups: GpuLoops, accesses: Sequence[GlobalAccess], target: Gpu
) -> BlockShape:
    loops = groups.loops[:1] if schedule.cluster.is_pointwise else groups.loops
    contiguous = contiguous_loop(accesses, loops) or groups.shared
    is_scan = any(isinstance(stage.node, Scan) for stage in schedule.stages)
    lanes = vector_lanes(accesses, contiguous, target) if contiguous and not is_scan else 1
    itemsize = accesses[0].access.dtype.itemsize
    rows = _count(groups.shared)
    if contiguous is groups.shared:
        # Narrow the vectors rather than leave multiprocessors idle.
        is_reduction = not schedule.cluster.is_pointwise
        while lanes > 1 and is_reduction and rows // lanes < target.cores * target.warp // 8:
            lanes //= 2
        rows = -(-rows // lanes)
    access = _MainAccess(contiguous, lanes, itemsize, rows)
    if is_scan or schedule.cluster.is_pointwise or not groups.private:
        return _one_thread_a_row(groups, access, target)
    if contiguous in groups.private and _count(contiguous) * itemsize > costs.GPU_SHORT_ROW_BYTES:
        return _along_the_row(contiguous, groups, access, target)
    return _across_the_rows(schedule, groups, access, target)


def _one_thread_a_row(groups: GpuLoops, access: _MainAccess, target: Gpu) -> BlockShape:
    turns = min(costs.GPU_BYTES_IN_FLIGHT // access.bytes, access.rows // target.busy_threads, 4)
    turns = 1 if groups.private else max(turns, 1)
    return BlockShape(target.block_threads, 1, None, True, *access.vectors, turns)


def _along_the_row(loop: Var, groups: GpuLoops, access: _MainAccess, target: Gpu) -> BlockShape:
    """The shape for rows that are contiguous in memory."""
    length = _count(loop)
    enough = min(next_power_of_two(-(-length // access.lanes)), target.most_threads)
    can_hold = loop not in groups.passing and isinstance(loop.extent, int)
    can_hold = can_hold and length <= target.most_threads * costs.GPU_HELD_ELEMENTS
    most = target.most_threads if can_hold else target.most_threads // 2
    wanted = min(next_power_of_two(-(-length // costs.GPU_ROW_ELEMENTS)), most)
    helpers = min(max(wanted, access.segment, _helpers_to_be_busy(access, target)), enough)
    others = max(target.block_threads // helpers, 1)
    return BlockShape(others, helpers, loop, False, *access.vectors)


def _across_the_rows(
    schedule: Schedule, groups: GpuLoops, access: _MainAccess, target: Gpu
) -> BlockShape:
    """The shape for strided or short rows. Threads share a row only to keep the GPU busy."""
    heaviest = max(schedule.stages, key=lambda stage: example_count(stage.loops))
    helped = max([a for a in groups.private if a in heaviest.loops] or groups.private, key=_count)
    length = _count(helped) // (access.lanes if helped is access.contiguous else 1)
    are_neighbours, fewest_rows = access.contiguous is groups.shared, 1
    if are_neighbours:
        fewest_rows = min(next_power_of_two(access.rows), max(access.segment // 4, 4))
    useful = next_power_of_two(length // costs.GPU_FEWEST_TERMS)
    helpers = _helpers_to_be_busy(access, target)
    if helped not in groups.passing:
        helpers = max(helpers, next_power_of_two(length * access.lanes // costs.GPU_HELD_ELEMENTS))
    helpers = min(helpers, useful, target.most_threads // fewest_rows)
    others = max(target.block_threads // helpers, fewest_rows)
    return BlockShape(others, helpers, helped, are_neighbours, *access.vectors)


def _helpers_to_be_busy(access: _MainAccess, target: Gpu) -> int:
    return next_power_of_two(target.busy_threads // max(access.rows, 1))


def _count(loop: Var | None) -> int:
    return max(hint(loop.extent), 1) if loop else 1


@dataclass(frozen=True)
class GlobalAccess:
    """A read or write of one of the kernel's arguments, which are in global memory."""

    stage: Stage
    access: Read
    is_write: bool

    @cached_property
    def bytes(self) -> int:
        access = self.access
        elements = min(example_count(access.variables), hint(access.tensor.size))
        return elements * access.dtype.itemsize

    @cached_property
    def along(self) -> Var | None:
        """The operation's loop along which the access has the shortest stride."""
        at = offset(self.access)
        loops = reversed(self.stage.node.loops)
        steps = {loop: example_step(at, loop) for loop in loops}
        return min(filter(steps.get, steps), key=steps.__getitem__, default=None)


def global_accesses(schedule: Schedule) -> list[GlobalAccess]:
    """The accesses that move enough bytes to matter, the largest first."""
    found: dict[Read, GlobalAccess] = {}
    for stage in schedule.stages:
        writes = [own_element(stage.node, result) for result in stage.results]
        for access in (*writes, *stage.node.reads):
            if not schedule.is_temporary(access.tensor):
                found.setdefault(access, GlobalAccess(stage, access, access in writes))
    accesses = sorted(found.values(), key=lambda each: -each.bytes)
    return [each for each in accesses if each.bytes * costs.GPU_MINOR_ACCESS >= accesses[0].bytes]


def contiguous_loop(accesses: Sequence[GlobalAccess], loops: Iterable[Var]) -> Var | None:
    """The one of `loops` along which the most bytes are contiguous. Writes weigh more."""
    owners = {root: loop for loop in loops for root in roots(loop)}
    weights: Counter[Var] = Counter()
    for each in accesses:
        if each.along in owners:
            weights[owners[each.along]] += each.bytes * (3 if each.is_write else 2)
    return max(weights, key=weights.__getitem__, default=None)


def vector_lanes(accesses: Sequence[GlobalAccess], loop: Var, target: Gpu) -> int:
    """How many consecutive elements along `loop` a thread should move in one access."""
    moving = [each for each in accesses if not each.access.variables.isdisjoint(roots(loop))]
    if not moving or any(map(_is_atomic, moving)):
        return 1
    lanes = min(target.lanes(moving[0].access.dtype.itemsize), costs.GPU_LANES)
    while lanes > 1:
        lane = Inner(loop, lanes)
        narrow = [each for each in moving if not _is_wide(each, lane)]
        is_slight = 3 * sum(each.bytes for each in narrow) <= sum(each.bytes for each in moving)
        if is_slight and lanes <= hint(loop.extent) and not any(e.is_write for e in narrow):
            break
        lanes //= 2
    return lanes


def _is_wide(each: GlobalAccess, lane: Inner) -> bool:
    others = (axis for axis in each.stage.loops if axis is not lane.whole)
    values = values_of([*others, Outer(lane.whole, lane.factor), lane])
    return is_aligned_run(substitute(offset(each.access), values), lane)


def _is_atomic(each: GlobalAccess) -> bool:
    node = each.stage.node
    return isinstance(node, Scatter) and node.combiner is not None
