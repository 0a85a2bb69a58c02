"""Data-parallel devices that have padded their rows to different lengths.

Every device runs the plan for `[batch, length]` with its own value of `length`. So a length means
that of the row at hand, and the graph is rewritten to say what it then means:

    loss = total / (batch * length)     =>     loss = total / count, of all devices' positions

    p[l] = sum over b of g[b, l]        =>     table[ids[l]] += g[b, l], over b and l
    table[ids[l]] += p[l]

The first is what one process would count. The second is the same sum in another order, in which
nothing of a device's own length is added across devices. `ragged_checks` then proves that the
partition neither sends such a tensor nor takes a device's own value for everyone's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from axloom.errors import ShardingError
from axloom.ir.combiners import SUM
from axloom.ir.expr import Call, Const, Expr, IndexValue, Read, Tensor, When, index_value, reads_in
from axloom.ir.graph import Annotate, Compute, Graph, Map, Node, Reduce, Scatter, all_nodes
from axloom.ir.index import (
    Atom,
    Index,
    Symbol,
    Var,
    hint,
    product,
    size_value,
    terms_of,
    variables_of,
)
from axloom.ir.regions import Composite, expanded, unscheduled
from axloom.ir.rewrite import Rewriter, redirecting
from axloom.sharding.cuts import Cut
from axloom.sharding.partition import Partition, Request
from axloom.sharding.placement import Shard
from axloom.sharding.ragged_checks import Axes, require_sound, symbols_in


class Computed(NamedTuple):
    """A symbol that the front end computes from others, such as `2 / (batch * length)`."""

    operands: Sequence[Symbol]
    is_of_product: bool
    """Whether it depends only on the product of its operands."""


@dataclass(frozen=True)
class Ragged:
    mesh_shape: tuple[int, ...]
    axes: Axes
    counts: tuple[tuple[Symbol, Index], ...]
    """Each symbol is the sum of an index of lengths over the batch. If it is a derived one, that
    sum takes the place of its operands' product."""

    def totals_at(self, by_device: Sequence[Mapping[Symbol, int]]) -> dict[Symbol, int] | None:
        """The counts, given each device's sizes or the one set that all have. None if the sizes
        differ in a way that the plan does not allow."""
        dim, first = self.axes.mesh_dim, by_device[0]
        along = dict.fromkeys(range(self.mesh_shape[dim]), first)
        devices = list(itertools.product(*map(range, self.mesh_shape)))
        along |= {device[dim]: sizes for device, sizes in zip(devices, by_device)}
        common = first.keys() - self.axes.lengths - dict(self.counts).keys()
        for device, sizes in zip(devices, by_device):
            if sizes != along[device[dim]] or any(sizes[s] != first[s] for s in common):
                return None
        rows = Cut.chunks(first[self.axes.batch], len(along))
        return {
            symbol: sum(hint(rows.length(at)) * size_value(each, n) for at, n in along.items())
            for symbol, each in self.counts
        }


def ragged_partition(
    request: Request,
    own_parts: Sequence[Tensor],
    derived: Mapping[Symbol, Computed],
    seeds: Collection[Tensor],
    partition: Callable[[Request], Partition],
) -> tuple[Partition, Ragged | str]:
    """A partition in which devices may give `own_parts` of their own lengths, if there is one.
    Otherwise the ordinary partition, and the reason.

    `seeds` are the inputs from which random numbers follow.
    """
    try:
        axes, of_counts = _with_derived(_axes(request, own_parts), derived)
        graph, counts = _rewritten(request.graph, axes)
        tensors = (*graph.inputs, *(t for node in all_nodes(graph.nodes) for t in node.results))
        settled = {tensor: axes.mesh_dim for tensor in tensors if axes.varies(tensor.shape)}
        made = partition(replace(request, graph=graph, settled=settled))
        require_sound(made, axes, seeds)
    except ShardingError as error:
        return partition(request), str(error)
    return made, Ragged(request.mesh.shape, axes, (*counts, *of_counts))


