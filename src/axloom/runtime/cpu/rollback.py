"""When a call fails, the writes that it has made to its arguments are undone, the last first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError
from axloom.runtime.cpu.launcher import SegmentCall
from axloom.runtime.workspace import Step


class Rollback:
    """It is shown the steps of a call in order. `undos` follow the clusters that have one."""

    def __init__(self, undos: Sequence[Step]) -> None:
        self._undos, self._made = undos, 0

    def on_error(self, step: Step) -> Step:
        """For a step that writes to no argument."""
        undos = self._undos[: self._made]

        def run(values: list[Any]) -> None:
            try:
                step(values)
            except Exception:
                _undo(undos, values)
                raise

        return run if undos else step

    def on_fault(self, launch: Step, call: SegmentCall) -> Step:
        """A write that can be undone runs alone, so all those before the fault are complete."""
        made_before = []
        for cluster in call.layout.clusters:
            made_before.append(self._made)
            self._made += cluster.undo is not None
        undos = self._undos[: self._made]

        def run(values: list[Any]) -> None:
            try:
                launch(values)
            except (IndexOutOfRangeError, IntegerDivisionError):
                _undo(undos[: made_before[call.faulty_cluster]], values)
                raise

        return run if undos else launch


def _undo(undos: Sequence[Step], values: list[Any]) -> None:
    for undo in reversed(undos):
        undo(values)
