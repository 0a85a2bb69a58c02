"""Give intermediate values the layout of the arguments that they come from, as eager does.

    x: [n, c, h, w], channels last           x: [n, c, h, w], channels last
    t[n, c, h, w] = relu(x[n, c, h, w])  =>  t[n, h, w, c] = relu(x[n, c, h, w])
    s[c] = sum of t[n, c, h, w]              s[c] = sum of t[n, h, w, c]

An unpinned tensor is row-major, and fusion plans by that. Left as it was, `t` would be transposed
if it is stored, and its sum would be planned for rows that do not exist. The change is legal
because a tensor's axes and all reads of it are permuted alike.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import TypeVar

from axloom.ir.axes import has_windows, offset, real_axes
from axloom.ir.contraction import is_sum_of_products, tiled_contraction
from axloom.ir.expr import Read, Tensor, example_bytes
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce
from axloom.ir.index import Var, dense_strides, hint, variables_of
from axloom.ir.rewrite import Rewriter, redirecting
from axloom.ir.work import example_step

_T = TypeVar("_T")


def follow_argument_layouts(graph: Graph) -> Graph:
    pinned = (t for node in graph.nodes for t in node.inputs if t.strides is not None)
    leading = set(filter(_is_transposed, pinned))
    if not leading:
        return graph
    fixed = {t for node in graph.nodes if not _follows(node) for t in node.inputs}
    unmoved = {t for node in graph.nodes for t in node.inputs} - leading

    def order(node: Compute) -> list[int] | None:
        is_free = all(t.strides is None and t not in fixed for t in node.results)
        return _order(node, unmoved) if is_free else None

    return with_axes_last(graph, order)


def with_axes_last(graph: Graph, moved: Callable[[Compute], Sequence[int] | None]) -> Graph:
    """`moved` gives the axes of a node's results that become their last, in that order."""
    new: dict[Tensor, Tensor] = {}
    numbers: dict[Tensor, Sequence[int]] = {}
    reindex = redirecting(new, lambda read: _with_last(read.at, numbers[read.tensor]))
    nodes = []
    for node in graph.nodes:
        if isinstance(node, Compute) and not new.keys().isdisjoint(node.inputs):
            node = node.rewritten(Rewriter(replace=reindex))
        if isinstance(node, Compute) and (last := moved(node)):
            shape = _with_last(node.result.shape, last)
            strides = node.result.strides and dense_strides(shape)
            results = tuple(replace(t, shape=shape, strides=strides) for t in node.results)
            new.update(zip(node.results, results))
            numbers.update(dict.fromkeys(node.results, last))
            node = replace(node, results=results, axes=_with_last(node.axes, last))
        nodes.append(node)
    barriers = frozenset(new.get(tensor, tensor) for tensor in graph.barriers)
    return replace(graph, nodes=tuple(nodes), barriers=barriers)


def _with_last(items: tuple[_T, ...], last: Sequence[int]) -> tuple[_T, ...]:
    return *(item for n, item in enumerate(items) if n not in last), *(items[n] for n in last)


def _is_transposed(tensor: Tensor) -> bool:
    """Whether an axis other than the last is the contiguous one."""
    steps = [hint(step) for extent, step in zip(tensor.shape, tensor.layout) if extent != 1]
    return 1 in steps[:-1] and steps[-1] != 1


def _follows(node: Node) -> bool:
    """Whether `node` suits any layout. Contractions and convolutions choose their own."""
    if isinstance(node, Reduce):
        return not tiled_contraction(node) and not (has_windows(node) and is_sum_of_products(node))
    return isinstance(node, Map)


def _order(node: Compute, unmoved: Container[Tensor]) -> list[int] | None:
    """The axes of the result by falling stride in its largest inputs, if that moves the last.
    Those inputs must be transposed arguments, or results whose axes have been moved."""
    size = max(map(example_bytes, node.inputs), default=0)
    largest = [read for read in node.reads if example_bytes(read.tensor) == size]
    if not (largest and _follows(node) and all(read.tensor not in unmoved for read in largest)):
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
