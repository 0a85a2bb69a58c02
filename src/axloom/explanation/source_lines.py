"""The user's lines behind a kernel or a collective."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from axloom.ir.graph import Origin


@dataclass(frozen=True)
class SourceLine:
    """A line of the user's program. An exported file keeps no `code`, so there it is empty."""

    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}  {self.code}"


def source_lines(origins: Iterable[Origin]) -> tuple[SourceLine, ...]:
    return tuple(dict.fromkeys(SourceLine(o.file, o.line, o.code) for o in origins if o.file))
