"""Matrix products with integer weights. Each is one sum of `a * b`, which the scheduler tiles."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call
from axloom.ir.index import unflatten
from axloom.ops.joining import concatenate
from axloom.ops.rearranging import reshaped
from axloom.ops.reductions import total
from axloom.ops.scalars import widened


def integer_matmul(build: GraphBuilder, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` of two matrices, summed in int32."""

    def term(i: Point, r: Point) -> Expr:
        return a[i[0], r[0]].to(DType.INT32) * b[r[0], i[1]].to(DType.INT32)

    return total(build, (a.shape[0], b.shape[1]), a.shape[1:], term)


def int8_linear(build: GraphBuilder, x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """`x @ weight.T * scales`, with a scale for each row of the weight."""

    def term(i: Point, r: Point) -> Expr:
        return widened(x[i[0], r[0]]) * weight[i[1], r[0]].to(x.dtype.computed_as)

    sums = total(build, (x.shape[0], weight.shape[0]), x.shape[1:], term)
    return build.map(sums.shape, lambda i: (sums[i] * widened(scales[i[1]])).to(x.dtype))


@dataclass(frozen=True)
class NibbleLayout:
    """Where the 4-bit elements of a weight lie. Its rows are cut into blocks, and a block's bytes
    are in the order (term, pair of rows). A last, narrower block always pairs neighbours."""

    block: int
    pairs_halves: bool
    """Whether rows `j` and `j + block / 2` share a byte. Otherwise rows `2j` and `2j + 1` do.
    The first of the two is in the low bits."""


def int4_linear(
    build: GraphBuilder, x: Tensor, packed: Tensor, affine: Tensor, layout: NibbleLayout
) -> Tensor:
    """`x @ weight.T`, where `weight = (nibble - 8) * scale + offset`.

    `packed` has the shape (rows, terms / 2), and its bytes follow `layout` in row-major order.
    `affine[group, row]` is the scale and the offset of a group of terms. Their sizes are fixed.
    """
    (rows, half_depth), groups = packed.shape, affine.shape[0]
    assert isinstance(rows, int)
    depth = 2 * half_depth

    def part(first: int, blocks: int, width: int, pairs_halves: bool) -> Tensor:
        """Each nibble has a sum of its own, so that a byte is one element of a factor."""

        def term(nibble: int, i: Point, r: Point) -> Expr:
            start, k = first + i[1] * width, r[0] * (depth // groups) + r[1]
            byte = packed[unflatten(start * half_depth + k * (width // 2) + i[2], packed.shape)]
            bits = byte.to(DType.INT32)
            value = (call("shift_right", bits, 4) if nibble else bits & 15) - 8
            row = start + (nibble * (width // 2) + i[2] if pairs_halves else 2 * i[2] + nibble)
            scale, offset = (widened(affine[r[0], row, n]) for n in (0, 1))
            return widened(x[i[0], k]) * (value.to(scale.dtype) * scale + offset)

        shape, over = (x.shape[0], blocks, width // 2), (groups, depth // groups)
        each = (*shape[:2], 1, shape[2]) if pairs_halves else (*shape, 1)
        sums = (total(build, shape, over, functools.partial(term, nibble)) for nibble in (0, 1))
        nibbles = [reshaped(build, own, each) for own in sums]
        both = concatenate(build, nibbles, 2 if pairs_halves else 3, x.dtype)
        return reshaped(build, both, (x.shape[0], blocks * width))

    blocks, rest = divmod(rows, layout.block)
    parts = [part(0, blocks, layout.block, layout.pairs_halves)] if blocks else []
    parts += [part(rows - rest, 1, rest, False)] if rest else []
    return concatenate(build, parts, 1, x.dtype)
