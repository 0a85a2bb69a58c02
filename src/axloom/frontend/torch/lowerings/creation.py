"""Operators that make tensors of their own: fills, ranges, random bits and users' loop kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

from axloom.frontend.torch.aten.randomness import (
    PERMUTATION,
    RANDOM_WORDS,
    ROUNDS,
    after_round,
    threefry,
)
from axloom.frontend.torch.kernel_operator import LOOP_KERNEL, PROGRAMS
from axloom.frontend.torch.lowerings.registry import Site, aten, fitting_scalar, lowers, prims
from axloom.ir.builder import Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, select, when
from axloom.ir.index import Index, dense_strides, dot, is_nonnegative, maximum, product
from axloom.ops import require
from axloom.ops.scalars import Scalar, scalar, scaled, widened


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(site: Site, *args: Any, **options: Any) -> Tensor:
    return site.result(lambda _: fitting_scalar(args[-1], site.dtype))


@lowers(aten.ones, aten.ones_like, aten.new_ones)
@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_permuted)
@lowers(aten.empty_strided, aten.new_empty_strided)
def zeros_or_ones(site: Site, *_: Any, **options: Any) -> Tensor:
    return full(site, int("ones" in site.name))


@lowers(aten.eye)
def eye(site: Site, *_: Any, **options: Any) -> Tensor:
    return site.result(lambda i: when([i[0] - i[1], i[1] - i[0]], const(1, site.dtype), 0))


@lowers(aten.arange)
def arange(site: Site, *bounds: Scalar, **options: Any) -> Tensor:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return iota(site, end, start, step)


@lowers(prims.iota)
def iota(site: Site, length: object, start: Scalar, step: Scalar, **options: Any) -> Tensor:
    whole = isinstance(start, int) and isinstance(step, int)
    wide = DType.FLOAT64 if site.dtype.is_float and not whole else DType.INT64
    first, stride = scalar(start, wide), scalar(step, wide)
    if start == 0:
        return site.result(lambda i: scaled(index_value(i[0]).to(wide), stride))
    return site.result(lambda i: first + scaled(index_value(i[0]).to(wide), stride))


@lowers(aten.linspace.default)
def linspace(site: Site, start: Scalar, end: Scalar, count: Index, **options: Any) -> Tensor:
    """Each half is measured from its own end, so that both ends are exact."""
    require(site.dtype.is_float, "it rounds to integers")
    if count == 1:
        return full(site, start)
    dtype = site.dtype.computed_as
    first, last = (widened(scalar(bound, site.dtype)) for bound in (start, end))
    step = (last - first) / scalar(maximum(count - 1, 1), dtype)

    def element(i: Point) -> Expr:
        early = call("fma", step, scalar(i[0], dtype), first)
        late = call("fma", -step, scalar(count - 1 - i[0], dtype), last)
        return when([maximum(count // 2, 1) - 1 - i[0]], early, late)

    return site.result(element)


@lowers(RANDOM_WORDS)
def random_words(site: Site, seed: Tensor, size: Shape, stride: Shape) -> list[Tensor]:
    """Two words of random bits for each element, as a function of the seed and the position."""

    def halves(value: Expr) -> tuple[Expr, Expr]:
        return value.to(DType.UINT32), call("shift_right", value, 32).to(DType.UINT32)

    def rotated(word: Expr, bits: int) -> Expr:
        return call("shift_left", word, bits) | call("shift_right", word, 32 - bits)

    def words(i: Point) -> tuple[Expr, Expr]:
        low, high = halves(index_value(dot(i, dense_strides(site.shape))))
        if is_nonnegative(2**32 - product(site.shape)):
            high = const(0, DType.UINT32)
        return threefry(halves(seed[()]), (low, high), rotated)

    return [site.result(lambda i: words(i)[0]), site.result(lambda i: words(i)[1], 1)]


@lowers(PERMUTATION)
def permutation(site: Site, pivots: Tensor, salts: Tensor, length: Index) -> Tensor:
    count, shift = index_value(length).to(DType.INT32), partial(call, "shift_right")

    def moved(old: Tensor, k: int) -> Tensor:
        return site.result(lambda i: after_round(old[i], count, pivots[k], salts[k], select, shift))

    return reduce(moved, range(ROUNDS), site.result(lambda i: index_value(i[0])))


@lowers(LOOP_KERNEL)
def loop_kernel(site: Site, key: str, inputs: Sequence[Tensor], sizes: Shape) -> list[Tensor]:
    """A user's loop kernel is already made of nodes, which join the graph."""
    return PROGRAMS[key].add_to(site.build, inputs, sizes)
