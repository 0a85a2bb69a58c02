"""Freezing the plain tensors inside a weight that is a wrapper subclass, as torchao's are."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, SubclassGetAttrAOTInput
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from axloom.frontend.torch.aten.nodes import tensors_in_memory, weight_positions

_versions: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, int]]
_versions = weakref.WeakKeyDictionary()
"""The version at which each wrapper was last seen, by its storage and its id. A weak reference to a
parameter itself would block its swap."""


def unpacked_positions(aten: GraphModule, positions: Container[int]) -> frozenset[int]:
    """The arguments of an ATen graph that are, or lie inside, Dynamo's at these positions."""
    found = set()
    for position, node in enumerate(aten.graph.find_nodes(op="placeholder")):
        source = node.meta.get("desc")
        while isinstance(source, SubclassGetAttrAOTInput):
            source = source.base
        if isinstance(source, PlainAOTInput) and source.idx in positions:
            found.add(position)
    return frozenset(found)


def counting_inner_writes(
    run: Callable[..., Any], module: GraphModule, examples: Sequence[Any]
) -> Callable[..., Any]:
    """Wraps `run` so that a write to a wrapper counts as one to the frozen tensors inside it.

    PyTorch advances only the wrapper's version counter, which the compiled code never sees.
    """
    weights = weight_positions(module, examples)
    positions = [k for k in weights if is_traceable_wrapper_subclass(examples[k])]

    def counting(*args: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            for position in positions:
                _pass_on_writes(args[position])
        return run(*args)

    return counting if positions else run


def _pass_on_writes(wrapper: torch.Tensor) -> None:
    if not wrapper.is_inference():
        seen, version = _versions.setdefault(wrapper.untyped_storage(), {}), wrapper._version
        if seen.setdefault(id(wrapper), version) != version:
            torch._C._increment_version(list(tensors_in_memory(wrapper)))
            seen[id(wrapper)] = version
