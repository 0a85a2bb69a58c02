"""For each value that passes from one kernel to another: why, and between which lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.fusion.launches import Launch
from axloom.compiler.fusion.patterns import Kind, Pattern, PatternGraph, connecting
from axloom.compiler.fusion.profit import Reason, Refusals
from axloom.compiler.fusion.updates import Step
from axloom.ir.axes import point_of, real_axes, ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Graph, Node, Origin, Reduce, joined_origins
from axloom.ir.index import Var, hint
from axloom.ir.kernel import Kernel
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter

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


# The pattern graph after each stage, as text.
@dataclass(frozen=True)
class Snapshot:
    stage: str
    patterns: Mapping[int, Pattern]
    """In dependency order."""
    producers: Mapping[int, list[int]]
    consumers: Mapping[int, list[int]]
    refused: Mapping[tuple[int, int], Reason]
    launches: Sequence[Launch]

    @staticmethod
    def of(
        stage: str,
        graph: PatternGraph,
        refused: Mapping[tuple[int, int], Reason],
        launches: Sequence[Launch] = (),
    ) -> Snapshot:
        pairs = {(graph.find(a), graph.find(b)): reason for (a, b), reason in refused.items()}
        return Snapshot(
            stage,
            {number: graph.patterns[number] for number in graph.in_order()},
            {number: sorted(others) for number, others in graph.producers.items()},
            {number: sorted(others) for number, others in graph.consumers.items()},
            {
                pair: reason
                for pair, reason in sorted(pairs.items(), key=lambda item: item[0])
                if pair[0] != pair[1]
            },
            launches,
        )


def format_snapshots(snapshots: Sequence[Snapshot]) -> str:
    """A stage that changed nothing is given by its name and its refusals alone."""
    lines: list[str] = []
    previous: list[str] | None = None
    for snapshot in snapshots:
        graph = [line for number in snapshot.patterns for line in _pattern(snapshot, number)]
        is_idle = graph == previous and not snapshot.launches
        lines.append(f"== {snapshot.stage}{': no change' if is_idle else ''}")
        lines += [*(graph if graph != previous else []), *_decisions(snapshot)]
        previous = graph
    return "\n".join(lines)


def _decisions(snapshot: Snapshot) -> Iterator[str]:
    for (first, second), reason in snapshot.refused.items():
        names = {"producer": f"#{first}", "reader": f"#{second}", "contraction": "a contraction"}
        yield f"refused #{first} with #{second}: {reason.value.format_map(names)}"
    for launch in snapshot.launches:
        tail = f", then {_numbers(launch.tail)} on the last thread" if launch.tail else ""
        private = sorted({number for prelude in launch.preludes.values() for number in prelude})
        head = f"{_numbers(private)} on every thread, then " if private else ""
        yield f"launch {head}{_numbers(launch.independent)}{tail}"


def _pattern(snapshot: Snapshot, number: int) -> Iterator[str]:
    pattern, printer = snapshot.patterns[number], Printer()
    operations = dict.fromkeys(origin.operation for origin in joined_origins(pattern.members))
    is_output = any(result.strides is not None for result in pattern.results)
    flag = ", output" if is_output else ""
    yield f"#{number} {pattern.kind.value}{flag}: {', '.join(operations) or 'copy'}"
    producers, consumers = snapshot.producers[number], snapshot.consumers[number]
    yield f"  reads {_numbers(producers)}; read by {_numbers(consumers)}"
    loops = [*pattern.loops, *([pattern.halo.loop] if pattern.halo else [])]
    if pattern.nodes:
        extents = (printer.index(loop[pattern.nodes[-1]].extent) for loop in loops)
        yield f"  loop ({', '.join(f's{n} < {extent}' for n, extent in enumerate(extents))})"
    for node in pattern.nodes:
        shared = {loop[node]: f"s{n}" for n, loop in enumerate(loops)}
        window = pattern.halo and pattern.halo.windows.get(node)
        halo = f" with halo {window[0]}..{window[1]}" if window else ""
        yield f"  {_routes(node, shared)}{halo}"


def _routes(node: Compute, shared: Mapping[Var, str]) -> str:
    """Where the operation writes and reads, in shared loops (s), its own (k) and reduced (r)."""
    names = {axis: f"k{n}" for n, axis in enumerate(node.axes)} | dict(shared)
    names |= {axis: f"r{n}" for n, axis in enumerate(node.inner_axes)}
    rewriter, printer = Rewriter({v: Var(name, v.extent) for v, name in names.items()}), Printer()
    writes = [result[point_of(node.axes)] for result in node.results]
    written, read = (printer.exprs(list(map(rewriter, side))) for side in (writes, node.reads))
    return f"{written} <- {read or 'constants'}"


def _numbers(numbers: Sequence[int]) -> str:
    return ", ".join(f"#{number}" for number in numbers) or "none"
