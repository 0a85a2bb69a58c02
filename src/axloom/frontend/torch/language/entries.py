"""A Hugging Face model as functions of tensors: a step, and for an encoder-decoder the encoder."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from axloom.frontend.torch.exporting import is_array
from axloom.frontend.torch.language.caches import CacheLayout, Run, Slot, leaves_of
from axloom.frontend.torch.language.running import failing_as
from axloom.language.steps import TOKEN_INPUTS
from axloom.shipping.examples import ExampleCall

_RUNS = {"batch": 2, "total": 7, "source": 11}, {"batch": 3, "total": 5, "source": 13}
_EXAMPLE_LENGTH = 3
_ENCODED, _ENCODER_MASK = "encoder.hidden_states", "encoder.attention_mask"


class Entries:
    def __init__(self, model: Any, features: torch.Tensor | None) -> None:
        """`features` is an example for an encoder that takes no tokens."""
        self.model, self._features = model, features
        self.has_encoder = bool(model.config.is_encoder_decoder)
        self._parameters = inspect.signature(model.forward).parameters
        with failing_as("the model fails in PyTorch"), torch.no_grad():
            (first, given, logits), (second, others, _) = map(self._run, _RUNS)
            self._reads_mask = not torch.equal(logits, self._run(_RUNS[0], padding=1)[2])
        self.vocabulary: int = logits.shape[-1]
        self._cache = cache = CacheLayout(first, second)
        self.state = list(cache.state)
        self._encoded = {n: Slot(t, cache.shape_of(n, t, others[n])) for n, t in given.items()}
        self._encoded |= cache.encoded

    @property
    def context(self) -> int | None:
        """Past its original length, LongRoPE changes the keys of earlier tokens too."""
        config = self.model.config.get_text_config(decoder=True)
        names = "max_target_positions", "max_position_embeddings", "max_seq_len"
        limits = [getattr(config, name, None) for name in names]
        rotary = getattr(config, "rope_parameters", None) or {}
        for each in (rotary, *rotary.values()):
            if isinstance(each, dict) and each.get("rope_type") == "longrope":
                limits.append(each["original_max_position_embeddings"])
        return min((n for n in limits if isinstance(n, int) and n > 0), default=None)

    def step_call(self) -> ExampleCall:
        sizes = {**_RUNS[0], "length": _EXAMPLE_LENGTH}
        slots = {
            name: Slot(
                torch.ones([sizes[str(n)] for n in shape]).to(getattr(torch, t.label)), shape
            )
            for name, t, shape in TOKEN_INPUTS
        }
        return self._call(self._step, slots | self._cache.state | self._encoded)

    def encoder_call(self) -> ExampleCall:
        first, second = (self.encoder_inputs(sizes) for sizes in _RUNS)
        slots = {n: Slot(t, self._cache.shape_of(n, t, second[n])) for n, t in first.items()}
        return self._call(self._encode, slots)

    def encoder_inputs(self, sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        if not self.has_encoder:
            return {}
        if self._features is not None:
            shape, random = self._features.shape[1:], torch.Generator().manual_seed(0)
            features = torch.randn(sizes["batch"], *shape, generator=random)
            return {self.model.main_input_name: features}
        ids = self.some_tokens(sizes["batch"], sizes["source"])
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def some_tokens(self, *shape: int) -> torch.Tensor:
        """From the middle of the vocabulary, since special tokens lie at its ends."""
        count = self.model.config.get_text_config(decoder=True).vocab_size
        random = torch.Generator().manual_seed(0)
        return torch.randint(count // 4, count // 2 + 1, shape, generator=random)

    def _call(self, function: Callable[..., Any], slots: Mapping[str, Slot]) -> ExampleCall:
        # As a method of the model, whose weights then keep their names.
        method = types.MethodType(lambda _, **tensors: function(tensors), self.model)
        examples = {name: _widened(slot.example) for name, slot in slots.items()}
        dynamic = {
            k: [n if isinstance(n, str) else None for n in s.shape] for k, s in slots.items()
        }
        return ExampleCall(method, (), examples, dynamic, is_array)

    def _run(
        self, sizes: Mapping[str, int], padding: int = 0
    ) -> tuple[Run, dict[str, torch.Tensor], torch.Tensor]:
        """The model makes a cache of its own."""
        encoded = self._run_encoder(self.encoder_inputs(sizes))
        ids = self.some_tokens(sizes["batch"], sizes["total"])
        mask = (torch.arange(sizes["total"]) >= padding).long().expand_as(ids)
        result = self._forward(encoded, input_ids=ids, attention_mask=mask)
        return Run(getattr(result, "cache", None), sizes), encoded, result.logits

    def _run_encoder(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if not self.has_encoder:
            return {}
        own = {
            n: t.to(self.model.dtype) if t.is_floating_point() else t for n, t in tensors.items()
        }
        encoded = {_ENCODED: self.model.get_encoder()(**own, return_dict=True)[0]}
        return encoded | ({_ENCODER_MASK: own["attention_mask"]} if "attention_mask" in own else {})

    def _encode(self, tensors: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """One token fills the cache of cross-attention. The rest of its work is dead code."""
        names = "max_encoder_position_embeddings", "max_position_embeddings"
        config = getattr(self.model.get_encoder(), "config", None)
        limit = next(filter(None, (getattr(config, name, None) for name in names)), 0)
        if limit > 0 and "input_ids" in tensors:
            torch._check(tensors["input_ids"].shape[1] <= limit)
        encoded = self._run_encoder(tensors)
        ids = torch.zeros(encoded[_ENCODED].shape[0], 1, dtype=torch.int64)
        found = encoded | leaves_of(self._forward(encoded, input_ids=ids).cache)
        return [_widened(found[name]) for name in self._encoded]

    def _step(self, tensors: Mapping[str, torch.Tensor]) -> list[Any]:
        """The logits at each position and at the last; and the new state."""
        ids, mask, positions = (tensors[each.name] for each in TOKEN_INPUTS)
        sizes = {"batch": ids.shape[0], "length": ids.shape[1], "total": mask.shape[1]}
        for name, slot in self._encoded.items():
            sizes |= {n: size for n, size in zip(slot.shape, tensors[name].shape) if n == "source"}
        torch._check(sizes["length"] <= sizes["total"])
        if context := self.context:
            torch._check(sizes["total"] <= context)
        cache = self._cache.filled(tensors, sizes)
        encoded = {n: tensors[n].to(slot.example.dtype) for n, slot in self._encoded.items()}
        if not any("total" in slot.shape for slot in self._cache.state.values()):
            mask = mask[:, -sizes["length"] :]  # Only attention looks at earlier tokens.
        given = {"input_ids": ids, "attention_mask": mask.long()}
        # As in `generate`, an encoder-decoder counts its own positions.
        if "position_ids" in self._parameters and not self.has_encoder:
            given["position_ids"] = positions
        result = self._forward(encoded, cache, **given)
        logits, after = result.logits.float(), leaves_of(result.cache)
        # Recurrent layers take a single token to be no padding, as it is in `generate`.
        skips_padding, state = self._reads_mask and sizes["length"] == 1, []
        for name, (_, shape) in self._cache.state.items():
            new = _widened(after[name])
            if skips_padding and shape[:1] == ("batch",) and "total" not in shape:
                new = torch.where(mask[:, -1].view(-1, *[1] * (new.ndim - 1)), new, tensors[name])
            state.append(new)
        return [(logits, logits[:, -1]), state]

    def _forward(self, encoded: Mapping[str, torch.Tensor], cache: Any = None, **given: Any) -> Any:
        if self.has_encoder:
            given = {f"decoder_{name}": value for name, value in given.items()}
            given["encoder_outputs"] = BaseModelOutput(encoded[_ENCODED])
            given["attention_mask"] = encoded.get(_ENCODER_MASK)
        given |= {"cache": cache, "use_cache": True, "return_dict": True}
        # A model may use a buffer as scratch, as LongRoPE does for its frequencies.
        buffers = {
            n: torch.empty(t.shape, dtype=t.dtype).copy_(t) for n, t in self.model.named_buffers()
        }
        return torch.func.functional_call(self.model, buffers, (), given)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """The loader chooses how narrow to keep the state."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor
