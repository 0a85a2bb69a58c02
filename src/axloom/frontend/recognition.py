"""Recognises PyTorch's values and axloom's public functions without importing their modules."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Public = TypeVar("Public", bound=Callable[..., Any])

INTRINSICS: dict[str, Callable[..., Any]] = {}
"""The public functions that mean something else in traced code, by name."""


def intrinsic(function: Public) -> Public:
    """Registers a function of `api.py`. The front ends lie below that, so cannot import it."""
    INTRINSICS[function.__name__] = function
    return function


def holds_torch(function: object, arguments: Iterable[object]) -> bool:
    """Whether the function is a module or a module's method, or is given a tensor or a module."""
    torch = sys.modules.get("torch")
    given = function, getattr(function, "__self__", None), *arguments
    return bool(torch and any(isinstance(value, torch.Tensor | torch.nn.Module) for value in given))


def name_of(function: object) -> str:
    """The name of a function, or of the class of a module or another callable object."""
    return str(getattr(function, "__name__", type(function).__name__))
