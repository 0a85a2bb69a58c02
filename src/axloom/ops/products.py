"""Matrix products and einsum. Each step is one sum of `a * b`, which the scheduler tiles."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import TypeAlias

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM, for_dtype
from axloom.ir.expr import Expr, Tensor
from axloom.ir.index import Index, hint
from axloom.ops import require_broadcast, require_one_dtype
from axloom.ops.rearranging import broadcast, with_dtype
from axloom.ops.reductions import fold
from axloom.ops.scalars import Scalar, mul, scalar, scaled, widened

Subscripts: TypeAlias = Sequence[Hashable]
Labelled: TypeAlias = tuple[Tensor, Subscripts]
"""An operand of an einsum, and a label for each of its axes."""


def einsum(build: GraphBuilder, operands: Sequence[Labelled], kept: Subscripts) -> Tensor:
    """The product of the operands, summed over every label that is not `kept`.

    The operands have one dtype, and axes with one label have one extent or the extent 1. They are
    multiplied in pairs, always that pair first whose product is smallest.
    """
    operands, dtype = list(operands), operands[0][0].dtype

    def needed(group: Sequence[int]) -> Subscripts:
        """The labels of these operands that the result or another operand has too."""
        others = (labels for k, (_, labels) in enumerate(operands) if k not in group)
        wanted = {*kept, *itertools.chain(*others)}
        return [label for label in _extents([operands[k] for k in group]) if label in wanted]

    def size_and_work(pair: Sequence[int]) -> list[int]:
        extents = _extents([operands[k] for k in pair])
        return [math.prod(hint(extents[k]) for k in labels) for labels in (needed(pair), extents)]

    def merged(group: Sequence[int]) -> Labelled:
        sums = _sum_of_products(build, [operands[k] for k in group], needed(group))
        return with_dtype(build, sums, dtype), needed(group)

    while len(operands) > 2:
        pair = min(itertools.combinations(range(len(operands)), 2), key=size_and_work)
        operands = [*(each for k, each in enumerate(operands) if k not in pair), merged(pair)]
    if len(operands) == 2 and dtype.is_float:
        # A label that only one operand has is summed first, not once for each element of the other.
        has_own = [len(needed([k])) < len(set(operands[k][1])) for k in (0, 1)]
        operands = [merged([k]) if has_own[k] else operands[k] for k in (0, 1)]
    return with_dtype(build, _sum_of_products(build, operands, kept), dtype)


def matmul_labels(left_rank: int, right_rank: int) -> tuple[Subscripts, Subscripts, Subscripts]:
    """Labels for `a`, `b` and `a @ b`. Either may be a vector, and the batch axes broadcast."""
    rows, columns = ["i"] * (left_rank > 1), ["j"] * (right_rank > 1)
    left, right = range(2 - left_rank, 0), range(2 - right_rank, 0)
    both = max(left, right, key=len)
    return [*left, *rows, "k"], [*right, "k", *columns], [*both, *rows, *columns]


def matmul(
    build: GraphBuilder,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    beta: Scalar = 1,
    alpha: Scalar = 1,
) -> Tensor:
    """`a @ b`, or `alpha * (a @ b) + beta * bias`. The caller checks that `a` and `b` fit."""
    require_one_dtype(a, b, bias)
    *labels, kept = matmul_labels(len(a.shape), len(b.shape))
    sums = _sum_of_products(build, list(zip((a, b), labels)), kept)
    if bias is None:
        return with_dtype(build, sums, a.dtype)
    require_broadcast(build, bias.shape, sums.shape)

    def element(i: Point) -> Expr:
        value = scaled(sums[i], scalar(alpha, sums.dtype))
        if beta != 0:  # Otherwise the bias is not read, so that its NaNs do not spread.
            value += scaled(widened(broadcast(bias, i, sums.shape)), scalar(beta, sums.dtype))
        return value.to(a.dtype)

    return build.map(sums.shape, element)


def _extents(operands: Sequence[Labelled]) -> dict[Hashable, Index]:
    extents: dict[Hashable, Index] = {}
    for x, labels in operands:
        for label, extent in zip(labels, x.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
    return extents


def _sum_of_products(build: GraphBuilder, operands: Sequence[Labelled], kept: Subscripts) -> Tensor:
    """The einsum of one or two operands, not yet rounded."""
    extents = _extents(operands)
    summed = [label for label in extents if label not in kept]

    def term(i: Point, r: Point) -> list[Expr]:
        at = dict(zip((*kept, *summed), (*i, *r)))
        factors = [widened(broadcast(x, tuple(at[k] for k in labels))) for x, labels in operands]
        return [mul(*factors) if len(factors) == 2 else factors[0]]

    shape, over = ([extents[label] for label in labels] for labels in (kept, summed))
    return fold(build, shape, over, for_dtype(SUM, operands[0][0].dtype), term)[0]
