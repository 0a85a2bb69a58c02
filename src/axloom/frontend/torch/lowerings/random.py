"""Random bits, as a function of a seed and the position."""

from __future__ import annotations

from functools import partial, reduce

from axloom.frontend.torch.aten.randomness import (
    PERMUTATION,
    RANDOM_WORDS,
    ROUNDS,
    after_round,
    threefry,
)
from axloom.frontend.torch.lowerings.registry import Site, lowers
from axloom.ir.builder import Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, select
from axloom.ir.index import Index, dense_strides, dot, is_nonnegative, product


@lowers(RANDOM_WORDS)
def random_words(site: Site, seed: Tensor, size: Shape, stride: Shape) -> list[Tensor]:
    def words(i: Point) -> tuple[Expr, Expr]:
        low, high = _halves(index_value(dot(i, dense_strides(site.shape))))
        if is_nonnegative(2**32 - product(site.shape)):
            high = const(0, DType.UINT32)
        return threefry(_halves(seed[()]), (low, high), _rotated)

    return [site.result(lambda i: words(i)[0]), site.result(lambda i: words(i)[1], 1)]


@lowers(PERMUTATION)
def permutation(site: Site, pivots: Tensor, salts: Tensor, length: Index) -> Tensor:
    count, shift = index_value(length).to(DType.INT32), partial(call, "shift_right")

    def moved(old: Tensor, k: int) -> Tensor:
        return site.result(lambda i: after_round(old[i], count, pivots[k], salts[k], select, shift))

    return reduce(moved, range(ROUNDS), site.result(lambda i: index_value(i[0])))


def _halves(value: Expr) -> tuple[Expr, Expr]:
    return value.to(DType.UINT32), call("shift_right", value, 32).to(DType.UINT32)


def _rotated(word: Expr, bits: int) -> Expr:
    return call("shift_left", word, bits) | call("shift_right", word, 32 - bits)
