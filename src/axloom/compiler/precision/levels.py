"""The 4-bit form of a weight, whose rows have been scaled to the range of a byte.

Each group keeps 16 evenly spaced levels of the 256. Its step and its lowest level are integers too,
so a group decodes to bytes, and no scale enters the sum.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import MAX, MIN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, index_value
from axloom.ir.index import Index

GROUP, MIDDLE = 64, 128
"""The weights in a group, and the byte that stands for 0."""
_EACH_BYTE = 0x01010101
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, which the low bits of the sum then hold."""


@dataclass(frozen=True)
class Levels:
    levels: Tensor
    """Of (..., group, member). Each stands for `start + step * level`."""
    starts: Tensor
    steps: Tensor

    @staticmethod
    def of(build: GraphBuilder, values: Tensor) -> Levels:
        starts, steps = _ranges(build, values)

        def level(i: Point) -> Expr:
            start, step = (each[i[:-1]].to(DType.FLOAT32) for each in (starts, steps))
            return whole(_nearest((values[i] - start) / step, 0, 15)).to(DType.UINT8)

        return Levels(build.map(values.shape, level), starts, steps)

    def in_words(self, build: GraphBuilder) -> tuple[Tensor, Callable[[Point], Expr]]:
        """For a dot-product instruction. A uint32 holds four neighbours in its bytes' low halves,
        and the next four in their high halves. So a few operations decode four bytes at once."""

        def packed(i: Point) -> Expr:
            def field(n: int) -> Expr:
                value = self.levels[(*i[:-1], 8 * i[-1] + n)].to(DType.UINT32)
                return call("shift_left", value, n % 4 * 8 + n // 4 * 4)

            return functools.reduce(operator.or_, map(field, range(8)))

        words = build.map((*self.steps.shape, GROUP // 8), packed)

        def decoded(i: Point) -> Expr:
            word = _shifted(words[(*i[:-1], i[-1] // 8)], 4 * (i[-1] // 4 % 2))
            start, step = (each[i[:-1]].to(DType.UINT32) for each in (self.starts, self.steps))
            four = (word & 15 * _EACH_BYTE) * step + start * _EACH_BYTE
            return _shifted(four, 8 * (i[-1] % 4)).to(DType.UINT8)

        return words, decoded

    def in_bytes(self, build: GraphBuilder) -> tuple[Tensor, Callable[[Point], Expr]]:
        """For vectors along a row, as float32 around 0. A group's first half lies in the low halves
        of its bytes."""
        half = GROUP // 2

        def packed(i: Point) -> Expr:
            return self.levels[i] | call("shift_left", self.levels[(*i[:-1], i[-1] + half)], 4)

        pairs = build.map((*self.steps.shape, half), packed)

        def decoded(i: Point) -> Expr:
            pair = pairs[(*i[:-1], i[-1] % half)].to(DType.UINT32)
            level = (_shifted(pair, 4 * (i[-1] // half)) & 15).to(DType.INT32).to(DType.FLOAT32)
            start, step = (each[i[:-1]].to(DType.FLOAT32) for each in (self.starts, self.steps))
            return call("fma", level, step, start - MIDDLE)

        return pairs, decoded


def _ranges(build: GraphBuilder, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's lowest level and its step: of 16 pairs near those that span the group, the
    one with the least squared error. Integers make its sum exact."""
    *groups, members = values.shape
    low, high = (
        build.reduce(groups, [members], extreme, lambda i, r: [values[(*i, *r)]])[0]
        for extreme in (MIN, MAX)
    )

    def step(i: Point, choice: Expr) -> Expr:
        wider = call("shift_right", choice, 2).to(DType.FLOAT32) - 1.25
        return _nearest((high[i] - low[i]) / 16 + wider, 1, 17)

    def start(i: Point, choice: Expr) -> Expr:
        shift, each = (choice & 3).to(DType.FLOAT32) / 4 - 7.875, step(i, choice)
        return _nearest((low[i] + high[i]) / 2 + shift * each, 0, 255 - each * 15)

    def of_all(part: Callable[[Point, Expr], Expr]) -> Tensor:
        return build.map((*groups, 16), lambda i: part(i[:-1], _number(i[-1])))

    starts, steps = of_all(start), of_all(step)
    inverses = build.map(steps.shape, lambda i: 1 / steps[i])

    def squared(i: Point, r: Point) -> list[Expr]:
        value = values[(*i[:-1], *r)] - starts[i]
        miss = value - _nearest(value * inverses[i], 0, 15) * steps[i]
        return [whole(miss * miss) & 0xFFFF]

    (misses,) = build.reduce(steps.shape, [members], SUM, squared)
    (best,) = build.reduce(groups, [16], MIN, lambda i, r: [misses[(*i, *r)] * 16 + _number(r[0])])

    def chosen(part: Callable[[Point, Expr], Expr]) -> Tensor:
        return build.map(groups, lambda i: whole(part(i, best[i] & 15)).to(DType.UINT8))

    return chosen(start), chosen(step)


def whole(value: Expr) -> Expr:
    """An int32 whose low bits are `value`, rounded to nearest even."""
    return (value + _ROUNDER).bitcast(DType.INT32)


def _nearest(value: Expr, least: float, most: Expr | float) -> Expr:
    return call("rint", call("min", call("max", value, least), most))


def _number(index: Index) -> Expr:
    return index_value(index).to(DType.INT32)


def _shifted(word: Expr, count: Index) -> Expr:
    return call("shift_right", word, index_value(count).to(DType.UINT32))
