"""A loaded model: checks a call, and runs the plan for its shapes."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from axloom.errors import ModelFileError
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.program import SizeValues
from axloom.runtime.replanning import REMEMBERED_SIZES
from axloom.runtime.runner import Runner
from axloom.shipping import container
from axloom.shipping.ahead import Stated, compile_ahead, ranges_of, stated_calls
from axloom.shipping.arguments import Binder
from axloom.shipping.interface import shape_at
from axloom.shipping.limits import Limits
from axloom.shipping.plans import Plans
from axloom.shipping.source import ModelFile
from axloom.shipping.trees import Fill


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
        self._plans = [Plans(source, variant) for variant in source.interface.variants]
        self._prepared: dict[object, tuple[Runner, SizeValues, Fill]] = {}
        """By the shapes of the arguments."""
        self._stated: Stated | None = None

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
        settings = type(self), self._stated
        if container.holds(path, contents):
            return _reopened, (path, self._limits, contents.digest, *settings)
        return _from_bytes, (path, self._limits, container.to_bytes(contents), *settings)

    def _compile_ahead(self, stated: Stated) -> None:
        entry = self._source.interface
        ranges = ranges_of(stated, dict.fromkeys(entry.variants[0].sizes))
        wanted = [(self._plans[v.graph], calls) for v, calls in stated_calls(entry, ranges)]
        compile_ahead(wanted, self._limits, self._elements)

    def _bound(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[dict[str, int], list[Any]]:
        arrays = self._binder.arrays(args, kwargs)
        return self._binder.sizes([array.shape for array in arrays]), arrays

    def _elements(self, sizes: Mapping[str, int]) -> int:
        shapes = (shape_at(each.shape, sizes) for each in self._source.interface.inputs)
        return sum(map(math.prod, shapes)) + self._source.weights.elements

    def _prepare(self, shapes: tuple[tuple[int, ...], ...]) -> tuple[Runner, SizeValues, Fill]:
        sizes = self._binder.sizes(shapes)
        plans = self._plans[self._source.interface.variant_for(sizes).graph]
        values = plans.form.values(sizes)
        with compilation_lock:
            runner = plans.runner_within(self._limits, self._elements(sizes), values)
            if len(self._prepared) >= REMEMBERED_SIZES:
                self._prepared.clear()
            self._prepared[shapes] = prepared = runner, values, plans.variant.results
            return prepared


def bound_call(
    model: Model, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[ModelFile, dict[str, int], list[Any]]:
    """The model's file, and a call's sizes and arrays. A method would be public."""
    return model._source, *model._bound(args, kwargs)


def open_source(path: Path) -> ModelFile:
    try:
        return ModelFile(path)
    except ModelFileError as error:
        raise ModelFileError(f"cannot load {os.fspath(path)}: {error}") from None


def with_sizes(model: Model, stated: Stated | None) -> Model:
    """The new model, once it is compiled for the `sizes` of `axloom.load`, if there are any."""
    if stated is not None:
        model._compile_ahead(stated)
        model._stated = dict(stated)
    return model


def _reopened(
    path: Path, limits: Limits, digest: str, kind: type[Model] = Model, sizes: Stated | None = None
) -> Model:
    source = open_source(path)
    if source.contents.digest != digest:
        raise ModelFileError(f"{path} now holds another model than the one that was pickled")
    return with_sizes(kind(source, limits), sizes)


def _from_bytes(
    path: Path, limits: Limits, data: bytes, kind: type[Model] = Model, sizes: Stated | None = None
) -> Model:
    source = ModelFile(path, container.read_from(io.BytesIO(data)))
    return with_sizes(kind(source, limits), sizes)
