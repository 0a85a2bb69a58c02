"""A loaded model: from a call's shapes to a plan that is safe for them."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, next_power_of_two, size_value
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.runtime.cpu.runner import CpuRunner
from axloom.runtime.program import SizeConditions, SizeValues
from axloom.runtime.replanning import REMEMBERED_SIZES, Replanner
from axloom.runtime.runner import Runner
from axloom.runtime.workspace import Workspaces
from axloom.shipping import container
from axloom.shipping.arguments import Binder
from axloom.shipping.fields import fits_64_bits
from axloom.shipping.interface import format_sizes
from axloom.shipping.limits import Limits
from axloom.shipping.source import ModelFile
from axloom.shipping.trees import Fill
from axloom.shipping.vocabulary import held_as


class Model:
    """What `axloom.load` gives. Call it as the original was called, from any number of threads.

    >>> import axloom, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     axloom.export(lambda x: {"twice": x * 2}, np.ones(2), path=f"{folder}/m.axloom")
    ...     model = axloom.load(f"{folder}/m.axloom")
    ...     model(np.array([1.0, 2.0]))
    {'twice': array([2., 4.])}
    """

    def __init__(self, source: ModelFile, limits: Limits) -> None:
        self._source, self._limits, self._binder = source, limits, Binder(source.interface)
        packed: dict[str, Any] = {}
        self._plans = [_Plans(source, n, packed) for n in range(len(source.interface.variants))]
        self._prepared: dict[object, tuple[Runner, SizeValues, Fill]] = {}
        """By the shapes of the arguments."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._binder.arrays(args, kwargs)
        shapes = tuple([array.shape for array in arrays])
        runner, sizes, results = self._prepared.get(shapes) or self._prepare(shapes)
        return results(runner(arrays, sizes))

    def __repr__(self) -> str:
        return f"<axloom model {self._source.path.name}{self._source.interface}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file again, or gets its contents if the file has lost them."""
        path, contents = self._source.path, self._source.contents
        if container.holds(path, contents):
            return _reopened, (path, self._limits, contents.digest)
        return _from_bytes, (path, self._limits, container.to_bytes(contents))

    def _prepare(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[Runner, SizeValues, Fill]:
        sizes, weights = self._binder.sizes(shapes), self._source.contents.weights
        plans = self._plans[self._source.interface.variant_for(sizes)]
        elements = sum(map(math.prod, shapes)) + sum(w.array.size for w in weights.values())
        values = plans.variant.free_values(sizes)
        with compilation_lock:
            runner = plans.runner_within(self._limits, elements, values)
            if len(self._prepared) >= REMEMBERED_SIZES:
                self._prepared.clear()
            self._prepared[shapes] = prepared = runner, values, plans.variant.results
            return prepared


class ModelHost(NumpyHost):
    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        return super().allocator(shape, strides, held_as(dtype))


class _Plans(Replanner):
    """The plans of one of a file's graphs. The choice depends on a call's sizes alone, so that
    later processes find it in the cache."""

    def __init__(self, source: ModelFile, number: int, packed: dict[str, Any]) -> None:
        """`packed` holds what all of the model's plans have computed from its weights."""
        super().__init__()
        self._source, self._number, self._packed = source, number, packed
        self.variant, self._host = source.interface.variants[number], ModelHost()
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
        rounded = {n: min(next_power_of_two(named[n]), s.most) for n, s in variant.sizes.items()}
        for planned in (
            variant.example,
            *([] if variant.objections(rounded) else [rounded]),
            named,
        ):
            values = variant.free_values(planned)
            try:
                if values not in self._conditions:
                    self._conditions[values] = self._source.conditions(self._number, planned)
            except ModelFileError as error:
                problem = str(error)
            else:
                yield values, self._conditions[values]
        raise ArgumentError(f"the model cannot run with {format_sizes(named)}: {problem}")

    def compile(self, planned: SizeValues) -> Runner:
        host, packed, weights = self._host, self._packed, self._source.contents.weights
        target = host_target(host.threads() if host.openmp else 1)
        program, names, meanings = self._source.compiled(self._number, self._named(planned), target)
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
        return self.variant.example | dict(zip(self.variant.free_sizes, sizes))

    def _check_bytes(self, tensors: Iterable[Tensor], sizes: Mapping[Symbol, int], of: str) -> None:
        wanted = sum(size_value(t.size, sizes) * t.dtype.itemsize for t in tensors)
        if wanted > self._most_bytes:
            raise LimitError.of_bytes(wanted, self._most_bytes, of)


def bound_call(
    model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[ModelFile, dict[str, int], list[Any]]:
    """The model's file, and a call's sizes and arrays. A method would be public."""
    arrays = model._binder.arrays(args, kwargs)
    return model._source, model._binder.sizes([array.shape for array in arrays]), arrays


def open_source(path: Path) -> ModelFile:
    try:
        return ModelFile(path)
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {os.fspath(path)}: {error}") from None


def _reopened(path: Path, limits: Limits, digest: str) -> Model:
    source = open_source(path)
    if source.contents.digest != digest:
        raise ModelFileError(f"{path} now holds another model than the one that was pickled")
    return Model(source, limits)


def _from_bytes(path: Path, limits: Limits, stored: bytes) -> Model:
    return Model(ModelFile(path, container.read_from(io.BytesIO(stored))), limits)
