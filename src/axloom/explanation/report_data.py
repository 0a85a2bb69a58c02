"""A report as the page's data. Steps are known by their position in the whole call."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from axloom.compiler.fusion.clustering import Clustering
from axloom.compiler.loops.ir import LoopNest
from axloom.compiler.loops.printer import format_nest
from axloom.explanation.page import Data, Sources
from axloom.explanation.roofline import measure_roofline
from axloom.explanation.source_lines import source_lines
from axloom.explanation.stage_data import Patterns, definitions, folds_in, stage_data, type_of
from axloom.explanation.steps import Fallback, KernelReport, Profile, Recording
from axloom.explanation.wording import counted, label_of, short_name, with_short_names
from axloom.hardware import Gpu, Target
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Node
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.printer import Printer
from axloom.ir.work import example_bytes
from axloom.options import Options
from axloom.runtime.compilation_lock import compilation_lock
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
    """Loop nests that print alike share their machine code, and so one listing."""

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
    """For each step, the first that does the same work for the same lines."""
    first: dict[Hashable, int] = {}
    keys = (
        (step.operation, step.lines)
        if isinstance(step, Fallback)
        else (step.operations, step.lines, step.arithmetic, step.bytes_written)
        for step in described
    )
    return [first.setdefault(key, position) for position, key in enumerate(keys)]


def _edges(graph: Clustering, start: int, sources: Sources) -> Iterator[Data]:
    """Each pair of steps between which values pass, with the reasons why they are two."""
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
    # What passes through the Python between two graphs is not known, only their order.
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
    """Without the declarations, which the table of buffers has."""
    declared = len(nest.inputs) + len(nest.outputs) + len(nest.temporaries)
    return "\n".join(format_nest(nest).split("\n")[declared:])


def _assembly(nest: LoopNest, target: Target) -> str:
    text = compile_assembly(emit_module(nest, target), target)
    return _DIRECTIVE.sub("", text).expandtabs(4).strip("\n")


def _buffers(before: LoopNest, after: LoopNest) -> Iterator[Data]:
    """Compaction makes new temporaries, under the old names."""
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
