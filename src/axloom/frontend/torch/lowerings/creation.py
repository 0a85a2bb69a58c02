"""Tensors made from nothing but numbers."""

from __future__ import annotations

from typing import Any

from axloom.frontend.torch.lowerings.operands import Operand, Scalar, fitting_scalar, scalar
from axloom.frontend.torch.lowerings.pointwise import scaled
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers, prims
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, index_value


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


def _ramp(site: Site, start: Scalar, step: Scalar) -> Tensor:
    whole = isinstance(start, int) and isinstance(step, int)
    wide = DType.FLOAT64 if site.dtype.is_float and not whole else DType.INT64
    first, stride = scalar(start, wide), scalar(step, wide)
    if start == 0:
        return site.result(lambda i: scaled(index_value(i[0]).to(wide), stride))
    return site.result(lambda i: first + scaled(index_value(i[0]).to(wide), stride))
