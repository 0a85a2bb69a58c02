"""Pooling, which reduces windows over the last axes of a tensor, and its gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import MAX, MIN, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, index_value, select, when
from axloom.ir.index import (
    Index,
    ceil_div,
    dense_strides,
    dot,
    hint,
    maximum,
    minimum,
    product,
    unflatten,
)
from axloom.ops import require, require_shape
from axloom.ops.convolution import Slide, overlap_add
from axloom.ops.indexing import checked, position_dtype, scatter_sum
from axloom.ops.rearranging import Selection, inside, replaced, with_dtype
from axloom.ops.reductions import fold
from axloom.ops.scalars import scalar, widened


class PooledAxis(NamedTuple):
    """Window `i` covers `start(i) + tap * dilation` for each tap, where that is below `stop(i)`."""

    windows: Index
    taps: Index
    start: Callable[[Index], Index]
    stop: Callable[[Index], Index]
    size: Callable[[Index], Index]
    """What an average divides by."""
    dilation: Index = 1
    is_uneven: bool = False
    """Whether the windows may start unevenly far apart."""


def sliding(
    shape: Shape, slides: Sequence[Slide], ceil: bool = False, counts_padding: bool = False
) -> list[PooledAxis]:
    """Windows of one length. With `counts_padding`, an average takes the padding for zeros."""

    def axis(extent: Index, slide: Slide) -> PooledAxis:
        def start(i: Index) -> Index:
            return slide.position(i, 0)

        def size(i: Index) -> Index:
            if not counts_padding:
                return minimum(start(i) + slide.length, extent) - maximum(start(i), 0)
            return minimum(slide.length, extent + slide.pad - start(i)) if ceil else slide.length

        # `ceil` allows a window far larger than the image, most of whose taps would be idle.
        taps, reach = slide.length, ceil_div(extent + slide.pad, slide.dilation)
        if reach and isinstance(reach, int) and isinstance(taps, int):
            taps = min(taps, reach)
        windows = slide.count(extent, ceil)
        return PooledAxis(windows, taps, start, lambda _: extent, size, slide.dilation)

    return list(map(axis, shape[-len(slides) :], slides))


def adaptive(shape: Shape, counts: Shape) -> list[PooledAxis]:
    """`counts` windows that cover the last axes as evenly as they can."""

    def axis(extent: Index, count: Index) -> PooledAxis:
        def start(i: Index) -> Index:
            return i * extent // count

        def stop(i: Index) -> Index:
            return ceil_div((i + 1) * extent, count)

        is_uneven = extent % count != 0
        taps = ceil_div(extent, count) + 1 if is_uneven else extent // count
        return PooledAxis(count, taps, start, stop, lambda i: stop(i) - start(i), 1, is_uneven)

    require(0 not in shape and 0 not in counts, "it pools nothing")
    return list(map(axis, shape[-len(counts) :], counts))


def max_pool(build: GraphBuilder, x: Tensor, axes: Sequence[PooledAxis]) -> list[Tensor]:
    """The maxima, and their row-major positions in the pooled axes. The last NaN of a window wins.

    The positions have a reduction of their own, so that inference does not pay for them.
    """
    rank, strides = len(axes), dense_strides(x.shape[-len(axes) :])
    furthest = dot([(axis.taps - 1) * axis.dilation for axis in axes], strides)
    dtype = position_dtype(furthest + 1)

    def candidate(i: Point, at: Point, taps: Point) -> Expr:
        """The distance from the window's start is the same in all the lanes of a vector."""
        steps = [tap * axis.dilation for axis, tap in zip(axes, taps)]
        value, distance = widened(x[at]), index_value(dot(steps, strides)).to(dtype)
        # The least wins, so NaNs are numbered backwards.
        otherwise = select(value.ne(value), ~distance, dtype.highest)
        return select(value.eq(peaks[i]), distance, otherwise)

    def position(i: Point) -> Expr:
        starts = [axis.start(n) for axis, n in zip(axes, i[-rank:])]
        distance = select(numbers[i] < 0, ~numbers[i], numbers[i])
        found = index_value(dot(starts, strides)) + distance.to(DType.INT64)
        if all(axis.dilation == 1 for axis in axes):
            return found
        # Dilated taps may all miss the image. PyTorch then names the first that is not before it.
        first = (maximum(start, start % axis.dilation) for axis, start in zip(axes, starts))
        return select(numbers[i].eq(dtype.highest), index_value(dot(first, strides)), found)

    peaks = _pool_values(build, x, axes, MAX)
    numbers = _pool(build, x, axes, MIN, candidate)
    return [with_dtype(build, peaks, x.dtype), build.map(peaks.shape, position)]


