"""The data behind a report's page: its steps, the code of each kernel, and the stages of fusion.

A step is identified by its position in the whole call.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from axloom.compiler.fusion.clustering import Clustering
from axloom.compiler.fusion.patterns import Pattern
from axloom.compiler.fusion.records import StageRecord
from axloom.compiler.loops.ir import LoopNest
from axloom.compiler.loops.printer import format_nest
from axloom.explanation.page import Data, Sources
from axloom.explanation.precision import precision_notes
from axloom.explanation.roofline import measure_roofline
from axloom.explanation.source_lines import source_lines
from axloom.explanation.steps import Fallback, KernelReport, Profile, Recording
from axloom.explanation.wording import (
    STAGE_PURPOSES,
    counted,
    label_of,
    name_of_kind,
    short_name,
    with_short_names,
)
from axloom.hardware import Gpu, Target
from axloom.ir.expr import Call, Tensor, example_bytes, walk
from axloom.ir.graph import External, Node, Reduce, Scan, joined_origins
from axloom.ir.index import hint
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.printer import Printer
from axloom.options import Options
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.llvm import compile_assembly
from axloom.targets.cpu import passes as cpu
from axloom.targets.cpu.emitter import emit_module
from axloom.targets.cuda import passes as gpu

_BREAK = {
    "label": "graph break",
    "text": "they are in two graphs, and Python runs between those",
    "lines": [],
}


def report_data(recording: Recording, described: Sequence[KernelReport | Fallback]) -> Data:
    sources, code = Sources(), _Code(recording.options)
    patterns, kernel_numbers = Patterns(sources), itertools.count(1)
    steps: list[Data] = []
    edges: list[Data] = []
    staged: dict[int, Data] = {}
    for graph in recording.graphs:
        start = len(steps)
        for step, facts in zip(graph.steps, described[start:]):
            lines = sources.numbers(facts.lines)
            if isinstance(facts, Fallback):
                steps.append({**_fallback(facts), "lines": lines})
            else:
                assert isinstance(step, Kernel) and graph.target
                own = code.of(step, facts, graph.target, number := next(kernel_numbers))
                steps.append({**_kernel(facts), **own, "number": number, "lines": lines})
        edges += _edges(graph, start, sources)
        if id(graph) not in staged and graph.steps:
            stages = stage_data(graph.snapshots, patterns, _step_of(graph, start))
            staged[id(graph)] = {"stages": stages}
    likeness = _likeness(described)
    targets = (_target(graph.target) for graph in recording.graphs if graph.target)
    return {
        "name": recording.name,
        "target": ", ".join(dict.fromkeys(targets)),
        "recompilations": list(recording.recompilations),
        "uncompiled": list(recording.uncompiled),
        "precision": recording.options.precision,
        "rounding": [
            {"text": text, "lines": sources.numbers(lines)}
            for text, lines in precision_notes(recording)
        ],
        "steps": [{**step, "alike": number} for step, number in zip(steps, likeness)],
        "edges": edges,
        "folds": folds_in(likeness),
        "listings": code.listings,
        "cuda": list(code.cuda),
        "graphs": list(staged.values()),
        "patterns": patterns.data,
        "roofline": _roofline(recording.profile) if recording.profile and steps else None,
        "source": sources.data(),
    }


class _Code:
    """Collects the kernels' listings. Identical loop nests share their machine code and one
    listing."""

    def __init__(self, options: Options) -> None:
        self.listings: list[Data] = []
        self.cuda: dict[str, int] = {}
        self._options = options
        self._numbers: dict[Hashable, int] = {}

    def of(self, kernel: Kernel, facts: KernelReport, target: Target, number: int) -> Data:
        nests = [
            {
                "listing": self._listing(cluster, target, number),
                "operations": list(dict.fromkeys(short_name(o.operation) for o in cluster.origins)),
                "isTail": cluster in kernel.tail,
            }
            for cluster in kernel.clusters
        ]
        launch = facts.launch and {
            "blocks": facts.launch.blocks,
            "threads": facts.launch.threads,
            "sharedBytes": facts.launch.shared_bytes,
            "cuda": self.cuda.setdefault(facts.launch.source, len(self.cuda)),
        }
        return {"nests": nests, "launch": launch}

    def _listing(self, cluster: Cluster, target: Target, kernel_number: int) -> int:
        text, symbols = cluster.signature
        key = text, tuple(symbol.hint for symbol in symbols), target
        if key not in self._numbers:
            self._numbers[key] = len(self.listings)
            made = listing(cluster, self._options, target)
            self.listings.append({**made, "kernel": kernel_number})
        return self._numbers[key]


def _kernel(kernel: KernelReport) -> Data:
    return {
        "kind": "kernel",
        "operations": list(map(short_name, kernel.operations)),
        "read": kernel.bytes_read,
        "written": kernel.bytes_written,
        "scratch": kernel.scratch_bytes,
        "arithmetic": kernel.arithmetic,
        "seconds": kernel.seconds,
    }


def _fallback(fallback: Fallback) -> Data:
    return {
        "kind": "library call" if fallback.is_library else "fallback",
        "operations": [fallback.operation],
        "reason": fallback.reason,
        "seconds": fallback.seconds,
    }


def _likeness(described: Sequence[KernelReport | Fallback]) -> list[int]:
    """For each step, the position of the first step that does the same work for the same lines."""
    first: dict[Hashable, int] = {}
    keys = (
        (step.operation, step.lines)
        if isinstance(step, Fallback)
        else (step.operations, step.lines, step.arithmetic, step.bytes_written)
        for step in described
    )
    return [first.setdefault(key, position) for position, key in enumerate(keys)]


def _edges(graph: Clustering, start: int, sources: Sources) -> Iterator[Data]:
    """Each pair of steps between which values pass, with the reasons why they were not fused."""
    position = {step: start + number for number, step in enumerate(graph.steps)}
    passed: dict[tuple[int, int], dict[Tensor, None]] = defaultdict(dict)
    writer: dict[Tensor, int] = {}
    for step in graph.steps:
        parts = step.clusters if isinstance(step, Kernel) else [step]
        for part in parts:
            for tensor in part.inputs:
                if writer.get(tensor.storage, position[step]) != position[step]:
                    passed[writer[tensor.storage], position[step]][tensor.storage] = None
            results = part.results if isinstance(part, External) else part.outputs
            writer.update((tensor.storage, position[step]) for tensor in results)
    reasons: dict[tuple[int, int], list[Data]] = defaultdict(list)
    for cut in graph.boundaries:
        lines = sources.numbers(source_lines([cut.producer, cut.reader]))
        reason = {"label": label_of(cut.rule), "text": with_short_names(cut.reason), "lines": lines}
        if reason not in (known := reasons[position[cut.before], position[cut.after]]):
            known.append(reason)
    for pair in {**passed, **reasons}:
        values = [{"type": type_of(t), "bytes": example_bytes(t)} for t in passed[pair]]
        yield {"from": pair[0], "to": pair[1], "values": values, "reasons": reasons[pair]}
    # Only the order of two graphs is known, not which values pass through Python between them.
    if start and graph.steps:
        yield {"from": start - 1, "to": start, "values": [], "reasons": [_BREAK], "isBreak": True}


def _step_of(graph: Clustering, start: int) -> dict[Tensor, int]:
    def nodes(step: Kernel | External) -> list[Node]:
        if isinstance(step, External):
            return [step]
        return [node for cluster in step.clusters for node in cluster.all_nodes]

    numbered = enumerate(graph.steps, start)
    return {t.storage: n for n, step in numbered for node in nodes(step) for t in node.results}


def _target(target: Target) -> str:
    if isinstance(target, Gpu):
        return f"CUDA {target.cpu}"
    return f"{target.cpu}, {counted(target.cores, 'thread')}"


def _roofline(profile: Profile) -> Data:
    roofline = measure_roofline(profile.host)
    return {"bandwidth": roofline.bytes_per_second, "peak": roofline.operations_per_second}


_DIRECTIVE = re.compile(r"^\s*\.(?:cfi_|p2align|file|type|size|globl|ident|section|text).*\n", re.M)


def listing(cluster: Cluster, options: Options, target: Target) -> Data:
    def nest(*disabled: str) -> LoopNest:
        without = replace(options, disable=options.disable.union(disabled))
        if isinstance(target, Gpu):
            return gpu.loop_nest(cluster, without, target)[0]
        return cpu.loop_nest(cluster, without, target)

    with compilation_lock:
        separate, inlined, compacted = nest("inlining", "compaction"), nest("compaction"), nest()
        assembly = None if isinstance(target, Gpu) else _assembly(compacted, target)
    return {
        "operations": definitions(cluster.all_nodes),
        "separate": _loops(separate),
        "inlined": _loops(inlined),
        "compacted": _loops(compacted),
        "assembly": assembly,
        "buffers": list(_buffers(inlined, compacted)),
    }


def _loops(nest: LoopNest) -> str:
    """The nest's loops, without the declarations that the table of buffers shows."""
    declared = len(nest.inputs) + len(nest.outputs) + len(nest.temporaries)
    return "\n".join(format_nest(nest).split("\n")[declared:])


