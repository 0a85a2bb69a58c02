"""Records for `explain`: why kernels stayed apart, and the patterns after each stage."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.fusion.launches import Launch
from axloom.compiler.fusion.patterns import Kind, Pattern, PatternGraph, connecting
from axloom.compiler.fusion.profit import Reason, Refusals
from axloom.ir.axes import point_of, real_axes, ties
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Graph, Node, Origin, Reduce, joined_origins
from axloom.ir.index import Var, hint
from axloom.ir.kernel import Kernel
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter

_UNNAMED = Origin("copy")


@dataclass(frozen=True)
class FusionBoundary:
    """A value that passes through memory from one kernel to another, and why."""

    before: Kernel
    after: Kernel
    rule: Reason
    reason: str
    """The rule's sentence, with the names of these two operations filled in."""
    producer: Origin
    reader: Origin


def find_boundaries(
    unfused: Graph,
    graph: PatternGraph,
    launches: Sequence[Launch],
    steps: Sequence[Kernel | External],
    refusals: Refusals | None,
) -> Iterator[FusionBoundary]:
    """`steps` are what `launches` became. There are no `refusals` where fusion is disabled."""
    kernel_of = {
        number: step
        for launch, step in zip(launches, steps)
        if isinstance(step, Kernel) and step.clusters
        for numbers in (launch.patterns, *launch.preludes.values())
        for number in numbers
    }
    followers = _followers(unfused)
    for first in graph.in_order():
        for second in sorted(graph.consumers[first], key=graph.rank.__getitem__):
            before, after = kernel_of.get(first), kernel_of.get(second)
            if before is after or not (before and after):
                continue
            halves = graph.patterns[first], graph.patterns[second]
            for tensor in connecting(*halves):
                node = next(n for n in halves[0].members if tensor in n.results)
                for reader in halves[1].readers[tensor.storage]:
                    reason, blamed = _reason(tensor, reader, halves, graph, refusals), node
                    if reason is Reason.FEW_LOOPS and isinstance(reader, Compute):
                        reason, blamed = _lost_loop(tensor, reader, halves[0])
                    direct = () if reason is Reason.SCHEDULED else followers[_own_origin(node)]
                    read = next((o for o in reader.origins if o in direct), _own_origin(reader))
                    text = reason.value.format_map(_names(blamed, read, halves))
                    yield FusionBoundary(before, after, reason, text, _own_origin(blamed), read)


def copy_boundaries(
    steps: Sequence[Kernel | External], copied: Mapping[Tensor, Reason]
) -> Iterator[FusionBoundary]:
    """The boundaries before the last kernel, which copies these values over their inputs."""
    kernels = [step for step in steps if isinstance(step, Kernel)] if copied else []
    for kernel in kernels[:-1]:
        for node in (node for cluster in kernel.clusters for node in cluster.nodes):
            for reason in (copied[t.storage] for t in node.results if t.storage in copied):
                text, origin = reason.value.format(producer=_named([node])), _own_origin(node)
                yield FusionBoundary(kernel, kernels[-1], reason, text, origin, origin)


def _reason(
    tensor: Tensor,
    reader: Node,
    halves: tuple[Pattern, Pattern],
    graph: PatternGraph,
    refusals: Refusals | None,
) -> Reason:
    if any(half.sealed for half in halves):
        return Reason.SCHEDULED
    if refusals is None:
        return Reason.DISABLED
    if tensor.storage in graph.barriers:
        return Reason.BARRIER
    if any(half.is_ordered for half in halves):
        return Reason.ORDERED
    if any(half.write for half in halves):
        return Reason.PART
    # If no stage tried the pair, there is a barrier on another value between them.
    reason = refusals.latest(tensor, reader) or Reason.BARRIER
    is_factor = reader in halves[1].contractions
    return Reason.FEW_LOOPS if reason is Reason.WHOLE_FACTORS and not is_factor else reason


def _lost_loop(tensor: Tensor, reader: Compute, pattern: Pattern) -> tuple[Reason, Compute]:
    """Why this read keeps a loop from being shared, and the operation to blame."""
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


def _names(producer: Node, read: Origin, halves: tuple[Pattern, Pattern]) -> dict[str, str]:
    """The words for the placeholders in a reason."""
    axes = producer.operand_axes if isinstance(producer, Reduce) else ()
    over = f" over {'axes' if axes[1:] else 'axis'} {', '.join(map(str, axes))}" if axes else ""
    is_contraction = producer in halves[0].contractions
    return {
        "producer": _named([producer]) + ("" if is_contraction else over),
        "reader": f"line {read.line}" if read.line else f"`{read.operation}`",
        "contraction": _named(halves[1].contractions or halves[0].contractions[-1:]),
        "ordered": _named([n for half in halves if half.kind is Kind.OPAQUE for n in half.nodes]),
        "scheduled": _named([half.sealed for half in halves if half.sealed]),
    }


def _named(nodes: Sequence[Node]) -> str:
    return f"`{_own_origin(nodes[0]).operation}`" if nodes else ""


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
    """The last origin. The earlier ones belong to maps that were substituted into the node."""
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


@dataclass(frozen=True)
class StageRecord:
    """The graph of patterns after one stage."""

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
    ) -> StageRecord:
        pairs = {(graph.find(a), graph.find(b)): reason for (a, b), reason in refused.items()}
        return StageRecord(
            stage,
            {number: graph.patterns[number] for number in graph.in_order()},
            {number: sorted(others) for number, others in graph.producers.items()},
            {number: sorted(others) for number, others in graph.consumers.items()},
            {(a, b): pairs[a, b] for a, b in sorted(pairs) if a != b},
            launches,
        )


def format_snapshots(snapshots: Sequence[StageRecord]) -> str:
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


def _decisions(snapshot: StageRecord) -> Iterator[str]:
    for (first, second), reason in snapshot.refused.items():
        names = {"producer": f"#{first}", "reader": f"#{second}", "contraction": "a contraction"}
        yield f"refused #{first} with #{second}: {reason.value.format_map(names)}"
    for launch in snapshot.launches:
        tail = f", then {_numbers(launch.tail)} on the last thread" if launch.tail else ""
        private = sorted({number for prelude in launch.preludes.values() for number in prelude})
        head = f"{_numbers(private)} on every thread, then " if private else ""
        yield f"launch {head}{_numbers(launch.independent)}{tail}"


def _pattern(snapshot: StageRecord, number: int) -> Iterator[str]:
    pattern, printer = snapshot.patterns[number], Printer()
    operations = dict.fromkeys(origin.operation for origin in joined_origins(pattern.members))
    flag = ", output" if pattern.is_output else ""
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
