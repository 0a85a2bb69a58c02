"""A device's graph, split into the two calls that autograd makes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from axloom.ir.builder import copy_into
from axloom.ir.expr import Const, Read, Tensor
from axloom.ir.graph import Graph, Map, Node, live_nodes
from axloom.sharding.mesh import Coordinates
from axloom.sharding.overlap import overlapped
from axloom.sharding.partition import Partition
from axloom.sharding.programs import DeviceBuilder


def training_programs(partition: Partition, device: Coordinates) -> tuple[Graph, Graph]:
    """`device_program`, split into the two calls that autograd makes.

    The forward graph takes every input but the tangents, and gives its outputs and then the saved
    tensors. The backward graph takes some of those inputs, then the saved tensors, then the
    tangents. It recomputes the maps whose operands it has anyway, instead of saving their results.
    """
    request, builder = partition.request, DeviceBuilder(partition, device)
    forward = builder.graph(partition.forward, request.graph.needed[: -len(request.gradients)])
    both = builder.graph(partition.backward, request.gradients)
    tangents = [builder.parts[tensor, partition.placements[tensor]] for tensor in request.tangents]
    inputs = tuple(tensor for tensor in both.inputs if tensor not in tangents)
    later = live_nodes(both.nodes[len(forward.nodes) :], both.outputs)
    read = {tensor for node in later for tensor in node.inputs}.union(both.outputs)
    for node in reversed(forward.nodes):
        is_view = isinstance(node, Map) and isinstance(node.body, Read | Const)
        if is_view and not read.isdisjoint(node.results):
            read.update(node.inputs)
    available, repeated, saved = set(inputs), [], []
    for node in forward.nodes:
        if isinstance(node, Map) and available.issuperset(node.inputs):
            repeated.append(node)
            available.update(node.results)
        else:
            saved += [result for result in node.results if result in read]
            available.update(read.intersection(node.results))
    stored = [t if t.strides is not None else replace(t, strides=t.layout) for t in saved]
    copies = [(t, pinned) for t, pinned in zip(saved, stored) if t is not pinned]
    saving = (*forward.nodes, *(copy_into(pinned, tensor) for tensor, pinned in copies))
    restored = [copy_into(tensor, pinned) for tensor, pinned in copies]
    nodes = tuple(_just_in_time([*restored, *repeated], later, both.outputs))
    used = {tensor for node in nodes for tensor in node.inputs}
    taken = *(tensor for tensor in inputs if tensor in used), *stored, *tangents
    first = replace(forward, inputs=inputs, nodes=saving, outputs=(*forward.outputs, *stored))
    second = replace(both, inputs=taken, nodes=nodes, consumes_inputs=True)
    return overlapped(first), overlapped(second)


def _just_in_time(
    spare: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Tensor]
) -> Iterator[Node]:
    """`nodes`, each after those of `spare` that it is the first to need."""
    makers = {node.results[0]: position for position, node in enumerate(spare)}
    for node in (*nodes, None):
        wanted, found = list(node.inputs if node else outputs), []
        while wanted:
            if (position := makers.pop(wanted.pop(), None)) is not None:
                found.append(position)
                wanted += spare[position].inputs
        yield from map(spare.__getitem__, sorted(found))
        yield from [node] if node else ()
