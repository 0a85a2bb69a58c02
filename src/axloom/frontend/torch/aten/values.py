"""What each fx node stands for in the graph, and how Python gets hold of it during a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from axloom.frontend.torch.aten.layouts import Layout, Layouts, remembered_values
from axloom.frontend.torch.aten.sizes import SymScalar
from axloom.ir.builder import GraphBuilder
from axloom.ir.expr import Tensor, const
from axloom.ir.index import Symbol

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
