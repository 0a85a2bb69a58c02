"""The operators on lists of tensors that optimisers use, as one operation for each tensor.

That is how PyTorch runs them on the CPU. Applied while tracing, it lets each tensor's whole update
fuse into one loop nest, and the nests share a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.layouts import is_compiled_for
from axloom.frontend.torch.rewrites.examples import example_of

aten = torch.ops.aten

_LIKE_TORCH = """
    abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor frac
    lerp lgamma log log10 log1p log2 max mul neg reciprocal round rsqrt sigmoid sign sin sinh
    sqrt sub tan tanh trunc
"""
_ON_ONE_TENSOR: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _LIKE_TORCH.split()},
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "pow": lambda a, b: torch.pow(a, b) if isinstance(a, Tensor) else torch.pow(a, b).contiguous(),
    "zero": torch.zeros_like,
}


def _one_by_one(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Other devices keep their fused kernels, and arguments that do not match keep their error."""
    counts = {len(arg) for arg in args if isinstance(arg, list | tuple)}
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    if (
        len(counts) != 1
        or not tensors
        or not all(is_compiled_for(tensor.device) for tensor in tensors)
        or any(isinstance(arg, Tensor) and arg.dim() for arg in args)
    ):
        return NotImplemented
    return [
        function(*(arg[k] if isinstance(arg, list | tuple) else arg for arg in args), **kwargs)
        for k in range(counts.pop())
    ]


def _functional_overloads(name: str) -> list[OpOverload]:
    packet = getattr(aten, f"_foreach_{name}", None)  # Some are new in PyTorch 2.13.
    overloads = (getattr(packet, each) for each in packet.overloads()) if packet else ()
    return [op for op in overloads if not op._schema.is_mutable]


FOREACH: dict[OpOverload, Callable[..., Any]] = {
    op: functools.partial(_one_by_one, function)
    for name, function in _ON_ONE_TENSOR.items()
    for op in _functional_overloads(name)
}


def sequence_aliased_updates(module: GraphModule) -> None:
    """Part each in-place call in Dynamo's graph whose later steps may read what earlier ones write.

    Eager goes through the lists in order, and AOTAutograd would have it read them all first.
    """
    graph = module.graph
    for node in filter(_may_read_its_own_writes, list(graph.nodes)):
        written = cast(list[Node], node.args[0])
        with graph.inserting_before(node):
            for k in range(len(written)):
                args = ([arg[k]] if isinstance(arg, list | tuple) else arg for arg in node.args)
                graph.node_copy(node).args = tuple(args)
        node.target, node.args, node.kwargs = list, (written,), {}
        module.recompile()


def _may_read_its_own_writes(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    if not (name.startswith("_foreach_") and name.endswith("_") and node.args):
        return False
    lists = [arg for arg in node.args if isinstance(arg, list | tuple)]
    others = [example_of(arg) for arg in tree_leaves(node.kwargs) + list(node.args)]
    if len(set(map(len, lists))) != 1 or any(t is not None and t.dim() for t in others):
        return False
    written: set[StorageWeakRef] = set()
    for step in zip(*lists):
        if not written.isdisjoint(_storages([*map(example_of, step), *others])):
            return True
        written.update(_storages([example_of(step[0])]))
    return False


def _storages(examples: list[Tensor | None]) -> list[StorageWeakRef]:
    return [StorageWeakRef(each.untyped_storage()) for each in examples if each is not None]
