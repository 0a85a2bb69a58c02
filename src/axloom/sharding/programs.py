"""The graph that one device runs. It goes through the rest of the compiler like any other."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph, Origin, Reduce
from axloom.sharding.division import operand_placement, result_placement
from axloom.sharding.exchanges import Exchanger, Transport
from axloom.sharding.halves import split_passes
from axloom.sharding.local_nodes import local_nodes
from axloom.sharding.mesh import Coordinates
from axloom.sharding.ordering import Move, Run, Step
from axloom.sharding.partition import Partition
from axloom.sharding.placement import Placement, is_whole, local_shape, shape_of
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

    def add(self, steps: Sequence[Step]) -> None:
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


def _all_reduced_dim(step: Step) -> int | None:
    is_all_reduce = isinstance(step, Move) and step.reshard.kind == ALL_REDUCE
    return step.reshard.mesh_dim if isinstance(step, Move) and is_all_reduce else None


def _origin(move: Move) -> Origin:
    return move.origin or Origin(move.reshard.kind)
