"""Rewrites a contraction of narrow factors for a dot-product instruction.

Such an instruction multiplies two or four adjacent terms and adds them to one 32-bit lane. Those
terms of a factor form a *word*:

    y[i, j] = sum over k < 768 of int32(x[i, k]) * int32(w[j, k])
    =>  y[i, j] = sum over k < 192 of dot_uint8_int8(x.words[i, k], w.words[j, k])

A word is as large as a float32, so the result is planned, packed and prefetched like any other
contraction. Terms that are adjacent in an input are read through a *view* of it as words. Others
are joined by the operation `word`, with zeros after the last term.

This only reorders a sum. The rewritten cluster is scheduled and then dropped, so the operations
that it uses never appear in a graph.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from axloom import costs
from axloom.hardware import MultiplyAdd, Target
from axloom.ir.axes import offset, point_of, real_axes
from axloom.ir.contraction import is_sum_of_products, narrowed, tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.expr import (
    Call,
    Const,
    Expr,
    IndexValue,
    Read,
    Tensor,
    When,
    call,
    const,
    walk,
    when,
)
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, ceil_div, dense_strides, hint, is_within, variables_of
from axloom.ir.kernel import Cluster
from axloom.ir.rewrite import Rewriter

_WORDS = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32}
_BY_LABEL = {dtype.label: dtype for dtype in DType}


@dataclass(frozen=True)
class Grouping:
    """How a sum of products is fed to a dot-product instruction."""

    instruction: MultiplyAdd
    operands: tuple[Expr, Expr]
    """The factors before they are widened, in the instruction's order."""
    axis: Var
    """The summed loop whose neighbouring terms share a word."""

    @property
    def size(self) -> int:
        return self.instruction.terms


def in_words(cluster: Cluster, target: Target) -> tuple[Cluster, dict[Tensor, Tensor]]:
    """The cluster to schedule, and for each view that it reads, the input behind it."""
    if cluster.steps is not None or cluster.phase_of:
        return cluster, {}
    groupings = {node: found for node in cluster.nodes if (found := grouping_of(node, target))}
    if not groupings:
        return cluster, {}
    words = _Words(cluster.inputs, cluster.panels)
    nodes = [words.grouped(n, groupings[n]) if n in groupings else n for n in cluster.nodes]
    views = {view: tensor for (tensor, _, _), view in words.views.items()}
    panels = cluster.panels.union(view for view in views if views[view] in cluster.panels)
    return replace(cluster, nodes=tuple(nodes), panels=panels), views


