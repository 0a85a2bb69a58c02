"""The pieces that reductions and normalisations are made of."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TypeAlias

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import SUM, Combiner, estimated_mean, squared_deviations
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call
from axloom.ir.index import Index, product
from axloom.ops.scalars import Scalar, scalar, widened

Element: TypeAlias = Callable[[Point], Expr]


def fold(
    build: GraphBuilder,
    shape: Shape,
    over: Shape,
    combiner: Combiner,
    element: Callable[[Point, Point], Sequence[Expr]],
) -> tuple[Tensor, ...]:
    """`build.reduce`, or maps where there is one element to fold or none."""
    if product(over) not in (0, 1):
        return build.reduce(shape, over, combiner, element)

    def state(i: Point) -> Sequence[Expr]:
        only = element(i, (0,) * len(over))
        return combiner.start([value.dtype for value in only]) if 0 in over else only

    def part(number: int) -> Tensor:
        return build.map(shape, lambda i: state(i)[number])

    return tuple(map(part, range(len(state((0,) * len(shape))))))


def total(
    build: GraphBuilder, shape: Shape, over: Shape, term: Callable[[Point, Point], Expr]
) -> Tensor:
    return fold(build, shape, over, SUM, lambda i, r: [term(i, r)])[0]


class Rows:
    """A shape whose axes are parted into those that are reduced, a row, and those that are kept.

    Statistics have the kept axes only.
    """

    def __init__(self, build: GraphBuilder, shape: Shape, axes: Container[int]) -> None:
        self.build, self.shape = build, tuple(shape)
        self.reduced = [k for k in range(len(shape)) if k in axes]
        self.kept = [k for k in range(len(shape)) if k not in axes]
        self.outer = tuple(shape[k] for k in self.kept)
        self.inner = tuple(shape[k] for k in self.reduced)

    @property
    def length(self) -> Index:
        return product(self.inner)

    def point(self, row: Point, within: Point) -> Point:
        at = dict(zip((*self.kept, *self.reduced), (*row, *within)))
        return tuple(at[k] for k in range(len(self.shape)))

    def row(self, at: Point) -> Point:
        """The row of a point of the whole shape, or of a result with or without `keepdim`."""
        return tuple(at[k] for k in self.kept) if len(at) == len(self.shape) else at

    def fold(self, combiner: Combiner, element: Element) -> Tensor:
        def state(i: Point, r: Point) -> list[Expr]:
            return [element(self.point(i, r))]

        return fold(self.build, self.outer, self.inner, combiner, state)[0]

    def each(self, statistic: Tensor, function: Callable[[Expr], Expr]) -> Tensor:
        """A function of a statistic, as a map of its own so that it is computed once a row."""
        return self.build.map(self.outer, lambda i: function(statistic[i]))

    def mean(self, element: Element) -> Tensor:
        sums = self.fold(SUM, element)
        return self.each(sums, lambda value: value / scalar(self.length, value.dtype))

    def moments(
        self, x: Tensor, correction: Scalar = 0, variance_dtype: DType | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean and the variance, in two passes so that nothing cancels."""
        sums = self.fold(SUM, lambda at: widened(x[at]))
        dtype = variance_dtype or sums.dtype
        length = scalar(self.length, dtype)
        estimate = self.each(
            sums, lambda total: estimated_mean(total, scalar(self.length, sums.dtype), dtype)
        )

        def terms(i: Point, r: Point) -> list[Expr]:
            distance = widened(x[self.point(i, r)]).to(dtype) - estimate[i]
            return [distance * distance, distance]

        squares, drift = fold(self.build, self.outer, self.inner, SUM, terms)
        offset = self.each(drift, lambda value: value * (1 / length))
        count = length
        if isinstance(self.length, int) and isinstance(correction, int | float):
            count = scalar(max(self.length - correction, 0), dtype)
        elif correction != 0:
            count = call("max", count - scalar(correction, dtype), 0)
        mean = self.build.map(self.outer, lambda i: (estimate[i] + offset[i]).to(sums.dtype))
        return mean, self.build.map(
            self.outer, lambda i: squared_deviations(squares[i], drift[i], offset[i]) / count
        )