def _axes(request: Request, own_parts: Sequence[Tensor]) -> Axes:
    """The batch is the first axis that is cut. Its tensors' other sizes are lengths, unless another
    input has them too."""
    cuts = [
        (role.axis, dim, tensor)
        for tensor in own_parts
        for dim, role in enumerate(request.pins[tensor].placement)
        if isinstance(role, Shard) and isinstance(tensor.shape[role.axis], Symbol)
    ]
    if not cuts:
        raise ShardingError("the code needs the exact size of the batch.")
    first, mesh_dim, example = min(cuts, key=lambda cut: cut[:2])
    batch = example.shape[first]
    assert isinstance(batch, Symbol)
    rows = [t for axis, dim, t in cuts if dim == mesh_dim and t.shape[axis] is batch]
    others = [t for t in request.graph.inputs if t not in rows and t not in request.tangents]
    lengths = symbols_in(n for t in rows for n in t.shape) - {batch}
    lengths -= symbols_in(n for t in others for n in t.shape)
    if not lengths:
        raise ShardingError("that length is tied to the size of a whole tensor.")
    return Axes(mesh_dim, batch, frozenset(lengths))


def _with_derived(
    axes: Axes, derived: Mapping[Symbol, Computed]
) -> tuple[Axes, list[tuple[Symbol, Index]]]:
    """`axes` with the symbols that follow from lengths, and those that follow from a count."""
    lengths, counts = set(axes.lengths), []
    for symbol, (operands, is_of_product) in derived.items():
        if not axes.varies(operands):
            continue
        if axes.batch not in operands:
            lengths.add(symbol)
        elif is_of_product:
            counts.append((symbol, product(each for each in operands if each is not axes.batch)))
        else:
            raise ShardingError("the code computes a float from the batch's size and the length.")
    return replace(axes, lengths=frozenset(lengths)), counts


def _rewritten(graph: Graph, axes: Axes) -> tuple[Graph, tuple[tuple[Symbol, Index], ...]]:
    counts, sums = _Counts(axes), _DelayedSums(axes)
    rewriter, nodes = Rewriter(replace=counts), list[Node]()
    for node in unscheduled(graph.nodes):
        if not isinstance(node, Compute | Composite):
            nodes.append(node)
            continue
        old = expanded([node])
        counted = (
            n.rewritten(rewriter) if any(rewriter(e) is not e for e in n.expressions) else n
            for n in old
        )
        new = [made for each in counted for made in sums.delayed(each)]
        nodes += [node] if new == list(old) else new
    if not counts.symbols and not sums.terms:
        return graph, ()
    graph = replace(graph, symbols=(*graph.symbols, *counts.symbols.values()), nodes=tuple(nodes))
    return graph, tuple((symbol, each) for each, symbol in counts.symbols.items())


class _Counts:
    """Replaces the value `batch * f(lengths)` with a symbol for the sum of `f` over the batch."""

    def __init__(self, axes: Axes) -> None:
        self.symbols: dict[Index, Symbol] = {}
        self._axes = axes

    def __call__(self, expr: Expr) -> Expr:
        if isinstance(expr, IndexValue) and not variables_of(expr.index) and not expr.children:
            return index_value(self._index(expr.index))
        return expr

    def _index(self, index: Index) -> Index:
        return sum(count * self._term(atoms) for atoms, count in terms_of(index))

    def _term(self, atoms: Sequence[Atom]) -> Index:
        batch = self._axes.batch
        rest = product(atom for atom in atoms if atom is not batch)
        if (
            atoms.count(batch) == 1
            and self._axes.varies([rest])
            and not self._axes.has_batch([rest])
        ):
            name, example = f"count{len(self.symbols)}", hint(batch * rest)
            return self.symbols.setdefault(rest, Symbol(name, example, None))
        return product(atom.rebuilt(*map(self._index, atom.operands)) for atom in atoms)