def max_pool_gradient(
    build: GraphBuilder,
    grad: Tensor,
    shape: Point,
    positions: Tensor,
    rank: int,
    slides: Sequence[Slide] | None = None,
    is_channels_last: bool = False,
) -> Tensor:
    """The gradient of an image of `shape`, whose last `rank` axes were pooled adaptively or by
    `slides`.

    Each pixel asks its windows whether it won, if they are few and vectors suit that. Otherwise
    each window adds to its winner, while the plane is in cache.
    """
    require_shape(build, grad.shape, (*shape[:-rank], *positions.shape[-rank:]))
    require_shape(build, grad.shape, positions.shape)
    area = shape[-rank:]
    # A volume has far fewer windows than voxels, so its scatter costs little beside the zeros.
    most = costs.MOST_GATHERED_WINDOWS if is_channels_last else int(rank < 3)
    if not slides or (hint(product(s.overlap for s in slides)) > most and not build.is_sharded):

        def winner(u: Point) -> Point:
            return *u[:-rank], *unflatten(checked(positions[u], product(area)), area)

        return scatter_sum(
            build, shape, grad.dtype, Selection(grad.shape, winner), grad.__getitem__
        )

    def share(leading: Point, window: Point, tap: Point) -> Expr:
        pixel = dot(map(Slide.position, slides, window, tap), dense_strides(area))
        own, at = index_value(pixel).to(position_dtype(product(area))), (*leading, *window)
        return select(positions[at].to(own.dtype).eq(own), widened(grad[at]), 0)

    sums = overlap_add(build, shape, slides, grad.shape[-rank:], share)
    return with_dtype(build, sums, grad.dtype)


def average_pool(
    build: GraphBuilder, x: Tensor, axes: Sequence[PooledAxis], divisor: int | None = None
) -> Tensor:
    """A `divisor` replaces the size of each window."""
    sums = _pool_values(build, x, axes, SUM)
    return build.map(sums.shape, lambda i: _divided(sums[i], i, axes, divisor).to(x.dtype))


def average_pool_gradient(
    build: GraphBuilder,
    grad: Tensor,
    shape: Point,
    axes: Sequence[PooledAxis],
    slides: Sequence[Slide] | None = None,
    divisor: int | None = None,
) -> Tensor:
    """The gradient of an image of `shape`. `slides` are given unless the `axes` are adaptive."""
    rank = len(axes)
    require_shape(build, grad.shape[:-rank], shape[:-rank])
    shares = build.map(grad.shape, lambda i: _divided(widened(grad[i]), i, axes, divisor))
    if slides:
        sums = overlap_add(
            build, shape, slides, grad.shape[-rank:], lambda n, at, _: shares[n + at]
        )
        return with_dtype(build, sums, grad.dtype)

    def spread(x: Tensor, axis: int) -> Tensor:
        """The windows that hold a pixel are that pixel's own window in the reverse pooling."""
        reverse = adaptive(x.shape, replaced(x.shape, axis, shape[axis])[axis:])
        if hint(reverse[0].taps) == 2 and build.at_most(x.shape[axis], shape[axis]):
            reverse[0] = reverse[0]._replace(taps=2)  # A constant, so that the taps are unrolled.
        return _pool(build, x, reverse, SUM, lambda _, at, __: x[at])

    # The last axis needs gathers, so it comes first, while there are few rows.
    pooled = reversed(range(len(shape) - rank, len(shape)))
    return with_dtype(build, functools.reduce(spread, pooled, shares), grad.dtype)


def _divided(value: Expr, at: Point, axes: Sequence[PooledAxis], divisor: int | None) -> Expr:
    size = divisor or product(axis.size(i) for axis, i in zip(axes, at[-len(axes) :]))
    return call("div" if value.dtype.is_float else "quotient", value, scalar(size, value.dtype))


def _pool_values(
    build: GraphBuilder, x: Tensor, axes: Sequence[PooledAxis], combiner: Combiner
) -> Tensor:
    """Large or uneven windows are pooled an axis at a time. The last may need gathers, and by then
    little is left to gather."""

    def pooled(x: Tensor, axes: Sequence[PooledAxis]) -> Tensor:
        return _pool(build, x, axes, combiner, lambda _, at, __: widened(x[at]))

    is_large = hint(product(axis.taps for axis in axes)) >= costs.FEWEST_SEPARATED_TAPS
    if not any(axis.is_uneven or (is_large and axis.windows != 1) for axis in axes):
        return pooled(x, axes)
    for number, axis in enumerate(axes, len(x.shape) - len(axes)):
        later = x.shape[number + 1 :]
        x = pooled(x, [axis, *(adaptive(later, later) if later else ())])
    return x


def _pool(
    build: GraphBuilder,
    x: Tensor,
    axes: Sequence[PooledAxis],
    combiner: Combiner,
    element: Callable[[Point, Point, Point], Expr],
) -> Tensor:
    """`element` takes a window, a point of `x`, and which of the window's taps that is."""

    def state(i: Point, r: Point) -> list[Expr]:
        leading, windows = i[: -len(axes)], i[-len(axes) :]
        at = [axis.start(n) + tap * axis.dilation for axis, n, tap in zip(axes, windows, r)]
        conditions = inside(at, [axis.stop(n) for axis, n in zip(axes, windows)])
        value = element(i, (*leading, *at), r)
        return [when(conditions, value, *combiner.start([value.dtype]))]

    shape = (*x.shape[: -len(axes)], *(axis.windows for axis in axes))
    return fold(build, shape, [axis.taps for axis in axes], combiner, state)[0]
