"""Guards that also say what a trace assumes of an export's named sizes.

The tracer writes each assumption as a line of Python. Those that involve a size are read back.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from axloom.frontend.numpy.recording.guards import Guards
from axloom.ir.index import Index, Symbol, hint, is_nonnegative, maximum, minimum

_VARIABLE = re.compile(r"\bv\d+\b")
_TYPE_CHECK = re.compile(r"type\(v\d+\) is c\d+")
_ARITHMETIC: dict[type, Callable[[Any, Any], Index]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


class _Inexpressible(Exception):
    """It needs more than whole-number arithmetic on the named sizes."""


class SizeGuards(Guards):
    def __init__(self) -> None:
        super().__init__()
        self.conditions: dict[tuple[str, Index], str] = {}
        self.inexpressible: list[str] = []
        """What each guard that is no condition is there for."""
        self.from_sizes: dict[str, Symbol | ast.expr] = {}
        """The variables that follow from the sizes, each with its definition."""

    def size(self, named: Symbol) -> str:
        """A variable for it."""
        variable = super().let(f"({named.hint}, {named.name!r})[0]")
        self.from_sizes[variable] = named
        return variable

    def index_of(self, variable: str) -> Index | None:
        try:
            return self._index(ast.Name(variable))
        except _Inexpressible:
            return None

    def let(self, code: str, change: str = "") -> str:
        variable = super().let(code, change)
        if self._involves_sizes(code):
            self.from_sizes[variable] = ast.parse(code, mode="eval").body
        return variable

    def require(self, condition: str, change: str = "") -> None:
        super().require(condition, change)
        if self._involves_sizes(condition) and not _TYPE_CHECK.fullmatch(condition):
            try:
                self._note(ast.parse(condition, mode="eval").body, change)
            except _Inexpressible:
                self.inexpressible.append(change)

    def require_same(self, variable: str, value: object, change: str = "") -> None:
        if type(value) is int and variable in self.from_sizes:
            self.require(f"{variable} == {value}", change)
        else:
            super().require_same(variable, value, change)

    def _involves_sizes(self, code: str) -> bool:
        return not self.from_sizes.keys().isdisjoint(_VARIABLE.findall(code))

    def _note(self, test: ast.expr | Symbol, change: str) -> None:
        """The guard holds for the example, which therefore says which way each test goes."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                return self._note(operand, change)
            case ast.Name(variable) if variable in self.from_sizes:
                return self._note(self.from_sizes[variable], change)
            case ast.Compare(left, [ast.Eq() | ast.NotEq()], [right]):
                gap = self._index(left) - self._index(right)
                condition = "!=" if hint(gap) else "==", gap
            case ast.Compare(left, [ast.Lt() | ast.GtE() | ast.Gt() | ast.LtE() as sign], [right]):
                gap = self._index(left) - self._index(right)
                margin = gap if isinstance(sign, ast.Lt | ast.GtE) else -gap
                condition = ">=", margin if hint(margin) >= 0 else -1 - margin
            case _:
                raise _Inexpressible
        self.conditions.setdefault(condition, f"\n  (otherwise {change})")

    def _index(self, code: ast.expr | Symbol) -> Index:
        match code:
            case Symbol():
                return code
            case ast.Constant(int(value)):
                return int(value)
            case ast.Name(name) if name in self.from_sizes:
                return self._index(self.from_sizes[name])
            case ast.Name(name) if type(self._namespace.get(name)) is int:
                return int(self._namespace[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -self._index(operand)
            case ast.Call(ast.Name("min"), [left, right]):
                return minimum(self._index(left), self._index(right))
            case ast.Call(ast.Name(name), [operand]) if self._namespace.get(name) is abs:
                return maximum(self._index(operand), -self._index(operand))
            case ast.BinOp(left, sign, right) if type(sign) in _ARITHMETIC:
                operands = self._index(left), self._index(right)
                divides = isinstance(sign, ast.FloorDiv | ast.Mod)
                if not divides or is_nonnegative(operands[1] - 1):
                    return _ARITHMETIC[type(sign)](*operands)
        raise _Inexpressible
