"""Sums, extremes and their positions, means, variances and norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import (
    MAX,
    MAX_IGNORING_NAN,
    MIN,
    SUM,
    Combiner,
    estimated_mean,
    squared_deviations,
)
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, index_value, select
from axloom.ir.index import Index, dense_strides, dot, product
from axloom.ops import axis_of
from axloom.ops.elementwise import isinf
from axloom.ops.scalars import ElementAt, Scalar, constant_power, scalar, widened


def fold(
    build: GraphBuilder,
    shape: Shape,
    over: Shape,
    combiner: Combiner,
    element: Callable[[Point, Point], Sequence[Expr]],
) -> tuple[Tensor, ...]:
    """`build.reduce`, but plain maps where there is at most one element to reduce."""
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
    """Reductions of a shape over `axes`. A *row* is the elements that reduce to one value.

    The methods return *statistics*: unrounded tensors with one element a row, and so with the kept
    axes only. `result` gives a statistic its final dtype and shape.
    """

    def __init__(self, build: GraphBuilder, shape: Shape, axes: Iterable[int]) -> None:
        self.build, self.shape = build, tuple(shape)
        chosen = {axis_of(axis, len(shape)) for axis in axes}
        self.reduced = [k for k in range(len(shape)) if k in chosen]
        self.kept = [k for k in range(len(shape)) if k not in chosen]
        self.outer = tuple(shape[k] for k in self.kept)
        self.inner = tuple(shape[k] for k in self.reduced)
        self.length: Index = product(self.inner)

    def point(self, row: Point, within: Point) -> Point:
        at = dict(zip((*self.kept, *self.reduced), (*row, *within)))
        return tuple(at[k] for k in range(len(self.shape)))

    def row(self, at: Point) -> Point:
        """The row of a point of the whole shape, or of a result with or without `keepdims`."""
        return tuple(at[k] for k in self.kept) if len(at) == len(self.shape) else at

    def result(self, statistic: Tensor, dtype: DType, keepdims: bool = False) -> Tensor:
        """With `keepdims`, the reduced axes stay, with the extent 1."""
        shape = self.point(self.outer, (1,) * len(self.inner)) if keepdims else self.outer
        if (statistic.shape, statistic.dtype) == (shape, dtype):
            return statistic
        return self.build.map(shape, lambda i: statistic[self.row(i)].to(dtype))

    def fold(self, combiner: Combiner, element: ElementAt) -> Tensor:
        def state(i: Point, r: Point) -> list[Expr]:
            return [element(self.point(i, r))]

        return fold(self.build, self.outer, self.inner, combiner, state)[0]

    def each(self, statistic: Tensor, function: Callable[[Expr], Expr]) -> Tensor:
        """A function of a statistic, as a map of its own so that it is computed once a row."""
        return self.build.map(self.outer, lambda i: function(statistic[i]))

    def arg_extreme(self, combiner: Combiner, x: Tensor) -> list[Tensor]:
        """Each row's extreme under ARGMAX or ARGMIN, and its row-major position in the row.

        Positions are as wide as the values where they fit, since one mask then picks from both.
        """
        most = int(DType.INT32.highest) - 1
        fits = x.dtype.itemsize < 8 and self.build.at_most(self.length, most)

        def state(i: Point, r: Point) -> list[Expr]:
            position = index_value(dot(r, dense_strides(self.inner)))
            return [widened(x[self.point(i, r)]), position.to(DType.INT32 if fits else DType.INT64)]

        return list(fold(self.build, self.outer, self.inner, combiner, state))

    def extreme_of_numbers(self, combiner: Combiner, x: Tensor) -> Tensor:
        """Each row's extreme under MAX or MIN, which is NaN only if the whole row is. Only in such
        a row are the greatest of `x` and of `-x` both left at -inf."""

        def terms(i: Point, r: Point) -> list[Expr]:
            value = widened(x[self.point(i, r)])
            return [value, -value]

        def extreme(i: Point) -> Expr:
            has_numbers = (most[i] > -math.inf) | (negated[i] > -math.inf)
            return select(has_numbers, most[i] if combiner is MAX else -negated[i], math.nan)

        most, negated = fold(self.build, self.outer, self.inner, MAX_IGNORING_NAN, terms)
        return self.build.map(self.outer, extreme)

    def mean(self, element: ElementAt) -> Tensor:
        sums = self.fold(SUM, element)
        return self.each(sums, lambda value: value / scalar(self.length, value.dtype))

    def moments(
        self, x: Tensor, correction: Scalar = 0, variance_dtype: DType | None = None
    ) -> tuple[Tensor, Tensor]:
        """The mean and the variance, in two passes so that nothing cancels.

        The squared deviations are divided by the row's length less `correction`.
        """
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

    def norm(self, order: float, element: ElementAt) -> Tensor:
        """The p-norm. That of order 0 counts the elements that are not zero."""
        if math.isinf(order):
            return self.fold(MAX if order > 0 else MIN, lambda at: abs(element(at)))

        def term(at: Point) -> Expr:
            value = element(at)
            if order == 0:
                return value.ne(0).to(value.dtype)
            return constant_power(value if order == 2 else abs(value), order)

        sums = self.fold(SUM, term)
        return self.each(sums, lambda value: constant_power(value, 1 / order)) if order else sums

    def logsumexp(self, element: ElementAt) -> Tensor:
        peak = self.fold(MAX, element)
        shift = self.each(peak, lambda value: select(isinf(value), 0, value))
        sums = self.fold(SUM, lambda at: call("exp", element(at) - shift[self.row(at)]))
        return self.build.map(self.outer, lambda i: call("log", sums[i]) + shift[i])
