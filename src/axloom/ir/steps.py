"""A schedule as data: the calls that a user made, or that an automatic scheduler would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

Argument: TypeAlias = "str | int | tuple[Argument, ...] | None"


@dataclass(frozen=True)
class Step:
    """A call of the public API, on the named tensors or, with none, on the whole schedule."""

    tensors: tuple[str, ...]
    method: str
    args: tuple[Argument, ...] = ()
    keywords: tuple[tuple[str, Argument], ...] = ()

    def __str__(self) -> str:
        subject = f"s[{', '.join(map(repr, self.tensors))}]" if self.tensors else "s"
        args = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.keywords)]
        return f"{subject}.{self.method}({', '.join(args)})"
