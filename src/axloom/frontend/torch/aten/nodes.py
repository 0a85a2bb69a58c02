"""Facts about fx nodes: the user's line, the example value, and which nodes share memory."""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
from typing import cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef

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
