"""Resizing by nearest, linear, cubic and antialiased filters, and its gradients.

Resizing is separable, so it takes one pass for each axis. A pass has tables of *taps*, each a pixel
and its weight:

    y[n, o] = sum over t of weight[t, o] * x[n, pixel[t, o]]

The gradient is the same pass with the transposed tables, so nothing is scattered. Coordinates are
rounded as PyTorch rounds them, since that decides which pixel is the nearest.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias

import numpy as np

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import MAX
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, gather, index_value, lookup, select
from axloom.ir.index import Index, ceil_div, hint, maximum, minimum, product
from axloom.ops.indexing import position_dtype
from axloom.ops.rearranging import permuted, replaced, reshaped, with_dtype
from axloom.ops.reductions import fold, total
from axloom.ops.scalars import scalar, widened

_INT, _WIDE = DType.INT64, DType.FLOAT64
_SLACK_BITS = 21
"""Rounding in float32 moves a coordinate by less than the axis's length over 2 to this power."""
_WEIGHT_BITS, _MOST_FRACTION_BITS = 15, 22
"""The format of the fixed-point weights for 8-bit images, which is PyTorch's."""

AtTap: TypeAlias = Callable[[Index, Expr], Expr]
"""A value for each new pixel and each of its taps."""


@dataclass(frozen=True)
class Stretch:
    """An axis of `old` pixels that gets `new` ones."""

    old: Index
    new: Index
    step: Expr
    """The distance between new pixels, in old ones. Coordinates are computed in its dtype."""
    ratio: tuple[Index, Index]
    """The numerator and the denominator of `1 / step`, but for rounding."""
    corners: bool = False
    """Whether the centres of the outermost pixels are aligned, rather than their edges."""

    @property
    def whole_factor(self) -> int | None:
        """The number of new pixels for each old one, if that is a constant and whole."""
        factor = self.ratio[0] // self.ratio[1]
        is_whole = self.ratio[0] == factor * self.ratio[1] and self.new == factor * self.old
        return factor if isinstance(factor, int) and is_whole and not self.corners else None


@dataclass(frozen=True)
class Filter:
    """The taps of each new pixel: `count` old pixels from `first` on, clamped to the axis."""

    axis: Stretch
    radius: float
    """How far from a new pixel's coordinate its taps may lie, unless antialiasing widens that."""
    shift: float
    """New pixel `o` lies `step * (o + shift)` from the start of the axis."""
    count: Index
    first: Callable[[Index], Expr]
    weight: AtTap
    is_used: AtTap | None = None
    """A tap that is not used adds nothing, even if its pixel is NaN. Those used are all inside."""

    def pixel(self, at: Index, tap: Expr) -> Expr:
        return call("min", call("max", self.first(at) + tap, 0), index_value(self.axis.old - 1))

    def share(self, at: Index, pixel: Expr) -> tuple[Expr, Expr]:
        """Whether the new pixel `at` reads the old `pixel`, and with what weight in all."""
        if self.is_used:
            tap = pixel - self.first(at)
            is_tap = (tap >= 0) & (tap < index_value(self.count)) & self.is_used(at, tap)
            return is_tap, self.weight(at, tap)
        assert isinstance(self.count, int)
        taps = list(map(index_value, range(self.count)))
        hits = [self.pixel(at, tap).eq(pixel) for tap in taps]
        weights = (select(hit, self.weight(at, tap), 0) for hit, tap in zip(hits, taps))
        return functools.reduce(operator.or_, hits), functools.reduce(operator.add, weights)


def keeps_whole_products(exact: Fraction, dtype: DType) -> bool:
    """Whether `floor(n * exact)` stays the same if `exact` and the product are rounded to `dtype`.

    A product that should be whole must not fall short by enough to round to the float before it.
    """
    rounded, epsilon = const(float(exact), dtype), Fraction(float(np.finfo(dtype.numpy).eps))
    return Fraction(rounded.value) >= exact * (1 - epsilon / 4)  # type: ignore[attr-defined]


