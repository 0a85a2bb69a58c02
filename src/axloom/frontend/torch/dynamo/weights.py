"""Which of a graph's arguments the option `freeze` speaks of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.source import UnspecializedParamBufferSource
from torch.fx import GraphModule


def weight_positions(gm: GraphModule, example_inputs: Sequence[Any]) -> frozenset[int]:
    """Those of parameters and buffers. A cache that is merely marked as static is neither."""
    if not isinstance(gm, GraphModule):
        return frozenset()
    arguments = zip(gm.graph.find_nodes(op="placeholder"), example_inputs)
    return frozenset(
        position
        for position, (node, example) in enumerate(arguments)
        if type(example) is torch.nn.Parameter or _is_buffer(node, example)
    )


def _is_buffer(node: torch.fx.Node, example: Any) -> bool:
    """A buffer may be a model's state, so it counts only if a write to it would be noticed."""
    holder = getattr(getattr(node, "_dynamo_source", None), "base", None)
    is_registered = isinstance(holder, UnspecializedParamBufferSource)
    is_plain = is_registered and type(example) is torch.Tensor
    # Batch norm writes its statistics uncounted, and only the CPU's memory is compared.
    return is_plain and example.is_cpu and not example.is_inference()
