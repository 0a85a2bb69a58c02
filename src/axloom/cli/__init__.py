"""The `axloom` command. A failure is reported as one line and an exit code."""

from __future__ import annotations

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


class InputFlag(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int | str, ...]
