"""A kernel's accesses to global memory, which decide where its threads and vectors lie."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom.compiler.loops.widening import is_aligned_run
from axloom.compiler.schedule.axes import Inner, Outer, roots, values_of
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage, own_element
from axloom.hardware import Gpu
from axloom.ir.axes import offset
from axloom.ir.expr import Read
from axloom.ir.graph import Scatter, example_count
from axloom.ir.index import Var, hint
from axloom.ir.rewrite import substitute
from axloom.ir.work import example_step

_MOST_LANES = 8
_SLIGHT = 8
"""An access that moves this many times less than the largest decides nothing."""


@dataclass(frozen=True)
class Stream:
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
        """The loop of the operation along which it takes the shortest steps."""
        at = offset(self.access)
        loops = reversed(self.stage.node.loops)
        steps = {loop: example_step(at, loop) for loop in loops}
        return min(filter(steps.get, steps), key=steps.__getitem__, default=None)


def streams_of(schedule: Schedule) -> list[Stream]:
    """Those that matter, the largest first."""
    found: dict[Read, Stream] = {}
    for stage in schedule.stages:
        writes = [own_element(stage.node, result) for result in stage.results]
        for access in (*writes, *stage.node.reads):
            if not schedule.is_temporary(access.tensor):
                found.setdefault(access, Stream(stage, access, access in writes))
    streams = sorted(found.values(), key=lambda stream: -stream.bytes)
    return [stream for stream in streams if stream.bytes * _SLIGHT >= streams[0].bytes]


def contiguous_loop(streams: Sequence[Stream], loops: Iterable[Var]) -> Var | None:
    """The one of `loops` along which the most bytes lie. A scattered write costs more."""
    owners = {root: loop for loop in loops for root in roots(loop)}
    weights: Counter[Var] = Counter()
    for stream in streams:
        if stream.along in owners:
            weights[owners[stream.along]] += stream.bytes * (3 if stream.is_write else 2)
    return max(weights, key=weights.__getitem__, default=None)


def vector_lanes(streams: Sequence[Stream], loop: Var, target: Gpu) -> int:
    """How many neighbours along `loop` a thread takes, so as to move them in one access."""
    moving = [each for each in streams if not each.access.variables.isdisjoint(roots(loop))]
    if not moving or any(map(_is_atomic, moving)):
        return 1
    lanes = min(target.lanes(moving[0].access.dtype.itemsize), _MOST_LANES)
    while lanes > 1:
        lane = Inner(loop, lanes)
        narrow = [each for each in moving if not _is_wide(each, lane)]
        is_slight = 3 * sum(each.bytes for each in narrow) <= sum(each.bytes for each in moving)
        if is_slight and lanes <= hint(loop.extent) and not any(e.is_write for e in narrow):
            break
        lanes //= 2
    return lanes


def _is_wide(stream: Stream, lane: Inner) -> bool:
    others = (axis for axis in stream.stage.loops if axis is not lane.whole)
    values = values_of([*others, Outer(lane.whole, lane.factor), lane])
    return is_aligned_run(substitute(offset(stream.access), values), lane)


def _is_atomic(stream: Stream) -> bool:
    node = stream.stage.node
    return isinstance(node, Scatter) and node.combiner is not None
