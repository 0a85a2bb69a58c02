"""Writes the steps of `compiler/loops/matrices.py` with Intel's AMX, or with its twin.

AMX has eight registers of up to 16 rows by 16 words. Four hold the quarters of a tile's sums, two
the halves of its rows, and two the halves of its columns. Their shapes are configured at run time,
so a partial tile needs no masks. Where a side is odd, its halves overlap by one, and both compute
the same sums there.

These instructions have never been executed. Only their twin has.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from axloom.compiler.loops.matrices import TileProduct
from axloom.hardware import Target
from axloom.ir.axes import offset
from axloom.ir.expr import Expr, Read
from axloom.ir.index import Index, Var, ceil_div, stride_along
from axloom.ir.rewrite import substitute
from axloom.targets.cpu.dot_products import twin
from axloom.targets.cpu.expressions import ExpressionEmitter
from axloom.targets.cpu.function import LlvmFunction, Value, constant, zeros

_SUMS, _ROWS, _COLUMNS = (0, 1, 2, 3), (4, 5), (6, 7)
"""The numbers of the registers."""
_WIDTHS_AT, _HEIGHTS_AT = 16, 48
"""In a configuration's 64 bytes, where the registers' bytes in a row (i16) and rows (i8) start."""
_PRODUCTS = {
    "tdpbusd": ("uint8", "int8"),
    "tdpbsud": ("int8", "uint8"),
    "tdpbf16ps": ("bfloat16", "bfloat16"),
}
"""The dtypes of each instruction's rows and columns."""


class AmxMatrices:
    def __init__(self, function: LlvmFunction, exprs: ExpressionEmitter, target: Target) -> None:
        """Call this where the kernel starts, and `release` where it ends."""
        self._f, self._exprs, self._target = function, exprs, target
        self._twin = None if target.has("amx-tile") else _Twin(function)
        self._configured = function.alloca("i64")
        """The shapes in force, as one number. Configuring is slow, so is not repeated."""
        function.do(f"store i64 0, {self._configured}")

    @contextmanager
    def holding(self, product: TileProduct) -> Iterator[None]:
        f, value, row, lane = self._f, self._exprs.indices.value, product.row, product.lane
        height, width = (self._exprs.bound(side) for side in product.shape)
        shape = *(ceil_div(n, 2) for n in (height, width)), product.terms[-1].var.extent
        key = value(shape[0] + 32 * shape[1] + 1024 * shape[2])
        for differs in f.branch(f.binary("icmp ne", f.load(self._configured, "i64"), key), True):
            if differs:
                self._configure(*shape)
                f.do(f"store {key}, {self._configured}")
        starts = itertools.product(_halves(height), _halves(width))
        quarters = [self._run(product.sums, row.var, {row.var: r, lane.var: c}) for r, c in starts]
        for register, quarter in zip(_SUMS, quarters):
            self._do("tileloadd64", [register], *quarter)
        yield
        for register, quarter in zip(_SUMS, quarters):
            self._do("tilestored64", [register], *quarter)

    def multiply(self, product: TileProduct) -> None:
        word, (rows, columns) = product.terms[-1].var, product.factors
        row, lane, (height, width) = product.row.var, product.lane.var, product.shape
        for register, r in zip(_ROWS, _halves(height)):
            self._do("tileloadd64", [register], *self._run(rows, row, {row: r, word: 0}))
        for register, c in zip(_COLUMNS, _halves(width)):
            self._do("tileloadd64", [register], *self._run(columns, word, {word: 0, lane: c}))
        labels = self._target.instruction(product.dot.op).operands
        labels = labels if product.has_rows_first else labels[::-1]
        name = next(name for name in _PRODUCTS if _PRODUCTS[name] == labels)
        for register, operands in zip(_SUMS, itertools.product(_ROWS, _COLUMNS)):
            self._do(name, [register, *operands])

    def release(self) -> None:
        """Otherwise each context switch would save the registers."""
        self._do("tilerelease", [])

    def _configure(self, height: Index, width: Index, words: Index) -> None:
        f, bytes_ = self._f, self._f.alloca("i8", 64)
        f.do(f"store {zeros('i8', 64)}, {bytes_}")
        f.do(f"store i8 1, {bytes_}")  # The only palette.
        groups = (_SUMS, height, width), (_ROWS, height, words), (_COLUMNS, words, width)
        for registers, rows, columns in groups:
            for register in registers:
                for place, element, size in zip(
                    _fields(f, bytes_, register), ("i8", "i16"), (rows, 4 * columns)
                ):
                    narrow = f.convert("trunc", self._exprs.indices.value(size), element)
                    f.do(f"store {narrow}, {place}")
        self._do("ldtilecfg", [], bytes_)

    def _run(self, read: Expr, down: Var, start: dict[Var, Index]) -> tuple[Value, Value]:
        """The address of `read` at `start`, and the bytes from there to the next step of `down`."""
        assert isinstance(read, Read)
        exprs, pitch = self._exprs, stride_along(offset(read), down)
        assert pitch is not None
        place = exprs.place(read)[0]._replace(offset=exprs.bound(substitute(offset(read), start)))
        return exprs.memory.address(place), exprs.indices.value(exprs.bound(4 * pitch))

    def _do(self, name: str, registers: Sequence[int], *arguments: Value) -> None:
        if self._twin:
            self._twin.do(name, registers, *arguments)
        else:
            operands = [*(constant(register, "i8") for register in registers), *arguments]
            self._f.do(self._f.declare(f"llvm.x86.{name}", "void", operands))


