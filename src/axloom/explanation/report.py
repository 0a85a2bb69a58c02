"""The report that `axloom.explain` gives. It only renders what the passes recorded."""

from __future__ import annotations

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from axloom.fusion.clustering import Clustering
from axloom.fusion.dump import Snapshot, format_snapshots
from axloom.ir.cost import example_arithmetic
from axloom.ir.expr import Read, Tensor, reads_in
from axloom.ir.graph import Compute, External, Origin, Scatter, example_count
from axloom.ir.index import hint
from axloom.ir.kernel import Cluster, Kernel
from axloom.targets.launches import GpuLaunch

_NOTABLE_SCRATCH = 1024
"""Less is a few registers, whose size only says how wide the CPU's vectors are."""
_SLOWEST_LISTED = 10


@dataclass(frozen=True)
class SourceLine:
    file: str
    line: int
    code: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}  {self.code}"


@dataclass(frozen=True)
class KernelReport:
    operations: tuple[str, ...]
    lines: tuple[SourceLine, ...]
    bytes_read: int
    bytes_written: int
    """Each loop nest counts each element of an argument once; temporaries do not count."""
    boundaries: tuple[str, ...]
    """Why the readers of its results are in other kernels."""
    loop_nests: int = 1
    """More than one where independent work shares the launch, or there is a prelude or a tail."""
    scratch_bytes: int = 0
    """The temporaries that one thread holds, stack and registers included, in its largest nest."""
    arithmetic: int = 0
    """Operations on values: one for `exp`, and two for a multiply-add."""
    seconds: float | None = None
    """Only in a profile, like the two rates."""
    launch: GpuLaunch | None = None
    """On a GPU: its `blocks`, `threads`, `shared_bytes` and `source`."""

    @property
    def bytes_per_second(self) -> float | None:
        return (self.bytes_read + self.bytes_written) / self.seconds if self.seconds else None

    @property
    def operations_per_second(self) -> float | None:
        return self.arithmetic / self.seconds if self.seconds else None


@dataclass(frozen=True)
class Boundary:
    """A value that passes through memory. Kernels are numbered from 1, as they are printed."""

    producer: int
    reader: int
    reason: str
    lines: tuple[SourceLine, ...]
    """Where the value is computed, then where it is read."""


@dataclass(frozen=True)
class Fallback:
    operation: str
    lines: tuple[SourceLine, ...]
    reason: str
    seconds: float | None = None
    is_library: bool = False

    @property
    def title(self) -> str:
        return f"{'library call' if self.is_library else 'fallback'}: {self.operation}"


@dataclass(frozen=True, repr=False)
class Report:
    """What one call runs, in order. Print it, or look at `kernels` and `fallbacks`."""

    _steps: tuple[KernelReport | Fallback, ...]
    recompilations: tuple[str, ...] = ()
    """Why the function was compiled again after its first time, oldest first."""
    boundaries: tuple[Boundary, ...] = ()
    _snapshots: tuple[Snapshot, ...] = field(default=(), compare=False)

    def dump(self) -> str:
        """The graph of patterns after each stage of fusion, with every refused merge."""
        return format_snapshots(self._snapshots)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as one HTML page, which needs no network."""
        from axloom.explanation.report_page import save_page

        save_page(self, self._steps, path)

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self._steps if isinstance(step, KernelReport)]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [s for s in self._steps if isinstance(s, Fallback) and not s.is_library]

    @property
    def library_calls(self) -> list[Fallback]:
        """What a GPU's vendor does better, such as a matmul. `strict` allows these."""
        return [s for s in self._steps if isinstance(s, Fallback) and s.is_library]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in self.kernels)
        kernels, fallbacks = _counted(self.kernels, "kernel"), _counted(self.fallbacks, "fallback")
        calls = f"{_counted(self.library_calls, 'library call')}, " if self.library_calls else ""
        yield f"{kernels}, {calls}{fallbacks}, {format_bytes(moved)} moved"
        if not self._steps:
            yield "The call has no array operation that could be traced."
        yield from _slowest(self._steps)
        leaving: dict[int, list[Boundary]] = defaultdict(list)
        for boundary in self.boundaries:
            leaving[boundary.producer].append(boundary)
        number = 0
        for step in self._steps:
            if isinstance(step, Fallback):
                yield f"\n{step.title}"
                notes = [f"left to the framework: {step.reason}"]
            else:
                number += 1
                yield f"\nkernel {number}: {', '.join(step.operations) or 'copy'}"
                notes = [*_kernel_notes(step, leaving[number])]
            timing = [f"takes {_timing(step)}"] if step.seconds else []
            yield from (f"  {line}" for line in (*step.lines, *timing, *notes))
        yield from (f"\nrecompiled: {reason}" for reason in self.recompilations)


