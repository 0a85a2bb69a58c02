"""One device's share of a node: shorter loops, over its shards of the operands.

out[i] = x[i] * table[i % 4]        `i` cut in blocks of 6, and `x` with it
out[j] = x[j] * table[(j + 6) % 4]  on device 1
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from axloom.ir.axes import point_of
from axloom.ir.expr import Expr, IndexValue, Lookup, Read, Tensor, select, walk
from axloom.ir.graph import Annotate, Compute, Map, Reduce, Scatter
from axloom.ir.index import Index, Quotient, Var, hint, nested_atoms
from axloom.ir.rewrite import Rewriter
from axloom.sharding.division import Division, operand_placement, result_placement
from axloom.sharding.linearity import linear_part, nothing
from axloom.sharding.mesh import Coordinates
from axloom.sharding.placement import (
    PARTIAL,
    Cut,
    Placement,
    Shard,
    local_shape,
    shape_of,
    shards_of,
)


def local_nodes(
    node: Compute,
    divisions: Sequence[Division],
    device: Coordinates,
    operands: Mapping[Tensor, Tensor],
) -> list[Compute]:
    """Their results stand for those of `node`. `operands` has the device's part of each input."""
    made = result_placement(divisions)
    shape = local_shape(shape_of(node.result), made, device)
    results = tuple(Tensor(result.name, shape, result.dtype) for result in node.results)
    cuts = [(loop, cut, at) for d, at in zip(divisions, device) for loop, cut in d.loops.items()]
    is_idle = any(cut.length(at) == 0 for _, cut, at in cuts)
    if 0 in shape or (is_idle and isinstance(node, Reduce)):
        return _constants(node, results)
    node = _adding_once(node, divisions, device)
    if isinstance(node, Annotate) or (is_idle and isinstance(node, Scatter)):
        node = Map(node.results, node.axes, node.bodies, node.origins)

    def local_read(expr: Expr) -> Expr:
        if not isinstance(expr, Read):
            return expr
        local, placement = operands[expr.tensor], operand_placement(divisions, expr.tensor)
        if 0 in local.shape:
            return nothing(local.dtype)
        at, is_here = _local_point(expr.at, expr.tensor, placement, device)
        return _only_if(is_here, local[at])

    node = node.rewritten(Rewriter(replace=local_read))
    if isinstance(node, Scatter):
        at, is_here = _local_point(node.at, node.result, made, device)
        node = replace(node, at=at, value=_only_if(is_here, node.value))
    loops = {loop: loop for loop in node.loops}
    for loop, cut, coordinate in sorted(cuts, key=lambda each: -each[1].period):
        if loop in loops:
            node, loops[loop] = _shortened(node, loops[loop], cut, coordinate)
    return [replace(node, results=results)]


def _constants(node: Compute, results: Sequence[Tensor]) -> list[Compute]:
    """Where a device has no element to compute, or nothing to fold."""
    dtypes = [result.dtype for result in results]
    values = node.combiner.start(dtypes) if isinstance(node, Reduce) else map(nothing, dtypes)
    axes = tuple(Var(axis.name, extent) for axis, extent in zip(node.axes, results[0].shape))
    return [Map((result,), axes, (v,), node.origins) for result, v in zip(results, values)]


def _adding_once(node: Compute, divisions: Sequence[Division], device: Coordinates) -> Compute:
    """Of the devices that share a partial result, the first adds what all of them have."""
    for division, coordinate in zip(divisions, device):
        if coordinate and division.summands:
            part = linear_part(node, division.summands)
            # An earlier mesh dim's linear part can only have fewer terms.
            assert part is not None
            node = part
        elif coordinate and division.result is PARTIAL and isinstance(node, Scatter):
            node = replace(node, bodies=(nothing(node.result.dtype),))
    return node


def _local_point(
    at: Sequence[Index], tensor: Tensor, placement: Placement, device: Coordinates
) -> tuple[tuple[Index, ...], list[Expr]]:
    """A position within the device's shard, and the conditions under which it lies there."""
    point, extents, conditions = list(at), list(shape_of(tensor)), []
    for shard, coordinate in shards_of(placement, device):
        axis, cut = shard.axis, shard.cut
        if isinstance(point[axis], Lookup):
            point[axis], is_here = _looked_up_here(point[axis], shard, coordinate)
            conditions.append(is_here)
        else:
            point[axis] = cut.to_local(point[axis], coordinate, extents[axis])
        extents[axis] = cut.local_extent(extents[axis], coordinate)
    return tuple(point), conditions


def _looked_up_here(index: Index, shard: Shard, coordinate: int) -> tuple[Index, Expr]:
    row, rows = IndexValue(index) - shard.cut.start(coordinate), shard.cut.length(coordinate)
    is_here = (row >= 0) & (row < rows)
    return Lookup(select(is_here, row, 0), rows), is_here


def _only_if(conditions: Sequence[Expr], value: Expr) -> Expr:
    for condition in conditions:
        value = select(condition, value, nothing(value.dtype))
    return value


def _shortened(node: Compute, loop: Var, cut: Cut, coordinate: int) -> tuple[Compute, Var]:
    extent = hint(loop.extent)
    short = Var(loop.name, cut.local_extent(extent, coordinate))
    (position,) = point_of([short])
    bindings: dict[Any, Index] = {loop: cut.to_global(position, coordinate, extent)}
    if cut.period < extent:
        # The factors outside the cut, which the index algebra would not find again by itself.
        for index in (index for expr in walk(node.expressions) for index in expr.indices):
            for atom in nested_atoms(index):
                if isinstance(atom, Quotient) and atom.numerator is loop:
                    laps, rest = divmod(hint(atom.divisor), cut.period)
                    if not rest and isinstance(atom.divisor, int):
                        bindings[atom] = position // (laps * cut.length(coordinate))
    loops = tuple(short if each is loop else each for each in node.loops)
    return node.rewritten_over(loops, Rewriter(bindings)), short
