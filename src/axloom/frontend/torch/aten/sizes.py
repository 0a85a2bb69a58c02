"""PyTorch's symbolic scalars as indices, and where a call finds the value of each symbol.

Comparing a `SymInt` adds a guard, so only `Sizes.equal` does; the rest read expressions and hints.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, index_value
from axloom.ir.index import (
    Index,
    Symbol,
    hint,
    is_nonnegative,
    maximum,
    minimum,
    product,
    size_value,
)
from axloom.ops import require

SymScalar: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
Source: TypeAlias = Callable[[Sequence[Any]], int]
"""From a call's arguments, the value of one symbol."""


class Sizes:
    """Makes a symbol on first use.

    What an index cannot express, such as `int(1.5 * n)` or a float, is a symbol too: Python
    computes it before each call. The symbol for a float holds its bits.
    """

    def __init__(self, build: GraphBuilder, examples: Sequence[Any]) -> None:
        self.sources: list[Source] = []
        """One for each symbol of the graph, in order."""
        self._build = build
        self._indices: dict[sympy.Basic, Index] = {}
        self._given: dict[sympy.Basic, tuple[int, Source]] = {}
        self._originals: dict[Index, torch.SymInt] = {}
        self._shape_env: Any = None
        for position, example in enumerate(examples):
            for size, source in _integers_in(example, position):
                # The ragged size of a nested tensor has a hint that is no number.
                if isinstance(size, torch.SymInt) and isinstance(size.node.hint, int):
                    self._shape_env = size.node.shape_env
                    self._given.setdefault(size.node.expr, (size.node.hint, source))
        for expr in list(self._given):
            self._solve(expr)
        self._replaced = set(self._shape_env.replacements if self._shape_env else ())

    @property
    def has_merged_symbols(self) -> bool:
        """Whether PyTorch now writes some size in other terms than when this was made."""
        return bool(self._shape_env) and self._shape_env.replacements.keys() != self._replaced

    def _solve(self, expr: sympy.Basic) -> None:
        """After `view(-1, 4)`, a size may be `4 * n` where no argument gives `n` itself."""
        offset, multiple = expr.as_coeff_Add()
        factor, symbol = multiple.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self._given and factor.is_Integer:
            (example, read), base, step = self._given[expr], int(offset), int(factor)
            self._given[symbol] = (example - base) // step, lambda args: (read(args) - base) // step

    def knows(self, value: SymScalar) -> bool:
        """Whether `value` follows from the sizes of the arguments, rather than from data."""
        expr = value.node.expr
        return expr in self._given or expr.free_symbols <= self._given.keys()

    def index(self, size: int | torch.SymInt) -> Index:
        if not isinstance(size, torch.SymInt):
            return size
        index = self._index(size.node.expr)
        self._originals[index] = size
        return index

    def indices(self, sizes: Sequence[int | torch.SymInt]) -> tuple[Index, ...]:
        return tuple(map(self.index, sizes))

    def prefer(self, traced: int | torch.SymInt, asked: int | torch.SymInt) -> None:
        """Write a size as a reshape was `asked` for it. PyTorch traces 64 as `n // (n // 64)`."""
        is_known = not isinstance(asked, torch.SymInt) or self.knows(asked)
        if isinstance(traced, torch.SymInt) and not traced.node.expr.is_Atom and is_known:
            index = self.index(asked)
            if hint(index) >= 0 and traced.node.expr not in self._given:
                self._indices.setdefault(traced.node.expr, index)

    @property
    def can_guard(self) -> bool:
        """False once Dynamo has collected its guards, as when a backward graph is compiled late."""
        return self._shape_env is None or not self._shape_env.frozen

    def equal(self, left: Index, right: Index) -> bool:
        """Whether two sizes are equal in every call. Adds a guard if nothing else makes it so."""
        if left == right or hint(left) != hint(right) or not self.can_guard:
            return left == right
        a, b = (n if isinstance(n, int) else self._originals.get(n) for n in (left, right))
        return a is not None and b is not None and bool(a == b)

    def scalar(self, value: SymScalar) -> Index | float | Expr:
        """`value` as a lowering sees it."""
        expr = value.node.expr
        if isinstance(value, torch.SymInt):
            return self.index(value)
        if isinstance(value, torch.SymBool):
            return index_value(self._computed(expr, int)).ne(0)
        if expr.is_number:
            return float(expr)
        return index_value(self._computed(expr, _float_bits)).bitcast(DType.FLOAT64)

    def reader(self, value: SymScalar) -> Callable[[Mapping[Symbol, int]], float]:
        """From the symbols' values, `value` as a Python number."""
        expr = value.node.expr
        if isinstance(value, torch.SymInt):
            return functools.partial(size_value, self._index(expr))
        encode, decode = (int, bool) if isinstance(value, torch.SymBool) else (_float_bits, _float)
        symbol = self._computed(expr, encode)
        return lambda sizes: decode(size_value(symbol, sizes))

    def _index(self, expr: sympy.Basic) -> Index:
        if expr.is_Integer:
            return int(expr)
        if expr not in self._indices:
            self._indices[expr] = self._convert(expr)
        return self._indices[expr]

    def _convert(self, expr: sympy.Basic) -> Index:
        if expr in self._given and (expr.is_Symbol or expr.free_symbols - self._given.keys()):
            return self._symbol(expr, *self._given[expr])
        is_whole = all(arg.is_integer for arg in expr.args)
        index = as_index(expr, self._index) if is_whole else None
        return self._computed(expr, int) if index is None else index

    def _computed(self, expr: sympy.Basic, encode: Callable[[Any], int]) -> Index:
        key = sympy.Tuple(expr, encode is int)
        if key not in self._indices:
            require(expr.free_symbols <= self._given.keys(), "a size depends on data")
            given = {str(symbol): self._given[symbol] for symbol in expr.free_symbols}
            code = compile(PythonPrinter().doprint(expr), "<size>", "eval")

            def evaluate(values: dict[str, int]) -> int:
                return encode(eval(code, {"math": math, "torch": torch}, values))

            def source(args: Sequence[Any]) -> int:
                return evaluate({name: read(args) for name, (_, read) in given.items()})

            example = evaluate({name: value for name, (value, _) in given.items()})
            self._indices[key] = self._symbol(expr if encode is int else key, example, source)
        return self._indices[key]

    def _symbol(self, expr: sympy.Basic, example: int, source: Source) -> Symbol:
        lower = self._shape_env.bound_sympy(expr).lower if expr.is_integer else None
        least = int(lower) if isinstance(lower, sympy.Integer) and lower >= 0 else None
        name = str(expr) if expr.is_Symbol else f"derived{len(self.sources)}"
        self.sources.append(source)
        return self._build.symbol(name, example, least)