def _assembly(nest: LoopNest, target: Target) -> str:
    text = compile_assembly(emit_module(nest, target), target)
    return _DIRECTIVE.sub("", text).expandtabs(4).strip("\n")


def _buffers(before: LoopNest, after: LoopNest) -> Iterator[Data]:
    """Each buffer's type before and after compaction. Temporaries are matched by name."""
    earlier: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in before.temporaries:
        earlier[tensor.name].append(tensor)
    printer = Printer()
    groups = {"input": after.inputs, "output": after.outputs, "temporary": after.temporaries}
    for role, tensors in groups.items():
        for tensor in tensors:
            olds = earlier[tensor.name] if role == "temporary" else []
            old = olds.pop(0) if olds else tensor
            yield {
                "name": printer.name(tensor),
                "role": "shared" if tensor in after.shared else role,
                "type": type_of(tensor),
                "bytes": example_bytes(tensor),
                "typeBefore": type_of(old),
                "bytesBefore": example_bytes(old),
            }


class Patterns:
    """Numbers the distinct patterns, so that those of repeated layers and stages are stored
    once."""

    def __init__(self, sources: Sources) -> None:
        self.data: list[Data] = []
        self._sources = sources
        self._by_likeness: dict[Hashable, int] = {}
        self._known: dict[Pattern, int] = {}

    def number(self, pattern: Pattern) -> int:
        if pattern not in self._known:
            origins = tuple(node.origins for node in pattern.members)
            likeness = pattern.kind, origins, _work(pattern), tuple(map(type_of, pattern.results))
            if likeness not in self._by_likeness:
                self._by_likeness[likeness] = len(self.data)
                self.data.append(self._described(pattern))
            self._known[pattern] = self._by_likeness[likeness]
        return self._known[pattern]

    def _described(self, pattern: Pattern) -> Data:
        origins = joined_origins(pattern.members)
        return {
            "kind": name_of_kind(pattern.kind),
            "operations": list(dict.fromkeys(short_name(each.operation) for each in origins)),
            "lines": self._sources.numbers(source_lines(origins)),
            "result": type_of(pattern.results[-1]) if pattern.results else "",
            "work": _work(pattern),
            "members": len(pattern.members),
            "loops": [hint(loop[pattern.nodes[-1]].extent) for loop in pattern.loops],
            "definitions": definitions(pattern.members),
        }


