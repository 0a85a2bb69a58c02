"""The graph that one device runs. It goes through the rest of the compiler like any other.

A transport moves dense buffers that have the same size on every device. Packing, padding and
unpacking are ordinary maps, so they fuse with the nodes that compute or read the tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import SUM, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, const, when
from axloom.ir.graph import External, Graph, Origin, Reduce
from axloom.ir.index import Index, dense_strides
from axloom.sharding.division import local_nodes
from axloom.sharding.exchanges import Exchange, ReplicatedCall
from axloom.sharding.mesh import Coordinates
from axloom.sharding.partition import Partition
from axloom.sharding.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    REPLICATED,
    Cut,
    Placement,
    Reshard,
    Shard,
    shape_of,
)
from axloom.sharding.steps import Move, PartitionStep, Run

_SUMMED_BY_TRANSPORTS = DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64


def device_program(partition: Partition, device: Coordinates) -> Graph:
    """A graph from the device's part of each input to its part of each of `Graph.needed`.

    A whole tensor keeps its strides, and a shard is row-major.
    """
    steps = *partition.forward, *partition.backward
    return DeviceBuilder(partition, device).graph(steps, partition.request.graph.needed)


class DeviceBuilder:
    def __init__(self, partition: Partition, device: Coordinates) -> None:
        self._partition, self._device, self._build = partition, device, GraphBuilder()
        self._graph, self._mesh = partition.request.graph, partition.request.mesh
        self.parts: dict[tuple[Tensor, Placement], Tensor] = {}
        """The device's part of each tensor of the whole graph, in each placement that it has."""
        for tensor in self._graph.inputs:
            placement = partition.placements[tensor]
            shape = placement.local_shape(shape_of(tensor), device)
            layout = shape, tensor.dtype, tensor.strides if placement.is_whole else None
            self.parts[tensor, placement] = self._build.input(tensor.name, *layout)

    def graph(self, steps: Sequence[PartitionStep], outputs: Sequence[Tensor]) -> Graph:
        """Add `steps`, and return a graph of everything that has been added so far."""

        def all_reduced_dim(step: PartitionStep) -> object:
            is_all_reduce = isinstance(step, Move) and step.reshard.kind == ALL_REDUCE
            return step.reshard.mesh_dim if isinstance(step, Move) and is_all_reduce else id(step)

        def pinned(tensor: Tensor) -> Tensor:
            delivery = self._partition.deliveries[tensor]
            part = self.parts[delivery.source, delivery.placement]
            if tensor.dtype is DType.OPAQUE:
                return part
            return self._build.pin(part, tensor.strides if delivery.placement.is_whole else None)

        # Adjacent all-reduces over one mesh dim become one host call, which can overlap them.
        for _, (first, *others) in itertools.groupby(steps, all_reduced_dim):
            if isinstance(first, Run):
                self._run(first)
                continue
            self._build.origin = first.origin or Origin(first.reshard.kind)
            reshards = [step.reshard for step in (first, *others) if isinstance(step, Move)]
            for each, part in zip(reshards, self._resharded(reshards), strict=True):
                self.parts[each.tensor, each.after] = part
        graph = self._build.finish(list(map(pinned, outputs)))
        placements = self._partition.placements
        weights = frozenset(self.parts[each, placements[each]] for each in self._graph.weights)
        return replace(graph, symbols=self._graph.symbols, weights=weights)

    def _run(self, step: Run) -> None:
        node, build = step.node, self._build
        operands = {
            tensor: self.parts[tensor, step.divisions.operand(tensor)] for tensor in node.inputs
        }
        if isinstance(node, External):
            inputs = tuple(self._laid_out(operands[tensor], tensor) for tensor in node.inputs)
            build.extend([replace(node, inputs=inputs, call=ReplicatedCall(node.call))])
            results: Sequence[Tensor] = node.results
        else:
            build.extend(nodes := local_nodes(node, step.divisions, self._device, operands))
            results = [result for each in nodes for result in each.results]
            for dim, division in enumerate(step.divisions):
                if division.folds and isinstance(node, Reduce):
                    build.origin = node.origins[0]
                    results = self._reduced(ALL_GATHER, dim, results, node.combiner)
        for tensor, part in zip(node.results, results, strict=True):
            kept = build.barrier(part) if tensor in self._graph.barriers else part
            self.parts[tensor, step.divisions.result] = kept

    def _laid_out(self, part: Tensor, original: Tensor) -> Tensor:
        """With the strides that a host call expects. An input may overlap, so it is made dense."""
        if part.strides == original.strides:
            return part
        return self._build.pin(part, None if original in self._graph.inputs else original.strides)

    def _resharded(self, steps: Sequence[Reshard]) -> list[Tensor]:
        """`steps` are all-reduces over one mesh dim, or a single reshard of another kind."""
        parts, dim = [self.parts[each.tensor, each.before] for each in steps], steps[0].mesh_dim
        if steps[0].kind != ALL_REDUCE:
            return [self._moved(steps[0], parts[0])]
        direct = [part for part in parts if part.dtype in _SUMMED_BY_TRANSPORTS]
        summed = dict(zip(direct, self._exchange(ALL_REDUCE, dim, direct) if direct else ()))
        return [summed.get(p) or self._reduced(ALL_GATHER, dim, [p], SUM)[0] for p in parts]

    def _moved(self, step: Reshard, x: Tensor) -> Tensor:
        """Pad `x` to a full block, stack a block for each device, exchange, and unpack."""
        build, dim, at = self._build, step.mesh_dim, self._device[step.mesh_dim]
        others, zero = step.before.with_role(dim, REPLICATED), const(0, x.dtype)
        whole = others.local_shape(shape_of(step.tensor), self._device)
        shape = step.after.local_shape(shape_of(step.tensor), self._device)
        if 0 in whole:
            return build.map(shape, lambda _: zero)
        old, new = (
            _Blocks.of(role, others, whole, self._device) if isinstance(role, Shard) else None
            for role in (step.before[dim], step.after[dim])
        )
        if new and step.before[dim] is REPLICATED:
            return build.map(shape, lambda i: x[new.in_whole(i, at)])
        x = old.padded(build, x, at) if old else x
        x = new.stacked(build, x, self._mesh.shape[dim]) if new else x
        if step.kind == REDUCE_SCATTER and x.dtype not in _SUMMED_BY_TRANSPORTS:
            (x,) = self._reduced(ALL_TO_ALL, dim, [x], SUM)
        else:
            (x,) = self._exchange(step.kind, dim, [x])

        def element(i: Point) -> Expr:
            point = new.in_block(i, at) if new else i
            return x[old.in_stack(point) if old else point]

        return build.map(shape, lambda i: zero if 0 in shape else element(i))

    def _reduced(
        self, kind: str, dim: int, parts: Sequence[Tensor], combiner: Combiner
    ) -> list[Tensor]:
        """Collect the devices' values, and reduce them with a kernel.

        Transports know neither tuple combiners, nor PyTorch's rules for NaN, nor every dtype.
        """
        stacks = self._exchange(kind, dim, parts)

        def state(i: Point, r: Point) -> list[Expr]:
            return [stack[(*r, *i)].to(stack.dtype.computed_as) for stack in stacks]

        def rounded(folded: Tensor, stack: Tensor) -> Tensor:
            return self._build.map(folded.shape, lambda i: folded[i].to(stack.dtype))

        devices, *shape = stacks[0].shape
        return list(map(rounded, self._build.reduce(shape, [devices], combiner, state), stacks))

    def _exchange(self, kind: str, dim: int, parts: Sequence[Tensor]) -> Sequence[Tensor]:
        front, skip = (self._mesh.shape[dim],) * (kind == ALL_GATHER), kind == REDUCE_SCATTER
        dtypes, shapes = tuple(part.dtype for part in parts), tuple(map(shape_of, parts))
        results = tuple(front + shape[skip:] for shape in shapes)
        return self._build.external(
            tuple(map(self._build.pin, parts)),
            [(shape, dtype, dense_strides(shape)) for shape, dtype in zip(results, dtypes)],
            Exchange(kind, dim, dtypes, shapes, results),
            f"it is an {kind} over {self._mesh.names[dim]}",
        )


