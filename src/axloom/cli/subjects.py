"""What MODEL names, with arguments to call it on."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import inspect
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from axloom.cli.failures import CommandError, UsageError
from axloom.cli.flags import InputFlag
from axloom.frontend.frameworks import holds_torch
from axloom.shipping.interface import shape_at
from axloom.shipping.limits import Limits
from axloom.shipping.model import Model, open_source
from axloom.shipping.source import Source
from axloom.shipping.trees import arrays_in, filler

_MOST_UNASKED_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Code:
    """A PyTorch or NumPy function or module."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic: Any = None

    @property
    def is_torch(self) -> bool:
        return holds_torch(self.function, arrays_in((self.args, self.kwargs)))


@dataclass(frozen=True)
class Exported:
    source: Source
    sizes: dict[str, int]
    model: Model
    are_sizes_chosen: bool
    """By the user. Otherwise they are the file's word."""

    def checked_arrays(self) -> list[Any]:
        """Arguments on which the loaded model, with its limits, has run. `Inspection` has none."""
        layouts = [
            (e.dtype.label, shape_at(e.shape, self.sizes)) for e in self.source.interface.inputs
        ]
        elements = sum(math.prod(shape) for _, shape in layouts)
        if elements > _MOST_UNASKED_ELEMENTS and not self.are_sizes_chosen:
            raise CommandError(
                f"the file's example arguments have {elements:,} elements, too many to make up. "
                "Choose their sizes with --size."
            )
        arrays = _made_up(layouts)
        self.bound(arrays)()
        return arrays

    def bound(self, arrays: Sequence[Any]) -> Callable[[], Any]:
        parameters = self.source.interface.parameters
        kwargs = {each.name: filler(each.tree, [])(arrays) for each in parameters}
        return functools.partial(self.model, **kwargs)


def subject_named(
    name: str, inputs: Sequence[InputFlag], sizes: Mapping[str, int], needs_weights: bool
) -> Code | Exported:
    file, _, function = name.rpartition(":")
    path = Path(name).expanduser()
    if file.lower().endswith(".py"):
        return _from_python(Path(file).expanduser(), function, inputs, sizes)
    if name.lower().endswith(".py"):
        raise UsageError(f"say which function of {name} to use, as in {name}:build")
    if path.exists() and not path.is_dir():
        if inputs:
            raise UsageError("an exported file has its own inputs; use --size for their free sizes")
        return _from_file(path, sizes)
    is_path = name.startswith((".", "/", "~")) or name.endswith((".axloom", ".safetensors"))
    if not path.is_dir() and (is_path or not name):
        raise CommandError(f"there is no file or folder {name!r}")
    if missing := [p for p in ("torch", "transformers") if not importlib.util.find_spec(p)]:
        raise CommandError(
            f"there is no file {name}, and a Hugging Face model needs {' and '.join(missing)}: "
            'pip install "axloom[torch,models]"'
        )
    from axloom.cli.hub import pretrained, usual_inputs

    model = pretrained(str(path) if path.is_dir() else name, needs_weights)
    made_up, defaults = (inputs, {}) if inputs else usual_inputs(model)
    return _with_inputs(model, made_up, defaults, sizes, is_torch=True)


def _from_file(path: Path, given: Mapping[str, int]) -> Exported:
    source = open_source(path)
    interface = source.interface
    _require_known(given, list(interface.variants[0].sizes))
    sizes = {**interface.variants[0].example, **given}
    interface.variant_for(sizes)
    return Exported(source, sizes, Model(source, Limits()), bool(given))


def _from_python(
    path: Path, name: str, inputs: Sequence[InputFlag], sizes: Mapping[str, int]
) -> Code:
    module = _imported(path)
    function = getattr(module, name, None)
    if not callable(function):
        raise CommandError(f"{path} has no function {name!r}")
    if inputs:
        torch = sys.modules.get("torch")
        uses_torch = torch is not None and any(
            str(getattr(value, "__name__", "")).startswith("torch")
            or isinstance(value, torch.nn.Module)
            for value in vars(module).values()
        )
        return _with_inputs(function, inputs, {}, sizes, uses_torch)
    _require_known(sizes, [])
    advice = "Give its arguments with --input, or name a function that returns (model, arguments)."
    try:
        inspect.signature(getattr(function, "forward", function)).bind()
    except TypeError:
        raise UsageError(f"{name} takes arguments. {advice}") from None
    match function():
        case [model, arguments, *dynamic] if callable(model) and len(dynamic) < 2:
            if isinstance(arguments, Mapping):
                return Code(model, (), dict(arguments), *dynamic)
            args = tuple(arguments) if isinstance(arguments, tuple | list) else (arguments,)
            return Code(model, args, {}, *dynamic)
        case other:
            raise UsageError(f"{name} returns a {type(other).__name__}, not (model, arguments)")


def _imported(path: Path) -> Any:
    """As `python file.py` would, so that it finds its neighbours, but not as `__main__`."""
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_for_axloom"
    loader = importlib.machinery.SourceFileLoader(name, os.path.abspath(path))
    spec = importlib.util.spec_from_file_location(name, loader.path, loader=loader)
    if not (path.is_file() and spec):
        raise CommandError(f"there is no file {path}")
    sys.path.insert(0, str(path.absolute().parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _with_inputs(
    function: Callable[..., Any],
    inputs: Sequence[InputFlag],
    defaults: Mapping[str, int],
    given: Mapping[str, int],
    is_torch: bool,
) -> Code:
    named = list(dict.fromkeys(n for each in inputs for n in each.shape if isinstance(n, str)))
    _require_known(given, named)
    sizes = {**defaults, **given}
    for name in named:
        if name not in sizes:
            raise UsageError(f"the size {name} needs a value, as in --size {name}=8")
    arrays = _made_up([(each.dtype, shape_at(each.shape, sizes)) for each in inputs])
    if is_torch:
        arrays = list(map(sys.modules["torch"].from_numpy, arrays))
    kwargs = {each.name: array for each, array in zip(inputs, arrays)}
    if len(kwargs) < len(inputs):
        raise UsageError("--input gives one name twice")
    dynamic = {
        each.name: [n if isinstance(n, str) else None for n in each.shape] for each in inputs
    }
    return Code(function, (), kwargs, dynamic)


def _made_up(layouts: Sequence[tuple[str, tuple[int, ...]]]) -> list[Any]:
    """Integers are 1, which is valid both as a mask and as an index."""
    random = np.random.default_rng(0)
    return [
        np.asarray(random.standard_normal(shape), dtype)
        if "float" in dtype
        else np.ones(shape, dtype)
        for dtype, shape in layouts
    ]


def _require_known(given: Mapping[str, int], names: Sequence[str]) -> None:
    for name in given:
        if name not in names:
            known = f"its sizes are {', '.join(names)}" if names else "it has no named sizes"
            raise UsageError(f"--size names {name}, but {known}")
