"""A model's generation config, as the `generation` document of its file."""

from __future__ import annotations

import inspect
import json
from typing import Any

from axloom.errors import ExportError

_BOOKKEEPING = {"transformers_version", "_from_model_config"}
_FOR_SPEECH = {"lang_to_id", "task_to_id", "no_timestamps_token_id", "forced_decoder_ids"}


def transcribes(model: Any) -> bool:
    """Whether its `generate` is one for speech, which chooses the start tokens itself."""
    return "return_timestamps" in inspect.signature(model.generate).parameters


def generation_document(model: Any) -> str:
    """The entries that the model's own `generate` reads. Those that axloom does not support are
    kept too, so that a call which leaves them on is refused."""
    parameters = inspect.signature(model.generate).parameters
    read = {*vars(type(model.generation_config)()), *parameters} - _BOOKKEEPING
    entries = {k: v for k, v in model.generation_config.to_dict().items() if v is not None}
    if transcribes(model):  # In the document, the key `return_timestamps` says so.
        read |= _FOR_SPEECH
        forced = getattr(model.config, "forced_decoder_ids", None)
        entries = {"return_timestamps": False, "forced_decoder_ids": forced} | entries
    document = {name: value for name, value in entries.items() if name in read}
    if "lang_to_id" in document:
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        document["language_codes"] = TO_LANGUAGE_CODE
    return "{" + ", ".join(_entry(*each) for each in sorted(document.items())) + "}"


def _entry(name: str, value: Any) -> str:
    try:
        return json.dumps({name: value}, default=lambda each: each.tolist())[1:-1]
    except (AttributeError, TypeError):
        raise ExportError(
            f"the generation config's {name} is a {type(value).__name__} that a file cannot hold.\n"
            f"Set model.generation_config.{name} to None."
        ) from None
