"""Which nodes commute with a sum over devices.

    out = 2 * p + q + bias        p and q partial     =>     out is partial,
                                                             if one device alone adds `bias`

Only steps that keep NaN and infinity as they are count as linear. So a factor must be a finite
constant: `(a + b) * inf` is no `a * inf + b * inf`. A cast may only widen a float.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Read, Tensor, When, const, walk
from axloom.ir.graph import Compute, Map, Reduce, Scan


class _NotLinear(Exception):
    pass


def nothing(dtype: DType) -> Expr:
    """What changes no sum, not even that of a negative zero."""
    return const(-0.0 if dtype.is_float else 0, dtype)


def linear_part(node: Compute, summands: Collection[Tensor]) -> Compute | None:
    """`node` without the terms that read none of `summands`. None if it is not linear in them."""
    sums = isinstance(node, Map) or (isinstance(node, Reduce | Scan) and node.combiner is SUM)
    if not sums or any(tensor.dtype is DType.BOOL for tensor in summands):
        return None
    parts: dict[Expr, Expr] = {}
    try:
        for expr in walk(node.bodies):
            is_summand = isinstance(expr, Read) and expr.tensor in summands
            if is_summand or any(child in parts for child in expr.children):
                parts[expr] = _part_of(expr, parts)
    except _NotLinear:
        return None
    return replace(node, bodies=tuple(parts.get(b, nothing(b.dtype)) for b in node.bodies))


def _part_of(expr: Expr, parts: dict[Expr, Expr]) -> Expr:
    def part(operand: Expr) -> Expr:
        return parts.get(operand, nothing(operand.dtype))

    if any(child in parts for child in expr.children[: len(expr.children) - len(expr.operands)]):
        raise _NotLinear  # It is an index.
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
        case Call("cast", (value,), dtype) if _widens(value.dtype, dtype):
            return part(value).to(dtype)
        case Call("mul", (value, Const(factor) as scale) | (Const(factor) as scale, value)):
            if math.isfinite(factor):
                return part(value) * scale
        case Call("div", (value, Const(factor) as scale)) if math.isfinite(factor) and factor:
            return part(value) / scale
    raise _NotLinear


def _widens(source: DType, target: DType) -> bool:
    return source.is_float and target.is_float and target.itemsize > source.itemsize
