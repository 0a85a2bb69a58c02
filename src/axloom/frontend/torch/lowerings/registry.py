"""The table of lowerings.

A lowering takes a `Site` and then the operator's arguments as its schema lists them, defaults
filled in. Tensors arrive as the graph's tensors and symbolic sizes as indices. It returns one
tensor or several, or raises `Unsupported`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from axloom.frontend.torch.aten.layouts import Layout, SizeTranslator
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor
from axloom.ops import require

aten = torch.ops.aten
prims = torch.ops.prims

Rule = TypeVar("Rule", bound=Callable[..., Any])

_LOWERINGS: dict[object, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Site:
    """One call of an operator."""

    build: GraphBuilder
    op: OpOverload
    results: tuple[Layout, ...]
    """As PyTorch predicts them."""
    examples: Sequence[Any]
    """The positional arguments as fake tensors, which have eager's strides."""
    sizes: SizeTranslator
    device: torch.device

    @property
    def shape(self) -> Point:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype

    def result(self, element: Callable[[Point], Expr], number: int = 0) -> Tensor:
        """A map with the shape of a result, cast to its dtype."""
        shape, dtype, _ = self.results[number]
        return self.build.map(shape, lambda i: element(i).to(dtype))

    def require_shape(self, shape: Shape, wanted: Shape) -> None:
        """For what eager checks and its fake tensors do not. Declining lets eager raise."""
        same = len(shape) == len(wanted) and all(map(self.sizes.equal, shape, wanted))
        require(same, f"the shape {tuple(shape)} may not be {tuple(wanted)}")

    def require_broadcast(self, shape: Shape, wanted: Shape) -> None:
        trailing = wanted[max(len(wanted) - len(shape), 0) :]
        self.require_shape(shape, [1 if n == 1 else m for n, m in zip(shape, trailing)])


def lowers(*operators: object) -> Callable[[Rule], Rule]:
    """Register a lowering for these overloads, or for every overload of these operators."""

    def register(rule: Rule) -> Rule:
        for operator in operators:
            if _LOWERINGS.setdefault(operator, rule) is not rule:
                raise ValueError(f"{operator} has two lowerings")
        return rule

    return register


def lowering_of(op: OpOverload) -> Callable[..., Any] | None:
    return _LOWERINGS.get(op) or _LOWERINGS.get(op.overloadpacket) or _LOWERINGS.get(op.name())
