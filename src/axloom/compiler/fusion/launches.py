"""The last stage: loop nests with nothing in common still share a launch.

Independent ones lay their iteration spaces end to end, as an optimiser's many tensors do. A
small one that reads the others, such as the total of their partial sums, becomes the kernel's
tail. Either way one barrier is saved.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from axloom.compiler.fusion.patterns import Pattern, PatternGraph
from axloom.compiler.fusion.stages import crosses_barrier, is_output
from axloom.costs import PARALLEL_WORK, serial_allowance
from axloom.hardware import Gpu, Target
from axloom.ir.expr import Tensor
from axloom.ir.work import example_bytes

_LAUNCHES_TRIED = 4
"""Keeps the stage linear where early kernels are full."""
_PARTIALS = 8
"""A pattern that reads this many times what it writes is taken to combine partial results."""
_CACHES_WORTH = 128
"""Beyond this many times the L2 cache, a barrier is nothing beside the memory held early."""


@dataclass
class Launch:
    """Patterns by number. A sealed node is alone in its launch."""

    independent: list[int] = field(default_factory=list)
    tail: list[int] = field(default_factory=list)
    operands: set[Tensor] = field(default_factory=set)
    bytes_read: int = 0
    work: int = 0
    tail_work: int = 0
    is_sealed: bool = False
    preludes: dict[int, list[int]] = field(default_factory=dict)
    """For an independent pattern, those that each of its threads first computes for itself."""

    @property
    def patterns(self) -> list[int]:
        return self.independent + self.tail


def one_launch_each(graph: PatternGraph) -> list[Launch]:
    return [Launch([number]) for number in graph.in_order()]


def shared_launches(
    graph: PatternGraph, outputs: Container[Tensor], target: Target
) -> list[Launch]:
    """In dependency order. `outputs` are the graph's, which take no more room if made early."""
    launches: list[Launch] = []
    placed: dict[int, int] = {}
    for number in graph.in_order():
        pattern, producers = graph.patterns[number], graph.producers[number]
        latest = max((placed[producer] for producer in producers), default=-1)
        may_follow = latest >= 0 and not any(
            placed[p] == latest and crosses_barrier.matches(graph, (p, number)) for p in producers
        )
        if may_follow and _fits_tail(launches[latest], pattern, target):
            placed[number] = latest
            launches[latest].tail.append(number)
            launches[latest].tail_work += pattern.work
        else:
            placed[number] = _beside(launches, latest, pattern, outputs, target)
            if placed[number] == len(launches):
                launches.append(Launch(is_sealed=pattern.sealed is not None))
            launches[placed[number]].independent.append(number)
            launches[placed[number]].bytes_read += _bytes_read(pattern)
            launches[placed[number]].work += pattern.work
        launches[placed[number]].operands.update(pattern.inputs, pattern.results)
    return launches


def _fits_tail(launch: Launch, pattern: Pattern, target: Target) -> bool:
    """One thread would run it anyway, or it only combines partial results and is quick about it."""
    if isinstance(target, Gpu):
        return False
    combines = _bytes_read(pattern) >= _PARTIALS * max(
        map(example_bytes, pattern.results), default=0
    )
    most = serial_allowance(launch.work, target.cores) if combines else PARALLEL_WORK
    return _has_room(launch, pattern, target) and launch.tail_work + pattern.work <= most


def _beside(
    launches: list[Launch],
    latest: int,
    pattern: Pattern,
    outputs: Container[Tensor],
    target: Target,
) -> int:
    """A launch after `latest` to join, or the position of a new one."""
    later: Sequence[int] = range(latest + 1, len(launches))
    held = sum(example_bytes(tensor) for tensor in pattern.results if tensor.storage not in outputs)
    # Large results are made just before they are needed, to be in cache and to share memory.
    early = later[: _LAUNCHES_TRIED if held <= target.l1_bytes else 0]
    for position in [*early, *later[-1:]]:
        launch = launches[position]
        smaller = min(launch.bytes_read, _bytes_read(pattern)) if held else 0
        if _has_room(launch, pattern, target) and smaller < _CACHES_WORTH * target.l2_bytes:
            return position
    return len(launches)


def _has_room(launch: Launch, pattern: Pattern, target: Target) -> bool:
    if launch.is_sealed or pattern.sealed:
        return False
    new = {*pattern.inputs, *pattern.results} - launch.operands
    return len(launch.operands) + len(new) <= target.most_operands


def _bytes_read(pattern: Pattern) -> int:
    return sum(map(example_bytes, pattern.inputs))


# A small first kernel is not worth its barrier: each thread computes what it needs of it.
#
#     s[j] = exp(w[j])                         on every thread:  s[j] = exp(w[j])
#     barrier                          =>      in parallel:      y[i, j] = x[i, j] * s[j]
#     y[i, j] = x[i, j] * s[j]
#
# The other threads would only have waited. A small kernel anywhere else is already a tail.
def with_preludes(graph: PatternGraph, launches: Sequence[Launch], target: Target) -> list[Launch]:
    kept: list[Launch] = []
    for launch in launches:
        is_second = len(kept) == 1 or (len(kept) > 1 and kept[-2].is_sealed)
        if is_second and _can_absorb(graph, kept[-1], launch, target):
            launch = _absorbed(graph, kept.pop(), launch)
        kept.append(launch)
    return kept


def _can_absorb(graph: PatternGraph, small: Launch, launch: Launch, target: Target) -> bool:
    patterns = [graph.patterns[number] for number in small.patterns]
    return (
        not (small.is_sealed or launch.is_sealed or small.preludes)
        and not any(graph.patterns[n].write for n in (*small.patterns, *launch.patterns))
        and small.work + small.tail_work < PARALLEL_WORK
        and all(isinstance(node.iterations, int) for p in patterns for node in p.nodes)
        and len(small.operands | launch.operands) <= target.most_operands
        and all(
            _is_dense(t) and t.storage not in graph.barriers for p in patterns for t in p.results
        )
        and sum(len(graph.consumers[n]) for n in small.patterns) <= target.most_operations
    )


def _is_dense(tensor: Tensor) -> bool:
    """A private copy has room for its elements, and none for gaps."""
    return tensor.span == tensor.size


def _absorbed(graph: PatternGraph, small: Launch, launch: Launch) -> Launch:
    """What something later needs of `small` is computed once more, for all to read."""
    private = {*small.patterns, *launch.independent}
    public = [
        number
        for number in small.patterns
        if is_output.matches(graph, number) or not graph.consumers[number] <= private
    ]
    independent = [*public, *launch.independent]
    preludes = {number: _needed(graph, number, small.patterns) for number in independent}
    return replace(launch, independent=independent, preludes=preludes)


def _needed(graph: PatternGraph, reader: int, among: Sequence[int]) -> list[int]:
    wanted = set(graph.producers[reader])
    for number in reversed(among):
        wanted |= graph.producers[number] if number in wanted else set()
    return [number for number in among if number in wanted]
