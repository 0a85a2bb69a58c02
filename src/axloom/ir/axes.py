"""The axis analysis: which axis of which tensor is tied to which loop.

In `scores[b, i, j] = sum over k of q[b, i, k] * key[b, j + 1, k]`, the three axes of `q` are
tied to `b`, `i` and `k`; the middle axis of `key` is tied to nothing. Two operations can share
a loop exactly where it is tied, since one iteration then touches one slice of the tensor.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeGuard

from axloom.ir.combiners import SUM
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, lookups_in, walk
from axloom.ir.graph import Compute, Reduce
from axloom.ir.index import Index, Var, dot, is_within, variables_of


def ties(node: Compute, tensor: Tensor) -> dict[int, Var]:
    """For each axis of `tensor` that every read in `node` spans with one bare loop, that loop."""
    first, *others = (read.at for read in node.reads_of[tensor])
    return {
        axis: index
        for axis, index in enumerate(first)
        if isinstance(index, Var)
        and index.extent == tensor.shape[axis]
        and all(other[axis] is index for other in others)
    }


@lru_cache(maxsize=1 << 10)
def offset(read: Read) -> Index:
    """The element's distance from the start of its tensor."""
    return dot(read.at, read.tensor.layout)


def point_of(axes: Iterable[Var]) -> tuple[Index, ...]:
    """`axes` as indices, with 0 for those of extent 1."""
    return tuple(0 if axis.extent == 1 else axis for axis in axes)


def real_axes(axes: tuple[Var, ...]) -> tuple[Var, ...]:
    """Without those of extent 1, which no expression mentions."""
    return tuple(axis for axis in axes if axis.extent != 1)


@dataclass(frozen=True)
class Factor:
    value: Expr
    axes: tuple[Var, ...]
    """The result's axes that only this factor depends on: along them the other is reused."""


def is_sum_of_products(node: object) -> TypeGuard[Reduce]:
    if not isinstance(node, Reduce) or node.combiner is not SUM or len(node.bodies) != 1:
        return False
    (body,) = node.bodies
    return isinstance(body, Call) and body.op == "mul" and body.dtype.is_float


def contraction_factors(node: Compute) -> tuple[Factor, Factor] | None:
    """The two sides of a floating-point sum of products, such as a matmul or a convolution."""
    if not is_sum_of_products(node):
        return None
    sides = node.bodies[0].operands
    left, right = (
        Factor(own, tuple(a for a in node.axes if a in own.variables - other.variables))
        for own, other in (sides, sides[::-1])
    )
    reduced = set(real_axes(node.inner_axes))
    both_reduce = reduced <= left.value.variables and reduced <= right.value.variables
    return (left, right) if left.axes and right.axes and both_reduce else None


def is_window(index: Index, node: Compute) -> bool:
    """Whether it moves both with the result's position and with the terms, as `i + k` does."""
    variables = variables_of(index)
    return not variables.isdisjoint(node.axes) and not variables.isdisjoint(node.inner_axes)


def is_unguarded(read: Read) -> bool:
    """Whether `read` is in bounds at every point, so that it may be done ahead of time."""
    return all(map(is_within, read.at, read.tensor.shape)) and not read.children


def can_raise(node: Compute) -> bool:
    return may_raise(node.expressions)


def may_raise(roots: Iterable[Expr]) -> bool:
    return any(any(lookups_in(expr.indices)) or may_divide_by_zero(expr) for expr in walk(roots))


def may_divide_by_zero(expr: Expr) -> bool:
    match expr:
        case Call("quotient" | "remainder", (_, divisor), dtype) if dtype.is_integer:
            return not (isinstance(divisor, Const) and divisor.value != 0)
    return False
