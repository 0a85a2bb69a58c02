"""Any Python value as a list of tensors and a recipe for the rest.

Models take and return objects that PyTorch's pytrees do not know, such as a key-value cache. The
pickler can walk those. Its bytes never leave this process.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch

from axloom.errors import ShardingError

_KEPT_AS_THEY_ARE = (type, FunctionType, ModuleType, torch.nn.Module)


@dataclass(frozen=True)
class Structure:
    """Equal for values that differ only in their tensors."""

    recipe: bytes
    kept: tuple[Any, ...]

    def filled(self, tensors: Sequence[torch.Tensor]) -> Any:
        kept = self.kept

        class Filler(pickle.Unpickler):
            def persistent_load(self, place: int) -> Any:
                return tensors[place] if place >= 0 else kept[~place]

        return Filler(io.BytesIO(self.recipe)).load()


class _Collector(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        self.kept: list[Any] = []
        self._places: dict[int | str, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        # The pickler's own bytes depend on whether two equal strings are one object.
        key = value if type(value) is str else id(value)
        if key not in self._places:
            if isinstance(value, torch.Tensor):
                self._places[key] = len(self.tensors)
                self.tensors.append(value)
            elif type(value) is str or isinstance(value, _KEPT_AS_THEY_ARE):
                self._places[key] = ~len(self.kept)
                self.kept.append(value)
        return self._places.get(key)


def take_apart(value: Any, subject: str) -> tuple[Structure, list[torch.Tensor]]:
    """A tensor that occurs twice is listed once."""
    collector = _Collector(file := io.BytesIO())
    try:
        collector.dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise ShardingError(f"{subject} hold an object that cannot be copied: {error}") from error
    return Structure(file.getvalue(), tuple(collector.kept)), collector.tensors
