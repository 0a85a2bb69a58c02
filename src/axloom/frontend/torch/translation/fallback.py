"""What each fx node stands for in the graph, and how Python gets hold of it during a call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from axloom.frontend.torch.aten.layouts import (
    OPAQUE,
    Layout,
    Layouts,
    SymScalar,
    conformer,
    remembered_values,
)
from axloom.ir.builder import GraphBuilder
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor, const
from axloom.ir.index import Symbol, dense_strides
from axloom.ops import Unsupported

Recipe: TypeAlias = Callable[[Sequence[Any], Mapping[Symbol, int]], Any]
"""From the tensors that native code hands over and the symbols' values, one Python value."""

_BLANK = (torch.ops.aten.empty_strided.default, torch.ops.aten.new_empty_strided.default)
_untracked_view = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


class Values:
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

    def store(self, node: Node) -> Tensor:
        if node not in self.stored:
            layout = self.layout_of(node)
            strides = None if layout.may_overlap else layout.strides
            self.stored[node] = self._build.pin(self.of[node], strides)
        return self.stored[node]

    def overlapping_memory(self, blank: Node) -> Tensor | None:
        """Memory for an uninitialised tensor whose elements overlap, as no pinned one's may."""
        shape, dtype, strides = layout = self.layout_of(blank)
        if layout.may_overlap and blank not in self._memories:
            span = Tensor("", shape, dtype, strides).span
            self._memories[blank] = self._build.pin(
                self._build.map([span], lambda _: const(0, dtype))
            )
        return self._memories.get(blank)


class Handover:
    """The tensors that one step on the host needs, and recipes for the values it wants."""

    def __init__(self, values: Values, is_for_library: bool = False) -> None:
        """A library call keeps none of its arguments, so autograd need not know its views."""
        self.slots: dict[Tensor, int] = {}
        self._values, self._is_for_library = values, is_for_library

    def recipe(self, argument: Any) -> Recipe:
        if isinstance(argument, Node):
            return self._node(argument)
        if isinstance(argument, list | tuple):
            kind = tuple if isinstance(argument, tuple) else list
            parts = [self.recipe(part) for part in argument]
            return lambda tensors, sizes: kind([part(tensors, sizes) for part in parts])
        if isinstance(argument, dict):
            named = [(name, self.recipe(part)) for name, part in argument.items()]
            return lambda tensors, sizes: {name: part(tensors, sizes) for name, part in named}
        if isinstance(argument, SymScalar):
            read = self._values.sizes.reader(argument)
            return lambda tensors, sizes: read(sizes)
        if isinstance(argument, Tensor):
            slot = self.slots.setdefault(argument, len(self.slots))
            return lambda tensors, sizes: tensors[slot]
        return lambda tensors, sizes: argument

    def _node(self, node: Node) -> Recipe:
        values = self._values
        if not isinstance(values.of[node], Tensor):
            return self.recipe(values.of[node])
        base = values.base_of(node)
        if base.target in _BLANK and (blank := values.overlapping_memory(base)):
            return self._view(node, base, blank)
        if base is not node:
            predicted = values.layout_of(base)
            if values.store(base).strides == predicted.strides:
                return self._view(node, base, values.store(base))
        return self.recipe(values.store(node))

    def _view(self, node: Node, base: Node, memory: Tensor) -> Recipe:
        example, base_example = node.meta["val"], base.meta["val"]
        shape, _, strides = self._values.layout_of(node)
        offset = self._values.sizes.index(example.storage_offset() - base_example.storage_offset())
        slot = self.slots.setdefault(memory, len(self.slots))
        view = _tracked_view if base.op == "placeholder" else _detached_view
        view = _untracked_view if self._is_for_library else view
        extents, steps, start = map(remembered_values, (shape, strides, [offset]))

        def fixed(tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> Any:
            return view(tensors[slot], shape, strides, offset)

        def varying(tensors: Sequence[Any], sizes: Mapping[Symbol, int]) -> Any:
            return view(tensors[slot], extents(sizes), steps(sizes), *start(sizes))

        recipe = fixed if all(isinstance(n, int) for n in (*shape, *strides, offset)) else varying
        if (dtype := example.dtype) is base_example.dtype:
            return recipe
        return lambda tensors, sizes: recipe(tensors, sizes).view(dtype)


def _tracked_view(base: torch.Tensor, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """Shares the version counter of `base`, so that autograd notices a later write to it."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _detached_view(base: torch.Tensor, shape: Any, strides: Any, offset: Any) -> torch.Tensor:
    """Autograd forbids writing to what it knows as a view made inside a compiled forward pass."""
    return _tracked_view(base, shape, strides, offset).detach()


# Leaving an operation to PyTorch, as an external call.

_WRITING_A_PART = """
    index_put index_add index_copy index_fill index_reduce put masked_fill masked_scatter scatter
    scatter_add scatter_reduce slice_scatter select_scatter diagonal_scatter as_strided_scatter
"""
_PARTIAL = {getattr(torch.ops.aten, name) for name in _WRITING_A_PART.split()}


aten = torch.ops.aten

QUICKER_CALLS: dict[object, Callable[..., Any]] = {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.addmm.default: torch.addmm,
    aten.baddbmm.default: torch.baddbmm,
    aten.convolution.default: torch.convolution,
}
"""The same operators, by bindings that take microseconds less."""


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
