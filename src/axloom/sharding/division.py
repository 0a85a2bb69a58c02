"""The ways in which one mesh dim can divide the work of one node, and a device's share of it.

Any loop may be cut, but for the row of a scan or a sort. A device then needs only a shard of each
operand that has an axis linked to that loop, and all of the others. So every division is correct,
and only costs differ.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from axloom.ir.axes import links_of, point_of
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    IndexValue,
    Lookup,
    Read,
    Tensor,
    When,
    const,
    select,
    walk,
)
from axloom.ir.graph import AlongRows, Annotate, Compute, Map, Reduce, Scan, Scatter
from axloom.ir.index import Index, Quotient, Var, hint, nested_atoms
from axloom.ir.rewrite import Rewriter
from axloom.sharding.mesh import Coordinates
from axloom.sharding.placement import PARTIAL, REPLICATED, Cut, Placement, Role, Shard, shape_of


@dataclass(frozen=True)
class Division:
    loops: Mapping[Var, Cut] = field(default_factory=dict)
    operands: Mapping[Tensor, Role] = field(default_factory=dict)
    """Operands that are not listed must be replicated."""
    result: Role = REPLICATED
    summands: tuple[Tensor, ...] = ()
    """Operands that add up over the devices: partial ones, or a table whose rows are cut."""
    folds: bool = False
    """Whether the devices' results must be combined at once, as only a sum can stay partial."""
    annotation: str = ""
    """The user's annotation that led to this division."""

    def role_of(self, operand: Tensor) -> Role:
        return self.operands.get(operand, REPLICATED)

    def because(self, annotation: str) -> Division:
        return replace(self, annotation=annotation)


UNDIVIDED = Division()
"""Every device computes the whole node."""


class Divisions(tuple[Division, ...]):
    """A node's division along each mesh dim."""

    @property
    def result(self) -> Placement:
        return Placement(division.result for division in self)

    def operand(self, tensor: Tensor) -> Placement:
        return Placement(division.role_of(tensor) for division in self)

    def are_compatible(self, node: Compute) -> bool:
        if sum(division is not UNDIVIDED for division in self) < 2:
            return True
        loops = Placement(Shard(node.loops.index(v), c) for d in self for v, c in d.loops.items())
        return all(p.is_possible for p in (loops, self.result, *map(self.operand, node.inputs)))


def by_loop(node: Compute, loop: Var, cut: Cut) -> Division | None:
    if isinstance(node, Scatter):
        return _scatter_by_loop(node, loop, cut)
    if isinstance(node, AlongRows) and loop not in node.batch:
        return None
    if loop in node.axes:
        return _division(node, {loop: cut}, Shard(node.axes.index(loop), cut))
    if isinstance(node, Reduce) and node.combiner is SUM:
        return _division(node, {loop: cut}, PARTIAL)
    return replace(_division(node, {loop: cut}, REPLICATED), folds=True)


def by_result(node: Compute, shard: Shard) -> Division | None:
    return by_loop(node, node.axes[shard.axis], shard.cut)


def by_operand(node: Compute, operand: Tensor, shard: Shard) -> Division | None:
    """The division that reads no more of `operand` than `shard`."""
    reads = node.reads_of[operand]
    if all(_is_looked_up(read.at, operand, shard) for read in reads):
        return by_summands(node, {operand: shard})
    linked = _linked_loop(reads[0].at, operand, shard)
    division = by_loop(node, *linked) if linked else None
    return division if division and division.role_of(operand) == shard else None


def by_summands(node: Compute, summands: Mapping[Tensor, Role]) -> Division | None:
    """If `node` is linear in `summands`, each device can use its own and get a partial result."""
    is_linear = _linear_part(node, summands) is not None
    return Division({}, summands, PARTIAL, tuple(summands)) if is_linear else None


def _scatter_by_loop(node: Scatter, loop: Var, cut: Cut) -> Division | None:
    """The loop that copies the base and the loop over the updates are cut together."""
    if loop in node.axes:
        shard = Shard(node.axes.index(loop), cut)
    elif found := _shard_read(node.at, node.result, {loop: cut}):
        shard = found
    else:
        return _division(node, {loop: cut}, PARTIAL) if node.combiner is SUM else None
    loops = {node.axes[shard.axis]: shard.cut}
    if linked := _linked_loop(node.at, node.result, shard):
        return _division(node, {**loops, linked[0]: linked[1]}, shard)
    can_skip_updates = node.combiner is SUM and _is_looked_up(node.at, node.result, shard)
    return _division(node, loops, shard) if can_skip_updates else None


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


def _linked_loop(at: Sequence[Index], tensor: Tensor, shard: Shard) -> tuple[Var, Cut] | None:
    for link in links_of(at, tensor.shape):
        if link.axis == shard.axis and _lies_in(shard.cut, link.axis_step, link.count):
            return link.loop, shard.cut.scaled(link.loop_step, link.axis_step)
    return None


def _lies_in(cut: Cut, step: int, count: int) -> bool:
    """Whether `position // step % count` alone decides which device holds a position."""
    return cut.falls_on(step) and step * count % cut.period == 0


def _is_looked_up(at: Sequence[Index], tensor: Tensor, shard: Shard) -> bool:
    return isinstance(at[shard.axis], Lookup) and shard.cut.period == shape_of(tensor)[shard.axis]


