"""What traced code did, with each symbol at its example value.

The code runs on symbols in place of numbers, and can tell: by `type(n) is int`, or by an
exception that it catches. So a symbolic trace is used only if it has the transcript of a trace
of the same call with constants. Its guards then keep every other call on the same path.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import torch

_SHOWN = (bool, int, str, torch.dtype, torch.device, torch.memory_format, torch.layout)


class Transcript:
    def __init__(self) -> None:
        self.entries: list[Hashable] = []
        self._numbers: dict[int, int] = {}
        """For each tensor's id, its place among those that were noted. Holding them would keep
        them alive, and a new tensor with the same id gets a new place."""
        self._count = 0

    def note_tensors(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            self._numbers[id(tensor)], self._count = self._count, self._count + 1

    def note_call(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Questions about sizes are left out, as code may ask more of them when it has symbols."""
        results = result if isinstance(result, tuple | list) else [result]
        tensors = [each for each in results if isinstance(each, torch.Tensor)]
        if tensors or function is torch.Tensor.__setitem__:
            shapes = [tensor.shape for tensor in tensors]
            self.note([getattr(function, "__name__", ""), args, kwargs, shapes])
            self.note_tensors(tensors)

    def note_line(self, line: str) -> None:
        """For the user's code in the backward pass, whose calls are not seen."""
        if line and self.entries[-1:] != [line]:
            self.entries.append(line)

    def note(self, value: Any) -> None:
        with torch._C.DisableTorchFunction():
            self.entries.append(self._described(value))

    def _described(self, value: Any) -> Hashable:
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            value = value.node.hint
        if isinstance(value, torch.Tensor):
            is_real = type(value) in (torch.Tensor, torch.nn.Parameter)
            return "tensor", None if is_real else self._numbers.get(id(value))
        if isinstance(value, slice):
            value = ["slice", value.start, value.stop, value.step]
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, tuple | list | range):
            return tuple(map(self._described, value))
        if isinstance(value, float):
            return float(value).hex()
        return repr(value) if isinstance(value, _SHOWN) else type(value).__name__
