"""Reading an image between its pixels, where a grid says, and the gradients of that.

Along each axis a sample has one, two or four *taps*: a pixel and its weight. The value, and each
gradient, is then a sum over pairs of taps.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from axloom.frontend.torch.lowerings.indexing import checked
from axloom.frontend.torch.lowerings.operands import require_one_dtype
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.lowerings.scattering import summed_into_zeros
from axloom.ir.builder import Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, select, when
from axloom.ir.index import Index
from axloom.ops import require
from axloom.ops.elementwise import fmax
from axloom.ops.reductions import total
from axloom.ops.scalars import scalar, widened

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_TAPS = {_NEAREST: 1, _BILINEAR: 2, _BICUBIC: 4}
_SHARPNESS = -0.75


@dataclass(frozen=True)
class _Taps:
    """For one axis of the image. Each tensor has the axes (batch, row, column, tap)."""

    pixels: Tensor
    """-1 outside the image."""
    weights: Tensor
    slopes: Tensor
    """The weights' derivatives by the grid's coordinate."""


def _padded(at: Expr, size: Expr, padding: int, corners: bool) -> tuple[Expr, Expr]:
    """`at` brought into the image, and the derivative of that."""
    slope = const(1, at.dtype)
    if padding == _ZEROS:
        return at, slope
    if padding == _REFLECTION:
        low, period = (0, (size - 1) * 2) if corners else (-0.5, size * 2)
        distance = abs(at - low)
        out = distance - call("trunc", distance / period) * period
        returning = out > period - out
        slope = select(returning ^ (at < low), -slope, slope)
        at = select(period > 0, select(returning, period - out, out) + low, 0)
    return call("min", fmax(const(0, at.dtype), at), size - 1), select(
        (at > 0) & (at < size - 1), slope, 0
    )


def _cubic(distance: Expr, is_inner: Expr) -> tuple[Expr, Expr]:
    """Keys's kernel, and its derivative."""
    a, d = _SHARPNESS, distance
    inner = ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    outer = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a
    return select(is_inner, inner[0], outer[0]), select(is_inner, inner[1], outer[1])


def _taps(
    site: Site, grid: Tensor, part: int, extent: Index, mode: int, padding: int, corners: bool
) -> _Taps:
    dtype = grid.dtype.computed_as
    size = scalar(extent, dtype)
    scale = (size - 1 if corners else size) * 0.5

    def tap(i: Point) -> tuple[Expr, Expr, Expr]:
        at = (widened(grid[(*i[:3], part)]) + 1) * scale
        at, number = at if corners else at - 0.5, scalar(i[3], dtype)
        if mode == _BICUBIC:
            base = call("floor", at)
            offset = at - base - (number - 1)
            weight, slope = _cubic(abs(offset), number.eq(1) | number.eq(2))
            pixel, _ = _padded(base + (number - 1), size, padding, corners)
            return pixel, weight, select(number < 2, slope, -slope) * scale
        at, slope = _padded(at, size, padding, corners)
        if mode == _NEAREST:
            return call("rint", at), const(1, dtype), const(0, dtype)
        base, is_first = call("floor", at), number.eq(0)
        weight = select(is_first, 1 - (at - base), at - base)
        return base + number, weight, select(is_first, -slope, slope) * scale

    def pixel(i: Point) -> Expr:
        at = tap(i)[0]
        return select((at >= 0) & (at < size), at, -1).to(DType.INT64)

    parts: list[Callable[[Point], Expr]] = [pixel, lambda i: tap(i)[1], lambda i: tap(i)[2]]
    return _Taps(*(site.build.map((*grid.shape[:3], _TAPS[mode]), each) for each in parts))


class _Sampling:
    """A *sample* is (batch, channel, row, column), and a *pair* is (row's tap, column's tap)."""

    def __init__(
        self, site: Site, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
    ) -> None:
        require_one_dtype(x, grid)
        require(x.dtype.is_float and len(x.shape) == 4, "its image is no batch of float pictures")
        require(mode in _TAPS and padding in (_ZEROS, _BORDER, _REFLECTION), "a mode is unknown")
        site.require_shape(grid.shape, (x.shape[0], *grid.shape[1:3], 2))
        self._x, self.pairs = x, (_TAPS[mode],) * 2
        self._axes = [
            _taps(site, grid, 1 - k, x.shape[2 + k], mode, padding, corners) for k in (0, 1)
        ]

    def source(self, sample: Point, pair: Point) -> tuple[Point, Expr]:
        """Where a pair of taps lies, and whether that is in the image. If not, some other pixel."""
        row, column = self._of([axis.pixels for axis in self._axes], sample, pair)
        at = (checked(call("max", p, 0), n) for p, n in zip((row, column), self._x.shape[2:]))
        return (*sample[:2], *at), (row >= 0) & (column >= 0)

    def value(self, sample: Point, pair: Point) -> Expr:
        at, is_inside = self.source(sample, pair)
        return select(is_inside, widened(gather(self._x, at)), 0)

    def weight(self, sample: Point, pair: Point, derived: int | None = None) -> Expr:
        """With `derived`, its derivative along that axis."""
        factors = [a.slopes if k == derived else a.weights for k, a in enumerate(self._axes)]
        row, column = self._of(factors, sample, pair)
        return row * column

    @staticmethod
    def _of(tensors: Sequence[Tensor], sample: Point, pair: Point) -> list[Expr]:
        return [tensor[(sample[0], *sample[2:], tap)] for tensor, tap in zip(tensors, pair)]


@lowers(aten.grid_sampler_2d.default)
def grid_sample(
    site: Site, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
) -> Tensor:
    taps = _Sampling(site, x, grid, mode, padding, corners)
    sums = total(
        site.build, site.shape, taps.pairs, lambda i, r: taps.value(i, r) * taps.weight(i, r)
    )
    return site.result(lambda i: sums[i])


@lowers(aten.grid_sampler_2d_backward.default)
def grid_sample_backward(
    site: Site,
    grad: Tensor,
    x: Tensor,
    grid: Tensor,
    mode: int,
    padding: int,
    corners: bool,
    wanted: Sequence[bool],
) -> list[Tensor]:
    taps = _Sampling(site, x, grid, mode, padding, corners)
    site.require_shape(grad.shape, (*x.shape[:2], *grid.shape[1:3]))

    def update(u: Point) -> tuple[Point, Expr]:
        at, is_inside = taps.source(u[:4], u[4:])
        return at, select(is_inside, widened(grad[u[:4]]) * taps.weight(u[:4], u[4:]), 0)

    def term(i: Point, r: Point) -> Expr:
        if mode == _NEAREST:
            return const(0, x.dtype.computed_as)
        sample, pair = (i[0], r[0], *i[1:3]), r[1:]
        slope = when([-i[3]], taps.weight(sample, pair, 1), taps.weight(sample, pair, 0))
        return widened(grad[sample]) * taps.value(sample, pair) * slope

    of_x = summed_into_zeros(site, x.shape, x.dtype, (*grad.shape, *taps.pairs), update)
    sums = total(site.build, grid.shape, (x.shape[1], *taps.pairs), term)
    return [of_x, site.build.map(grid.shape, lambda i: sums[i].to(grid.dtype))]
