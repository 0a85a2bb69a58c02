"""`axloom.barrier` for PyTorch tensors.

It is traced as an annotated alias rather than as an operator of its own. So it shares memory with
its argument as it does in eager, and autograd and every other back end already understand it.
"""

from __future__ import annotations

import torch
from torch.fx import Node, traceback

_MARK = "axloom_barrier"


def barrier(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor. axloom fuses nothing that reads the result with what computes it."""
    if not torch.compiler.is_compiling() or tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_MARK: True}):
        alias: torch.Tensor = torch.ops.aten.alias.default(tensor)
    return alias


def is_barrier(node: Node) -> bool:
    return node.target is torch.ops.aten.alias.default and _MARK in node.meta.get("custom", ())
