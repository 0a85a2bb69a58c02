"""The steps of a call in the user's terms: kernels, fallbacks and the boundaries between them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from axloom.compiler.fusion.clustering import Clustering
from axloom.explanation.source_lines import SourceLine, source_lines
from axloom.hardware import GpuLaunch
from axloom.ir.expr import Read, Tensor, reads_in
from axloom.ir.graph import Compute, External, Scatter, example_count
from axloom.ir.index import hint
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.work import example_arithmetic
from axloom.options import Options
from axloom.runtime.host import Host


@dataclass(frozen=True)
class Profile:
    seconds: Mapping[Kernel | External, float]
    host: Host
    """The host on which the times were measured. The roofline is measured there too."""


@dataclass(frozen=True)
class Recording:
    name: str
    graphs: Sequence[Clustering]
    """The graphs in the order in which they run. A graph that runs twice is listed twice."""
    options: Options
    recompilations: Sequence[str] = ()
    profile: Profile | None = None
    uncompiled: Sequence[str] = ()
    """Why the framework kept parts of the function from the compiler."""


@dataclass(frozen=True)
class KernelReport:
    """One launch: work that threads do with no barrier between them."""

    operations: tuple[str, ...]
    """The framework's names for the operations that the kernel computes."""
    lines: tuple[SourceLine, ...]
    bytes_read: int
    bytes_written: int
    """Each element of a loop nest's arguments counts once. Temporaries do not count."""
    boundaries: tuple[str, ...]
    """Why the readers of its results are in other kernels."""
    loop_nests: int = 1
    """More than one if independent work shares the launch, or work runs before or after the
    rest."""
    scratch_bytes: int = 0
    """The bytes of temporaries that one thread holds in the largest nest, registers included."""
    arithmetic: int = 0
    """Operations on values: one for `exp`, and two for a multiply-add."""
    seconds: float | None = None
    """The median time. It and the two rates are None except in a profile."""
    launch: GpuLaunch | None = None
    """On a GPU: its `blocks`, `threads`, `shared_bytes` and `source`."""

    @property
    def bytes_per_second(self) -> float | None:
        """The bytes read and written, divided by `seconds`."""
        return (self.bytes_read + self.bytes_written) / self.seconds if self.seconds else None

    @property
    def operations_per_second(self) -> float | None:
        """`arithmetic` divided by `seconds`."""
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
    """An operation that PyTorch or NumPy runs. Only in a profile does it have `seconds`."""

    operation: str
    lines: tuple[SourceLine, ...]
    reason: str
    seconds: float | None = None
    is_library: bool = False

    @property
    def title(self) -> str:
        """Its heading in the printed report."""
        return f"{'library call' if self.is_library else 'fallback'}: {self.operation}"


def describe_steps(
    recording: Recording,
) -> tuple[list[KernelReport | Fallback], list[Boundary]]:
    """A report for each step of each graph, and one for each boundary between kernels."""
    described: list[KernelReport | Fallback] = []
    boundaries: list[Boundary] = []
    seconds = recording.profile.seconds if recording.profile else {}
    kernel_numbers = itertools.count(1)
    for clustering in recording.graphs:
        steps = clustering.steps
        numbers = {step: next(kernel_numbers) for step in steps if isinstance(step, Kernel)}
        leaving: dict[Kernel | External, dict[Boundary, None]] = defaultdict(dict)
        for cut in clustering.boundaries:
            lines = source_lines([cut.producer, cut.reader])
            boundary = Boundary(numbers[cut.before], numbers[cut.after], cut.reason, lines)
            leaving[cut.before][boundary] = None
        described += (
            _describe(step, leaving[step], clustering, seconds.get(step)) for step in steps
        )
        boundaries += (boundary for step in steps for boundary in leaving[step])
    return described, boundaries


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
