"""PyTorch's dtypes, strides and symbolic sizes in the IR's terms."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from types import CodeType
from typing import Any, NamedTuple, TypeAlias, TypeGuard, cast

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint, statically_known_true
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
from axloom.ops.resizing import keeps_whole_products

SymScalar: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool

_LARGEST_TERM = 1024
"""Limits a scale factor and its denominator, so that its product with a size stays exact."""

# PyTorch has few operations and no promotion for the wide unsigned types, so they are left to it.
_NOT_COMPILED = (DType.OPAQUE, DType.UINT16, DType.UINT32, DType.UINT64)
TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.label) for dtype in DType if dtype not in _NOT_COMPILED
}
IR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
PART_DTYPES = {torch.complex64: DType.FLOAT32, torch.complex128: DType.FLOAT64}
"""Native code sees a tensor of these dtypes as a real one with a last axis of 2."""


def is_paired(value: object) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.dtype in PART_DTYPES


def as_pairs(value: torch.Tensor) -> torch.Tensor:
    """`value` as native code takes it."""
    return torch.view_as_real(value.resolve_conj()) if is_paired(value) else value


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
    """Whether axloom has a target for `device`. PyTorch also calls AMD's GPUs "cuda"."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


@dataclass(frozen=True)
class Layouts:
    """Gives the layouts of one graph's tensors."""

    sizes: SizeTranslator
    device: torch.device
    """Kernels can read and write only the tensors on this device."""

    def of(self, example: Any) -> Layout:
        """The layout of `example`, if native code can read it. Otherwise raises `Unsupported`."""
        if not isinstance(example, torch.Tensor):
            raise Unsupported("it makes a Python value from a tensor's contents")
        require(example.device == self.device, f"a tensor is on the {example.device} device")
        is_strided = example.layout is torch.strided and not example.is_nested
        require(is_strided, "a tensor is not strided")
        require(example.dtype in IR_DTYPES or is_paired(example), f"a tensor is of {example.dtype}")
        require(not (example.is_neg() or example._is_zerotensor()), "a tensor's values are lazy")
        shape, strides = self.sizes.indices(example.shape), self.sizes.indices(example.stride())
        if example.dtype in PART_DTYPES:
            return Layout((*shape, 2), PART_DTYPES[example.dtype], (*(2 * n for n in strides), 1))
        return Layout(shape, IR_DTYPES[example.dtype], strides)


def conformer(layout: Layout) -> Callable[[Any, Mapping[Symbol, int]], Any]:
    """A function that gives a tensor this layout, by a copy if it has another.

    PyTorch's kernels can return other strides than its fake tensors predict.
    """
    if layout.dtype is DType.OPAQUE:
        return lambda value, sizes: value
    dtype, rank = TORCH_DTYPES[layout.dtype], len(layout.shape)
    geometry = remembered_values((*layout.shape, *layout.strides))

    def conformed(value: torch.Tensor, sizes: Mapping[Symbol, int]) -> torch.Tensor:
        wanted = geometry(sizes)
        value = value if value.dtype is dtype else as_pairs(value)
        is_plain = value.dtype is dtype and not (value.is_neg() or value._is_zerotensor())
        if is_plain and (*value.shape, *value.stride()) == wanted:
            return value
        shape, strides = wanted[:rank], wanted[rank:]
        if value.shape != shape:
            raise AxloomError(f"PyTorch predicted the shape {shape} but made {tuple(value.shape)}")
        if is_plain and all(n < 2 or a == b for n, a, b in zip(shape, strides, value.stride())):
            return value
        result = torch.empty_strided(shape, strides, dtype=dtype, device=value.device)
        distinct = tuple(slice(None if stride else 1) for stride in strides)
        result[distinct].copy_(value[distinct])
        return result

    return conformed


def remembered_values(
    indices: Sequence[Index],
) -> Callable[[Mapping[Symbol, int]], tuple[int, ...]]:
    """`values_of`, which is computed again only if the mapping is another object than before."""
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


@dataclass(frozen=True)
class ArgumentSize:
    """Reads an integer from a call's arguments, and gives `(integer - offset) // factor`."""

    position: int
    measure: str | None = None
    """"size" or "stride" of a tensor, along `axis`. None if the argument is the number itself."""
    axis: int = 0
    offset: int = 0
    factor: int = 1

    def __call__(self, args: Sequence[Any]) -> int:
        value = args[self.position]
        if isinstance(value, float):  # Only a `ComputedSize` reads one.
            return cast(int, float(value))
        value = getattr(value, self.measure)(self.axis) if self.measure else value
        return (int(value) - self.offset) // self.factor


