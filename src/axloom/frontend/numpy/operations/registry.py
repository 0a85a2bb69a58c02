"""The table of lowerings.

A lowering takes the trace and then NumPy's own arguments. It raises Unsupported for what it cannot
do, and ValueError, TypeError or IndexError, in any words, for what it believes NumPy refuses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np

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


def lowering_of(function: Any) -> Lowering | None:
    if function in LOWERINGS:
        return LOWERINGS[function]
    if isinstance(function, np.ufunc):
        return functools.partial(UFUNC_METHODS["__call__"], function)
    ufunc = getattr(function, "__self__", None)
    if isinstance(ufunc, np.ufunc) and function.__name__ in UFUNC_METHODS:
        return functools.partial(UFUNC_METHODS[function.__name__], ufunc)
    return None
