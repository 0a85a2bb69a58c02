"""The partitioner: annotations -> proposals -> a division of each node -> reshards between them."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias, cast

from axloom.errors import ShardingError
from axloom.ir.expr import Tensor
from axloom.ir.graph import Annotate, Compute, External, Graph, Origin, live_nodes
from axloom.ir.regions import expanded, unscheduled
from axloom.sharding.annotations import Pin, pin
from axloom.sharding.axis_groups import (
    AnnotatedCut,
    Axis,
    Conflict,
    Proposal,
    axis_graph,
    propagate,
)
from axloom.sharding.choice import Chooser, Delivery, Holdings, delivery, sources_of, suggest
from axloom.sharding.division import UNDIVIDED, Division, operand_placement
from axloom.sharding.labels import Labelling, Operator, label, without_counting
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import Placement, Shard, shape_of
from axloom.sharding.reshards import Reshard, cheapest_route
from axloom.sharding.spmd_rules import RuleConflict


# Put the reshards between the nodes: each once, just before its first use.
@dataclass(frozen=True)
class Run:
    node: Compute | External
    divisions: tuple[Division, ...]


@dataclass(frozen=True)
class Move:
    reshard: Reshard
    reader: Compute | External | None
    """The first node that needs it. None for an output."""

    @property
    def origin(self) -> Origin | None:
        return self.reader.origins[0] if self.reader and self.reader.origins else None


PartitionStep: TypeAlias = Run | Move


def ordered_steps(
    passes: Sequence[Sequence[Compute | External]],
    outputs: Sequence[Sequence[Delivery]],
    divisions: Mapping[Compute, tuple[Division, ...]],
    placements: Mapping[Tensor, Placement],
    mesh: Mesh,
) -> list[tuple[PartitionStep, ...]]:
    """The steps of each pass, given its nodes and how it hands over its outputs."""
    undivided = (UNDIVIDED,) * len(mesh.shape)
    runs = [
        [Run(n, divisions[n] if isinstance(n, Compute) else undivided) for n in nodes]
        for nodes in passes
    ]
    needs = [need for each in runs for run in each for need in _needs(run)]
    needs += [(output.source, output.placement) for each in outputs for output in each]
    pending = _reshards(needs, placements, mesh)

    def fetch(tensor: Tensor, placement: Placement) -> list[Reshard]:
        last = pending.pop((tensor, placement), None)
        return [*fetch(tensor, last.before), last] if last else []

    def steps(runs: Sequence[Run], delivered: Sequence[Delivery]) -> Iterator[PartitionStep]:
        for run in runs:
            yield from (Move(each, run.node) for need in _needs(run) for each in fetch(*need))
            yield run
        # The outputs' reshards go side by side, so that those of one kind can overlap.
        ranked = [pair for d in delivered for pair in enumerate(fetch(d.source, d.placement))]
        ranked.sort(key=lambda pair: (pair[0], pair[1].mesh_dim, pair[1].kind))
        yield from (Move(reshard, None) for _, reshard in ranked)

    return [tuple(steps(*pair)) for pair in zip(runs, outputs)]


def _needs(run: Run) -> list[tuple[Tensor, Placement]]:
    return [(tensor, operand_placement(run.divisions, tensor)) for tensor in run.node.inputs]


def _reshards(
    needs: Sequence[tuple[Tensor, Placement]], placements: Mapping[Tensor, Placement], mesh: Mesh
) -> dict[tuple[Tensor, Placement], Reshard]:
    """The step that makes each copy. Wider copies come first: their shards are then free."""
    goals: dict[Tensor, dict[Placement, None]] = defaultdict(dict)
    for tensor, placement in needs:
        goals[tensor][placement] = None
    making: dict[tuple[Tensor, Placement], Reshard] = {}
    for tensor, wanted in goals.items():
        held = [placements[tensor]]
        for goal in sorted(wanted, key=lambda each: sum(isinstance(r, Shard) for r in each)):
            for step in cheapest_route(tensor, held, goal, mesh)[1]:
                if step.after not in held:
                    held.append(step.after)
                    making[tensor, step.after] = step
    return making


@dataclass(frozen=True)
class Request:
    graph: Graph
    mesh: Mesh
    names: Mapping[Tensor, str]
    """Of the inputs that the user knows."""
    pins: Mapping[Tensor, Pin]
    """Of inputs and outputs."""
    gradients: tuple[Tensor, ...] = ()
    """The last outputs, which a backward pass computes. They are pinned."""
    tangents: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The inputs that only the backward pass has, each with the output that it is placed as."""
    strict: bool = False


