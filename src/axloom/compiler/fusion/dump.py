"""The pattern graph after each stage, as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.fusion.kernels import Launch
from axloom.compiler.fusion.pattern_graph import PatternGraph
from axloom.compiler.fusion.patterns import Pattern
from axloom.compiler.fusion.reasons import Reason
from axloom.ir.axes import point_of
from axloom.ir.graph import Compute, joined_origins
from axloom.ir.index import Var
from axloom.ir.printer import Printer
from axloom.ir.rewrite import Rewriter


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
