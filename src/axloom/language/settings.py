"""The settings of one call of `generate`: the caller's, over the model's generation config.

Names, defaults and meanings are Hugging Face's.
"""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from axloom.errors import ArgumentError
from axloom.shipping import fields

_MOST_SEQUENCES = 1024


@dataclass(frozen=True)
class Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    max_time: float | None = None
    stop_strings: tuple[str, ...] = ()
    do_sample: bool = False
    seed: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    num_return_sequences: int = 1
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    remove_invalid_values: bool = False
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    decoder_start_token_id: int | None = None


def _integer(least: int, most: int = fields.LARGEST) -> Callable[[Any], int]:
    def read(value: Any) -> int:
        is_integer = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if not (is_integer and least <= value <= most):
            bounds = f"of {least} or more" if most == fields.LARGEST else f"from {least} to {most}"
            raise ValueError("an integer" if least < 0 else f"an integer {bounds}")
        return int(value)

    return read


def _number(least: float, most: float, wanted: str) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if isinstance(value, bool) or not (isinstance(value, _REALS) and least <= value <= most):
            raise ValueError(wanted)
        return float(value)

    return read


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("True or False")
    return value


def _tokens(value: Any) -> tuple[int, ...]:
    try:
        return tuple(map(_token, value if isinstance(value, list | tuple) else [value]))
    except ValueError:
        raise ValueError("a token id or a list of them") from None


def _phrases(value: Any) -> tuple[tuple[int, ...], ...]:
    if not (isinstance(value, list | tuple) and all(isinstance(v, list | tuple) for v in value)):
        raise ValueError("a list of lists of token ids")
    return tuple(filter(None, map(_tokens, value)))


def _strings(value: Any) -> tuple[str, ...]:
    strings = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) and each for each in strings):
        raise ValueError("a string that is not empty, or a list of them")
    return tuple(strings)


_REALS = int, float
_token = _integer(-fields.LARGEST)
_fraction = _number(0, 1, "a number from 0 to 1")
_positive = _number(1e-30, 1e30, "a number above 0")
_FOR_SAMPLING: dict[str, Callable[[Any], Any]] = {
    "temperature": _number(1e-30, 1e30, "a number above 0 (for greedy tokens, do_sample=False)"),
    "top_k": _integer(0),
    "top_p": _fraction,
    "min_p": _fraction,
}
_READERS = _FOR_SAMPLING | {
    "max_new_tokens": _integer(1),
    "max_length": _integer(1),
    "min_new_tokens": _integer(0),
    "min_length": _integer(0),
    "max_time": _number(0, sys.float_info.max, "a number of seconds"),
    "stop_strings": _strings,
    "do_sample": _flag,
    "seed": _integer(0, 2**64 - 1),
    "num_return_sequences": _integer(1, _MOST_SEQUENCES),
    "repetition_penalty": _positive,
    "no_repeat_ngram_size": _integer(0),
    "remove_invalid_values": _flag,
    "bad_words_ids": _phrases,
    "suppress_tokens": _tokens,
    "begin_suppress_tokens": _tokens,
    "forced_bos_token_id": _token,
    "forced_eos_token_id": _tokens,
    "eos_token_id": _tokens,
    "pad_token_id": _token,
    "bos_token_id": _token,
    "decoder_start_token_id": _token,
}

_OFF_AT: dict[str, object] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "typical_p", "guidance_scale"], 1),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"], 0),
    **{"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0},
    **dict.fromkeys(["output_scores", "output_logits", "output_attentions"], False),
    **dict.fromkeys(["output_hidden_states", "return_dict_in_generate", "token_healing"], False),
    **dict.fromkeys(["return_timestamps", "return_token_timestamps", "return_segments"], False),
    **dict.fromkeys(["condition_on_prev_tokens", "is_assistant", "use_mtp"], False),
    **dict.fromkeys(["logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"]),
    **dict.fromkeys(["sequence_bias", "exponential_decay_length_penalty", "top_h", "prompt_ids"]),
    **dict.fromkeys(["assistant_model", "prompt_lookup_num_tokens", "watermarking_config"]),
}
"""Unsupported settings, each with the value that turns it off. So does `None`."""
_FOR_BEAMS = {"length_penalty": 1, "early_stopping": False}
_OUTRANKED = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}
_CHANGE_NO_TOKEN = {
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "low_memory", "renormalize_logits", "tokenizer"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "transformers_version", "_from_model_config"),
}


