"""The graph that one device runs. It goes through the rest of the compiler like any other."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from axloom.ir.axes import point_of
from axloom.ir.builder import GraphBuilder, copy_into
from axloom.ir.dtype import DType
from axloom.ir.expr import Const, Expr, IndexValue, Lookup, Read, Tensor, select, walk
from axloom.ir.graph import (
    Annotate,
    Compute,
    External,
    Graph,
    Map,
    Node,
    Origin,
    Reduce,
    Scatter,
    live_nodes,
)
from axloom.ir.index import Index, Quotient, Var, hint, nested_atoms
from axloom.ir.rewrite import Rewriter
from axloom.sharding.division import (
    Division,
    linear_part,
    nothing,
    operand_placement,
    result_placement,
)
from axloom.sharding.exchanges import Exchanger, Transport
from axloom.sharding.mesh import Coordinates
from axloom.sharding.partition import Move, Partition, PartitionStep, Run
from axloom.sharding.placement import (
    PARTIAL,
    Cut,
    Placement,
    Shard,
    is_whole,
    local_shape,
    shape_of,
    shards_of,
)
from axloom.sharding.reshards import ALL_REDUCE


def device_program(partition: Partition, device: Coordinates, transport: Transport) -> Graph:
    """It has the device's part of each of the graph's inputs, and gives that of each of `needed`.

    A whole tensor keeps its strides, and a shard is row-major.
    """
    program = _Program(partition, device, transport)
    program.add([*partition.forward, *partition.backward])
    return program.finish(partition.request.graph.needed)


def training_programs(
    partition: Partition, device: Coordinates, transport: Transport
) -> tuple[Graph, Graph]:
    """The same in two parts, as `split_passes` describes them."""
    request, program = partition.request, _Program(partition, device, transport)
    program.add(partition.forward)
    forward = program.finish(request.graph.needed[: -len(request.gradients)])
    program.add(partition.backward)
    tangents = list(map(program.given, request.tangents))
    return split_passes(forward, program.finish(request.gradients), tangents)


class _Program:
    def __init__(self, partition: Partition, device: Coordinates, transport: Transport) -> None:
        self._partition, self._device, self._transport = partition, device, transport
        self._graph, self._build = partition.request.graph, GraphBuilder()
        self._exchanger = Exchanger(self._build, partition.request.mesh, device, transport)
        self._parts: dict[tuple[Tensor, Placement], Tensor] = {}
        for tensor in self._graph.inputs:
            placement = partition.placements[tensor]
            shape = local_shape(shape_of(tensor), placement, device)
            strides = tensor.strides if is_whole(placement) else None
            self._parts[tensor, placement] = self._build.input(
                tensor.name, shape, tensor.dtype, strides
            )

    def given(self, tensor: Tensor) -> Tensor:
        return self._parts[tensor, self._partition.placements[tensor]]

    def add(self, steps: Sequence[PartitionStep]) -> None:
        for dim, group in itertools.groupby(steps, _all_reduced_dim):
            if dim is not None:
                self._all_reduce([step for step in group if isinstance(step, Move)], dim)
                continue
            for step in group:
                if isinstance(step, Run):
                    self._run(step)
                else:
                    self._build.origin, reshard = _origin(step), step.reshard
                    part = self._parts[reshard.tensor, reshard.before]
                    moved = self._exchanger.reshard(reshard, part)
                    self._parts[reshard.tensor, reshard.after] = moved

    def finish(self, outputs: Sequence[Tensor]) -> Graph:
        def pinned(tensor: Tensor) -> Tensor:
            delivery = self._partition.deliveries[tensor]
            part = self._parts[delivery.source, delivery.placement]
            if tensor.dtype is DType.OPAQUE:
                return part
            return self._build.pin(part, tensor.strides if is_whole(delivery.placement) else None)

        return replace(self._build.finish(list(map(pinned, outputs))), symbols=self._graph.symbols)

    def _all_reduce(self, moves: Sequence[Move], dim: int) -> None:
        self._build.origin = _origin(moves[0])
        reshards = [move.reshard for move in moves]
        parts = [self._parts[each.tensor, each.before] for each in reshards]
        for each, summed in zip(reshards, self._exchanger.all_reduce(parts, dim)):
            self._parts[each.tensor, each.after] = summed

    def _run(self, step: Run) -> None:
        node, build = step.node, self._build
        operands = {t: self._parts[t, operand_placement(step.divisions, t)] for t in node.inputs}
        if isinstance(node, External):
            inputs = tuple(self._laid_out(operands[tensor], tensor) for tensor in node.inputs)
            build.extend([replace(node, inputs=inputs, call=self._transport.agreeing(node.call))])
            results: Sequence[Tensor] = node.results
        else:
            nodes = local_nodes(node, step.divisions, self._device, operands)
            build.extend(nodes)
            results = [result for each in nodes for result in each.results]
            for dim, division in enumerate(step.divisions):
                if division.folds and isinstance(node, Reduce):
                    build.origin = node.origins[0]
                    results = self._exchanger.fold(results, dim, node.combiner)
        for tensor, part in zip(node.results, results, strict=True):
            kept = build.barrier(part) if tensor in self._graph.barriers else part
            self._parts[tensor, result_placement(step.divisions)] = kept

    def _laid_out(self, part: Tensor, original: Tensor) -> Tensor:
        """As a host call expects it. An input's own strides may overlap, so they are not copied."""
        if part.strides == original.strides:
            return part
        return self._build.pin(part, None if original in self._graph.inputs else original.strides)