def _slowest(steps: Sequence[KernelReport | Fallback]) -> Iterator[str]:
    """A profile's summary. Steps from the same lines, as in repeated layers, count as one."""
    total = sum(step.seconds or 0 for step in steps)
    if not total or len(steps) < 2:
        return
    numbers = itertools.count(1)
    alike: dict[object, list[tuple[str, float]]] = defaultdict(list)
    for step in steps:
        if isinstance(step, Fallback):
            name, work = step.title, 0
        else:
            name, work = f"kernel {next(numbers)}: {', '.join(step.operations)}", step.arithmetic
        alike[name.partition(":")[2], step.lines, work].append((name, step.seconds or 0))
    sums = [(sum(seconds for _, seconds in group), group) for group in alike.values()]
    yield f"\n{_format_seconds(total)} in all:"
    for seconds, group in sorted(sums, key=lambda each: -each[0])[:_SLOWEST_LISTED]:
        others = f" (and {len(group) - 1} like it)" if len(group) > 1 else ""
        yield f"  {seconds / total:4.0%} {_format_seconds(seconds):>9}  {group[0][0]}{others}"


def _timing(step: KernelReport | Fallback) -> str:
    text = _format_seconds(step.seconds or 0)
    if isinstance(step, Fallback):
        return text
    moved, computed = step.bytes_per_second or 0, step.operations_per_second or 0
    return f"{text}: {moved / 1e9:.1f} GB/s, {computed / 1e9:.1f} G operations/s"


def _format_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.1f} us"


def _kernel_notes(kernel: KernelReport, leaving: Iterable[Boundary]) -> Iterator[str]:
    nests = f", in {kernel.loop_nests} loop nests" if kernel.loop_nests > 1 else ""
    read, written = map(format_bytes, (kernel.bytes_read, kernel.bytes_written))
    yield f"reads {read}, writes {written}{nests}"
    if launch := kernel.launch:
        shared = f", {format_bytes(launch.shared_bytes)} shared" if launch.shared_bytes else ""
        yield f"launches {launch.blocks} x {launch.threads} threads{shared}"
    if kernel.scratch_bytes >= _NOTABLE_SCRATCH:
        yield f"keeps {format_bytes(kernel.scratch_bytes)} of scratch a thread"
    for boundary in leaving:
        yield f"not fused: {boundary.reason} (kernel {boundary.reader})"
        yield from (f"  {line}" for line in boundary.lines)


def make_report(
    runs: Iterable[tuple[Sequence[Kernel | External], Clustering]],
    recompilations: Sequence[str] = (),
    seconds: Mapping[Kernel | External, float] | None = None,
) -> Report:
    """From the steps of each graph that a call runs, with the clustering that they came from."""
    described: list[KernelReport | Fallback] = []
    boundaries: list[Boundary] = []
    snapshots: list[Snapshot] = []
    kernel_numbers = itertools.count(1)
    for steps, clustering in runs:
        numbers = {step: next(kernel_numbers) for step in steps if isinstance(step, Kernel)}
        leaving: dict[Kernel | External, dict[Boundary, None]] = defaultdict(dict)
        for cut in clustering.boundaries:
            lines = source_lines([cut.producer, cut.reader])
            boundary = Boundary(numbers[cut.before], numbers[cut.after], cut.reason, lines)
            leaving[cut.before][boundary] = None
        described += (
            _describe(step, leaving[step], clustering, (seconds or {}).get(step)) for step in steps
        )
        boundaries += (boundary for step in steps for boundary in leaving[step])
        snapshots += clustering.snapshots
    return Report(tuple(described), tuple(recompilations), tuple(boundaries), tuple(snapshots))


def _describe(
    step: Kernel | External,
    leaving: Iterable[Boundary],
    clustering: Clustering,
    seconds: float | None,
) -> KernelReport | Fallback:
    if isinstance(step, External):
        lines = source_lines(step.origins)
        return Fallback(step.origins[0].operation, lines, step.reason, seconds, step.is_library)
    origins = [origin for cluster in step.clusters for origin in cluster.origins]
    return KernelReport(
        operations=tuple(dict.fromkeys(origin.operation for origin in origins)),
        lines=source_lines(origins),
        bytes_read=sum(map(_bytes_read, step.clusters)),
        bytes_written=sum(map(_bytes_written, step.clusters)),
        boundaries=tuple(dict.fromkeys(boundary.reason for boundary in leaving)),
        loop_nests=sum(1 + len(cluster.prelude) for cluster in step.clusters),
        scratch_bytes=max(clustering.scratch_bytes.get(cluster, 0) for cluster in step.clusters),
        arithmetic=sum(example_arithmetic(n) for c in step.clusters for n in c.all_nodes),
        seconds=seconds,
        launch=clustering.launches.get(step),
    )


def _bytes_read(cluster: Cluster) -> int:
    elements: Counter[Tensor] = Counter()
    for read in {read for node in cluster.all_nodes for read in _reads(node)}:
        elements[read.tensor] += example_count(read.variables)
    return sum(min(elements[t], hint(t.size)) * t.dtype.itemsize for t in cluster.inputs)


def _reads(node: Compute) -> list[Read]:
    return reads_in(node.expressions[1:]) if _is_in_place(node) else node.reads


def _bytes_written(cluster: Cluster) -> int:
    elements = {n.result: n.iterations for n in cluster.nodes if _is_in_place(n)}
    return sum(hint(elements.get(t, t.size)) * t.dtype.itemsize for t in cluster.outputs)


def _is_in_place(node: Compute) -> bool:
    return isinstance(node, Scatter) and node.in_place


def source_lines(origins: Iterable[Origin]) -> tuple[SourceLine, ...]:
    return tuple(dict.fromkeys(SourceLine(o.file, o.line, o.code) for o in origins if o.file))


def _counted(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


def format_bytes(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"
