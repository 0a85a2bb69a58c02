"""Interpolating an image at the coordinates that a grid gives, and the gradients of that.

Along each axis a sample has one, two or four *taps*: a pixel and its weight. The value, and each
gradient, is then a sum over pairs of taps.
"""

from __future__ import annotations

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, select, when
from axloom.ops import require, require_one_dtype, require_shape
from axloom.ops.elementwise import fmax
from axloom.ops.indexing import checked, scatter_sum
from axloom.ops.rearranging import Selection, with_dtype
from axloom.ops.reductions import total
from axloom.ops.resizing import cubic_kernel
from axloom.ops.scalars import scalar, widened

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_PIXEL, _WEIGHT, _SLOPE = range(3)


class GridSampling:
    """`x` is (batch, channel, row, column), and `grid` has an (x, y) from -1 to 1 for each sample.

    `mode` is a key of `_TAPS`, and `padding` is "zeros", "border" or "reflection". With `corners`,
    -1 and 1 are the centres of the outermost pixels rather than their edges.

    The private methods take a point (batch, channel, row, column, row's tap, column's tap).
    """

    def __init__(
        self, build: GraphBuilder, x: Tensor, grid: Tensor, mode: str, padding: str, corners: bool
    ) -> None:
        require_one_dtype(x, grid)
        require(x.dtype.is_float and len(x.shape) == 4, "its image is no batch of float pictures")
        require_shape(build, grid.shape, (x.shape[0], *grid.shape[1:3], 2))
        self._build, self._x, self._grid, self._mode = build, x, grid, mode
        self._shape, self._pairs = (*x.shape[:2], *grid.shape[1:3]), (_TAPS[mode],) * 2
        self._tables = [self._taps(axis, padding, corners) for axis in (0, 1)]

    def forward(self) -> Tensor:
        def term(i: Point, r: Point) -> Expr:
            return self._value(i + r) * self._weight(i + r)

        sums = total(self._build, self._shape, self._pairs, term)
        return with_dtype(self._build, sums, self._x.dtype)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """The gradients of the image and the grid."""
        build, x = self._build, self._x
        require_shape(build, grad.shape, self._shape)

        def share(u: Point) -> Expr:
            return select(self._is_inside(u), widened(grad[u[:4]]) * self._weight(u), 0)

        def term(i: Point, r: Point) -> Expr:
            if self._mode == "nearest":
                return const(0, x.dtype.computed_as)
            at = (i[0], r[0], *i[1:3], *r[1:])
            slope = when([-i[3]], self._weight(at, derived=1), self._weight(at, derived=0))
            return widened(grad[at[:4]]) * self._value(at) * slope

        pixels = Selection(grad.shape + self._pairs, self._source)
        of_x = scatter_sum(build, x.shape, x.dtype, pixels, share)
        of_grid = total(build, self._grid.shape, (x.shape[1], *self._pairs), term)
        return [of_x, with_dtype(build, of_grid, x.dtype)]

    def _taps(self, axis: int, padding: str, corners: bool) -> list[Tensor]:
        """Each tap's pixel (-1 outside the image), its weight, and that weight's derivative.

        The three tables are for one axis of the image, and are (batch, row, column, tap).
        """
        grid, dtype = self._grid, self._grid.dtype.computed_as
        size = scalar(self._x.shape[2 + axis], dtype)
        scale = (size - 1 if corners else size) * 0.5

        def tap(i: Point) -> tuple[Expr, Expr, Expr]:
            at = (widened(grid[(*i[:3], 1 - axis)]) + 1) * scale
            at, number = at if corners else at - 0.5, scalar(i[3], dtype)
            if self._mode == "bicubic":
                base = call("floor", at)
                offset = at - base - (number - 1)
                weight, slope = cubic_kernel(abs(offset), number.eq(1) | number.eq(2))
                pixel, _ = _padded(base + (number - 1), size, padding, corners)
                return pixel, weight, select(number < 2, slope, -slope) * scale
            at, slope = _padded(at, size, padding, corners)
            if self._mode == "nearest":
                return call("rint", at), const(1, dtype), const(0, dtype)
            base, is_first = call("floor", at), number.eq(0)
            weight = select(is_first, 1 - (at - base), at - base)
            return base + number, weight, select(is_first, -slope, slope) * scale

        def pixel(i: Point) -> Expr:
            at = tap(i)[_PIXEL]
            return select((at >= 0) & (at < size), at, -1).to(DType.INT64)

        parts = pixel, lambda i: tap(i)[_WEIGHT], lambda i: tap(i)[_SLOPE]
        return [self._build.map((*grid.shape[:3], self._pairs[0]), each) for each in parts]

    def _read(self, table: int, axis: int, at: Point) -> Expr:
        return self._tables[axis][table][at[0], at[2], at[3], at[4 + axis]]

    def _is_inside(self, at: Point) -> Expr:
        return (self._read(_PIXEL, 0, at) >= 0) & (self._read(_PIXEL, 1, at) >= 0)

    def _source(self, at: Point) -> Point:
        """The pixel of a pair of taps. Taps outside the image give some pixel inside it."""
        pixels = (call("max", self._read(_PIXEL, axis, at), 0) for axis in (0, 1))
        return *at[:2], *map(checked, pixels, self._x.shape[2:])

    def _value(self, at: Point) -> Expr:
        return select(self._is_inside(at), widened(gather(self._x, self._source(at))), 0)

    def _weight(self, at: Point, derived: int | None = None) -> Expr:
        """The weight of a pair of taps, or its derivative along the axis `derived`."""
        row, column = (self._read(_SLOPE if k == derived else _WEIGHT, k, at) for k in (0, 1))
        return row * column


def _padded(at: Expr, size: Expr, padding: str, corners: bool) -> tuple[Expr, Expr]:
    """The coordinate `at` moved into the image as `padding` says, and the derivative of that."""
    slope = const(1, at.dtype)
    if padding == "zeros":
        return at, slope
    if padding == "reflection":
        low, period = (0, (size - 1) * 2) if corners else (-0.5, size * 2)
        distance = abs(at - low)
        out = distance - call("trunc", distance / period) * period
        returning = out > period - out
        slope = select(returning ^ (at < low), -slope, slope)
        at = select(period > 0, select(returning, period - out, out) + low, 0)
    clamped = call("min", fmax(const(0, at.dtype), at), size - 1)
    return clamped, select((at > 0) & (at < size - 1), slope, 0)