def moving_words(cluster: Cluster) -> Cluster:
    """A copy that keeps each word's terms together, as packing does, moves whole words.

        p[o, k, lane, m] = w[32*o + lane, 4*k + m]    =>    p.words[o, k, lane] = w.words[...]

    That is a plain transpose. The new tensors can take the old ones' places, as addresses.
    """
    node, *others = cluster.all_nodes
    if others or not isinstance(node, Map) or not node.axes or cluster.steps is not None:
        return cluster
    (*axes, last), result, read, exists = node.axes, node.result, node.body, tuple[Index, ...]()
    if isinstance(read, When) and read.otherwise is const(0, read.dtype):
        exists, read = read.conditions, read.then
    size = 4 // result.dtype.itemsize
    if not isinstance(read, Read) or size < 2 or cluster.can_raise or cluster.signature[1]:
        return cluster
    source, start = read.tensor, offset(read) - last
    if (
        last.extent != size
        or any(last in variables_of(index) for index in (start, *exists))
        or (start % size, source.span % size, source.start, result.start) != (0, 0, 0, 0)
        or result.layout != dense_strides(result.shape)
        or result.alias_of
        or min(map(hint, source.layout), default=0) < 0
        or cluster.phase_of
    ):
        return cluster
    given = Tensor(f"{source.name}.words", (source.span // size,), DType.INT32, (1,))
    shape = result.shape[:-1]
    made = Tensor(f"{result.name}.words", shape, DType.INT32, dense_strides(shape))
    copy = Map((made,), tuple(axes), (when(exists, given[start // size], 0),), node.origins)
    return Cluster((copy,), (made,), real_axes(copy.axes))


def with_subnormals_kept(graph: Graph) -> Graph:
    """Mark the float32 products in a graph that has bfloat16 values, before fusion inlines casts.

    A bfloat16 instruction flushes subnormals, as eager does in `a @ b`. In `a.float() @ b.float()`
    eager keeps them.
    """
    if not any(t.dtype is DType.BFLOAT16 for node in graph.nodes for t in node.inputs):
        return graph

    def marked(node: Node) -> Node:
        if not is_sum_of_products(node) or node.result.dtype is not DType.FLOAT32:
            return node
        is_narrow = all(narrowed(f).dtype is DType.BFLOAT16 for f in node.bodies[0].operands)
        return node if is_narrow else replace(node, keeps_subnormals=True)

    return replace(graph, nodes=tuple(map(marked, graph.nodes)))


def grouping_of(node: Compute, target: Target) -> Grouping | None:
    """The fastest way, or None if the plain multiply-add is as fast."""
    if not is_sum_of_products(node) or example_count(node.over) < costs.FEWEST_GROUPED_TERMS:
        return None
    left, right = map(narrowed, node.bodies[0].operands)
    usable = [
        (instruction, operands)
        for instruction in target.multiply_adds
        if instruction.terms > 1 and instruction.accumulator == node.result.dtype.label
        for operands in ((left, right), (right, left))
        if all(map(_fits, operands, instruction.operands))
    ]
    if not usable or node.keeps_subnormals or _is_small(node):
        return None
    instruction, operands = max(usable, key=lambda each: each[0].terms_per_cycle)
    common = left.variables & right.variables
    choices = [Grouping(instruction, operands, a) for a in real_axes(node.over) if a in common]
    ranks = {each: _rank(each, node) for each in choices}
    best = max(choices, key=ranks.__getitem__, default=None)
    if best is None or ranks[best][0] * best.size < costs.LEAST_WORD_TERMS:
        return None
    # With no tile, each word is used once, so joining it would cost more than it saves.
    is_streamed = ranks[best][1] == 2 and node.result.dtype.is_integer
    return best if is_streamed or tiled_contraction(node) else None


def _fits(operand: Expr, label: str) -> bool:
    is_byte = operand.dtype.is_integer and operand.dtype.itemsize == 1
    return operand.dtype.label == label or (is_byte and label == "int16")


def _is_small(node: Reduce) -> bool:
    """Eager PyTorch, too, leaves small products to plain arithmetic, which keeps subnormals."""
    return isinstance(node.iterations, int) and node.iterations <= costs.MOST_UNGROUPED_PRODUCTS


def _rank(grouping: Grouping, node: Reduce) -> tuple[float, int, int]:
    """The share of a word that terms fill, the factors that need no joining, and the terms."""
    extent, size = grouping.axis.extent, grouping.size
    filled = extent / (extent + -extent % size) if isinstance(extent, int) and extent else 1
    words = _Words(node.inputs, ()).of(grouping)
    joined = sum(any(isinstance(e, Call) and e.op == "word" for e in walk([w])) for w in words)
    return float(filled), 2 - joined, hint(extent)


class _Words:
    def __init__(self, inputs: Container[Tensor], panels: Container[Tensor]) -> None:
        self._inputs, self._panels = inputs, panels
        self.views: dict[tuple[Tensor, int, int], Tensor] = {}
        """By tensor, axis, and the elements in a word."""
        self._loop = functools.cache(lambda axis, size: Var(axis.name, ceil_div(axis.extent, size)))

    def grouped(self, node: Compute, grouping: Grouping) -> Compute:
        assert isinstance(node, Reduce)
        over = (self._loop(a, grouping.size) if a is grouping.axis else a for a in node.over)
        body = Call(grouping.instruction.op, self.of(grouping), node.result.dtype)
        return replace(node, over=tuple(over), bodies=(body,))

    def of(self, grouping: Grouping) -> tuple[Expr, ...]:
        """Each operand's word."""
        axis, size = grouping.axis, grouping.size
        (word,) = point_of([self._loop(axis, size)])
        positions = [word * size + step for step in range(size)]
        made = []
        for operand, label in zip(grouping.operands, grouping.instruction.operands):
            parts = [Rewriter({axis: position})(operand) for position in positions]
            if axis.extent % size != 0 and not self._is_padded(operand, axis):
                parts = [when([axis.extent - 1 - at], p, 0) for at, p in zip(positions, parts)]
            made.append(self._joined([part.to(_BY_LABEL[label]) for part in parts]))
        return tuple(made)

    def _is_padded(self, operand: Expr, axis: Var) -> bool:
        """Panels end in zeros if their lanes hold whole words of `axis`."""
        is_packed = isinstance(operand, Read) and operand.tensor in self._panels
        return is_packed and axis in variables_of(operand.indices[-1])

    def _joined(self, parts: Sequence[Expr]) -> Expr:
        first = parts[0]
        if all(isinstance(p, When) and p.conditions == first.indices for p in parts):
            return when(first.indices, *map(self._joined, zip(*(p.operands for p in parts))))
        if (
            all(isinstance(p, Call) and p.op == "cast" for p in parts)
            and first.dtype is DType.INT16
        ):
            narrow = [part.operands[0] for part in parts]
            if narrow[0].dtype in (DType.INT8, DType.UINT8) and (pair := self._whole(narrow)):
                return Call(f"widen_{narrow[0].dtype}", (pair,), DType.INT32)
        return self._whole(parts) or Call("word", tuple(parts), DType.INT32)

    def _whole(self, parts: Sequence[Expr]) -> Expr | None:
        """The bits of `parts`, first part lowest, if they can be had without joining them."""
        first = parts[0]
        width, dtype = 8 * first.dtype.itemsize, _WORDS[len(parts) * first.dtype.itemsize]
        if all(isinstance(part, Read) for part in parts):
            return self._viewed([part for part in parts if isinstance(part, Read)], dtype)
        if all(part is first for part in parts) and isinstance(first, Const):
            if not first.dtype.is_integer:
                return const(0, dtype) if first is const(0, first.dtype) else None
            bits = int(first.value) % (1 << width)
            return const(sum(bits << (width * step) for step in range(len(parts))), dtype)
        if not (isinstance(first, Call) and all(_is_like(part, first) for part in parts)):
            return None
        operands = list(zip(*(part.operands for part in parts)))
        if first.op == "bitcast":
            return self._whole(operands[0])
        if first.op == "xor":
            left, right = map(self._whole, operands)
            return call("xor", left, right) if left and right else None
        if first.op == "cast" and first.dtype.is_integer and first.args[0].dtype is DType.UINT32:
            source, start = _shifted(operands[0][0])
            if all(_shifted(e) == (source, start + width * n) for n, e in enumerate(operands[0])):
                return first.args[0].to(dtype)  # The parts are the fields of one integer.
        return None

    def _viewed(self, reads: Sequence[Read], dtype: DType) -> Read | None:
        first, size = reads[0], len(reads)
        tensor = first.tensor
        for axis in (n for n, stride in enumerate(tensor.layout) if stride == 1):
            before, index, after = first.at[:axis], first.at[axis], first.at[axis + 1 :]
            steps = (s for n, s in enumerate(tensor.layout) if n != axis and tensor.shape[n] != 1)
            if (
                tensor in self._inputs
                and all(r is tensor[(*before, index + n, *after)] for n, r in enumerate(reads))
                and all(each % size == 0 for each in (index, *steps))
            ):
                shape = tuple(e // size if n == axis else e for n, e in enumerate(tensor.shape))
                strides = tuple(s if n == axis else s // size for n, s in enumerate(tensor.layout))
                view = Tensor(f"{tensor.name}.words", shape, dtype, strides, tensor.storage)
                view = self.views.setdefault((tensor, axis, size), view)
                return view[(*before, index // size, *after)]
        return None


def _is_like(part: Expr, first: Call) -> bool:
    is_same_call = isinstance(part, Call) and part.op == first.op
    return is_same_call and part.operands[0].dtype is first.args[0].dtype


def _shifted(value: Expr) -> tuple[Expr, Index]:
    """(x, n), where `value` is `x >> n`."""
    match value:
        case Call("shift_right", (source, Const(count))):
            return source, int(count)
        case Call("shift_right", (source, Call("cast", (IndexValue(index),)))):
            if is_within(index, 32):
                return source, index
    return value, 0