@dataclass(frozen=True)
class ComputedSize:
    """Evaluates a Python expression of other sizes. A float is given as its bits."""

    expression: str
    operands: tuple[tuple[str, ArgumentSize], ...]
    is_float: bool

    def __call__(self, args: Sequence[Any]) -> int:
        return self.evaluate({name: read(args) for name, read in self.operands})

    def evaluate(self, operands: dict[str, int]) -> int:
        value = eval(self._code, {"math": math, "torch": torch}, operands)
        return int(struct.unpack("q", struct.pack("d", value))[0] if self.is_float else value)

    @functools.cached_property
    def _code(self) -> CodeType:
        return compile(self.expression, "<size>", "eval")


SizeSource: TypeAlias = ArgumentSize | ComputedSize
"""Gives the value of one symbol from a call's arguments."""


class SizeTranslator:
    """Turns PyTorch's symbolic scalars into indices, making each symbol on its first use.

    A value that no index can express, such as `int(1.5 * n)` or a float, also becomes a symbol,
    which Python computes before each call. Comparing a `SymInt` adds a guard, so only `equal`
    and `at_most` compare them; the other methods read their expressions and example values.
    """

    def __init__(
        self, build: GraphBuilder, examples: Sequence[Any], has_floats: bool = False
    ) -> None:
        """If it `has_floats`, a symbolic float among the arguments is known as a size is."""
        self.sources: list[SizeSource] = []
        """One source for each symbol of the graph, in order."""
        self._build = build
        self._indices: dict[sympy.Basic, Index] = {}
        self._given: dict[sympy.Basic, tuple[int, ArgumentSize]] = {}
        """For each size that an argument gives, its example value and where to read it."""
        self._originals: dict[Index, torch.SymInt] = {}
        self._shape_env: Any = None
        for position, example in enumerate(examples):
            if isinstance(example, torch.SymFloat) and has_floats:
                self._shape_env = example.node.shape_env
                self._given[example.node.expr] = example.node.hint, ArgumentSize(position)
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
        """Whether a guard added since the start has made PyTorch replace one of its symbols."""
        return bool(self._shape_env) and self._shape_env.replacements.keys() != self._replaced

    def _solve(self, expr: sympy.Basic) -> None:
        """After `view(-1, 4)`, a size may be `4 * n` where no argument gives `n` itself."""
        offset, multiple = expr.as_coeff_Add()
        factor, symbol = multiple.as_coeff_Mul()
        if symbol.is_Symbol and symbol not in self._given and factor.is_Integer:
            (example, read), base, step = self._given[expr], int(offset), int(factor)
            self._given[symbol] = (example - base) // step, replace(read, offset=base, factor=step)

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
        """Use the size `asked` of a reshape, since PyTorch may trace 64 as `n // (n // 64)`."""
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

    def at_most(self, left: Index, right: Index) -> bool:
        """Like `equal`, for `left <= right`."""
        if is_nonnegative(right - left) or hint(left) > hint(right) or not self.can_guard:
            return is_nonnegative(right - left)
        a, b = (n if isinstance(n, int) else self._originals.get(n) for n in (left, right))
        if a is None or b is None:
            return False
        # PyTorch raises if a guard narrows a range that the user declared.
        holds = a <= b
        symbols = holds.node.expr.free_symbols if isinstance(holds, torch.SymBool) else ()
        is_declared = len(symbols) == 1 and symbols <= _with_declared_ranges(self._shape_env)
        return statically_known_true(holds) if is_declared else bool(holds)

    def scalar(self, value: SymScalar) -> Index | float | Expr:
        """`value` in the form that lowerings take."""
        expr = value.node.expr
        if isinstance(value, torch.SymInt):
            return self.index(value)
        if isinstance(value, torch.SymBool):
            return index_value(self.encoded(value)).ne(0)
        if expr.is_number:
            return float(expr)
        return index_value(self.encoded(value)).bitcast(DType.FLOAT64)

    def encoded(self, value: SymScalar) -> Index:
        """An index that holds `value`: a boolean as 0 or 1, and a float as its bits."""
        if isinstance(value, torch.SymInt):
            return self._index(value.node.expr)
        return self._computed(value.node.expr, isinstance(value, torch.SymFloat))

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
        # A size is exact as a float, but any other integer may be too large for that.
        sources = (self._given.get(symbol) for symbol in expr.free_symbols)
        is_of_sizes = all(source and source[1].measure for source in sources)
        is_scaled = is_of_sizes and _as_fraction(expr) is not None
        index = as_index(expr, self._index) if is_whole or is_scaled else None
        return self._computed(expr) if index is None else index

    def _computed(self, expr: sympy.Basic, is_float: bool = False) -> Index:
        key = sympy.Tuple(expr, is_float)
        if key not in self._indices:
            require(expr.free_symbols <= self._given.keys(), "a size depends on data")
            given = {str(each): self._given[each] for each in sorted(expr.free_symbols, key=str)}
            operands = tuple((name, read) for name, (_, read) in given.items())
            source = ComputedSize(PythonPrinter().doprint(expr), operands, is_float)
            example = source.evaluate({name: value for name, (value, _) in given.items()})
            self._indices[key] = self._symbol(key if is_float else expr, example, source)
        return self._indices[key]

    def _symbol(self, expr: sympy.Basic, example: int, source: SizeSource) -> Symbol:
        lower = self._shape_env.bound_sympy(expr).lower if expr.is_integer else None
        least = int(lower) if isinstance(lower, sympy.Integer) and lower >= 0 else None
        name = str(expr) if expr.is_Symbol else f"derived{len(self.sources)}"
        self.sources.append(source)
        return self._build.symbol(name, example, least)


