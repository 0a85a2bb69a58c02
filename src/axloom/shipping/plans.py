"""The plans of a file's graph: from a call's sizes to a runner that is safe for them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, next_power_of_two, size_values
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.cpu.runner import CpuRunner
from axloom.runtime.program import SizeConditions, SizeValues
from axloom.runtime.replanning import REMEMBERED_SIZES, Replanner
from axloom.runtime.runner import Runner
from axloom.runtime.workspace import Workspaces
from axloom.shipping.fields import fits_64_bits
from axloom.shipping.interface import Form, Variant, format_sizes
from axloom.shipping.limits import Limits
from axloom.shipping.source import ModelFile
from axloom.shipping.vocabulary import held_as


class ModelHost(NumpyHost):
    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        return super().allocator(shape, strides, held_as(dtype))


class Plans(Replanner):
    """The plans of one of a file's graphs. The choice depends on a call's sizes alone, so that
    later processes find it in the cache."""

    def __init__(
        self,
        source: ModelFile,
        variant: Variant,
        packed: dict[str, Any],
        form: Form | None = None,
        usual: Mapping[str, int] | None = None,
    ) -> None:
        """`packed` holds what all of the model's plans have computed from its weights.

        With `usual` sizes, one plan for those serves every call that it can, however large.
        They must give each size that `form` fixes.
        """
        super().__init__()
        self._source, self._packed, self._host = source, packed, ModelHost()
        self.variant, self.form = variant, form or variant.form
        self._usual, self.follows_growth = dict(usual or variant.example), not usual
        self._conditions: dict[SizeValues, SizeConditions] = {}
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
        """The example, then powers of two, which keep the plans few, then the sizes themselves."""
        variant, named, problem = self.variant, self._named(sizes), ""
        most = {name: variant.sizes[name].most for name in self.form.free if name in variant.sizes}
        rounded = named | {n: min(next_power_of_two(named[n]), limit) for n, limit in most.items()}
        for planned in (self._usual, rounded, named):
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
        raise ArgumentError(f"the model cannot run with {format_sizes(named)}: {problem}")

    def compile(self, planned: SizeValues) -> Runner:
        host, packed, weights = self._host, self._packed, self._source.contents.weights
        target = host_target(host.threads() if host.openmp else 1)
        program, names, meanings = self._source.compiled(
            self.variant.graph, self._named(planned), self.form, target
        )
        read = {t: weights[n].array for t, n in zip(program.call.inputs, names) if n in weights}
        if program.prepare and not packed.keys() >= set(meanings):
            _check_bytes(program.prepare.outputs, {}, self._most_bytes, "packed weights")
            prepare = CpuRunner(program.prepare, host.for_constants())
            prepare.workspaces.most_bytes = self._most_bytes
            arrays = prepare.run_once([read[tensor] for tensor in program.prepare.inputs])
            for meaning, array in zip(meanings, arrays):
                packed.setdefault(meaning, array)
        kept = [*read.values(), *(packed[meaning] for meaning in meanings)]
        # As state, the weights' addresses are taken only once.
        arguments = tuple(tensor for tensor in program.call.inputs if tensor not in read)
        call = replace(program.call, inputs=arguments, state=(*read, *program.call.state))
        return CpuRunner(call, host, lambda arguments: kept)

    def _named(self, sizes: SizeValues) -> dict[str, int]:
        return self._usual | dict(zip(self.form.free, sizes))


def _check_bytes(
    tensors: Iterable[Tensor], sizes: Mapping[Symbol, int], most: int, of: str
) -> None:
    wanted = sum(max(size_values(t.size, sizes)) * t.dtype.itemsize for t in tensors)
    if wanted > most:
        raise LimitError.of_bytes(wanted, most, of)
