"""A partial write whose region is not known stores the elements that it has changed.

                                    before = copy of x
    new = external put(x, ...)  =>  new = external put(before, ...)
    update x = new                  update x = x, with new where its bits are not those of before

That reads all of `x`, but never stores a stale value over another thread's write. It is right for
any update, so a guess may decide where to use it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from axloom.compiler.simplify.overwritten import stand_in_for
from axloom.ir.builder import GraphBuilder, copy_into
from axloom.ir.dtype import DType
from axloom.ir.expr import Call, Expr, Read, Tensor
from axloom.ir.graph import Compute, External, Graph, Map, Node, Origin, Scatter, Write, expanded
from axloom.ir.rewrite import Rewriter
from axloom.ir.work import example_bytes

_BITS = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}


def kept_from(value: Tensor, producers: Mapping[Tensor, Node]) -> Iterator[Tensor]:
    """`value`, and the tensors that it seems to be, but for their shape and for some elements."""
    waiting, seen = [value], {value}
    while waiting:
        yield (tensor := waiting.pop())
        for base in _bases(tensor, producers.get(tensor)):
            waiting += [] if base in seen else [base]
            seen.add(base)


def with_differences_written(graph: Graph, arguments: list[Tensor]) -> Graph:
    nodes = expanded(graph.nodes)
    for_host = {t for node in nodes if isinstance(node, External) for t in node.inputs}
    before = {argument: stand_in_for(argument, argument in for_host) for argument in arguments}
    build = GraphBuilder()
    build.origin = Origin("in-place update")
    build.extend(copy_into(copy, argument, (build.origin,)) for argument, copy in before.items())
    rewriter = Rewriter(
        replace=lambda e: (
            before[e.tensor][e.at] if isinstance(e, Read) and e.tensor in before else e
        )
    )
    for node in nodes:
        if before.keys().isdisjoint(node.inputs):
            build.extend([node])
        elif isinstance(node, Compute):
            build.extend([node.rewritten(rewriter)])
        else:
            build.extend([replace(node, inputs=tuple(before.get(t, t) for t in node.inputs))])

    def changes(argument: Tensor, new: Tensor) -> Tensor:
        old = before[argument]
        return build.write_where(argument, lambda i: (_bits(new[i]).ne(_bits(old[i])), new[i]))

    updates = tuple((t, changes(t, new) if t in before else new) for t, new in graph.updates)
    barriers = graph.barriers.union(before.values())
    return replace(graph, nodes=tuple(build.added_since(0)), updates=updates, barriers=barriers)


def _bases(result: Tensor, node: Node | None) -> list[Tensor]:
    if isinstance(node, Write):
        return [node.region.tensor]
    if isinstance(node, Map | Scatter):
        return [tensor for tensor in _moved(node.bodies[0]) if _are_alike(tensor, result)]
    if isinstance(node, External) and not node.is_library:
        return [tensor for tensor in node.inputs if _are_alike(tensor, result)]
    return []


def _moved(body: Expr) -> list[Tensor]:
    """The tensor whose bits `body` only moves."""
    match body:
        case Read(tensor) | Call("bitcast", (Read(tensor),)):
            return [tensor]
    return []


def _are_alike(first: Tensor, second: Tensor) -> bool:
    if DType.OPAQUE in (first.dtype, second.dtype):
        return True
    return example_bytes(first) == example_bytes(second)


def _bits(value: Expr) -> Expr:
    return value.bitcast(_BITS[value.dtype.itemsize]) if value.dtype.is_float else value
