"""Positions by cache footprint. The deepest is not the fastest where it repeats work.

    for i: for j: y[i, j] = x[i, j] * s[j]

Inside `j`, `s` takes one element but is computed for every row; outside both loops it is computed
once and takes a row. A stage goes as deep as it can without being repeated. It goes on only if
what it would keep overflows the cache, is larger than what it is made from, and is cheap to redo.
"""

from __future__ import annotations

from axloom.ir.cost import example_bytes, example_work
from axloom.ir.graph import example_count
from axloom.ir.index import Var
from axloom.schedule.axes import restricted
from axloom.schedule.schedule import Schedule
from axloom.schedule.stage import Stage
from axloom.targets.description import Target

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
        stays = not self._may_repeat or self._bytes(stage, free) <= self._room
        if stays or not self._gains_by_repeating(stage):
            return free
        allowed = sum(example_work(c.node) for c in self._schedule.consumers(stage)) // _CHEAP
        for position in positions[free:]:
            if self._bytes(stage, position) <= self._room:
                times = example_count(self._repeated_in(stage, position))
                return position if times * example_work(stage.node) <= allowed else free
        return free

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
                found.update(edge.repeats(matched))
                found |= self._repeated_in(consumer, min(matched, consumer.compute_at))
            self._loops[key] = found
        return self._loops[key]

    def _gains_by_repeating(self, stage: Stage) -> bool:
        """An input that the kernel updates in place must be read before that, so only once."""
        inputs, written = stage.node.inputs, {t.storage for t in self._schedule.cluster.outputs}
        if any(self._schedule.is_temporary(t) or t.storage in written for t in inputs):
            return False
        is_larger = sum(map(example_bytes, inputs)) < sum(map(example_bytes, stage.results))
        return is_larger and not self._schedule.escapes(stage)
