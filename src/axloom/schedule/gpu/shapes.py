"""The shape of a block: how many rows it takes, and how many threads work on each.

A *row* is an iteration of the shared loops. A pointwise kernel has one thread to a row; a softmax
has a warp or more along it; a column reduction has neighbouring threads on neighbouring rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axloom.ir.graph import Scan, example_count
from axloom.ir.index import Var, hint
from axloom.schedule.gpu.groups import Groups
from axloom.schedule.gpu.traffic import Stream, contiguous_loop, vector_lanes
from axloom.schedule.schedule import Schedule
from axloom.targets.description import Gpu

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
    vectors = (contiguous if lanes > 1 else None), lanes
    if is_scan or schedule.cluster.is_pointwise or not groups.private:
        turns = min(_BYTES_IN_FLIGHT // (lanes * itemsize), rows // target.busy_threads, 4)
        turns = 1 if groups.private else max(turns, 1)
        return BlockShape(target.block_threads, 1, None, True, *vectors, turns)
    segment = max(_SEGMENT_BYTES // (lanes * itemsize), 1)
    if contiguous in groups.private and _count(contiguous) * itemsize > _SHORT_ROW_BYTES:
        helpers = _along(contiguous, rows, lanes, segment, contiguous not in groups.passing, target)
        others = max(target.block_threads // helpers, 1)
        return BlockShape(others, helpers, contiguous, False, *vectors)
    heaviest = max(schedule.stages, key=lambda stage: example_count(stage.loops))
    helped = max([a for a in groups.private if a in heaviest.loops] or groups.private, key=_count)
    length = _count(helped) // (lanes if helped is contiguous else 1)
    are_neighbours = contiguous is groups.shared
    fewest_rows = min(_power_above(rows), max(segment // 4, 4)) if are_neighbours else 1
    most = min(target.most_threads // fewest_rows, _power_above(length // _FEWEST_TERMS))
    helpers = _power_above(target.busy_threads // max(rows, 1))
    if helped not in groups.passing:
        helpers = max(helpers, _power_above(length * lanes // MOST_HELD))
    helpers = min(helpers, most)
    others = max(target.block_threads // helpers, fewest_rows)
    return BlockShape(others, helpers, helped, are_neighbours, *vectors)


def _along(loop: Var, rows: int, lanes: int, segment: int, is_held: bool, target: Gpu) -> int:
    """The threads along a row that lies in memory as one piece."""
    length = _count(loop)
    enough = min(_power_above(-(-length // lanes)), target.most_threads)
    can_hold = is_held and isinstance(loop.extent, int)
    can_hold = can_hold and length <= target.most_threads * MOST_HELD
    most = target.most_threads if can_hold else target.most_threads // 2
    wanted = min(_power_above(-(-length // _ROW_ELEMENTS)), most)
    return min(max(wanted, segment, _power_above(target.busy_threads // max(rows, 1))), enough)


def _count(loop: Var | None) -> int:
    return max(hint(loop.extent), 1) if loop else 1


def _power_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
