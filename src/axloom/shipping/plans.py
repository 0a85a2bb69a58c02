"""The plans of a file's graph: from a call's sizes to a runner that is safe for them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, next_power_of_two, size_value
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

        def check(conditions: SizeConditions) -> None:
            limits.check_steps(conditions.work_at(sizes), elements)
            if not fits_64_bits(conditions, sizes):
                named = format_sizes(self._named(sizes))
                raise ArgumentError(f"with {named}, the model's indices do not fit in 64 bits")

        if len(self._conditions) >= REMEMBERED_SIZES:  # Each size may need a plan of its own.
            self._conditions.clear()
            self.runners.clear()
            # These hold the old plans' steps, and a new plan may be for another number of cores.
            self.workspaces = Workspaces()
        check(self.choose(sizes)[1])
        self._most_bytes = limits.bytes_for(elements)
        entry = (runner := self.runner_for(sizes)).entry
        check(entry.conditions)
        self._check_bytes(entry.outputs, entry.conditions.bound(sizes), "its results")
        self.workspaces.most_bytes = max(self.workspaces.most_bytes or 0, self._most_bytes)
        return runner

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
            self._check_bytes(program.prepare.outputs, {}, "packed weights")
            prepare = CpuRunner(program.prepare, host.for_constants())
            prepare.workspaces.most_bytes = self._most_bytes
            arrays = prepare.run_once([read[tensor] for tensor in program.prepare.inputs])
            for meaning, array in zip(meanings, arrays):
                packed.setdefault(meaning, array)
        kept = [*read.values(), *(packed[meaning] for meaning in meanings)]
        return CpuRunner(program.call, host, lambda arguments: kept)

    def _named(self, sizes: SizeValues) -> dict[str, int]:
        return self._usual | dict(zip(self.form.free, sizes))

    def _check_bytes(self, tensors: Iterable[Tensor], sizes: Mapping[Symbol, int], of: str) -> None:
        wanted = sum(size_value(t.size, sizes) * t.dtype.itemsize for t in tensors)
        if wanted > self._most_bytes:
            raise LimitError.of_bytes(wanted, self._most_bytes, of)
