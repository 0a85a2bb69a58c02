"""Windows that slide over the last axes of an image, and adding them back into one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from axloom.frontend.torch.lowerings.operands import per_axis
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, ceil_div, is_nonnegative
from axloom.ops import require
from axloom.ops.rearranging import inside, reshaped
from axloom.ops.reductions import total


@dataclass(frozen=True)
class Slide:
    """Along one axis, tap `k` of window `i` lies at `i * step - pad + k * gap`."""

    length: Index
    step: Index
    pad: Index
    gap: Index

    def position(self, window: Index, tap: Index) -> Index:
        return window * self.step - self.pad + tap * self.gap

    def count(self, extent: Index) -> Index:
        """How many windows fit in an axis."""
        return (extent + 2 * self.pad - self.gap * (self.length - 1) - 1) // self.step + 1

    @property
    def overlap(self) -> Index:
        """The most windows that `covering` offers for one position."""
        return ceil_div(self.length, self.step) if self.gap == 1 else self.length

    def covering(self, position: Index, choice: Index) -> tuple[Index, Index, list[Index]]:
        """A window and its tap, and the conditions under which that tap lies at `position`."""
        padded = position + self.pad
        if self.gap == 1:
            tap = padded % self.step + choice * self.step
            return padded // self.step - choice, tap, [self.length - 1 - tap]
        start = padded - choice * self.gap
        return start // self.step, choice, [-(start % self.step)]


def slides_of(kernel: Shape, stride: Shape, padding: Shape, dilation: Shape = (1,)) -> list[Slide]:
    steps, pads, gaps = (per_axis(values, len(kernel)) for values in (stride, padding, dilation))
    lowest = [*(n - 1 for n in (*kernel, *steps, *gaps)), *pads]
    require(all(map(is_nonnegative, lowest)), "its stride, padding or dilation may be invalid")
    return list(map(Slide, kernel, steps, pads, gaps))


def overlap_add(
    build: GraphBuilder,
    shape: Shape,
    slides: Sequence[Slide],
    counts: Shape,
    element: Callable[[Point, Point, Point], Expr],
) -> Tensor:
    """An image of `shape`, each pixel the sum of each `element(leading, window, tap)` there.

    There are `counts` windows. Each pixel gathers its own terms, so nothing is scattered.
    """
    rank = len(slides)

    def term(i: Point, r: Point) -> Expr:
        window, tap, hits = zip(*map(Slide.covering, slides, i[-rank:], r))
        conditions = [*(condition for hit in hits for condition in hit), *inside(window, counts)]
        return when(conditions, element(i[:-rank], window, tap), 0)

    return total(build, shape, [slide.overlap for slide in slides], term)


@lowers(aten.im2col.default)
def im2col(
    site: Site, x: Tensor, kernel: Shape, dilation: Shape, padding: Shape, stride: Shape
) -> Tensor:
    require(not x.dtype.is_integer, "its argument is of integers")
    slides = slides_of(kernel, stride, padding, dilation)
    *leading, height, width = x.shape

    def element(i: Point) -> Expr:
        at = list(map(Slide.position, slides, i[-2:], i[-4:-2]))
        return when(inside(at, (height, width)), x[(*i[:-4], *at)], 0)

    shape = (*leading, *kernel, *map(Slide.count, slides, (height, width)))
    return reshaped(site.build, site.build.map(shape, element), site.shape)


@lowers(aten.col2im.default)
def col2im(
    site: Site, x: Tensor, area: Shape, kernel: Shape, dilation: Shape, padding: Shape, step: Shape
) -> Tensor:
    require(not x.dtype.is_integer, "its argument is of integers")
    slides = slides_of(kernel, step, padding, dilation)
    counts = list(map(Slide.count, slides, area))
    dtype = DType.INT64 if x.dtype is DType.BOOL else x.dtype.computed_as

    def element(leading: Point, window: Point, tap: Point) -> Expr:
        row = (leading[-1] * kernel[0] + tap[0]) * kernel[1] + tap[1]
        return x[(*leading[:-1], row, window[0] * counts[1] + window[1])].to(dtype)

    sums = overlap_add(site.build, site.shape, slides, counts, element)
    return site.result(lambda i: sums[i])
