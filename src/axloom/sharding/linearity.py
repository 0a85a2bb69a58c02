"""The part of a node that is linear in some operands, which may therefore be partial sums."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, When, const, walk
from axloom.ir.graph import Compute, Map, Reduce, Scan


def additive_identity(dtype: DType) -> Expr:
    """The identity of addition. For floats that is -0.0, since 0.0 would turn -0.0 into 0.0."""
    return const(-0.0 if dtype.is_float else 0, dtype)


def linear_part(node: Compute, summands: Collection[Tensor]) -> Compute | None:
    """`node` without the terms that read none of `summands`, or None if it is not linear in them.

        out = 2 * p + q + bias     =>     out = 2 * p + q          for the summands p and q

    Only steps that preserve NaN and infinity count as linear. So a factor must be a finite
    constant, as `(a + b) * inf` differs from `a * inf + b * inf`, and a cast must widen a float.
    """
    sums = isinstance(node, Map) or (isinstance(node, Reduce | Scan) and node.combiner is SUM)
    if not sums or any(tensor.dtype is DType.BOOL for tensor in summands):
        return None
    parts: dict[Expr, Expr] = {}
    for expr in walk(node.bodies):
        is_summand = isinstance(expr, Read) and expr.tensor in summands
        if is_summand or any(child in parts for child in expr.children):
            if (part := _part_of(expr, parts)) is None:
                return None
            parts[expr] = part
    return replace(
        node, bodies=tuple(parts.get(b, additive_identity(b.dtype)) for b in node.bodies)
    )


def _part_of(expr: Expr, parts: dict[Expr, Expr]) -> Expr | None:
    def part(operand: Expr) -> Expr:
        return parts.get(operand, additive_identity(operand.dtype))

    if any(child in parts for child in expr.children[: len(expr.children) - len(expr.operands)]):
        return None  # A summand is used as an index.
    match expr:
        case Read():
            return expr
        case When(conditions, then, otherwise):
            return When(conditions, part(then), part(otherwise))
        case Call("add" | "sub" | "neg" as op, args, dtype):
            return Call(op, tuple(map(part, args)), dtype)
        case Call("select", (condition, then, otherwise), dtype) if condition not in parts:
            return Call("select", (condition, part(then), part(otherwise)), dtype)
        case Call("checking", (value, *checks), dtype):
            return Call("checking", (part(value), *checks), dtype)
        case Call("cast", (value,), dtype) if value.dtype.is_float and dtype.is_float:
            return part(value).to(dtype) if dtype.itemsize > value.dtype.itemsize else None
        case Call("mul", (value, Const(factor) as scale) | (Const(factor) as scale, value)):
            return part(value) * scale if math.isfinite(factor) else None
        case Call("div", (value, Const(factor) as scale)) if math.isfinite(factor) and factor:
            return part(value) / scale
    return None