@dataclass(frozen=True)
class Partition:
    request: Request
    forward: tuple[PartitionStep, ...]
    backward: tuple[PartitionStep, ...]
    placements: Mapping[Tensor, Placement]
    """As each tensor is given or computed."""
    annotations: Mapping[Tensor, tuple[str, ...]]
    deliveries: Mapping[Tensor, Delivery]
    """For each output."""
    summed_at: Mapping[tuple[Tensor, int], tuple[Origin, ...]]
    conflicts: tuple[str, ...]
    notes: tuple[str, ...]


def partition(request: Request) -> Partition:
    graph, mesh = request.graph, request.mesh
    # A user's schedule was written for the whole extents, so shards are scheduled anew.
    nodes_given = cast("list[Operator | External]", unscheduled(graph.nodes))
    operators = list(without_counting(nodes_given))
    pins = {**request.pins, **_pins_in_code(operators, mesh)}
    halves = _halves(request, operators)
    labellings = {op: label(op) for half in halves for op in half if not isinstance(op, External)}
    proposal = propose(labellings.values(), pins, mesh)
    conflicts = Conflicts(mesh, request.strict)
    origins = _origins(labellings)
    for conflict in proposal.conflicts:
        conflicts.in_propagation(conflict, request.names, origins.get(conflict.tensor))

    nodes = [node for half in halves for node in expanded(half)]
    sources = sources_of(graph.needed, nodes)
    live = live_nodes(nodes, sources.values())
    holdings, is_live = Holdings(mesh, proposal.arrivals), set(live).__contains__
    chooser = Chooser(holdings, Counter([*(t for n in live for t in n.inputs), *sources.values()]))

    def choose(op: Operator | External) -> None:
        for tensor in op.results:
            holdings.replicate(tensor)
        if isinstance(op, Annotate):
            chooser.obey(op, pins[op.result])
        elif not isinstance(op, External):
            origin = origins.get(op.results[0], Origin("copy"))
            report = functools.partial(conflicts.in_rule, origin=origin)
            suggested = suggest(labellings[op], holdings, report)
            for node in filter(is_live, expanded([op])):
                chooser.choose(node, suggested.get(node, {}))

    def delivered(output: Tensor) -> Delivery:
        return delivery(sources[output], pins.get(output), holdings)

    for tensor in graph.inputs:
        holdings.replicate(tensor)
        if tensor in pins:
            holdings.place(tensor, pins[tensor].placement, pins[tensor].annotations)
    for op in halves[0]:
        choose(op)
    for tangent, output in request.tangents.items():
        holdings.place(tangent, delivered(output).placement, delivered(output).annotations)
    for op in halves[1]:
        choose(op)
    chooser.narrow(live, map(delivered, graph.needed), [t for t in graph.inputs if t not in pins])

    deliveries, late = (
        {output: delivered(output) for output in graph.needed},
        set(request.gradients),
    )
    forward, backward = ordered_steps(
        [list(filter(is_live, expanded(half))) for half in halves],
        [[d for t, d in deliveries.items() if (t in late) is is_late] for is_late in (False, True)],
        chooser.divisions,
        holdings.placements,
        mesh,
    )
    return Partition(
        request,
        forward,
        backward,
        holdings.placements,
        holdings.annotations,
        deliveries,
        chooser.summed_at,
        conflicts.messages,
        tuple(dict.fromkeys(note for each in pins.values() for note in each.notes)),
    )