def parse_config(document: str) -> dict[str, Any]:
    """Each value is checked by the call that uses it, since a call may override it."""
    config = fields.typed(fields.parsed(document), dict)
    return {fields.text(name): value for name, value in config.items() if value is not None}


def settings_of(config: Mapping[str, Any], given: Mapping[str, Any], vocabulary: int) -> Settings:
    """`None` turns a setting off, even one of the config's."""
    merged, found = {"top_k": 50, **config, **given}, dict[str, Any]()
    is_greedy = _plain(merged.get("do_sample")) is not True
    for name, value in zip(merged, map(_plain, merged.values())):
        is_unused = is_greedy and name in _FOR_SAMPLING and (name not in given or value == 0)
        if name not in _READERS:
            _check_is_off(name, value, name in given, name in config)
        elif value is not None and not is_unused:
            try:
                found[name] = _READERS[name](value)
            except ValueError as wanted:
                problem = f"{_subject(name, value, name in given)}, but must be {wanted}"
                raise ArgumentError(problem) from None
            # A small model built from a config often keeps a large one's special tokens.
            holds_tokens = name.endswith(("token_id", "suppress_tokens", "words_ids"))
            if holds_tokens and (name in given or name.startswith("forced")):
                _check_tokens(name, found[name], vocabulary)
    settings = Settings(**found)
    if settings.num_return_sequences > 1 and not settings.do_sample:
        raise ArgumentError("num_return_sequences above 1 needs do_sample=True")
    return settings


def without_effect(given: Mapping[str, Any], settings: Settings) -> list[str]:
    """Why some of the caller's settings change nothing."""
    reasons = []
    for name, value in zip(given, map(_plain, given.values())):
        if value is None:
            continue
        if name in _FOR_SAMPLING and not settings.do_sample and value not in (0, 1):
            reasons.append(f"{name} has no effect without do_sample=True")
        elif name in _FOR_BEAMS and value != _FOR_BEAMS[name]:
            reasons.append(f"{name} has no effect without beam search")
        elif name in _OUTRANKED and getattr(settings, _OUTRANKED[name]) is not None:
            reasons.append(f"{name} has no effect beside {_OUTRANKED[name]}")
    if (settings.min_new_tokens or 0) > (settings.max_new_tokens or fields.LARGEST):
        reasons.append("min_new_tokens has no effect beyond max_new_tokens")
    return reasons


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars as Python's lists and numbers."""
    if isinstance(value, list | tuple | set | range):
        return [each.tolist() if hasattr(each, "tolist") else each for each in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _check_is_off(name: str, value: Any, is_given: bool, is_in_config: bool) -> None:
    if name in _CHANGE_NO_TOKEN or name in _FOR_BEAMS:
        return
    if name not in _OFF_AT and not is_in_config:
        import difflib

        near = difflib.get_close_matches(name, _READERS, 1)
        advice = f"; did you mean {near[0]}?" if near else ""
        advice = "; call model.stream(...) to stream" if name == "stream" else advice
        raise ArgumentError(f"generate does not support the argument {name!r}{advice}")
    off = _OFF_AT.get(name)
    if value is not None and not (isinstance(value, _REALS) and value == off):
        raise ArgumentError(
            f"{_subject(name, value, is_given)}, which axloom does not support. Pass {name}={off}."
        )


def _check_tokens(name: str, value: Any, vocabulary: int) -> None:
    if isinstance(value, tuple):
        for each in value:
            _check_tokens(name, each, vocabulary)
    elif not 0 <= value < vocabulary:
        raise outside_vocabulary(name, value, vocabulary)


def outside_vocabulary(name: str, token: int, vocabulary: int) -> ArgumentError:
    return ArgumentError(
        f"{name} holds the token {token}, which is outside the vocabulary (0 to {vocabulary - 1})"
    )


def _subject(name: str, value: Any, is_given: bool) -> str:
    return f"{name} is {reprlib.repr(value)}{'' if is_given else ' in the generation config'}"