def stage_data(
    snapshots: Sequence[StageRecord], patterns: Patterns, step_of: Mapping[Tensor, int]
) -> list[Data]:
    """A stage has a `graph` only if that differs from the one before."""
    stages: list[Data] = []
    previous: tuple[list[int], list[tuple[int, int]]] | None = None
    for snapshot in snapshots:
        position = {number: place for place, number in enumerate(snapshot.patterns)}
        nodes = list(map(patterns.number, snapshot.patterns.values()))
        edges = [(position[p], position[c]) for p in position for c in snapshot.consumers[p]]
        stage: Data = {
            "name": snapshot.stage,
            "purpose": STAGE_PURPOSES.get(snapshot.stage, ""),
            "refused": [_refusal(snapshot, pair, position) for pair in snapshot.refused],
        }
        if (nodes, edges) != previous:
            stage["graph"] = {"nodes": nodes, "edges": edges, "folds": folds_in(nodes)}
        if snapshot.launches:
            stage["steps"] = [_step(pattern, step_of) for pattern in snapshot.patterns.values()]
        stages.append(stage)
        previous = nodes, edges
    return stages


def _work(pattern: Pattern) -> tuple[str, ...]:
    """The pattern's primitives and combiners, which distinguish the parts of one operation."""
    names: list[str] = []
    for node in pattern.nodes:
        names += (expr.op for expr in walk(node.expressions) if isinstance(expr, Call))
        names += [node.combiner.name] if isinstance(node, Reduce | Scan) else []
    return tuple(dict.fromkeys(names))


