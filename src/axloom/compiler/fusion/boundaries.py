"""For each value that passes from one kernel to another: why, and between which lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.fusion.kernels import Launch
from axloom.compiler.fusion.pattern_graph import PatternGraph
from axloom.compiler.fusion.patterns import Kind, Pattern, connecting
from axloom.compiler.fusion.reasons import Reason, Refusals
from axloom.compiler.fusion.updates import Step
from axloom.ir.axes import real_axes, ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Graph, Node, Origin, Reduce
from axloom.ir.index import hint
from axloom.ir.kernel import Kernel

_UNNAMED = Origin("copy")


@dataclass(frozen=True)
class Boundary:
    before: Kernel
    after: Kernel
    rule: Reason
    reason: str
    """The rule's sentence, about these two operations."""
    producer: Origin
    reader: Origin


def find_boundaries(
    unfused: Graph,
    graph: PatternGraph,
    launches: Sequence[Launch],
    steps: Sequence[Step],
    refusals: Refusals | None,
) -> Iterator[Boundary]:
    """`steps` are what `launches` became. There are no `refusals` where fusion is disabled."""
    step_of = {
        number: step
        for launch, step in zip(launches, steps)
        for numbers in (launch.patterns, *launch.preludes.values())
        for number in numbers
    }
    followers = _followers(unfused)
    for first in graph.in_order():
        for second in sorted(graph.consumers[first], key=graph.rank.__getitem__):
            before, after = step_of[first], step_of[second]
            halves = graph.patterns[first], graph.patterns[second]
            if before is after or not (isinstance(before, Kernel) and isinstance(after, Kernel)):
                continue
            if any(half.sealed for half in halves):
                yield from _around_schedule(before, after, halves)
                continue
            for tensor in connecting(*halves):
                for reader in (node for node in halves[1].nodes if tensor in node.reads_of):
                    node = blamed = halves[0].producers[tensor]
                    reason = _reason(tensor, reader, halves, graph, refusals)
                    if reason is Reason.FEW_LOOPS:
                        reason, blamed = _lost_loop(tensor, reader, halves[0])
                    produced, read = _own_origin(blamed), _reading_origin(node, reader, followers)
                    text = reason.value.format_map(_names(blamed, read, halves))
                    yield Boundary(before, after, reason, text, produced, read)


def copy_boundaries(steps: Sequence[Step], copied: Mapping[Tensor, Reason]) -> Iterator[Boundary]:
    """The last of `steps` copies these values over the inputs that they update."""
    for step in steps[:-1] if copied else ():
        for cluster in step.clusters if isinstance(step, Kernel) else ():
            for node in cluster.nodes:
                for reason in (copied[t.storage] for t in node.results if t.storage in copied):
                    origin = _own_origin(node)
                    text = reason.value.format(producer=f"`{origin.operation}`")
                    assert isinstance(step, Kernel) and isinstance(steps[-1], Kernel)
                    yield Boundary(step, steps[-1], reason, text, origin, origin)


def _around_schedule(
    before: Kernel, after: Kernel, halves: tuple[Pattern, Pattern]
) -> Iterator[Boundary]:
    scheduled = next(half.sealed for half in halves if half.sealed)
    text = Reason.SCHEDULED.value.format(scheduled=f"`{_own_origin(scheduled).operation}`")
    for tensor in connecting(*halves):
        producer = next(node for node in halves[0].members if tensor in node.results)
        for reader in halves[1].readers[tensor.storage]:
            origins = _own_origin(producer), _own_origin(reader)
            yield Boundary(before, after, Reason.SCHEDULED, text, *origins)


def _reason(
    tensor: Tensor,
    reader: Compute,
    halves: tuple[Pattern, Pattern],
    graph: PatternGraph,
    refusals: Refusals | None,
) -> Reason:
    if refusals is None:
        return Reason.DISABLED
    if tensor.storage in graph.barriers:
        return Reason.BARRIER
    if any(half.is_ordered for half in halves):
        return Reason.ORDERED
    if any(half.write for half in halves):
        return Reason.PART
    # Only a barrier on another value between the two keeps every stage from trying them.
    reason = refusals.latest(tensor, reader) or Reason.BARRIER
    is_factor = reader in halves[1].contractions
    return Reason.FEW_LOOPS if reason is Reason.WHOLE_FACTORS and not is_factor else reason


def _lost_loop(tensor: Tensor, reader: Compute, pattern: Pattern) -> tuple[Reason, Compute]:
    """How this read keeps a loop from being shared, and the operation to name for it."""
    node, tied = pattern.producers[tensor], ties(reader, tensor)
    if hint(reader.iterations) >= 2 * hint(tensor.size):
        reduction = _reduction_behind(node, pattern)
        return (Reason.MUST_FINISH, reduction) if reduction else (Reason.REUSED, node)
    if len(tied) < len(real_axes(node.axes)):
        return Reason.OTHER_POSITIONS, node
    if set(tied.values()).isdisjoint(reader.inner_axes):
        return Reason.FEW_LOOPS, node
    is_total = isinstance(node, Reduce) and _own_origin(node) == _own_origin(reader)
    return Reason.PARTIALS if is_total else Reason.ACROSS, node


def _names(producer: Compute, read: Origin, halves: tuple[Pattern, Pattern]) -> dict[str, str]:
    def named(nodes: Sequence[Node]) -> str:
        return f"`{_own_origin(nodes[0]).operation}`" if nodes else ""

    axes = producer.operand_axes if isinstance(producer, Reduce) else ()
    over = f" over {'axes' if axes[1:] else 'axis'} {', '.join(map(str, axes))}" if axes else ""
    is_contraction = producer in halves[0].contractions
    return {
        "producer": named([producer]) + ("" if is_contraction else over),
        "reader": f"line {read.line}" if read.line else f"`{read.operation}`",
        "contraction": named(halves[1].contractions or halves[0].contractions[-1:]),
        "ordered": named([n for half in halves if half.kind is Kind.OPAQUE for n in half.nodes]),
    }


def _reduction_behind(node: Compute, pattern: Pattern) -> Compute | None:
    """The nearest reduction in `pattern` that `node` is, or is an elementwise function of."""
    frontier = [node]
    for member in frontier:
        if isinstance(member, Reduce):
            return member
        inputs = (t for t in member.inputs if t in pattern.producers and t.size == node.result.size)
        frontier += [pattern.producers[t] for t in inputs if pattern.producers[t] not in frontier]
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
