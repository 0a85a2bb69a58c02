"""Inline composites, fold views into their readers, and remove repeated and dead code.

    t[i, j] = x[j, i]
    y[i, j] = exp(t[i, j])     =>     y[i, j] = exp(x[j, i])
    z[i, j] = exp(x[j, i])

This is exact for every dtype, because only indexing changes. A map that repeats its values along an
axis, as an attention mask does along the queries, is computed once and read as a broadcast.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from axloom import costs
from axloom.compiler.simplify.writes import with_old_values_saved, with_writes_in_place
from axloom.ir.axes import copied_tensor, element_at, point_of, real_axes
from axloom.ir.builder import copy_into
from axloom.ir.checks import may_raise, with_dead_code_checked, with_unused_checked
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    IndexValue,
    Lookup,
    Read,
    Tensor,
    When,
    const,
    index_value,
    lookups_in,
)
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, Scan, Scatter, Sort, live_nodes
from axloom.ir.index import (
    Atom,
    Index,
    Symbol,
    Var,
    is_nonnegative,
    is_within,
    nested_atoms,
    product,
    terms_of,
)
from axloom.ir.regions import RegionNode, expanded
from axloom.ir.rewrite import Rewriter


def canonicalize(graph: Graph) -> Graph:
    if graph.updates:
        # An error, even one in dead code, must keep the arguments from being written.
        graph = with_unused_checked(with_writes_in_place(graph))
    graph = with_dead_code_checked(replace(graph, nodes=tuple(expanded(graph.nodes))))
    nodes = _with_pinned_edges(live_nodes(graph.nodes, graph.needed))
    sizes = {atom for t in graph.inputs for extent in t.shape for atom in nested_atoms(extent)}
    folder = _Folder(_pinned_copies(nodes), sizes)
    for node in nodes:
        folder.add(node)
    graph = replace(graph, nodes=tuple(folder.nodes))
    if graph.updates:
        # Folding makes more dead code, such as the side that a constant mask never selects.
        graph = with_dead_code_checked(graph)
    live = live_nodes(graph.nodes, graph.needed)
    return with_old_values_saved(replace(graph, nodes=tuple(live)))


class _Folder:
    """View folding and common-subexpression elimination, in one sweep over the nodes.

    All nodes share one loop variable for each position and extent, so that equal computations
    become identical expressions.
    """

    def __init__(self, pinned_as: Mapping[Tensor, Tensor], sizes: Container[Atom]) -> None:
        self.nodes: list[Node] = []
        self._pinned_as, self._sizes = pinned_as, sizes
        self._redundant = set(pinned_as.values())
        self._same_as: dict[Tensor, Tensor] = {}
        self._views: dict[Tensor, Map] = {}
        self._seen: dict[object, Compute] = {}
        self._variable = functools.cache(Var)

    def add(self, node: Node) -> None:
        if not isinstance(node, Compute):
            self.nodes.append(node)
            return
        if node.result in self._redundant:
            return
        rewritten = _without_trivial_loops(self._rewritten(node))
        kept = [result for part in rewritten for result in self._keep(self._broadcast(part))]
        self._same_as.update(zip(node.results, kept))

    def _broadcast(self, node: Compute) -> Compute:
        """A map that ignores some of its axes becomes a view of a smaller one."""
        if not isinstance(node, Map) or node.result.strides is not None or _is_view(node.body):
            return node
        used = node.body.variables
        ignored = [
            a for a in real_axes(node.axes) if a not in used and is_nonnegative(a.extent - 1)
        ]
        if not ignored:
            return node
        axes = tuple(self._variable(a.name, 1) if a in ignored else a for a in node.axes)
        small = replace(node.result, shape=tuple(axis.extent for axis in axes))
        (kept,) = self._keep(Map((small,), axes, node.bodies, node.origins))
        return Map(node.results, node.axes, (kept[point_of(axes)],), node.origins)

    def _keep(self, node: Compute) -> tuple[Tensor, ...]:
        """The tensors that stand for the results of `node`."""
        unpinned = all(result.strides is None for result in node.results)
        key = _meaning(node)
        if unpinned and key in self._seen:
            node = self._seen[key]
        elif unpinned and isinstance(node, Map) and _is_view(node.body):
            self._views[node.result] = node
        else:
            self._seen.setdefault(key, node)
            self.nodes.append(node)
        return node.results

    def _rewritten(self, node: Compute) -> Compute:
        axes, over = self._canonical("i", node.axes), self._canonical("r", node.inner_axes)
        rewriter = Rewriter(dict(zip(node.loops, axes + over)), self._fold)
        results = tuple(self._pinned_as.get(result, result) for result in node.results)
        return node.rewritten_over(axes + over, rewriter, results=results)

    def _canonical(self, prefix: str, axes: Sequence[Var]) -> tuple[Var, ...]:
        return tuple(self._variable(f"{prefix}{n}", axis.extent) for n, axis in enumerate(axes))

    def _fold(self, expr: Expr) -> Expr:
        if not isinstance(expr, Read):
            return _as_one_read(expr) if isinstance(expr, When) else _decided(expr, self._sizes)
        tensor = self._same_as.get(expr.tensor, expr.tensor)
        at = _without_idle_lookups(expr).indices if expr.children else expr.at
        if tensor in self._views:
            return element_at(self._views[tensor], at)
        return expr if tensor is expr.tensor and at is expr.at else Read(tensor, at)


def _with_pinned_edges(nodes: Sequence[Node]) -> list[Node]:
    """Pin the inputs and results of nodes with regions, reusing any pinned copy of a result."""
    wanted = _pinned_copies(nodes)
    in_memory: dict[Tensor, Tensor] = {}
    kept: list[Node] = []
    for node in nodes:
        if isinstance(node, RegionNode):
            for tensor in node.inputs:
                if tensor.strides is None and tensor not in in_memory:
                    in_memory[tensor] = replace(tensor, strides=tensor.layout)
                    kept.append(copy_into(in_memory[tensor], tensor))
            results = tuple(wanted.get(t) or replace(t, strides=t.layout) for t in node.results)
            in_memory.update(zip(node.results, results))
            inputs = tuple(in_memory.get(tensor, tensor) for tensor in node.inputs)
            kept.append(replace(node, results=results, inputs=inputs))
            kept += map(copy_into, node.results, results)
        elif not (source := _pinned_source(node)) or in_memory.get(source) is not node.results[0]:
            kept.append(node)
    return kept


def _pinned_copies(nodes: Sequence[Node]) -> dict[Tensor, Tensor]:
    """The first pinned copy of each unpinned tensor. Its producer can write straight to that."""
    return {source: n.results[0] for n in reversed(nodes) if (source := _pinned_source(n))}


def _pinned_source(node: Node) -> Tensor | None:
    """If `node` makes a pinned copy of an unpinned tensor, that tensor."""
    if not isinstance(node, Map) or node.result.strides is None:
        return None
    source = copied_tensor(node.body, node.axes)
    return source if source and source.strides is None else None


def _without_trivial_loops(node: Compute) -> list[Compute]:
    """Turn a node into maps if its result is empty, or if it folds fewer than two terms."""
    dtypes = [result.dtype for result in node.results]
    inner = product(axis.extent for axis in node.inner_axes)
    if node.result.size == 0:
        bodies = tuple(const(0, dtype) for dtype in dtypes)
    elif isinstance(node, Reduce) and inner == 0:
        bodies = tuple(node.combiner.start(dtypes))
    elif (
        (isinstance(node, Reduce | Sort) and inner == 1)
        or (isinstance(node, Scatter) and inner == 0)
        or (isinstance(node, Scan) and node.axes[node.dim].extent == 1)
    ):
        bodies = node.bodies
    else:
        return [node]
    return [Map((r,), node.axes, (body,), node.origins) for r, body in zip(node.results, bodies)]


def _decided(expr: Expr, sizes: Container[Atom]) -> Expr:
    """Without the tests of positions that bounds decide, as `arange(n) >= 0` in a padding mask."""
    match expr:
        case Call("add" | "sub" as op, (left, right), DType.INT64):
            first, second = _as_small_index(left, sizes), _as_small_index(right, sizes)
            if first is not None and second is not None:
                return index_value(first + second if op == "add" else first - second)
        case Call("checking", (value, *checks)):
            checks = [each for each in map(_without_idle_lookups, checks) if may_raise([each])]
            return Call("checking", (value, *checks), value.dtype) if checks else value
        case Call("le" | "lt") if (gap := gap_of(expr)) is not None:
            if is_nonnegative(gap) or is_nonnegative(-1 - gap):
                return const(is_nonnegative(gap), DType.BOOL)
        case Call("and", (Const(True), other) | (other, Const(True)), DType.BOOL):
            return other
    return expr


def gap_of(comparison: Call) -> Index | None:
    """For a `<` or a `<=` of positions, an index that is not negative just where that holds."""
    if comparison.args[0].dtype is not DType.INT64:
        return None
    low, high = map(_as_index, comparison.args)
    if low is None or high is None or lookups_in([low, high]):
        return None
    return high - low - (comparison.op == "lt")


def _as_small_index(expr: Expr, sizes: Container[Atom]) -> Index | None:
    """None unless it is far from where int64 values wrap around, which indices do not. A symbol
    that is no size is an integer argument, and may have any value."""
    if (index := _as_index(expr)) is None or lookups_in([index]):
        return None
    is_of_sizes = all(atom in sizes for atom in nested_atoms(index) if isinstance(atom, Symbol))
    return index if is_of_sizes and all(abs(n) < 2**31 for _, n in terms_of(index)) else None


def _without_idle_lookups(expr: Expr) -> Expr:
    """`x[lookup(i)]` is `x[i]` if `i` is in bounds, as where an `arange` indexes a mask."""
    known = {
        found: index
        for found in lookups_in(expr.indices)
        if (index := _as_index(found.value)) is not None and not lookups_in([index])
        if is_within(index, found.extent)
    }
    return Rewriter(known)(expr) if known else expr


def _as_one_read(choice: When) -> Expr:
    """`x[i, j] if c == 0 else x[i, j + 1]` is `x[i, j + c]`, where `c` is 0 or 1."""
    match choice:
        case When((condition,), Read(tensor, (*at, last)), Read() as other):
            if other is tensor[(*at, last + 1)] and is_within(-condition, 2):
                return tensor[(*at, last - condition)]
    return choice


def _as_index(expr: Expr) -> Index | None:
    if isinstance(expr, Const):
        return int(expr.value)
    return expr.index if isinstance(expr, IndexValue) else None


def _is_view(body: Expr) -> bool:
    if not isinstance(body, Read | IndexValue):
        return isinstance(body, Const)
    atoms = [atom for index in body.indices for atom in nested_atoms(index)]
    return len(atoms) <= costs.LARGEST_VIEW and not any(isinstance(a, Lookup) for a in atoms)


def _meaning(node: Compute) -> object:
    """A key that is equal for nodes that compute the same values."""
    details = getattr(node, "combiner", None), getattr(node, "dim", None)
    return type(node), node.loops, len(node.axes), node.expressions, details
