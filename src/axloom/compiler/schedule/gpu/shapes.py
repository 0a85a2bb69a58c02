"""The shape of a block: how many rows it takes, and how many threads work on each.

A *row* is an iteration of the shared loops. A pointwise kernel has one thread to a row; a softmax
has a warp or more along it; a column reduction has neighbouring threads on neighbouring rows.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from axloom.compiler.loops.ir import Mark
from axloom.compiler.schedule.automatic.accesses import in_memory_order
from axloom.compiler.schedule.automatic.sharing import merge_everywhere
from axloom.compiler.schedule.automatic.streaming import overlapping_rows
from axloom.compiler.schedule.gpu.traffic import Stream, contiguous_loop, vector_lanes
from axloom.compiler.schedule.inlining import descendants
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.hardware import Gpu
from axloom.ir.graph import Reduce, Scan, Scatter, example_count
from axloom.ir.index import Var, hint, next_power_of_two

_STENCIL_ROWS = 4
_WINDOW = 64
"""Loops with no more points than this, as a pooling's, stay apart so as to be unrolled."""


@dataclass(frozen=True)
class Groups:
    shared: Var | None
    """The iterations that every stage has, and that are independent."""
    private: tuple[Var, ...]
    """The others. The `passing` ones come first, and then the longest strides."""
    passing: frozenset[Var]
    """Those in which every stage can stand together, as no stage waits for a reduction over one."""

    @property
    def loops(self) -> tuple[Var, ...]:
        return (self.shared, *self.private) if self.shared else self.private


def independent_loops(schedule: Schedule) -> list[Var]:
    """From the longest stride to the shortest."""
    last = schedule.stages[-1]
    loops = last.loops if isinstance(last.node, Scatter) else schedule.shared
    return in_memory_order(schedule, schedule.stages, loops)


def merge_alike(schedule: Schedule) -> Groups:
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
        private += axes if example_count(axes) <= _WINDOW else [functools.reduce(merge, axes)]
    awaited = [s for s in stages if isinstance(s.node, Reduce) and _is_awaited(schedule, s)]
    passing = frozenset(a for a in private if not any(stage.carries(a) for stage in awaited))
    private.sort(key=lambda axis: axis not in passing)
    return Groups(functools.reduce(merge, shared) if shared else None, tuple(private), passing)


def _with_rows_in_turn(schedule: Schedule, shared: list[Var], rows: Var) -> Groups:
    """One thread takes a few rows of a stencil, and loads what they have in common once."""
    (stage,) = schedule.stages
    shared[shared.index(rows)], few = stage.split(rows, _STENCIL_ROWS)
    stage.mark(few, Mark.UNROLL)
    return Groups(functools.reduce(stage.merge, shared), (few,), frozenset([few]))


def _role(schedule: Schedule, stage: Stage, axis: Var) -> object:
    if axis not in stage.loops:
        return None
    return stage.carries(axis), *(edge.shares(axis) for edge in schedule.edges_from(stage))


def _is_awaited(schedule: Schedule, reduction: Stage) -> bool:
    """Whether a stage that follows from it goes over the reduced loops again."""
    reduced = set(filter(reduction.carries, reduction.loops))
    return any(not reduced.isdisjoint(stage.loops) for stage in descendants(schedule, reduction))


MOST_HELD = 32
"""Elements of one tensor that a thread keeps in registers from one pass to the next."""
_ROW_ELEMENTS = 16
"""What a thread takes of a long row: enough loads in flight, in few enough registers."""
_SHORT_ROW_BYTES = 64
"""One thread reads such a row whole, as the cache keeps what its first load brought."""
_SEGMENT_BYTES = 128
_FEWEST_TERMS = 4
_BYTES_IN_FLIGHT = 16


@dataclass(frozen=True)
class BlockShape:
    rows: int
    """The threads that take different rows."""
    helpers: int
    """The threads that share one row."""
    helped: Var | None
    """The loop that those share out, in the stages that have it."""
    rows_are_neighbours: bool
    """Whether consecutive threads take different rows, rather than parts of one."""
    vectorized: Var | None
    lanes: int
    turns: int = 1
    """How many times a thread takes a row, for more loads to be in flight."""


