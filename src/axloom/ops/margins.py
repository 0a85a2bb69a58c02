"""The gradient of padding by reflection or by repeating the edge.

Each element collects what its copies in the margins received, one axis at a time.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, maximum
from axloom.ops.rearranging import inside, replaced, with_dtype
from axloom.ops.reductions import total
from axloom.ops.scalars import widened


def padding_gradient(
    build: GraphBuilder, grad: Tensor, shape: Shape, amounts: Sequence[Shape], mode: str
) -> Tensor:
    """The gradient of a tensor of `shape`. `amounts` and `mode` are as for `joining.padding`."""
    result = grad
    for axis, (extent, amount) in enumerate(zip(shape, amounts)):
        if any(amount):
            result = _without_margins(build, result, axis, extent, amount, mode)
    return with_dtype(build, result, grad.dtype)


def _without_margins(
    build: GraphBuilder, grad: Tensor, axis: int, extent: Index, amount: Shape, mode: str
) -> Tensor:
    (before, after), last = amount, extent - 1

    def read(i: Point, position: Index, *conditions: Index) -> Expr:
        """A negative amount has cropped some positions away."""
        exists = inside([position], [grad.shape[axis]])
        return when([*conditions, *exists], widened(grad[replaced(i, axis, position)]), 0)

    def margin(start: Index, length: Index) -> Tensor:
        shape = replaced(grad.shape, axis, 1)
        return total(build, shape, [maximum(length, 0)], lambda i, r: read(i, start + r[0]))

    ends = [margin(0, before), margin(before + extent, after)] if mode == "edge" else []

    def element(i: Point) -> Expr:
        at = i[axis]
        if ends:
            sums = [end[replaced(i, axis, 0)] for end in ends]
            left, right = when([-at], sums[0], 0), when([at - last], sums[1], 0)
        else:
            left = read(i, before - at, at - 1)
            right = read(i, before + 2 * last - at, last - 1 - at)
        return read(i, at + before) + left + right

    return build.map(replaced(grad.shape, axis, extent), element)
