"""Copies of the saved values that may be overwritten before the backward pass.

For `(w - x) ** 2`, eager saves `w - x`, and so the caller may refill `x`. PyTorch's cut may save
`x` instead, to compute the difference again. Then it has to be a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Set
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.viewing import is_view
from axloom.frontend.torch.training.recomputation import is_backward, is_checkpointed, is_size

aten = torch.ops.aten


def saved_in_eager(joint: Graph, results: int) -> Set[StorageWeakRef]:
    """The storages of those arguments and results that eager's backward pass reads too."""
    return (_read_by(joint, is_backward) | checkpointed(joint)) & _in_callers_hands(joint, results)


def checkpointed(joint: Graph) -> Set[StorageWeakRef]:
    """What eager too computes values from again."""
    return _read_by(joint, is_checkpointed)


def recomputed_from(backward: Graph) -> Set[StorageWeakRef]:
    """A write to one of these would reach gradients that it leaves alone in eager."""
    read = _read_by(backward, lambda node: not is_backward(node) and not is_view(node))
    return read - _written_by(backward)  # The pass's own write must reach the original.


def copy_what_may_change(
    forward: GraphModule, results: int, unchanging: Set[StorageWeakRef]
) -> None:
    """Autograd would not notice two kinds of write even to a value that eager saves.

    In `y = x * (b * 2); b.mul_(3)`, the forward graph itself overwrites `b`. And AOTAutograd gives
    a result that is a view a version counter of its own.
    """
    graph = forward.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    output, values = graph.output_node(), _outputs(graph)
    views = _storages(v for v in values[:results] if isinstance(v, Node) and is_view(v))
    exposed = _in_callers_hands(graph, results) - unchanging
    exposed |= views - _storages(graph.find_nodes(op="placeholder"))
    overwritten = _written_by(graph)
    for position, saved in enumerate(values[results:], results):
        if not isinstance(saved, Node):
            continue
        is_overwritten = storage_of(saved) in overwritten and saved not in writes
        if is_overwritten or storage_of(saved) in exposed:
            with graph.inserting_before(writes[0] if is_overwritten else output):
                values[position] = copy = graph.call_function(aten.clone.default, (saved,))
            with saved.meta["val"].fake_mode:
                copy.meta["val"] = saved.meta["val"].clone()
    output.args = (tuple(values),)
    forward.recompile()


def storage_of(node: object) -> StorageWeakRef | None:
    example = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    return StorageWeakRef(example.untyped_storage())


def _read_by(graph: Graph, is_reader: Callable[[Node], bool]) -> set[StorageWeakRef]:
    calls = (node for node in graph.nodes if node.op == "call_function" and not is_size(node))
    return _storages(each for node in filter(is_reader, calls) for each in node.all_input_nodes)


def _written_by(graph: Graph) -> set[StorageWeakRef]:
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return _storages(write.args[0] for write in writes)


def _in_callers_hands(graph: Graph, results: int) -> set[StorageWeakRef]:
    return _storages([*graph.find_nodes(op="placeholder"), *_outputs(graph)[:results]])


def _outputs(graph: Graph) -> list[Any]:
    return list(tree_leaves(graph.output_node().args))


def _storages(nodes: Iterable[object]) -> set[StorageWeakRef]:
    return {storage for storage in map(storage_of, nodes) if storage is not None}
