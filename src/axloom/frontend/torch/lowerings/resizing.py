"""The operators behind `interpolate`, and their gradients.

Eager's kernels ignore a scale factor that leaves an axis as long as it was, or exactly doubles it,
and they differ from one another in when they do. Where sizes are symbolic, each call decides that.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

from axloom.frontend.torch.aten.resizing import RESIZINGS, Resizing
from axloom.frontend.torch.lowerings.registry import Site, lowers
from axloom.ir.builder import GraphBuilder, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, when
from axloom.ir.index import Index, hint, is_nonnegative, maximum
from axloom.ops import require, require_shape, resizing
from axloom.ops.rearranging import permuted
from axloom.ops.resizing import Filter, Stretch
from axloom.ops.scalars import scalar

_MOST_BY_PIXEL = 128
"""Eager's 2-d nearest resizing uses its channels-last kernel, whatever the layout, if the result's
height plus width is at most this many pixels."""
_FEWEST_CHANNELS_BY_PIXEL = 4
_FUSES_MULTIPLY_ADDS = (
    torch.backends.cpu.get_cpu_capability() != "DEFAULT" or platform.machine() != "x86_64"
)
"""Whether eager's CPU kernels were compiled with fused multiply-adds."""
_LARGEST_DENOMINATOR = 1 << 20
_NEVER: list[Index] = [-1]
"""Conditions on sizes, as `when` takes them, that no call meets."""
_SINGLE, _DOUBLE = DType.FLOAT32, DType.FLOAT64


def _equal(left: Shape, right: Shape) -> list[Index]:
    return [gap for a, b in zip(left, right) for gap in (a - b, b - a)]


