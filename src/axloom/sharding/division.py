"""The ways in which one mesh dim can divide the work of one node.

Any loop may be cut, but for the row of a scan or a sort. A device then needs only a shard of each
operand that has an axis linked to that loop, a halo of each that the loop slides along, and all of
the others. So every division is correct, and only costs differ.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

from axloom.costs import MOST_SEGMENTS
from axloom.ir.axes import Link, links_of
from axloom.ir.combiners import SUM
from axloom.ir.expr import Lookup, Read, Tensor, call, index_value, lookup, lookups_in
from axloom.ir.graph import AlongRows, Compute, External, Map, Reduce, Scatter
from axloom.ir.index import Index, Var, bounds_of, hint
from axloom.ops.experts import Grouped
from axloom.sharding.cuts import AnyCut, Cut, Halo, Routed, Segments, is_in_blocks, segmented
from axloom.sharding.halos import halo_read, sliding_loop
from axloom.sharding.linearity import linear_part
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Role, Shard
from axloom.sharding.routing import RoutedLoop, deciding_loop
from axloom.sharding.segments import SegmentedLoop, shifted_loop

LoopCut: TypeAlias = Cut | Segments | Routed


@dataclass(frozen=True)
class Division:
    loops: Mapping[Var, LoopCut] = field(default_factory=dict)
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

    def needs(self, node: Compute | External) -> list[tuple[Tensor, Placement]]:
        """What a device must hold: the indices that route any rows, and then the operands."""
        cuts = (cut for division in self for cut in division.loops.values())
        keys = (tensor for cut in cuts if isinstance(cut, Routed) for tensor in cut.tensors)
        wholes = ((tensor, Placement(REPLICATED for _ in self)) for tensor in keys)
        return [*wholes, *((tensor, self.operand(tensor)) for tensor in node.inputs)]

    def are_compatible(self, node: Compute) -> bool:
        if sum(division is not UNDIVIDED for division in self) < 2:
            return True
        loops = Placement(Shard(node.loops.index(v), c) for d in self for v, c in d.loops.items())
        return all(p.is_possible for p in (loops, self.result, *map(self.operand, node.inputs)))


def by_loop(node: Compute, loop: Var, cut: AnyCut) -> Division | None:
    if isinstance(cut, Halo) or (isinstance(cut, Routed) and not _can_skip_rows(node, loop)):
        return None
    if isinstance(node, Grouped) and node.sums_rows and loop is node.axes[0]:
        return _by_groups(node, cut)
    if isinstance(loop, SegmentedLoop) and isinstance(cut, Cut):
        cut = _as_segments(cut, loop.extent, loop.lengths) or cut
    if isinstance(node, Scatter):
        return _scatter_by_loop(node, loop, cut)
    if isinstance(node, AlongRows) and loop not in node.batch:
        return None
    if loop in node.axes:
        return _division(node, {loop: cut}, _shard(node.axes.index(loop), cut))
    if isinstance(node, Reduce) and node.combiner is SUM:
        return _division(node, {loop: cut}, PARTIAL)
    return replace(_division(node, {loop: cut}, REPLICATED), folds=True)


def by_result(node: Compute, shard: Shard) -> Division | None:
    """None for routed rows, since their indices may come later than the node."""
    is_routed = isinstance(shard.cut, Routed)
    return None if is_routed else by_loop(node, node.axes[shard.axis], shard.cut)


def by_operand(node: Compute, operand: Tensor, shard: Shard) -> Division | None:
    """The division that reads no more of `operand` than `shard`, or failing that, little more."""
    reads = node.reads_of[operand]
    if routed := _by_route(node, operand, shard):
        return routed
    if all(_is_looked_up(read.at, operand, shard) for read in reads):
        return by_summands(node, {operand: shard})
    linked = _linked_loop(reads[0].at, operand, shard) or _joining_loop(reads[0], shard)
    division = by_loop(node, *linked) if linked else None
    if division and division.role_of(operand) == shard:
        return division
    sliding = _sliding_cut(reads, shard)
    division = by_loop(node, *sliding) if sliding else None
    if division and isinstance(role := division.role_of(operand), Shard):
        return division if role.axis == shard.axis else None
    # The device that holds a row can supply it alone, as for a boundary or the last token.
    is_blocks = is_in_blocks(shard.cut, operand.shape[shard.axis])
    takes_few = all(_takes_few(read.at[shard.axis], shard.cut) for read in reads)
    if is_blocks and takes_few and hint(node.result.size) < hint(operand.size):
        return by_summands(node, {operand: shard})
    return None


def by_summands(node: Compute, summands: Mapping[Tensor, Role]) -> Division | None:
    """If `node` is linear in `summands`, each device can use its own and get a partial result."""
    is_linear = linear_part(node, summands) is not None
    return Division({}, summands, PARTIAL, tuple(summands)) if is_linear else None


def _by_route(node: Compute, operand: Tensor, shard: Shard) -> Division | None:
    """The division in which each row is computed where a lookup says. See `routing.py`."""
    cut, (index, *others) = shard.cut, (read.at[shard.axis] for read in node.reads_of[operand])
    if isinstance(node, Grouped):
        if isinstance(cut, Routed) and node.sums_rows and cut == _group_route(node, cut.blocks):
            return _by_groups(node, cut.blocks)
        is_matrices = not node.sums_rows and operand is node.factors[1] and shard.axis == 0
        return _by_groups(node, cut) if is_matrices else None
    if isinstance(node, Scatter) and isinstance(cut, Routed) and isinstance(index, RoutedLoop):
        for axis, position in zip(node.axes, node.at):
            if deciding_loop(position) is index and hint(axis.extent) >= cut.blocks.holders:
                return by_loop(node, axis, Cut.chunks(axis.extent, cut.blocks.holders))
    if not isinstance(node, Map) or {*others} - {index}:
        return None
    loop = deciding_loop(index)
    if is_in_blocks(cut, operand.shape[shard.axis]) and isinstance(loop, RoutedLoop):
        division = by_loop(node, loop, Routed.by(index, loop, cut))
        return division and replace(division, operands={**division.operands, operand: shard})
    return None


def _by_groups(node: Grouped, cut: AnyCut) -> Division | None:
    """Each device has a block of the matrices, and takes the rows of their groups."""
    count = (node.result if node.sums_rows else node.factors[1]).shape[0]
    if not is_in_blocks(cut, count) or node.rows.extent == 1:
        return None
    route = _group_route(node, cut)
    if node.sums_rows:
        return _division(node, {node.axes[0]: cut, node.rows: route}, Shard(0, cut))
    division = _division(node, {node.rows: route}, Shard(0, route))
    return replace(division, operands={**division.operands, node.factors[1]: Shard(0, cut)})


def _group_route(node: Grouped, blocks: Cut) -> Routed:
    last = index_value(blocks.period - 1)
    group = lookup(call("min", node.numbers[node.rows], last), blocks.period)
    return Routed.by(group, node.rows, blocks)


def _can_skip_rows(node: Compute, loop: Var) -> bool:
    """Not a plain matmul, whose register tiles take several rows at a time."""
    if isinstance(node, Grouped):
        return loop is node.rows
    if isinstance(node, Scatter):
        return node.combiner is SUM and loop in node.over and loop not in node.at
    is_rowwise = isinstance(node, Reduce) and all(loop in read.variables for read in node.reads)
    return is_rowwise or isinstance(node, Map)


def _scatter_by_loop(node: Scatter, loop: Var, cut: LoopCut) -> Division | None:
    """The loop that copies the base and the loop over the updates are cut together."""
    if loop in node.axes:
        shard = _shard(node.axes.index(loop), cut)
    elif found := _shard_read(node.at, node.result, {loop: cut}):
        shard = found
    else:
        return _division(node, {loop: cut}, PARTIAL) if node.combiner is SUM else None
    assert not isinstance(shard.cut, Halo)
    loops = {node.axes[shard.axis]: shard.cut}
    if linked := _linked_loop(node.at, node.result, shard):
        return _division(node, {**loops, linked[0]: linked[1]}, shard)
    position, is_looked_up = node.at[shard.axis], _is_looked_up(node.at, node.result, shard)
    rows = deciding_loop(position)
    if is_looked_up and isinstance(rows, RoutedLoop) and isinstance(shard.cut, Cut):
        return _division(node, {**loops, rows: Routed.by(position, rows, shard.cut)}, shard)
    can_skip_updates = node.combiner is SUM and is_looked_up
    return _division(node, loops, shard) if can_skip_updates else None


def _division(node: Compute, loops: Mapping[Var, LoopCut], result: Role) -> Division:
    operands: dict[Tensor, Role] = {}
    keys = {tensor for cut in loops.values() if isinstance(cut, Routed) for tensor in cut.tensors}
    for tensor, reads in (each for each in node.reads_of.items() if each[0] not in keys):
        shards = {_shard_read(read.at, tensor, loops) for read in reads}
        linked = shards.pop() if len(shards) == 1 else None
        if shard := linked or halo_read(node, tensor, loops):
            operands[tensor] = shard
    return Division(loops, operands, result)


def _shard(axis: int, cut: LoopCut) -> Shard:
    return Shard(axis, segmented(cut.lengths, cut.devices) if isinstance(cut, Segments) else cut)


def _shard_read(at: Sequence[Index], tensor: Tensor, loops: Mapping[Var, LoopCut]) -> Shard | None:
    for link in links_of(at, tensor.shape):
        cut = loops.get(link.loop)
        if isinstance(cut, Routed):
            if at[link.axis] is link.loop:
                return Shard(link.axis, cut)
        elif cut and _lies_in(cut, link.loop_step, link.count, link):
            return _shard(link.axis, cut.scaled(link.axis_step, link.loop_step))
    for loop, cut in loops.items():
        if isinstance(loop, SegmentedLoop) and isinstance(cut, Segments):
            for axis, (index, extent) in enumerate(zip(at, tensor.shape)):
                shift = index - loop
                if isinstance(shift, int) and isinstance(extent, int):
                    part = cut.part(-shift, extent - shift)
                    return Shard(axis, part) if part else None
    return None


def _linked_loop(at: Sequence[Index], tensor: Tensor, shard: Shard) -> tuple[Var, LoopCut] | None:
    if isinstance(cut := shard.cut, Halo | Routed):
        loop = at[shard.axis]
        is_tied = isinstance(cut, Routed) and isinstance(loop, Var) and loop.extent == cut.period
        return cast("tuple[Var, Routed]", (loop, cut)) if is_tied else None
    for link in links_of(at, tensor.shape):
        if link.axis == shard.axis and _lies_in(cut, link.axis_step, link.count, link):
            return link.loop, cut.scaled(link.loop_step, link.axis_step)
    return None


def _lies_in(cut: Cut | Segments, step: Index, count: Index, link: Link) -> bool:
    """Whether `position // step % count` alone decides which device holds a position."""
    if isinstance(cut, Segments):
        are_fixed = all(isinstance(n, int) for n in (link.loop_step, link.axis_step))
        return link.is_outermost and are_fixed and cut.falls_on(step)
    return cut.falls_on(step) and step * count % cut.period == 0


def _joining_loop(read: Read, shard: Shard) -> tuple[Var, Segments] | None:
    """The loop along which the operand is joined to others, and the cut of all their segments."""
    loop, _ = shifted_loop(read.at[shard.axis]) or (None, 0)
    if not isinstance(loop, SegmentedLoop) or not isinstance(shard.cut, Cut):
        return None
    devices = shard.cut.holders
    is_even = not any(length % devices for length in loop.lengths)
    return (loop, Segments(loop.lengths, devices)) if is_even else None


def _sliding_cut(reads: Sequence[Read], shard: Shard) -> tuple[Var, Cut] | None:
    """The loop that moves along the shard's axis, and its cut among the shard's devices."""
    extent, loop = reads[0].tensor.shape[shard.axis], sliding_loop(reads, shard.axis)
    if loop is None or isinstance(shard.cut, Halo | Routed):
        return None
    if is_in_blocks(shard.cut, extent):
        devices = shard.cut.holders
        return (loop, Cut.chunks(loop.extent, devices)) if hint(loop.extent) >= devices else None
    segments = shard.cut if isinstance(shard.cut, Segments) else _as_segments(shard.cut, extent)
    start = reads[0].at[shard.axis] - loop
    if not segments or not isinstance(start, int) or not isinstance(loop.extent, int):
        return None
    part = segments.part(start, start + loop.extent)
    return (loop, part) if part and is_in_blocks(part, loop.extent) else None


def _as_segments(cut: Cut, extent: Index, lengths: Sequence[int] = ()) -> Segments | None:
    """A cut that repeats a few times and is even, if its segments have the given `lengths`."""
    if not isinstance(cut.period, int) or not isinstance(extent, int) or cut.period % cut.block:
        return None
    count = extent // cut.period
    found = Segments((cut.period,) * count, cut.holders) if 1 < count <= MOST_SEGMENTS else None
    return found if found and (not lengths or found.lengths == lengths) else None


def _takes_few(index: Index, cut: AnyCut) -> bool:
    low, high = bounds_of(index)
    count = None if low is None or high is None or lookups_in([index]) else high - low + 1
    return isinstance(count, int) and count <= hint(cut.block)


def _is_looked_up(at: Sequence[Index], tensor: Tensor, shard: Shard) -> bool:
    return isinstance(at[shard.axis], Lookup) and is_in_blocks(shard.cut, tensor.shape[shard.axis])
