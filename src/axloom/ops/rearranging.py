"""Views of one tensor: reshapes, transposes, broadcasts, slices and the like.

Each is a map that only changes indices, so `simplify` folds it into whatever reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, gather, index_value, lookup
from axloom.ir.index import (
    Index,
    dense_strides,
    dot,
    hint,
    is_within,
    maximum,
    minimum,
    product,
    unflatten,
)
from axloom.ops import axis_of, require

Item = TypeVar("Item")


def replaced(items: Sequence[Item], position: int, item: Item) -> tuple[Item, ...]:
    """Leaves an empty sequence empty, so that 0-d tensors need no case of their own."""
    return tuple(item if k == position else old for k, old in enumerate(items))


def inside(at: Sequence[Index], shape: Shape) -> list[Index]:
    """The conditions, for `when`, under which `at` lies in `shape`."""
    return [side for index, extent in zip(at, shape) for side in (index, extent - 1 - index)]


def with_dtype(build: GraphBuilder, x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else build.map(x.shape, lambda i: x[i].to(dtype))


def filled(build: GraphBuilder, shape: Shape, dtype: DType, value: float = 0) -> Tensor:
    return build.map(shape, lambda _: const(value, dtype))


def broadcast(x: Tensor, at: Point, shape: Shape | None = None) -> Expr:
    """The element at `at` of `x` broadcast to `shape`.

    `shape` is needed only if a symbolic extent of `x` may be guarded to be 1.
    """

    def stretched(index: Index, extent: Index, target: Index) -> Index:
        if extent == 1:
            return 0
        # The minimum is right whether the guards make the extent 1 or equal to the target.
        return minimum(index, extent - 1) if extent != target and hint(extent) == 1 else index

    skipped = len(at) - len(x.shape)
    return x[tuple(map(stretched, at[skipped:], x.shape, shape[skipped:] if shape else x.shape))]


def broadcast_shape(shapes: Sequence[Shape]) -> Point:
    """The shape that `shapes` broadcast to. The caller checks that they do."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes))
    return tuple(next((extent for extent in column if extent != 1), 1) for column in columns)