@dataclass(frozen=True)
class _Call:
    """One call of `kind`, or of its gradient. `x` is the image, or the gradient of the result."""

    site: Site
    kind: Resizing
    x: Tensor
    old: Shape
    new: Shape
    options: Sequence[Any]
    is_gradient: bool = False

    def lowered(self, apply: Callable[[GraphBuilder, Tensor, Mapping[int, Filter]], Tensor]) -> Any:
        """The passes take the axes in the order of memory, which what lies between them keeps."""
        build, x, kind = self.site.build, self.x, self.kind
        require(self._takes(x.dtype), f"its argument is of {x.dtype}")
        require(0 not in (*self.old, *self.new), "an image is empty")
        order = list(range(len(x.shape)))
        order = [0, *order[2:], 1] if self.site.is_channels_last(0) else order
        filters = {order.index(2 + k): f for k in range(kind.rank) if (f := self._filter(k))}
        result = apply(build, permuted(build, x, order), filters)
        return permuted(build, result, [order.index(axis) for axis in range(len(order))])

    def _takes(self, dtype: DType) -> bool:
        """Whether eager has such a kernel."""
        kind = self.kind
        if dtype is DType.UINT8:
            return not self.is_gradient and (not kind.radius or (self._is_cpu and kind.rank == 2))
        return dtype.is_float and not (dtype.is_half and self._is_cpu and kind.is_antialiased)

    @property
    def _is_cpu(self) -> bool:
        return self.site.device.type == "cpu"

    def _filter(self, axis: int) -> Filter | None:
        """None for an axis that stays as it is."""
        kind, old, new = self.kind, self.old[axis], self.new[axis]
        ignores = self._ignores_factor(axis)
        is_plain = self._factor(axis) in (None, 1) or all(map(is_nonnegative, ignores))
        if old == new and is_plain:
            return None
        if not kind.radius:
            return self._nearest(axis)
        dtype = self.x.dtype.computed_as if self.x.dtype.is_float else _DOUBLE
        if self._stretch(axis, dtype, ignores).whole_factor in (2, 4, 8, 16):
            dtype = _DOUBLE  # The coordinates are then exact, however long the axis is.
        stretch = self._stretch(axis, dtype, ignores)
        if kind.is_antialiased:
            return resizing.antialiasing(self.site.build, stretch, kind.radius)
        return resizing.interpolating(stretch, kind.radius, _FUSES_MULTIPLY_ADDS)

    def _ignores_factor(self, axis: int) -> list[Index]:
        """The conditions under which eager copies the axis."""
        kind, own = self.kind, _equal([self.old[axis]], [self.new[axis]])
        if not self._is_cpu:
            return (
                _NEVER
                if kind.is_antialiased or (kind.rank, kind.radius) == (1, 0)
                else self._is_copy
            )
        if kind.is_antialiased:
            return _NEVER if self.is_gradient else own
        if not kind.radius:
            return _NEVER if kind.is_exact else own + self._is_by_pixel
        if kind.radius == 2 and self.x.dtype.is_float:
            return self._is_copy if self.is_gradient else _NEVER
        return own

    @property
    def _is_copy(self) -> list[Index]:
        return _equal(self.old, self.new)

    @property
    def _is_by_pixel(self) -> list[Index]:
        """The conditions under which nearest resizing finds each pixel anew, in float32, rather
        than in a table."""
        if self.is_gradient or not self._is_cpu:
            return []
        spare = [_MOST_BY_PIXEL - sum(self.new)] if self.kind.rank == 2 else []
        strides = self.site.sizes.indices(self.site.examples[0].stride())
        step: Index = 1
        is_dense = self.kind.rank > 1
        for axis in (1, *range(len(strides) - 1, 1, -1), 0):
            is_dense &= hint(self.x.shape[axis]) == 1 or hint(strides[axis]) == hint(step)
            step *= self.x.shape[axis]
        spare += [self.x.shape[1] - _FEWEST_CHANNELS_BY_PIXEL] if is_dense else []
        return [maximum(spare[0], spare[-1])] if spare else _NEVER

    def _factor(self, axis: int) -> float | None:
        factor = self.options[len(self.options) - self.kind.rank + axis]
        require(isinstance(factor, int | float | None), "its scale factor varies")
        return factor if factor and factor > 0 and not self._has_corners else None

    @property
    def _has_corners(self) -> bool:
        return bool(self.kind.radius and self.options[0])

    def _stretch(self, axis: int, dtype: DType, ignores: Sequence[Index]) -> Stretch:
        old, new, factor = self.old[axis], self.new[axis], self._factor(axis)
        if self._has_corners:
            step = when([new - 2], scalar(old - 1, dtype) / scalar(new - 1, dtype), 0)
            # With one old pixel, all the new ones read it. With one new pixel, the step is 0.
            return Stretch(old, new, step, (maximum(new - 1, 1), maximum(old - 1, 1)), corners=True)
        if factor is None:
            return Stretch(old, new, scalar(old, dtype) / scalar(new, dtype), (new, old))
        ratio = Fraction(factor).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
        require(ratio[0] > 0, "its scale factor is too small")
        return Stretch(old, new, when(ignores, 1, const(1 / factor, dtype)), ratio)

    def _nearest(self, axis: int) -> Filter:
        old, new, by_pixel = self.old[axis], self.new[axis], self._is_by_pixel
        shift, dtype = 0.5 * self.kind.is_exact, self.x.dtype.computed_as
        single = self._stretch(axis, _SINGLE, self._ignores_factor(axis))
        step = single.step
        if self._is_cpu and not shift and self._factor(axis):
            step = when(_equal([new], [2 * old]) + by_pixel, 0.5, step)
        own = self._stretch(axis, _DOUBLE, _NEVER).step if dtype is _DOUBLE else single.step

        def coordinate(at: Index) -> Expr:
            centre = scalar(at, own.dtype) + shift
            tabled = own * centre
            if shift:  # Eager goes there by way of the pixel's centre.
                fused = call("fma", own, centre, -shift) if _FUSES_MULTIPLY_ADDS else tabled - shift
                tabled = fused + shift
            return when(by_pixel, step * (scalar(at, _SINGLE) + shift), tabled.to(_SINGLE))

        return resizing.nearest(Stretch(old, new, step, single.ratio), shift, coordinate)


def _register(kind: Resizing) -> None:
    @lowers(kind.forward)
    def resize(site: Site, x: Tensor, size: Shape, *options: Any) -> Any:
        apply = resizing.resize if kind.radius else resizing.resize_to_nearest
        return _Call(site, kind, x, x.shape[2:], site.shape[2:], options).lowered(apply)

    @lowers(kind.backward)
    def gradient(site: Site, grad: Tensor, size: Shape, image: Shape, *options: Any) -> Any:
        require_shape(site.build, grad.shape, (*image[:2], *size))
        found = _Call(site, kind, grad, site.shape[2:], grad.shape[2:], options, is_gradient=True)
        return found.lowered(resizing.resize_gradient)


for each in RESIZINGS:
    _register(each)
