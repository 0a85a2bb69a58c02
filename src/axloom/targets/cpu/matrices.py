"""Writes the steps of `compiler/loops/matrices.py` with NEON's matrix instructions.

A register holds two rows of two words, two columns of two words, or their four sums. So the sums of
a tile are shuffled into such blocks before its loop over terms, and back after it.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from axloom.compiler.loops.matrices import TileProduct, is_run
from axloom.ir.expr import Expr
from axloom.ir.index import Var, hint, next_power_of_two
from axloom.targets.cpu.expressions import ExpressionEmitter
from axloom.targets.cpu.function import LlvmFunction, Value, element_type, zeros
from axloom.targets.cpu.indices import Lanes


class NeonMatrices:
    def __init__(self, function: LlvmFunction, exprs: ExpressionEmitter) -> None:
        self._f, self._exprs = function, exprs
        self._blocks: dict[tuple[int, int], Value] = {}
        """The slot of each block of sums, by its first row and column."""

    @contextmanager
    def holding(self, product: TileProduct) -> Iterator[None]:
        f, exprs, row, width = self._f, self._exprs, product.row.var, _width(product)
        element, self._blocks = element_type(product.sums.dtype), {}
        with self._in_lanes(product):
            for pair in _pairs(product):
                upper, lower = (self._at(product.sums, row, number) for number in pair)
                for c in range(0, width, 2):
                    slot = self._blocks[pair[0], c] = f.alloca(element, 4)
                    block = f.shuffle(upper, lower, [c, c + 1, width + c, width + c + 1])
                    f.do(f"store {block}, {slot}")
        yield
        with self._in_lanes(product):
            for number in range(hint(product.shape[0])):
                slots = (self._blocks[number - number % 2, c] for c in range(0, width, 2))
                both = f.concatenate([f.load(slot, element, 4) for slot in slots])
                own = [lane for lane in range(2 * width) if lane // 2 % 2 == number % 2]
                exprs.unrolled[row] = number
                place, is_inside = exprs.place(product.sums)
                mask = None if is_inside and product.store.padded else exprs.mask
                exprs.memory.store(place, f.shuffle(both, None, own), mask, may_rewrite=is_inside)
        del exprs.unrolled[row]

    def multiply(self, product: TileProduct) -> None:
        f, exprs, (_, columns) = self._f, self._exprs, product.factors
        word, width = product.terms[-1].var, _width(product)
        lefts = {pair[0]: self._two_rows(product, pair) for pair in _pairs(product)}
        with self._in_lanes(product):
            first, second = (f.splat(self._at(columns, word, n), width) for n in range(2))
        for c in range(0, width, 2):
            right = f.shuffle(first, second, [c, width + c, c + 1, width + c + 1])
            for number, left in lefts.items():
                slot = self._blocks[number, c]
                block = f.load(slot, element_type(product.sums.dtype), 4)
                f.do(f"store {exprs.dots.on_blocks(product.dot.op, block, left, right)}, {slot}")

    def release(self) -> None:
        """Ordinary registers need nothing."""

    def _two_rows(self, product: TileProduct, pair: tuple[int, int]) -> Value:
        f, exprs, rows = self._f, self._exprs, product.factors[0]
        row, word = product.row.var, product.terms[-1].var
        if is_run(rows, word):
            with exprs.vectorized(Lanes(word, 2, 2), ()):
                return f.concatenate([self._at(rows, row, number) for number in pair])
        block = zeros("i32", 4)
        for lane, (exprs.unrolled[row], step) in enumerate(itertools.product(pair, range(2))):
            value = self._at(rows, word, step)
            block = f.pure(f"insertelement {block}, {value}, i32 {lane}", "i32", 4, block, value)
        del exprs.unrolled[row]
        return block

    def _in_lanes(self, product: TileProduct) -> AbstractContextManager[None]:
        lane, width, count = product.lane.var, _width(product), self._exprs.bound(product.shape[1])
        conditions = [] if count == width else [count - 1 - lane]
        return self._exprs.vectorized(Lanes(lane, width, count), conditions)

    def _at(self, expr: Expr, var: Var, number: int) -> Value:
        self._exprs.start_statement()
        self._exprs.unrolled[var] = number
        value = self._exprs(expr)
        del self._exprs.unrolled[var]
        return value


def _pairs(product: TileProduct) -> list[tuple[int, int]]:
    """An odd last row is paired with itself."""
    height = hint(product.shape[0])
    return [(first, min(first + 1, height - 1)) for first in range(0, height, 2)]


def _width(product: TileProduct) -> int:
    count = product.shape[1]
    return (
        max(next_power_of_two(count), 4)
        if isinstance(count, int)
        else hint(product.lane.var.extent)
    )