def _with_declared_ranges(shape_env: Any) -> set[sympy.Basic]:
    """The symbols that `mark_dynamic` has given a `min` or a `max`."""
    symbols = set()
    for tracked in shape_env.tracked_fakes or ():
        limits = getattr(tracked.symbolic_context, "constraint_sizes", None) or ()
        for dim, limit in enumerate(limits):
            size = tracked.fake.shape[dim]
            if isinstance(limit, StrictMinMaxConstraint) and isinstance(size, torch.SymInt):
                symbols |= size.node.expr.free_symbols
    return symbols


def _integers_in(example: Any, position: int) -> Iterator[tuple[Any, ArgumentSize]]:
    if isinstance(example, torch.SymInt):
        yield example, ArgumentSize(position)
    elif isinstance(example, torch.Tensor) and example.layout is torch.strided:
        for measure in ("size", "stride"):
            for axis, value in enumerate(getattr(example, measure)()):
                yield value, ArgumentSize(position, measure, axis)


def as_index(
    expr: sympy.Basic,
    operand: Callable[[sympy.Basic], Index],
    is_positive: Callable[[Index], bool] = lambda divisor: is_nonnegative(divisor - 1),
) -> Index | None:
    """The outermost operation of `expr` on its converted operands, or None if no index has it."""
    operands = map(operand, expr.args)  # Lazily, since converting one may make a symbol.
    if expr.is_Add:
        return sum(operands)
    if scaled := _as_fraction(expr):
        size, ratio = operand(scaled[0]), scaled[1]
        return size * ratio.numerator // ratio.denominator if is_nonnegative(size) else None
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
        if is_positive(right):
            return left // right if isinstance(expr, functions.FloorDiv) else left % right
    return None


def whole_ratio(factor: float) -> Fraction | None:
    """The fraction by which integer arithmetic gives `int(size * factor)` at every size, if any."""
    if not 0 < factor <= _LARGEST_TERM:
        return None
    ratio = Fraction(factor).limit_denominator(_LARGEST_TERM)
    return ratio if float(ratio) == factor and keeps_whole_products(ratio, DType.FLOAT64) else None


def _as_fraction(expr: sympy.Basic) -> tuple[sympy.Basic, Fraction] | None:
    """The size and the fraction of `int(size * 1.5)` or `int(size / 2)`, where that is exact."""
    if not isinstance(expr, functions.TruncToInt | functions.FloorToInt):
        return None
    if isinstance(expr.args[0], functions.IntTrueDiv):
        size, divisor = expr.args[0].args
        is_small = divisor.is_Integer and 0 < divisor <= _LARGEST_TERM
        return (size, Fraction(1, int(divisor))) if is_small else None
    factor, scaled = expr.args[0].as_coeff_Mul()
    ratio = whole_ratio(float(factor)) if isinstance(scaled, functions.ToFloat) else None
    return (scaled.args[0], ratio) if ratio else None
