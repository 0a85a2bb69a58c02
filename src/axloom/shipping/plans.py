"""The plans of a file's graph: from a call's sizes to a runner that is safe for them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom import costs
from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.interruptions import interruptible
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, next_power_of_two, size_values
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.launcher import launcher
from axloom.runtime.cpu.llvm import release_llvm_pages
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.runner import CpuRunner
from axloom.runtime.memory import trim_heap
from axloom.runtime.program import SizeConditions, SizeValues
from axloom.runtime.replanning import REMEMBERED_SIZES, Replanner
from axloom.runtime.runner import Runner
from axloom.runtime.workspace import Workspaces
from axloom.shipping.fields import fits_64_bits
from axloom.shipping.host import ModelHost
from axloom.shipping.interface import Form, Variant, format_sizes
from axloom.shipping.limits import Limits
from axloom.shipping.source import ModelFile
from axloom.shipping.weights import Compiled


class Calls(NamedTuple):
    """The sizes of many calls."""

    sizes: dict[str, Any]
    """For each name, a NumPy array of Python's integers."""
    length: int

    def at(self, number: int) -> dict[str, int]:
        return {name: values[number] for name, values in self.sizes.items()}

    def where(self, is_kept: NDArray[np.bool_]) -> Calls:
        return Calls({n: each[is_kept] for n, each in self.sizes.items()}, int(is_kept.sum()))


