"""Fusion from end to end: run the stages, then turn the patterns that are left into kernels."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

from axloom.compiler.fusion.launches import Launch, one_launch_each, shared_launches, with_preludes
from axloom.compiler.fusion.mapping import tile_length
from axloom.compiler.fusion.patterns import Pattern, PatternGraph
from axloom.compiler.fusion.profit import Reason, Refusals
from axloom.compiler.fusion.records import Boundary, Snapshot, copy_boundaries, find_boundaries
from axloom.compiler.fusion.stages import SPLIT, stages_for
from axloom.compiler.fusion.updates import (
    Step,
    all_or_nothing,
    obstacles,
    whole_updates,
    with_updates,
)
from axloom.hardware import Gpu, GpuLaunch, Target
from axloom.ir.axes import LoopGroups, real_axes, ties, with_loops
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Graph
from axloom.ir.index import Var
from axloom.ir.kernel import Cluster, Kernel, Stencil, cluster_of, clusters_in
from axloom.ir.regions import Scheduled
from axloom.ir.verify import verify_graph


@dataclass(frozen=True)
class Clustering:
    steps: tuple[Kernel | External, ...]
    """In dependency order."""
    boundaries: tuple[Boundary, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    target: Target | None = None
    """These three are there only if they were asked for."""
    scratch_bytes: Mapping[Cluster, int] = field(default_factory=dict)
    """Added for the report, once the clusters have loop nests."""
    launches: Mapping[Kernel, GpuLaunch] = field(default_factory=dict)
    """Likewise, for a GPU."""
    constants: Graph | None = None
    """Its outputs are further inputs of the steps, computed once from frozen weights."""

    @property
    def inputs(self) -> list[Tensor]:
        """All that the kernels read."""
        return [tensor for cluster in clusters_in(self.steps) for tensor in cluster.inputs]

    def with_kernels(self, divide: Callable[[Kernel], Sequence[Kernel]]) -> Clustering:
        """With each kernel replaced by those that it runs as, one after another."""
        parts = {step: divide(step) for step in self.steps if isinstance(step, Kernel)}
        steps = (part for s in self.steps for part in (parts[s] if isinstance(s, Kernel) else [s]))
        cuts = (
            replace(b, before=parts[b.before][-1], after=parts[b.after][0]) for b in self.boundaries
        )
        return replace(self, steps=tuple(steps), boundaries=tuple(cuts))


def find_kernels(
    graph: Graph, target: Target, merge: bool = True, record: bool = False
) -> Clustering:
    """Group the nodes into kernels; without `merge`, one for each."""
    patterns, refusals = PatternGraph(graph), Refusals()
    snapshots = [Snapshot.of("start", patterns, {})] if record else []
    for name, stage in stages_for(target) if merge else [("split", SPLIT)]:
        patterns = stage.run(patterns, target, refusals)
        snapshots += [Snapshot.of(name, patterns, refusals.recent)] if record else []
        refusals.recent.clear()
    verify_graph(patterns.as_graph())
    if merge:
        launches = shared_launches(patterns, set(graph.outputs), target)
        if not isinstance(target, Gpu):
            launches = with_preludes(patterns, launches, target)
    else:
        launches = one_launch_each(patterns)
    steps = _steps(patterns, launches, target)
    disabled = dict.fromkeys(whole_updates(graph), Reason.DISABLED)
    copied = _copied(graph, steps, target) if merge else disabled
    steps = with_updates(graph, steps, copied)
    if graph.updates and not isinstance(target, Gpu):
        steps = all_or_nothing(steps)
    made = tuple(step for step in steps if step is not None)
    if not record:
        return Clustering(made)
    snapshots.append(Snapshot.of("launch", patterns, {}, launches))
    boundaries = find_boundaries(graph, patterns, launches, steps, refusals if merge else None)
    cuts = (*boundaries, *copy_boundaries(steps, copied))
    return Clustering(made, cuts, tuple(snapshots), target)


def _copied(graph: Graph, steps: Sequence[Step], target: Target) -> dict[Tensor, Reason]:
    """A scheduled kernel may read in any order, so no input is overwritten until it has run."""
    end = max((n + 1 for n, step in enumerate(steps) if _is_scheduled(step)), default=0)
    kernels = (step for step in steps[:end] if isinstance(step, Kernel))
    early = {t.storage for kernel in kernels for c in kernel.clusters for t in c.outputs}
    return {
        value: Reason.BEFORE_SCHEDULED if value in early else reason
        for value, reason in obstacles(graph, steps[end:], target).items()
    }


def _is_scheduled(step: Step) -> bool:
    return isinstance(step, Kernel) and step.clusters[0].steps is not None


def _steps(graph: PatternGraph, launches: Sequence[Launch], target: Target) -> list[Step]:
    escaping = {tensor for pattern in graph.patterns.values() for tensor in pattern.inputs}

    def clusters(numbers: Sequence[int], preludes: Mapping[int, list[int]]) -> tuple[Cluster, ...]:
        return tuple(
            replace(
                make_cluster(pattern, escaping, target), prelude=clusters(preludes.get(n, ()), {})
            )
            for n in numbers
            if (pattern := graph.patterns[n]).results[0].size != 0
        )

    def step(launch: Launch) -> Step:
        if sealed := graph.patterns[launch.independent[0]].sealed:
            if isinstance(sealed, Scheduled):
                return Kernel((cluster_of(sealed),))
            return cast(External, sealed)
        kernel = Kernel(clusters(launch.independent, launch.preludes), clusters(launch.tail, {}))
        return kernel if kernel.clusters else None

    return list(map(step, launches))


# From a pattern to a cluster: tied loops are given one variable.
_Loop: TypeAlias = tuple[Compute, Var]


def make_cluster(pattern: Pattern, escaping: Container[Tensor], target: Target) -> Cluster:
    """`escaping` holds the storage that other patterns read."""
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
        (node, loop): fresh.setdefault(id(group), Var(_name(len(fresh)), loop.extent))
        for (node, loop), group in loops.groups.items()
    }


def _tied_loops(pattern: Pattern) -> Iterator[tuple[_Loop, _Loop]]:
    """Those that must be one come first."""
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


def _name(number: int) -> str:
    letters = "ijklmnpqruvw"
    cycle, position = divmod(number, len(letters))
    return f"{letters[position]}{cycle or ''}"
