"""A small first kernel is not worth its barrier: each thread computes what it needs of it.

    s[j] = exp(w[j])                         on every thread:  s[j] = exp(w[j])
    barrier                          =>      in parallel:      y[i, j] = x[i, j] * s[j]
    y[i, j] = x[i, j] * s[j]

The other threads would only have waited. A small kernel anywhere else is already a tail.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.fusion.kernels import Launch
from axloom.compiler.fusion.matchers import is_output
from axloom.compiler.fusion.pattern_graph import PatternGraph
from axloom.costs import PARALLEL_WORK
from axloom.hardware import Target
from axloom.ir.expr import Tensor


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
