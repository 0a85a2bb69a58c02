"""What each fx node has become in the graph, and leaving a node to PyTorch as an external call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.layouts import (
    OPAQUE,
    TORCH_DTYPES,
    Layout,
    Layouts,
    SymScalar,
    is_paired,
)
from axloom.frontend.torch.aten.nodes import is_view
from axloom.frontend.torch.aten.storage import NamedTarget
from axloom.frontend.torch.translation.calling import (
    AsComplex,
    Recipe,
    SizeScalar,
    Slot,
    SlotView,
    TorchCall,
)
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, const
from axloom.ir.index import dense_strides
from axloom.ops import Unsupported

aten = torch.ops.aten

_BLANK = (aten.empty_strided.default, aten.new_empty_strided.default)
_WRITING_A_PART = """
    index_put index_add index_copy index_fill index_reduce put masked_fill masked_scatter scatter
    scatter_add scatter_reduce slice_scatter select_scatter diagonal_scatter as_strided_scatter
"""
_PARTIAL = {getattr(aten, name) for name in _WRITING_A_PART.split()}
_QUICKER_CALLS: dict[object, Callable[..., Any]] = {
    getattr(aten, name).default: getattr(torch, name)
    for name in ("mm", "bmm", "addmm", "baddbmm", "convolution")
}
"""The same operators through Python bindings that take a few microseconds less for each call."""


class Values:
    """What each node that has been translated stands for."""

    def __init__(self, build: GraphBuilder, layouts: Layouts) -> None:
        self.of: dict[Node, Any] = {}
        """A tensor of the graph, a symbolic scalar, a Python constant, or a list of these."""
        self.bases: dict[Node, Node] = {}
        """For a view, the node whose memory eager PyTorch would have it share."""
        self.stored: dict[Node, Tensor] = {}
        """The nodes that exist in memory, with eager's strides."""
        self.layouts, self.sizes = layouts, layouts.sizes
        self._build = build
        self._memories: dict[Node, Tensor] = {}

    def base_of(self, node: Node) -> Node:
        return self.bases.get(node, node)

    def layout_of(self, node: Node) -> Layout:
        return self.layouts.of(node.meta["val"])

    def layout_or_opaque(self, example: Any) -> Layout:
        try:
            return self.layouts.of(example)
        except Unsupported:
            return OPAQUE

    def store(self, node: Node) -> Tensor:
        if node not in self.stored:
            layout = self.layout_of(node)
            strides = None if layout.may_overlap else layout.strides
            self.stored[node] = self._build.pin(self.of[node], strides)
        return self.stored[node]

    def overlapping_memory(self, blank: Node) -> Tensor | None:
        """Flat memory for an uninitialised tensor that overlaps itself, and so cannot be pinned."""
        shape, dtype, strides = layout = self.layout_of(blank)
        if layout.may_overlap and blank not in self._memories:
            span = Tensor("", shape, dtype, strides).span
            self._memories[blank] = self._build.pin(
                self._build.map([span], lambda _: const(0, dtype))
            )
        return self._memories.get(blank)


class Handover:
    """Gathers the tensors that native code must hand over to build some Python values."""

    def __init__(self, values: Values, is_for_library: bool = False) -> None:
        self.slots: dict[Tensor, int] = {}
        self._values, self._is_for_library = values, is_for_library

    def recipe(self, argument: Any) -> Recipe:
        """The recipe for an argument of an fx node."""
        if isinstance(argument, Node):
            return self._node(argument)
        if isinstance(argument, list | tuple):
            return (tuple if isinstance(argument, tuple) else list)(map(self.recipe, argument))
        if isinstance(argument, dict):
            return {name: self.recipe(part) for name, part in argument.items()}
        if isinstance(argument, SymScalar):
            return SizeScalar(self._values.sizes.encoded(argument), argument.node.pytype)
        if isinstance(argument, Tensor):
            return Slot(self.slots.setdefault(argument, len(self.slots)))
        return argument

    def _node(self, node: Node) -> Recipe:
        values = self._values
        if not isinstance(values.of[node], Tensor):
            return self.recipe(values.of[node])
        real, example = self._in_memory(node), node.meta.get("val")
        if not is_paired(example) or values.of[node].dtype is DType.OPAQUE:
            return real
        return AsComplex(real, isinstance(real, SlotView) and example.is_conj())

    def _in_memory(self, node: Node) -> Any:
        values, base = self._values, self._values.base_of(node)
        if base.target in _BLANK and (blank := values.overlapping_memory(base)):
            return self._view(node, base, blank)
        if base is not node and not is_resolved(base):
            predicted = values.layout_of(base)
            if values.store(base).strides == predicted.strides:
                return self._view(node, base, values.store(base))
        return self.recipe(values.store(node))

    def _view(self, node: Node, base: Node, memory: Tensor) -> SlotView:
        shape, own_dtype, strides = self._values.layout_of(node)
        offset = self._values.sizes.index(_first_real(node) - _first_real(base))
        tracking = "tracked" if base.op == "placeholder" else "detached"
        tracking = "untracked" if self._is_for_library else tracking
        dtype = None if own_dtype is memory.dtype else TORCH_DTYPES[own_dtype]
        return SlotView(self.recipe(memory).position, shape, strides, offset, tracking, dtype)


