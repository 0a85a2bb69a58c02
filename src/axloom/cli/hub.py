"""Models from Hugging Face. No code from a model's repository is ever run."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from safetensors import SafetensorError

from axloom.cli.failures import CommandError, UsageError
from axloom.cli.flags import InputFlag

_USUAL_LENGTH, _USUAL_SIDE = 128, 224
_MOST_NAMED = 8
_ONLY_FOR_TRAINING = ("num_batches_tracked", "masked_spec_embed")


def pretrained(name: str, needs_weights: bool) -> Any:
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
    except (ImportError, OSError, ValueError, KeyError, SafetensorError) as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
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
    """The model, and what transformers has filled with random numbers."""
    model, report = kind.from_pretrained(
        name,
        config=config,
        dtype=torch.float32,
        disable_mmap=True,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    # A `.bin` checkpoint is mapped even so, and writing over it would end the process.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone()
    missing = [key for key in report["missing_keys"] if not key.endswith(_ONLY_FOR_TRAINING)]
    mismatched = [
        f"{key} as {list(stored)} instead of {list(wanted)}"
        for key, stored, wanted in report["mismatched_keys"]
    ]
    faults = {"lacks the weights": missing, "has": mismatched}
    return model.eval(), [f"it {verb} {_listing(keys)}" for verb, keys in faults.items() if keys]


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + more


def usual_inputs(model: Any) -> tuple[list[InputFlag], dict[str, int]]:
    """With a value for each of their named sizes."""
    config, main = model.config, model.main_input_name
    if main == "input_ids":
        longest = getattr(config, "max_position_embeddings", None) or _USUAL_LENGTH
        length = min(_USUAL_LENGTH, max(longest // 2, 1))
        names = [main, "attention_mask"]
        # Without them, the second text of a pair would be taken for more of the first.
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
