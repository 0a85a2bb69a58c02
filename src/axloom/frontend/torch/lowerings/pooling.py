"""Pooling: a reduction over a window that slides along the last axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from axloom.frontend.torch.lowerings.indexing import checked
from axloom.frontend.torch.lowerings.operands import per_axis
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.lowerings.scattering import summed_into_zeros
from axloom.frontend.torch.lowerings.sliding import overlap_add, slides_of
from axloom.ir.builder import Point, Shape
from axloom.ir.combiners import ARGMAX, MAX, SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, index_value, select, when
from axloom.ir.index import Index, ceil_div, dense_strides, dot, maximum, minimum, product
from axloom.ops import require
from axloom.ops.rearranging import inside, reshaped
from axloom.ops.reductions import fold
from axloom.ops.scalars import scalar, widened


@dataclass(frozen=True)
class _Window:
    """Along one axis, output `i` covers `start(i) + r * gap` for r < length, below `stop(i)`."""

    length: Index
    start: Callable[[Index], Index]
    stop: Callable[[Index], Index]
    gap: Index = 1
    is_sliding: bool = False

    @property
    def taps(self) -> Index:
        """Of `length`, those that can lie in the image. `ceil_mode` allows a far larger window."""
        reach = ceil_div(self.stop(0) - self.start(0), self.gap) if self.is_sliding else None
        is_fixed = isinstance(reach, int) and isinstance(self.length, int)
        return minimum(self.length, reach) if reach and is_fixed else self.length


def _rank(site: Site) -> int:
    name = site.op._schema.name
    return next(rank for rank in (2, 3) if f"{rank}d" in name)


def _sliding(
    site: Site, x: Shape, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)
) -> list[_Window]:
    def window(extent: Index, length: Index, step: Index, pad: Index, gap: Index) -> _Window:
        return _Window(length, lambda i: i * step - pad, lambda _: extent, gap, True)

    rank = _rank(site)
    settings = (per_axis(values, rank) for values in (kernel, stride or kernel, padding, dilation))
    return list(map(window, x[-rank:], *settings))


def _adaptive(site: Site, x: Shape, pooled: Shape) -> list[_Window]:
    def window(extent: Index, count: Index) -> _Window:
        length = extent // count if extent % count == 0 else ceil_div(extent, count) + 1
        return _Window(
            length, lambda i: i * extent // count, lambda i: ceil_div((i + 1) * extent, count)
        )

    rank = _rank(site)
    require(0 not in x and 0 not in pooled, "it pools nothing")
    return list(map(window, x[-rank:], pooled[-rank:]))


def _pool(
    site: Site,
    windows: Sequence[_Window],
    combiner: Combiner,
    element: Callable[[Point], Sequence[Expr]],
) -> tuple[Tensor, ...]:
    rank = len(windows)

    def state(i: Point, r: Point) -> list[Expr]:
        at = [w.start(p) + k * w.gap for w, p, k in zip(windows, i[-rank:], r)]
        conditions = inside(at, [w.stop(p) for w, p in zip(windows, i[-rank:])])
        values = element((*i[:-rank], *at))
        neutral = combiner.start([value.dtype for value in values])
        return [when(conditions, value, nothing) for value, nothing in zip(values, neutral)]

    return fold(site.build, site.shape, [w.taps for w in windows], combiner, state)


def _maxima(site: Site, x: Tensor, windows: Sequence[_Window]) -> list[Tensor]:
    """Positions have a reduction of their own, which inference does not pay for."""
    require(x.dtype is not DType.BOOL, "its argument is a bool")
    rank = len(windows)

    def with_position(at: Point) -> list[Expr]:
        value, flat = widened(x[at]), index_value(dot(at[-rank:], dense_strides(x.shape[-rank:])))
        # Eager reports the last NaN of a window, so NaNs are numbered backwards.
        return [value, select(value.ne(value), ~flat, flat)]

    (peaks,) = _pool(site, windows, MAX, lambda at: [widened(x[at])])
    _, numbers = _pool(site, windows, ARGMAX, with_position)
    positions = site.result(lambda i: select(numbers[i] < 0, ~numbers[i], numbers[i]), 1)
    return [peaks if peaks.dtype is site.dtype else site.result(lambda i: peaks[i]), positions]


def _averages(
    site: Site, x: Tensor, windows: Sequence[_Window], count: Callable[[Point], Index]
) -> Tensor:
    (sums,) = _pool(site, windows, SUM, lambda at: [widened(x[at])])
    divide = "div" if x.dtype.is_float else "quotient"
    return site.result(
        lambda i: call(divide, sums[i], scalar(count(i[-len(windows) :]), sums.dtype))
    )


def _shares(site: Site, grad: Tensor, rank: int, count: Callable[[Point], Index]) -> Tensor:
    """What each pixel of a window gets of its average's gradient."""
    require(grad.dtype.is_float, "it averages integers")
    site.require_shape(grad.shape[:-rank], site.shape[:-rank])
    dtype = grad.dtype.computed_as
    return site.build.map(grad.shape, lambda i: widened(grad[i]) / scalar(count(i[-rank:]), dtype))


