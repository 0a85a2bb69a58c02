"""Rewrites for operators whose result PyTorch traces with other strides than eager gives it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten


def is_row_major(x: torch.Tensor) -> bool:
    """For certain, and without adding a guard."""
    dense = (math.prod(x.shape[axis + 1 :]) for axis in range(x.dim()))
    return all(statically_known_true(own == wanted) for own, wanted in zip(x.stride(), dense))


def _like_its_operand(op: OpOverload, x: torch.Tensor, *args: Any) -> Any:
    if is_row_major(x):
        return NotImplemented
    return aten.copy(torch.empty_like(x), op(aten.copy(x.new_empty(x.shape), x), *args))


EAGER_STRIDES: dict[OpOverload, Callable[..., Any]] = {
    op: functools.partial(_like_its_operand, op)
    for op in (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
}
