"""Lines of C in nested scopes. Every name in them is made here, and none from a user's text."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._numbers = itertools.count()
        self._known: ChainMap[Hashable, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append(text if text.startswith("#") else "  " * self._depth + text)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def constant(self, kind: str, value: str, stem: str = "v") -> str:
        name = self.name(stem)
        self.line(f"const {kind} {name} = {value};")
        return name

    def once(self, key: Hashable, make: Callable[[], str]) -> str:
        """What `make` gave for `key` in this scope or one around it, or else gives now."""
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    @contextmanager
    def scope(self, header: str, footer: str = "}") -> Iterator[None]:
        self.line(f"{header} {{")
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents
        self.line(footer)

    @contextmanager
    def only_if(self, conditions: Sequence[str]) -> Iterator[None]:
        if not conditions:
            yield
            return
        with self.scope(f"if ({' && '.join(conditions)})"):
            yield
