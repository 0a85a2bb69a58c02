"""Changes to Dynamo's graph where AOTAutograd would trace other results than eager gives."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses import FakeTensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.decompositions import is_row_major
from axloom.frontend.torch.aten.nodes import example_of, graphs_in, operation_name, storage_of

aten = torch.ops.aten

_LEFT_ALONE = ("copy_", "requires_grad_")


def correct_for_tracing(module: GraphModule) -> None:
    for each in graphs_in(module):
        _sequence_aliased_updates(each)
        for node in each.graph.nodes:
            if node.target in ("fill_diagonal_", Tensor.fill_diagonal_):
                node.op, node.target = "call_function", _fill_diagonal
            elif node.target is torch.lstm:
                node.target = _lstm_by_steps
            elif node.target in (functional.pad, torch._C._nn.pad):
                _keep_volume_layout(node)
        _keep_updated_strides(each)
        each.recompile()


def _sequence_aliased_updates(module: GraphModule) -> None:
    """Split each in-place `foreach` call in which a later step may read what an earlier one writes.

        _foreach_add_([a, b], [c, a])     =>     _foreach_add_([a], [c]); _foreach_add_([b], [a])

    Eager goes through the lists in order, whereas AOTAutograd would read them all first.
    """
    graph = module.graph
    for node in filter(_may_read_its_own_writes, list(graph.nodes)):
        written = cast(list[Node], node.args[0])
        with graph.inserting_before(node):
            for k in range(len(written)):
                args = ([arg[k]] if isinstance(arg, list | tuple) else arg for arg in node.args)
                graph.node_copy(node).args = tuple(args)
        node.target, node.args, node.kwargs = list, (written,), {}


def _may_read_its_own_writes(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    if not (name.startswith("_foreach_") and name.endswith("_") and node.args):
        return False
    lists = [arg for arg in node.args if isinstance(arg, list | tuple)]
    others: list[Any] = [
        arg for arg in (*tree_leaves(node.kwargs), *node.args) if example_of(arg) is not None
    ]
    if len(set(map(len, lists))) != 1 or any(arg.meta["example_value"].dim() for arg in others):
        return False
    written: set[object] = set()
    for step in zip(*lists):
        if (written - {None}).intersection(map(storage_of, (*step, *others))):
            return True
        written.add(storage_of(step[0]))
    return False


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Tensor:
    """Writes to a view, where PyTorch would address the storage at an unguarded offset."""
    diagonal = x
    while diagonal.dim() > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    if wrap and x.dim() == 2:
        # A tall matrix has further diagonals, with one row left out after each.
        for first in range(x.shape[1] + 1, x.shape[0], x.shape[1] + 1):
            x[first:].diagonal().fill_(fill_value)
    return x


def _lstm_by_steps(*args: Any, **kwargs: Any) -> Any:
    """Traces as matmuls and gates, as a GRU does. oneDNN's single operator would fall back, and
    hands its backward pass a workspace of a size that tracing cannot know."""
    is_traced = any(map(is_fake, tree_leaves((args, kwargs))))
    with without_onednn() if is_traced else contextlib.nullcontext():
        return torch.lstm(*args, **kwargs)


def _keep_volume_layout(pad: Node) -> None:
    """State the layout of a channels-last volume that is padded from its own elements.

    AOTAutograd chooses the layouts of incoming gradients before any decomposition has corrected
    this one. It would transpose the gradient, and the backward pass would transpose it back.
    """
    given = dict(zip(("input", "pad", "mode"), pad.args)) | pad.kwargs
    x, layout = example_of(given["input"]), torch.channels_last_3d
    is_copied = given.get("mode") in ("reflect", "replicate")
    if is_copied and type(x) is FakeTensor and suggest_memory_format(x) is layout:
        with pad.graph.inserting_after(pad):
            kept = pad.graph.call_method("contiguous", (pad,), {"memory_format": layout})
        pad.replace_all_uses_with(kept, lambda user: user is not kept, propagate_meta=True)


@contextlib.contextmanager
def without_onednn() -> Iterator[None]:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _keep_updated_strides(module: GraphModule) -> None:
    """Keep the strides of a tensor that the graph makes and then updates in place.

        y.masked_fill_(mask, 0)     =>     y.copy_(y.clone().masked_fill_(mask, 0))

    AOTAutograd would go on with the result of `masked_fill`, which is row-major whatever `y` was.
    That would show in the strides of results and in what `as_strided` reads. The copies fold away.
    """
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
            # A copy would write the whole argument, so the results' strides are corrected instead.
            reorders_an_argument |= not is_row_major(example)
            continue
        function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
        with graph.inserting_before(node):
            wrapped = graph.call_function(wrap(function), node.args, node.kwargs)
        node.replace_all_uses_with(wrapped, propagate_meta=True)
        graph.erase_node(node)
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
    # A write to part of a storage is scattered into the whole, which keeps its strides.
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