def _integers_in(example: Any, position: int) -> Iterator[tuple[Any, Source]]:
    if isinstance(example, torch.SymInt):
        yield example, lambda args: int(args[position])
    elif isinstance(example, torch.Tensor) and example.layout is torch.strided:
        for measure in ("size", "stride"):
            for axis, value in enumerate(getattr(example, measure)()):
                yield value, functools.partial(_measure, position, measure, axis)


def _measure(position: int, measure: str, axis: int, args: Sequence[Any]) -> int:
    return int(getattr(args[position], measure)(axis))


def _float_bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _float(bits: int) -> float:
    return float(struct.unpack("d", struct.pack("q", bits))[0])


def as_index(expr: sympy.Basic, operand: Callable[[sympy.Basic], Index]) -> Index | None:
    """The outermost operation of `expr` on its converted operands, or None if no index has it."""
    operands = map(operand, expr.args)  # Lazily, since converting one may make a symbol.
    if expr.is_Add:
        return sum(operands)
    if expr.is_Mul:
        return product(operands)
    if isinstance(expr, sympy.Pow | functions.PowByNatural):
        base, exponent = expr.args
        if exponent.is_Integer and exponent >= 0:
            return product([operand(base)] * int(exponent))
    if isinstance(expr, sympy.Min | functions.Min):
        return functools.reduce(minimum, operands)
    if isinstance(expr, sympy.Max | functions.Max):
        return functools.reduce(maximum, operands)
    if isinstance(expr, functions.FloorDiv | functions.Mod | functions.PythonMod | sympy.Mod):
        left, right = operands
        if is_nonnegative(right - 1):
            return left // right if isinstance(expr, functions.FloorDiv) else left % right
    return None
