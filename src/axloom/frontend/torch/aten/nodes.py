"""Facts about fx nodes: their source lines, example values, shared memory and annotations."""

from __future__ import annotations

import functools
import operator
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node, traceback
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from axloom.ir.graph import Origin

aten = torch.ops.aten

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_UNDECLARED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_BARRIER, _MESH_DIMS = "axloom_barrier", "axloom_mesh_dims"
STACK_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*(?:\n +(?!File ")(\S.*))?')
FRAMEWORK_FOLDERS = tuple(
    sys.modules[package].__path__[0] + os.sep for package in ("torch", "axloom")
)


def origin_of(node: Node) -> Origin:
    operation = getattr(node.target, "overloadpacket", node.target)
    name = getattr(operation, "__name__", str(operation))
    return Origin(name, *_user_frame(node.meta.get("stack_trace") or ""))


@functools.lru_cache(maxsize=1024)
def _user_frame(stack_trace: str) -> tuple[str, int, str]:
    for file, line, code in reversed(STACK_FRAME.findall(stack_trace)):
        if not file.startswith(FRAMEWORK_FOLDERS):
            return file, int(line), code.strip()
    return "", 0, ""


def is_view(node: Node) -> bool:
    """Whether `node` lies in the memory of its first argument."""
    target = node.target
    if target is operator.getitem:
        return is_view(cast(Node, node.args[0]))
    # A gradient may take the conjugate of a Python number.
    if not isinstance(target, OpOverload) or not node.all_input_nodes:
        return False
    return target.is_view or target.overloadpacket in _UNDECLARED_VIEWS


def example_tensors(module: GraphModule) -> Iterator[tuple[Node, torch.Tensor]]:
    for node in module.graph.nodes:
        example = node.meta.get("val")
        for leaf in tree_leaves(example) if isinstance(example, list | tuple) else [example]:
            if isinstance(leaf, torch.Tensor):
                yield node, leaf


def example_of(argument: object, key: str = "example_value") -> Tensor | None:
    """The fake tensor of a node, if it is strided. `key` is Dynamo's; an ATen graph's is "val"."""
    example = argument.meta.get(key) if isinstance(argument, Node) else None
    return example if isinstance(example, Tensor) and example.layout is torch.strided else None


def storage_of(argument: object, key: str = "example_value") -> StorageWeakRef | None:
    example = example_of(argument, key)
    if example is None or torch._C._functorch.is_functorch_wrapped_tensor(example):
        return None
    return StorageWeakRef(example.untyped_storage())


def tensors_in_memory(value: Any) -> Iterator[Tensor]:
    """`value`, if it is a strided tensor. A wrapper subclass gives the tensors inside it."""
    if type(value) not in PLAIN_TYPES and is_traceable_wrapper_subclass(value):
        for name in value.__tensor_flatten__()[0]:
            yield from tensors_in_memory(getattr(value, name))
    elif isinstance(value, Tensor) and value.layout is torch.strided:
        yield value


def argument_named(node: Node, name: str) -> Any:
    """What a call of an operator passes for this parameter of its schema, or None."""
    names = (parameter.name for parameter in cast(OpOverload, node.target)._schema.arguments)
    return dict(zip(names, node.args)).get(name, node.kwargs.get(name))


def calls_of(graph: Graph, target: Any) -> list[Node]:
    return list(graph.find_nodes(op="call_function", target=target))


def graphs_in(module: GraphModule) -> list[GraphModule]:
    """`module`, and the bodies of its checkpoints, branches and loops."""
    return [each for each in module.modules() if isinstance(each, GraphModule)]


def nodes_in(module: GraphModule) -> Iterator[Node]:
    return (node for each in graphs_in(module) for node in each.graph.nodes)


def weight_positions(module: GraphModule, examples: Sequence[Any]) -> frozenset[int]:
    """Which arguments of Dynamo's graph are parameters or buffers, and so may be frozen."""
    arguments = enumerate(zip(module.graph.find_nodes(op="placeholder"), examples))
    return frozenset(k for k, (node, example) in arguments if _is_weight(node, example))


def _is_weight(node: Node, example: Any) -> bool:
    is_wrapper = bool(is_traceable_wrapper_subclass(example))
    if is_wrapper and isinstance(example, torch.nn.Parameter):
        return True
    if type(example) is not torch.Tensor and not is_wrapper:
        return type(example) is torch.nn.Parameter
    holder = getattr(getattr(node, "_dynamo_source", None), "base", None)
    is_buffer = type(holder).__name__ == "UnspecializedParamBufferSource"
    # A buffer may be a model's state, so it counts only if a write to it would be noticed. Batch
    # norm's writes do not advance version counters, and only the CPU's memory is compared.
    return is_buffer and example.is_cpu and not example.is_inference()


def operation_name(node: Node) -> str:
    """The name of what `node` calls, which is the same for a method, a function and an operator."""
    if node.op not in ("call_function", "call_method"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0]


# `axloom.barrier` and `axloom.shard` are traced as annotated aliases rather than as new operators.
# So each shares memory with its argument, as in eager, and autograd and other back ends accept it.


def barrier(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor`. axloom fuses nothing that reads the result with what computes it."""
    if not torch.compiler.is_compiling() or tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_BARRIER: True}):
        alias: torch.Tensor = aten.alias.default(tensor)
    return alias


def is_barrier(node: Node) -> bool:
    return node.target is aten.alias.default and _BARRIER in node.meta.get("custom", ())


def shard(tensor: torch.Tensor, mesh_dims: tuple[str | None, ...], glob: str = "") -> torch.Tensor:
    if tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_MESH_DIMS: (mesh_dims, glob)}):
        marked = aten.alias.default(tensor)
    # After a write, PyTorch makes a tensor's chain of views again, each with the annotations of the
    # last. A second alias, with none, keeps the annotation from spreading to the others.
    alias: torch.Tensor = aten.alias.default(marked)
    return alias


def mesh_dims_of(node: Node) -> tuple[tuple[str | None, ...], str] | None:
    """With the glob that asked for them, if one did."""
    is_alias = node.target is aten.alias.default
    return node.meta.get("custom", {}).get(_MESH_DIMS) if is_alias else None
