"""The table of lowerings.

A lowering takes a `Site` and then the operator's arguments as its schema lists them, defaults
filled in. Tensors arrive as the graph's tensors and symbolic sizes as indices. It returns one
tensor or several, or raises `Unsupported`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch._ops import OpOverload

from axloom.frontend.torch.layouts import Layout
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor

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
    argument_strides: Callable[[], Point]
    """The strides that the first argument has in eager."""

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


def lowers(*operators: object) -> Callable[[Rule], Rule]:
    """Register a lowering for these overloads, or for every overload of these operators."""

    def register(rule: Rule) -> Rule:
        for operator in operators:
            if _LOWERINGS.setdefault(operator, rule) is not rule:
                raise ValueError(f"{operator} has two lowerings")
        return rule

    return register


def lowering_of(op: OpOverload) -> Callable[..., Any] | None:
    return _LOWERINGS.get(op) or _LOWERINGS.get(op.overloadpacket)
