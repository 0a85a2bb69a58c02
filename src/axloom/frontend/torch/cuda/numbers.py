"""PyTorch lets a GPU's operations take a CPU's tensor that has no axes, as a number.

    y = x * (1 - rate)     =>     y = x * (1 - upload(rate))

Each is uploaded once, and the arithmetic that only the GPU needs is done there, where it fuses.
A constant, as in `x[mask] = 1.0`, needs no upload.
"""

from __future__ import annotations

import copy
import operator
from typing import Any, cast

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import GraphModule, Node

from axloom.frontend.torch.aten.layouts import IR_DTYPES

aten = torch.ops.aten

_CONVERSIONS = ("_to_copy", "convert_element_type")
_MAKING = (*_CONVERSIONS, "full", "ones", "zeros", "scalar_tensor")
_TAKING = (*_CONVERSIONS, "copy", "fill", "masked_fill", "index_fill", "index_put", "loop_kernel")
"""These two are beside the elementwise operations."""


def upload(number: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy would wait for the stream."""
    return torch.full((), number.item(), dtype=number.dtype, device=device)


def with_numbers_on(device: torch.device, module: GraphModule) -> GraphModule:
    if device.type == "cpu" or not any(map(_is_number, module.graph.nodes)):
        return module
    graph = copy.deepcopy(module.graph)
    for node in filter(_is_number, reversed(list(graph.nodes))):
        takers = [user for user in node.users if _takes_numbers(user, device)]
        if not takers:
            continue
        example = node.meta["val"]
        with example.fake_mode:
            there = torch.empty((), dtype=example.dtype, device=device)
        if len(takers) == len(node.users) and _is_arithmetic(node):
            _move(node, there, module)
            continue
        first = min(takers)
        with graph.inserting_before(first):
            uploaded = graph.call_function(upload, (node, device))
        uploaded.meta.update(stack_trace=first.stack_trace, val=there)
        for taker in takers:
            taker.replace_input_with(node, uploaded)
    return GraphModule(module, graph)


def _move(node: Node, there: torch.Tensor, module: GraphModule) -> None:
    if constant := _constant_in(node):
        with unset_fake_temporarily():
            value = operator.attrgetter(cast(str, constant.target))(module).item()
        node.target, node.args, node.kwargs = aten.full.default, ([], value), {"dtype": there.dtype}
        if not constant.users:
            node.graph.erase_node(constant)
    if any(each.name == "device" for each in cast(Any, node.target)._schema.arguments):
        node.update_kwarg("device", there.device)
    node.meta["val"] = there


def _constant_in(node: Node) -> Node | None:
    sources = node.all_input_nodes if node.target is aten.lift_fresh_copy.default else []
    return next((source for source in sources if source.op == "get_attr"), None)


def _is_number(node: Node) -> bool:
    example = node.meta.get("val")
    is_on_cpu = isinstance(example, FakeTensor) and example.is_cpu
    return is_on_cpu and not node.meta["val"].dim() and node.meta["val"].dtype in IR_DTYPES


def _is_arithmetic(node: Node) -> bool:
    tensors = (n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor))
    return bool(_constant_in(node)) or (_is_among(node, _MAKING) and all(map(_is_number, tensors)))


def _takes_numbers(node: Node, device: torch.device) -> bool:
    example = node.meta.get("val")
    result = example[0] if isinstance(example, list) and example else example
    return _is_among(node, _TAKING) and getattr(result, "device", None) == device


def _is_among(node: Node, names: tuple[str, ...]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace not in ("aten", "prims", "axloom"):
        return False
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op._opname in names or (torch.Tag.pointwise in op.tags and not is_random)
