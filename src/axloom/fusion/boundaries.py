"""For each value that passes from one kernel to another: why, and between which lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.fusion.kernels import Launch
from axloom.fusion.pattern_graph import PatternGraph
from axloom.fusion.patterns import Kind, Pattern, connecting
from axloom.fusion.reasons import Reason, Refusals
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Graph, Node, Origin, Reduce
from axloom.ir.kernel import Kernel

_UNNAMED = Origin("copy")


@dataclass(frozen=True)
class Boundary:
    before: Kernel | External
    after: Kernel | External
    reason: str
    producer: Origin
    reader: Origin


def find_boundaries(
    unfused: Graph,
    graph: PatternGraph,
    launches: Sequence[Launch],
    steps: Sequence[Kernel | External | None],
    refusals: Refusals | None,
) -> Iterator[Boundary]:
    """`steps` are what `launches` became. There are no `refusals` where fusion is disabled."""
    step_of = {
        number: step
        for launch, step in zip(launches, steps)
        for numbers in (launch.patterns, *launch.preludes.values())
        for number in numbers
    }
    source = {t.storage: n for p in graph.patterns.values() for n in p.members for t in n.results}
    followers = _followers(unfused)
    for first in graph.in_order():
        for second in sorted(graph.consumers[first], key=graph.rank.__getitem__):
            before, after = step_of[first], step_of[second]
            if before is after or before is None or after is None:
                continue
            halves = graph.patterns[first], graph.patterns[second]
            for tensor in connecting(*halves):
                for reader in halves[1].readers[tensor.storage]:
                    node = source[tensor.storage]
                    reason = _reason(tensor, reader, halves, graph, refusals)
                    reduction = _reduction_behind(node, source, halves[0])
                    if reduction and reason in (Reason.MUST_FINISH, Reason.REUSED):
                        reason, blamed = Reason.MUST_FINISH, reduction
                    else:
                        blamed = node
                    produced, read = _own_origin(blamed), _reading_origin(node, reader, followers)
                    text = reason.value.format_map(_names(blamed, produced, read, halves))
                    yield Boundary(before, after, text, produced, read)


def _reason(
    tensor: Tensor,
    reader: Compute | External,
    halves: tuple[Pattern, Pattern],
    graph: PatternGraph,
    refusals: Refusals | None,
) -> Reason:
    if any(half.external for half in halves):
        return Reason.FALLBACK
    if refusals is None:
        return Reason.DISABLED
    if tensor.storage in graph.barriers:
        return Reason.BARRIER
    if any(half.kind is Kind.OPAQUE for half in halves):
        return Reason.ORDERED
    # Only a barrier on another value between the two keeps every stage from trying them.
    return refusals.latest(tensor, reader) or Reason.BARRIER


def _names(
    producer: Node, produced: Origin, read: Origin, halves: tuple[Pattern, Pattern]
) -> dict[str, str]:
    def named(nodes: Sequence[Node]) -> str:
        return f"`{_own_origin(nodes[0]).operation}`" if nodes else ""

    axes = producer.operand_axes if isinstance(producer, Reduce) else ()
    over = f" over {'axes' if axes[1:] else 'axis'} {', '.join(map(str, axes))}" if axes else ""
    is_contraction = producer in halves[0].contractions
    return {
        "producer": f"`{produced.operation}`{'' if is_contraction else over}",
        "reader": f"line {read.line}" if read.line else f"`{read.operation}`",
        "contraction": named(halves[1].contractions or halves[0].contractions[-1:]),
        "ordered": named([n for half in halves if half.kind is Kind.OPAQUE for n in half.nodes]),
        "fallback": named([half.external for half in halves if half.external]),
    }


def _reduction_behind(
    node: Compute | External, source: Mapping[Tensor, Compute | External], pattern: Pattern
) -> Compute | External | None:
    """The nearest reduction in `pattern` that `node` is, or is computed from."""
    frontier = [node]
    for member in frontier:
        if isinstance(member, Reduce):
            return member
        inputs = (source[t.storage] for t in member.inputs if t in pattern.producers)
        frontier += [earlier for earlier in inputs if earlier not in frontier]
    return None


def _own_origin(node: Node) -> Origin:
    """Those before it are of the maps that were substituted into the node."""
    return node.origins[-1] if node.origins else _UNNAMED


def _followers(graph: Graph) -> dict[Origin, set[Origin]]:
    """For each of the user's operations, the others that read its result."""
    origin_of = {tensor: _own_origin(node) for node in graph.nodes for tensor in node.results}
    followers: dict[Origin, set[Origin]] = defaultdict(set)
    for node in graph.nodes:
        for tensor in node.inputs:
            if tensor in origin_of and origin_of[tensor] != _own_origin(node):
                followers[origin_of[tensor]].add(_own_origin(node))
    return followers


def _reading_origin(producer: Node, reader: Node, followers: dict[Origin, set[Origin]]) -> Origin:
    direct = followers[_own_origin(producer)]
    return next((origin for origin in reader.origins if origin in direct), _own_origin(reader))
