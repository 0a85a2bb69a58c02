"""Views: how each reads from its base, writes into it, and is made of a real array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from axloom.frontend.numpy.recording.failures import Unsupported
from axloom.frontend.numpy.recording.trace import Trace
from axloom.frontend.rearranging import permuted, reshaped
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.expr import Expr, Tensor
from axloom.ir.graph import Origin
from axloom.ir.index import Index


class View:
    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        raise NotImplementedError

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        """`base`, once the view has been given `value`."""
        raise Unsupported("it writes through a broadcast view")

    def replay(self, trace: Trace, base: str) -> str:
        """Code that makes this view of the NumPy array `base`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Span:
    start: Index
    count: Index
    step: int = 1


Entry: TypeAlias = "Span | Index | None"
"""What becomes of one axis: a slice of it or one position. None adds an axis."""


@dataclass(frozen=True)
class Slice(View):
    entries: tuple[Entry, ...]

    @property
    def shape(self) -> Point:
        kept = (e for e in self.entries if e is None or isinstance(e, Span))
        return tuple(1 if entry is None else entry.count for entry in kept)

    def strides(self, base: Shape) -> Point:
        strides: list[Index] = []
        old = iter(base)
        for entry in self.entries:
            stride = 0 if entry is None else next(old)
            if entry is None or isinstance(entry, Span):
                strides.append(stride * (entry.step if entry else 1))
        return tuple(strides)

    def source(self, i: Point) -> Point:
        at: list[Index] = []
        own = iter(i)
        for entry in self.entries:
            if entry is None:
                next(own)
            else:
                at.append(
                    entry.start + entry.step * next(own) if isinstance(entry, Span) else entry
                )
        return tuple(at)

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return build.map(self.shape, lambda i: base[self.source(i)])

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return build.write(base, self.shape, lambda u: (self.source(u), value[u]))

    def replay(self, trace: Trace, base: str) -> str:
        code = trace.sizes.code

        def text(entry: Entry) -> str:
            if not isinstance(entry, Span):
                return "None" if entry is None else code(entry)
            if entry.count == 0:
                return "0:0"
            last = entry.start + entry.step * (entry.count - 1)
            stop = (
                f"{code(last)} + 1"
                if entry.step > 0
                else f"{code(last)} - 1 if {code(last)} else None"
            )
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
        return f"{base}.reshape({_tuple_code(trace, self.shape)})"


@dataclass(frozen=True)
class Broadcast(View):
    shape: Point

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return build.map(self.shape, stretched(base))

    def replay(self, trace: Trace, base: str) -> str:
        return f"{trace.guards.constant(np.broadcast_to)}({base}, {_tuple_code(trace, self.shape)})"


@dataclass(frozen=True)
class Diagonal(View):
    """Of the last two axes, which are equally long."""

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        return build.map(base.shape[:-1], lambda i: base[(*i, i[-1])])

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return build.write(base, value.shape, lambda u: ((*u, u[-1]), value[u]))

    def replay(self, trace: Trace, base: str) -> str:
        return f"{base}.diagonal(0, -2, -1)"


@dataclass(frozen=True)
class Windows(View):
    """Every run of `length` elements along `axis`, as a new last axis."""

    axis: int
    length: Index
    shape: Point

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        def element(i: Point) -> Expr:
            return base[tuple(at + i[-1] * int(k == self.axis) for k, at in enumerate(i[:-1]))]

        return build.map(self.shape, element)

    def replay(self, trace: Trace, base: str) -> str:
        windows = trace.guards.constant(np.lib.stride_tricks.sliding_window_view)
        return f"{windows}({base}, {trace.sizes.code(self.length)}, {self.axis})"


def stretched(tensor: Tensor) -> Callable[[Point], Expr]:
    """The element of `tensor` at a point of a shape that it broadcasts to."""
    shape = tensor.shape
    return lambda at: tensor[
        tuple(0 if n == 1 else i for i, n in zip(at[len(at) - len(shape) :], shape))
    ]


def _tuple_code(trace: Trace, indices: Sequence[Index]) -> str:
    return f"({''.join(f'{trace.sizes.code(index)}, ' for index in indices)})"


@dataclass(frozen=True)
class Annotated(View):
    """`axloom.shard`: the same elements, placed on a mesh."""

    mesh_dims: tuple[str | None, ...]
    origin: Origin

    def read(self, build: GraphBuilder, base: Tensor) -> Tensor:
        """Views are read late, so the builder is by then at another line."""
        current, build.origin = build.origin, self.origin
        annotated, build.origin = build.annotate(base, self.mesh_dims), current
        return annotated

    def write(self, build: GraphBuilder, base: Tensor, value: Tensor) -> Tensor:
        return value

    def replay(self, trace: Trace, base: str) -> str:
        return base
