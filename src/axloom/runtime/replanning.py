"""Code for symbolic sizes is right at any size, but is planned for their example values.

A plan made for forty tokens may keep what a plan for eight thousand would not, or leave on one
thread what is now worth sharing. So a call that far outgrows every plan gets one of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from axloom.costs import PARALLEL_WORK
from axloom.ir.index import Symbol, size_value
from axloom.ir.kernel import clusters_in
from axloom.runtime.compilation_lock import compilation_lock
from axloom.runtime.runner import Runner

_GROWTH = 16
_WORTH_PLANNING = 20 * PARALLEL_WORK
_REMEMBERED_SIZES = 1024

Replan: TypeAlias = Callable[[Runner], Runner]
"""Plans for the symbols' present example values. It may return the executable it is given."""


def has_outgrown(planned_work: int, work: int) -> bool:
    return work > max(_GROWTH * planned_work, _WORTH_PLANNING)


class Replanning:
    def __init__(self, symbols: Sequence[Symbol], first: Runner, replan: Replan) -> None:
        self.steps, self._symbols, self._replan = first.steps, symbols, replan
        self.workspaces = first.workspaces
        """The plans can share these, since no two are called with the same sizes."""
        self._work = [cluster.work for cluster in clusters_in(first.steps)]
        self._plans = [(self._work_at(tuple(symbol.hint for symbol in symbols)), first)]
        """Each with the work that it was planned for, the least first."""
        self._chosen: dict[tuple[int, ...], Runner] = {}

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        return (self._chosen.get(sizes) or self._choose(sizes))(inputs, sizes)

    def _choose(self, sizes: tuple[int, ...]) -> Runner:
        work = self._work_at(sizes)
        chosen = self._fitting(work) or self._planned(sizes, work)
        if len(self._chosen) >= _REMEMBERED_SIZES:
            self._chosen.clear()
        self._chosen[sizes] = chosen
        return chosen

    def _fitting(self, work: int) -> Runner | None:
        """Plans are only ever appended, so given sizes always get the same one."""
        fitting = (p for size, p in self._plans if not has_outgrown(size, work))
        return next(fitting, None)

    def _planned(self, sizes: tuple[int, ...], work: int) -> Runner:
        with compilation_lock:
            plan = self._fitting(work)  # Another thread may have made it meanwhile.
            if plan is None:
                for symbol, size in zip(self._symbols, sizes):
                    symbol.hint = size
                plan = self._replan(self._plans[-1][1])
                plan.workspaces = self.workspaces
                self._plans.append((work, plan))
            return plan

    def _work_at(self, sizes: tuple[int, ...]) -> int:
        values = dict(zip(self._symbols, sizes, strict=True))
        return sum(size_value(work, values) for work in self._work)
