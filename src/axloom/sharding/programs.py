"""The graph that one device runs. It goes through the rest of the compiler like any other."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph, Origin, Reduce
from axloom.ir.index import Index
from axloom.sharding.cuts import Cut, Halo, Routed
from axloom.sharding.exchanges import ReplicatedCall
from axloom.sharding.mesh import Coordinates
from axloom.sharding.overlap import overlapped
from axloom.sharding.partition import Partition
from axloom.sharding.placement import ALL_GATHER, Placement, Shard
from axloom.sharding.resharding import Resharder
from axloom.sharding.shares import local_nodes
from axloom.sharding.sizes import Derived, derived_in, positive
from axloom.sharding.steps import Move, PartitionStep, Run


def device_program(partition: Partition, device: Coordinates) -> Graph:
    """A graph from the device's part of each input to its part of each of `Graph.needed`.

    A whole tensor keeps its strides, and a shard is row-major. `sizes.values_of` gives the values
    of its symbols.
    """
    steps = *partition.forward, *partition.backward
    return overlapped(DeviceBuilder(partition, device).graph(steps, partition.request.graph.needed))


def _derived_sizes(partition: Partition) -> list[Derived]:
    """The lengths of the shards and halos of symbolic axes. All devices have the same, in order."""
    if not partition.request.graph.symbols:
        return []
    steps = *partition.forward, *partition.backward
    moves = [step.reshard for step in steps if isinstance(step, Move)]
    placements = *partition.placements.values(), *(move.after for move in moves)
    cuts = [role.cut for each in placements for role in each if isinstance(role, Shard)]
    divisions = (each for step in steps if isinstance(step, Run) for each in step.divisions)
    cuts += (cut for division in divisions for cut in division.loops.values())
    sizes: list[Index] = []
    for cut in dict.fromkeys(each.blocks if isinstance(each, Routed) else each for each in cuts):
        if isinstance(cut, Halo):
            sizes += (n for at, window in enumerate(cut.windows) for n in (*window, cut.length(at)))
        elif isinstance(cut, Cut) and cut.last:
            sizes += cut.block, cut.last[1]
    for move in moves:
        if isinstance(held := move.before[move.mesh_dim], Shard) and not isinstance(
            held.cut.period, int
        ):
            # A halo must lie within the neighbouring blocks.
            sizes += (
                n for _, far in move.shifts for n in (far, positive(held.cut.block + 1 - far))
            )
    return derived_in(sizes)


class DeviceBuilder:
    def __init__(self, partition: Partition, device: Coordinates) -> None:
        self._partition, self._device, self._build = partition, device, GraphBuilder()
        self._graph, self._mesh = partition.request.graph, partition.request.mesh
        self._buckets = itertools.count(1)
        self._symbols = (*self._graph.symbols, *_derived_sizes(partition))
        self.parts: dict[tuple[Tensor, Placement], Tensor] = {}
        """The device's part of each tensor of the whole graph, in each placement that it has."""
        self._resharder = Resharder(self._build, self._mesh, device, self.parts)
        for tensor in self._graph.inputs:
            placement = partition.placements[tensor]
            shape = placement.local_shape(tensor.shape, device)
            layout = shape, tensor.dtype, tensor.strides if placement.is_whole else None
            self.parts[tensor, placement] = self._build.input(tensor.name, *layout)

    def graph(self, steps: Sequence[PartitionStep], outputs: Sequence[Tensor]) -> Graph:
        """Add `steps`, and return a graph of everything that has been added so far."""

        def pinned(tensor: Tensor) -> Tensor:
            delivery = self._partition.deliveries[tensor]
            part = self.parts[delivery.source, delivery.placement]
            if tensor.dtype is DType.OPAQUE:
                return part
            return self._build.pin(part, tensor.strides if delivery.placement.is_whole else None)

        for lane, adjacent in itertools.groupby(steps, lambda s: isinstance(s, Move) and s.lane):
            resharder = replace(self._resharder, bucket=next(self._buckets) if lane else 0)
            for step in adjacent:
                if isinstance(step, Run):
                    self._run(step)
                    continue
                reshard, self._build.origin = step.reshard, step.origin or Origin(step.reshard.kind)
                self.parts[reshard.tensor, reshard.after] = resharder.resharded(reshard)
        graph = self._build.finish(list(map(pinned, outputs)))
        placements = self._partition.placements
        weights = frozenset(self.parts[each, placements[each]] for each in self._graph.weights)
        return replace(graph, symbols=self._symbols, weights=weights)

    def _run(self, step: Run) -> None:
        node, build = step.node, self._build
        if isinstance(node, External):
            inputs = tuple(self._laid_out(self.parts[n], n[0]) for n in step.divisions.needs(node))
            build.extend([replace(node, inputs=inputs, call=ReplicatedCall(node.call))])
            results: Sequence[Tensor] = node.results
        else:
            build.extend(nodes := local_nodes(node, step.divisions, self._device, self.parts))
            results = [result for each in nodes for result in each.results][-len(node.results) :]
            for dim, division in enumerate(step.divisions):
                if division.folds and isinstance(node, Reduce):
                    build.origin = node.origins[0]
                    results = self._resharder.reduced(ALL_GATHER, dim, results, node.combiner)
        for tensor, part in zip(node.results, results, strict=True):
            kept = build.barrier(part) if tensor in self._graph.barriers else part
            self.parts[tensor, step.divisions.result] = kept

    def _laid_out(self, part: Tensor, original: Tensor) -> Tensor:
        """With the strides that a host call expects. An input may overlap, so it is made dense."""
        if part.strides == original.strides:
            return part
        return self._build.pin(part, None if original in self._graph.inputs else original.strides)
