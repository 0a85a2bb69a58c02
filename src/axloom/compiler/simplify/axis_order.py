"""Give intermediate values the layout of the arguments that they come from, as eager does.

    x: [n, c, h, w], channels last           x: [n, c, h, w], channels last
    t[n, c, h, w] = relu(x[n, c, h, w])  =>  t[n, h, w, c] = relu(x[n, c, h, w])
    s[c] = sum of t[n, c, h, w]              s[c] = sum of t[n, h, w, c]

An unpinned tensor is row-major, and fusion plans by that. Left as it was, `t` would be transposed
if it is stored, and its sum would be planned for rows that do not exist. The change is legal
because a tensor's axes and all reads of it are permuted alike.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from axloom.ir.axes import has_windows, offset, real_axes
from axloom.ir.contraction import is_sum_of_products, tiled_contraction
from axloom.ir.expr import Read, Tensor, example_bytes
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce
from axloom.ir.index import Var, hint, variables_of
from axloom.ir.rewrite import Rewriter, redirecting
from axloom.ir.work import example_step


def follow_argument_layouts(graph: Graph) -> Graph:
    pinned = (t for node in graph.nodes for t in node.inputs if t.strides is not None)
    leading = set(filter(_is_transposed, pinned))
    if not leading:
        return graph
    fixed = {t for node in graph.nodes if not _follows(node) for t in node.inputs}
    new: dict[Tensor, Tensor] = {}
    orders: dict[Tensor, list[int]] = {}
    reindex = redirecting(new, lambda read: tuple(read.at[k] for k in orders[read.tensor]))
    nodes: list[Node] = []
    for node in graph.nodes:
        if isinstance(node, Compute) and not new.keys().isdisjoint(node.inputs):
            node = node.rewritten(Rewriter(replace=reindex))
        is_free = all(t.strides is None and t not in fixed for t in node.results)
        if isinstance(node, Compute) and is_free and (order := _order(node, leading)):
            shape = tuple(node.result.shape[k] for k in order)
            results = tuple(replace(tensor, shape=shape) for tensor in node.results)
            new.update(zip(node.results, results))
            orders.update(dict.fromkeys(node.results, order))
            leading.update(results)
            node = replace(node, results=results, axes=tuple(node.axes[k] for k in order))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes))


def _is_transposed(tensor: Tensor) -> bool:
    """Whether an axis other than the last is the contiguous one."""
    steps = [hint(step) for extent, step in zip(tensor.shape, tensor.layout) if extent != 1]
    return 1 in steps[:-1] and steps[-1] != 1


def _follows(node: Node) -> bool:
    """Whether `node` suits any layout. Contractions and convolutions choose their own."""
    if isinstance(node, Reduce):
        return not tiled_contraction(node) and not (has_windows(node) and is_sum_of_products(node))
    return isinstance(node, Map)


def _order(node: Compute, leading: Container[Tensor]) -> list[int] | None:
    """The axes of the result by falling stride in its largest inputs, if that moves the last."""
    size = max(map(example_bytes, node.inputs), default=0)
    largest = [read for read in node.reads if example_bytes(read.tensor) == size]
    if not (largest and _follows(node) and all(read.tensor in leading for read in largest)):
        return None
    steps = {axis: _step(largest[0], axis) for axis in real_axes(node.axes)}
    if not steps or 0 in steps.values() or min(steps.values()) == [*steps.values()][-1]:
        return None
    return sorted(range(len(node.axes)), key=lambda k: -steps.get(node.axes[k], size))


def _step(read: Read, loop: Var) -> int:
    """Where `loop` moves one axis unevenly, as in adaptive pooling, that axis's stride."""
    moved = [step for at, step in zip(read.at, read.tensor.layout) if loop in variables_of(at)]
    is_uneven = len(moved) == 1 and not read.children
    return example_step(offset(read), loop) or (hint(moved[0]) if is_uneven else 0)