def _refusal(snapshot: StageRecord, pair: tuple[int, int], position: Mapping[int, int]) -> Data:
    rule = snapshot.refused[pair]
    producer, reader = (snapshot.patterns[number] for number in pair)
    contractions = reader.contractions[:1] or producer.contractions[-1:]
    text = rule.value.format(
        producer=_name(producer.members[-1:]),
        reader=_name(reader.members[:1]),
        contraction=_name(contractions),
    )
    source, target = (position[number] for number in pair)
    return {"from": source, "to": target, "label": label_of(rule), "text": text}


def _name(nodes: Sequence[Node]) -> str:
    origins = joined_origins(nodes)
    return f"`{short_name(origins[-1].operation) if origins else 'copy'}`"


def _step(pattern: Pattern, step_of: Mapping[Tensor, int]) -> int | None:
    return next((step_of[t.storage] for t in pattern.results if t.storage in step_of), None)


def definitions(nodes: Sequence[Node]) -> str:
    return "\n".join(map(Printer().node, nodes))


def type_of(tensor: Tensor) -> str:
    """The tensor's dtype and shape, at the example sizes."""
    return f"{tensor.dtype}{list(map(hint, tensor.shape))}"


_LONGEST_LAYER = 512
"""The longest period, in steps, at which repeats are looked for."""
_FEWEST_HIDDEN = 2
"""A fold must hide this many steps. Two equal steps in a row are easier to read unfolded."""


class Fold(NamedTuple):
    """A run of steps that repeats, as layers do. The page shows only its first period."""

    start: int
    period: int
    times: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.times

    @property
    def hidden(self) -> int:
        return self.period * (self.times - 1)


def folds_in(items: Sequence[Hashable]) -> list[Fold]:
    """Disjoint folds, in order. They are chosen greedily, by how many items each hides."""
    numbers: dict[Hashable, int] = {}
    sequence = np.array([numbers.setdefault(item, len(numbers)) for item in items])
    folds, stretches = [], [(0, len(items))]
    while stretches:
        start, end = stretches.pop()
        periods = range(1, min((end - start) // 2, _LONGEST_LAYER) + 1)
        found = (_longest(sequence[start:end], period, start) for period in periods)
        best = max(found, key=lambda fold: fold.hidden, default=None)
        if best and best.hidden >= _FEWEST_HIDDEN:
            folds.append(best)
            stretches += [(start, best.start), (best.end, end)]
    return sorted(folds)


def _longest(sequence: NDArray[np.int_], period: int, offset: int) -> Fold:
    breaks = np.flatnonzero(np.r_[True, sequence[period:] != sequence[:-period], True])
    lengths = np.diff(breaks) - 1
    longest = lengths.argmax()
    return Fold(offset + int(breaks[longest]), period, 1 + int(lengths[longest]) // period)
