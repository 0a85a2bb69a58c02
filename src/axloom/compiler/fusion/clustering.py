"""Fusion from end to end: run the stages, then turn the patterns that are left into kernels."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from axloom.compiler.fusion.boundaries import Boundary, copy_boundaries, find_boundaries
from axloom.compiler.fusion.clusters import make_cluster
from axloom.compiler.fusion.dump import Snapshot
from axloom.compiler.fusion.kernels import Launch, one_launch_each, shared_launches
from axloom.compiler.fusion.pattern_graph import PatternGraph
from axloom.compiler.fusion.preludes import with_preludes
from axloom.compiler.fusion.reasons import Reason, Refusals
from axloom.compiler.fusion.stages import SPLIT, stages_for
from axloom.compiler.fusion.transactions import all_or_nothing
from axloom.compiler.fusion.updates import Step, obstacles, whole_updates, with_updates
from axloom.hardware import Gpu, GpuLaunch, Target
from axloom.ir.copying import cluster_of
from axloom.ir.expr import Tensor
from axloom.ir.graph import External, Graph, Scheduled
from axloom.ir.kernel import Cluster, Kernel, clusters_in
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
            return Kernel((cluster_of(sealed),)) if isinstance(sealed, Scheduled) else sealed
        kernel = Kernel(clusters(launch.independent, launch.preludes), clusters(launch.tail, {}))
        return kernel if kernel.clusters else None

    return list(map(step, launches))
