"""The shape of a block: how many rows it takes, and how many threads work on each.

A *row* is an iteration of the shared loops. A pointwise kernel has one thread to a row; a softmax
has a warp or more along it; a column reduction has neighbouring threads on neighbouring rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axloom.compiler.schedule.gpu.groups import Groups
from axloom.compiler.schedule.gpu.traffic import Stream, contiguous_loop, vector_lanes
from axloom.compiler.schedule.schedule import Schedule
from axloom.hardware import Gpu
from axloom.ir.graph import Scan, example_count
from axloom.ir.index import Var, hint, next_power_of_two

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
