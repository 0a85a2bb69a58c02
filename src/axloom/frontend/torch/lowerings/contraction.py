"""Matrix products and convolution: one sum of `a * b`, then a map for whatever is added."""

from __future__ import annotations

from axloom.frontend.formulas import Scalar, scalar, widened
from axloom.frontend.rearranging import inside, reshaped
from axloom.frontend.rows import total
from axloom.frontend.torch.lowerings.operands import broadcast, per_axis, require_one_dtype
from axloom.frontend.torch.lowerings.pointwise import scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.unsupported import require
from axloom.ir.builder import Point, Shape
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, is_nonnegative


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


@lowers(aten.convolution)
def convolution(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Index,
) -> Tensor:
    require(not transposed, "it is transposed")
    require_one_dtype(x, weight, bias)
    require(len(x.shape) == len(weight.shape) and 0 not in x.shape, "its image has an odd shape")
    batch, channels, *area = site.shape
    site.require_shape(x.shape[1:2], [weight.shape[1] * groups])
    require(channels % groups == 0, "its channels may not divide into groups")
    if bias:
        site.require_shape(bias.shape, [channels])
    steps, pads, gaps = (per_axis(values, len(area)) for values in (stride, padding, dilation))
    lowest = [*(n - 1 for n in (*steps, *gaps)), *pads]
    require(all(map(is_nonnegative, lowest)), "its stride, padding or dilation may be invalid")
    members = channels // groups
    shape = site.shape if groups == 1 else (batch, groups, members, *area)

    def term(i: Point, r: Point) -> Expr:
        n, group, member, *position = (i[0], 0, *i[1:]) if groups == 1 else i
        at = [p * s - pad + k * d for p, s, pad, k, d in zip(position, steps, pads, r[1:], gaps)]
        pixel = widened(x[(n, group * weight.shape[1] + r[0], *at)])
        padded = [k for k, pad in enumerate(pads) if pad != 0]
        conditions = inside([at[k] for k in padded], [x.shape[2 + k] for k in padded])
        return when(conditions, pixel, 0) * widened(weight[(group * members + member, *r)])

    sums = reshaped(site.build, total(site.build, shape, weight.shape[1:], term), site.shape)
    if bias:
        return site.result(lambda i: sums[i] + widened(bias[i[1]]))
    return sums if sums.dtype is site.dtype else site.result(lambda i: sums[i])