def is_resolved(base: Node) -> bool:
    """Whether native code gets a copy of `base`, since that is a lazily conjugated tensor."""
    return is_paired(example := base.meta.get("val")) and example.is_conj()


def writes_some_complex_numbers(target: Node, source: Node) -> bool:
    """Whether `source` is `target` with a part replaced, by way of complex numbers. Once those are
    split in two, the compiler cannot tell that the other elements stay as they are."""
    # Walk back through views and writes, noting whether each path has met a complex tensor yet,
    # and a partial write.
    paths = [(source, False, False)]
    seen = set(paths)
    for node, is_complex, is_partial in paths:
        packet = getattr(node.target, "overloadpacket", None)
        writes = packet in _PARTIAL or packet in (aten.tril, aten.triu)
        so_far = is_complex or is_paired(node.meta.get("val")), is_partial or writes
        onward = {(each, *so_far) for each in node.all_input_nodes if writes or is_view(node)}
        paths += onward - seen
        seen |= onward
    return (target, True, True) in seen


def _first_real(node: Node) -> Any:
    """Where the tensor starts in its storage. A complex element counts as two."""
    example = node.meta["val"]
    return example.storage_offset() * (2 if is_paired(example) else 1)


def fall_back(
    build: GraphBuilder, values: Values, node: Node, reason: str, is_library: bool = False
) -> Any:
    """Add an external call that runs `node`, and return what stands for its value."""
    handover, example = Handover(values, is_library), node.meta.get("val")
    function, args, kwargs = _call_of(node)
    function = _QUICKER_CALLS.get(function, function) if is_library else function
    recipes = handover.recipe(args), handover.recipe(kwargs)
    is_sequence = isinstance(example, list | tuple)
    unpacked = is_sequence and all(user.target is operator.getitem for user in node.users)
    # A result that is unused or only returned is left opaque, and so keeps the strides it has.
    # PyTorch's predictions for such results are not always true.
    layouts: dict[Any, Layout] = {}
    for user in sorted(node.users, key=lambda user: cast(int, user.args[1]) if unpacked else 0):
        position, readers = (user.args[1], user.users) if unpacked else (None, [user])
        layouts.setdefault(position, OPAQUE)
        if any(each.op != "output" for each in readers) and not node.meta.get("unbacked_bindings"):
            result = node.meta["val"][position] if unpacked else example
            layouts[position] = values.layout_or_opaque(result)
    call = TorchCall(NamedTarget(function), *recipes, tuple(layouts.items()))
    is_partial = getattr(node.target, "overloadpacket", None) in _PARTIAL
    base = values.of[cast(Node, node.args[0])] if is_partial else None
    facts = {"replaces_part_of": base, "may_return_views": _may_share_memory(node)}
    inputs, pinned = list(handover.slots), list(layouts.values())
    results = dict(zip(layouts, build.external(inputs, pinned, call, reason, is_library, **facts)))
    return list(map(results.get, range(len(node.meta["val"])))) if unpacked else results.get(None)


def copied_at_once(build: GraphBuilder, view: Any) -> Any:
    """Copy a view that a fallback has made, in a graph that updates its inputs.

    The view may lie in an updated input, and the compiler would not know that the update changes
    it. So kernels read the copy.
    """
    if not isinstance(view, Tensor) or view.dtype is DType.OPAQUE:
        return view
    row_major = {"memory_format": torch.contiguous_format}
    call = TorchCall(NamedTarget(torch.clone), (Slot(0),), row_major, ((None, OPAQUE),))
    layout = Layout(view.shape, view.dtype, dense_strides(view.shape))
    return build.external([view], [layout], call, "it views a tensor that is updated in place")[0]


def _may_share_memory(node: Node) -> bool:
    """Whether a result may lie in an operand's memory, as any that is not strided may."""

    def tensors(nodes: Sequence[Node]) -> list[torch.Tensor]:
        examples = tree_leaves([each.meta.get("val") for each in nodes])
        return [example for example in examples if isinstance(example, torch.Tensor)]

    operands = (t for t in tensors(node.all_input_nodes) if t.layout is torch.strided)
    storages = {StorageWeakRef(t.untyped_storage()) for t in operands}
    return any(
        t.layout is not torch.strided or StorageWeakRef(t.untyped_storage()) in storages
        for t in tensors([node])
    )


def _call_of(node: Node) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function that runs `node`, and its arguments.

    PyTorch's wrapper for a custom operator that writes to views cuts those from their bases, at
    offsets from the start of the traced storage. No guard fixes where an argument lies in its
    storage, and a computed tensor starts its own, so the offsets are made relative to the bases.
    """
    kwargs: dict[str, Any] = dict(node.kwargs)
    if node.target is not auto_functionalized_v2:
        return node.target, node.args, kwargs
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
    return _with_absolute_offsets, (strided, *node.args), kwargs


def _with_absolute_offsets(strided: Mapping[str, int], /, *args: Any, **kwargs: Any) -> Any:
    for key, number in strided.items():
        kwargs[key] += kwargs["_all_bases"][number].storage_offset()
    return auto_functionalized_v2(*args, **kwargs)


def _example(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument
