"""Code for symbolic sizes is right at any size, but is planned for example values of them.

A plan made for forty tokens may keep a temporary that is too large at eight thousand, or leave on
one thread what is now worth sharing. So a call that far outgrows every plan gets another.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from axloom import costs
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.program import SizeConditions, SizeValues
from axloom.runtime.runner import Runner
from axloom.runtime.workspace import Workspaces

REMEMBERED_SIZES = 1024


class Replanner(ABC):
    """Chooses a plan for a call's sizes, and compiles each plan once."""

    def __init__(self) -> None:
        self.workspaces = Workspaces()
        """All plans share these."""
        self.runners: dict[SizeValues, Runner] = {}
        """By the sizes that each was planned for."""
        self.follows_growth = True
        """Whether a call that far outgrows a plan gets another."""

    @abstractmethod
    def candidates(self, sizes: SizeValues) -> Iterable[tuple[SizeValues, SizeConditions]]:
        """Sizes to plan for, in order of preference. The last must serve `sizes`, or raise."""

    @abstractmethod
    def compile(self, planned: SizeValues) -> Runner: ...

    def most_work(self, planned: SizeValues, conditions: SizeConditions) -> float:
        """Of a call that the plan serves."""
        if not self.follows_growth:
            return math.inf
        return max(costs.REPLAN_GROWTH * conditions.work_at(planned), costs.REPLAN_WORK)

    def choose(self, sizes: SizeValues) -> tuple[SizeValues, SizeConditions]:
        def serves(planned: SizeValues, conditions: SizeConditions) -> bool:
            if planned == sizes or not conditions.hold_at(sizes):
                return planned == sizes
            return conditions.work_at(sizes) <= self.most_work(planned, conditions)

        return next(each for each in self.candidates(sizes) if serves(*each))

    def runner_for(self, sizes: SizeValues) -> Runner:
        if runner := self.runners.get(self.choose(sizes)[0]):
            return runner
        with compilation_lock:
            planned, _ = self.choose(sizes)  # Another thread may have added a plan meanwhile.
            if planned not in self.runners:
                runner = self.compile(planned)
                runner.workspaces = self.workspaces
                self.runners[planned] = runner
            return self.runners[planned]


class GrowingPlans(Replanner):
    """Uses the earliest plan that serves a call, or else plans for the call's own sizes."""

    def __init__(self, first: Runner, replan: Callable[[SizeValues, Runner], Runner]) -> None:
        """`replan` is also given the latest plan, which it may return."""
        super().__init__()
        self.entry, self.workspaces, self._replan = first.entry, first.workspaces, replan
        self.runners[tuple(symbol.hint for symbol in first.entry.conditions.symbols)] = first
        self._chosen: dict[SizeValues, Runner] = {}

    def __call__(self, inputs: Sequence[Any], sizes: SizeValues = ()) -> list[Any]:
        if (runner := self._chosen.get(sizes)) is None:
            if len(self._chosen) >= REMEMBERED_SIZES:
                self._chosen.clear()
            runner = self._chosen[sizes] = self.runner_for(sizes)
        return runner(inputs, sizes)

    def candidates(self, sizes: SizeValues) -> Iterable[tuple[SizeValues, SizeConditions]]:
        return [(planned, self.entry.conditions) for planned in (*self.runners.copy(), sizes)]

    def compile(self, planned: SizeValues) -> Runner:
        return self._replan(planned, next(reversed(self.runners.values())))


LoadedProgram: TypeAlias = Runner | GrowingPlans
"""What compiling a graph gives. Call it with the graph's inputs and its symbols' values."""
