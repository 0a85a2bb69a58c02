"""Straight-line Python that finds a call's inputs, and checks that a trace holds for them.

    v0 = args[0]
    if not (type(v0) is c0): return MISS
    v1 = c1['SCALE']
    if not (type(v1) is int and v1 == 2): return MISS

It is generated because it runs at every call: a guard costs tens of nanoseconds.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from axloom.interruptions import reraise_interruption

MISS = object()
Entry: TypeAlias = Callable[[tuple[Any, ...], dict[str, Any]], Any]
"""From a call's arguments and keywords, its result or MISS."""
_ON_ERROR = "except Exception as error: reraise(error); return {}"


class Guards:
    def __init__(self) -> None:
        self._namespace: dict[str, Any] = {"MISS": MISS, "reraise": reraise_interruption}
        self._constants: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._lines: dict[str, str] = {}
        """Each statement, and what has changed if it fails."""

    def __len__(self) -> int:
        return len(self._lines)

    def constant(self, value: object) -> str:
        """The name by which the code knows `value`."""
        name = self._constants.setdefault(id(value), f"c{len(self._constants)}")
        self._namespace[name] = value
        return name

    def let(self, code: str, change: str = "") -> str:
        """The variable that holds the value of `code`. If `code` raises, the call misses."""
        if code not in self._variables:
            self._variables[code] = f"v{len(self._variables)}"
            self._lines[f"{self._variables[code]} = {code}"] = change
        return self._variables[code]

    def call(self, function: Callable[..., Any], arguments: str) -> str:
        """Code that calls a pure function."""
        return f"{self.constant(function)}({arguments})"

    def require(self, condition: str, change: str = "") -> None:
        self._lines.setdefault(f"if not ({condition}): return MISS", change)

    def require_same(self, variable: str, value: object, change: str = "") -> None:
        name = self.constant(value)
        if type(value) in (int, str):
            condition = f"type({variable}) is {type(value).__name__} and {variable} == {name}"
        else:
            condition = f"{variable} is {name} or {self.constant(_same)}({variable}, {name})"
        self.require(condition, change)

    def entry(self, body: Sequence[str]) -> Entry:
        """A function that runs `body` if every guard holds."""
        checks = (f"    {line}" for line in self._lines)
        return self._function(["try:", *checks, _ON_ERROR.format("MISS"), *body])

    def first_change(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """Why a call misses."""
        body = ["try:"]
        for line, change in self._lines.items():
            body += [
                f"    change = {change!r}",
                f"    {line.replace('return MISS', 'return change')}",
            ]
        return str(self._function([*body, _ON_ERROR.format("change"), "return ''"])(args, kwargs))

    def _function(self, body: Sequence[str]) -> Entry:
        source = "\n    ".join(["def entry(args, kwargs):", *body])
        namespace = dict(self._namespace)
        exec(compile(source, "<axloom guards>", "exec"), namespace)
        entry: Entry = namespace["entry"]
        return entry


def _same(value: Any, known: Any) -> bool:
    """Unlike `==`, tells 1 from 1.0 and 0.0 from -0.0, and finds NaN."""
    if type(value) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(value) == len(known) and all(map(_same, value, known))
    return bool(value == known or known != known) and repr(value) == repr(known)
