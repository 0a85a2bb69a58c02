"""Expand composites, fold views into their readers, and drop repeated and unused work.

    t[i, j] = x[j, i]
    y[i, j] = exp(t[i, j])     =>     y[i, j] = exp(x[j, i])
    z[i, j] = exp(x[j, i])

Exact for every dtype: no arithmetic is changed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from axloom.compiler.simplify.writes import with_old_values_saved, with_writes_in_place
from axloom.ir.builder import copy_into
from axloom.ir.checks import with_unused_checked
from axloom.ir.expr import Const, Expr, Lookup, Read, Tensor, const
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, Scan, Scatter, Sealed, live_nodes
from axloom.ir.index import Index, Var, nested_atoms, product
from axloom.ir.regions import RegionNode, expanded
from axloom.ir.rewrite import Rewriter

# Chains of reshapes and transposes can double an index's size at each step.
_MOST_INDEX_ATOMS = 48


def canonicalize(graph: Graph) -> Graph:
    if graph.updates:
        # Whether the arguments are written depends on every error, even one in unused work.
        graph = with_unused_checked(with_writes_in_place(graph))
    nodes = _with_pinned_edges(live_nodes(expanded(graph.nodes), graph.needed))
    folder = _Folder(_pinned_copies(nodes))
    for node in nodes:
        folder.add(node)
    live = live_nodes(folder.nodes, graph.needed)
    return with_old_values_saved(replace(graph, nodes=tuple(live)))


def element_at(node: Map, at: Sequence[Index]) -> Expr:
    """The body of `node` at one position."""
    moved = {a: index for a, index in zip(node.axes, at) if a is not index and a.extent != 1}
    return Rewriter(moved)(node.body) if moved else node.body


class _Folder:
    """Rewrites nodes in order. All use one variable for a given position and extent, so that
    equal computations become identical expressions."""

    def __init__(self, pinned_as: Mapping[Tensor, Tensor]) -> None:
        self.nodes: list[Node] = []
        self._pinned_as = pinned_as
        self._redundant = set(pinned_as.values())
        self._same_as: dict[Tensor, Tensor] = {}
        self._views: dict[Tensor, Map] = {}
        self._seen: dict[object, Compute] = {}
        self._variables: dict[tuple[str, Index], Var] = {}

    def add(self, node: Compute | Sealed) -> None:
        if not isinstance(node, Compute):
            self.nodes.append(node)
            return
        if node.result in self._redundant:
            return
        rewritten = _without_trivial_loops(self._rewritten(node))
        kept = [result for part in rewritten for result in self._keep(part)]
        self._same_as.update(zip(node.results, kept))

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
        changes = {"over": over} if isinstance(node, Reduce | Scatter) else {}
        return node.rewritten(rewriter, axes=axes, results=results, **changes)

    def _canonical(self, prefix: str, axes: Sequence[Var]) -> tuple[Var, ...]:
        keys = [(f"{prefix}{position}", axis.extent) for position, axis in enumerate(axes)]
        for key in keys:
            if key not in self._variables:
                self._variables[key] = Var(*key)
        return tuple(self._variables[key] for key in keys)

    def _fold(self, expr: Expr) -> Expr:
        if not isinstance(expr, Read):
            return expr
        tensor = self._same_as.get(expr.tensor, expr.tensor)
        if tensor in self._views:
            return element_at(self._views[tensor], expr.at)
        return Read(tensor, expr.at)


def _with_pinned_edges(nodes: Sequence[Compute | Sealed]) -> list[Compute | Sealed]:
    """What a node with regions reads and writes is in memory, in a pinned copy if it has one."""
    if not any(node.regions for node in nodes):
        return list(nodes)
    wanted = _pinned_copies(nodes)
    in_memory: dict[Tensor, Tensor] = {}
    kept: list[Compute | Sealed] = []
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
        elif not (isinstance(node, Map) and _is_written(node, in_memory)):
            kept.append(node)
    return kept


def _is_written(copy: Map, in_memory: Mapping[Tensor, Tensor]) -> bool:
    return isinstance(copy.body, Read) and in_memory.get(copy.body.tensor) is copy.result


def _pinned_copies(nodes: Sequence[Compute | Sealed]) -> dict[Tensor, Tensor]:
    """Unpinned tensors that can be computed straight into a pinned copy of themselves."""
    copies: dict[Tensor, Tensor] = {}
    for node in nodes:
        if isinstance(node, Map) and node.result.strides is not None:
            body = node.body
            if (
                isinstance(body, Read)
                and body.tensor.strides is None
                and body.tensor.shape == node.result.shape
                and all(i is axis or axis.extent == 1 for i, axis in zip(body.at, node.axes))
            ):
                copies.setdefault(body.tensor, node.result)
    return copies


def _without_trivial_loops(node: Compute) -> list[Compute]:
    """Nothing empty is ever read, and no reduction has fewer than two terms."""
    dtypes = [result.dtype for result in node.results]
    inner = product(axis.extent for axis in node.inner_axes)
    if node.result.size == 0:
        bodies = tuple(const(0, dtype) for dtype in dtypes)
    elif isinstance(node, Reduce) and inner == 0:
        bodies = tuple(node.combiner.start(dtypes))
    elif (
        (isinstance(node, Reduce) and inner == 1)
        or (isinstance(node, Scatter) and inner == 0)
        or (isinstance(node, Scan) and node.axes[node.dim].extent == 1)
    ):
        bodies = node.bodies
    else:
        return [node]
    return [Map((r,), node.axes, (body,), node.origins) for r, body in zip(node.results, bodies)]


def _is_view(body: Expr) -> bool:
    if not isinstance(body, Read):
        return isinstance(body, Const)
    atoms = [atom for index in body.at for atom in nested_atoms(index)]
    return len(atoms) <= _MOST_INDEX_ATOMS and not any(isinstance(a, Lookup) for a in atoms)


def _meaning(node: Compute) -> object:
    details = getattr(node, "combiner", None), getattr(node, "dim", None)
    return type(node), node.loops, len(node.axes), node.expressions, details