@dataclass(frozen=True)
class _Blocks:
    """Positions along one cut axis: in the whole, in a shard, and in a shard padded to a block."""

    axis: int
    cut: Cut
    extent: int

    @staticmethod
    def of(shard: Shard, others: Placement, whole: Sequence[int], device: Coordinates) -> _Blocks:
        """For `shard` of the part of a tensor that the `others` mesh dims leave to the device."""
        cut = shard.cut
        for other, at in others.shards(device):
            if other.axis == shard.axis and other.cut.period < shard.cut.period:
                cut = cut.scaled(other.cut.length(at), other.cut.period)
        return _Blocks(shard.axis, cut, whole[shard.axis])

    def padded(self, build: GraphBuilder, x: Tensor, coordinate: int) -> Tensor:
        """The shard `x`, with zeros that fill each of its blocks."""
        length = self.cut.length(coordinate)

        def element(i: Point) -> Expr:
            at, within = self._restepped(i, self.cut.block, length)
            return when([length - 1 - within], x[at], const(0, x.dtype))

        return build.map(self._padded_shape(x), element)

    def stacked(self, build: GraphBuilder, x: Tensor, devices: int) -> Tensor:
        """Each device's padded shard of `x`, along a new first axis."""
        period, block = self.cut.period, self.cut.block

        def element(i: Point) -> Expr:
            at, within = self._restepped(i[1:], block, period, i[0] * block)
            return when([period - 1 - within], x[at], const(0, x.dtype))

        return build.map((devices, *self._padded_shape(x)), element)

    def in_whole(self, point: Point, coordinate: int) -> Point:
        if not self.cut.length(coordinate):
            return point
        return self._with(point, self.cut.to_global(point[self.axis], coordinate, self.extent))

    def in_block(self, point: Point, coordinate: int) -> Point:
        return self._restepped(point, self.cut.length(coordinate), self.cut.block)[0]

    def in_stack(self, point: Point) -> Point:
        index, period, block = point[self.axis], self.cut.period, self.cut.block
        within = index % period
        return (within // block, *self._with(point, index // period * block + within % block))

    def _restepped(self, point: Point, old: int, new: int, start: Index = 0) -> tuple[Point, Index]:
        """The point if periods have `new` positions, not `old`, and its offset in its period."""
        within = start + point[self.axis] % old
        return self._with(point, point[self.axis] // old * new + within), within

    def _padded_shape(self, x: Tensor) -> Point:
        return self._with(x.shape, self.extent // self.cut.period * self.cut.block)

    def _with(self, point: Sequence[Index], index: Index) -> Point:
        return (*point[: self.axis], index, *point[self.axis + 1 :])
