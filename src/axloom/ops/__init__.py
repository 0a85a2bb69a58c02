"""Tensor operations as index expressions, free of any framework.

An operation takes a `GraphBuilder` and IR tensors, works out the shape of its result, and adds
nodes. Axes may be negative. 16-bit floats are computed in float32 and rounded once, at the end.
Type promotion, memory layout and the wording of errors are left to the front ends.

This module has the checks by which an operation declines its arguments.
"""

from __future__ import annotations

from axloom.ir.builder import GraphBuilder, Shape
from axloom.ir.expr import Tensor


class Unsupported(Exception):
    """These arguments have no native form, so the framework runs the call. The message says why."""


class LibraryCall(Unsupported):
    """Declines an operation because a library is faster. `strict` allows this kind of call."""


def require(holds: object, reason: str) -> None:
    if not holds:
        raise Unsupported(reason)


def require_shape(build: GraphBuilder, shape: Shape, wanted: Shape) -> None:
    same = len(shape) == len(wanted) and all(map(build.same_size, shape, wanted))
    require(same, f"the shape {tuple(shape)} may not be {tuple(wanted)}")


def require_broadcast(build: GraphBuilder, shape: Shape, wanted: Shape) -> None:
    trailing = wanted[max(len(wanted) - len(shape), 0) :]
    require_shape(build, shape, [1 if n == 1 else m for n, m in zip(shape, trailing)])


def require_one_dtype(*tensors: Tensor | None) -> None:
    require(len({t.dtype for t in tensors if t}) == 1, "its operands differ in dtype")


def axis_of(axis: int, rank: int) -> int:
    """`axis`, counted from the front. A 0-d tensor accepts the axes 0 and -1."""
    rank = max(rank, 1)
    require(isinstance(axis, int) and -rank <= axis < rank, f"there is no axis {axis}")
    return axis % rank
