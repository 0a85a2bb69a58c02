"""The order of a call: native segments and host steps, and which tensors may share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from axloom.ir.cost import example_bytes
from axloom.ir.expr import Tensor
from axloom.ir.graph import External
from axloom.ir.kernel import Kernel


@dataclass(frozen=True)
class Segment:
    """Kernels that one native call runs. Those of a phase are independent of each other."""

    phases: tuple[tuple[Kernel, ...], ...]

    @property
    def kernels(self) -> list[Kernel]:
        return [kernel for phase in self.phases for kernel in phase]


def segments(
    steps: Sequence[Kernel | External], updates: Sequence[Kernel]
) -> list[Segment | External]:
    """`updates` overwrite inputs, so they come last, in a phase of their own."""
    planned: list[Segment | External] = []
    phases: list[list[Kernel]] = []
    written: set[Tensor] = set()

    def close_segment() -> None:
        if phases:
            planned.append(Segment(tuple(map(tuple, phases))))
            phases.clear()

    for step in steps:
        if isinstance(step, External):
            close_segment()
            planned.append(step)
            continue
        if not phases or any(tensor.storage in written for tensor in step.inputs):
            phases.append([])
            written.clear()
        phases[-1].append(step)
        written.update(tensor.storage for tensor in step.outputs)
    phases += [list(updates)] if updates else []
    close_segment()
    return planned


def share_memory(
    plan: Sequence[Segment | External], hosted: Container[Tensor]
) -> list[list[Tensor]]:
    """Deal the tensors that are not `hosted` into bins, each of tensors never alive together.

    Liveness does not depend on sizes, so one plan serves them all: a bin is as large as its
    largest member.
    """
    phases = [phase for step in plan if isinstance(step, Segment) for phase in step.phases]
    last_use = {t.storage: n for n, phase in enumerate(phases) for k in phase for t in k.arguments}
    bins: list[list[Tensor]] = []
    sizes: list[int] = []
    free: list[int] = []
    freed_after: dict[int, list[int]] = defaultdict(list)
    for number, phase in enumerate(phases):
        for tensor in (t.storage for k in phase for t in k.outputs if t.storage not in hosted):
            size = example_bytes(tensor)
            # The latest freed comes first, as it is the likeliest to be in cache.
            near = [b for b in reversed(free) if size / 2 <= sizes[b] <= size * 8]
            chosen = min(near, key=lambda b: abs(sizes[b] - size), default=len(bins))
            if near:
                free.remove(chosen)
            else:
                bins.append([])
                sizes.append(0)
            bins[chosen].append(tensor)
            sizes[chosen] = max(sizes[chosen], size)
            freed_after[last_use[tensor]].append(chosen)
        free += freed_after.pop(number, [])
    return bins
