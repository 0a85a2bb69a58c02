"""From a pattern to a kernel: tied loops are given one variable."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TypeAlias

from axloom.fusion.patterns import SharedLoop
from axloom.ir.axes import point_of, real_axes, ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Map, Origin, Reduce, Scatter
from axloom.ir.index import Var
from axloom.ir.kernel import Kernel
from axloom.ir.rewrite import Rewriter

_Loop: TypeAlias = tuple[Compute, Var]


def make_kernel(
    nodes: Sequence[Compute], shared: Sequence[SharedLoop], escaping: Container[Tensor]
) -> Kernel:
    """`escaping` holds the tensors that other kernels read."""
    groups: dict[_Loop, dict[Compute, Var]] = {(n, v): {n: v} for n in nodes for v in n.loops}

    def join(first: _Loop, second: _Loop) -> None:
        kept, other = groups[first], groups[second]
        if kept.keys().isdisjoint(other):  # A node's own loops must stay distinct.
            kept.update(other)
            groups.update(dict.fromkeys(other.items(), kept))

    for loop in shared:
        for node in nodes[1:]:
            join((nodes[0], loop[nodes[0]]), (node, loop[node]))
    producers = {result: node for node in nodes for result in node.results}
    for node in nodes:
        for tensor in node.inputs:
            if producer := producers.get(tensor):
                for axis, variable in ties(node, tensor).items():
                    join((producer, producer.axes[axis]), (node, variable))

    fresh: dict[int, Var] = {}
    for (_, variable), group in groups.items():
        if id(group) not in fresh:
            fresh[id(group)] = Var(_name(len(fresh)), variable.extent)
    renamed = []
    for node in nodes:
        names = {variable: fresh[id(groups[node, variable])] for variable in node.loops}
        changes = {"axes": tuple(names[axis] for axis in node.axes)}
        if isinstance(node, Reduce | Scatter):
            changes["over"] = tuple(names[axis] for axis in node.over)
        renamed.append(node.rewritten(Rewriter(names), **changes))
    outputs = tuple(t for t in producers if t.strides is not None or t in escaping)
    loops = tuple(fresh[id(groups[nodes[0], loop[nodes[0]]])] for loop in shared)
    return Kernel(tuple(renamed), outputs, loops)


def update_kernel(target: Tensor, value: Tensor) -> Kernel:
    """The copy of `value` over the input `target`."""
    axes = tuple(Var(_name(number), extent) for number, extent in enumerate(target.shape))
    body = value[point_of(axes)]
    copy = Map((target,), axes, (body,), (Origin("in-place update"),))
    return Kernel((copy,), (target,), real_axes(axes))


def _name(number: int) -> str:
    letters = "ijklmnpqruvw"
    cycle, position = divmod(number, len(letters))
    return f"{letters[position]}{cycle or ''}"
