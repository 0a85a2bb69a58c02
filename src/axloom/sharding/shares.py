"""One device's share of a node: shorter loops, which read the device's parts of the operands.

out[i] = x[i] * table[i % 4]          with `i` and `x` cut into blocks of 6
out[j] = x[j] * table[(j + 6) % 4]    on device 1
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, cast

from axloom.ir.axes import point_of
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Expr,
    IndexValue,
    Lookup,
    Read,
    Tensor,
    When,
    index_value,
    select,
    walk,
    when,
)
from axloom.ir.graph import Annotate, Compute, Map, Reduce, Scatter
from axloom.ir.index import Index, Quotient, Var, hint, nested_atoms, variables_of
from axloom.ir.rewrite import Rewriter, substitute
from axloom.ops.experts import Grouped, tiled_share
from axloom.ops.rearranging import filled
from axloom.sharding.cuts import Cut, Halo, Routed, Segments, held_at
from axloom.sharding.division import UNDIVIDED, Division, Divisions
from axloom.sharding.halos import reach
from axloom.sharding.linearity import additive_identity, linear_part
from axloom.sharding.mesh import Coordinates
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard

Parts: TypeAlias = Mapping[tuple[Tensor, Placement], Tensor]
"""A device's part of each tensor of the whole graph, in each placement that it has."""


def keys_in(parts: Parts, route: Routed, device: Coordinates) -> dict[Tensor, Tensor]:
    """The device's copies of the tensors that route some rows."""
    whole = Placement(REPLICATED for _ in device)
    return {tensor: parts[tensor, whole] for tensor in route.tensors}


def local_nodes(
    node: Compute, divisions: Divisions, device: Coordinates, parts: Parts
) -> list[Compute]:
    """The last results of the nodes stand for those of `node`."""
    if isinstance(node, Grouped):
        return _tiled(node, divisions, device, parts)
    shape = divisions.result.local_shape(node.result.shape, device)
    results = tuple(Tensor(result.name, shape, result.dtype) for result in node.results)
    cuts = [(loop, cut, at) for d, at in zip(divisions, device) for loop, cut in d.loops.items()]
    is_idle = any(cut.length(at) == 0 for _, cut, at in cuts)
    if 0 in shape or (is_idle and isinstance(node, Reduce)):  # The device has nothing to compute.
        axes = tuple(Var(axis.name, extent) for axis, extent in zip(node.axes, shape))
        return [Map((result,), axes, (v,), node.origins) for result, v in zip(results, _idle(node))]
    # Of the devices that share a partial result, only the first adds the terms that all have.
    for division in (division for division, at in zip(divisions, device) if at):
        if division.summands:
            part = linear_part(node, division.summands)
            assert part is not None  # Dropping terms for an earlier mesh dim keeps it linear.
            node = part
        elif division.result is PARTIAL and isinstance(node, Scatter):
            node = replace(node, bodies=(additive_identity(node.result.dtype),))
    if isinstance(node, Annotate) or (is_idle and isinstance(node, Scatter)):
        node = Map(node.results, node.axes, node.bodies, node.origins)
    share = _Share(divisions, device, parts)
    node = node.rewritten(Rewriter(replace=share.localised))
    held, has_spare_copy = share.held_rows(), False
    if isinstance(node, Scatter):
        place = share.place(node.at, node.result, divisions.result)
        place.by_index += held
        if has_spare_copy := bool(place.by_value) and node.combiner is not SUM:
            is_here = functools.reduce(operator.and_, place.by_value)
            place.point.insert(0, Lookup(is_here.to(DType.INT64), 2))
        node = replace(node, at=tuple(place.point), value=place.guarding(node.value))
    elif held:
        node = replace(
            node, bodies=tuple(when(held, *each) for each in zip(node.bodies, _idle(node)))
        )
    loops = {loop: loop for loop in node.loops}
    for loop, cut, coordinate in sorted(cuts, key=lambda each: -hint(each[1].period)):
        if loop in loops and not isinstance(cut, Routed):
            extent = cut.local_extent(loops[loop].extent, coordinate)
            short = share.segmented[loop][1] if loop in share.segmented else Var(loop.name, extent)
            node, loops[loop] = _shortened(node, loops[loop], short, cut, coordinate), short
    return (
        _with_spare_copy(node, results[0]) if has_spare_copy else [replace(node, results=results)]
    )


