"""Changes to Dynamo's graph where AOTAutograd would trace other results than eager gives."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from axloom.frontend.torch.aten.nodes import example_of, graphs_in, operation_name, storage_of
from axloom.frontend.torch.rewrites.decompositions import is_row_major, sequence_aliased_updates
from axloom.frontend.torch.rewrites.resizing import resize_as_eager


def correct_for_tracing(module: GraphModule) -> None:
    sequence_aliased_updates(module)
    for each in graphs_in(module):
        fill_diagonals_as_views(each)
        resize_as_eager(each)
        keep_updated_strides(each)


# `x.fill_diagonal_(v)` becomes `x.diagonal().fill_(v)`.
#
# PyTorch would trace it as a window on the storage, at an offset that nothing guards.


def fill_diagonals_as_views(module: GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target in ("fill_diagonal_", Tensor.fill_diagonal_):
            node.op, node.target = "call_function", _fill_diagonal
            module.recompile()


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    diagonal = x
    while diagonal.dim() > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    if wrap and x.dim() == 2:
        # A tall matrix has further diagonals, with one row left out after each.
        for first in range(x.shape[1] + 1, x.shape[0], x.shape[1] + 1):
            x[first:].diagonal().fill_(fill_value)
    return x


# Keeps the strides of a tensor that the graph makes and then updates in place.
#
#     y.masked_fill_(mask, 0)     =>     y.copy_(y.clone().masked_fill_(mask, 0))
#
# AOTAutograd would go on with the result of `masked_fill`, which is row-major whatever `y` was.
# That shows in the strides of results, and in what `as_strided` reads. The copies fold away.

_LEFT_ALONE = ("copy_", "requires_grad_")


def keep_updated_strides(module: GraphModule) -> None:
    graph = module.graph
    arguments = {None, *map(storage_of, graph.find_nodes(op="placeholder"))}
    reorders_an_argument = False
    for node in graph.nodes:
        if "out" in node.kwargs:
            written, wrap = node.kwargs["out"], _filling_a_copy
        elif node.args and _may_change_strides(node):
            written, wrap = node.args[0], _updating_a_copy
        else:
            continue
        if type(example := example_of(written)) is not FakeTensor:
            continue
        if storage_of(written) in arguments:
            # The write must stay as narrow as it was written, so the results are put right instead.
            reorders_an_argument |= not is_row_major(example)
            continue
        function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        with graph.inserting_before(node):
            wrapped = graph.call_function(wrap(function), node.args, node.kwargs)
        node.replace_all_uses_with(wrapped, propagate_meta=True)
        graph.erase_node(node)
        module.recompile()
    if reorders_an_argument:
        _lay_out_results(module, arguments)


def _lay_out_results(module: GraphModule, arguments: Container[object]) -> None:
    """Give eager's order of axes to each result that shares its memory with nothing."""
    output = module.graph.output_node()
    storages = list(map(storage_of, output.all_input_nodes))
    for result, storage in zip(output.all_input_nodes, storages):
        example = example_of(result)
        is_own = storage not in arguments and storages.count(storage) == 1
        if is_own and type(example) is FakeTensor and example._base is None:
            order = sorted(range(example.dim()), key=example.stride, reverse=True)
            with module.graph.inserting_before(output):
                ordered = module.graph.call_function(_in_order, (result, order))
            ordered.meta.update(result.meta)
            output.replace_input_with(result, ordered)
    module.recompile()


def _in_order(x: Tensor, order: list[int]) -> Tensor:
    if is_row_major(x.permute(*order) if order else x):
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _may_change_strides(node: Node) -> bool:
    name, x = operation_name(node), example_of(node.args[0])
    if x is None or not name.endswith("_") or name.startswith("_") or name in _LEFT_ALONE:
        return False
    packet = getattr(torch.ops.aten, name, None)
    tags = packet and getattr(packet, packet.overloads()[0]).tags
    if not tags or torch.Tag.inplace_view in tags or storage_of(node.args[0]) is None:
        return False
    follows_operand = torch.Tag.pointwise in tags and name != "masked_fill_"
    # A part is scattered into the whole, which keeps its strides.
    is_whole = statically_known_true(x.numel() * x.itemsize == x.untyped_storage().nbytes())
    return is_whole and not follows_operand


def _updating_a_copy(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def update(x: Tensor, *args: Any, **options: Any) -> Any:
        if is_row_major(x):
            return function(x, *args, **options)
        return x.copy_(function(x.clone(), *args, **options))

    return update


def _filling_a_copy(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def fill(*args: Any, out: Tensor, **options: Any) -> Tensor:
        copy = function(*args, out=out.clone(), **options)
        return out.resize_(copy.shape).copy_(copy) if copy.shape != out.shape else out.copy_(copy)

    return fill
