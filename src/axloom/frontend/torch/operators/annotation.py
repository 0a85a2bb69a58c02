"""`axloom.shard` for PyTorch tensors. Like a barrier, it is traced as an annotated alias."""

from __future__ import annotations

import torch
from torch.fx import Node, traceback

_MARK = "axloom_mesh_dims"


def shard(tensor: torch.Tensor, mesh_dims: tuple[str | None, ...]) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_MARK: mesh_dims}):
        marked = torch.ops.aten.alias.default(tensor)
    # After a write, every view behind a tensor is made again with the marks of the last.
    alias: torch.Tensor = torch.ops.aten.alias.default(marked)
    return alias


def mesh_dims_of(node: Node) -> tuple[str | None, ...] | None:
    is_alias = node.target is torch.ops.aten.alias.default
    return node.meta.get("custom", {}).get(_MARK) if is_alias else None
