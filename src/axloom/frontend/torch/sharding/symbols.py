"""Symbols for the numbers of a call while it is traced, and the guards that PyTorch adds on them.

A guard is a Python expression of `n`, the list of a call's numbers:

    x: [4, 6], with both extents symbolic      x.view(-1, 2)      =>      (n[0]*n[1]) % 2 == 0
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv, free_symbols
from torch.utils._sympy.printers import PythonPrinter

from axloom.frontend.torch.sharding.calls import ModelCall

Pattern: TypeAlias = tuple[tuple[int, ...], ...]
"""For each symbol, the positions of the numbers that it stands for. Other numbers are constants."""

_BITS = struct.Struct("d").pack
"""0.0 equals -0.0, and NaN equals nothing, so constant floats are compared by their bits."""


@dataclass(frozen=True)
class Conditions:
    tests: tuple[str, ...] = ()

    def hold(self, numbers: Sequence[Any]) -> bool:
        try:
            return bool(self._all(numbers))
        except (ArithmeticError, ValueError, struct.error):  # A power may be complex.
            return False

    @functools.cached_property
    def _all(self) -> Callable[[Sequence[Any]], Any]:
        return function_of_numbers(" and ".join(f"({test})" for test in self.tests) or "True")


@functools.lru_cache(1024)
def function_of_numbers(expression: str) -> Callable[[Sequence[Any]], Any]:
    names = {**SYMPY_INTERP, "bits": _BITS, "inf": math.inf, "nan": math.nan}
    return eval(f"lambda n: {expression}", names)  # type: ignore[no-any-return]


def may_be_symbolic(number: Any, is_extent: bool) -> bool:
    """PyTorch treats extents of 0 and 1 specially, and its algebra knows only ordinary floats."""
    if isinstance(number, float):
        return 0 < abs(number) < math.inf
    return number is not None and (number > 1 or not is_extent)


class Symbols:
    """The numbers of one trace, of which those in `pattern` are symbolic."""

    def __init__(self, call: ModelCall, pattern: Pattern) -> None:
        self.pattern, self._examples = pattern, call.numbers
        self.shape_env: Any = None
        self.values: list[Any] = list(call.numbers)
        self.unread = set(call.scalars.values())
        """The positions of the values of 0-d tensors that the code has not asked for."""
        self._positions: dict[sympy.Basic, int] = {}
        self._extents = call.extent_count
        self._required: dict[str, None] = {}
        self.in_python: set[tuple[int, ...]] = set()
        """For each value that Python decides or returns, the positions of its numbers."""
        if pattern:
            self.shape_env = ShapeEnv(
                allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
            )
        for positions in pattern:
            symbol = self._symbol(positions[0])
            self._positions[symbol.node.expr] = positions[0]
            for position in positions:
                self.values[position] = symbol

    @property
    def own(self) -> list[Any]:
        """The symbols, in the order of `pattern`."""
        return [self.values[positions[0]] for positions in self.pattern]

    def read(self, position: int) -> Any:
        self.unread.discard(position)
        return self.values[position]

    def require_same(self, text: str, number: Any) -> None:
        """Guard that a Python expression equals `number`. A program's integers have 64 bits."""
        is_float = isinstance(number, float | torch.SymFloat)
        test = "bits({}) == bits({})" if is_float else "({}) == ({})"
        test = f"-2**63 <= {test} < 2**63" if isinstance(number, torch.SymInt) else test
        self._required[test.format(text, self.text(number))] = None

    def note_in_python(self, *values: Any) -> None:
        if positions := sorted(self._positions[symbol] for symbol in free_symbols(values)):
            self.in_python.add(tuple(positions))

    def text(self, value: Any) -> str:
        """An expression for a number, or for one of PyTorch's conditions."""
        if isinstance(value, int | float | complex):
            return repr(value)
        expr = value if isinstance(value, sympy.Basic) else value.node.expr
        return str(_Printer(self._positions).doprint(expr))

    def assumed(self) -> Conditions:
        """The constants have their values, and the numbers that share a symbol are equal."""
        first = {position: each[0] for each in self.pattern for position in each}
        tests = []
        for k, number in enumerate(self._examples):
            if k in first:
                tests += [f"n[{k}] == n[{first[k]}]"] * (first[k] != k)
            elif k not in self.unread:
                is_float = isinstance(number, float)
                tests.append(
                    f"bits(n[{k}]) == {_BITS(number)!r}" if is_float else f"n[{k}] == {number}"
                )
        return Conditions(tuple(tests))

    def guarded(self) -> Conditions:
        """All that PyTorch takes to be true of the symbols so far. Translation adds to it."""
        return Conditions(tuple(dict.fromkeys(self._tests())))

    def needed_exactly(self) -> list[tuple[int, ...]]:
        """The members of `pattern` that guards have fixed at their example values."""
        return [each for each in self.pattern if not self.values[each[0]].node.expr.free_symbols]

    def _tests(self) -> Iterator[str]:
        if not (env := self.shape_env):
            return
        for symbol, position in self._positions.items():
            if not symbol.is_integer:
                yield f"0 < abs(n[{position}]) < math.inf"
            limits = env.var_to_range[symbol]
            for limit, test in (limits.lower, ">="), (limits.upper, "<="):
                if isinstance(limit, sympy.Integer | sympy.Float):
                    yield f"n[{position}] {test} {self.text(limit)}"
        yield from self._required
        yield from (self.text(guard.expr) for guard in env.guards)
        yield from (
            self.text(each.expr) for some in env.deferred_runtime_asserts.values() for each in some
        )
        yield from (f"{self.text(a)} == ({self.text(b)})" for a, b in env.replacements.items())

    def _symbol(self, position: int) -> Any:
        env, example = self.shape_env, self._examples[position]
        example = float(example) if isinstance(example, float) else example
        make = env.create_symbol if position < self._extents else env.create_unspecified_symbol
        symbol = make(example, ConstantSource(f"n{position}"), DimDynamic.DYNAMIC)
        wrap = env.create_symfloatnode if isinstance(example, float) else env.create_symintnode
        return wrap(symbol, hint=example)


class _Printer(PythonPrinter):
    def __init__(self, positions: dict[sympy.Basic, int]) -> None:
        super().__init__()
        self._positions = positions

    def _print_Symbol(self, symbol: sympy.Basic) -> str:
        return f"n[{self._positions[symbol]}]"
