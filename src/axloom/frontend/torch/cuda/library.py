"""What a GPU leaves to the libraries that PyTorch calls: cuBLAS, cuDNN, flash attention and CUB."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.unsupported import Unsupported, require
from axloom.ir import graph
from axloom.ir.cost import tileable_factors

aten = torch.ops.aten

CONVOLVES = "cuDNN convolves"
_MATMUL = "cuBLAS multiplies matrices"
_REASONS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "_int_mm"), _MATMUL),
    **dict.fromkeys(("convolution", "convolution_backward"), CONVOLVES),
    **dict.fromkeys(("_native_multi_head_attention", "_transformer_encoder_layer_fwd"), _MATMUL),
}
_ATTENTION = ("_scaled_dot_product_", "_flash_attention_", "_efficient_attention_")

QUICKER_CALLS: dict[object, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
    aten.baddbmm.default: torch.baddbmm,
    aten.convolution.default: torch.convolution,
}
"""The same operators, by bindings that take microseconds less."""


class LibraryCall(Unsupported):
    """Declines an operation, but not for want of a lowering."""


def leave_to_library(node: Node, device: torch.device) -> None:
    if not isinstance(node.target, OpOverload) or node.target.namespace != "aten":
        return
    name = node.target._opname
    reason = "PyTorch's flash kernels attend" if name.startswith(_ATTENTION) else _REASONS.get(name)
    results = (each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor))
    if reason and any(result.device == device for result in results):
        raise LibraryCall(reason)


def leave_if_slower(lowered: Sequence[graph.Node]) -> None:
    """Judges an operation by the nodes that it has become."""
    for node in lowered:
        for part in node.nodes if isinstance(node, graph.Composite) else [node]:
            if isinstance(part, graph.Scan):
                raise LibraryCall("CUB scans in parallel")
            if isinstance(part, graph.Compute) and tileable_factors(part):
                raise LibraryCall(_MATMUL)
            if isinstance(part, graph.Scatter):
                is_free = not torch.are_deterministic_algorithms_enabled()
                require(is_free, "threads would scatter in any order, and results must repeat")
