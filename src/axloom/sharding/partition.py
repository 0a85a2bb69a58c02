"""The partitioner: annotations -> proposals -> a division of each node -> reshards between them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from axloom.ir.copying import unscheduled
from axloom.ir.expr import Tensor
from axloom.ir.graph import (
    Annotate,
    External,
    Graph,
    Node,
    Origin,
    Scheduled,
    expanded,
    live_nodes,
)
from axloom.sharding.annotations import Pin, pin
from axloom.sharding.choice import Chooser
from axloom.sharding.conflicts import Conflicts
from axloom.sharding.counting import without_counting
from axloom.sharding.groups import Axis, axis_graph
from axloom.sharding.holdings import Holdings
from axloom.sharding.labels import Labelling, Operator, label
from axloom.sharding.mesh import Mesh
from axloom.sharding.ordering import Step, ordered_steps
from axloom.sharding.outputs import Delivery, delivery, sources_of
from axloom.sharding.placement import Placement, Shard, shape_of
from axloom.sharding.propagation import Proposal, Source, propagate
from axloom.sharding.suggestions import suggest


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
    forward: tuple[Step, ...]
    backward: tuple[Step, ...]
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
    operators = list(without_counting(_unscheduled(graph.nodes)))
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
    sources: dict[Axis, Source] = {}
    for tensor, each in pins.items():
        for dim, role in enumerate(each.placement):
            if isinstance(role, Shard):
                share = Fraction(role.cut.block, role.cut.period)
                sources[tensor, role.axis] = Source(dim, share, each.annotations[dim])
    whole = [(t, axis) for t in pins for axis in range(len(t.shape)) if (t, axis) not in sources]
    return propagate(axis_graph(labellings), sources, mesh, whole)


def _unscheduled(nodes: Iterable[Node]) -> Iterator[Operator | External]:
    """A user's schedule was written for the whole extents, so shards are scheduled anew."""
    for node in nodes:
        yield from unscheduled(node) if isinstance(node, Scheduled) else [node]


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