class _DelayedSums:
    """Moves a sum over the batch past linear nodes, to where the result has no length left.

    The old nodes stay, for any reader that is not linear. They are dead otherwise.
    """

    def __init__(self, axes: Axes) -> None:
        self.terms: dict[Tensor, Tensor] = {}
        """For each delayed sum, its terms along a new first axis."""
        self._axes, self._zeros = axes, set[Tensor]()

    def delayed(self, node: Compute) -> Iterator[Compute]:
        axes, result = self._axes, node.result
        if isinstance(node, Map) and self._is_linear(node.body, ()):
            self._zeros.add(result)
        is_sum = isinstance(node, Reduce | Scatter) and node.combiner is SUM
        is_plain = is_sum or (isinstance(node, Map) and not isinstance(node, Annotate))
        if not is_plain or axes.has_batch(result.shape):
            yield node
            return
        batch = [loop for loop in node.inner_axes if loop.extent is axes.batch]
        if isinstance(node, Reduce) and batch and axes.varies(result.shape):
            yield from (node, self._with_terms(node, batch[0], node.bodies))
        elif batch or self.terms.keys().isdisjoint(node.inputs):
            yield node
        else:
            yield from self._carried(node)

    def _carried(self, node: Compute) -> Iterable[Compute]:
        row = Var("row", self._axes.batch)
        rewriter = Rewriter(replace=redirecting(self.terms, lambda read: (row, *read.at)))
        keeps_length = self._axes.varies(node.result.shape)
        if isinstance(node, Scatter):
            others = reads_in([*node.bodies, *map(IndexValue, node.at)])
            is_free = self.terms.keys().isdisjoint(read.tensor for read in others)
            if keeps_length or not is_free or not self._is_linear(node.value, self.terms):
                return [node]
            return [replace(node, over=(row, *node.over), value=rewriter(node.value))]
        if not all(self._is_linear(body, self.terms) for body in node.bodies):
            return [node]
        bodies = tuple(map(rewriter, node.bodies))
        if keeps_length:
            return [node, self._with_terms(node, row, bodies)]
        if isinstance(node, Reduce):
            return [replace(node, over=(row, *node.over), bodies=bodies)]
        result, wide = node.result, node.result.dtype.computed_as
        total, axes = Tensor(result.name, result.shape, wide), _copies(node.axes)
        summed = Reduce((total,), node.axes, (bodies[0].to(wide),), node.origins, (row,), SUM)
        return [summed, Map((result,), axes, (total[axes].to(result.dtype),), node.origins)]

    def _with_terms(self, node: Compute, row: Var, bodies: Sequence[Expr]) -> Compute:
        """`node` for each `row` on its own."""
        results = tuple(Tensor(t.name, (row.extent, *t.shape), t.dtype) for t in node.results)
        self.terms.update(zip(node.results, results))
        old = (row, *node.axes, *(loop for loop in node.inner_axes if loop is not row))
        loops, rank = _copies(old), len(node.axes) + 1
        renamed = Rewriter({a: 0 if b.extent == 1 else b for a, b in zip(old, loops)})
        parts = results, loops[:rank], tuple(map(renamed, bodies)), node.origins
        return Reduce(*parts, loops[rank:], SUM) if loops[rank:] or results[1:] else Map(*parts)

    def _is_linear(self, expr: Expr, sums: Collection[Tensor]) -> bool:
        """Whether `expr` of a sum is the sum of `expr` of its terms."""

        def is_free(*exprs: Expr) -> bool:
            return not any(read.tensor in sums for read in reads_in(exprs))

        def linear(*exprs: Expr) -> bool:
            return all(self._is_linear(each, sums) for each in exprs)

        match expr:
            case Const(value):
                return bool(value == 0)
            case Read(tensor):
                return (tensor in sums or tensor in self._zeros) and is_free(*expr.children)
            case When(conditions, then, otherwise):
                return is_free(*map(IndexValue, conditions)) and linear(then, otherwise)
            case Call("add" | "sub" | "neg", args):
                return linear(*args)
            case Call("select", (condition, then, otherwise)):
                return is_free(condition) and linear(then, otherwise)
            case Call("checking", (value, *checks)):
                return is_free(*checks) and linear(value)
            case Call("cast", (value,), dtype):
                return value.dtype.is_float and dtype.is_float and linear(value)
            case Call("mul", (left, right)):
                return not is_free(expr) and any(
                    is_free(a) and linear(b) for a, b in ((left, right), (right, left))
                )
            case Call("div", (left, right)):
                return not is_free(left) and is_free(right) and linear(left)
        return False


def _copies(loops: Iterable[Var]) -> tuple[Var, ...]:
    return tuple(Var(loop.name, loop.extent) for loop in loops)