def cubic_kernel(distance: Expr, is_inner: Expr, sharpness: float = -0.75) -> tuple[Expr, Expr]:
    """Keys's cubic convolution kernel, and its derivative. `is_inner` is `distance < 1`."""
    a, d = sharpness, distance
    inner = ((a + 2) * d - (a + 3)) * d * d + 1, (3 * (a + 2) * d - 2 * (a + 3)) * d
    outer = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a, (3 * a * d - 10 * a) * d + 8 * a
    return select(is_inner, inner[0], outer[0]), select(is_inner, inner[1], outer[1])


def nearest(axis: Stretch, shift: float, coordinate: Callable[[Index], Expr]) -> Filter:
    """Each new pixel is the old one in which its `coordinate` lies, however that is rounded."""
    one = const(1, axis.step.dtype)
    return Filter(axis, 0.5, shift, 1, lambda at: coordinate(at).to(_INT), lambda *_: one)


def interpolating(axis: Stretch, radius: int, is_fused: bool) -> Filter:
    """A linear filter has the `radius` 1, and a cubic one 2. If it `is_fused`, a coordinate is
    rounded only once."""
    step, dtype = axis.step, axis.step.dtype

    def parts(at: Index) -> tuple[Expr, Expr]:
        """The pixel before the coordinate, and the distance from there."""
        place = step * scalar(at, dtype)
        if not axis.corners:
            centre = scalar(at, dtype) + 0.5
            place = call("fma", step, centre, -0.5) if is_fused else step * centre - 0.5
            place = call("max", place, 0) if radius == 1 else place
        base = call("min", call("floor", place), scalar(axis.old - 1, dtype))
        return base, call("min", place - base, 1)

    def first(at: Index) -> Expr:
        return parts(at)[0].to(_INT) + (1 - radius)

    def weight(at: Index, tap: Expr) -> Expr:
        offset, number = parts(at)[1], tap.to(dtype) + (1 - radius)
        if radius == 1:
            return select(number.eq(0), 1 - offset, offset)
        return cubic_kernel(abs(number - offset), number.eq(0) | number.eq(1))[0]

    return Filter(axis, radius, 0 if axis.corners else 0.5, 2 * radius, first, weight)


def antialiasing(build: GraphBuilder, axis: Stretch, radius: int) -> Filter:
    """Like `interpolating`, but widened where the axis shrinks, and cut off at its ends."""
    step, dtype, (new, old) = axis.step, axis.step.dtype, axis.ratio
    width = call("max", step, 1)
    count = minimum(maximum(ceil_div(2 * radius * old, new), 2 * radius), axis.old)

    def centre(at: Index) -> Expr:
        return step * (scalar(at, dtype) + 0.5)

    def first(at: Index) -> Expr:
        return call("max", (centre(at) - width * radius + 0.5).to(_INT), 0)

    def is_used(at: Index, tap: Expr) -> Expr:
        end = (centre(at) + width * radius + 0.5).to(_INT)
        return first(at) + tap < call("min", end, index_value(axis.old))

    def height(at: Index, tap: Expr) -> Expr:
        distance = abs(((first(at) + tap).to(dtype) - centre(at) + 0.5) * (1 / width))
        value = 1 - distance if radius == 1 else cubic_kernel(distance, distance < 1, -0.5)[0]
        return select(is_used(at, tap) & (distance < radius), value, 0)

    sums = total(build, [axis.new], [count], lambda i, r: height(i[0], index_value(r[0])))

    def weight(at: Index, tap: Expr) -> Expr:
        return height(at, tap) / select(sums[at].eq(0), 1, sums[at])

    return Filter(axis, radius, 0.5, count, first, weight, is_used)


def resize(build: GraphBuilder, x: Tensor, filters: Mapping[int, Filter]) -> Tensor:
    """`filters` has one for each axis that changes.

    The last axis needs gathers, so it comes last, when each row is in cache. But 8-bit images are
    rounded after each pass, so they keep the customary order.
    """
    result = x
    for number in sorted(filters, reverse=not x.dtype.is_float):
        apply = _filtered if x.dtype.is_float else _filtered_in_fixed_point
        result = apply(build, result, number, filters[number])
    return with_dtype(build, result, x.dtype)


