"""The `Report` that `axloom.explain` returns. It only presents what the passes recorded."""

from __future__ import annotations

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from axloom.compiler.fusion.records import format_snapshots
from axloom.explanation.page import framed, html_page
from axloom.explanation.precision import LayerReport, describe_layers, precision_notes
from axloom.explanation.report_data import report_data
from axloom.explanation.steps import Boundary, Fallback, KernelReport, Recording, describe_steps
from axloom.explanation.wording import (
    counted,
    format_bytes,
    format_seconds,
    short_name,
    with_short_names,
)

_NOTABLE_SCRATCH = 1024
"""In bytes. Less scratch than this is only a few vector registers, and is not reported."""
_SLOWEST_LISTED = 10


class Report:
    """What one call runs, in order. Print it, `save` it as a page, or show it in Jupyter.

    >>> import axloom, numpy as np
    >>> report = axloom.explain(lambda x: np.unwrap(x * 2), np.ones(8))
    >>> str(report).splitlines()[0]
    '1 kernel, 1 fallback, 128 B moved'
    """

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._steps, self._boundaries = describe_steps(recording)

    @property
    def kernels(self) -> list[KernelReport]:
        """The kernels that a call launches, in order.

        >>> [kernel.operations for kernel in report.kernels]
        [('multiply',)]
        """
        return [step for step in self._steps if isinstance(step, KernelReport)]

    @property
    def fallbacks(self) -> list[Fallback]:
        """The operations that are left to PyTorch or NumPy, each with its reason.

        >>> [(fallback.operation, fallback.reason) for fallback in report.fallbacks]
        [('unwrap', 'it has no native form')]
        """
        return [s for s in self._steps if isinstance(s, Fallback) and not s.is_library]

    @property
    def library_calls(self) -> list[Fallback]:
        """The operations left to a GPU vendor's library, such as a matmul. `strict` allows these.

        >>> import torch
        >>> on_gpu = axloom.explain(lambda x: x @ x, torch.ones(64, 64), target="cuda")
        >>> [call.operation for call in on_gpu.library_calls]
        ['mm']
        """
        return [s for s in self._steps if isinstance(s, Fallback) and s.is_library]

    @property
    def boundaries(self) -> tuple[Boundary, ...]:
        """Each value that passes from one kernel to another, and why the two did not fuse.

        >>> centred = axloom.explain(lambda x: x - x.mean(0), np.ones((16384, 200)))
        >>> [boundary.reason for boundary in centred.boundaries]
        ['`mean` over axis 0 must finish before line 1 reads it']
        """
        return tuple(self._boundaries)

    @property
    def layers(self) -> list[LayerReport]:
        """Under the `precision` option, what each layer was rounded to, and why if that is wider.

        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 2))
        >>> with torch.no_grad():
        ...     rounded = axloom.explain(model, torch.ones(8, 64), precision="int8")
        >>> [layer.precision for layer in rounded.layers]
        ['int8', 'float32']
        """
        return describe_layers(self._recording)

    @property
    def recompilations(self) -> tuple[str, ...]:
        """Why the function was compiled again after its first time, oldest first.

        >>> negative = axloom.jit(lambda x: -x)
        >>> results = negative(np.ones(4)), negative(np.ones(5))
        >>> axloom.explain(negative, np.ones(5)).recompilations
        ('...axis 0 changed from 4 to 5; it is now symbolic',)
        """
        return tuple(self._recording.recompilations)

    def dump(self) -> str:
        """The graph of patterns after each stage of fusion, with every refused merge.

        >>> print(report.dump())
        == start
        ...
        """
        return format_snapshots([s for graph in self._recording.graphs for s in graph.snapshots])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as one HTML page, which holds the source that it shows and needs no network.

        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report.save(f"{folder}/report.html")
        """
        Path(path).write_bytes(self._page.encode())

    def _repr_html_(self) -> str:
        return framed(self._page)

    @functools.cached_property
    def _page(self) -> str:
        return html_page("report", report_data(self._recording, self._steps))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._facts() == other._facts()

    def __hash__(self) -> int:
        return hash(self._facts())

    def _facts(self) -> object:
        return tuple(self._steps), self.boundaries, self.recompilations, tuple(self.layers)

    def __str__(self) -> str:
        return "\n".join(self._lines())

    __repr__ = __str__

    def _lines(self) -> Iterator[str]:
        moved = sum(kernel.bytes_read + kernel.bytes_written for kernel in self.kernels)
        kernels = counted(len(self.kernels), "kernel")
        fallbacks = counted(len(self.fallbacks), "fallback")
        library_calls = len(self.library_calls)
        calls = f"{counted(library_calls, 'library call')}, " if library_calls else ""
        yield f"{kernels}, {calls}{fallbacks}, {format_bytes(moved)} moved"
        yield from (f"not compiled: {reason}" for reason in self._recording.uncompiled)
        if not (self._steps or self._recording.uncompiled):
            yield "The call has no array operation that could be traced."
        yield from _precision(self._recording)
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
                yield f"\n{_title(step, number)}"
                notes = [*_kernel_notes(step, leaving[number])]
            timing = [f"takes {_timing(step)}"] if step.seconds else []
            yield from (f"  {line}" for line in (*step.lines, *timing, *notes))
        yield from (f"\nrecompiled: {reason}" for reason in self.recompilations)


def _title(kernel: KernelReport, number: int) -> str:
    return f"kernel {number}: {', '.join(map(short_name, kernel.operations)) or 'copy'}"


def _precision(recording: Recording) -> Iterator[str]:
    for number, (text, lines) in enumerate(precision_notes(recording)):
        yield f"  {text}" if number else f"\nprecision {recording.options.precision}: {text}"
        yield from (f"    {line}" for line in lines)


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
            name, work = _title(step, next(numbers)), step.arithmetic
        alike[name.partition(":")[2], step.lines, work].append((name, step.seconds or 0))
    sums = [(sum(seconds for _, seconds in group), group) for group in alike.values()]
    yield f"\n{format_seconds(total)} in all:"
    for seconds, group in sorted(sums, key=lambda each: -each[0])[:_SLOWEST_LISTED]:
        others = f" (and {len(group) - 1} like it)" if len(group) > 1 else ""
        yield f"  {seconds / total:4.0%} {format_seconds(seconds):>9}  {group[0][0]}{others}"


def _timing(step: KernelReport | Fallback) -> str:
    text = format_seconds(step.seconds or 0)
    if isinstance(step, Fallback):
        return text
    moved, computed = step.bytes_per_second or 0, step.operations_per_second or 0
    return f"{text}: {moved / 1e9:.1f} GB/s, {computed / 1e9:.1f} G operations/s"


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
        yield f"not fused: {with_short_names(boundary.reason)} (kernel {boundary.reader})"
        yield from (f"  {line}" for line in boundary.lines)
