"""Interpolating an image at the coordinates that a grid gives, and the gradients of that.

Along each axis a sample has one, two or four *taps*: a pixel and its weight. The value, and each
gradient, is then a sum over pairs of taps.
"""

from __future__ import annotations

from collections.abc import Sequence

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM
from axloom.ir.expr import Expr, Tensor, call, const, gather, select, when
from axloom.ir.index import Index, dense_strides, hint, maximum, product
from axloom.ops import require, require_one_dtype, require_shape
from axloom.ops.elementwise import fmax
from axloom.ops.indexing import checked, position_dtype, scatter_sum
from axloom.ops.rearranging import Selection, filled, with_dtype
from axloom.ops.reductions import fold, total
from axloom.ops.resizing import cubic_kernel
from axloom.ops.scalars import scalar, widened

_TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}
_PIXEL, _WEIGHT, _SLOPE = range(3)
_CHANNELS_LAST = 0, 2, 3, 1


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
        self._build, self._grid, self._mode = build, grid, mode
        self._shape, self._pairs = (*x.shape[:2], *grid.shape[1:3]), (_TAPS[mode],) * 2
        taps = product((*grid.shape[1:3], *self._pairs))
        is_deep = hint(x.shape[1]) >= costs.FEWEST_GATHERED_CHANNELS
        self._by_channel = is_deep and hint(taps) >= hint(product(x.shape[2:]))
        """Whether the channels are made adjacent, so that a tap is a vector and needs no gather."""
        self._x = self._laid_out(x)
        self._tables = [self._taps(axis, padding, corners) for axis in (0, 1)]

    def forward(self) -> Tensor:
        def term(i: Point, r: Point) -> Expr:
            return self._value(i + r) * self._weight(i + r)

        sums = total(self._build, self._shape, self._pairs, term)
        return with_dtype(self._build, sums, self._x.dtype)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """The gradients of the image and the grid."""
        require_shape(self._build, grad.shape, self._shape)
        grad = self._laid_out(grad)
        return [self._image_gradient(grad), self._grid_gradient(grad)]

    def _image_gradient(self, grad: Tensor) -> Tensor:
        """Taps outside the image go to a spare row and column, which saves testing each."""
        x, order = self._x, _CHANNELS_LAST if self._by_channel else range(4)
        shape = (*x.shape[:2], x.shape[2] + 1, x.shape[3] + 1)

        def pixel(u: Point) -> Point:
            at = (checked(self._read(_PIXEL, axis, u) + 1, shape[2 + axis]) for axis in (0, 1))
            return _ordered((*u[:2], *at), order)

        def share(u: Point) -> Expr:
            return widened(grad[u[:4]]) * self._weight(u)

        pixels = Selection(grad.shape + self._pairs, pixel)
        sums = scatter_sum(self._build, _ordered(shape, order), x.dtype, pixels, share)
        return self._build.map(
            x.shape, lambda i: sums[_ordered((*i[:2], i[2] + 1, i[3] + 1), order)]
        )

    def _grid_gradient(self, grad: Tensor) -> Tensor:
        build, shape, dtype = self._build, self._grid.shape, self._x.dtype
        if self._mode == "nearest":
            return filled(build, shape, dtype)

        def terms(i: Point, r: Point) -> list[Expr]:
            at = (i[0], r[0], *i[1:], *r[1:])
            value = widened(grad[at[:4]]) * self._value(at)
            return [value * self._weight(at, derived=axis) for axis in (1, 0)]

        along, down = fold(build, shape[:3], (grad.shape[1], *self._pairs), SUM, terms)
        return build.map(shape, lambda i: when([-i[3]], along[i[:3]], down[i[:3]]).to(dtype))

    def _laid_out(self, x: Tensor) -> Tensor:
        if not self._by_channel or (x.strides and x.strides[1] == 1):
            return x
        batch, row, column, channel = dense_strides(_ordered(x.shape, _CHANNELS_LAST))
        return self._build.pin(x, (batch, channel, row, column))

    def _taps(self, axis: int, padding: str, corners: bool) -> list[Tensor]:
        """Each tap's pixel (-1 outside the image), its weight, and that weight's derivative.

        The three tables are for one axis of the image, and are (batch, tap, row, column).
        """
        grid, dtype = self._grid, self._grid.dtype.computed_as
        size = scalar(self._x.shape[2 + axis], dtype)
        scale = (size - 1 if corners else size) * 0.5

        def tap(i: Point) -> tuple[Expr, Expr, Expr]:
            at = (widened(grid[(i[0], *i[2:], 1 - axis)]) + 1) * scale
            at, number = at if corners else at - 0.5, scalar(i[1], dtype)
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
            return select((at >= 0) & (at < size), at, -1).to(
                position_dtype(self._x.shape[2 + axis])
            )

        parts = pixel, lambda i: tap(i)[_WEIGHT], lambda i: tap(i)[_SLOPE]
        shape = grid.shape[0], self._pairs[0], *grid.shape[1:3]
        return [self._build.map(shape, each) for each in parts]

    def _read(self, table: int, axis: int, at: Point) -> Expr:
        return self._tables[axis][table][at[0], at[4 + axis], at[2], at[3]]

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


def affine_grid(build: GraphBuilder, theta: Tensor, area: Shape, corners: bool) -> Tensor:
    """The grid that maps each pixel of `area` by its image's matrix. Coordinates begin with x."""
    rank, dtype = len(area), theta.dtype.computed_as
    require_shape(build, theta.shape[1:], (rank, rank + 1))

    def coordinates(extent: Index) -> Tensor:
        span = scalar(maximum(extent - 1, 1) if corners else extent, dtype)
        return build.map([extent], lambda i: scalar(2 * i[0] + 1 - extent, dtype) / span)

    places = list(map(coordinates, area))

    def element(i: Point) -> Expr:
        *factors, shift = (widened(theta[i[0], i[-1], column]) for column in range(rank + 1))
        terms = (factor * place[at] for factor, place, at in zip(factors[::-1], places, i[1:]))
        return sum(terms, shift).to(theta.dtype)

    return build.map((theta.shape[0], *area, rank), element)


def _ordered(at: Point, order: Sequence[int]) -> Point:
    return tuple(at[axis] for axis in order)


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
