"""Group loop nests into launches, which saves a barrier between threads for each one.

Independent nests concatenate their iteration spaces, as an optimiser's many updates do. A small
nest that reads the others, such as the total of their partial sums, becomes the launch's *tail*.
A small launch at the very start becomes a *prelude* of the next one.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from axloom import costs
from axloom.compiler.fusion.patterns import Pattern, PatternGraph
from axloom.costs import serial_allowance
from axloom.hardware import Gpu, Target
from axloom.ir.expr import Tensor, example_bytes


@dataclass
class Launch:
    """A kernel under construction, as numbers of patterns. A sealed node is alone in its launch."""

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


def shared_launches(
    graph: PatternGraph, outputs: Container[Tensor], target: Target
) -> list[Launch]:
    """The launches, in dependency order. The graph's `outputs` cost no memory if computed early."""
    launches: list[Launch] = []
    placed: dict[int, int] = {}
    starts: dict[int, int] = {}
    for number in sorted(graph.in_order(), key=graph.section.__getitem__):
        pattern, producers = graph.patterns[number], graph.producers[number]
        start = starts.setdefault(graph.section[number], len(launches))
        latest = max([start - 1, *(placed[producer] for producer in producers)])
        may_follow = latest >= start and not any(
            placed[p] == latest and graph.crosses_barrier((p, number)) for p in producers
        )
        is_tail = may_follow and _fits_tail(launches[latest], pattern, target)
        placed[number] = latest if is_tail else _beside(launches, latest, pattern, outputs, target)
        if placed[number] == len(launches):
            launches.append(Launch(is_sealed=pattern.sealed is not None))
        launch = launches[placed[number]]
        launch.operands.update(pattern.inputs, pattern.results)
        if is_tail:
            launch.tail.append(number)
            launch.tail_work += pattern.work
        else:
            launch.independent.append(number)
            launch.bytes_read += _bytes_read(pattern)
            launch.work += pattern.work
    return launches


def _fits_tail(launch: Launch, pattern: Pattern, target: Target) -> bool:
    """Whether one thread would run the pattern anyway, or it quickly combines partial results."""
    if isinstance(target, Gpu):
        return False
    written = max(map(example_bytes, pattern.results), default=0)
    combines = _bytes_read(pattern) >= costs.PARTIALS_RATIO * written
    most = serial_allowance(launch.work, target.cores) if combines else costs.PARALLEL_WORK
    return _has_room(launch, pattern, target) and launch.tail_work + pattern.work <= most


def _beside(
    launches: list[Launch],
    latest: int,
    pattern: Pattern,
    outputs: Container[Tensor],
    target: Target,
) -> int:
    """The position of a launch after `latest` that the pattern can join, or of a new one."""
    later: Sequence[int] = range(latest + 1, len(launches))
    held = sum(example_bytes(tensor) for tensor in pattern.results if tensor.storage not in outputs)
    # A large result is computed late, so that it is still in cache and its memory can be reused.
    early = later[: costs.LAUNCHES_TRIED if held <= target.l1_bytes else 0]
    for position in [*early, *later[-1:]]:
        launch = launches[position]
        smaller = min(launch.bytes_read, _bytes_read(pattern)) if held else 0
        if (
            _has_room(launch, pattern, target)
            and smaller < costs.BARRIER_WORTH_CACHES * target.l2_bytes
        ):
            return position
    return len(launches)


def _has_room(launch: Launch, pattern: Pattern, target: Target) -> bool:
    if launch.is_sealed or pattern.sealed:
        return False
    new = {*pattern.inputs, *pattern.results} - launch.operands
    return len(launch.operands) + len(new) <= target.most_operands


def _bytes_read(pattern: Pattern) -> int:
    return sum(map(example_bytes, pattern.inputs))


def with_preludes(graph: PatternGraph, launches: Sequence[Launch], target: Target) -> list[Launch]:
    """Let each thread compute a small first launch for itself, instead of waiting at a barrier.

        s[j] = exp(w[j])                         on every thread:  s[j] = exp(w[j])
        barrier                          =>      in parallel:      y[i, j] = x[i, j] * s[j]
        y[i, j] = x[i, j] * s[j]

    The same applies after a sealed node. A small loop nest anywhere else is already a tail.
    """
    kept: list[Launch] = []
    for launch in launches:
        is_second = len(kept) == 1 or (len(kept) > 1 and kept[-2].is_sealed)
        if is_second and _can_absorb(graph, kept[-1], launch, target):
            launch = _absorbed(graph, kept.pop(), launch)
        kept.append(launch)
    return kept


def _can_absorb(graph: PatternGraph, small: Launch, launch: Launch, target: Target) -> bool:
    patterns = [graph.patterns[number] for number in small.patterns]
    results = [tensor for pattern in patterns for tensor in pattern.results]
    return (
        not (small.is_sealed or launch.is_sealed or small.preludes)
        and graph.section[small.patterns[0]] == graph.section[launch.patterns[0]]
        and not any(graph.patterns[n].write for n in (*small.patterns, *launch.patterns))
        and small.work + small.tail_work < costs.PARALLEL_WORK
        and all(isinstance(node.iterations, int) for p in patterns for node in p.nodes)
        and len(small.operands | launch.operands) <= target.most_operands
        and all(t.span == t.size for t in results)  # A private copy has no room for gaps.
        and graph.barriers.isdisjoint(t.storage for t in results)
        and sum(len(graph.consumers[n]) for n in small.patterns) <= target.most_operations
    )


def _absorbed(graph: PatternGraph, small: Launch, launch: Launch) -> Launch:
    """The patterns of `small` that a later launch reads are also computed into shared memory."""
    private = {*small.patterns, *launch.independent}
    public = [
        number
        for number in small.patterns
        if graph.patterns[number].is_output or not graph.consumers[number] <= private
    ]
    independent = [*public, *launch.independent]
    preludes = {number: _needed(graph, number, small.patterns) for number in independent}
    return replace(launch, independent=independent, preludes=preludes)


def _needed(graph: PatternGraph, reader: int, among: Sequence[int]) -> list[int]:
    wanted = set(graph.producers[reader])
    for number in reversed(among):
        wanted |= graph.producers[number] if number in wanted else set()
    return [number for number in among if number in wanted]
