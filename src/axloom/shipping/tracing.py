"""What an export asks of a front end, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph
from axloom.ir.index import Index, Symbol
from axloom.shipping.container import Weight
from axloom.shipping.trees import Tree


class Example(NamedTuple):
    name: str
    value: Any
    """An array or a tensor."""
    shape: tuple[int | str, ...]
    """With the names of the free sizes."""


@dataclass(frozen=True)
class TraceRequest:
    function: Callable[..., Any]
    examples: Sequence[Example]
    arguments: Callable[[Sequence[Any]], tuple[list[Any], dict[str, Any]]]
    """The call, with these in place of the examples."""
    sizes: Mapping[str, int]
    symbols: Mapping[str, Symbol]
    """For the sizes that are free in this trace. The others are 1."""


@dataclass(frozen=True)
class TracedCall:
    graph: Graph
    arguments: Mapping[Tensor, int]
    """Which example each of these inputs is. The other inputs are `weights`."""
    weights: Mapping[Tensor, tuple[str, Weight]]
    """Each with a name, which need not be unique."""
    sizes: Mapping[Symbol, Index]
    """The graph's symbols, where they can be written in the request's."""
    conditions: Mapping[tuple[str, Index], str]
    """Each is `index <test> 0`, in the request's symbols, with the line that needs it, if known."""
    results: Tree