def expand(build: GraphBuilder, x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == tuple(shape) else build.map(shape, lambda i: broadcast(x, i, shape))


def reshaped(build: GraphBuilder, x: Tensor, shape: Shape) -> Tensor:
    if x.shape == tuple(shape):
        return x
    runs = list(_matching_runs(x.shape, shape))
    if any(len(old) > 1 and len(new) > 1 for old, new in runs):
        # Merge first and split afterwards, so that sharding can link the outermost axes of a run.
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


def flip(build: GraphBuilder, x: Tensor, axes: Iterable[int]) -> Tensor:
    flipped = {axis_of(axis, len(x.shape)) for axis in axes}
    spans = [Span(n - 1, n, -1) if k in flipped else Span(0, n) for k, n in enumerate(x.shape)]
    return subscript(spans).read(build, x)


def repeat(build: GraphBuilder, x: Tensor, copies: Shape, each_element: bool = False) -> Tensor:
    """Repeat each axis `copies` times: as a whole (abab), or element by element (aabb)."""
    extents = (1,) * (len(copies) - len(x.shape)) + x.shape
    pairs = zip(extents, copies) if each_element else zip(copies, extents)
    own = 0 if each_element else 1
    spread = build.map([n for pair in pairs for n in pair], lambda i: broadcast(x, i[own::2]))
    return reshaped(build, spread, [extent * count for extent, count in zip(extents, copies)])


class Selection(NamedTuple):
    """Some elements of a tensor, arranged in `shape`. One selection serves to read and to write."""

    shape: Point
    source: Callable[[Point], Point]
    """From a point of `shape`, the position of that element in the tensor."""

    def read(self, build: GraphBuilder, x: Tensor, shape: Shape | None = None) -> Tensor:
        """A front end whose guards give the selection's shape a simpler form passes that."""
        return build.map(shape or self.shape, lambda i: gather(x, self.source(i)))

    def write(self, build: GraphBuilder, x: Tensor, part: Tensor) -> Tensor:
        """`x` with `part` in a slice or on a diagonal. Other selections need `indexing.scatter`."""
        return build.write(x, part.shape, lambda u: (self.source(u), part[u].to(x.dtype)))


class Span(NamedTuple):
    """`length` positions along an axis. The front end has clamped them to lie inside it."""

    start: Index
    length: Index
    step: Index = 1


def subscript(entries: Sequence[Span | Index | None]) -> Selection:
    """A span or one position for each axis, as in `x[1:9:2, 3, None]`. None adds an axis."""
    kept = [entry for entry in entries if isinstance(entry, Span | None)]

    def source(i: Point) -> Point:
        own = (at for at, entry in zip(i, kept) if entry)
        given = (entry for entry in entries if entry is not None)
        return tuple(e.start + e.step * next(own) if isinstance(e, Span) else e for e in given)

    return Selection(tuple(entry.length if entry else 1 for entry in kept), source)


def along(shape: Shape, axis: int, entry: Span | Index) -> Selection:
    """A span or one position of `axis`, and the whole of the other axes."""
    whole: list[Span | Index] = [Span(0, extent) for extent in shape]
    return subscript(replaced(whole, axis_of(axis, len(shape)), entry))


def diagonal(shape: Shape, offset: Index = 0, rows: int = -2, columns: int = -1) -> Selection:
    """The diagonal `offset` above the main one of two axes. It becomes the last axis."""
    rank = len(shape)
    starts = {axis_of(rows, rank): maximum(-offset, 0), axis_of(columns, rank): maximum(offset, 0)}
    length = maximum(minimum(*(shape[axis] - start for axis, start in starts.items())), 0)

    def source(i: Point) -> Point:
        others = iter(i)
        return tuple(starts[k] + i[-1] if k in starts else next(others) for k in range(rank))

    return Selection((*(n for k, n in enumerate(shape) if k not in starts), length), source)


def windows(shape: Shape, axis: int, length: Index, step: Index = 1) -> Selection:
    """Runs of `length` elements, `step` apart along `axis`. A run becomes the last axis."""
    axis = axis_of(axis, len(shape))
    counts = [(n - length) // step + 1 if k == axis else n for k, n in enumerate(shape)]
    return Selection((*counts, length), lambda i: replaced(i[:-1], axis, i[axis] * step + i[-1]))


def strided_window(
    build: GraphBuilder, x: Tensor, own_strides: Shape, shape: Shape, strides: Shape, offset: Index
) -> Tensor:
    """Strided reads of the memory that `x` fills when it is laid out with `own_strides`."""
    if 0 in shape:
        return filled(build, shape, x.dtype)
    memory = reshaped(build, permuted(build, x, _memory_order(x, own_strides)), [x.size])
    return build.map(shape, lambda i: gather(memory, _address(offset + dot(i, strides), x.size)))


def with_strided_window(
    build: GraphBuilder, x: Tensor, own_strides: Shape, part: Tensor, strides: Shape, offset: Index
) -> Tensor:
    """`x`, with `part` written where `strided_window` reads."""
    if 0 in part.shape:
        return x
    order = _memory_order(x, own_strides)
    ordered = permuted(build, x, order)
    box = _as_box(x.size, part.shape, strides, offset)
    shape, place = box or ((x.size,), lambda u: _address(offset + dot(u, strides), x.size))
    written = (build.write if box else build.scatter)(
        reshaped(build, ordered, shape), part.shape, lambda u: (place(u), part[u].to(x.dtype))
    )
    places = [order.index(axis) for axis in range(len(order))]
    return permuted(build, reshaped(build, written, ordered.shape), places)


def _as_box(
    size: Index, window: Shape, strides: Shape, offset: Index
) -> tuple[Point, Callable[[Point], Point]] | None:
    """A shape for the memory in which the window is a slice, and where that puts each element.

    Threads and vectors can write a slice, whereas a scatter takes one element at a time.
    """
    if not all(isinstance(n, int) for n in (size, offset, *window, *strides)):
        return None
    axes = sorted((k for k, n in enumerate(window) if n != 1), key=lambda k: -hint(strides[k]))
    steps = [hint(size), *(hint(strides[k]) for k in axes), 1]
    if min(steps) < 1 or not is_within(offset, size) or any(a % b for a, b in pairwise(steps)):
        return None
    shape = tuple(outer // inner for outer, inner in pairwise(steps))
    start = unflatten(offset, shape)
    if any(hint(first + window[k]) > extent for k, first, extent in zip(axes, start, shape)):
        return None
    return shape, lambda u: (*(first + u[k] for k, first in zip(axes, start)), start[-1])


def _memory_order(x: Tensor, own_strides: Shape) -> list[int]:
    """The axes of `x`, outermost first. Declines unless `x` fills its memory without gaps."""
    order = sorted(range(len(x.shape)), key=lambda k: -hint(own_strides[k]))
    steps = zip(order, dense_strides(x.shape[k] for k in order))
    dense = all(x.shape[k] == 1 or own_strides[k] == step for k, step in steps)
    require(dense and x.size != 0, "it may reach outside its argument")
    return order


def _address(at: Index, size: Index) -> Point:
    """`at` as a point of a vector. It is checked at run time, unless proved to be inside."""
    return (at if is_within(at, size) else lookup(index_value(at), size),)
