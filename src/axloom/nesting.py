"""Walks the values inside nested tuples, lists, dicts and other containers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any


def leaves(value: Any) -> Iterator[Any]:
    """The values in tuples, lists, dicts and slices. The test is on `type(value)`, since a tracer's
    proxy for an object would pass `isinstance`."""
    if issubclass(type(value), tuple | list | dict):
        for item in (value[key] for key in value) if isinstance(value, dict) else value:
            yield from leaves(item)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind: Any = type(value)
    if kind in (tuple, list):
        return kind(map_leaves(function, item) for item in value)
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return kind._make(map_leaves(function, item) for item in value)
    if issubclass(kind, dict):
        return {key: map_leaves(function, item) for key, item in value.items()}
    if kind is slice:
        return slice(*map(function, (value.start, value.stop, value.step)))
    return function(value)


def arrays_in(value: Any) -> Iterator[Any]:
    """The arrays of any framework among the leaves, and in any mapping or dataclass among them."""
    for leaf in leaves(value):
        if hasattr(type(leaf), "__array__"):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from arrays_in([leaf[key] for key in leaf])
        elif dataclasses.is_dataclass(type(leaf)):
            yield from arrays_in(attributes_of(leaf))


def attributes_of(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass, and any other attributes that it has been given."""
    declared = {each.name: getattr(instance, each.name) for each in dataclasses.fields(instance)}
    return declared | getattr(instance, "__dict__", {})
