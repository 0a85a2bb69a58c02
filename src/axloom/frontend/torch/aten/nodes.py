"""Facts about fx nodes: the user's line, the example value, and which nodes share memory."""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, traceback
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from axloom.ir.graph import Origin

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*(?:\n +(?!File ")(\S.*))?')
FRAMEWORK_FOLDERS = tuple(
    sys.modules[package].__path__[0] + os.sep for package in ("torch", "axloom")
)


def origin_of(node: Node) -> Origin:
    operation = getattr(node.target, "overloadpacket", node.target)
    name = getattr(operation, "__name__", str(operation))
    return Origin(name, *_user_frame(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _user_frame(stack_trace: str) -> tuple[str, int, str]:
    for file, line, code in reversed(_FRAME.findall(stack_trace)):
        if not file.startswith(FRAMEWORK_FOLDERS):
            return file, int(line), code.strip()
    return "", 0, ""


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


def example_tensors(module: GraphModule) -> Iterator[tuple[Node, torch.Tensor]]:
    for node in module.graph.nodes:
        example = node.meta.get("val")
        for leaf in tree_leaves(example) if isinstance(example, list | tuple) else [example]:
            if isinstance(leaf, torch.Tensor):
                yield node, leaf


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


# `axloom.barrier` for PyTorch tensors.
#
# It is traced as an annotated alias rather than as an operator of its own. So it shares memory with
# its argument as it does in eager, and autograd and every other back end already understand it.

_BARRIER = "axloom_barrier"


def barrier(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor. axloom fuses nothing that reads the result with what computes it."""
    if not torch.compiler.is_compiling() or tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_BARRIER: True}):
        alias: torch.Tensor = torch.ops.aten.alias.default(tensor)
    return alias


def is_barrier(node: Node) -> bool:
    return node.target is torch.ops.aten.alias.default and _BARRIER in node.meta.get("custom", ())


_MESH_DIMS = "axloom_mesh_dims"


def shard(tensor: torch.Tensor, mesh_dims: tuple[str | None, ...]) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_MESH_DIMS: mesh_dims}):
        marked = torch.ops.aten.alias.default(tensor)
    # After a write, every view behind a tensor is made again with the marks of the last.
    alias: torch.Tensor = torch.ops.aten.alias.default(marked)
    return alias


def mesh_dims_of(node: Node) -> tuple[str | None, ...] | None:
    is_alias = node.target is torch.ops.aten.alias.default
    return node.meta.get("custom", {}).get(_MESH_DIMS) if is_alias else None
