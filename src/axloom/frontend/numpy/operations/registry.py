"""The table of lowerings.

A lowering takes the trace and then NumPy's own arguments. It calls `require` for what it cannot
compile, and `expect` for what it believes NumPy refuses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import numpy as np

Lowering: TypeAlias = Callable[..., Any]
Rule = TypeVar("Rule", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
UFUNC_METHODS: dict[str, Lowering] = {}
"""By the method's name, such as "reduce". These take the ufunc before the trace."""
CONSTRUCTORS: set[Any] = set()
"""The functions that are lowered even when no argument is traced."""


def expect(holds: object, problem: str, error: type[Exception] = ValueError) -> None:
    """Only the type of `error` matters: the dispatcher has NumPy raise the one that users see."""
    if not holds:
        raise error(problem)


def lowers(*functions: Any, constructs: bool = False) -> Callable[[Rule], Rule]:
    def register(lowering: Rule) -> Rule:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        CONSTRUCTORS.update(functions if constructs else ())
        return lowering

    return register


def lowers_each(variants: Mapping[Any, Any], constructs: bool = False) -> Callable[[Rule], Rule]:
    """One lowering for several functions, called as `lowering(variants[function], trace, ...)`."""

    def register(lowering: Rule) -> Rule:
        for function, variant in variants.items():
            lowers(function, constructs=constructs)(functools.partial(lowering, variant))
        return lowering

    return register


def ufunc_method(name: str) -> Callable[[Rule], Rule]:
    def register(lowering: Rule) -> Rule:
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