class Plans(Replanner):
    """The plans of one of a file's graphs. The choice depends on a call's sizes alone, so that
    later processes find it in the cache."""

    def __init__(
        self,
        source: ModelFile,
        variant: Variant,
        form: Form | None = None,
        usual: Mapping[str, int] | None = None,
    ) -> None:
        """With `usual` sizes, one plan for those serves every call that it can, however large.
        They must give each size that `form` fixes.
        """
        super().__init__()
        self._source, self._host = source, ModelHost()
        self.variant, self.form = variant, form or variant.form
        self._usual, self.follows_growth = dict(usual or variant.example), not usual
        self._conditions: dict[SizeValues, SizeConditions] = {}
        self._ahead: dict[SizeValues, None] = {}
        """The plans that were chosen for many calls, before any of them."""
        self._most_bytes = 0

    def runner_within(self, limits: Limits, elements: int, sizes: SizeValues) -> Runner:
        """Raises if the call is beyond the limits: before compiling, as far as that is known."""
        if runner := self.usual_runner(limits, elements, sizes):
            return runner
        with compilation_lock:
            if len(self._conditions) >= REMEMBERED_SIZES:  # Each size may need a plan of its own.
                self._conditions.clear()
                self.runners.clear()
                # These hold the old plans' steps, and a new plan may be for other cores.
                self.workspaces = Workspaces()
            self._check_call(limits, elements, sizes, self.choose(sizes)[1])
            self._most_bytes = limits.bytes_for(elements)
            return self._checked(self.runner_for(sizes), limits, elements, sizes)

    def usual_runner(self, limits: Limits, elements: int, sizes: SizeValues) -> Runner | None:
        """The plan for the usual sizes, if it exists and may serve these, which can be `growing`.
        This waits for no thread that is compiling."""
        usual = self.form.values(self._usual)
        runner, assumed = self.runners.get(usual), self._conditions.get(usual)
        if runner and assumed and not self.follows_growth and assumed.hold_at(sizes):
            with contextlib.suppress(ArgumentError, LimitError):
                self._check_call(limits, elements, sizes, assumed)
                return self._checked(runner, limits, elements, sizes)
        return None

    def _checked(self, runner: Runner, limits: Limits, elements: int, sizes: SizeValues) -> Runner:
        entry, most = runner.entry, limits.bytes_for(elements)
        self._check_call(limits, elements, sizes, entry.conditions)
        _check_bytes(entry.outputs, entry.conditions.bound(sizes), most, "its results")
        runner.workspaces.most_bytes = max(runner.workspaces.most_bytes or 0, most)
        return runner

    def _check_call(
        self, limits: Limits, elements: int, sizes: SizeValues, conditions: SizeConditions
    ) -> None:
        limits.check_steps(conditions.work_at(sizes), elements)
        if not fits_64_bits(conditions, sizes):
            named = format_sizes(self._named(sizes))
            raise ArgumentError(f"with {named}, the model's indices do not fit in 64 bits")

    def candidates(self, sizes: SizeValues) -> Iterator[tuple[SizeValues, SizeConditions]]:
        """The example, the plans made ahead, powers of two, which keep the plans few, and then the
        sizes themselves."""
        variant, named, problem = self.variant, self._named(sizes), ""
        most = {name: variant.sizes[name].most for name in self.form.free if name in variant.sizes}
        rounded = named | {n: min(next_power_of_two(named[n]), limit) for n, limit in most.items()}
        for planned in (self._usual, *map(self._named, self._ahead), rounded, named):
            if variant.objections(planned):
                continue
            values = self.form.values(planned)
            try:
                if values not in self._conditions:
                    found = self._source.conditions(variant.graph, planned, self.form)
                    self._conditions[values] = found
            except ModelFileError as error:
                problem = str(error)
            else:
                yield values, self._conditions[values]
        self._source.check(variant.graph)  # The file may be at fault, and not the sizes.
        raise ArgumentError(f"the model cannot run with {format_sizes(named)}: {problem}")

    def covering(
        self, calls: Calls, limits: Limits, elements: Callable[[Mapping[str, int]], int]
    ) -> Iterator[SizeValues]:
        """Chooses few plans that serve all the calls, and gives each to be compiled."""

        def value(size: Index) -> NDArray[Any]:
            known = dict(zip(conditions.symbols, self.form.values(calls.sizes)))
            return np.broadcast_to(np.array(size_values(size, known), object), calls.length)

        planned, conditions = next(self.candidates(self.form.values(calls.at(0))))
        while True:
            work = value(conditions.work)
            is_served = work <= self.most_work(planned, conditions)
            for each in conditions.nonnegative:
                is_served &= value(each) >= 0
            if is_served.any():
                sizes = calls.at(int(is_served.argmax()))
                self._check_call(limits, elements(sizes), self.form.values(sizes), conditions)
                self._ahead[planned] = None
                yield planned
            calls, work = calls.where(~is_served), work[~is_served]
            if not calls.length:
                return
            # A plan also serves smaller calls, so the next is made for the far end of its reach.
            reach = work.min() * costs.REPLAN_GROWTH if self.follows_growth else work.max()
            sizes = calls.at(int(np.where(work <= reach, work, -1).argmax()))
            planned, conditions = self.choose(self.form.values(sizes))

    def compile(self, planned: SizeValues) -> Runner:
        compile_together([(self, planned)], self._most_bytes)
        return self.runners[planned]

    def compiled(self, planned: SizeValues) -> Compiled:
        target = host_target(self._host.threads() if self._host.openmp else 1)
        return self._source.compiled(self.variant.graph, self._named(planned), self.form, target)

    def _named(self, sizes: SizeValues) -> dict[str, int]:
        return self._usual | dict(zip(self.form.free, sizes))


@interruptible
def compile_together(wanted: Sequence[tuple[Plans, SizeValues]], most_bytes: int) -> None:
    """For plans of one file. Its weights are packed for all of them before any is dropped."""
    wanted = [(plans, planned) for plans, planned in wanted if planned not in plans.runners]
    if not wanted:
        return
    source, compiled = wanted[0][0]._source, [plans.compiled(each) for plans, each in wanted]
    source.recent.clear()
    states = source.weights.states(compiled, most_bytes)
    for (plans, planned), each, state in zip(wanted, compiled, states):
        runner = CpuRunner(each.program.call, plans._host, functools.partial(_kept, state))
        runner.workspaces = plans.workspaces
        plans.runners[planned] = runner
    launcher()
    release_llvm_pages()
    trim_heap()


def _kept(state: Sequence[Any], arguments: Sequence[Any]) -> Sequence[Any]:
    return state


def _check_bytes(
    tensors: Iterable[Tensor], sizes: Mapping[Symbol, int], most: int, of: str
) -> None:
    wanted = sum(max(size_values(t.size, sizes)) * t.dtype.itemsize for t in tensors)
    if wanted > most:
        raise LimitError.of_bytes(wanted, most, of)
