"""PyTorch lets a GPU's elementwise operations take a CPU's tensor that has no axes, as a number."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from axloom.frontend.torch.layouts import IR_DTYPES, Layout
from axloom.frontend.torch.values import Handover, Recipe, Values
from axloom.ir.builder import GraphBuilder
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol


def uploaded_numbers(build: GraphBuilder, values: Values, node: Node) -> dict[Node, Tensor]:
    """For each such operand of `node`, a copy on the GPU."""
    device, example = values.sizes.device, node.meta.get("val")
    op, result = node.target, example[0] if isinstance(example, list) and example else example
    takes_numbers = isinstance(op, OpOverload) and (
        torch.Tag.pointwise in op.tags or op.name() == "axloom::loop_kernel"
    )
    if not (takes_numbers and isinstance(result, torch.Tensor) and result.is_cuda):
        return {}
    copies = {}
    for operand in node.all_input_nodes:
        number = operand.meta.get("val")
        is_number = isinstance(number, torch.Tensor) and number.is_cpu and not number.dim()
        if is_number and number is not None and number.dtype in IR_DTYPES:
            handover = Handover(values)
            call = functools.partial(_filled, handover.recipe(operand), device)
            layout, reason = Layout((), IR_DTYPES[number.dtype], ()), "a number goes to the GPU"
            (copies[operand],) = build.external(list(handover.slots), [layout], call, reason, True)
    return copies


def _filled(
    recipe: Recipe, device: torch.device, tensors: Sequence[Any], sizes: Mapping[Symbol, int]
) -> list[torch.Tensor]:
    """A copy would wait for the stream."""
    number = recipe(tensors, sizes)
    return [torch.full((), number.item(), dtype=number.dtype, device=device)]
