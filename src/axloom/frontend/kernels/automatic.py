"""The automatic schedule of a loop kernel, as steps that a user can edit.

Fusion decides which tensors to recompute and which to put in one loop nest. The automatic
schedulers then run on each nest, with the journal open.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace

from axloom.compiler.autoschedule import auto_schedule
from axloom.compiler.fusion.mapping import tile_length
from axloom.compiler.fusion.patterns import Pattern, PatternGraph, SharedLoop
from axloom.compiler.fusion.profit import Refusals
from axloom.compiler.fusion.stages import STAGES, Rewrite
from axloom.compiler.schedule.schedule import Schedule
from axloom.compiler.schedule.script import naive_schedule
from axloom.compiler.schedule.stage import Journal, Stage
from axloom.compiler.schedule.staging import recompute
from axloom.hardware import Target
from axloom.ir.checks import can_raise
from axloom.ir.graph import Graph
from axloom.ir.index import Var
from axloom.ir.kernel import Cluster, Stencil
from axloom.ir.regions import Step


def automatic_steps(cluster: Cluster, target: Target) -> list[Step]:
    journal = Journal(is_open=True)
    schedule, patterns = naive_schedule(cluster, journal), _patterns(cluster, target)
    kept = {result for pattern in patterns for result in pattern.results}
    for stage in list(schedule.stages):
        if stage.results[0] not in kept and not can_raise(stage.node):
            recompute(schedule, stage)
        elif stage.broadcasts:
            stage.squeeze()
            schedule.relink()
    parts = [_alone(schedule, stage) for stage in schedule.stages if stage.results[0] not in kept]
    parts += (part for pattern in patterns for part in _parts(schedule, pattern, target))
    passed = {tensor.name for part in parts for tensor in part.cluster.inputs}
    for part in parts:
        auto_schedule(part, target)
    steps = [rest for step in journal.steps if (rest := _without_inlining(step, passed))]
    return [step for step, after in zip(steps, [*steps[1:], None]) if not _is_redone(step, after)]


def _patterns(cluster: Cluster, target: Target) -> list[Pattern]:
    """Fusion's patterns, without the stages that rewrite operations, as no step can do that."""
    patterns = PatternGraph(
        Graph(cluster.signature[1], cluster.inputs, cluster.nodes, cluster.outputs)
    )
    for stage in STAGES.values():
        if not isinstance(stage, Rewrite):
            patterns = stage.run(patterns, target, Refusals())
    return [patterns.patterns[number] for number in patterns.in_order()]


def _parts(schedule: Schedule, pattern: Pattern, target: Target) -> list[Schedule]:
    """One loop nest for the pattern if possible, else one for each of its stages."""
    nodes = {s: node for s in schedule.stages if (node := pattern.producers.get(s.results[0]))}

    def variables(loop: SharedLoop, stages: Iterable[Stage]) -> list[Var]:
        own = (stage.dims[nodes[stage].axes.index(loop[nodes[stage]])] for stage in stages)
        return list(dict.fromkeys(own))

    shared = [axis for loop in pattern.loops for axis in variables(loop, nodes)]
    is_one, stencil = len(shared) == len(pattern.loops), None
    if halo := pattern.halo:
        axis, *others = variables(halo.loop, (s for s in nodes if nodes[s] not in halo.windows))
        windowed = variables(halo.loop, (s for s in nodes if nodes[s] in halo.windows))
        is_one = is_one and not others and axis not in windowed
        stencil = Stencil(axis, tile_length(pattern, target), tuple(windowed))
    # A stage shares its loops with all its readers or with none.
    if is_one and all(len({c in nodes for c in schedule.consumers(s)}) < 2 for s in nodes):
        return [_part(schedule, list(nodes), shared, stencil)]
    return [_alone(schedule, stage) for stage in nodes]


def _alone(schedule: Schedule, stage: Stage) -> Schedule:
    return _part(schedule, [stage], [dim for dim in stage.dims if dim in stage.roots], None)


def _part(
    schedule: Schedule, stages: Sequence[Stage], shared: list[Var], stencil: Stencil | None
) -> Schedule:
    part = schedule.part(stages)
    nodes = tuple(stage.node for stage in stages)
    part.cluster = replace(part.cluster, nodes=nodes, shared=tuple(shared), stencil=stencil)
    part.shared = shared
    return part


def _without_inlining(step: Step, names: Container[object]) -> Step | None:
    """`step` without inlining the tensors in `names`. Each of those ends one part, and in the whole
    schedule would be inlined into readers in another part."""
    keywords = dict(step.keywords)
    selected = keywords.get("selected")
    if step.method != "inline" or not isinstance(selected, tuple):
        return step
    keywords["selected"] = rest = tuple(name for name in selected if name not in names)
    return replace(step, keywords=tuple(keywords.items())) if rest else None


def _is_redone(step: Step, after: Step | None) -> bool:
    """Whether `after` overrides `step`, given that a scheduler's `reorder` lists every loop."""
    return bool(
        after and step.method == after.method == "reorder" and step.tensors == after.tensors
    )
