"""Tensors made from nothing but numbers."""

from __future__ import annotations

from typing import Any

from axloom.frontend.torch.lowerings.operands import Operand, fitting_scalar
from axloom.frontend.torch.lowerings.pointwise import scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers, prims
from axloom.ir.builder import Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, index_value, when
from axloom.ir.index import Index, maximum
from axloom.ops import require
from axloom.ops.scalars import Scalar, scalar, widened


def _filled(site: Site, value: Operand) -> Tensor:
    filler = value[()] if isinstance(value, Tensor) else fitting_scalar(value, site.dtype)
    return site.result(lambda _: filler)


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_permuted)
@lowers(aten.empty_strided, aten.new_empty_strided)
def zeros(site: Site, *_: Any, **options: Any) -> Tensor:
    return _filled(site, 0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(site: Site, *_: Any, **options: Any) -> Tensor:
    return _filled(site, 1)


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(site: Site, *args: Any, **options: Any) -> Tensor:
    return _filled(site, args[-1])


@lowers(aten.arange)
def arange(site: Site, *bounds: Scalar, **options: Any) -> Tensor:
    start = bounds[0] if len(bounds) > 1 else 0
    return _ramp(site, start, bounds[2] if len(bounds) > 2 else 1)


@lowers(prims.iota)
def iota(site: Site, length: object, start: Scalar, step: Scalar, **options: Any) -> Tensor:
    return _ramp(site, start, step)


@lowers(aten.linspace.default)
def linspace(site: Site, start: Scalar, end: Scalar, count: Index, **options: Any) -> Tensor:
    """Each half is measured from its own end, so that both ends are exact."""
    require(site.dtype.is_float, "it rounds to integers")
    if count == 1:
        return _filled(site, start)
    dtype = site.dtype.computed_as
    first, last = (widened(scalar(bound, site.dtype)) for bound in (start, end))
    step = (last - first) / scalar(maximum(count - 1, 1), dtype)

    def element(i: Point) -> Expr:
        early = call("fma", step, scalar(i[0], dtype), first)
        late = call("fma", -step, scalar(count - 1 - i[0], dtype), last)
        return when([maximum(count // 2, 1) - 1 - i[0]], early, late)

    return site.result(element)


def _ramp(site: Site, start: Scalar, step: Scalar) -> Tensor:
    whole = isinstance(start, int) and isinstance(step, int)
    wide = DType.FLOAT64 if site.dtype.is_float and not whole else DType.INT64
    first, stride = scalar(start, wide), scalar(step, wide)
    if start == 0:
        return site.result(lambda i: scaled(index_value(i[0]).to(wide), stride))
    return site.result(lambda i: first + scaled(index_value(i[0]).to(wide), stride))