def _idle(node: Compute) -> Sequence[Expr]:
    """The values of the iterations that are other devices'."""
    dtypes = [result.dtype for result in node.results]
    if isinstance(node, Reduce):
        return node.combiner.start(dtypes)
    return list(map(additive_identity, dtypes))


def _with_spare_copy(scatter: Compute, result: Tensor) -> list[Compute]:
    """A zero cannot stand in for an update that is another device's, so that goes to copy 0."""
    both, copies = Tensor(result.name, (2, *result.shape), result.dtype), Var("copy", 2)
    axes = tuple(Var(axis.name, axis.extent) for axis in scatter.axes)
    kept = Map((result,), axes, (both[(1, *point_of(axes))],), scatter.origins)
    return [replace(scatter, results=(both,), axes=(copies, *scatter.axes)), kept]


def _tiled(node: Grouped, divisions: Divisions, device: Coordinates, parts: Parts) -> list[Compute]:
    """The device's share of a grouped matmul, with the groups numbered among its own."""
    build, rows = GraphBuilder(), node.rows
    build.origin, matrices = node.origins[0], node.result if node.sums_rows else node.factors[1]
    placement = divisions.result if node.sums_rows else divisions.operand(matrices)
    count = placement.local_shape(matrices.shape, device)[0]
    cuts = [(shard.cut, at) for shard, at in placement.shards(device) if shard.axis == 0]
    first = sum(cut.start(at) for cut, at in cuts if isinstance(cut, Cut))
    factors = [parts[factor, divisions.operand(factor)] for factor in node.factors]
    if count == 0 or any(0 in factor.shape for factor in factors):
        filled(build, divisions.result.local_shape(node.result.shape, device), node.result.dtype)
        return cast("list[Compute]", build.added_since(0))
    # It counts from 1, since a row that is not held gets 0.
    number = node.numbers[point_of([rows])] + index_value(1 - first)
    numbering = Map(
        (Tensor("numbers", (rows.extent,), DType.INT64),), (rows,), (number,), node.origins
    )
    by_rows = Divisions(
        Division({rows: cut}, each.operands, Shard(0, cut))
        if (cut := each.loops.get(rows))
        else UNDIVIDED
        for each in divisions
    )
    (counted,) = local_nodes(numbering, by_rows, device, parts)
    build.extend([counted])

    def own(i: Point) -> Expr:
        return select(counted.result[i] <= index_value(count), counted.result[i] - 1, -1)

    tiled_share(build, node, factors, build.map(counted.result.shape, own), count)
    return cast("list[Compute]", build.added_since(0))


@dataclass
class _Place:
    """A point within a device's part of a tensor, and the conditions under which it lies there."""

    point: list[Index]
    by_index: list[Index] = field(default_factory=list)
    by_value: list[Expr] = field(default_factory=list)

    def guarding(self, value: Expr) -> Expr:
        nothing = additive_identity(value.dtype)
        for condition in self.by_value:
            value = select(condition, value, nothing)
        return when(self.by_index, value, nothing)


