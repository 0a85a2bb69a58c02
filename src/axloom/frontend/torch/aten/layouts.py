"""PyTorch's sizes, dtypes and strides in the IR's terms."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

from axloom.errors import AxloomError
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
from axloom.ops import Unsupported, require

# PyTorch has few operations and no promotion for the wide unsigned types, so they are left to it.
_NOT_COMPILED = (DType.OPAQUE, DType.UINT16, DType.UINT32, DType.UINT64)
TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.label) for dtype in DType if dtype not in _NOT_COMPILED
}
IR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class Layout(NamedTuple):
    shape: tuple[Index, ...]
    dtype: DType
    strides: tuple[Index, ...]

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may share an address. PyTorch has guarded the strides' order."""
        span = 1
        for stride, extent in sorted(zip(map(hint, self.strides), map(hint, self.shape))):
            if extent > 1:
                if stride < span:
                    return 0 not in self.shape
                span += stride * (extent - 1)
        return False


OPAQUE = Layout((), DType.OPAQUE, ())


def is_compiled_for(device: torch.device) -> bool:
    """PyTorch also calls AMD's GPUs "cuda"."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


@dataclass(frozen=True)
class Layouts:
    """Those of one graph's tensors."""

    sizes: SizeTranslator
    device: torch.device
    """Kernels can use only the tensors that lie there."""

    def of(self, example: Any) -> Layout:
        """The layout of `example`, if native code can read it. Otherwise raises `Unsupported`."""
        if not isinstance(example, torch.Tensor):
            raise Unsupported("it makes a Python value from a tensor's contents")
        require(example.device == self.device, f"a tensor is on the {example.device} device")
        is_strided = example.layout is torch.strided and not example.is_nested
        require(is_strided, "a tensor is not strided")
        require(example.dtype in IR_DTYPES, f"a tensor is of {example.dtype}")
        require(not (example.is_neg() or example._is_zerotensor()), "a tensor's values are lazy")
        shape, strides = self.sizes.indices(example.shape), self.sizes.indices(example.stride())
        return Layout(shape, IR_DTYPES[example.dtype], strides)


def conform(value: torch.Tensor, layout: Layout, sizes: Mapping[Symbol, int]) -> torch.Tensor:
    """`value` laid out as promised, for PyTorch's kernels can disagree with its predictions."""
    dtype = TORCH_DTYPES[layout.dtype]
    shape, strides = values_of(layout.shape, sizes), values_of(layout.strides, sizes)
    if value.shape != shape:
        raise AxloomError(f"PyTorch predicted the shape {shape} but made {tuple(value.shape)}")
    same_order = all(n < 2 or a == b for n, a, b in zip(shape, strides, value.stride()))
    if same_order and value.dtype is dtype and not (value.is_neg() or value._is_zerotensor()):
        return value
    result = torch.empty_strided(shape, strides, dtype=dtype, device=value.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct].copy_(value[distinct])
    return result


def conformer(layout: Layout) -> Callable[[Any, Mapping[Symbol, int]], Any]:
    """`conform`, but quick for a value that is as promised."""
    if layout is OPAQUE:
        return lambda value, sizes: value
    dtype, geometry = (
        TORCH_DTYPES[layout.dtype],
        remembered_values((*layout.shape, *layout.strides)),
    )

    def conformed(value: torch.Tensor, sizes: Mapping[Symbol, int]) -> torch.Tensor:
        is_laid_out = (*value.shape, *value.stride()) == geometry(sizes) and value.dtype is dtype
        is_plain = is_laid_out and not (value.is_neg() or value._is_zerotensor())
        return value if is_plain else conform(value, layout, sizes)

    return conformed


def remembered_values(
    indices: Sequence[Index],
) -> Callable[[Mapping[Symbol, int]], tuple[int, ...]]:
    """`values_of`, computed anew only when it is given another mapping than last time."""
    last: tuple[object, tuple[int, ...]] = None, ()

    def values(sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
        nonlocal last
        given, known = last
        if given is not sizes:
            last = _, known = sizes, values_of(indices, sizes)
        return known

    return values


def values_of(indices: Sequence[Index], sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple([size_value(index, sizes) for index in indices])


# PyTorch's symbolic scalars as indices, and where a call finds the value of each symbol.
#
# Comparing a SymInt adds a guard, so only `equal` does.

SymScalar: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
SizeSource: TypeAlias = Callable[[Sequence[Any]], int]
"""From a call's arguments, the value of one symbol."""


class SizeTranslator:
    """Makes a symbol on first use.

    What an index cannot express, such as `int(1.5 * n)` or a float, is a symbol too: Python
    computes it before each call. The symbol for a float holds its bits.
    """

    def __init__(self, build: GraphBuilder, examples: Sequence[Any]) -> None:
        self.sources: list[SizeSource] = []
        """One for each symbol of the graph, in order."""
        self._build = build
        self._indices: dict[sympy.Basic, Index] = {}
        self._given: dict[sympy.Basic, tuple[int, SizeSource]] = {}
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

    def _symbol(self, expr: sympy.Basic, example: int, source: SizeSource) -> Symbol:
        lower = self._shape_env.bound_sympy(expr).lower if expr.is_integer else None
        least = int(lower) if isinstance(lower, sympy.Integer) and lower >= 0 else None
        name = str(expr) if expr.is_Symbol else f"derived{len(self.sources)}"
        self.sources.append(source)
        return self._build.symbol(name, example, least)


def _integers_in(example: Any, position: int) -> Iterator[tuple[Any, SizeSource]]:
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
