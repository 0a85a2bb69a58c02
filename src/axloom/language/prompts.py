"""A call's inputs, from arrays, tensors, lists, texts or chat messages, as checked arrays."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axloom.errors import ArgumentError
from axloom.ir.dtype import DType
from axloom.language.sampling import Tokens
from axloom.language.settings import outside_vocabulary
from axloom.language.steps import Steps
from axloom.language.text import Text
from axloom.shipping.arguments import converted
from axloom.shipping.fields import LARGEST
from axloom.shipping.interface import Input

Mask = NDArray[np.bool_]

_NO_VARIABLES = {"messages", "self", "chat_template", "continue_final_message", "truncation"}
"""The last three are for Hugging Face's `apply_chat_template`, and a template would ignore them."""


@dataclass
class Prompt:
    batch: int
    ids: Tokens | None = None
    """The decoder's. An encoder-decoder's prompt may have none."""
    mask: Mask | None = None
    encoded: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The encoder's arguments."""
    is_text: bool = False
    is_chat: bool = False
    is_single: bool = False
    """Whether it is one text or one conversation, and not a list of them."""

    def repeat_rows(self, times: int) -> None:
        self.batch, self.is_single = self.batch * times, False
        self.ids = None if self.ids is None else self.ids.repeat(times, 0)
        self.mask = None if self.mask is None else self.mask.repeat(times, 0)
        self.encoded = {name: array.repeat(times, 0) for name, array in self.encoded.items()}


def take_prompt(first: Any, given: dict[str, Any], steps: Steps, text: Text) -> Prompt:
    """Takes its arguments out of `given`. `first` is the positional one, or None."""
    inputs = {each.name: each for each in steps.encoder.inputs} if steps.encoder else {}
    main = next(iter(inputs), "input_ids")
    firsts = [v for v in (first, given.pop("inputs", None), given.pop(main, None)) if v is not None]
    if len(firsts) != 1:
        problem = "given twice" if firsts else "missing"
        raise ArgumentError(f"the prompt is {problem}: pass it first, or as {main}")
    (value,), mask = firsts, given.pop("attention_mask", None)
    if main != "input_ids":
        features = _array(value, inputs[main])
        if not (features.size and features.ndim):
            raise ArgumentError(f"{main} is empty: its shape is {features.shape}")
        prompt = Prompt(len(features), encoded={main: features})
        mask = np.ones((), bool) if mask is None else _rows(mask, "attention_mask") == 1
    elif _holds_text(value):
        if mask is not None:
            raise ArgumentError("attention_mask goes with token ids, not with text")
        prompt = _from_text(value, given, text, steps)
        mask = prompt.mask
    else:
        ids = token_ids(value, main, steps.vocabulary)
        mask = None if mask is None else _mask(mask, "attention_mask", ids.shape)
        prompt = Prompt(len(ids), ids, mask)
    if inputs:
        if prompt.ids is not None:
            check_fits(prompt.ids.shape[1], _encoder_context(steps))
            prompt.encoded = {main: prompt.ids}
            mask = np.ones(prompt.ids.shape, bool) if mask is None else mask
        if "attention_mask" in inputs:
            prompt.encoded["attention_mask"] = mask.astype(inputs["attention_mask"].dtype.numpy)
        elif not mask.all():
            raise ArgumentError("the model's encoder takes no attention_mask, and so no padding")
        _take_decoder_inputs(prompt, given, steps.vocabulary)
    return prompt


def check_fits(length: int, context: float) -> None:
    if length > context:
        raise ArgumentError(f"the prompt has {length:,} tokens, and the context holds {context:,}")


def _encoder_context(steps: Steps) -> int:
    variants = steps.encoder.variants if steps.encoder else []
    return max((v.sizes["source"].most for v in variants if "source" in v.sizes), default=LARGEST)


def _take_decoder_inputs(prompt: Prompt, given: dict[str, Any], vocabulary: int) -> None:
    prompt.ids = prompt.mask = None
    if (ids := given.pop("decoder_input_ids", None)) is not None:
        prompt.ids = token_ids(ids, "decoder_input_ids", vocabulary)
        if len(prompt.ids) != prompt.batch:
            rows = f"{len(prompt.ids)} rows, for a batch of {prompt.batch}"
            raise ArgumentError(f"decoder_input_ids has {rows}")
        if (mask := given.pop("decoder_attention_mask", None)) is not None:
            prompt.mask = _mask(mask, "decoder_attention_mask", prompt.ids.shape)


