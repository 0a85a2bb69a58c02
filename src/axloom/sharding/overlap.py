"""Make a device's collectives cheap: fewer, with no copies around them, and beside other work.

    a = all_reduce(x)                 pending = start all_reduce(x, y)
    b = all_reduce(y)         =>      c = p @ q
    c = p @ q                         a, b = wait pending
    d = f(a, b, c)                    d = f(a, b, c)

Only the moment at which a value arrives changes. The devices' graphs differ, so each may wait at
another point. But all start the same collectives in the same order, which `steps.py` has chosen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from axloom.ir.axes import point_of
from axloom.ir.builder import copy_into
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.dtype import DType
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import External, Graph, Map, Node, live_nodes
from axloom.ir.index import dense_strides, dot
from axloom.sharding.exchanges import Exchange, Start, Wait


def overlapped(graph: Graph) -> Graph:
    graph = _without_copies(graph)
    return replace(graph, nodes=tuple(_waiting_late(list(_in_buckets(graph.nodes)))))


def _exchange_of(node: Node) -> Exchange | None:
    return node.call if isinstance(node, External) and isinstance(node.call, Exchange) else None


def _without_copies(graph: Graph) -> Graph:
    """A transport sees only flat memory. So where packing or unpacking merely reshapes a tensor,
    the collective takes or gives that tensor itself, and its neighbours keep their simple indices.
    """
    sources = {
        node.result: source
        for node in graph.nodes
        if (source := _reshaped_by(node)) and isinstance(node, Map)
        if node.result not in graph.barriers
    }
    readers: dict[Tensor, list[Node]] = {}
    for node in graph.nodes:
        for tensor in node.inputs:
            readers.setdefault(tensor, []).append(node)
    outputs, same_as, nodes = set(graph.outputs), dict[Tensor, Tensor](), list[Node]()

    def buffer_for(tensor: Tensor) -> Tensor:
        source = tensor
        while source in sources and (source is tensor or source.strides is None):
            source = sources[source]
        if _is_dense(source):
            return source
        if source.shape == tensor.shape:
            return tensor
        nodes.append(copy_into(dense := _dense_like(source), source))
        return dense

    def result_for(tensor: Tensor) -> Tensor:
        """The last of the reshapes that alone read it. Whoever read that now reads the result."""
        last = tensor
        while last not in outputs and len(only := readers.get(last, [])) == 1:
            if not isinstance(reader := only[0], Map) or reader.result not in sources:
                break
            last = reader.result
        if last is not tensor:
            same_as[last] = last if _is_dense(last) else _dense_like(last)
        return same_as.get(last, tensor)

    for node in graph.nodes:
        if isinstance(node, External) and (exchange := _exchange_of(node)):
            inputs, results = tuple(map(buffer_for, node.inputs)), map(result_for, node.results)
            node = replace(node, inputs=inputs, results=tuple(results))
            shapes = (tuple(t.shape for t in each) for each in (node.inputs, node.results))
            call = replace(exchange, shapes=next(shapes), result_shapes=next(shapes))
            nodes.append(replace(node, call=call))
        elif node.results and (result := same_as.get(node.results[0])):
            del sources[node.results[0]]
            if result is not node.results[0]:
                nodes.append(copy_into(node.results[0], result))
                sources[node.results[0]] = result
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(live_nodes(nodes, graph.needed)))


def _reshaped_by(node: Node) -> Tensor | None:
    """The tensor whose elements the node's result has in the same row-major order, if any."""
    if type(node) is not Map or not isinstance(read := node.body, Read):
        return None
    own = dot(point_of(node.axes), dense_strides(node.result.shape))
    is_same = own == dot(read.at, dense_strides(read.tensor.shape))
    return read.tensor if is_same and read.tensor.size == node.result.size else None


def _is_dense(tensor: Tensor) -> bool:
    return tensor.strides == dense_strides(tensor.shape)


def _dense_like(tensor: Tensor) -> Tensor:
    return Tensor(tensor.name, tensor.shape, tensor.dtype, dense_strides(tensor.shape))


def _in_buckets(nodes: Sequence[Node]) -> Iterator[Node]:
    """The exchanges of one bucket become one, at the last. What reads their results follows it."""

    def key(node: Node) -> object:
        exchange = _exchange_of(node)
        return exchange and exchange.bucket and (exchange.bucket, exchange.kind, exchange.mesh_dim)

    last = {key(node): node for node in nodes}
    members: list[External] = []
    held: list[Node] = []
    awaited: set[Tensor] = set()

    def flushed() -> Iterator[Node]:
        yield from [_joined(members), *held] if members else ()
        for each in (members, held, awaited):
            each.clear()

    for node in nodes:
        is_late = not awaited.isdisjoint(node.inputs)
        if isinstance(node, External) and members and (is_late or key(node) != key(members[0])):
            yield from flushed()
        if isinstance(node, External) and key(node):
            members.append(node)
            awaited.update(node.results)
            yield from flushed() if node is last[key(node)] else ()
        elif is_late and not isinstance(node, External):
            held.append(node)
            awaited.update(node.results)
        else:
            yield node


def _joined(members: Sequence[External]) -> External:
    calls = [exchange for node in members if (exchange := _exchange_of(node))]
    names = "dtypes", "shapes", "result_shapes", "shifts"
    fields = {name: tuple(x for call in calls for x in getattr(call, name)) for name in names}
    return replace(
        members[0],
        inputs=tuple(tensor for node in members for tensor in node.inputs),
        results=tuple(tensor for node in members for tensor in node.results),
        call=replace(calls[0], **fields),  # type: ignore[arg-type]
    )


def _waiting_late(nodes: Iterable[Node]) -> list[Node]:
    """Wait for a collective where its results are first needed, or where the next of its kind
    starts, which bounds the buffers in flight.

    A host call is a barrier to fusion, so a collective is split only around a contraction. Maps of
    its results move down with the wait.
    """
    done: list[Node] = []
    flying: dict[External, tuple[int, list[Node]]] = {}
    """Each has its position in `done`, and the maps that follow its wait."""
    awaited: dict[Tensor, External] = {}

    def land(node: External) -> None:
        position, maps = flying.pop(node)
        if any(map(is_sum_of_products, done[position:])) and (exchange := _exchange_of(node)):
            pending = Tensor("pending", (), DType.OPAQUE, ())
            done[position] = replace(node, results=(pending,), call=Start(exchange))
            done.append(replace(node, inputs=(pending,), call=Wait()))
        done.extend(maps)
        for tensor in (result for each in (node, *maps) for result in each.results):
            del awaited[tensor]

    def lane(node: Node) -> object:
        return (exchange := _exchange_of(node)) and (exchange.kind, exchange.mesh_dim)

    for node in nodes:
        needed = {awaited[tensor] for tensor in node.inputs if tensor in awaited}
        if isinstance(node, Map) and len(needed) == 1:
            flying[awaited.setdefault(node.result, *needed)][1].append(node)
            continue
        for each in [e for e in flying if e in needed or lane(e) == lane(node)]:
            land(each)
        if isinstance(node, External) and lane(node):
            flying[node] = len(done), []
            awaited.update(dict.fromkeys(node.results, node))
        done.append(node)
    for each in list(flying):
        land(each)
    return done
