"""Keeps the backward pass from drawing the forward pass's random numbers again.

Under an activation memory budget, PyTorch's cut recomputes even what is marked to be saved.
"""

from __future__ import annotations

import operator
from typing import Any, cast

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node

from axloom.frontend.torch.training.recomputation import is_backward, is_checkpointed

_MARK = "axloom_draw"
_KNOWN_LIBRARIES = ("aten", "prims", "axloom")


def mark_draws(joint: Graph) -> None:
    """A checkpoint is left to PyTorch, which restores the generator for it."""
    for number, node in enumerate(joint.nodes):
        if _may_draw(node) and not is_backward(node) and not is_checkpointed(node):
            node.meta[_MARK] = number


def save_draws(forward: GraphModule, backward: GraphModule, results: int) -> None:
    """Pass on the result of each marked operation that is in both halves."""
    drawn = {node.meta[_MARK]: node for node in forward.graph.nodes if _MARK in node.meta}
    again = [
        n for n in backward.graph.nodes if n.op != "placeholder" and n.meta.get(_MARK) in drawn
    ]
    if not again:
        return
    output, saved = forward.graph.output_node(), list[Node]()
    # The backward pass takes sizes, then saved tensors, then the gradients of the results.
    arguments = backward.graph.find_nodes(op="placeholder")
    first_tensor = next(n for n in arguments if isinstance(n.meta.get("val"), torch.Tensor))
    for node in again:
        original = drawn[node.meta[_MARK]]
        for part in [user for user in node.users if user.target is operator.getitem] or [node]:
            if not isinstance(part.meta.get("val"), torch.Tensor):
                continue
            with forward.graph.inserting_before(original.next):
                saved.append(
                    original if part is node else forward.graph.node_copy(part, lambda _: original)  # noqa: B023
                )
            with backward.graph.inserting_before(first_tensor):
                argument = backward.graph.placeholder(f"drawn_{len(saved)}")
            argument.meta["val"] = part.meta["val"]
            part.replace_all_uses_with(argument)
            backward.graph.erase_node(part)
            if part is not node and not node.users:
                backward.graph.erase_node(node)
    values = list(cast(Any, output.args[0]))
    output.args = ((*values[:results], *saved, *values[results:]),)
    backward.graph.eliminate_dead_code()
    forward.recompile()
    backward.recompile()


def _may_draw(node: Node) -> bool:
    """A custom operator, or a branch, need not say that it does."""
    op = node.target
    if not isinstance(op, OpOverload):
        return isinstance(op, HigherOrderOperator)
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return op.namespace not in _KNOWN_LIBRARIES
    given = dict(zip((each.name for each in op._schema.arguments), node.args)) | dict(node.kwargs)
    is_attention = op.name().startswith("aten::_scaled_dot_product")
    return not is_attention or bool(given.get("dropout_p"))