@lowers(aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
def max_pool(
    site: Site, x: Tensor, kernel: Shape, stride: Shape, padding: Shape, dilation: Shape, ceil: bool
) -> list[Tensor]:
    return _maxima(site, x, _sliding(site, x.shape, kernel, stride, padding, dilation))


@lowers(aten.adaptive_max_pool2d, aten.adaptive_max_pool3d)
def adaptive_max_pool(site: Site, x: Tensor, size: Shape) -> list[Tensor]:
    return _maxima(site, x, _adaptive(site, x.shape, site.shape))


@lowers(aten.max_pool2d_with_indices_backward, aten.adaptive_max_pool2d_backward)
@lowers(aten.max_pool3d_with_indices_backward, aten.adaptive_max_pool3d_backward)
def max_pool_backward(site: Site, grad: Tensor, x: Tensor, *settings: Tensor) -> Tensor:
    rank = _rank(site)
    positions, area = settings[-1], site.shape[-rank:]
    site.require_shape(grad.shape, (*site.shape[:-rank], *positions.shape[-rank:]))
    site.require_shape(grad.shape, positions.shape)

    def update(u: Point) -> tuple[Point, Expr]:
        return (*u[:-rank], checked(positions[u], product(area))), grad[u]

    flat = (*site.shape[:-rank], product(area))
    sums = summed_into_zeros(site, flat, site.dtype, grad.shape, update)
    return reshaped(site.build, sums, site.shape)


def _divisors(
    windows: Sequence[_Window], padding: Shape, ceil: bool, count_padding: bool, divisor: int | None
) -> Callable[[Point], Index]:
    def covered(window: _Window, pad: Index, i: Index) -> Index:
        start = window.start(i)
        if not count_padding:
            return minimum(start + window.length, window.stop(i)) - maximum(start, 0)
        return minimum(window.length, window.stop(i) + pad - start) if ceil else window.length

    pads = per_axis(padding, len(windows))
    return lambda i: divisor or product(map(covered, windows, pads, i))


@lowers(aten.avg_pool2d, aten.avg_pool3d)
def avg_pool(
    site: Site, x: Tensor, kernel: Shape, stride: Shape, padding: Shape, *counting: Any
) -> Tensor:
    require(x.dtype.is_float or x.dtype is DType.INT64, f"it averages {x.dtype}")
    windows = _sliding(site, x.shape, kernel, stride, padding)
    return _averages(site, x, windows, _divisors(windows, padding, *counting))


@lowers(aten.avg_pool2d_backward, aten.avg_pool3d_backward)
def avg_pool_backward(
    site: Site,
    grad: Tensor,
    x: Tensor,
    kernel: Shape,
    stride: Shape,
    padding: Shape,
    *counting: Any,
) -> Tensor:
    rank, windows = _rank(site), _sliding(site, x.shape, kernel, stride, padding)
    shares = _shares(site, grad, rank, _divisors(windows, padding, *counting))
    slides = slides_of(per_axis(kernel, rank), stride or kernel, padding)
    sums = overlap_add(
        site.build, x.shape, slides, grad.shape[-rank:], lambda n, at, _: shares[(*n, *at)]
    )
    return site.result(lambda i: sums[i])


def _areas(windows: Sequence[_Window]) -> Callable[[Point], Index]:
    return lambda i: product(w.stop(p) - w.start(p) for w, p in zip(windows, i))


@lowers(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
def adaptive_avg_pool(site: Site, x: Tensor, size: Shape) -> Tensor:
    require(x.dtype.is_float, "it averages integers")
    windows = _adaptive(site, x.shape, site.shape)
    return _averages(site, x, windows, _areas(windows))


@lowers(aten._adaptive_avg_pool2d_backward, aten._adaptive_avg_pool3d_backward)
def adaptive_avg_pool_backward(site: Site, grad: Tensor, x: Tensor) -> Tensor:
    """The windows that hold a pixel are the pixel's own window in the pooling the other way."""
    shares = _shares(site, grad, _rank(site), _areas(_adaptive(site, x.shape, grad.shape)))
    (sums,) = _pool(site, _adaptive(site, grad.shape, x.shape), SUM, lambda at: [shares[at]])
    return site.result(lambda i: sums[i])