class _Share:
    """Rewrites a node's expressions while its loops still have their whole extents."""

    def __init__(self, divisions: Divisions, device: Coordinates, parts: Parts) -> None:
        self._divisions, self._device, self._parts = divisions, device, parts
        self.segmented = {
            loop: (cut, Var(loop.name, cut.block))
            for division in divisions
            for loop, cut in division.loops.items()
            if isinstance(cut, Segments)
        }
        """Each loop that is cut by segments, with the device's own. The index algebra cannot undo
        a piecewise map, so indices and conditions are moved straight to the new loop."""

    def localised(self, expr: Expr) -> Expr:
        if isinstance(expr, When) and self.segmented:
            return when(map(self._condition, expr.conditions), expr.then, expr.otherwise)
        if not isinstance(expr, Read):
            return expr
        placement = self._divisions.operand(expr.tensor)
        if 0 in (local := self._parts[expr.tensor, placement]).shape:
            return additive_identity(local.dtype)
        place = self.place(expr.at, expr.tensor, placement)
        return place.guarding(local[tuple(place.point)])

    def held_rows(self) -> list[Index]:
        """The conditions under which the iterations of the routed loops are this device's."""
        conditions = []
        for division, at in zip(self._divisions, self._device):
            for loop, cut in division.loops.items():
                if isinstance(cut, Routed):
                    key = cut.key_at(loop, keys_in(self._parts, cut, self._device))
                    conditions += cut.is_held(key, at)
        return conditions

    def place(self, at: Sequence[Index], tensor: Tensor, placement: Placement) -> _Place:
        place, extents = _Place(list(at)), list(tensor.shape)
        shards = [(dim, role) for dim, role in enumerate(placement) if isinstance(role, Shard)]
        for dim, shard in sorted(shards, key=lambda pair: -hint(pair[1].cut.period)):
            division, coordinate, cut = self._divisions[dim], self._device[dim], shard.cut
            index, extent = place.point[shard.axis], extents[shard.axis]
            if isinstance(cut, Routed):
                continue
            if isinstance(cut, Halo):
                span = reach(index, cut.period, division.loops, coordinate)
                # The halo of a symbolic axis does not wrap, so a position has one place in it.
                first = span[0] - cut.window(coordinate)[0]
                found = held_at(cut, extent, coordinate, span) if isinstance(extent, int) else first
                if found is None or span[0] == span[1]:
                    place.by_index.append(-1)  # This device never makes the read.
                index += (found or 0) - span[0]
            elif isinstance(index, Lookup):
                assert isinstance(cut, Cut)
                row = IndexValue(index) - index_value(cut.start(coordinate))
                rows = cut.length(coordinate)
                place.by_value.append((row >= 0) & (row < index_value(rows)))
                index = Lookup(select(place.by_value[-1], row, 0), rows)
            elif loops := variables_of(index) & division.loops.keys() & self.segmented.keys():
                segments, short = self.segmented[loop := next(iter(loops))]
                shift = index - loop
                is_shifted = isinstance(shift, int)
                index = (
                    short + shift // segments.devices
                    if is_shifted
                    else substitute(index, {loop: short})
                )
            else:
                assert isinstance(cut, Cut)
                index = cut.to_local(index, coordinate, extent)
                if tensor in division.summands:
                    place.by_index += [index, cut.length(coordinate) - 1 - index]
            place.point[shard.axis] = index
            extents[shard.axis] = cut.local_extent(extent, coordinate)
        return place

    def _condition(self, condition: Index) -> Index:
        """A test of which side of a border a position lies on."""
        for loop, (cut, short) in self.segmented.items():
            if (border := loop - condition) in cut.borders:
                return short - border // cut.devices
            if (border := condition + loop + 1) in cut.borders:
                return border // cut.devices - 1 - short
        return condition


def _shortened(
    node: Compute, loop: Var, short: Var, cut: Cut | Segments, coordinate: int
) -> Compute:
    (position,) = point_of([short])
    bindings: dict[Any, Index] = {loop: cut.to_global(position, coordinate, loop.extent)}
    if cut.period != loop.extent:
        # Rewrite quotients by multiples of the period here. The index algebra cannot simplify them.
        for index in (index for expr in walk(node.expressions) for index in expr.indices):
            for atom in nested_atoms(index):
                is_outer = isinstance(atom, Quotient) and atom.numerator is loop
                if is_outer and (divisor := atom.operands[1]) % cut.period == 0:
                    bindings[atom] = position // (divisor // cut.period * cut.length(coordinate))
    loops = tuple(short if each is loop else each for each in node.loops)
    return node.rewritten_over(loops, Rewriter(bindings))
