"""Recognising PyTorch's values without importing it."""

from __future__ import annotations

import sys
from collections.abc import Iterable


def holds_torch(function: object, arguments: Iterable[object]) -> bool:
    """Whether the function is a module or a module's method, or is given a tensor or a module."""
    torch = sys.modules.get("torch")
    given = function, getattr(function, "__self__", None), *arguments
    return bool(torch and any(isinstance(value, torch.Tensor | torch.nn.Module) for value in given))
