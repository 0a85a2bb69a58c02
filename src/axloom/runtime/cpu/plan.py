"""The order of a call: native segments and host steps, and which tensors may share memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

from axloom.ir.expr import Tensor
from axloom.ir.graph import External
from axloom.ir.kernel import Cluster, Kernel
from axloom.ir.work import example_bytes

_WORTH_A_CUT = 16 << 20
"""Reading this many bytes takes far longer than a return to Python."""


@dataclass(frozen=True)
class Segment:
    """Kernels that one native call runs."""

    kernels: tuple[Kernel, ...]

    @property
    def clusters(self) -> list[Cluster]:
        return [cluster for kernel in self.kernels for cluster in kernel.clusters]


def segments(steps: Sequence[Kernel | External]) -> list[Segment | External]:
    planned: list[Segment | External] = []
    kernels: list[Kernel] = []
    for step in [*steps, None]:
        if isinstance(step, Kernel):
            kernels.append(step)
            continue
        planned += [Segment(tuple(kernels))] if kernels else []
        planned += [step] if step else []
        kernels = []
    return planned


def cut_where_inputs_die(
    plan: Sequence[Segment | External], inputs: Sequence[Tensor]
) -> list[Segment | External]:
    """The framework's tensors are freed and allocated only between segments. With these cuts, a
    backward pass lets go of its saved values while it makes the gradients."""
    kernels = [kernel for step in plan if isinstance(step, Segment) for kernel in step.kernels]
    last_use = {t.storage: k for k in kernels for cluster in k.clusters for t in cluster.arguments}
    dying: dict[Kernel | None, int] = defaultdict(int)
    for tensor in inputs:
        dying[last_use.get(tensor)] += example_bytes(tensor)
    cut: list[Segment | External] = []
    for step in plan:
        if isinstance(step, External):
            cut.append(step)
            continue
        start = dead = 0
        for end, kernel in enumerate(step.kernels, 1):
            dead += dying[kernel]
            if dead >= _WORTH_A_CUT or end == len(step.kernels):
                cut.append(Segment(step.kernels[start:end]))
                start, dead = end, 0
    return cut


def share_memory(
    plan: Sequence[Segment | External], hosted: Container[Tensor]
) -> list[list[Tensor]]:
    """Deal the tensors that are not `hosted` into bins, each of tensors never alive together.

    Liveness does not depend on sizes, so one plan serves them all: a bin is as large as its
    largest member.
    """
    kernels = [k.clusters for step in plan if isinstance(step, Segment) for k in step.kernels]
    last_use = {
        t.storage: n for n, clusters in enumerate(kernels) for c in clusters for t in c.arguments
    }
    bins: list[list[Tensor]] = []
    sizes: list[int] = []
    free: list[int] = []
    freed_after: dict[int, list[int]] = defaultdict(list)
    for number, clusters in enumerate(kernels):
        for tensor in (t.storage for c in clusters for t in c.outputs if t.storage not in hosted):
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