def _zero(dtype: DType) -> Expr:
    """The identity of addition. For floats that is -0.0, since 0.0 would turn -0.0 into 0.0."""
    return const(-0.0 if dtype.is_float else 0, dtype)


def _linear_part(node: Compute, summands: Collection[Tensor]) -> Compute | None:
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
    return replace(node, bodies=tuple(parts.get(b, _zero(b.dtype)) for b in node.bodies))


def _part_of(expr: Expr, parts: dict[Expr, Expr]) -> Expr | None:
    def part(operand: Expr) -> Expr:
        return parts.get(operand, _zero(operand.dtype))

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


def local_nodes(
    node: Compute, divisions: Divisions, device: Coordinates, operands: Mapping[Tensor, Tensor]
) -> list[Compute]:
    """A device's share of `node`: shorter loops, which read its parts of the `operands`.

    out[i] = x[i] * table[i % 4]          with `i` and `x` cut into blocks of 6
    out[j] = x[j] * table[(j + 6) % 4]    on device 1
    """
    shape = divisions.result.local_shape(shape_of(node.result), device)
    results = tuple(Tensor(result.name, shape, result.dtype) for result in node.results)
    cuts = [(loop, cut, at) for d, at in zip(divisions, device) for loop, cut in d.loops.items()]
    is_idle = any(cut.length(at) == 0 for _, cut, at in cuts)
    if 0 in shape or (is_idle and isinstance(node, Reduce)):  # The device has nothing to compute.
        dtypes = [result.dtype for result in results]
        values = node.combiner.start(dtypes) if isinstance(node, Reduce) else map(_zero, dtypes)
        axes = tuple(Var(axis.name, extent) for axis, extent in zip(node.axes, shape))
        return [Map((result,), axes, (v,), node.origins) for result, v in zip(results, values)]
    # Of the devices that share a partial result, only the first adds the terms that all have.
    for division in (division for division, at in zip(divisions, device) if at):
        if division.summands:
            part = _linear_part(node, division.summands)
            assert part is not None  # Dropping terms for an earlier mesh dim keeps it linear.
            node = part
        elif division.result is PARTIAL and isinstance(node, Scatter):
            node = replace(node, bodies=(_zero(node.result.dtype),))
    if isinstance(node, Annotate) or (is_idle and isinstance(node, Scatter)):
        node = Map(node.results, node.axes, node.bodies, node.origins)

    def local_read(expr: Expr) -> Expr:
        if not isinstance(expr, Read):
            return expr
        if 0 in (local := operands[expr.tensor]).shape:
            return _zero(local.dtype)
        at, is_here = _local_point(expr.at, expr.tensor, divisions.operand(expr.tensor), device)
        return _only_if(is_here, local[at])

    node = node.rewritten(Rewriter(replace=local_read))
    if isinstance(node, Scatter):
        at, is_here = _local_point(node.at, node.result, divisions.result, device)
        node = replace(node, at=at, value=_only_if(is_here, node.value))
    loops = {loop: loop for loop in node.loops}
    for loop, cut, coordinate in sorted(cuts, key=lambda each: -each[1].period):
        if loop in loops:
            node, loops[loop] = _shortened(node, loops[loop], cut, coordinate)
    return [replace(node, results=results)]


def _local_point(
    at: Sequence[Index], tensor: Tensor, placement: Placement, device: Coordinates
) -> tuple[tuple[Index, ...], list[Expr]]:
    """A position within the device's shard, and the conditions under which it lies there."""
    point, extents, conditions = list(at), list(shape_of(tensor)), []
    for shard, coordinate in placement.shards(device):
        axis, cut = shard.axis, shard.cut
        if isinstance(point[axis], Lookup):
            row, rows = IndexValue(point[axis]) - cut.start(coordinate), cut.length(coordinate)
            conditions.append((row >= 0) & (row < rows))
            point[axis] = Lookup(select(conditions[-1], row, 0), rows)
        else:
            point[axis] = cut.to_local(point[axis], coordinate, extents[axis])
        extents[axis] = cut.local_extent(extents[axis], coordinate)
    return tuple(point), conditions


def _only_if(conditions: Sequence[Expr], value: Expr) -> Expr:
    for condition in conditions:
        value = select(condition, value, _zero(value.dtype))
    return value


def _shortened(node: Compute, loop: Var, cut: Cut, coordinate: int) -> tuple[Compute, Var]:
    extent = hint(loop.extent)
    short = Var(loop.name, cut.local_extent(extent, coordinate))
    (position,) = point_of([short])
    bindings: dict[Any, Index] = {loop: cut.to_global(position, coordinate, extent)}
    if cut.period < extent:
        # Rewrite quotients by multiples of the period here. The index algebra cannot simplify them.
        for index in (index for expr in walk(node.expressions) for index in expr.indices):
            for atom in nested_atoms(index):
                if isinstance(atom, Quotient) and atom.numerator is loop:
                    periods, rest = divmod(hint(atom.divisor), cut.period)
                    if not rest and isinstance(atom.divisor, int):
                        bindings[atom] = position // (periods * cut.length(coordinate))
    loops = tuple(short if each is loop else each for each in node.loops)
    return node.rewritten_over(loops, Rewriter(bindings)), short
