"""Padding with a tensor's own elements, and its gradient."""

from __future__ import annotations

from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.lowerings.scattering import summed_into_zeros
from axloom.ir.builder import Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, maximum, minimum
from axloom.ops import require
from axloom.ops.rearranging import inside


def _source(site: Site, x: Tensor, amounts: Shape, at: Point) -> Point:
    """Where in `x` an element of the padded tensor comes from."""
    require(x.dtype is not DType.BOOL, "its argument is a bool")
    reflects = "reflection" in site.op._schema.name
    before = amounts[::2][::-1]
    first = len(at) - len(before)

    def along(index: Index, amount: Index, extent: Index) -> Index:
        index -= amount
        if reflects:
            index = maximum(index, -index)
            index = minimum(index, 2 * (extent - 1) - index)
        return maximum(minimum(index, extent - 1), 0)

    return (*at[:first], *map(along, at[first:], before, x.shape[first:]))


@lowers(aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d)
@lowers(aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d)
def pad(site: Site, x: Tensor, amounts: Shape) -> Tensor:
    def element(i: Point) -> Expr:
        *row, mapped = _source(site, x, amounts, i)
        column = i[-1] - amounts[0]
        # Apart from its ends, a row is then read in whole vectors.
        return when(inside([column], x.shape[-1:]), x[(*row, column)], x[(*row, mapped)])

    return site.result(element)


@lowers(aten.reflection_pad1d_backward, aten.replication_pad1d_backward)
@lowers(aten.reflection_pad2d_backward, aten.replication_pad2d_backward)
@lowers(aten.reflection_pad3d_backward, aten.replication_pad3d_backward)
def pad_backward(site: Site, grad: Tensor, x: Tensor, amounts: Shape) -> Tensor:
    site.require_shape(grad.shape[: -len(amounts) // 2], x.shape[: -len(amounts) // 2])
    return summed_into_zeros(
        site, x.shape, x.dtype, grad.shape, lambda u: (_source(site, x, amounts, u), grad[u])
    )
