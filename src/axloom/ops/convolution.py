"""Convolution, its transpose and their gradients, and the sliding windows that they rest on.

    output[n, o, i] = sum over c, k of image[n, c, position(i, k)] * weight[o, c, k]

Each of the three tensors has a sum over the other two. A transposed convolution is the sum for the
image, so its gradients are the other two sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.index import Index, ceil_div, hint, is_nonnegative, maximum, minimum, product
from axloom.ops import require, require_one_dtype, require_shape
from axloom.ops.rearranging import inside, permuted, replaced, reshaped, with_dtype
from axloom.ops.reductions import Rows, total
from axloom.ops.scalars import widened


@dataclass(frozen=True)
class Slide:
    """A window that slides along one axis. A *tap* is one of its `length` positions."""

    length: Index
    stride: Index = 1
    pad: Index = 0
    dilation: Index = 1

    def __post_init__(self) -> None:
        lowest = self.length - 1, self.stride - 1, self.pad, self.dilation - 1
        require(all(map(is_nonnegative, lowest)), "its stride, padding or dilation may be invalid")

    def position(self, window: Index, tap: Index) -> Index:
        return window * self.stride - self.pad + tap * self.dilation

    def count(self, extent: Index, ceil: bool = False) -> Index:
        """How many windows fit in an axis of `extent`.

        With `ceil`, the last may overhang the padding, provided that it starts inside the image.
        """
        room = self.pad - self.dilation * (self.length - 1) - 1
        if ceil:
            room = minimum(room + self.stride - 1, -1)
        return (extent + self.pad + room) // self.stride + 1

    def covering(self, position: Index, choice: Index) -> tuple[Index, Index, list[Index]]:
        """A window and its tap, and the conditions under which that tap lies at `position`.

        `choice` runs over `overlap` candidates.
        """
        padded = position + self.pad
        if self.dilation == 1:
            tap = padded % self.stride + choice * self.stride
            return padded // self.stride - choice, tap, [self.length - 1 - tap]
        start = padded - choice * self.dilation
        return start // self.stride, choice, [-(start % self.stride)]

    @property
    def overlap(self) -> Index:
        return ceil_div(self.length, self.stride) if self.dilation == 1 else self.length


def overlap_add(
    build: GraphBuilder,
    shape: Shape,
    slides: Sequence[Slide],
    counts: Shape,
    element: Callable[[Point, Point, Point], Expr],
) -> Tensor:
    """An image of `shape`, each pixel the sum of every `element(leading, window, tap)` there.

    There are `counts` windows. Each pixel gathers its own terms, so nothing is scattered.
    """
    rank = len(slides)

    def term(i: Point, r: Point) -> Expr:
        window, tap, hits = zip(*map(Slide.covering, slides, i[-rank:], r))
        conditions = [*(condition for hit in hits for condition in hit), *inside(window, counts)]
        return when(conditions, element(i[:-rank], window, tap), 0)

    over, step = [slide.overlap for slide in slides], slides[-1].stride
    if not isinstance(step, int) or step == 1:
        return total(build, shape, over, term)
    # The pixels of one phase of a row have the same taps, and windows that are adjacent.
    split = (*shape[:-1], ceil_div(shape[-1], step), step)
    phases = total(build, split, over, lambda i, r: term((*i[:-2], step * i[-2] + i[-1]), r))
    return build.map(shape, lambda i: phases[(*i[:-1], i[-1] // step, i[-1] % step)])


def _summand(value: Expr) -> Expr:
    return value.to(DType.INT64 if value.dtype is DType.BOOL else value.dtype.computed_as)


def windows_gradient(
    build: GraphBuilder, grad: Tensor, shape: Shape, axis: int, slide: Slide
) -> Tensor:
    """Adds up the windows along one `axis` of a tensor of `shape`. Their taps are the last axis."""
    count = slide.count(shape[axis])
    require_shape(build, grad.shape, (*replaced(shape, axis, count), slide.length))

    def element(others: Point, window: Point, tap: Point) -> Expr:
        return _summand(grad[(*others[:axis], *window, *others[axis:], *tap)])

    moved = (*shape[:axis], *shape[axis + 1 :], shape[axis])
    sums = overlap_add(build, moved, [slide], [count], element)
    return build.map(shape, lambda i: sums[(*i[:axis], *i[axis + 1 :], i[axis])].to(grad.dtype))


def im2col(build: GraphBuilder, x: Tensor, slides: Sequence[Slide]) -> Tensor:
    """From (..., channel, row, column), a matrix with a column for each window."""
    *leading, channels, height, width = x.shape
    taps, counts = [s.length for s in slides], list(map(Slide.count, slides, (height, width)))

    def element(i: Point) -> Expr:
        at = list(map(Slide.position, slides, i[-2:], i[-4:-2]))
        return when(inside(at, (height, width)), x[(*i[:-4], *at)], 0)

    columns = build.map((*leading, channels, *taps, *counts), element)
    return reshaped(build, columns, (*leading, channels * product(taps), product(counts)))


def col2im(build: GraphBuilder, x: Tensor, area: Shape, slides: Sequence[Slide]) -> Tensor:
    """The transpose of `im2col`, which adds the windows into an image of `area`."""
    (height, width), counts = (s.length for s in slides), list(map(Slide.count, slides, area))

    def element(leading: Point, window: Point, tap: Point) -> Expr:
        row = (leading[-1] * height + tap[0]) * width + tap[1]
        return _summand(x[(*leading[:-1], row, window[0] * counts[1] + window[1])])

    shape = (*x.shape[:-2], x.shape[-2] // (height * width), *area)
    return with_dtype(build, overlap_add(build, shape, slides, counts, element), x.dtype)


@dataclass(frozen=True)
class Convolution:
    """One convolution, with a slide for each spatial axis.

    Images are (batch, channel, ...), and the weight is (output channel, input channel within the
    group, ...).
    """

    build: GraphBuilder
    weight: Tensor
    slides: Sequence[Slide]
    groups: Index = 1
    is_channels_last: bool = False
    """How the images lie in memory. It only steers choices."""

    def forward(self, x: Tensor, bias: Tensor | None = None, area: Shape = ()) -> Tensor:
        """A front end that has its own form for the result's spatial extents passes `area`."""
        require(len(x.shape) == len(self.weight.shape), "its image has an odd shape")
        area = area or list(map(Slide.count, self.slides, x.shape[2:]))
        output = (x.shape[0], self.weight.shape[0], *area)
        self._check(x.shape, output, x, bias)
        return self._biased(self._outputs(x, output), bias)

    def transposed(self, x: Tensor, bias: Tensor | None, output_padding: Shape) -> Tensor:
        """`output_padding` lengthens each spatial axis of the result at its end."""
        image = [*x.shape[:1], self.weight.shape[1] * self.groups]
        for slide, count, extra in zip(self.slides, x.shape[2:], output_padding):
            fits = is_nonnegative(maximum(slide.stride, slide.dilation) - 1 - extra)
            require(fits and is_nonnegative(extra), "its output padding may be invalid")
            image.append(slide.position(count - 1, slide.length - 1) + 1 - slide.pad + extra)
        self._check(image, x.shape, x, bias)
        return self._images(x, tuple(image), bias)

    def gradients(self, grad: Tensor, x: Tensor, transposed: bool = False) -> list[Tensor]:
        """The gradients of `x`, the weight and the bias. Unread ones are dropped later."""
        image, output = (grad, x) if transposed else (x, grad)
        self._check(image.shape, output.shape, grad, x)
        counts = map(Slide.count, self.slides, image.shape[2:])
        # Output padding can leave room for more windows than a transposed convolution has.
        fits = all(hint(n) <= hint(most) for n, most in zip(output.shape[2:], counts))
        require(fits and hint(grad.shape[0]) == hint(x.shape[0]), "its gradient does not fit")
        of_x = (self._outputs if transposed else self._images)(grad, x.shape)
        channels = Rows(self.build, grad.shape, [0, *range(2, len(grad.shape))])
        of_bias = channels.fold(SUM, lambda at: widened(grad[at]))
        sums = of_x, self._weights(image, output), of_bias
        return [with_dtype(self.build, each, x.dtype) for each in sums]

    def _check(self, image: Shape, output: Shape, *operands: Tensor | None) -> None:
        weight = self.weight.shape
        require_one_dtype(self.weight, *operands)
        is_empty = 0 in (*image[1:], *weight, *output[1:])
        same_rank = len(image) == len(output) == len(weight)
        require(same_rank and not is_empty, "its image has an odd shape")
        require_shape(self.build, [image[1], output[1]], [weight[1] * self.groups, weight[0]])
        require(weight[0] % self.groups == 0, "its channels may not divide into groups")

    def _biased(self, sums: Tensor, bias: Tensor | None) -> Tensor:
        if bias is None:
            return with_dtype(self.build, sums, self.weight.dtype)
        require_shape(self.build, bias.shape, sums.shape[1:2])
        return self.build.map(sums.shape, lambda i: (sums[i] + widened(bias[i[1]])).to(bias.dtype))

    @property
    def _members(self) -> Index:
        """How many output channels a group has."""
        return self.weight.shape[0] // self.groups

    def _outputs(self, image: Tensor, shape: Point) -> Tensor:
        def term(group: Index, i: Point, r: Point) -> Expr:
            pixel = self._pixel(image, (i[0], r[0]), group, i[2:], r[1:])
            return pixel * widened(self.weight[(group * self._members + i[1], *r)])

        return self._by_group(shape, 1, self.weight.shape[1:], term)

    def _weights(self, image: Tensor, output: Tensor) -> Tensor:
        def term(group: Index, i: Point, r: Point) -> Expr:
            pixel = self._pixel(image, (r[0], i[1]), group, r[1:], i[2:])
            return pixel * widened(output[(r[0], group * self._members + i[0], *r[1:])])

        return self._by_group(self.weight.shape, 0, (output.shape[0], *output.shape[2:]), term)

    def _images(self, output: Tensor, shape: Point, bias: Tensor | None = None) -> Tensor:
        """No padding is multiplied, so an infinite weight reaches only its own pixels."""
        has_steps = any(slide.stride != 1 for slide in self.slides)
        growth = hint(product(shape[2:])) / max(hint(product(output.shape[2:])), 1)
        is_thin = self._members != 1 and hint(self.weight.shape[1]) < costs.SMALLEST_TILED[0]
        if has_steps and self._suits_phases(output, shape):
            return self._by_phases(output, shape, bias)
        if has_steps or is_thin or growth > costs.MOST_IMAGE_GROWTH:
            return self._biased(self._added_windows(output, shape), bias)

        def meeting(pixel: Point, taps: Point) -> tuple[Point, Point]:
            return tuple(p - s.position(0, t) for s, p, t in zip(self.slides, pixel, taps)), taps

        return self._biased(self._gathered(output, shape, self.weight.shape[2:], meeting), bias)

    def _gathered(
        self,
        output: Tensor,
        shape: Point,
        choices: Shape,
        meeting: Callable[[Point, Point], tuple[Point, Point]],
    ) -> Tensor:
        """Each pixel sums its own terms. `meeting` gives a pixel's window and tap for a choice."""

        def term(group: Index, i: Point, r: Point) -> Expr:
            channel, (window, tap) = group * self._members + r[0], meeting(i[2:], r[1:])
            value = widened(output[(i[0], channel, *window)])
            weight = widened(self.weight[(channel, i[1], *tap)])
            return when(inside(window, output.shape[2:]), value * weight, 0)

        return self._by_group(shape, 1, (self._members, *choices), term)

    def _suits_phases(self, output: Tensor, shape: Point) -> bool:
        """Whether the windows overlap, and are so many that storing them all would cost most."""
        slides, channels = self.slides, (self._members, self.weight.shape[1])
        sizes = [n for s in slides for n in (s.length, s.stride, s.pad)]
        is_fixed = all(isinstance(n, int) for n in (*sizes, *shape[2:], *output.shape[2:]))
        return (
            self.is_channels_last
            and is_fixed
            and all(slide.dilation == 1 for slide in slides)
            and any(slide.overlap != 1 for slide in slides)
            and hint(product(slide.stride for slide in slides)) <= costs.MOST_PHASES
            and min(map(hint, channels)) >= costs.FEWEST_CHANNELS_LAST
            and hint(output.size) >= costs.FEWEST_PHASE_PIXELS * hint(self._members) ** 2
        )

    def _by_phases(self, output: Tensor, shape: Point, bias: Tensor | None) -> Tensor:
        """Pixels that lie whole strides apart meet the same taps. So each such *phase* of the image
        is a convolution with no stride, and the phases are then interleaved."""
        strides = [hint(slide.stride) for slide in self.slides]
        phases = {
            start: self._phase(output, shape, start, bias)
            for start in itertools.product(*map(range, strides))
        }

        def element(i: Point, start: tuple[int, ...] = ()) -> Expr:
            if (axis := len(start)) < len(strides):
                choices = [element(i, (*start, k)) for k in range(strides[axis])]
                for k in reversed(range(strides[axis] - 1)):
                    choices[k] = when([k - i[2 + axis] % strides[axis]], choices[k], choices[k + 1])
                return choices[0]
            untouched = const(0, output.dtype) if bias is None else bias[i[1]]
            if (phase := phases[start]) is None:
                return untouched
            at = [p // stride for p, stride in zip(i[2:], strides)]
            return when(inside(at, phase.shape[1:-1]), phase[(i[0], *at, i[1])], untouched)

        return self.build.map(shape, element)

    def _phase(
        self, output: Tensor, shape: Point, start: Point, bias: Tensor | None
    ) -> Tensor | None:
        """The pixels from `start` on, channels last. It may leave out some that meet no tap."""
        area, choices = [], []
        for slide, first, extent, count in zip(self.slides, start, shape[2:], output.shape[2:]):
            window, tap, _ = slide.covering(first, 0)
            choices.append(ceil_div(slide.length - tap, slide.stride))
            reach = count - window + choices[-1] - 1
            area.append(minimum(ceil_div(extent - first, slide.stride), reach))
        if min(map(hint, (*area, *choices))) < 1:
            return None

        def meeting(pixel: Point, choice: Point) -> tuple[Point, Point]:
            at = (slide.stride * p + first for slide, p, first in zip(self.slides, pixel, start))
            window, tap, _ = zip(*map(Slide.covering, self.slides, at, choice))
            return window, tap

        sums = self._biased(self._gathered(output, (*shape[:2], *area), choices, meeting), bias)
        return self.build.barrier(permuted(self.build, sums, [0, *range(2, len(shape)), 1]))

    def _added_windows(self, output: Tensor, shape: Point) -> Tensor:
        """A matmul computes every window, and these are added up."""
        rank, counts = len(self.slides), output.shape[2:]

        def term(group: Index, i: Point, r: Point) -> Expr:
            channel = group * self._members + r[0]
            value = widened(output[(i[0], channel, *i[-rank:])])
            return value * widened(self.weight[(channel, *i[1:-rank])])

        extents = (*shape[:2], *self.weight.shape[2:], *counts)
        windows = self._by_group(extents, 1, [self._members], term)
        if self._members != 1 and any(slide.stride != 1 for slide in self.slides):
            # Fused with the interleaving of its taps, the matmul would have tiles of two rows.
            windows = self.build.barrier(windows)
        return overlap_add(
            self.build, shape, self.slides, counts, lambda n, at, tap: windows[(*n, *tap, *at)]
        )

    def _pixel(
        self, image: Tensor, leading: Point, group: Index, window: Point, tap: Point
    ) -> Expr:
        """`leading` is the image's number and a channel within `group`. The padding is zero."""
        channel = group * self.weight.shape[1] + leading[1]
        at = list(map(Slide.position, self.slides, window, tap))
        padded = [k for k, slide in enumerate(self.slides) if slide.pad != 0]
        conditions = inside([at[k] for k in padded], [image.shape[2 + k] for k in padded])
        return when(conditions, widened(image[(leading[0], channel, *at)]), 0)

    def _by_group(
        self, shape: Point, axis: int, over: Shape, term: Callable[[Index, Point, Point], Expr]
    ) -> Tensor:
        """A sum whose `axis` is split by group. `term` gets the group, and a point within it."""
        if self.groups == 1:
            return total(self.build, shape, over, lambda i, r: term(0, i, r))
        split = (*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])
        sums = total(
            self.build, split, over, lambda i, r: term(i[axis], (*i[:axis], *i[axis + 1 :]), r)
        )
        return reshaped(self.build, sums, shape)
