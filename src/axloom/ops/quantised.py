"""Matrix products with integer weights. Each is one sum of `a * b`, which the scheduler tiles."""

from __future__ import annotations

from dataclasses import dataclass

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, index_value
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
        pairing = (2, width // 2) if pairs_halves else (width // 2, 2)

        def term(i: Point, r: Point) -> Expr:
            nibble, pair = i[2:] if pairs_halves else i[:1:-1]
            start, k = first + i[1] * width, r[0] * (depth // groups) + r[1]
            byte = packed[unflatten(start * half_depth + k * (width // 2) + pair, packed.shape)]
            shift = index_value(4 * nibble).to(DType.INT32)
            value = (call("shift_right", byte.to(DType.INT32), shift) & 15) - 8
            row = start + i[2] * pairing[1] + i[3]
            scale, offset = (widened(affine[r[0], row, n]) for n in (0, 1))
            return widened(x[i[0], k]) * (value.to(scale.dtype) * scale + offset)

        sums = total(build, (x.shape[0], blocks, *pairing), (groups, depth // groups), term)
        return reshaped(build, sums, (x.shape[0], blocks * width))

    blocks, rest = divmod(rows, layout.block)
    parts = [part(0, blocks, layout.block, layout.pairs_halves)] if blocks else []
    parts += [part(rows - rest, 1, rest, False)] if rest else []
    return concatenate(build, parts, 1, x.dtype)
