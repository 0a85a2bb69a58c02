"""Pooling, which reduces windows over the last axes of a tensor, and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import ARGMAX, MAX, SUM, Combiner
from axloom.ir.expr import Expr, Tensor, call, index_value, select, when
from axloom.ir.index import Index, ceil_div, dense_strides, dot, maximum, minimum, product
from axloom.ops import require, require_shape
from axloom.ops.convolution import Slide, overlap_add
from axloom.ops.indexing import checked, scatter_sum
from axloom.ops.rearranging import Selection, inside, reshaped, with_dtype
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

        taps = extent // count if extent % count == 0 else ceil_div(extent, count) + 1
        return PooledAxis(count, taps, start, stop, lambda i: stop(i) - start(i))

    require(0 not in shape and 0 not in counts, "it pools nothing")
    return list(map(axis, shape[-len(counts) :], counts))


def max_pool(build: GraphBuilder, x: Tensor, axes: Sequence[PooledAxis]) -> list[Tensor]:
    """The maxima, and their row-major positions in the pooled axes. The last NaN of a window wins.

    The positions have a reduction of their own, so that inference does not pay for them.
    """
    rank = len(axes)

    def with_position(at: Point) -> list[Expr]:
        value, flat = widened(x[at]), index_value(dot(at[-rank:], dense_strides(x.shape[-rank:])))
        # ARGMAX picks the NaN with the least position, so NaNs are numbered backwards.
        return [value, select(value.ne(value), ~flat, flat)]

    (peaks,) = _pool(build, x, axes, MAX, lambda at: [widened(x[at])])
    _, numbers = _pool(build, x, axes, ARGMAX, with_position)
    positions = build.map(peaks.shape, lambda i: select(numbers[i] < 0, ~numbers[i], numbers[i]))
    return [with_dtype(build, peaks, x.dtype), positions]


def max_pool_gradient(
    build: GraphBuilder, grad: Tensor, shape: Point, positions: Tensor, rank: int
) -> Tensor:
    """The gradient of an image of `shape` whose last `rank` axes were pooled."""
    require_shape(build, grad.shape, (*shape[:-rank], *positions.shape[-rank:]))
    require_shape(build, grad.shape, positions.shape)
    area = product(shape[-rank:])
    winners = Selection(grad.shape, lambda u: (*u[:-rank], checked(positions[u], area)))
    sums = scatter_sum(build, (*shape[:-rank], area), grad.dtype, winners, grad.__getitem__)
    return reshaped(build, sums, shape)


def average_pool(
    build: GraphBuilder, x: Tensor, axes: Sequence[PooledAxis], divisor: int | None = None
) -> Tensor:
    """A `divisor` replaces the size of each window."""
    (sums,) = _pool(build, x, axes, SUM, lambda at: [widened(x[at])])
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
    rank, counts = len(axes), grad.shape[-len(axes) :]
    require_shape(build, grad.shape[:-rank], shape[:-rank])
    shares = build.map(grad.shape, lambda i: _divided(widened(grad[i]), i, axes, divisor))
    if slides:
        sums = overlap_add(build, shape, slides, counts, lambda n, at, _: shares[(*n, *at)])
    else:
        # The windows that hold a pixel are that pixel's own window in the reverse pooling.
        reverse = adaptive(grad.shape, shape[-rank:])
        (sums,) = _pool(build, shares, reverse, SUM, lambda at: [shares[at]])
    return with_dtype(build, sums, grad.dtype)


def _divided(value: Expr, at: Point, axes: Sequence[PooledAxis], divisor: int | None) -> Expr:
    size = divisor or product(axis.size(i) for axis, i in zip(axes, at[-len(axes) :]))
    return call("div" if value.dtype.is_float else "quotient", value, scalar(size, value.dtype))


def _pool(
    build: GraphBuilder,
    x: Tensor,
    axes: Sequence[PooledAxis],
    combiner: Combiner,
    element: Callable[[Point], Sequence[Expr]],
) -> tuple[Tensor, ...]:
    rank = len(axes)

    def state(i: Point, r: Point) -> list[Expr]:
        at = [axis.start(n) + tap * axis.dilation for axis, n, tap in zip(axes, i[-rank:], r)]
        conditions = inside(at, [axis.stop(n) for axis, n in zip(axes, i[-rank:])])
        values = element((*i[:-rank], *at))
        neutral = combiner.start([value.dtype for value in values])
        return [when(conditions, value, nothing) for value, nothing in zip(values, neutral)]

    shape = (*x.shape[:-rank], *(axis.windows for axis in axes))
    return fold(build, shape, [axis.taps for axis in axes], combiner, state)
