"""Fusion from end to end: run the stages, then turn the patterns that are left into kernels."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

from axloom.compiler.fusion.launches import Launch, shared_launches, with_preludes
from axloom.compiler.fusion.mapping import tile_length
from axloom.compiler.fusion.patterns import Pattern, PatternGraph
from axloom.compiler.fusion.profit import Reason, Refusals
from axloom.compiler.fusion.records import (
    FusionBoundary,
    StageRecord,
    copy_boundaries,
    find_boundaries,
)
from axloom.compiler.fusion.stages import STAGES, stages_for
from axloom.compiler.fusion.updates import all_or_nothing, obstacles, whole_updates, with_updates
from axloom.compiler.precision.rounding import LayerPrecision
from axloom.hardware import Gpu, GpuLaunch, Target
from axloom.ir.axes import KeyChunk, LoopGroups, real_axes, ties, with_loops
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Compute, External, Graph
from axloom.ir.index import Var
from axloom.ir.kernel import Cluster, Kernel, Stencil, cluster_of, clusters_in
from axloom.ir.regions import Scheduled
from axloom.ir.verify import verify_graph

_Loop: TypeAlias = tuple[Compute, Var]


@dataclass(frozen=True)
class Clustering:
    steps: tuple[Kernel | External, ...]
    """In dependency order."""
    boundaries: tuple[FusionBoundary, ...] = ()
    snapshots: tuple[StageRecord, ...] = ()
    target: Target | None = None
    """The three fields above are filled in only for `explain`."""
    scratch_bytes: Mapping[Cluster, int] = field(default_factory=dict)
    """Added for `explain`, once the clusters have loop nests."""
    launches: Mapping[Kernel, GpuLaunch] = field(default_factory=dict)
    """Added for `explain` on a GPU."""
    constants: Graph | None = None
    """Its outputs are further inputs of the steps, computed once from frozen weights."""
    places: Mapping[Read, Read] = field(default_factory=dict)
    """For each read of a constant that has been packed, where its element now lies."""
    layers: tuple[LayerPrecision, ...] = ()
    """What the `precision` option has chosen."""

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that the kernels read."""
        return [tensor for cluster in clusters_in(self.steps) for tensor in cluster.inputs]

    def with_clusters(self, change: Callable[[Cluster], Cluster]) -> Clustering:
        def changed(kernel: Kernel) -> list[Kernel]:
            return [Kernel(tuple(map(change, kernel.independent)), tuple(map(change, kernel.tail)))]

        return self.with_kernels(changed)

    def with_kernels(self, divide: Callable[[Kernel], Sequence[Kernel]]) -> Clustering:
        """Replace each kernel by the sequence of kernels that `divide` gives."""
        parts = {step: divide(step) for step in self.steps if isinstance(step, Kernel)}
        steps = (part for s in self.steps for part in (parts[s] if isinstance(s, Kernel) else [s]))
        cuts = (
            replace(b, before=parts[b.before][-1], after=parts[b.after][0])
            for b in self.boundaries
            if parts[b.before] and parts[b.after]
        )
        return replace(self, steps=tuple(steps), boundaries=tuple(cuts))


def find_kernels(
    graph: Graph, target: Target, merge: bool = True, record: bool = False
) -> Clustering:
    """Group a canonical graph's nodes into kernels. Without `merge`, each node gets its own."""
    patterns, refusals = PatternGraph(graph), Refusals()
    snapshots = [StageRecord.of("start", patterns, {})] if record else []
    for name in stages_for(target) if merge else ["split"]:
        patterns = STAGES[name].run(patterns, target, refusals)
        snapshots += [StageRecord.of(name, patterns, refusals.recent)] if record else []
        refusals.recent.clear()
    verify_graph(patterns.as_graph())
    if merge:
        launches = shared_launches(patterns, set(graph.outputs), target)
        if not isinstance(target, Gpu):
            launches = with_preludes(patterns, launches, target)
    else:
        launches = [Launch([number]) for number in patterns.in_order()]
    steps = _steps(patterns, launches, target)
    disabled = dict.fromkeys(whole_updates(graph), Reason.DISABLED)
    copied = _copied(graph, steps, target) if merge else disabled
    steps = with_updates(graph, steps, copied)
    if graph.updates and not (graph.is_step or isinstance(target, Gpu)):
        steps = all_or_nothing(steps)
    made = tuple(step for step in steps if not isinstance(step, Kernel) or step.clusters)
    if not record:
        return Clustering(made)
    snapshots.append(StageRecord.of("launch", patterns, {}, launches))
    boundaries = find_boundaries(graph, patterns, launches, steps, refusals if merge else None)
    cuts = (*boundaries, *copy_boundaries(steps, copied))
    return Clustering(made, cuts, tuple(snapshots), target)


