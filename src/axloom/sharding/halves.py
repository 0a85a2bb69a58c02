"""Cut a device's training graph into the two calls that autograd makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.ir.builder import copy_into
from axloom.ir.expr import Const, Read, Tensor
from axloom.ir.graph import Graph, Map, Node, live_nodes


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
