"""Names for a kernel's tensors and loops. A schedule refers to them, so no shape may affect one."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def unique(self, wanted: str) -> str:
        """`wanted`, or else `wanted_2`, `wanted_3` and so on."""
        numbered = (f"{wanted}_{number}" for number in itertools.count(2))
        name = next(n for n in itertools.chain([wanted], numbered) if n not in self._taken)
        self._taken.add(name)
        return name


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    is_plain = type(function) in (FunctionType, MethodType, functools.partial)
    try:
        return inspect.signature(function) if is_plain else None
    except (TypeError, ValueError):
        return None


def parameter_names(function: Callable[..., Any], count: int, default: str) -> list[str]:
    """One for each of `count` positional arguments. Those that `*i` takes are i0, i1, ..."""
    signature = signature_of(function)
    parameters = signature.parameters.values() if signature else ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][:count]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), default)
    return names + [f"{rest}{number}" for number in range(count - len(names))]
