"""The table of lowerings.

A lowering takes the trace and then NumPy's own arguments. It raises Unsupported for what it cannot
do, and ValueError, TypeError or IndexError, in any words, for what it believes NumPy refuses.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

Lowering: TypeAlias = Callable[..., Any]
Function = TypeVar("Function", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
UFUNC_METHODS: dict[str, Lowering] = {}
"""These take the ufunc before the trace."""
CONSTRUCTORS: set[Any] = set()
"""Those that are lowered even when no argument is traced."""


def lowers(*functions: Any, constructs: bool = False) -> Callable[[Function], Function]:
    def register(lowering: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        CONSTRUCTORS.update(functions if constructs else ())
        return lowering

    return register


def ufunc_method(name: str) -> Callable[[Function], Function]:
    def register(lowering: Function) -> Function:
        UFUNC_METHODS[name] = lowering
        return lowering

    return register