def resize_to_nearest(build: GraphBuilder, x: Tensor, filters: Mapping[int, Filter]) -> Tensor:
    def source(taps: Filter) -> Callable[[Index], Index]:
        if copies := _copies(taps):
            return lambda at: at // copies
        pixels = _pixels(build, taps)
        return lambda at: lookup(pixels[0, at], taps.axis.old)

    sources = {number: source(taps) for number, taps in filters.items()}

    def element(i: Point) -> Expr:
        return gather(x, [sources[k](at) if k in sources else at for k, at in enumerate(i)])

    shape = [filters[k].axis.new if k in filters else n for k, n in enumerate(x.shape)]
    return build.map(shape, element)


def resize_gradient(build: GraphBuilder, grad: Tensor, filters: Mapping[int, Filter]) -> Tensor:
    """The gradient of the image, for either kind of resizing."""
    copies = {number: count for number, taps in filters.items() if (count := _copies(taps))}

    def copy(i: Point, r: Point) -> Expr:
        moved = {k: i[k] * count + tap for (k, count), tap in zip(copies.items(), r)}
        return widened(grad[tuple(moved.get(k, at) for k, at in enumerate(i))])

    shape = [filters[k].axis.old if k in copies else n for k, n in enumerate(grad.shape)]
    result = total(build, shape, list(copies.values()), copy)
    for number in sorted(filters.keys() - copies.keys()):
        result = _filtered(build, result, number, _transposed(build, filters[number]))
    return with_dtype(build, result, grad.dtype)


def _copies(taps: Filter) -> int | None:
    """If the filter only repeats each pixel, how often."""
    factor = taps.axis.whole_factor if taps.radius < 1 else None
    return factor if factor and keeps_whole_products(Fraction(1, factor), DType.FLOAT32) else None


