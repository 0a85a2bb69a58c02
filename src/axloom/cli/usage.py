"""How a command fails: with one line, and an exit code."""

from __future__ import annotations

import re
from argparse import ArgumentTypeError
from typing import NamedTuple

from axloom.errors import AxloomError

FAILED, MISUSED, WRONG_ANSWER, INTERRUPTED = 1, 2, 3, 130

_LONGEST = 1000


class CommandError(AxloomError):
    exit_code = FAILED


class UsageError(CommandError):
    exit_code = MISUSED


class WrongAnswer(CommandError):
    exit_code = WRONG_ANSWER


def one_line(error: BaseException) -> str:
    words = " ".join(str(error).split())
    if not isinstance(error, AxloomError | OSError):
        words = f"{type(error).__name__}: {words}".removesuffix(": ")
    words = "".join(each if each.isprintable() else "?" for each in words)
    return words if len(words) <= _LONGEST else f"{words[:_LONGEST]}..."


_INPUT = re.compile(r"\s*([^=\s]+)\s*=\s*(\w+)\s*\[([^\]]*)\]\s*")
_DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"


class InputFlag(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | str, ...]


def named_sizes(text: str) -> list[tuple[str, int]]:
    """`data=2,model=4`"""
    pairs = [[part.strip() for part in pair.partition("=")[::2]] for pair in text.split(",")]
    for name, size in pairs:
        if not (name.isidentifier() and size.isdecimal() and int(size) > 0):
            raise ArgumentTypeError(f"{text!r} is not NAME=N,... with each N 1 or more")
    return [(name, int(size)) for name, size in pairs]


def sharding(text: str) -> tuple[str, tuple[str | None, ...]]:
    """`*.query.weight=model,None`"""
    pattern, _, listed = (part.strip() for part in text.rpartition("="))
    dims = [dim.strip() for dim in listed.split(",")]
    if not pattern or not all(dim.isidentifier() for dim in dims):
        raise ArgumentTypeError(f"{text!r} is not GLOB=DIM,... as in '*.query.weight=model,None'")
    return pattern, tuple(None if dim == "None" else dim for dim in dims)


def input_flag(text: str) -> InputFlag:
    """`x=float32[batch,128]`"""
    match = _INPUT.fullmatch(text)
    axes = [axis.strip() for axis in match[3].split(",")] if match and match[3].strip() else []
    if not match or not all(axis.isdecimal() or axis.isidentifier() for axis in axes):
        raise ArgumentTypeError(f"{text!r} is not NAME=DTYPE[AXES], as in 'x=float32[batch,128]'")
    if match[2] not in _DTYPES.split():
        raise ArgumentTypeError(f"{match[2]!r} is not one of {_DTYPES.replace(' ', ', ')}")
    return InputFlag(match[1], match[2], tuple(int(n) if n.isdecimal() else n for n in axes))