def _halves(count: Index) -> tuple[Index, Index]:
    """Where the two halves of a side start."""
    return 0, count // 2


def _fields(f: LlvmFunction, configuration: Value, register: int) -> list[Value]:
    """The addresses of a register's number of rows, and of its bytes in a row."""
    offsets = _HEIGHTS_AT + register, _WIDTHS_AT + 2 * register
    return [f.offset(configuration, "i8", constant(at, "i64")) for at in offsets]


class _Twin:
    """Each instruction in plain IR, with the registers and their configuration on the stack."""

    def __init__(self, function: LlvmFunction) -> None:
        self._f, self._configuration = function, function.alloca("i8", 64)
        self._registers = [function.alloca("i32", 16 * 16) for _ in range(8)]

    def do(self, name: str, registers: Sequence[int], *arguments: Value) -> None:
        f = self._f
        if name in _PRODUCTS:
            self._multiply(_PRODUCTS[name], *registers)
        elif name in ("ldtilecfg", "tilerelease"):
            given = f.load(arguments[0], "i8", 64) if arguments else zeros("i8", 64)
            f.do(f"store {given}, {self._configuration}")
            for register in self._registers:
                f.do(f.declare("llvm.memset.p0.i64", "void", [register, *_CLEARING]))
        else:
            (number,), (start, pitch) = registers, arguments
            height, size = self._shape(number)
            with f.counted_loop(height) as row:
                ends = [self._row(number, row), f.offset(start, "i8", f.binary("mul", row, pitch))]
                ends = ends if name == "tileloadd64" else ends[::-1]
                f.do(f.declare("llvm.memcpy.p0.p0.i64", "void", [*ends, size, constant(0, "i1")]))

    def _multiply(self, labels: tuple[str, str], sums: int, rows: int, columns: int) -> None:
        f, element = self._f, "float" if "bfloat16" in labels else "i32"
        height, words = self._shape(sums)[0], self._shape(columns)[0]
        with f.counted_loop(height) as row, f.counted_loop(words) as word:
            left = f.load(f.offset(self._row(rows, row), "i32", word), "i32")
            right, place = f.load(self._row(columns, word), "i32", 16), self._row(sums, row)
            f.do(f"store {twin(f, labels, f.load(place, element, 16), left, right)}, {place}")

    def _shape(self, register: int) -> list[Value]:
        f, places = self._f, _fields(self._f, self._configuration, register)
        return [f.convert("zext", f.load(p, e), "i64") for p, e in zip(places, ("i8", "i16"))]

    def _row(self, register: int, number: Value) -> Value:
        return self._f.offset(self._registers[register], "<16 x i32>", number)


_CLEARING = constant(0, "i8"), constant(1024, "i64"), constant(0, "i1")
