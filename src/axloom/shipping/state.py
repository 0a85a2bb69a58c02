"""Keep state that grows in arrays with room to spare, so that a call only adds to it.

    input keys: float32[heads, total, 64]           input keys: bfloat16[heads, total, 64]
                                                        strides(64*capacity, 64, 1)
    more = keys, with more[h, total - 1, d] = x  => stored = keys, with stored[...] = bfloat16(x)
                                                    more[h, t, d] = float32(stored[h, t, d])
    update keys = more                              update keys = stored

The graph means the same, but for the rounding, which the file's precision allows. The compiler
then writes in place, as it does to any argument. An input that grows but is no state, such as a
mask, gets the same room. The caller must keep `total <= capacity`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from axloom.ir.axes import copied_tensor, point_of
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, Map, Node, Scatter
from axloom.ir.index import Symbol, Var, dense_strides
from axloom.shipping.interface import Interface


def with_room_to_grow(graph: Graph, entry: Interface, capacity: Symbol) -> Graph:
    stored: dict[Tensor, Tensor] = {}
    """For each input that grows, and each write to one, the tensor in memory."""
    for each, old in zip(entry.inputs, graph.inputs):
        if entry.grows not in each.shape and each not in entry.state:
            continue
        room = [capacity if n == entry.grows else e for n, e in zip(each.shape, old.shape)]
        stored[old] = replace(old, dtype=entry.stored_dtype(each), strides=dense_strides(room))
    computed = {old: Tensor(f"{old.name}_read", old.shape, old.dtype) for old in stored}
    nodes: list[Node] = [_converted(new, stored[old]) for old, new in computed.items()]
    for node in graph.nodes:
        base = copied_tensor(node.bodies[0], node.axes) if isinstance(node, Scatter) else None
        node = node.reading(computed)
        if isinstance(node, Scatter) and base and base in stored and not node.combiner:
            base, result = stored[base], node.result
            stored[result] = written = Tensor(f"{result.name}_stored", base.shape, base.dtype)
            copied, value = (base[point_of(node.axes)],), node.value.to(base.dtype)
            nodes.append(replace(node, results=(written,), bodies=copied, value=value))
            node = _converted(result, written)
        nodes.append(node)
    copies = {n.result: copied_tensor(n.body, n.axes) for n in graph.nodes if isinstance(n, Map)}
    updates = []
    for old, new in graph.updates:
        source = stored.get(_original(new, copies), new)
        final = replace(new, name=f"{new.name}_stored", dtype=stored[old].dtype)
        nodes.append(_converted(final, source))
        updates.append((stored[old], final))
    inputs = tuple(stored.get(tensor, tensor) for tensor in graph.inputs)
    return replace(graph, inputs=inputs, nodes=tuple(nodes), updates=tuple(updates), is_step=True)


def _converted(result: Tensor, source: Tensor) -> Map:
    axes = tuple(Var(f"i{k}", extent) for k, extent in enumerate(source.shape))
    return Map((result,), axes, (source[point_of(axes)].to(result.dtype),), ())


def _original(tensor: Tensor, copies: Mapping[Tensor, Tensor | None]) -> Tensor:
    while source := copies.get(tensor):
        tensor = source
    return tensor