def propose(labellings: Iterable[Labelling], pins: Mapping[Tensor, Pin], mesh: Mesh) -> Proposal:
    """An axis that a pin leaves whole lets nothing through."""
    sources: dict[Axis, AnnotatedCut] = {}
    for tensor, each in pins.items():
        for dim, role in enumerate(each.placement):
            if isinstance(role, Shard):
                share = Fraction(role.cut.block, role.cut.period)
                sources[tensor, role.axis] = AnnotatedCut(dim, share, each.annotations[dim])
    whole = [(t, axis) for t in pins for axis in range(len(t.shape)) if (t, axis) not in sources]
    return propagate(axis_graph(labellings), sources, mesh, whole)


def _origins(operators: Iterable[Operator]) -> dict[Tensor, Origin]:
    """A copy that a front end made counts as what it copies."""
    origins: dict[Tensor, Origin] = {}
    for operator in operators:
        own = (o for part in (operator, *expanded([operator])) for o in part.origins if o.operation)
        inherited = (origins[tensor] for tensor in operator.inputs if tensor in origins)
        if origin := next(own, None) or next(inherited, None):
            origins.update(dict.fromkeys(operator.results, origin))
    return origins


def _pins_in_code(operators: Iterable[Operator | External], mesh: Mesh) -> dict[Tensor, Pin]:
    pins = {}
    for node in operators:
        if isinstance(node, Annotate):
            origin = node.origins[0]
            name, where = f"shard at {origin.location}", origin.quoted
            shape = shape_of(node.result)
            pins[node.result] = pin(node.mesh_dims, shape, mesh, "the tensor", name, where)
    return pins


def _halves(
    request: Request, operators: Sequence[Operator | External]
) -> tuple[list[Operator | External], list[Operator | External]]:
    """The operators that run in the forward pass, and the others that are needed."""
    late = set(request.tangents)
    early = []
    for operator in operators:
        if late.isdisjoint(operator.inputs):
            early.append(operator)
        else:
            late.update(operator.results)
    gradients = set(request.gradients)
    forward = live_nodes(early, [t for t in request.graph.needed if t not in gradients])
    done = set(forward)
    return forward, [op for op in live_nodes(operators, request.graph.needed) if op not in done]


# Annotations that pull different ways, in words.
class Conflicts:
    """Under `strict` the first is an error. Otherwise each line of code is reported once."""

    def __init__(self, mesh: Mesh, strict: bool) -> None:
        self._names, self._strict = mesh.names, strict
        self._counts: Counter[str] = Counter()

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(m if n == 1 else f"{m}  ({n} times)" for m, n in self._counts.items())

    def in_propagation(
        self, conflict: Conflict, names: Mapping[Tensor, str], origin: Origin | None
    ) -> None:
        subject = names.get(conflict.tensor) or (
            f"the result of {origin.operation}" if origin else "an unnamed tensor"
        )
        dims = [f'"{self._names[s.mesh_dim]}" (from {s.annotation})' for s in conflict.sources]
        if conflict.kind == "tie":
            text = f"{' and '.join(dims)} have equal claims to axis {conflict.axes[0]}"
        else:
            text = " and ".join(f"{dim} reaches axis {k}" for dim, k in zip(dims, conflict.axes))
        self._add(conflict.kind, f"{text} of {subject}", origin)

    def in_rule(self, conflict: RuleConflict, origin: Origin) -> None:
        dims = " and ".join(f'"{self._names[dim]}"' for dim in conflict.mesh_dims)
        if conflict.kind == "axis_conflict":
            self._add(conflict.kind, f"{dims} cut the same axis of {origin.operation}", origin)
        elif conflict.kind == "mesh_dim_conflict":
            self._add(conflict.kind, f"{dims} cuts two axes of {origin.operation}", origin)

    def _add(self, kind: str, text: str, origin: Origin | None) -> None:
        where = f"\n{origin.quoted}" if origin and origin.file else ""
        message = f"{kind}: {text}.{where}"
        if self._strict:
            raise ShardingError(
                f"{message}\nAnnotate that tensor with axloom.shard, or drop one annotation. "
                'Without the option "strict", what communicates least is chosen.'
            )
        self._counts[message] += 1
