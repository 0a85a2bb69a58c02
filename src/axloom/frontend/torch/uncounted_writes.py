"""Noticing the writes to frozen weights that PyTorch does not count in their versions.

Fused optimisers, batch norm's running statistics, observers of quantisation and collectives make
such writes, and so does anything under `inference_mode` or by way of `.data` or NumPy.
"""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.optimizer import register_optimizer_step_post_hook

from axloom.runtime.host import span

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_WORD = 8
_SAMPLES = np.sort(np.arange(32) * (5**0.5 - 1) / 2 % 1)
"""Fractions of a matrix. Multiples of the golden ratio fall in no row or column twice over."""

_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class Watch:
    """It is told of each optimiser's step. On the CPU it also compares the whole of each vector,
    and a sample of any other weight, with what they held. That takes one gather for all."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.addresses = {weight.untyped_storage().data_ptr() for weight in weights}
        self.was_stepped = False
        found = [_words_of(weight) for weight in weights if weight.is_cpu and weight.numel()]
        words = np.concatenate([np.empty(0, np.intp), *found])
        first, last = (int(words.min()), int(words.max())) if found else (0, -1)
        # One array over all the memory between them, of which only their own words are read.
        memory = (ctypes.c_uint64 * (last + 1 - first)).from_address(first * _WORD)
        self._read = functools.partial(np.ctypeslib.as_array(memory).take, words - first)
        self._contents = self._read().tobytes()
        _hear_of_steps()
        _watches.add(self)

    def saw_a_write(self) -> bool:
        """Call only while the weights still lie where they did."""
        return self.was_stepped or self._read().tobytes() != self._contents


def _words_of(weight: torch.Tensor) -> NDArray[np.intp]:
    size = span(tuple(weight.shape), weight.stride()) * weight.element_size()
    first, last = weight.data_ptr() // _WORD, (weight.data_ptr() + size - 1) // _WORD
    count, is_vector = last + 1 - first, weight.numel() == max(weight.shape, default=1)
    if count <= len(_SAMPLES) or (is_vector and size <= weight.nbytes):
        return np.arange(first, last + 1)
    return np.array(first + (_SAMPLES * count).astype(np.intp))


@functools.cache
def _hear_of_steps() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))


def _note_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    if watches := [watch for watch in list(_watches) if not watch.was_stepped]:
        parameters = (each for group in optimiser.param_groups for each in group["params"])
        plain = (p for p in parameters if type(p) in _PLAIN and p.layout is torch.strided)
        stepped = {each.untyped_storage().data_ptr() for each in plain}
        for watch in watches:
            if not stepped.isdisjoint(watch.addresses):
                watch.was_stepped = True
