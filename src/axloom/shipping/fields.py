"""Reading JSON that anyone may have written: each function gives a value of one type, or raises."""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from axloom.errors import InvalidIRError, ModelFileError
from axloom.runtime.program import SizeConditions, SizeValues

Value = TypeVar("Value")

LARGEST = 1 << 56
"""No size or index goes beyond this, which leaves the schedules room in 64 bits."""
MOST_AXES = 64
_LONGEST_TEXT = 1000
_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "a boolean"}


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise ModelFileError(problem)


def fits_64_bits(conditions: SizeConditions, sizes: SizeValues) -> bool:
    return conditions.magnitudes.are_below(LARGEST + 1, conditions.bound(sizes))


@contextlib.contextmanager
def inside(place: str) -> Iterator[None]:
    """Prefixes errors with their place. What the IR's constructors refuse is a file error too."""
    try:
        yield
    except (ModelFileError, InvalidIRError, OverflowError) as error:
        raise ModelFileError(f"{place}: {error}") from None
    except RecursionError:
        raise ModelFileError(f"{place}: it is nested too deeply") from None


def parsed(source: str | bytes) -> Any:
    try:
        return json.loads(source)
    except ValueError as error:
        raise ModelFileError(f"it is not JSON ({error})") from None


def typed(value: Any, kind: type[Value]) -> Value:
    if type(value) is not kind:
        raise ModelFileError(f"expected {_KINDS[kind]}, not {reprlib.repr(value)}")
    return value


def record(value: Any, required: str, optional: str = "") -> dict[str, Any]:
    """An unknown key may change the meaning of the others, so it is an error."""
    given, needed = typed(value, dict), required.split()
    for key in needed:
        expect(key in given, f"{key!r} is missing")
    for key in given.keys() - {*needed, *optional.split()}:
        raise ModelFileError(f"{reprlib.repr(key)} is not a known key")
    return given


def items(value: Any, least: int = 0, most: int = LARGEST) -> list[Any]:
    count = len(typed(value, list))
    if not least <= count <= most:
        raise ModelFileError(f"{reprlib.repr(value)} has too {'few' if count < least else 'many'}")
    return typed(value, list)


def integer(value: Any, least: int = -LARGEST, most: int = LARGEST) -> int:
    if not least <= typed(value, int) <= most:
        raise ModelFileError(f"{reprlib.repr(value)} is not between {least} and {most}")
    return int(value)


def text(value: Any) -> str:
    """A string that is safe to show in a terminal."""
    if len(typed(value, str)) > _LONGEST_TEXT or not value.isprintable():
        raise ModelFileError(f"{reprlib.repr(value)} is too long, or cannot be printed")
    return str(value)


def one_of(name: Any, known: Mapping[str, Value], noun: str) -> Value:
    if typed(name, str) not in known:
        raise ModelFileError(f"there is no {noun} {reprlib.repr(name)}")
    return known[name]
