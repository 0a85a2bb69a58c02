"""Maps that only move elements, for every front end."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, when
from axloom.ir.index import Index, dense_strides, dot, hint, product, unflatten

Item = TypeVar("Item")

_MOST_PARTS = 64


def replaced(items: Sequence[Item], position: int, item: Item) -> tuple[Item, ...]:
    """Leaves an empty sequence empty, so that 0-d tensors need no case of their own."""
    return tuple(item if k == position else old for k, old in enumerate(items))


def inside(at: Sequence[Index], shape: Shape) -> list[Index]:
    """The conditions, for `when`, under which `at` lies in `shape`."""
    return [side for index, extent in zip(at, shape) for side in (index, extent - 1 - index)]


def reshaped(build: GraphBuilder, x: Tensor, shape: Shape) -> Tensor:
    if x.shape == tuple(shape):
        return x
    runs = list(_matching_runs(x.shape, shape))
    if any(len(old) > 1 and len(new) > 1 for old, new in runs):
        # Merged and then split, so that each step links the outermost axes of a run.
        merged = [product(x.shape[k] for k in old) for old, _ in runs]
        if 0 not in merged and merged == [product(shape[k] for k in new) for _, new in runs]:
            return reshaped(build, reshaped(build, x, merged), shape)

    def element(i: Point) -> Expr:
        at: list[Index] = [0] * len(x.shape)
        for old, new in runs:
            flat = dot([i[k] for k in new], dense_strides(shape[k] for k in new))
            for axis, index in zip(old, unflatten(flat, (x.shape[k] for k in old))):
                at[axis] = index
        return x[tuple(at)]

    return build.map(shape, element)


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes with equal products, so that untouched axes keep bare indices."""
    shapes = old, new
    waiting = [[k for k, extent in enumerate(shape) if extent != 1] for shape in shapes]
    runs: tuple[list[int], list[int]] = [], []
    while waiting[0] and waiting[1]:
        sizes = [product(shape[k] for k in run) for shape, run in zip(shapes, runs)]
        if runs[0] and sizes[0] == sizes[1]:
            yield runs
            runs = [], []
        if runs[0]:
            side = int(hint(sizes[1]) < hint(sizes[0]))
            runs[side].append(waiting[side].pop(0))
        else:
            runs = [waiting[0].pop(0)], [waiting[1].pop(0)]
    yield runs[0] + waiting[0], runs[1] + waiting[1]


def permuted(build: GraphBuilder, x: Tensor, order: Sequence[int]) -> Tensor:
    """Axis `k` of the result is axis `order[k]` of `x`."""
    places = [order.index(axis) for axis in range(len(order))]
    return build.map([x.shape[k] for k in order], lambda i: x[tuple(i[k] for k in places)])


def rolled(build: GraphBuilder, x: Tensor, shift: Index, axis: int) -> Tensor:
    """`shift` lies from 0 to the axis's extent."""

    def element(i: Point) -> Expr:
        source = i[axis] - shift
        wrapped = replaced(i, axis, source + x.shape[axis])
        return when([source], x[replaced(i, axis, source)], x[wrapped])

    return build.map(x.shape, element)


def parts_of(build: GraphBuilder, x: Tensor, axis: int, lengths: Shape) -> tuple[Tensor, ...]:
    """`x` split along `axis`, as one operator."""

    def part(start: Index, length: Index) -> Tensor:
        shape = replaced(x.shape, axis, length)
        return build.map(shape, lambda i: x[replaced(i, axis, start + i[axis])])

    starts = itertools.accumulate(lengths, initial=0)
    return build.composite("split", lambda: list(map(part, starts, lengths)), axis)


def few_enough(
    build: GraphBuilder, parts: Sequence[Tensor], axis: int, dtype: DType
) -> Sequence[Tensor]:
    """`parts`, joined in groups in memory while they are too many for one loop nest."""

    def group(members: Sequence[Tensor]) -> Tensor:
        shape = replaced(members[0].shape, axis, sum(member.shape[axis] for member in members))
        return build.pin(build.map(shape, lambda i: joined(members, axis, i, dtype)))

    while len(parts) > _MOST_PARTS:
        parts = [group(parts[n : n + _MOST_PARTS]) for n in range(0, len(parts), _MOST_PARTS)]
    return parts


def joined(parts: Sequence[Tensor], axis: int, at: Point, dtype: DType) -> Expr:
    """The element at `at` of `parts`, none of them empty, laid end to end along `axis`."""
    if len(parts) == 1:
        return parts[0][at].to(dtype)
    left, right = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    border = sum(part.shape[axis] for part in left)
    beyond = replaced(at, axis, at[axis] - border)
    sides = joined(left, axis, at, dtype), joined(right, axis, beyond, dtype)
    return when([border - 1 - at[axis]], *sides)
