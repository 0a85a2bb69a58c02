"""A jitted function's variants. They run as Python at first, and then from native tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from axloom.frontend.numpy.guards import MISS, GuardCode
from axloom.runtime.cpu.extension.direct import DirectCalls
from axloom.runtime.cpu.extension.loading import Extension, Table, load_extension
from axloom.runtime.cpu.extension.steps import Untranslatable, first_result, translated


class Variant:
    def __init__(self, guards: GuardCode, body: Sequence[str], is_compiled: bool) -> None:
        self.guards, self._body, self.is_compiled = guards, body, is_compiled
        self.entry = guards.entry(body)
        self._table: Table | None = None

    def table(self, unless: Callable[[GuardCode], str], extension: Extension) -> Table:
        """`entry` as a table, which also misses where the code that `unless` gives is true."""
        if self._table is None:
            first = f"if {unless(self.guards)}: return MISS"
            lines, given = self.guards.with_shortcuts(self._body)
            namespace = {
                name: value.native(extension) if type(value) is DirectCalls else value
                for name, value in given.items()
            }
            try:
                self._table = translated([first, *lines], namespace, extension)
            except Untranslatable:
                lines, namespace["entry"] = ["return entry(args, kwargs)"], self.entry
                self._table = translated([first, *lines], namespace, extension)
        return self._table


def native_call(
    variants: Sequence[Variant], unless: Callable[[GuardCode], str], otherwise: Callable[..., Any]
) -> Callable[..., Any]:
    """A function that tries the compiled variants in turn, and then calls `otherwise`."""
    compiled = [variant for variant in variants if variant.is_compiled]
    if not (compiled and (extension := load_extension())):
        return otherwise
    tables = [variant.table(unless, extension) for variant in compiled]
    return first_result(tables, MISS, otherwise, extension)
