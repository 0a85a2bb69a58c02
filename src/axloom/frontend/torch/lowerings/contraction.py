"""Matrix products: one sum of `a * b`, then a map for whatever is added."""

from __future__ import annotations

from axloom.frontend.torch.lowerings.operands import broadcast, require_one_dtype
from axloom.frontend.torch.lowerings.pointwise import scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import Point
from axloom.ir.expr import Expr, Tensor
from axloom.ops.reductions import total
from axloom.ops.scalars import Scalar, scalar, widened


def _product(site: Site, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for operands that have equal batch axes or are vectors. Not yet rounded."""
    require_one_dtype(a, b)
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    site.require_shape(b.shape, (*a.shape[:-2], a.shape[-1], *columns))
    site.require_shape(site.shape, (*a.shape[:-1], *columns))

    def term(i: Point, r: Point) -> Expr:
        if len(b.shape) == 1:
            return widened(a[(*i, *r)]) * widened(b[r])
        return widened(a[(*i[:-1], *r)]) * widened(b[(*i[:-2], *r, i[-1])])

    return total(site.build, site.shape, a.shape[-1:], term)


@lowers(aten.mm.default, aten.bmm.default, aten.mv, aten.dot, aten.vdot)
def matmul(site: Site, a: Tensor, b: Tensor) -> Tensor:
    sums = _product(site, a, b)
    return sums if sums.dtype is site.dtype else site.result(lambda i: sums[i])


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def add_matmul(
    site: Site, bias: Tensor, a: Tensor, b: Tensor, beta: Scalar, alpha: Scalar
) -> Tensor:
    require_one_dtype(bias, a)
    site.require_broadcast(bias.shape, site.shape)
    sums = _product(site, a, b)

    def element(i: Point) -> Expr:
        value = scaled(sums[i], scalar(alpha, sums.dtype))
        if beta == 0:  # The bias is then not read, so its NaNs do not spread.
            return value
        return value + scaled(widened(broadcast(bias, i, site.shape)), scalar(beta, sums.dtype))

    return site.result(element)