def _transposed(build: GraphBuilder, taps: Filter) -> Filter:
    """The filter of the gradient. Its taps are all the new pixels that may read an old one, with
    room for rounding, and `taps` says which of them do."""
    axis, (new, old), span = taps.axis, taps.axis.ratio, int(2 * taps.radius)
    step, reach = axis.step.to(_WIDE), const(taps.radius, _WIDE)
    sixty_fourths = 64 * span * new // old
    if taps.is_used:
        sixty_fourths, reach = maximum(sixty_fourths, 64 * span), reach * call("max", step, 1)
    count = (sixty_fourths + 2 + axis.new // 2 ** (_SLACK_BITS - 7)) // 64 + 1
    # A caller may ask for more pixels than the step gives. They all read the last old one.
    count += maximum(axis.new - axis.old * new // old, 0) if not axis.corners else 0
    slack = scalar(axis.new, _WIDE) / 2**_SLACK_BITS
    factor = axis.whole_factor
    if factor and factor % 2 == 0 and taps.shift and axis.step.dtype is _WIDE:
        # Both ends of the reach lie midway between two new pixels, so rounding cannot matter.
        count, slack = span * factor, const(0, _WIDE)

    def start(i: Point) -> Expr:
        centre = scalar(i[0], _WIDE) + (0 if axis.corners and not taps.shift else 0.5)
        earliest = (centre - reach) / step - taps.shift - slack
        return select((step > 0) & (earliest > 0), call("ceil", earliest), 0).to(_INT)

    def share(at: Index, tap: Expr) -> tuple[Expr, Expr]:
        exists = starts[at] + tap < index_value(axis.new)
        reader = lookup(select(exists, starts[at] + tap, 0), axis.new)
        reads, weight = taps.share(reader, index_value(at))
        return exists & reads, select(exists & reads, weight, 0)

    starts = build.map([axis.old], start)
    return replace(
        taps,
        axis=replace(axis, old=axis.new, new=axis.old),
        count=count,
        first=starts.__getitem__,
        weight=lambda at, tap: share(at, tap)[1],
        is_used=lambda at, tap: share(at, tap)[0],
    )


def _table(build: GraphBuilder, taps: Filter, value: AtTap, dtype: DType) -> Tensor:
    """It is pinned, so that no pass computes it again for each row."""
    shape = taps.count, taps.axis.new
    return build.pin(build.map(shape, lambda i: value(i[1], index_value(i[0])).to(dtype)))


def _pixels(build: GraphBuilder, taps: Filter) -> Tensor:
    return _table(build, taps, taps.pixel, position_dtype(taps.axis.old))


def _weighted_sums(
    build: GraphBuilder,
    x: Tensor,
    number: int,
    pixels: Tensor,
    weights: Tensor,
    used: Tensor | None = None,
) -> Tensor:
    def term(i: Point, r: Point) -> Expr:
        tap = r[0], i[number]
        at = replaced(i, number, lookup(pixels[tap], x.shape[number]))
        value = gather(x, at).to(weights.dtype)
        return weights[tap] * (select(used[tap], value, 0) if used else value)

    count, length = pixels.shape
    return total(build, replaced(x.shape, number, length), [count], term)


def _filtered(build: GraphBuilder, x: Tensor, number: int, taps: Filter) -> Tensor:
    weights = _table(build, taps, taps.weight, x.dtype.computed_as)
    used = taps.is_used and _table(build, taps, taps.is_used, DType.BOOL)
    return _weighted_sums(build, x, number, _pixels(build, taps), weights, used)


def _filtered_in_fixed_point(build: GraphBuilder, x: Tensor, number: int, taps: Filter) -> Tensor:
    """The weights of one pixel are added up, and then rounded to as many bits as the largest has
    room for."""

    def weight(at: Index, tap: Expr) -> Expr:
        if taps.is_used:
            return taps.weight(at, tap)
        pixel = taps.pixel(at, tap)
        is_first = tap.eq(0) | taps.pixel(at, tap - 1).ne(pixel)
        return select(is_first, taps.share(at, pixel)[1], 0)

    exact = _table(build, taps, weight, _WIDE)
    (largest,) = fold(build, (), exact.shape, MAX, lambda _, r: [exact[r]])

    def fraction_bits(_: Point, r: Point) -> Expr:
        scale = call("shift_left", 2, index_value(r[0])).to(_WIDE)
        return (largest[()] * scale + 0.5 < 1 << _WEIGHT_BITS).to(DType.INT32)

    bits = total(build, (), [_MOST_FRACTION_BITS], fraction_bits)[()]
    one = call("shift_left", 1, bits)

    def rounded(i: Point) -> Expr:
        value = exact[i] * one.to(_WIDE)
        return (value + select(value < 0, const(-0.5, _WIDE), 0.5)).to(DType.INT32)

    def filtered(x: Tensor, number: int, pixels: Tensor, weights: Tensor) -> Tensor:
        sums = _weighted_sums(build, x, number, pixels, build.pin(weights))

        def element(i: Point) -> Expr:
            value = call("shift_right", sums[i] + call("shift_right", one, 1), bits)
            return call("min", call("max", value, 0), int(x.dtype.highest)).to(x.dtype)

        return build.map(sums.shape, element)

    tables = _pixels(build, taps), build.map(exact.shape, rounded)
    colours = product(x.shape[number + 1 :])
    is_along_rows = hint(colours) < costs.FEWEST_GATHERED_CHANNELS
    if is_along_rows and hint(taps.count) > costs.MOST_GATHERED_BYTE_TAPS:
        return _as_columns(build, x, number, *tables, filtered)
    return filtered(x, number, *tables)


def _as_columns(
    build: GraphBuilder,
    x: Tensor,
    number: int,
    pixels: Tensor,
    weights: Tensor,
    filtered: Callable[[Tensor, int, Tensor, Tensor], Tensor],
) -> Tensor:
    """A pass along rows, as one down the columns of the transposed image, which needs no gather.
    Each colour of a pixel counts as a pixel."""
    colours, (count, length) = product(x.shape[number + 1 :]), pixels.shape
    shape, wide = (count, length, colours), (count, length * colours)

    def source(i: Point) -> Expr:
        return pixels[i[:2]].to(_INT) * index_value(colours) + index_value(i[2])

    def transposed(image: Tensor) -> Tensor:
        """Fused with the pass, it would take the colours apart."""
        return build.barrier(permuted(build, image, [*range(number - 1), number, number - 1]))

    pixels = build.pin(reshaped(build, build.map(shape, source), wide))
    weights = reshaped(build, build.map(shape, lambda i: weights[i[:2]]), wide)
    rows = reshaped(build, x, (*x.shape[:number], x.shape[number] * colours))
    result = transposed(build.barrier(filtered(transposed(rows), number - 1, pixels, weights)))
    return reshaped(build, result, replaced(x.shape, number, length))
