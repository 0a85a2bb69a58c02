"""Cuts axes where reshapes do, so that later stages can tie loops across a reshape."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from axloom import costs
from axloom.ir.axes import offset, repeating_loops, shuffled_axes
from axloom.ir.contraction import is_sum_of_products, tiled_factors
from axloom.ir.expr import Expr, Read, Tensor, When, walk, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce
from axloom.ir.index import (
    Index,
    Quotient,
    Sum,
    Var,
    hint,
    is_within,
    nested_atoms,
    product,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import Rewriter, redirecting


def factor_axes(graph: Graph) -> Graph:
    """Split axes into the factors that reshapes cut them into.

        mean[g] = ...                        mean[g] = ...
        y[c] = x[c] - mean[c // 4]     =>    y[g, k] = x[4*g + k] - mean[g]

    A tensor's memory is unchanged, because its two new axes together span the old one.
    """
    rewriter = Rewriter(replace=_with_sides_simplified)
    pairs = zip(graph.nodes, _Factoring(graph).run())
    nodes = (
        n if n is old or not isinstance(n, Compute) else n.rewritten(rewriter) for old, n in pairs
    )
    return replace(graph, nodes=tuple(nodes))


def _with_sides_simplified(expr: Expr) -> Expr:
    """Each side of a choice knows the range of its loop, so a read there may keep its row.

    x[h + (d + 32) // 64, (d + 32) % 64] if d < 32 else ...    =>    x[h, d + 32] if d < 32 else ...
    """
    if not (isinstance(expr, When) and len(expr.conditions) == 1):
        return expr
    (condition,) = expr.conditions
    for loop in variables_of(condition):
        count = condition + loop + 1
        if isinstance(count, int) and isinstance(loop.extent, int):
            sides = []
            for side, start, end in zip(expr.operands, (0, count), (count, loop.extent)):
                # A long concatenation nests its choices, whose sides have had their turn.
                part, had = (
                    Var(loop.name, end - start),
                    0 if isinstance(side, When) else _quotients(side),
                )
                inside = Rewriter({loop: part + start})(side) if had else side
                is_simpler = had and _quotients(inside) < had
                sides.append(Rewriter({part: loop - start})(inside) if is_simpler else side)
            return when(expr.conditions, *sides)
    return expr


def _quotients(expr: Expr) -> int:
    atoms = (atom for each in walk([expr]) for i in each.indices for atom in nested_atoms(i))
    return sum(isinstance(atom, Quotient) for atom in atoms)


class _Factoring:
    """A worklist of nodes, which are identified by position because each split replaces some."""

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
                if isinstance(node, Map | Reduce) and self._may_split(node, axis):
                    self._split(where, node, axis, inner)
                    self._pending.append(position)
                    break
        return tuple(self._nodes)

    def _may_split(self, node: Map | Reduce, axis: Var) -> bool:
        """Not a loop that shuffles, nor an axis that is shuffled: their vectors must stay whole."""
        if len(node.loops) >= costs.MOST_FACTORED_LOOPS:
            return False
        readers = (self._nodes[n] for t in node.results for n in self._readers.get(t, ()))
        reads = (r for n in readers if isinstance(n, Compute) for r in n.reads)
        of_results = (
            node.axes[a] for r in reads if r.tensor in node.results for a in shuffled_axes(r)
        )
        own = (loop for read in node.reads for loop in shuffled_axes(read).values())
        repeating = (v for r in node.reads if is_sum_of_products(node) for v in repeating_loops(r))
        return axis not in (*own, *of_results, *repeating)

    def _wanted_splits(self, position: int) -> Iterator[tuple[int, Var, Index]]:
        """(node, its loop, the inner extent to split off) for each reshape that this node makes."""
        node = self._nodes[position]
        if not isinstance(node, Compute):
            return
        for expr in walk(node.expressions):
            for axis_number, index in enumerate(expr.indices):
                for atom in nested_atoms(index):
                    match atom:
                        case Quotient(Var() as loop, inner) if _divides(inner, loop.extent):
                            if not _keeps_rows_whole(node, expr, loop, inner):
                                yield position, loop, inner
                if isinstance(expr, Read) and isinstance(index, Sum):
                    yield from self._splits_of_tensor(node, expr, axis_number)

    def _splits_of_tensor(
        self, node: Compute, read: Read, axis_number: int
    ) -> Iterator[tuple[int, Var, Index]]:
        """If the index is `inner * outer + rest` and fills its axis, that axis splits likewise."""
        index, tensor, extent = read.at[axis_number], read.tensor, read.tensor.shape[axis_number]
        if is_sum_of_products(node) and variables_of(index).issubset(node.over):
            return  # Each sum needs the whole axis, so no loop could be shared.
        for outer in node.loops:
            inner = stride_along(index, outer)
            if inner is None or inner * outer.extent != extent:
                continue
            rest = index - outer * inner
            fills = product(v.extent for v in variables_of(rest)) == inner
            if not (fills and is_within(rest, inner) and _divides(inner, extent)):
                continue
            if _keeps_rows_whole(node, read, outer, inner):
                continue
            producer = self._nodes[self._producer[tensor]] if tensor in self._producer else None
            if isinstance(producer, Compute):
                yield self._producer[tensor], producer.axes[axis_number], inner
            if outer in node.axes and rest in node.inner_axes:
                # Split the other readers too, so that they can share the loop over the chunks.
                yield from self._splits_of_readers(tensor, axis_number, inner)

    def _splits_of_readers(
        self, tensor: Tensor, axis_number: int, inner: Index
    ) -> Iterator[tuple[int, Var, Index]]:
        for position in self._readers[tensor]:
            reader = self._nodes[position]
            assert isinstance(reader, Compute)
            indices = (read.at[axis_number] for read in reader.reads_of.get(tensor, ()))
            loops = (axis for index in indices for axis in reader.axes if axis is index)
            yield from ((position, loop, inner) for loop in loops if _divides(inner, loop.extent))

    def _split(self, position: int, node: Map | Reduce, axis: Var, inner: Index) -> None:
        parts = Var(f"{axis.name}a", axis.extent // inner), Var(f"{axis.name}b", inner)
        rewriter = Rewriter({axis: parts[0] * inner + parts[1]})
        self._pending.append(position)
        if axis not in node.axes:
            over = _spliced(node.inner_axes, node.inner_axes.index(axis), parts)
            self._nodes[position] = node.rewritten(rewriter, over=over)
            return
        number = node.axes.index(axis)
        finer = {result: _finer(result, number, parts) for result in node.results}
        axes = _spliced(node.axes, number, parts)
        self._nodes[position] = node.rewritten(rewriter, axes=axes, results=tuple(finer.values()))

        def moved(read: Read) -> tuple[Index, ...]:
            return _spliced(read.at, number, (read.at[number] // inner, read.at[number] % inner))

        reindex = Rewriter(replace=redirecting(finer, moved))
        for old, new in finer.items():
            self._producer[new], self._readers[new] = position, self._readers.pop(old, [])
            for reader_position in self._readers[new]:
                reader = self._nodes[reader_position]
                assert isinstance(reader, Compute)
                self._nodes[reader_position] = reader.rewritten(reindex)
                self._pending.append(reader_position)


def _keeps_rows_whole(node: Compute, expr: Expr, loop: Var, inner: Index) -> bool:
    """A contraction gains nothing from groups of rows smaller than a tile, if they lie evenly in
    memory. The split would only spread through the neighbouring layers. Nor does a part of a
    concatenation, which can share no loop along it."""
    is_small = isinstance(inner, int) and inner < costs.SMALLEST_TILED[0]
    is_even = isinstance(expr, Read) and stride_along(offset(expr), loop) is not None
    if isinstance(expr, Read) and loop in node.axes and _is_part(node, expr, loop):
        is_minor = hint(expr.tensor.size) * costs.MINOR_STAGE_SHARE <= hint(node.result.size)
        if is_even or is_minor:
            return True
    return is_small and is_even and any(loop in factor.axes for factor in tiled_factors(node))


def _is_part(node: Compute, read: Read, loop: Var) -> bool:
    """Whether `read` lies in its tensor for only some of `loop`."""
    pairs = zip(read.at, read.tensor.shape)
    outside = (i for i, extent in pairs if loop in variables_of(i) and not is_within(i, extent))
    return next(outside, None) is not None and hint(read.tensor.size) < hint(node.result.size)


def _divides(inner: Index, extent: Index) -> bool:
    proper = inner not in (0, 1, extent) and not variables_of(inner)
    return proper and not (isinstance(inner, int) and inner < 0) and extent % inner == 0


def _finer(tensor: Tensor, number: int, parts: tuple[Var, Var]) -> Tensor:
    shape = _spliced(tensor.shape, number, (parts[0].extent, parts[1].extent))
    if tensor.strides is None:
        return Tensor(tensor.name, shape, tensor.dtype)
    step = tensor.strides[number]
    strides = _spliced(tensor.strides, number, (step * parts[1].extent, step))
    return Tensor(tensor.name, shape, tensor.dtype, strides, tensor.storage)


def _spliced(items: tuple[Any, ...], position: int, parts: tuple[Any, Any]) -> tuple[Any, ...]:
    return (*items[:position], *parts, *items[position + 1 :])
