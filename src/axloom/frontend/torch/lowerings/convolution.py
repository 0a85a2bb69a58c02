"""Convolution, its transpose and their gradients.

    output[n, o, i] = sum over c, k of image[n, c, position(i, k)] * weight[o, c, k]

Each of the three tensors has a sum over the other two. A transposed convolution is the sum for the
image, so its gradients are the other two.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from axloom.frontend.torch.lowerings.operands import per_axis, require_one_dtype, rows_of
from axloom.frontend.torch.lowerings.registry import Site, aten, lowers
from axloom.frontend.torch.lowerings.sliding import Slide, overlap_add, slides_of
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, hint, is_nonnegative, maximum
from axloom.ops import require
from axloom.ops.rearranging import inside, reshaped
from axloom.ops.reductions import total
from axloom.ops.scalars import widened


@dataclass(frozen=True)
class _Convolution:
    """The shapes of one convolution. Its sums are not yet rounded."""

    build: GraphBuilder
    image: Point
    weight: Point
    output: Point
    slides: Sequence[Slide]
    groups: Index

    @property
    def members(self) -> Index:
        """The output channels of one group."""
        return self.weight[0] // self.groups

    def outputs(self, image: Tensor, weight: Tensor) -> Tensor:
        def term(group: Index, i: Point, r: Point) -> Expr:
            pixel = self._pixel(image, i[0], group * self.weight[1] + r[0], i[2:], r[1:])
            return pixel * widened(weight[(group * self.members + i[1], *r)])

        return self._by_group(self.output, 1, self.weight[1:], term)

    def weights(self, image: Tensor, output: Tensor) -> Tensor:
        def term(group: Index, i: Point, r: Point) -> Expr:
            pixel = self._pixel(image, r[0], group * self.weight[1] + i[1], r[1:], i[2:])
            return pixel * widened(output[(r[0], group * self.members + i[0], *r[1:])])

        return self._by_group(self.weight, 0, (self.output[0], *self.output[2:]), term)

    def images(self, output: Tensor, weight: Tensor) -> Tensor:
        """A matmul gives every window, and those are added up. No zero is multiplied."""
        taps = len(self.slides)

        def term(group: Index, i: Point, r: Point) -> Expr:
            channel = group * self.members + r[0]
            value = widened(output[(i[0], channel, *i[-taps:])])
            return value * widened(weight[(channel, *i[1:-taps])])

        shape = (*self.image[:2], *self.weight[2:], *self.output[2:])
        windows = self._by_group(shape, 1, [self.members], term)
        if self.members != 1 and any(slide.step != 1 for slide in self.slides):
            # Fused with the interleaving of its taps, the matmul would have tiles of two rows.
            windows = self.build.barrier(windows)
        return overlap_add(
            self.build,
            self.image,
            self.slides,
            self.output[2:],
            lambda leading, window, tap: windows[(*leading, *tap, *window)],
        )

    def _pixel(self, image: Tensor, n: Index, channel: Index, window: Point, tap: Point) -> Expr:
        at = list(map(Slide.position, self.slides, window, tap))
        padded = [k for k, slide in enumerate(self.slides) if slide.pad != 0]
        conditions = inside([at[k] for k in padded], [self.image[2 + k] for k in padded])
        return when(conditions, widened(image[(n, channel, *at)]), 0)

    def _by_group(
        self, shape: Point, axis: int, over: Shape, term: Callable[[Index, Point, Point], Expr]
    ) -> Tensor:
        """A sum whose `term` gets the group apart, and along `axis` a position within that."""
        if self.groups == 1:
            return total(self.build, shape, over, lambda i, r: term(0, i, r))
        parted = (*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])
        sums = total(
            self.build, parted, over, lambda i, r: term(i[axis], (*i[:axis], *i[axis + 1 :]), r)
        )
        return reshaped(self.build, sums, shape)


def _checked(
    site: Site, image: Point, weight: Tensor, output: Point, slides: list[Slide], groups: Index
) -> _Convolution:
    require(len(image) == len(weight.shape), "its image has an odd shape")
    require(0 not in (*image[1:], *weight.shape, *output[1:]), "its image has an odd shape")
    require(weight.dtype is not DType.BOOL, "its argument is a bool")
    site.require_shape([image[1], output[1]], [weight.shape[1] * groups, weight.shape[0]])
    require(weight.shape[0] % groups == 0, "its channels may not divide into groups")
    return _Convolution(site.build, image, weight.shape, output, slides, groups)


def _rounded(site: Site, sums: Tensor, dtype: DType) -> Tensor:
    return sums if sums.dtype is dtype else site.build.map(sums.shape, lambda i: sums[i].to(dtype))


@lowers(aten.convolution)
def convolution(
    site: Site,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Index,
) -> Tensor:
    require_one_dtype(x, weight, bias)
    slides = slides_of(weight.shape[2:], stride, padding, dilation)
    if bias:
        site.require_shape(bias.shape, site.shape[1:2])
    if transposed:
        for extra, slide in zip(per_axis(output_padding, len(slides)), slides):
            fits = is_nonnegative(maximum(slide.step, slide.gap) - 1 - extra)
            require(fits and is_nonnegative(extra), "its output padding may be invalid")
        sums = _checked(site, site.shape, weight, x.shape, slides, groups).images(x, weight)
    else:
        sums = _checked(site, x.shape, weight, site.shape, slides, groups).outputs(x, weight)
    if bias:
        return site.result(lambda i: sums[i] + widened(bias[i[1]]))
    return _rounded(site, sums, site.dtype)


@lowers(aten.convolution_backward)
def convolution_backward(
    site: Site,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Shape | None,
    stride: Shape,
    padding: Shape,
    dilation: Shape,
    transposed: bool,
    output_padding: Shape,
    groups: Index,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """All three gradients. Those that nothing reads are never computed."""
    require_one_dtype(grad, x, weight)
    slides = slides_of(weight.shape[2:], stride, padding, dilation)
    image, output = (grad, x) if transposed else (x, grad)
    shapes = _checked(site, image.shape, weight, output.shape, slides, groups)
    counts = tuple(map(Slide.count, slides, image.shape[2:]))
    # Output padding can leave room for more windows than a transposed convolution has.
    fits = [hint(n) <= hint(most) for n, most in zip(output.shape[2:], counts)]
    require(all(fits) and hint(grad.shape[0]) == hint(x.shape[0]), "its gradient does not fit")
    of_x = shapes.outputs(grad, weight) if transposed else shapes.images(grad, weight)
    channels = rows_of(site.build, grad.shape, [0, *range(2, len(grad.shape))])
    of_bias = channels.fold(SUM, lambda at: widened(grad[at]))
    return [_rounded(site, s, x.dtype) for s in (of_x, shapes.weights(image, output), of_bias)]
