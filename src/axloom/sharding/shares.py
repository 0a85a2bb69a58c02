"""One device's share of a node: shorter loops, which read the device's parts of the operands.

out[i] = x[i] * table[i % 4]          with `i` and `x` cut into blocks of 6
out[j] = x[j] * table[(j + 6) % 4]    on device 1
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from axloom.ir.axes import point_of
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
from axloom.sharding.cuts import Cut, Halo, Segments, held_at
from axloom.sharding.division import Divisions, additive_identity, linear_part
from axloom.sharding.halos import reach
from axloom.sharding.mesh import Coordinates
from axloom.sharding.placement import PARTIAL, Placement, Shard


def local_nodes(
    node: Compute, divisions: Divisions, device: Coordinates, operands: Mapping[Tensor, Tensor]
) -> list[Compute]:
    """`operands` has the device's part of each of the node's inputs."""
    shape = divisions.result.local_shape(node.result.shape, device)
    results = tuple(Tensor(result.name, shape, result.dtype) for result in node.results)
    cuts = [(loop, cut, at) for d, at in zip(divisions, device) for loop, cut in d.loops.items()]
    is_idle = any(cut.length(at) == 0 for _, cut, at in cuts)
    if 0 in shape or (is_idle and isinstance(node, Reduce)):  # The device has nothing to compute.
        dtypes = [result.dtype for result in results]
        zeros = map(additive_identity, dtypes)
        values = node.combiner.start(dtypes) if isinstance(node, Reduce) else zeros
        axes = tuple(Var(axis.name, extent) for axis, extent in zip(node.axes, shape))
        return [Map((result,), axes, (v,), node.origins) for result, v in zip(results, values)]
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
    share = _Share(divisions, device, operands)
    node = node.rewritten(Rewriter(replace=share.localised))
    if isinstance(node, Scatter):
        place = share.place(node.at, node.result, divisions.result)
        node = replace(node, at=tuple(place.point), value=place.guarding(node.value))
    loops = {loop: loop for loop in node.loops}
    for loop, cut, coordinate in sorted(cuts, key=lambda each: -hint(each[1].period)):
        if loop in loops:
            extent = cut.local_extent(loops[loop].extent, coordinate)
            short = share.segmented[loop][1] if loop in share.segmented else Var(loop.name, extent)
            node, loops[loop] = _shortened(node, loops[loop], short, cut, coordinate), short
    return [replace(node, results=results)]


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

    def __init__(
        self, divisions: Divisions, device: Coordinates, operands: Mapping[Tensor, Tensor]
    ) -> None:
        self._divisions, self._device, self._operands = divisions, device, operands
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
        if 0 in (local := self._operands[expr.tensor]).shape:
            return additive_identity(local.dtype)
        place = self.place(expr.at, expr.tensor, self._divisions.operand(expr.tensor))
        return place.guarding(local[tuple(place.point)])

    def place(self, at: Sequence[Index], tensor: Tensor, placement: Placement) -> _Place:
        place, extents = _Place(list(at)), list(tensor.shape)
        shards = [(dim, role) for dim, role in enumerate(placement) if isinstance(role, Shard)]
        for dim, shard in sorted(shards, key=lambda pair: -hint(pair[1].cut.period)):
            division, coordinate, cut = self._divisions[dim], self._device[dim], shard.cut
            index, extent = place.point[shard.axis], extents[shard.axis]
            if isinstance(cut, Halo):
                span = reach(index, cut.period, division.loops, coordinate)
                if (first := held_at(cut, cut.period, coordinate, span)) is None or not span[1]:
                    place.by_index.append(-1)  # This device never makes the read.
                index += (first or 0) - span[0]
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
