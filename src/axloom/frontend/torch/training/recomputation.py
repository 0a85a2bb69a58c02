"""Values that the backward pass computes again, because they follow cheaply from what it keeps.

    h = x @ w;  a = gelu(h);  y = a @ v

The gradient of `gelu` needs `h`, and that of `v` needs `a`. PyTorch's partitioner saves both, as it
will recompute nothing that a matmul reads. Here `a` costs one more pass, and is not saved.
"""

from __future__ import annotations

import operator

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from axloom.frontend.torch.aten.viewing import is_view
from axloom.frontend.torch.lowerings.registry import lowering_of
from axloom.frontend.torch.rewrites.decompositions import decomposition_of

aten = torch.ops.aten

_NORMALISATIONS = (aten.native_layer_norm.default, aten.native_group_norm.default)
_BACKWARD = "axloom_backward"
_LONGEST_CHAIN = 4
"""Without a limit, a residual stream would be computed whole at the start of the backward pass."""


def mark_cheap_values(joint: Graph) -> None:
    backward = {node for node in joint.nodes if is_backward(node)}
    bases: dict[Node, Node] = {}
    for node in joint.nodes:
        is_whole_view = is_view(node) and node.target is not operator.getitem
        bases[node] = bases[node.all_input_nodes[0]] if is_whole_view else node
    readers = (node for node in backward if not is_size(node))
    needed = {bases[operand] for reader in readers for operand in reader.all_input_nodes}
    steps: dict[Node, int] = {}
    """How many operations lead to a value from those that are saved anyway."""
    for node in (node for node in joint.nodes if node not in backward and bases[node] is node):
        before = [steps.get(bases[operand], _LONGEST_CHAIN) for operand in node.all_input_nodes]
        is_part = node.target is operator.getitem
        length = max(before, default=0) + (not is_part)
        if (is_part and 0 < length < _LONGEST_CHAIN) or (
            _is_cheap(node) and length < _LONGEST_CHAIN
        ):
            steps[node] = length
        elif node in needed or is_size(node):
            steps[node] = 0
    for node in reversed(joint.nodes):
        if node not in backward and bases[node] in needed and steps.get(bases[node]):
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
            needed.update(bases[operand] for operand in node.all_input_nodes)


def mark_backward(joint: Graph) -> None:
    """PyTorch leaves the backward method of a custom function untagged, but traces it last."""
    has_begun = False
    for node in joint.nodes:
        tag = node.meta.get("partitioner_tag") or ""
        gradients = (n for n in node.all_input_nodes if n.name.startswith("tangents"))
        has_begun = has_begun or tag == "is_backward" or any(gradients)
        is_untagged = not tag and node.op == "call_function"
        node.meta[_BACKWARD] = "backward" in tag or (has_begun and is_untagged)


def is_backward(node: Node) -> bool:
    """Ask after `mark_backward`."""
    return bool(node.meta.get(_BACKWARD))


def is_checkpointed(node: Node) -> bool:
    """Whether the user has it computed again. Ask before `mark_cheap_values`."""
    policies = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE
    return node.meta.get("recompute") in policies


def is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt)


def _is_cheap(node: Node) -> bool:
    """False where a checkpoint has decided already."""
    op = node.target
    return (
        isinstance(op, OpOverload)
        and (torch.Tag.pointwise in op.tags or op in _NORMALISATIONS)
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not op._schema.is_mutable
        and "recompute" not in node.meta
        and bool(lowering_of(op) or decomposition_of(op))
    )
