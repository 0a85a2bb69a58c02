"""Copies of nodes that read other tensors, at other sizes, with loops of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from axloom.ir.axes import point_of
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.graph import Compute, Graph, Scheduled
from axloom.ir.index import Index, Symbol, Var
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter


class Copier:
    """Copies nodes in order. `tensors` says what stands for a tensor, and gains each new result."""

    def __init__(
        self,
        tensors: Mapping[Tensor, Tensor],
        sizes: Mapping[Symbol, Index] | None = None,
        rename: Callable[[str], str] = str,
    ) -> None:
        self.tensors, self._sizes, self._rename = dict(tensors), dict(sizes or {}), rename
        self._resize = Rewriter(self._sizes)

    def __call__(self, node: Compute | Scheduled) -> Compute | Scheduled:
        return self.compute(node) if isinstance(node, Compute) else self.scheduled(node)

    def compute(self, node: Compute) -> Compute:
        loops = tuple(Var(loop.name, self._resize.index(loop.extent)) for loop in node.loops)
        bindings: dict[Any, Index] = {**self._sizes, **dict(zip(node.loops, point_of(loops)))}
        results = tuple(map(self._result, node.results))
        return node.rewritten_over(loops, Rewriter(bindings, self._read), results=results)

    def shape_of(self, tensor: Tensor) -> tuple[Index, ...]:
        return self._resize.indices(tensor.shape)

    def scheduled(self, node: Scheduled) -> Scheduled:
        inner = Copier({}, self._sizes)
        return replace(
            node,
            results=tuple(map(self._result, node.results)),
            inputs=tuple(self.tensors[tensor] for tensor in node.inputs),
            parameters=tuple(map(inner._result, node.parameters)),
            nodes=tuple(map(inner.compute, node.nodes)),
            outputs=tuple(inner.tensors[output] for output in node.outputs),
        )

    def _result(self, tensor: Tensor) -> Tensor:
        if tensor not in self.tensors:
            shape = self.shape_of(tensor)
            self.tensors[tensor] = Tensor(self._rename(tensor.name), shape, tensor.dtype)
        return self.tensors[tensor]

    def _read(self, expr: Expr) -> Expr:
        if isinstance(expr, Read) and expr.tensor in self.tensors:
            return self.tensors[expr.tensor][expr.at]
        return expr


def unscheduled(node: Scheduled, rename: Callable[[str], str] = str) -> list[Compute]:
    """Plain nodes that compute the same results from the same inputs."""
    edges = zip((*node.parameters, *node.outputs), (*node.inputs, *node.results))
    return list(map(Copier(dict(edges), rename=rename).compute, node.nodes))


def without_schedules(graph: Graph) -> Graph:
    parts = (unscheduled(n) if isinstance(n, Scheduled) else [n] for n in graph.nodes)
    return replace(graph, nodes=tuple(node for part in parts for node in part))


def cluster_of(node: Scheduled) -> Cluster:
    """Its arguments have the kernel's own names, and the memory of the node's tensors."""
    inner = node.at_fixed_sizes or node
    aliases = {
        own: replace(own, strides=outer.layout, alias_of=outer.storage)
        for own, outer in zip((*inner.parameters, *inner.outputs), (*node.inputs, *node.results))
    }
    nodes = tuple(map(Copier(aliases).compute, inner.nodes))
    return Cluster(nodes, tuple(aliases[output] for output in inner.outputs), (), steps=node.steps)