def _copied(
    graph: Graph, steps: Sequence[Kernel | External], target: Target
) -> dict[Tensor, Reason]:
    """The new values that must be copied into their inputs at the end, and why.

    A scheduled kernel may read in any order, so no input is overwritten until the last has run.
    """
    scheduled = (n for n, s in enumerate(steps) for c in clusters_in([s]) if c.steps is not None)
    end = max(scheduled, default=-1) + 1
    early = {tensor.storage for cluster in clusters_in(steps[:end]) for tensor in cluster.outputs}
    return {
        value: Reason.BEFORE_SCHEDULED if value in early else reason
        for value, reason in obstacles(graph, steps[end:], target).items()
    }


def _steps(
    graph: PatternGraph, launches: Sequence[Launch], target: Target
) -> list[Kernel | External]:
    """One step for each launch. A kernel has no clusters if all its results are empty."""
    escaping = {tensor for pattern in graph.patterns.values() for tensor in pattern.inputs}

    def clusters(numbers: Sequence[int], preludes: Mapping[int, list[int]]) -> tuple[Cluster, ...]:
        return tuple(
            replace(_cluster(pattern, escaping, target), prelude=clusters(preludes.get(n, ()), {}))
            for n in numbers
            if (pattern := graph.patterns[n]).results[0].size != 0
        )

    def step(launch: Launch) -> Kernel | External:
        if isinstance(sealed := graph.patterns[launch.independent[0]].sealed, Scheduled):
            return Kernel((cluster_of(sealed),))
        if sealed:
            assert not sealed.regions, f"fusion cannot yet launch a {sealed.label}"
            return cast(External, sealed)
        return Kernel(clusters(launch.independent, launch.preludes), clusters(launch.tail, {}))

    return list(map(step, launches))


def _cluster(pattern: Pattern, escaping: Container[Tensor], target: Target) -> Cluster:
    """Give tied loops one variable. `escaping` holds the tensors that other patterns read."""
    names = _loop_names(pattern)
    nodes = tuple(with_loops(n, {loop: names[n, loop] for loop in n.loops}) for n in pattern.nodes)
    outputs = tuple(t for t in pattern.results if t.strides is not None or t in escaping)
    root = pattern.nodes[-1]
    shared = tuple(names[root, loop[root]] for loop in pattern.loops)
    if pattern.halo is None:
        return Cluster(nodes, outputs, shared)
    loop = pattern.halo.loop
    windowed = tuple(dict.fromkeys(names[node, loop[node]] for node in pattern.halo.windows))
    stencil = Stencil(names[root, loop[root]], tile_length(pattern, target), windowed)
    return Cluster(nodes, outputs, shared, stencil)


def _loop_names(pattern: Pattern) -> dict[_Loop, Var]:
    loops = LoopGroups((node, loop) for node in pattern.nodes for loop in node.loops)
    halo = pattern.halo
    windowed = {(node, halo.loop[node]) for node in halo.windows} if halo else set()
    for first, second in _tied_loops(pattern):
        if (first in windowed) == (second in windowed):
            loops.tie(first, second)
    fresh: dict[int, Var] = {}
    return {
        (node, loop): fresh.setdefault(id(group), _renamed(loop, len(fresh)))
        for (node, loop), group in loops.groups.items()
    }


def _tied_loops(pattern: Pattern) -> Iterator[tuple[_Loop, _Loop]]:
    """The pairs of loops to unify. The shared loops come first, since they must succeed."""
    *others, last = pattern.nodes
    for loop in (*pattern.loops, *([pattern.halo.loop] if pattern.halo else [])):
        yield from (((last, loop[last]), (node, loop[node])) for node in others)
    siblings = [n for n in pattern.contractions if len(real_axes(n.axes)) == len(pattern.loops)]
    for sibling in siblings[1:]:
        for own, its in zip(siblings[0].inner_axes, sibling.inner_axes):
            yield (siblings[0], own), (sibling, its)
    for node in pattern.nodes:
        for tensor in node.inputs:
            if producer := pattern.producers.get(tensor):
                for axis, variable in ties(node, tensor).items():
                    yield (producer, producer.axes[axis]), (node, variable)


def _renamed(loop: Var, number: int) -> Var:
    letters = "ijklmnpqruvw"
    cycle, position = divmod(number, len(letters))
    kind = KeyChunk if isinstance(loop, KeyChunk) else Var
    return kind(f"{letters[position]}{cycle or ''}", loop.extent)
