"""Operations that choose each element by its position: joining, splitting, padding, triangles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.index import Index, maximum, minimum
from axloom.ops import axis_of, require_shape
from axloom.ops.rearranging import Selection, Span, along, inside, replaced


def concatenate(build: GraphBuilder, parts: Sequence[Tensor], axis: int, dtype: DType) -> Tensor:
    """Empty parts are ignored. The others must agree in every extent but that of `axis`."""
    parts = [part for part in parts if 0 not in part.shape] or parts
    axis, most = axis_of(axis, len(parts[0].shape)), costs.MOST_CONCATENATED_PARTS

    def element(members: Sequence[Tensor], at: Point) -> Expr:
        """Finds the part that holds `at` by binary search."""
        if len(members) == 1:
            return members[0][at].to(dtype)
        left, right = members[: len(members) // 2], members[len(members) // 2 :]
        border = sum(part.shape[axis] for part in left)
        beyond = replaced(at, axis, at[axis] - border)
        return when([border - 1 - at[axis]], element(left, at), element(right, beyond))

    def join(members: Sequence[Tensor]) -> Tensor:
        shape = replaced(members[0].shape, axis, sum(part.shape[axis] for part in members))
        return build.map(shape, lambda i: const(0, dtype) if 0 in shape else element(members, i))

    while len(parts) > most:
        parts = [build.pin(join(parts[n : n + most])) for n in range(0, len(parts), most)]
    return join(parts)


def stack(build: GraphBuilder, parts: Sequence[Tensor], axis: int, dtype: DType) -> Tensor:
    """Join parts of one shape along a new `axis`."""
    shape = parts[0].shape
    axis = axis_of(axis, len(shape) + 1)
    for part in parts:
        require_shape(build, part.shape, shape)

    def widened(part: Tensor) -> Tensor:
        return build.map(
            (*shape[:axis], 1, *shape[axis:]), lambda i: part[i[:axis] + i[axis + 1 :]]
        )

    return concatenate(build, list(map(widened, parts)), axis, dtype)


def split(build: GraphBuilder, x: Tensor, axis: int, lengths: Shape) -> tuple[Tensor, ...]:
    """The parts form one composite node, so that sharding treats them as one operator."""
    spans = map(Span, itertools.accumulate(lengths, initial=0), lengths)
    parts = [along(x.shape, axis, span) for span in spans]
    axis = axis_of(axis, len(x.shape))
    return build.composite("split", lambda: [part.read(build, x) for part in parts], axis)


def roll(build: GraphBuilder, x: Tensor, shift: Index, axis: int) -> Tensor:
    """`shift` lies from 0 to the axis's extent."""

    def element(i: Point) -> Expr:
        source = i[axis] - shift
        wrapped = replaced(i, axis, source + x.shape[axis])
        return when([source], x[replaced(i, axis, source)], x[wrapped])

    axis = axis_of(axis, len(x.shape))
    return build.map(x.shape, element)


def triangle(build: GraphBuilder, x: Tensor, offset: Index, lower: bool) -> Tensor:
    """Zeros on one side of the diagonal `offset` above the main one of the last two axes."""
    side = 1 if lower else -1
    return build.map(x.shape, lambda i: when([(i[-2] + offset - i[-1]) * side], x[i], 0))


def padding(shape: Shape, amounts: Sequence[Shape], mode: str = "constant") -> Selection:
    """Where each element of a padded tensor comes from. For "constant", that may be outside.

    `amounts` has a (before, after) for each axis, and a negative one crops. The mode "edge" repeats
    the outermost element, and "reflect" mirrors about it, by less than the axis's extent.
    """

    def source(index: Index, amount: Shape, extent: Index) -> Index:
        index -= amount[0]
        if mode == "constant" or not any(amount):
            return index
        if mode == "reflect":
            index = maximum(index, -index)
            index = minimum(index, 2 * (extent - 1) - index)
        return maximum(minimum(index, extent - 1), 0)

    padded = tuple(extent + sum(amount) for extent, amount in zip(shape, amounts))
    return Selection(padded, lambda i: tuple(map(source, i, amounts, shape)))


def pad(build: GraphBuilder, x: Tensor, amounts: Sequence[Shape], fill: Expr | str) -> Tensor:
    """`fill` is a value, or a mode of `padding`."""
    shape, source = padding(x.shape, amounts, fill if isinstance(fill, str) else "constant")

    def element(i: Point) -> Expr:
        at = source(i)
        if isinstance(fill, Expr):
            return fill if 0 in x.shape else when(inside(at, x.shape), x[at], fill)
        # The middle of a row gets a plain index of its own, so that it is read in whole vectors.
        column = i[-1] - amounts[-1][0]
        return when(inside([column], x.shape[-1:]), x[(*at[:-1], column)], x[at])

    return build.map(shape, element)


def extend(
    build: GraphBuilder, x: Tensor, amounts: Sequence[Shape], mode: str, is_wide: bool = False
) -> Tensor:
    """Pad by NumPy's mode "edge", "wrap", "reflect" or "symmetric", with a branch for each margin.

    Every index is then affine, so stencils that read the result fuse; `pad` makes those twice as
    slow, but is faster before a convolution. `is_wide` says that a margin may exceed one copy.
    """
    shift = int(mode == "symmetric")

    def extended(x: Tensor, axis: int) -> Tensor:
        extent = x.shape[axis]
        period = (extent if mode == "wrap" else 2 * (extent - 1 + shift)) or 1

        def element(i: Point) -> Expr:
            def read(position: Index) -> Expr:
                return x[replaced(i, axis, position)]

            at = i[axis] - amounts[axis][0]
            if is_wide:
                phase = at % period
                left = right = when([extent - 1 - phase], read(phase), read(period - shift - phase))
            else:
                ends = {"edge": (0, extent - 1), "wrap": (at + extent, at - extent)}
                left, right = map(read, ends.get(mode, (-shift - at, period - shift - at)))
            return when([-1 - at], left, when([extent - 1 - at], read(at), right))

        return build.map(replaced(x.shape, axis, extent + sum(amounts[axis])), element)

    return functools.reduce(extended, [k for k, pair in enumerate(amounts) if any(pair)], x)
