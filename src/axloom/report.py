"""The report that `axloom.explain` gives. It only renders what the passes recorded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from axloom.fusion.clustering import Clustering
from axloom.ir.cost import example_bytes
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Origin, example_count
from axloom.ir.index import hint
from axloom.ir.kernel import Kernel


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
    """Both count each element of an argument once; temporaries stay in cache and do not count."""
    boundaries: tuple[str, ...]
    """Why the readers of its results are in other kernels."""


@dataclass(frozen=True)
class Fallback:
    operation: str
    lines: tuple[SourceLine, ...]
    reason: str


@dataclass(frozen=True, repr=False)
class Report:
    """What one call runs, in order. Print it, or look at `kernels` and `fallbacks`."""

    _steps: tuple[KernelReport | Fallback, ...]
    recompilations: tuple[str, ...] = ()
    """Why the function was compiled again after its first time, oldest first."""

    @property
    def kernels(self) -> list[KernelReport]:
        return [step for step in self._steps if isinstance(step, KernelReport)]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [step for step in self._steps if isinstance(step, Fallback)]

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in self.kernels)
        kernels, fallbacks = _counted(self.kernels, "kernel"), _counted(self.fallbacks, "fallback")
        yield f"{kernels}, {fallbacks}, {_in_units(moved)} moved"
        if not self._steps:
            yield "The call ran no tensor operation that PyTorch could trace."
        number = 0
        for step in self._steps:
            if isinstance(step, Fallback):
                yield f"\nfallback: {step.operation}"
                notes = [f"left to the framework: {step.reason}"]
            else:
                number += 1
                yield f"\nkernel {number}: {', '.join(step.operations) or 'copy'}"
                notes = [
                    f"reads {_in_units(step.bytes_read)}, writes {_in_units(step.bytes_written)}"
                ]
                notes += (f"not fused with a reader: {reason}" for reason in step.boundaries)
            yield from (f"  {line}" for line in (*step.lines, *notes))
        yield from (f"\nrecompiled: {reason}" for reason in self.recompilations)


def make_report(
    runs: Iterable[tuple[Sequence[Kernel | External], Clustering]],
    recompilations: Sequence[str] = (),
) -> Report:
    """From the steps of each graph that ran, with the clustering that they came from."""
    return Report(
        tuple(_describe(step, clustering) for steps, clustering in runs for step in steps),
        tuple(recompilations),
    )


def _describe(step: Kernel | External, clustering: Clustering) -> KernelReport | Fallback:
    if isinstance(step, External):
        return Fallback(step.origins[0].operation, _source_lines(step.origins), step.reason)
    elements: Counter[Tensor] = Counter()
    for read in {read for node in step.nodes for read in node.reads}:
        elements[read.tensor] += example_count(read.variables)
    reasons = (clustering.refusals.get(tensor) for tensor in step.outputs)
    return KernelReport(
        operations=tuple(dict.fromkeys(origin.operation for origin in step.origins)),
        lines=_source_lines(step.origins),
        bytes_read=sum(min(elements[t], hint(t.size)) * t.dtype.itemsize for t in step.inputs),
        bytes_written=sum(map(example_bytes, step.outputs)),
        boundaries=tuple(dict.fromkeys(filter(None, reasons))),
    )


def _source_lines(origins: Iterable[Origin]) -> tuple[SourceLine, ...]:
    return tuple(dict.fromkeys(SourceLine(o.file, o.line, o.code) for o in origins if o.file))


def _counted(items: Sequence[object], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


def _in_units(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"
