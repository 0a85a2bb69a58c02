"""A Hugging Face tokenizer, as the documents that `axloom.language.text` reads."""

from __future__ import annotations

import importlib
import json
import warnings
from typing import Any

from axloom.errors import ExportError
from axloom.language.text import CHAT_TEMPLATE, SETTINGS, TOKENIZER
from axloom.shipping.container import compact_json

# Given a folder with none of these, transformers makes up a tokenizer with no vocabulary.
_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
)


def documents_for(model: Any) -> dict[str, str]:
    """Those of the tokenizer that lies where the model was loaded from, if one does."""
    if not (name := getattr(model, "name_or_path", "")):
        return {}
    transformers = importlib.import_module("transformers")
    revision = getattr(model.config, "_commit_hash", None)

    def exists(file: str) -> bool:
        try:
            return transformers.utils.cached_file(name, file, revision=revision) is not None
        except OSError:
            return False

    if not any(map(exists, _FILES)):
        return {}
    try:
        load = transformers.AutoTokenizer.from_pretrained
        return documents_of(load(name, revision=revision, trust_remote_code=False))
    except (ExportError, ImportError, OSError, ValueError) as error:
        warnings.warn(f"the file will take token ids, but no text: {error}", stacklevel=2)
        return {}


def documents_of(tokenizer: Any) -> dict[str, str]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise ExportError(f"the tokenizers library cannot run a {type(tokenizer).__name__}")
    # Truncation and padding are whatever the tokenizer's last call asked for.
    stored = json.loads(backend.to_str()) | {"truncation": None, "padding": None}
    merges = stored["model"].get("merges", [])
    if merges and not any(" " in a + b or a.startswith("#version") for a, b in merges):
        # The library's older form, which takes it half the memory to read.
        stored["model"]["merges"] = [f"{a} {b}" for a, b in merges]
    template = _one_template(tokenizer.chat_template)
    named = tokenizer.special_tokens_map.items()
    is_sanitized = template and tokenizer.sanitize_control_tokens
    settings = {
        "special_tokens": {name: token for name, token in named if isinstance(token, str)},
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "control_tokens": tokenizer._get_control_tokens(template) if is_sanitized else [],
        "clean_up_spaces": bool(tokenizer.clean_up_tokenization_spaces)
        and stored["model"]["type"] != "BPE",
        # A tokenizer's class may skip more than the special tokens, such as timestamps.
        "skipped": [
            token
            for token in sorted(tokenizer.added_tokens_decoder)
            if backend.decode([token])
            and not tokenizer.decode([token], True, clean_up_tokenization_spaces=False)
        ],
    }
    return {
        TOKENIZER: json.dumps(stored, separators=(",", ":"), ensure_ascii=False),
        SETTINGS: compact_json(settings),
        **({CHAT_TEMPLATE: template} if template else {}),
    }


def _one_template(templates: str | dict[str, str] | None) -> str | None:
    """Of several, Hugging Face takes the one for tools if it is given any."""
    if not isinstance(templates, dict):
        return templates
    if not {"default", "tool_use"} <= templates.keys():
        return templates.get("default")
    # Jinja drops a template's last newline, and the one after a tag.
    tools, plain = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools is not none %}\n" + tools + "{%+ else %}\n" + plain + "{%+ endif %}"
