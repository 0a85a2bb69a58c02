"""Loads what the command's MODEL argument names, and makes up arguments to call it on."""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import inspect
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from axloom.cli import CommandError, InputFlag, UsageError, one_line
from axloom.frontend.recognition import holds_torch
from axloom.nesting import arrays_in
from axloom.shipping.inspection import Inspection
from axloom.shipping.interface import shape_at
from axloom.shipping.limits import Limits
from axloom.shipping.model import Model, open_source
from axloom.shipping.source import ModelFile
from axloom.shipping.trees import filler

_MOST_UNASKED_ELEMENTS = 1 << 28


@dataclass(frozen=True, eq=False)
class Code:
    """A PyTorch or NumPy function or module."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    dynamic: Any = None
    is_pretrained: bool = False
    """Whether the command loaded it from a Hugging Face name or folder."""

    @property
    def is_torch(self) -> bool:
        return holds_torch(self.function, arrays_in((self.args, self.kwargs)))


@dataclass(frozen=True)
class Exported:
    source: ModelFile
    sizes: dict[str, int]
    model: Model
    are_sizes_chosen: bool
    """Whether the user chose the sizes. Otherwise they come from the file, which is not trusted."""

    @property
    def inspection(self) -> Inspection:
        return Inspection(self.source, self.sizes)

    def checked_arrays(self) -> list[Any]:
        """Made-up arguments, after one call of the model on them. That call enforces the limits on
        memory and work, which `inspection` does not."""
        inputs = self.source.interface.inputs
        layouts = [(each.dtype.label, shape_at(each.shape, self.sizes)) for each in inputs]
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
    name: str,
    inputs: Sequence[InputFlag],
    sizes: Mapping[str, int],
    needs_weights: bool,
    generates: bool = False,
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
    model = pretrained(str(path) if path.is_dir() else name, needs_weights)
    made_up, defaults = (inputs, {}) if inputs or generates else usual_inputs(model)
    return replace(_with_inputs(model, made_up, defaults, sizes, is_torch=True), is_pretrained=True)


def _from_file(path: Path, given: Mapping[str, int]) -> Exported:
    source = open_source(path)
    interface = source.interface
    _require_known(given, list(interface.variants[0].sizes))
    sizes = {**interface.variants[0].example, **given}
    if grows := interface.grows:  # One row, which holds at least the step's own tokens.
        sizes |= {"batch": 1, grows: max(sizes[grows], sizes.get("length", 1)), **given}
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
    """Imports a file with its folder on the path, as Python does a script, but not as
    `__main__`."""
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
    """Random floats. Integers are 1, which is valid both as a mask and as an index."""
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


_USUAL_LENGTH, _USUAL_SIDE = 128, 224
_MOST_NAMED = 8
_ONLY_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed")


def pretrained(name: str, needs_weights: bool) -> Any:
    import torch
    from safetensors import SafetensorError

    from axloom.frontend.torch.capture import first_line_of

    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config.use_cache = False
        listed = config.architectures or ()
        found = (getattr(transformers, each, None) for each in listed)
        known = [k for k in found if isinstance(k, type) and issubclass(k, torch.nn.Module)]
        kind: Any = known[0] if known else transformers.MODEL_MAPPING[type(config)]
        model, problems = _loaded(kind, name, config) if needs_weights else (None, [])
        if problems and _sentence_modules(name):  # Its config may name a head that was dropped.
            model, problems = _loaded(
                kind := transformers.MODEL_MAPPING[type(config)], name, config
            )
    except (ImportError, OSError, ValueError, KeyError, SafetensorError) as error:
        cause = first_line_of(error)
        raise CommandError(f"cannot load {name} as a Hugging Face model: {cause}") from error
    if listed and not known:
        problems.insert(0, f"transformers does not have its class, {' or '.join(listed)}")
    if problems:
        raise CommandError(
            f"cannot load {name} as a {kind.__name__}: {'; '.join(problems)}. "
            "To choose the class yourself, load it in a function and give file.py:function."
        )
    if needs_weights:
        return model
    with torch.device("meta"):
        return kind._from_config(config, dtype=torch.float32).eval()


def _loaded(kind: Any, name: str, config: Any) -> tuple[Any, list[str]]:
    """The model, and a description of any weights that transformers filled with random numbers."""
    model, report = kind.from_pretrained(
        name,
        config=config,
        dtype=sys.modules["torch"].float32,
        disable_mmap=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # A `.bin` checkpoint is mapped despite `disable_mmap`, so overwriting it would crash us.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    missing = [key for key in report["missing_keys"] if not key.endswith(_ONLY_FOR_TRAINING)]
    mismatched = [
        f"{key} as {list(stored)} instead of {list(wanted)}"
        for key, stored, wanted in report["mismatched_keys"]
    ]
    faults = {"lacks the weights": missing, "has": mismatched}
    return model.eval(), [f"it {verb} {_listing(keys)}" for verb, keys in faults.items() if keys]


def pipeline_around(model: Any) -> Any:
    """The sentence-transformers model that lies where `model` was loaded from, if one does."""
    from axloom.frontend.torch.language.embeddings import warn_of_no_encode

    if len(_sentence_modules(name := model.name_or_path)) < 2:
        return None
    try:
        library = importlib.import_module("sentence_transformers")
    except ImportError:
        return warn_of_no_encode('they need pip install "axloom[models]"')
    kind = _stored_json(name, "config_sentence_transformers.json", {}).get("model_type")
    if kind not in (None, "SentenceTransformer"):
        return warn_of_no_encode(f"{name} is a {kind}, not a SentenceTransformer")
    try:
        settings = {"device": "cpu", "model_kwargs": {"dtype": sys.modules["torch"].float32}}
        pipeline = library.SentenceTransformer(name, trust_remote_code=False, **settings)
    except (ImportError, OSError, ValueError, KeyError, TypeError) as error:
        return warn_of_no_encode(f"sentence-transformers cannot load {name}: {one_line(error)}")
    if type(getattr(pipeline[0], "model", None)) is type(model):
        pipeline[0].model = model
    return pipeline


def _sentence_modules(name: str) -> Any:
    return _stored_json(name, "modules.json", [])


def _stored_json(name: str, file: str, default: Any) -> Any:
    cached_file = sys.modules["transformers"].utils.cached_file
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_text("utf-8")) if path else default


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more


def usual_inputs(model: Any) -> tuple[list[InputFlag], dict[str, int]]:
    """The inputs that a Hugging Face model usually takes, and a value for each named size."""
    config, main = model.config, model.main_input_name
    if main == "input_ids":
        longest = getattr(config, "max_position_embeddings", None) or _USUAL_LENGTH
        length = min(_USUAL_LENGTH, max(longest // 2, 1))
        names = [main, "attention_mask"]
        # Without token types, the second text of a pair would be read as part of the first.
        if (getattr(config, "type_vocab_size", None) or 0) > 1:
            names.append("token_type_ids")
        inputs = [InputFlag(name, "int64", ("batch", "length")) for name in names]
        if config.is_encoder_decoder:
            inputs.append(InputFlag("decoder_input_ids", "int64", ("batch", "target_length")))
        return inputs, {"batch": 1, "length": length, "target_length": length}
    if main == "pixel_values" and not config.is_encoder_decoder:
        side = getattr(config, "image_size", _USUAL_SIDE)
        sides = (side, side) if isinstance(side, int) else tuple(side)
        shape = ("batch", getattr(config, "num_channels", 3), *sides)
        return [InputFlag(main, "float32", shape)], {"batch": 1}
    raise UsageError(f"say what the model takes, as in --input '{main}=float32[1,80,3000]'")
