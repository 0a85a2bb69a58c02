"""`as_strided`, which addresses the storage behind a tensor rather than the tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from axloom.frontend.torch.aten.layouts import Layout, values_of
from axloom.frontend.torch.aten.values import Values
from axloom.frontend.torch.lowerings.views import strided_window, with_strided_window
from axloom.ir.builder import GraphBuilder
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, size_value
from axloom.ops import require

aten = torch.ops.aten

# Their results have a copy of their first argument's whole storage, and its offset in that.
_COPYING_STORAGE = (
    aten.slice_scatter.default,
    aten.select_scatter.default,
    aten.diagonal_scatter.default,
    aten.as_strided_scatter.default,
    aten.copy.default,
)


@dataclass(frozen=True)
class Window:
    """An input of the graph that each call cuts from an argument's storage.

    No guard fixes where an argument lies in its storage, or how large that is.
    """

    cut: Callable[[Sequence[Any], Mapping[Symbol, int]], torch.Tensor]


def given_offset(node: Node) -> Any:
    """The `storage_offset` argument, which is the last of each `as_strided` operator."""
    position = len(cast(Any, node.target)._schema.arguments) - 1
    return node.args[position] if position < len(node.args) else node.kwargs.get("storage_offset")


def mirrors_an_argument(values: Values, base: Node) -> bool:
    """Whether eager would lay out the storage of `base` as that of an argument."""
    while base.target in _COPYING_STORAGE:
        base = values.base_of(cast(Node, base.args[0]))
    return base.op == "placeholder"


def window_of_argument(values: Values, node: Node, position: int) -> Window:
    source = cast(Node, node.args[0])
    shape, _, strides = values.layout_of(node)
    is_relative = given_offset(node) is None
    start = values.base_of(source).meta["val"].storage_offset() if is_relative else 0
    offset = values.sizes.index(node.meta["val"].storage_offset() - start)

    def cut(args: Sequence[Any], sizes: Mapping[Symbol, int]) -> Any:
        argument = args[position]
        first = size_value(offset, sizes) + (argument.storage_offset() if is_relative else 0)
        return argument.as_strided(values_of(shape, sizes), values_of(strides, sizes), first)

    return Window(cut)


def window_of_result(build: GraphBuilder, values: Values, node: Node) -> Tensor:
    """For a storage that the graph itself fills."""
    base = values.base_of(cast(Node, node.args[0]))
    example, whole = node.meta["val"], base.meta["val"]
    require(not mirrors_an_argument(values, base), "it addresses an argument's storage")
    require(example.dtype is whole.dtype, "its storage is of another dtype")
    shape, _, strides = values.layout_of(node)
    offset = values.sizes.index(example.storage_offset() - whole.storage_offset())
    layout = values.layout_of(base)
    require(fills_its_storage(values, base), "it may reach outside its argument")
    return strided_window(build, values.of[base], layout.strides, shape, strides, offset)


def with_window_written(build: GraphBuilder, values: Values, node: Node) -> Tensor:
    """`as_strided_scatter`, into a storage that the graph itself fills."""
    target, source = cast(tuple[Node, Node], node.args[:2])
    geometry: Any = (*node.args[2:4], given_offset(node) or 0)
    shape, strides, offset = map_arg(geometry, values.of.__getitem__)
    is_whole = values.base_of(target) is target and fills_its_storage(values, target)
    require(is_whole and not mirrors_an_argument(values, target), "it may reach beyond a tensor")
    sizes = values.sizes
    layout, part = (values.layout_of(each) for each in (target, source))
    window = Layout(sizes.indices(shape), layout.dtype, sizes.indices(strides))
    require(part.shape == window.shape and not window.may_overlap, "the part may not fit")
    x, new = values.of[target], values.of[source]
    return with_strided_window(build, x, layout.strides, new, window.strides, sizes.index(offset))


def fills_its_storage(values: Values, base: Node) -> bool:
    example = base.meta["val"]
    stored = values.sizes.index(example.untyped_storage().nbytes())
    return bool(stored == values.of[base].size * example.element_size())
