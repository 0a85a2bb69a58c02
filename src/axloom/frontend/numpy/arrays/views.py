"""NumPy's views, and the memory that they share.

The graph has no mutation. So a view reads by mapping its base, and writes by making a new base. A
view that the function returns is *replayed*: made again, by NumPy, of the real array.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from axloom.frontend.numpy.guards import GuardedSizes
from axloom.frontend.numpy.trace import Trace
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.expr import Tensor
from axloom.ir.graph import Origin
from axloom.ir.index import Index, dense_strides, hint, product
from axloom.ops import Unsupported, require
from axloom.ops.rearranging import Span, diagonal, expand, permuted, reshaped, subscript, windows


class View:
    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        """The contents of `base` after `value` is assigned to the view."""
        raise Unsupported("it writes through a broadcast view")

    def replay(self, trace: Trace, base: str) -> str:
        """Code that makes this view of the NumPy array `base`."""
        raise NotImplementedError


AxisKey: TypeAlias = "Span | Index | None"
"""The index for one axis: a slice or a position. None inserts an axis."""


@dataclass(frozen=True)
class Slice(View):
    entries: tuple[AxisKey, ...]

    @property
    def shape(self) -> Point:
        return subscript(self.entries).shape

    def strides(self, base: Shape) -> Point:
        strides: list[Index] = []
        old = iter(base)
        for entry in self.entries:
            stride = 0 if entry is None else next(old)
            if entry is None or isinstance(entry, Span):
                strides.append(stride * (entry.step if entry else 1))
        return tuple(strides)

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return subscript(self.entries).read(build, base)

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return subscript(self.entries).write(build, base, value)

    def replay(self, trace: Trace, base: str) -> str:
        code = trace.sizes.code

        def text(entry: AxisKey) -> str:
            if not isinstance(entry, Span):
                return "None" if entry is None else code(entry)
            if entry.length == 0:
                return "0:0"
            last = code(entry.start + entry.step * (entry.length - 1))
            stop = f"{last} + 1" if hint(entry.step) > 0 else f"{last} - 1 if {last} else None"
            return f"{code(entry.start)}:{stop}:{entry.step}"

        return f"{base}[{''.join(f'{text(entry)}, ' for entry in self.entries)}...]"


@dataclass(frozen=True)
class Transpose(View):
    order: tuple[int, ...]

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return permuted(build, base, self.order)

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return permuted(build, value, [self.order.index(axis) for axis in range(len(self.order))])

    def replay(self, trace: Trace, base: str) -> str:
        return f"{base}.transpose({self.order})"


@dataclass(frozen=True)
class Reshape(View):
    shape: Point

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return reshaped(build, base, self.shape)

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return reshaped(build, value, base.shape)

    def replay(self, trace: Trace, base: str) -> str:
        return f"{base}.reshape({trace.sizes.tuple_code(self.shape)})"


@dataclass(frozen=True)
class Broadcast(View):
    shape: Point

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return expand(build, base, self.shape)

    def replay(self, trace: Trace, base: str) -> str:
        shape = trace.sizes.tuple_code(self.shape)
        return f"{trace.guards.constant(np.broadcast_to)}({base}, {shape})"


@dataclass(frozen=True)
class Diagonal(View):
    """The diagonal of the last two axes, which have the same extent."""

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return diagonal(base.shape).read(build, base, base.shape[:-1])

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return diagonal(base.shape).write(build, base, value)

    def replay(self, trace: Trace, base: str) -> str:
        return f"{base}.diagonal(0, -2, -1)"


@dataclass(frozen=True)
class Windows(View):
    """Every run of `length` elements along `axis`, as a new last axis."""

    axis: int
    length: Index
    shape: Point

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return windows(base.shape, self.axis, self.length).read(build, base, self.shape)

    def replay(self, trace: Trace, base: str) -> str:
        function = trace.guards.constant(np.lib.stride_tricks.sliding_window_view)
        return f"{function}({base}, {trace.sizes.code(self.length)}, {self.axis})"


@dataclass(frozen=True)
class Annotated(View):
    """`axloom.shard`: the same elements, placed on a mesh."""

    mesh_dims: tuple[str | None, ...]
    origin: Origin

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        """A view is read when it is used, so the builder's origin is a later line by then."""
        current, build.origin = build.origin, self.origin
        annotated, build.origin = build.annotate(base, self.mesh_dims), current
        return annotated

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return value

    def replay(self, trace: Trace, base: str) -> str:
        return base


@dataclass(eq=False)
class ArrayMemory:
    tensor: Tensor
    strides: Point
    is_layout_certain: bool = True
    """False where NumPy might have chosen other strides."""
    caller: str | None = None
    """If this is one of the caller's arrays, the variable of the guard code that holds it."""
    label: str = "a constant"
    """Where the caller's array was found."""
    is_snapshot: bool = False
    """Whether this is a copy of a real array, which a write would therefore not reach."""
    twins: list[ArrayMemory] = field(default_factory=list)
    """Memories that may or may not be views of this one, depending on an uncertain layout."""
    is_spoiled: bool = False
    """Whether one of `twins` has been written, so that these contents are unknown."""
    is_written: bool = False

    def read(self, build: GraphBuilder, views: Sequence[View]) -> list[Tensor]:
        """The contents, followed by the result of applying each view in turn."""
        tensors = [self.tensor]
        for view in views:
            tensors.append(view.read(build, tensors[-1]))
        return tensors

    def write(self, build: GraphBuilder, views: tuple[View, ...], value: Tensor) -> None:
        require(not self.is_snapshot, "it writes to an array that is not traced")
        whole = value
        for view, base in zip(views[::-1], self.read(build, views[:-1])[::-1]):
            whole = view.write(build, base, whole)
        self.tensor, self.is_written = whole, True
        for twin in self.twins:
            twin.is_spoiled |= twin is not self

    def entangle(self, copy: ArrayMemory) -> None:
        self.twins = copy.twins = self.twins or [self]
        self.twins.append(copy)


def strides_in_order(shape: Shape, order: Sequence[int]) -> Point:
    """Dense strides, where `order` lists the axes from the outermost to the innermost."""
    strides = dict(zip(order, dense_strides(shape[axis] for axis in order)))
    return tuple(strides[axis] for axis in range(len(shape)))


def common_order(rank: int, operands: Sequence[tuple[Shape, Shape]]) -> list[int]:
    """NumPy's order "K" for operands given as (shape, strides): their axes from the outermost to
    the innermost. Where the operands disagree, C order wins."""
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


def is_contiguous(sizes: GuardedSizes, shape: Shape, strides: Shape) -> bool:
    wanted = zip(shape, strides, dense_strides(shape))
    return 0 in shape or all(n == 1 or sizes.equal(stride, dense) for n, stride, dense in wanted)


def reshaped_strides(sizes: GuardedSizes, shape: Shape, strides: Shape, new: Shape) -> Point | None:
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
