"""The fake tensors that Dynamo has noted on the nodes of its graph."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef


def example_of(argument: object) -> Tensor | None:
    example = argument.meta.get("example_value") if isinstance(argument, Node) else None
    return example if isinstance(example, Tensor) and example.layout is torch.strided else None


def storage_of(argument: object) -> StorageWeakRef | None:
    example = example_of(argument)
    if example is None or torch._C._functorch.is_functorch_wrapped_tensor(example):
        return None
    return StorageWeakRef(example.untyped_storage())


def graphs_in(module: GraphModule) -> list[GraphModule]:
    """Itself, and the bodies of its checkpoints, branches and loops."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def operation_name(node: Node) -> str:
    """The same for a method, a function and an ATen operator."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]
