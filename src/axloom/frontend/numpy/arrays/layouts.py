"""The strides that NumPy's arrays would have. They decide whether a reshape is a view."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.frontend.numpy.recording.sizes import Sizes
from axloom.ir.builder import Point, Shape
from axloom.ir.index import Index, dense_strides, hint, product


def strides_in_order(shape: Shape, order: Sequence[int]) -> Point:
    """Dense strides, where `order` lists the axes from the outermost to the innermost."""
    strides = dict(zip(order, dense_strides(shape[axis] for axis in order)))
    return tuple(strides[axis] for axis in range(len(shape)))


def common_order(rank: int, operands: Sequence[tuple[Shape, Shape]]) -> list[int]:
    """The order "K" for operands given as (shape, strides). Where they disagree, "C" wins."""
    steps = [
        [0] * (rank - len(shape)) + [abs(hint(s)) * (n != 1) for n, s in zip(shape, strides)]
        for shape, strides in operands
    ]
    inner_first: list[int] = []
    for axis in reversed(range(rank)):
        place = len(inner_first)
        for position in reversed(range(place)):
            other = inner_first[position]
            votes = [step[axis] < step[other] for step in steps if step[axis] and step[other]]
            if not all(votes):
                break
            if votes:
                place = position
        inner_first.insert(place, axis)
    return inner_first[::-1]


def is_row_major(shape: Shape, strides: Shape) -> bool:
    """Whether the axes are in C order, with or without gaps."""
    steps = [abs(hint(stride)) for extent, stride in zip(shape, strides) if extent != 1]
    return 0 not in steps and steps == sorted(steps, reverse=True)


def is_contiguous(sizes: Sizes, shape: Shape, strides: Shape) -> bool:
    wanted = zip(shape, strides, dense_strides(shape))
    return 0 in shape or all(n == 1 or sizes.equal(stride, dense) for n, stride, dense in wanted)


def reshaped_strides(sizes: Sizes, shape: Shape, strides: Shape, new: Shape) -> Point | None:
    """The strides of the view that a reshape gives, or None if it copies."""
    if 0 in shape:
        return dense_strides(new)
    old = [(extent, stride) for extent, stride in zip(shape, strides) if extent != 1]
    result: list[Index] = []
    span: Index = 1
    unit: Index = 1
    run: list[Index] = []
    for extent in reversed(new):
        if extent != 1 and sizes.equal(product(run), span):
            (span, unit), run = old.pop(), []
        result.append(unit * product(run))
        run.append(extent)
        while not sizes.at_most(product(run), span):
            outer, stride = old.pop()
            if not sizes.equal(stride, unit * span):
                return None
            span *= outer
    return tuple(result[::-1])
