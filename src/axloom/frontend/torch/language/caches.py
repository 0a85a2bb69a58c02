"""A Hugging Face cache as named tensors. What it holds is found by running the model twice.

| Tensor                               | Becomes                                              |
|--------------------------------------|------------------------------------------------------|
| An attention layer's keys and values | State of `total` tokens, of which a step fills a few |
| One under cross-attention            | A result of the encoder                              |
| Any other that differs between runs  | State that starts as zeros, and that a step replaces |
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, cache_utils

from axloom.errors import ExportError

_FROM_ENCODER = "cache.cross_attention_cache."
_APPENDING = cache_utils.DynamicLayer.update, cache_utils.DynamicSlidingWindowLayer.update


class Run(NamedTuple):
    cache: Any
    sizes: Mapping[str, int]


class Slot(NamedTuple):
    example: torch.Tensor
    shape: tuple[int | str, ...]


class CacheLayout:
    def __init__(self, first: Run, second: Run) -> None:
        """The runs must differ in every size, and no two sizes of one may be equal."""
        self._template = first.cache
        self._by_values = {(n, second.sizes[name]): name for name, n in first.sizes.items()}
        self._counters: dict[str, str] = {}
        self._appending: set[str] = set()
        slots: dict[str, Slot] = {}
        found, others = leaves_of(first.cache, self._note_layer), leaves_of(second.cache)
        for name in sorted(found.keys() ^ others.keys()):
            raise ExportError(f"its cache has {name} only for some sizes of a call")
        for name, value in found.items():
            other, owner = others[name], name.rpartition(".")
            if owner[0] in self._appending and owner[2] in ("keys", "values"):
                # A sliding window has dropped some tokens.
                shape = self.shape_of(name, value[..., :1, :], other[..., :1, :])
                example = value.new_zeros(*value.shape[:-2], first.sizes["total"], value.shape[-1])
                slots[name] = Slot(example, (*shape[:-2], "total", shape[-1]))
            elif isinstance(value, torch.Tensor):
                shape = self.shape_of(name, value, other)
                if "total" in shape:
                    raise ExportError(f"{name} grows with the text, but holds no keys or values")
                if not torch.equal(value, other):
                    slots[name] = Slot(value, shape)
            elif isinstance(value, int | float) and value != other:
                self._counters[name] = self._size(name, value, other)
        self.encoded = {n: slot for n, slot in slots.items() if n.startswith(_FROM_ENCODER)}
        self.state = {name: slot for name, slot in slots.items() if name not in self.encoded}
        if not self.state:
            raise ExportError("the model's `forward` returns no `cache` for the next token")

    def shape_of(self, name: str, first: torch.Tensor, second: Any) -> tuple[int | str, ...]:
        """With the names of the sizes, from a tensor of each run."""
        pairs = zip(first.shape, second.shape, strict=True)
        return tuple(a if a == b else self._size(name, a, b) for a, b in pairs)

    def filled(self, tensors: Mapping[str, torch.Tensor], sizes: Mapping[str, Any]) -> Any:
        """A cache as it is before a step of `length` tokens."""
        past = sizes["total"] - sizes["length"]

        def leaf(name: str, value: Any) -> Any:
            if name in self._counters:
                return past if self._counters[name] == "total" else sizes[self._counters[name]]
            if name not in tensors:
                return value.clone() if isinstance(value, torch.Tensor) else value
            # The model may write to its state in place, and expects its own dtype.
            is_appended = name.rpartition(".")[0] in self._appending
            return tensors[name] if is_appended else tensors[name].to(value.dtype, copy=True)

        def layer(name: str, made: Any) -> None:
            if name in self._appending:
                _InPlace(made, past)

        return _copied(self._template, "cache", leaf, layer)

    def _note_layer(self, name: str, layer: Any) -> None:
        if not getattr(layer, "is_initialized", False) or name.startswith(_FROM_ENCODER):
            return
        if isinstance(layer, cache_utils.CacheLayerMixin):
            if type(layer).update not in _APPENDING:
                raise ExportError(f"its cache has a {type(layer).__name__}, which is not supported")
            self._appending.add(name)

    def _size(self, name: str, first: Any, second: Any) -> str:
        if (first, second) not in self._by_values:
            raise ExportError(f"{name} depends on the sizes of a call in a way that is not known")
        return self._by_values[first, second]


def leaves_of(cache: Any, visit: Callable[[str, Any], None] = lambda *_: None) -> dict[str, Any]:
    """The tensors and other plain values in a cache, by names such as `cache.layers.0.keys`."""
    found: dict[str, Any] = {}
    _copied(cache, "cache", found.setdefault, visit)
    return found


def _copied(
    value: Any, name: str, leaf: Callable[[str, Any], Any], visit: Callable[[str, Any], None]
) -> Any:
    """`leaf` gives each value of the copy, and `visit` is called with each of its objects."""
    if type(value) in (list, tuple):
        return type(value)(_copied(v, f"{name}.{k}", leaf, visit) for k, v in enumerate(value))
    if type(value) is dict:
        return {k: _copied(v, f"{name}.{k}", leaf, visit) for k, v in value.items()}
    is_plain = isinstance(value, torch.Tensor | torch.SymInt | PreTrainedConfig | Enum)
    if is_plain or callable(value) or not hasattr(value, "__dict__"):
        return leaf(name, value)
    made = copy.copy(value)
    vars(made).update(_copied(vars(value), name, leaf, visit))
    visit(name, made)
    return made


class _InPlace:
    """Takes over an attention layer whose keys and values already have room for the new tokens.

    A sliding window keeps all tokens, so that a text can be cut back. Its mask hides the old ones.
    """

    def __init__(self, layer: Any, seen: Any) -> None:
        self._layer, self._seen = layer, seen
        layer.update, layer.get_seq_length = self._update, lambda: self._seen
        layer.get_mask_sizes = lambda query_length: (self._seen + query_length, 0)

    def _update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        layer, start = self._layer, self._seen
        self._seen = start + keys.shape[-2]
        layer.keys = layer.keys.slice_scatter(keys.to(layer.keys.dtype), -2, start)
        layer.values = layer.values.slice_scatter(values.to(layer.values.dtype), -2, start)
        return layer.keys.to(keys.dtype), layer.values.to(values.dtype)