def _holds_text(value: Any, depth: int = 2) -> bool:
    if isinstance(value, list | tuple):
        return bool(value and depth) and _holds_text(value[0], depth - 1)
    return isinstance(value, str) or (isinstance(value, Mapping) and depth < 2)


def _from_text(value: Any, given: dict[str, Any], text: Text, steps: Steps) -> Prompt:
    """A decoder's rows are padded on the left, so that they all end together."""
    is_single = isinstance(value, str) or isinstance(value[0], Mapping)
    prompts = [value] if is_single else value
    if not all(isinstance(each, str | list | tuple) and each for each in prompts):
        raise ArgumentError(f"a prompt is empty, or is not text: {reprlib.repr(value)}")
    if is_chat := not isinstance(prompts[0], str):
        variables = given.pop("chat_template_kwargs", None) or {}
        if not (isinstance(variables, Mapping) and all(isinstance(k, str) for k in variables)):
            raise ArgumentError("chat_template_kwargs must be a dict with string keys")
        for name in variables.keys() & _NO_VARIABLES:
            raise ArgumentError(f"chat_template_kwargs cannot set {name!r}")
        rows = [text.encode_chat(each, **variables) for each in prompts]
    else:
        rows = list(map(text.encode, prompts))
    if not all(rows):
        raise ArgumentError(f"a prompt is empty, since it has no tokens: {reprlib.repr(value)}")
    lengths = np.array([[len(row)] for row in rows])
    places = np.arange(lengths.max())
    mask = (places if steps.encoder else places[::-1]) < lengths
    ids = np.full(mask.shape, 0 if mask.all() else text.token_id("pad_token") or 0, np.int64)
    ids[mask] = np.concatenate(rows)
    ids = token_ids(ids, "the prompt", steps.vocabulary)
    return Prompt(len(ids), ids, mask, {}, True, is_chat, is_single)


def token_ids(value: Any, name: str, vocabulary: int) -> Tokens:
    """A new array. A flat list, which a tokenizer gives for one text, is one row."""
    ids = _rows(value, name)
    if not ids.size:
        raise ArgumentError(f"{name} is empty: its shape is {ids.shape}")
    if ids.dtype.kind not in "iu":
        raise ArgumentError(f"{name} is {ids.dtype}, but token ids are integers")
    if ids.ndim != 2:
        raise ArgumentError(f"{name} has shape {ids.shape}, but must be [batch, length]")
    for token in (int(ids.min()), int(ids.max())):
        if not 0 <= token < vocabulary:
            raise outside_vocabulary(name, token, vocabulary)
    return ids.astype(np.int64)


def _mask(value: Any, name: str, shape: tuple[int, ...]) -> Mask:
    given = _rows(value, name)
    if given.shape != shape:
        raise ArgumentError(f"{name} has shape {given.shape}, but its input has {shape}")
    if given.dtype.kind not in "biuf" or not ((given == 1) | (given == 0)).all():
        raise ArgumentError(f"{name} must hold only 0 and 1")
    if not (mask := given.astype(np.bool_)).any(axis=-1).all():
        raise ArgumentError(f"a row is empty, since its {name} is all 0")
    return mask


def _rows(value: Any, name: str) -> NDArray[Any]:
    array = _array(value, Input(name, DType.INT64, ("batch", "length")))
    return array[None] if array.ndim == 1 and isinstance(value, list | tuple) else array


def _array(value: Any, wanted: Input) -> NDArray[Any]:
    if isinstance(value, Mapping):
        raise ArgumentError(f"{wanted.name} is a mapping: pass its entries, as in **tokenizer(...)")
    if not isinstance(value, list | tuple):
        return value if type(value) is np.ndarray else converted(value, wanted)
    try:
        return np.array(value)
    except ValueError:
        raise ArgumentError(
            f"the rows of {wanted.name} differ in length: pad them, and pass attention_mask"
        ) from None
