"""Leaving an operation to PyTorch, as an external call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.layouts import OPAQUE, Layout, conformer
from axloom.frontend.torch.aten.values import Handover, Values
from axloom.frontend.torch.cuda_library import QUICKER_CALLS
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, dense_strides
from axloom.ops import Unsupported

_WRITING_A_PART = """
    index_put index_add index_copy index_fill index_reduce put masked_fill masked_scatter scatter
    scatter_add scatter_reduce slice_scatter select_scatter diagonal_scatter as_strided_scatter
"""
_PARTIAL = {getattr(torch.ops.aten, name) for name in _WRITING_A_PART.split()}


def fall_back(
    build: GraphBuilder, values: Values, node: Node, reason: str, is_library: bool = False
) -> Any:
    """Add an external call that runs `node`, and return what stands for its value."""
    handover = Handover(values, is_for_library=is_library)
    function, named = relative_call(node)
    function = QUICKER_CALLS.get(function, function) if is_library else function
    args, kwargs = handover.recipe(node.args), handover.recipe(named)
    example = node.meta.get("val")
    unpacked = isinstance(example, list | tuple) and all(
        user.target is operator.getitem for user in node.users
    )
    examples = list(node.meta["val"]) if unpacked else [example]
    # PyTorch's predictions for results that nobody reads are not always true.
    used = sorted({_position(user, unpacked) for user in node.users})
    read = {_position(user, unpacked) for user in node.users if not _only_returns(user, unpacked)}
    if node.meta.get("unbacked_bindings"):
        read.clear()
    # A result that is only returned keeps the strides it has, even if others were predicted.
    layouts = [layout_or_opaque(examples[k], values) if k in read else OPAQUE for k in used]

    conformers = list(zip(used, map(conformer, layouts)))

    def call(tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        returned = function(*args(tensors, sizes), **(kwargs(tensors, sizes) if named else named))
        results = returned if unpacked else [returned]
        return [conformed(results[k], sizes) for k, conformed in conformers]

    is_partial = getattr(node.target, "overloadpacket", None) in _PARTIAL
    base = values.of[cast(Node, node.args[0])] if is_partial else None
    facts = {"replaces_part_of": base, "may_return_views": _may_share_memory(node)}
    tensors = build.external(list(handover.slots), layouts, call, reason, is_library, **facts)
    results = dict(zip(used, tensors))
    return [results.get(k) for k in range(len(examples))] if unpacked else results.get(0)


def copied_at_once(build: GraphBuilder, view: Any) -> Any:
    """For kernels to read in place of a view that PyTorch made, in a graph that updates inputs.

    The view may lie in one of those, and the compiler would not know that an update changes it.
    """
    if not isinstance(view, Tensor) or view.dtype is DType.OPAQUE:
        return view

    def call(tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> list[Any]:
        return [tensors[0].clone(memory_format=torch.contiguous_format)]

    layout = Layout(view.shape, view.dtype, dense_strides(view.shape))
    return build.external([view], [layout], call, "it views a tensor that is updated in place")[0]


def _may_share_memory(node: Node) -> bool:
    """Whether a result may lie in an operand. One that is not a plain tensor may hold it."""

    def tensors(nodes: Sequence[Node]) -> list[torch.Tensor]:
        examples = tree_leaves([each.meta.get("val") for each in nodes])
        return [example for example in examples if isinstance(example, torch.Tensor)]

    operands = (t for t in tensors(node.all_input_nodes) if t.layout is torch.strided)
    storages = {StorageWeakRef(t.untyped_storage()) for t in operands}
    return any(
        t.layout is not torch.strided or StorageWeakRef(t.untyped_storage()) in storages
        for t in tensors([node])
    )


def _position(user: Node, unpacked: bool) -> int:
    return cast(int, user.args[1]) if unpacked else 0


def _only_returns(user: Node, unpacked: bool) -> bool:
    return all(reader.op == "output" for reader in (user.users if unpacked else [user]))


def layout_or_opaque(example: Any, values: Values) -> Layout:
    try:
        return values.layouts.of(example)
    except Unsupported:
        return OPAQUE


# The views that a custom operator writes to.
#
# PyTorch's stand-in for such an operator cuts them from their bases, at positions that count from
# the start of the storage as it was traced. Nothing guards where an argument lies in its storage,
# and a computed tensor starts its own, so here they count from the base.


def relative_call(node: Node) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function that runs `node`, and its keyword arguments."""
    function = cast(Callable[..., Any], node.target)
    kwargs: dict[str, Any] = dict(node.kwargs)
    if function is not auto_functionalized_v2:
        return function, kwargs
    strided: dict[str, int] = {}
    for view in (key.removesuffix("_base_index") for key in kwargs if key.endswith("_base_index")):
        if (number := kwargs[f"{view}_base_index"]) is None:
            continue
        base = _example(kwargs["_all_bases"][number])
        if (key := f"{view}_storage_offset") in kwargs:
            kwargs[key], strided[key] = _example(kwargs[key]) - base.storage_offset(), number
        elif (axis := kwargs.get(f"{view}_slice_dim")) is not None:
            for key in (f"{view}_slice_start", f"{view}_slice_end"):
                kwargs[key] = _example(kwargs[key]) - base.storage_offset() // base.stride(axis)

    def call(*args: Any, **given: Any) -> Any:
        for key, number in strided.items():
            given[key] += given["_all_bases"][number].storage_offset()
        return function(*args, **given)

    return call, kwargs


def _example(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument
