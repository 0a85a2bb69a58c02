"""Dividing a training graph into its forward and backward halves."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

from axloom.frontend.torch.aten.viewing import is_view
from axloom.frontend.torch.operators.seeds import number_seeds
from axloom.frontend.torch.training.recomputation import mark_cheap_values

_COPY_INTO = torch.ops.aten.copy_.default


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    number_seeds(joint)
    mark_cheap_values(joint.graph)
    forward, backward = min_cut_rematerialization_partition(
        joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings
    )
    _save_copies_of_what_may_change(forward, num_fwd_outputs)
    return forward, backward


def _save_copies_of_what_may_change(forward: GraphModule, results: int) -> None:
    """Autograd would notice neither of these changes to a saved value.

    In `y = x * (b * 2); b.mul_(3)`, PyTorch saves `b` to recompute `b * 2` from, and then the
    forward graph overwrites it. And AOTAutograd gives a result that is a view a version counter of
    its own, so that the caller may write to it.
    """
    graph = forward.graph
    writes = graph.find_nodes(op="call_function", target=_COPY_INTO)
    (output,) = graph.find_nodes(op="output")
    values = list(output.args[0])
    exposed = {_storage(v) for v in values[:results] if isinstance(v, Node) and is_view(v)}
    exposed -= {None, *map(_storage, graph.find_nodes(op="placeholder"))}
    overwritten = {_storage(write.args[0]) for write in writes} - {None}
    for position, saved in enumerate(values[results:], results):
        is_overwritten = _storage(saved) in overwritten and saved not in writes
        if is_overwritten or _storage(saved) in exposed:
            with graph.inserting_before(writes[0] if is_overwritten else output):
                values[position] = graph.call_function(torch.ops.aten.clone.default, (saved,))
            with saved.meta["val"].fake_mode:
                values[position].meta["val"] = saved.meta["val"].clone()
    output.args = (tuple(values),)
    forward.recompile()


def _storage(node: object) -> StorageWeakRef | None:
    example = node.meta.get("val") if isinstance(node, Node) else None
    if not isinstance(example, torch.Tensor) or example.layout is not torch.strided:
        return None
    return StorageWeakRef(example.untyped_storage())
