"""The largest graphs that are compiled. Others are refused before any time is spent on them."""

from __future__ import annotations

import warnings

import torch
from torch.fx import GraphModule

from axloom.errors import FallbackError, FallbackWarning
from axloom.frontend.torch.aten.origins import origin_of
from axloom.options import Options

_MOST_AXES = 64
"""As in NumPy, which the reference interpreter runs on."""
_MOST_OPERATIONS = 100_000


def is_within_limits(module: GraphModule, options: Options) -> bool:
    """If not, it warns, or under `strict` raises."""
    excess = _excess(module)
    if excess and options.strict:
        raise FallbackError(f"this code cannot be compiled: {excess}")
    if excess:
        warnings.warn(f"this code runs in eager PyTorch: {excess}", FallbackWarning, stacklevel=2)
    return excess is None


def _excess(module: GraphModule) -> str | None:
    count = sum(node.op.startswith("call") for node in module.graph.nodes)
    if count > _MOST_OPERATIONS:
        return (
            f"it has {count:,} operations, and axloom's limit is {_MOST_OPERATIONS:,}\n"
            "Keep a long loop in Python, and compile its step."
        )
    for node in reversed(module.graph.nodes):  # An operation has a line, and an argument has none.
        example = node.meta.get("example_value")
        if isinstance(example, torch.Tensor) and example.dim() > _MOST_AXES:
            origin = origin_of(node)
            return (
                f"a tensor has {example.dim()} axes, and axloom's limit is {_MOST_AXES}\n"
                f"{origin.quoted}\n"
                "Merge some axes with reshape, outside the compiled code."
            )
    return None
