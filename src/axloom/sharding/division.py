"""The ways in which one mesh dim can divide the work of one node.

Any loop but a scan's may be cut. An operand that the loop is linked to is then needed only in part,
and any other is needed whole, so every division is right and they differ only in cost.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from axloom.ir.axes import links_of
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Const, Expr, Lookup, Read, Tensor, When, const, walk
from axloom.ir.graph import Compute, Map, Reduce, Scan, Scatter
from axloom.ir.index import Index, Var
from axloom.sharding.placement import (
    PARTIAL,
    REPLICATED,
    Cut,
    Placement,
    Role,
    Shard,
    is_possible,
    shape_of,
)


@dataclass(frozen=True)
class Division:
    loops: Mapping[Var, Cut] = field(default_factory=dict)
    operands: Mapping[Tensor, Role] = field(default_factory=dict)
    """Those that are not listed must be replicated."""
    result: Role = REPLICATED
    summands: tuple[Tensor, ...] = ()
    """Operands that add up over the devices: partial ones, or a table whose rows are cut."""
    folds: bool = False
    """Whether the devices' results must be folded at once, as they are no sums."""
    annotation: str = ""
    """The one that it goes back to."""

    def role_of(self, operand: Tensor) -> Role:
        return self.operands.get(operand, REPLICATED)

    def because(self, annotation: str) -> Division:
        return replace(self, annotation=annotation)


UNDIVIDED = Division()
"""Every device does all of it."""


def operand_placement(divisions: Sequence[Division], operand: Tensor) -> Placement:
    return tuple(division.role_of(operand) for division in divisions)


def result_placement(divisions: Sequence[Division]) -> Placement:
    return tuple(division.result for division in divisions)


def are_compatible(node: Compute, divisions: Sequence[Division]) -> bool:
    active = [division for division in divisions if division is not UNDIVIDED]
    if len(active) < 2:
        return True
    loops = (Shard(node.loops.index(v), cut) for d in active for v, cut in d.loops.items())
    placements = [operand_placement(active, tensor) for tensor in node.inputs]
    return all(map(is_possible, (loops, result_placement(active), *placements)))


def by_loop(node: Compute, loop: Var, cut: Cut) -> Division | None:
    if isinstance(node, Scatter):
        return _scatter_by_loop(node, loop, cut)
    if loop in node.axes:
        if isinstance(node, Scan) and loop is node.axes[node.dim]:
            return None
        return _division(node, {loop: cut}, Shard(node.axes.index(loop), cut))
    assert isinstance(node, Reduce)
    if node.combiner is SUM:
        return _division(node, {loop: cut}, PARTIAL)
    return replace(_division(node, {loop: cut}, REPLICATED), folds=True)


def by_result(node: Compute, shard: Shard) -> Division | None:
    return by_loop(node, node.axes[shard.axis], shard.cut)


def by_operand(node: Compute, operand: Tensor, shard: Shard) -> Division | None:
    """The division that reads no more of `operand` than `shard`."""
    reads = node.reads_of[operand]
    if all(_is_looked_up(read.at, operand, shard) for read in reads):
        if linear_part(node, [operand]) is None:
            return None
        return Division({}, {operand: shard}, PARTIAL, (operand,))
    linked = _loop_behind(reads[0].at, operand, shard)
    division = by_loop(node, *linked) if linked else None
    return division if division and division.role_of(operand) == shard else None


def carrying(node: Compute, partials: Sequence[Tensor]) -> Division | None:
    if linear_part(node, partials) is None:
        return None
    return Division({}, dict.fromkeys(partials, PARTIAL), PARTIAL, tuple(partials))


def _scatter_by_loop(node: Scatter, loop: Var, cut: Cut) -> Division | None:
    """The loop that copies the base and the loop over the updates are cut together."""
    if loop in node.axes:
        shard = Shard(node.axes.index(loop), cut)
    elif found := _shard_read(node.at, node.result, {loop: cut}):
        shard = found
    else:
        return _division(node, {loop: cut}, PARTIAL) if node.combiner is SUM else None
    loops = {node.axes[shard.axis]: shard.cut}
    if linked := _loop_behind(node.at, node.result, shard):
        return _division(node, {**loops, linked[0]: linked[1]}, shard)
    skips_others = node.combiner is SUM and _is_looked_up(node.at, node.result, shard)
    return _division(node, loops, shard) if skips_others else None


def _division(node: Compute, loops: Mapping[Var, Cut], result: Role) -> Division:
    operands: dict[Tensor, Role] = {}
    for tensor, reads in node.reads_of.items():
        shards = {_shard_read(read.at, tensor, loops) for read in reads}
        if len(shards) == 1 and (shard := shards.pop()):
            operands[tensor] = shard
    return Division(loops, operands, result)


def _shard_read(at: Sequence[Index], tensor: Tensor, loops: Mapping[Var, Cut]) -> Shard | None:
    for link in links_of(at, tensor.shape):
        cut = loops.get(link.loop)
        if cut and _lies_in(cut, link.loop_step, link.count):
            return Shard(link.axis, cut.scaled(link.axis_step, link.loop_step))
    return None


def _loop_behind(at: Iterable[Index], tensor: Tensor, shard: Shard) -> tuple[Var, Cut] | None:
    for link in links_of(tuple(at), tensor.shape):
        if link.axis == shard.axis and _lies_in(shard.cut, link.axis_step, link.count):
            return link.loop, shard.cut.scaled(link.loop_step, link.axis_step)
    return None


def _lies_in(cut: Cut, step: int, count: int) -> bool:
    """Whether `position // step % count` alone decides who holds a position."""
    return cut.falls_on(step) and step * count % cut.period == 0


def _is_looked_up(at: Sequence[Index], tensor: Tensor, shard: Shard) -> bool:
    return isinstance(at[shard.axis], Lookup) and shard.cut.period == shape_of(tensor)[shard.axis]


# Which nodes commute with a sum over devices.
#
#     out = 2 * p + q + bias        p and q partial     =>     out is partial,
#                                                              if one device alone adds `bias`
#
# Only steps that keep NaN and infinity as they are count as linear. So a factor must be a finite
# constant: `(a + b) * inf` is no `a * inf + b * inf`. A cast may only widen a float.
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
