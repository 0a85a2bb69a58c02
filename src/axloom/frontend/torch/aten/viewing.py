"""Which nodes of an ATen graph share their memory in eager."""

from __future__ import annotations

import operator
from typing import cast

import torch
from torch._ops import OpOverload
from torch.fx import Node

aten = torch.ops.aten

_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


def is_view(node: Node) -> bool:
    """Whether `node` lies in the memory of its first argument."""
    target = node.target
    if target is operator.getitem:
        return is_view(cast(Node, node.args[0]))
    return isinstance(target, OpOverload) and (
        target.is_view or target.overloadpacket in _UNDECLARED_VIEWS
    )


def viewed_node(node: Node) -> Node:
    """The node that owns the memory of `node`."""
    while is_view(node):
        node = cast(Node, node.args[0])
    return node