def _all_reduced_dim(step: PartitionStep) -> int | None:
    is_all_reduce = isinstance(step, Move) and step.reshard.kind == ALL_REDUCE
    return step.reshard.mesh_dim if isinstance(step, Move) and is_all_reduce else None


def _origin(move: Move) -> Origin:
    return move.origin or Origin(move.reshard.kind)


# One device's share of a node: shorter loops, over its shards of the operands.
#
# out[i] = x[i] * table[i % 4]        `i` cut in blocks of 6, and `x` with it
# out[j] = x[j] * table[(j + 6) % 4]  on device 1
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


# Cut a device's training graph into the two calls that autograd makes.
def split_passes(forward: Graph, both: Graph, tangents: Sequence[Tensor]) -> tuple[Graph, Graph]:
    """`both` starts with the nodes of `forward`, and its outputs are the gradients.

    The forward graph takes the other inputs, and gives its outputs and then the saved tensors. The
    backward graph takes some of those inputs, then the saved tensors, then the tangents. It repeats
    the maps that need nothing but what it has anyway.
    """
    inputs = tuple(tensor for tensor in both.inputs if tensor not in tangents)
    later = live_nodes(both.nodes[len(forward.nodes) :], both.outputs)
    read = {tensor for node in later for tensor in node.inputs}.union(both.outputs)
    for node in reversed(forward.nodes):
        if _is_view(node) and not read.isdisjoint(node.results):
            read.update(node.inputs)
    at_hand, repeated, saved = set(inputs), [], []
    for node in forward.nodes:
        if isinstance(node, Map) and at_hand.issuperset(node.inputs):
            repeated.append(node)
            at_hand.update(node.results)
        else:
            saved += [result for result in node.results if result in read]
            at_hand.update(read.intersection(node.results))
    stored = [t if t.strides is not None else replace(t, strides=t.layout) for t in saved]
    copies = [(t, pinned) for t, pinned in zip(saved, stored) if t is not pinned]
    restored = [copy_into(tensor, pinned) for tensor, pinned in copies]
    nodes = tuple(live_nodes([*restored, *repeated, *later], both.outputs))
    used = {tensor for node in nodes for tensor in node.inputs}
    return (
        replace(
            forward,
            inputs=inputs,
            nodes=(*forward.nodes, *(copy_into(pinned, tensor) for tensor, pinned in copies)),
            outputs=(*forward.outputs, *stored),
        ),
        replace(both, inputs=(*(t for t in inputs if t in used), *stored, *tangents), nodes=nodes),
    )


def _is_view(node: Node) -> bool:
    return isinstance(node, Map) and isinstance(node.body, Read | Const)
