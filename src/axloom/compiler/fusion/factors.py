"""Split axes into the factors that reshapes cut them into, so that loops tie across a reshape.

    mean[g] = ...                        mean[g] = ...
    y[c] = x[c] - mean[c // 4]     =>    y[g, k] = x[4*g + k] - mean[g]

A tensor's memory is unchanged: its two new axes together span the old one.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import TypeVar

from axloom.ir.expr import Expr, Read, Tensor, walk
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce
from axloom.ir.index import (
    Index,
    Quotient,
    Sum,
    Var,
    is_within,
    nested_atoms,
    product,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import Rewriter

_MOST_LOOPS = 12
_T = TypeVar("_T")


def factor_axes(graph: Graph) -> Graph:
    return replace(graph, nodes=_Factoring(graph).run())


class _Factoring:
    """Nodes are known by position, as each split replaces some of them."""

    def __init__(self, graph: Graph) -> None:
        self._nodes: list[Node] = list(graph.nodes)
        self._producer = {t: n for n, node in enumerate(graph.nodes) for t in node.results}
        self._readers: dict[Tensor, list[int]] = defaultdict(list)
        for position, node in enumerate(graph.nodes):
            for tensor in node.inputs if isinstance(node, Compute) else ():
                self._readers[tensor].append(position)
        self._pending = deque(range(len(graph.nodes)))

    def run(self) -> tuple[Node, ...]:
        while self._pending:
            position = self._pending.popleft()
            for where, axis, inner in self._wanted_splits(position):
                node = self._nodes[where]
                if isinstance(node, Map | Reduce) and len(node.loops) < _MOST_LOOPS:
                    self._split(where, node, axis, inner)
                    self._pending.append(position)
                    break
        return tuple(self._nodes)

    def _wanted_splits(self, position: int) -> Iterator[tuple[int, Var, Index]]:
        """(node, its loop, the inner extent to split off) for each reshape that this node reads."""
        node = self._nodes[position]
        if not isinstance(node, Compute):
            return
        for expr in walk(node.expressions):
            for axis_number, index in enumerate(expr.indices):
                if isinstance(index, int | Var):
                    continue
                for atom in nested_atoms(index):
                    if (
                        isinstance(atom, Quotient)
                        and isinstance(atom.numerator, Var)
                        and _divides(atom.divisor, atom.numerator.extent)
                    ):
                        yield position, atom.numerator, atom.divisor
                if isinstance(expr, Read):
                    yield from self._splits_of_tensor(node, expr, axis_number)

    def _splits_of_tensor(
        self, node: Compute, read: Read, axis_number: int
    ) -> Iterator[tuple[int, Var, Index]]:
        index, tensor = read.at[axis_number], read.tensor
        for outer in node.loops if isinstance(index, Sum) else ():
            inner = stride_along(index, outer)
            if inner is None or inner * outer.extent != tensor.shape[axis_number]:
                continue
            rest = index - outer * inner
            fills = product(v.extent for v in variables_of(rest)) == inner and is_within(
                rest, inner
            )
            if not (fills and _divides(inner, tensor.shape[axis_number])):
                continue
            producer = self._nodes[self._producer[tensor]] if tensor in self._producer else None
            if isinstance(producer, Compute):
                yield self._producer[tensor], producer.axes[axis_number], inner
            if outer in node.axes and rest in node.inner_axes:
                # A reduction by chunks can share its read with whatever else walks those rows.
                yield from self._splits_of_readers(tensor, axis_number, inner)

    def _splits_of_readers(
        self, tensor: Tensor, axis_number: int, inner: Index
    ) -> Iterator[tuple[int, Var, Index]]:
        for position in self._readers[tensor]:
            reader = self._nodes[position]
            assert isinstance(reader, Compute)
            for read in reader.reads:
                index = read.at[axis_number] if read.tensor is tensor else 0
                if (
                    index in reader.axes
                    and isinstance(index, Var)
                    and _divides(inner, index.extent)
                ):
                    yield position, index, inner

    def _split(self, position: int, node: Map | Reduce, axis: Var, inner: Index) -> None:
        parts = Var(f"{axis.name}a", axis.extent // inner), Var(f"{axis.name}b", inner)
        rewriter = Rewriter({axis: parts[0] * inner + parts[1]})
        self._pending.append(position)
        if axis not in node.axes:
            over = spliced(node.inner_axes, node.inner_axes.index(axis), parts)
            self._nodes[position] = node.rewritten(rewriter, over=over)
            return
        number = node.axes.index(axis)
        finer = {result: _finer(result, number, parts) for result in node.results}
        axes = spliced(node.axes, number, parts)
        self._nodes[position] = node.rewritten(rewriter, axes=axes, results=tuple(finer.values()))

        def reindex(expr: Expr) -> Expr:
            if not isinstance(expr, Read) or expr.tensor not in finer:
                return expr
            index = expr.at[number]
            return finer[expr.tensor][spliced(expr.at, number, (index // inner, index % inner))]

        for old, new in finer.items():
            self._producer[new], self._readers[new] = position, self._readers.pop(old, [])
            for reader_position in self._readers[new]:
                reader = self._nodes[reader_position]
                assert isinstance(reader, Compute)
                self._nodes[reader_position] = reader.rewritten(Rewriter(replace=reindex))
                self._pending.append(reader_position)


def _divides(inner: Index, extent: Index) -> bool:
    proper = inner not in (0, 1, extent) and not variables_of(inner)
    return proper and not (isinstance(inner, int) and inner < 0) and extent % inner == 0


def _finer(tensor: Tensor, number: int, parts: tuple[Var, Var]) -> Tensor:
    shape = spliced(tensor.shape, number, (parts[0].extent, parts[1].extent))
    if tensor.strides is None:
        return Tensor(tensor.name, shape, tensor.dtype)
    step = tensor.strides[number]
    strides = spliced(tensor.strides, number, (step * parts[1].extent, step))
    return Tensor(tensor.name, shape, tensor.dtype, strides, tensor.storage)


def spliced(items: tuple[_T, ...], position: int, parts: tuple[_T, _T]) -> tuple[_T, ...]:
    return (*items[:position], *parts, *items[position + 1 :])
