"""Positions by cache footprint. The deepest is not the fastest where it repeats work.

    for i: for j: y[i, j] = x[i, j] * s[j]

Inside `j`, `s` takes one element but is computed for every row; outside both loops it is computed
once and takes a row. A stage goes as deep as it can without being repeated. It goes on only if
what it would keep overflows the cache, and it is either a mere copy, or larger than what it is
made from and cheap to redo.
"""

from __future__ import annotations

from axloom.compiler.schedule.axes import restricted
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.stage import Stage
from axloom.hardware import Target
from axloom.ir.expr import Read
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Var
from axloom.ir.work import example_bytes, example_work

_CHEAP = 8
"""Repeated work may come to this fraction of the consumers' own."""


class Footprints:
    """Ask for the stages' positions from the last to the first."""

    def __init__(self, schedule: Schedule, target: Target, may_repeat: bool) -> None:
        self._schedule, self._room, self._may_repeat = schedule, target.l2_bytes // 2, may_repeat
        self._loops: dict[tuple[Stage, int], set[Var]] = {}

    def position(self, stage: Stage, limit: int) -> int:
        if stage.anchors and len(self._schedule.consumers(stage)) > 1:
            return stage.compute_at  # In one loop, its readers could not each have their window.
        positions = range(limit + 1)
        free = next(p for p in reversed(positions) if not self._repeated_in(stage, p))
        if self._bytes(stage, free) <= self._room or not self._can_repeat(stage):
            return free
        fitting = next((p for p in positions[free:] if self._bytes(stage, p) <= self._room), free)
        pays = self._is_passing_copy(stage) or self._is_cheap_to_repeat(stage, fitting)
        return fitting if pays else free

    def _bytes(self, stage: Stage, position: int) -> int:
        kept = (
            restricted(a, stage.real_roots) for a in stage.loops[position:] if not stage.carries(a)
        )
        return example_count(filter(None, kept)) * sum(r.dtype.itemsize for r in stage.results)

    def _repeated_in(self, stage: Stage, position: int) -> set[Var]:
        key = stage, position
        if key not in self._loops:
            found: set[Var] = set()
            for edge in self._schedule.edges_from(stage):
                consumer, matched = edge.consumer, edge.toward_consumer(position) or 0
                found.update(loop for loop in edge.repeats(matched) if loop.extent != 1)
                found |= self._repeated_in(consumer, min(matched, consumer.compute_at))
            self._loops[key] = found
        return self._loops[key]

    def _can_repeat(self, stage: Stage) -> bool:
        """An input that the kernel updates in place must be read before that, so only once."""
        schedule, written = self._schedule, {t.storage for t in self._schedule.cluster.outputs}
        changes = any(schedule.is_temporary(t) or t.storage in written for t in stage.node.inputs)
        return self._may_repeat and not changes and not schedule.escapes(stage)

    def _is_passing_copy(self, stage: Stage) -> bool:
        """Maps use each element once, so out of cache the copy is no quicker than its source."""
        nodes = [each.node for each in (stage, *self._schedule.consumers(stage))]
        return isinstance(stage.node.bodies[0], Read) and all(isinstance(n, Map) for n in nodes)

    def _is_cheap_to_repeat(self, stage: Stage, position: int) -> bool:
        made, read = (sum(map(example_bytes, each)) for each in (stage.results, stage.node.inputs))
        allowed = sum(example_work(c.node) for c in self._schedule.consumers(stage)) // _CHEAP
        times = example_count(self._repeated_in(stage, position))
        return read < made and times * example_work(stage.node) <= allowed
