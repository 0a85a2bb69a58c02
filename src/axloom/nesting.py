"""The values inside nested tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any


def is_named_tuple(value: Any) -> bool:
    return issubclass(type(value), tuple) and hasattr(type(value), "_fields")


def leaves(value: Any) -> Iterator[Any]:
    if issubclass(type(value), tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind in (tuple, list):
        return kind(map_leaves(function, item) for item in value)
    if is_named_tuple(value):
        return kind._make(map_leaves(function, item) for item in value)
    if issubclass(kind, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    return function(value)