@dataclass(frozen=True)
class _Access:
    """How a thread meets the kernel's largest tensor."""

    contiguous: Var | None
    lanes: int
    itemsize: int
    rows: int
    """Where the lanes lie across rows, a vector of them counts as one."""

    @property
    def vectors(self) -> tuple[Var | None, int]:
        return (self.contiguous if self.lanes > 1 else None), self.lanes

    @property
    def bytes(self) -> int:
        return self.lanes * self.itemsize

    @property
    def segment(self) -> int:
        """The threads that one transaction of memory serves."""
        return max(_SEGMENT_BYTES // self.bytes, 1)


def choose_shape(
    schedule: Schedule, groups: Groups, streams: Sequence[Stream], target: Gpu
) -> BlockShape:
    loops = groups.loops[:1] if schedule.cluster.is_pointwise else groups.loops
    contiguous = contiguous_loop(streams, loops) or groups.shared
    is_scan = any(isinstance(stage.node, Scan) for stage in schedule.stages)
    lanes = vector_lanes(streams, contiguous, target) if contiguous and not is_scan else 1
    itemsize = streams[0].access.dtype.itemsize
    rows = _count(groups.shared)
    if contiguous is groups.shared:
        # A vector is not worth leaving multiprocessors idle.
        is_reduction = not schedule.cluster.is_pointwise
        while lanes > 1 and is_reduction and rows // lanes < target.cores * target.warp // 8:
            lanes //= 2
        rows = -(-rows // lanes)
    access = _Access(contiguous, lanes, itemsize, rows)
    if is_scan or schedule.cluster.is_pointwise or not groups.private:
        return _one_thread_a_row(groups, access, target)
    if contiguous in groups.private and _count(contiguous) * itemsize > _SHORT_ROW_BYTES:
        return _along_the_row(contiguous, groups, access, target)
    return _across_the_rows(schedule, groups, access, target)


def _one_thread_a_row(groups: Groups, access: _Access, target: Gpu) -> BlockShape:
    turns = min(_BYTES_IN_FLIGHT // access.bytes, access.rows // target.busy_threads, 4)
    turns = 1 if groups.private else max(turns, 1)
    return BlockShape(target.block_threads, 1, None, True, *access.vectors, turns)


def _along_the_row(loop: Var, groups: Groups, access: _Access, target: Gpu) -> BlockShape:
    """For a row that lies in memory as one piece."""
    length = _count(loop)
    enough = min(next_power_of_two(-(-length // access.lanes)), target.most_threads)
    can_hold = loop not in groups.passing and isinstance(loop.extent, int)
    can_hold = can_hold and length <= target.most_threads * MOST_HELD
    most = target.most_threads if can_hold else target.most_threads // 2
    wanted = min(next_power_of_two(-(-length // _ROW_ELEMENTS)), most)
    helpers = min(max(wanted, access.segment, _helpers_to_be_busy(access, target)), enough)
    others = max(target.block_threads // helpers, 1)
    return BlockShape(others, helpers, loop, False, *access.vectors)


def _across_the_rows(
    schedule: Schedule, groups: Groups, access: _Access, target: Gpu
) -> BlockShape:
    """For rows that are strided or short. Threads share one only as far as too few are busy."""
    heaviest = max(schedule.stages, key=lambda stage: example_count(stage.loops))
    helped = max([a for a in groups.private if a in heaviest.loops] or groups.private, key=_count)
    length = _count(helped) // (access.lanes if helped is access.contiguous else 1)
    are_neighbours, fewest_rows = access.contiguous is groups.shared, 1
    if are_neighbours:
        fewest_rows = min(next_power_of_two(access.rows), max(access.segment // 4, 4))
    most = min(target.most_threads // fewest_rows, next_power_of_two(length // _FEWEST_TERMS))
    helpers = _helpers_to_be_busy(access, target)
    if helped not in groups.passing:
        helpers = max(helpers, next_power_of_two(length * access.lanes // MOST_HELD))
    helpers = min(helpers, most)
    others = max(target.block_threads // helpers, fewest_rows)
    return BlockShape(others, helpers, helped, are_neighbours, *access.vectors)


def _helpers_to_be_busy(access: _Access, target: Gpu) -> int:
    return next_power_of_two(target.busy_threads // max(access.rows, 1))


def _count(loop: Var | None) -> int:
    return max(hint(loop.extent), 1) if loop else 1
