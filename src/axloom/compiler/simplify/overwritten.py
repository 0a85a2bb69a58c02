"""What is read of an argument after it has been overwritten is saved beforehand.

    x2 = x, with x2[0, j] = 0, in place             old[j] = x[0, j]
    y[j] = x[0, j] + 1                      =>      x2 = x, with x2[0, j] = 0, in place
                                                    y[j] = old[j] + 1

Such reads come from copies that the user made, and that simplifying has folded away. Afterwards
every reader of a version precedes the write that ends it, and fusion keeps that order.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from axloom.ir.builder import copy_into
from axloom.ir.expr import Expr, Read, Tensor, reads_in, unconditional
from axloom.ir.graph import (
    Compute,
    External,
    Graph,
    Map,
    Node,
    Scatter,
    Sealed,
    example_count,
    expanded,
)
from axloom.ir.index import dense_strides, hint, is_nonnegative, maximum, minimum
from axloom.ir.regions import base_of, in_place_writes, may_read_in_place
from axloom.ir.rewrite import Rewriter


def with_old_values_saved(graph: Graph) -> Graph:
    if not in_place_writes(graph.nodes):
        return graph
    saver, old_nodes = _Saver(graph), expanded(graph.nodes)
    ended: dict[Tensor, Scatter] = {}
    nodes: list[Node] = []
    for node in old_nodes:
        ended.update((base_of(write), write) for write in in_place_writes([node]))
        nodes.append(node if ended.keys().isdisjoint(node.inputs) else saver.reader(node, ended))
    ordered = (n for old, new in zip(old_nodes, nodes) for n in (*saver.before[old], new))
    return replace(graph, nodes=tuple(ordered))


def stand_in_for(argument: Tensor, is_for_host: bool) -> Tensor:
    """Memory for a copy. A host call gets the strides that it expects, if they can be allocated."""
    keeps_strides = is_for_host and all(map(is_nonnegative, argument.layout))
    strides = argument.strides if keeps_strides else dense_strides(argument.shape)
    return replace(argument, name=f"old_{argument.name}", strides=strides)


class _Saver:
    def __init__(self, graph: Graph) -> None:
        self.before: dict[Node, list[Map]] = defaultdict(list)
        """For each write, the copies to make first."""
        self._positions = dict.fromkeys(graph.inputs, -1)
        self._positions |= {t: n for n, node in enumerate(graph.nodes) for t in node.results}
        self._saved: dict[Read, Read] = {}
        self._wholes: dict[tuple[Tensor, bool], Tensor] = {}

    def reader(self, node: Compute | Sealed, ended: Mapping[Tensor, Scatter]) -> Node:
        """`node`, reading copies in place of the versions that have `ended`."""
        if isinstance(node, Sealed):
            inputs = (self._whole(ended[t], node) if t in ended else t for t in node.inputs)
            return replace(node, inputs=tuple(inputs))
        always = set(unconditional(node.expressions))

        def saved(expr: Expr) -> Expr:
            if not isinstance(expr, Read) or (write := ended.get(expr.tensor)) is None:
                return expr
            if write is node and may_read_in_place(write, expr):
                return expr
            can_look_up = expr in always and self._exist_before(write, reads_in(expr.children))
            is_smaller = example_count(expr.variables) < hint(expr.tensor.size)
            if is_smaller and (can_look_up or not expr.children):
                return self._part(expr, write, node)
            return self._whole(write, node)[expr.at]

        rewriter = Rewriter(replace=saved)
        if isinstance(node, Scatter) and node.in_place:
            return replace(node, at=rewriter.indices(node.at), value=rewriter(node.value))
        return node.rewritten(rewriter)

    def _exist_before(self, write: Scatter, reads: Iterable[Read]) -> bool:
        return all(self._positions[read.tensor] < self._positions[write.result] for read in reads)

    def _part(self, read: Read, write: Scatter, reader: Node) -> Read:
        if read not in self._saved:
            axes, tensor = tuple(sorted(read.variables, key=lambda axis: axis.serial)), read.tensor
            # A choice by position may keep the read inside the tensor, and the copy makes none.
            at = tuple(maximum(minimum(i, n - 1), 0) for i, n in zip(read.at, tensor.shape))
            copy = Tensor(f"old_{tensor.name}", tuple(a.extent for a in axes), tensor.dtype)
            self._add(Map((copy,), axes, (tensor[at],), reader.origins), write)
            self._saved[read] = copy[axes]
        return self._saved[read]

    def _whole(self, write: Scatter, reader: Node) -> Tensor:
        key = base_of(write), isinstance(reader, External)
        if key not in self._wholes:
            self._wholes[key] = stand_in_for(*key)
            self._add(copy_into(self._wholes[key], key[0], reader.origins), write)
        return self._wholes[key]

    def _add(self, copy: Map, write: Scatter) -> None:
        self.before[write].append(copy)
        self._positions[copy.result] = self._positions[write.result]
