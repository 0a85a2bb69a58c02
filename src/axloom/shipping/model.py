"""A loaded model: from a call's shapes to a plan that is safe for them."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from axloom.errors import ArgumentError, LimitError, ModelFileError
from axloom.ir.index import next_power_of_two
from axloom.runtime.compilation_lock import compilation_lock
from axloom.runtime.cpu.executable import Executable
from axloom.runtime.replanning import has_outgrown
from axloom.runtime.workspace import Workspaces
from axloom.shipping import container
from axloom.shipping.arguments import Binder
from axloom.shipping.formulas import value_of
from axloom.shipping.interface import Variant, format_sizes
from axloom.shipping.limits import Limits
from axloom.shipping.plans import ModelHost, Plan
from axloom.shipping.requirements import Requirements
from axloom.shipping.source import Source
from axloom.shipping.trees import Fill

Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_REMEMBERED_SHAPES = 1024


class _Prepared(NamedTuple):
    executable: Executable
    frozen: list[Any]
    symbols: tuple[int, ...]
    results: Fill


class Model:
    """What `axloom.load` gives. Call it as the original was called, from any number of threads.

    >>> import axloom, numpy as np, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     axloom.export(lambda x: {"twice": x * 2}, np.ones(2), path=f"{folder}/m.axloom")
    ...     model = axloom.load(f"{folder}/m.axloom")
    ...     model(np.array([1.0, 2.0]))
    {'twice': array([2., 4.])}
    """

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source, self._limits = source, limits
        self._binder, self._host = Binder(self._source.interface), ModelHost()
        self._prepared: dict[Shapes, _Prepared] = {}
        self._plans: dict[object, Plan] = {}
        self._requirements: dict[object, Requirements] = {}
        self._packed: dict[str, Any] = {}
        self._workspaces = [Workspaces() for _ in self._source.interface.variants]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays = self._binder.arrays(args, kwargs)
        shapes = tuple([array.shape for array in arrays])
        executable, frozen, symbols, results = self._prepared.get(shapes) or self._prepare(shapes)
        return results(executable([*arrays, *frozen], symbols))

    def __repr__(self) -> str:
        return f"<axloom model {self._source.path.name}{self._source.interface}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process opens the file again, or gets its contents if the file has lost them."""
        path, contents = self._source.path, self._source.contents
        if container.holds(path, contents):
            return _reopened, (path, self._limits, contents.digest)
        return _from_bytes, (path, self._limits, container.to_bytes(contents))

    def _prepare(self, shapes: Shapes) -> _Prepared:
        source, sizes = self._source, self._binder.sizes(shapes)
        number = source.interface.variant_for(sizes)
        variant, weights = source.interface.variants[number], source.contents.weights
        elements = sum(map(math.prod, shapes)) + sum(w.array.size for w in weights.values())
        most_bytes = self._limits.bytes_for(elements)
        with compilation_lock:
            if len(self._requirements) >= _REMEMBERED_SHAPES:  # Each size may need its own plan.
                self._requirements.clear()
                self._plans.clear()
            plan = self._plan(number, sizes, elements)
            if (wanted := plan.result_bytes(sizes)) > most_bytes:
                raise LimitError.of_bytes(wanted, most_bytes, "its results")
            # A graph's plans share their arenas, since given sizes always get the same plan.
            plan.executable.workspaces = workspaces = self._workspaces[number]
            workspaces.most_bytes = max(workspaces.most_bytes or 0, most_bytes)
            frozen = plan.frozen(weights, self._packed, most_bytes)
            if len(self._prepared) >= _REMEMBERED_SHAPES:
                self._prepared.clear()
            symbols = tuple(sizes[name] for name in variant.free_sizes)
            self._prepared[shapes] = made = _Prepared(
                plan.executable, frozen, symbols, variant.results
            )
            return made

    def _plan(self, number: int, sizes: dict[str, int], elements: int) -> Plan:
        """It depends on the sizes alone, so that later processes find it in the cache."""
        problem = ""
        for planned in _sizes_to_plan_for(self._source.interface.variants[number], sizes):
            key = number, tuple(sorted(planned.items()))
            try:
                if key not in self._requirements:
                    self._requirements[key] = self._source.requirements(number, planned)
            except ModelFileError as error:
                problem = str(error)
                continue
            needs = self._requirements[key]
            work, planned_work = (value_of(needs.work, each) for each in (sizes, planned))
            if not needs.is_proved_at(sizes) or has_outgrown(planned_work, work):
                continue
            _check(needs, sizes, self._limits, elements)
            if key not in self._plans:
                self._plans[key] = self._source.plan(number, planned, self._host)
            _check(self._plans[key].requirements, sizes, self._limits, elements)
            return self._plans[key]
        raise ArgumentError(f"the model cannot run with {format_sizes(sizes)}: {problem}")


def bound_call(
    model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Source, dict[str, int], list[Any]]:
    """The model's file, and a call's sizes and arrays. It is no method, since those are public."""
    arrays = model._binder.arrays(args, kwargs)
    return model._source, model._binder.sizes([array.shape for array in arrays]), arrays


def open_source(path: Path) -> Source:
    try:
        return Source(path)
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {os.fspath(path)}: {error}") from None


def _reopened(path: Path, limits: Limits, digest: str) -> Model:
    source = open_source(path)
    if source.contents.digest != digest:
        raise ModelFileError(f"{path} now holds another model than the one that was pickled")
    return Model(source, limits)


def _from_bytes(path: Path, limits: Limits, stored: bytes) -> Model:
    return Model(Source(path, container.read_from(io.BytesIO(stored))), limits)


def _sizes_to_plan_for(variant: Variant, sizes: dict[str, int]) -> Iterator[dict[str, int]]:
    """Rounding keeps the plans few."""
    yield variant.example
    rounded = {n: min(next_power_of_two(sizes[n]), s.most) for n, s in variant.sizes.items()}
    if not variant.objections(rounded):
        yield rounded
    yield sizes


def _check(needs: Requirements, sizes: Mapping[str, int], limits: Limits, elements: int) -> None:
    limits.check_steps(value_of(needs.work, sizes), elements)
    if not needs.fits_64_bits(sizes):
        raise ArgumentError(
            f"with {format_sizes(sizes)}, the model's indices do not fit in 64 bits"
        )
