"""The partitioner: annotations -> proposals -> a division of each node -> reshards between them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

from axloom.errors import ShardingError
from axloom.ir.axes import point_of
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Annotate, Compute, External, Graph, Map, Origin, live_nodes
from axloom.ir.regions import expanded, unscheduled
from axloom.sharding.annotations import Goal, Pin, pin
from axloom.sharding.axis_groups import (
    AnnotatedCut,
    Axis,
    AxisCuts,
    AxisGraph,
    Conflict,
    axis_graph,
    propagate,
)
from axloom.sharding.choice import Chooser, Delivery
from axloom.sharding.cuts import Cut
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import Placement, Shard, shape_of
from axloom.sharding.routing import routed_axes, with_routed_loops
from axloom.sharding.segments import SegmentLengths, fitted_pins, segments_of, with_segmented_loops
from axloom.sharding.spmd_rules import Operator, RuleConflict, label, with_ranges_as_loops
from axloom.sharding.steps import PartitionStep, Run, with_reshards


@dataclass(frozen=True)
class Request:
    graph: Graph
    mesh: Mesh
    names: Mapping[Tensor, str]
    """The user's names for inputs and outputs."""
    pins: Mapping[Tensor, Pin]
    """The placements that inputs and outputs must have."""
    gradients: tuple[Tensor, ...] = ()
    """The last outputs, which a backward pass computes. They are pinned."""
    tangents: Mapping[Tensor, Tensor] = field(default_factory=dict)
    """The inputs that only the backward pass has, each with the output that it is placed like."""
    strict: bool = False
    parameters: Mapping[Tensor, tuple[Tensor, ...]] = field(default_factory=dict)
    """The inputs that are a model's parameters, each with its new value and its gradient."""
    fsdp: int | None = None
    """The mesh dim along which parameters are stored cut, but for those that are `exempt`."""
    exempt: frozenset[Tensor] = frozenset()
    accumulates: bool = False
    """Whether the parameters' gradients may be returned partial."""
    goal: Goal = field(default_factory=Goal)
    settled: Mapping[Tensor, int] = field(default_factory=dict)
    """Tensors that must not be sent along a mesh dim, so the search leaves their nodes alone."""


@dataclass(frozen=True)
class Partition:
    """A graph divided over a mesh. `Chooser` describes `placements` and `annotations`."""

    request: Request
    pins: Mapping[Tensor, Pin]
    """Those of the request and those in the code, fitted to `segments`."""
    segments: SegmentLengths
    routed: Collection[Axis]
    """The axes along which data may send each row to a device."""
    annotations: Mapping[Tensor, tuple[str, ...]]
    conflicts: tuple[str, ...]
    contested: frozenset[int]
    """The mesh dims along which annotations pull different ways."""
    runs: Sequence[Sequence[Run]]
    """The nodes of each pass, each once. `forward` and `backward` add the reshards."""
    placements: Mapping[Tensor, Placement]
    deliveries: Mapping[Tensor, Delivery]
    """How each output is returned."""

    @property
    def forward(self) -> tuple[PartitionStep, ...]:
        return self._steps[0]

    @property
    def backward(self) -> tuple[PartitionStep, ...]:
        return self._steps[1]

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(note for each in self.pins.values() for note in each.notes))

    @functools.cached_property
    def _steps(self) -> list[tuple[PartitionStep, ...]]:
        request, late, outputs = self.request, set(self.request.gradients), self.deliveries.items()
        by_pass = [[d for t, d in outputs if (t in late) is is_late] for is_late in (False, True)]
        return with_reshards(self.runs, by_pass, self.placements, request.mesh, request.parameters)


def partition(request: Request) -> Partition:
    graph, mesh = request.graph, request.mesh
    # A user's schedule was written for the whole extents, so shards are scheduled automatically.
    plain = cast("list[Operator | External]", unscheduled(graph.nodes))
    operators = list(with_ranges_as_loops(plain))
    passes = _passes(request, operators)
    rules = {op: label(op) for ops in passes for op in ops if not isinstance(op, External)}
    edges, returned = axis_graph(rules.values()), set(graph.outputs) - {*request.gradients}
    segments = segments_of(expanded(rules), edges, returned)
    pins = fitted_pins({**request.pins, **_pins_in_code(operators, mesh)}, segments, mesh)
    routed = routed_axes(expanded(rules), edges)
    passes = [
        [with_routed_loops(with_segmented_loops(op, segments), routed) for op in ops]
        for ops in passes
    ]
    rules = {
        op: rules.get(op) or label(op)
        for ops in passes
        for op in ops
        if not isinstance(op, External)
    }
    # The globs over modules' results yield to the others, so they are left to `search/revision.py`.
    marked = {op.result for op in operators if isinstance(op, Annotate) and op.glob}
    proposed, contested = propose(edges, {t: pins[t] for t in pins if t not in marked}, mesh)
    conflicts, origins = _Conflicts(request), _origins(rules)
    for conflict in contested:
        conflicts.in_propagation(conflict, origins.get(conflict.tensor))

    nodes = [node for ops in passes for node in expanded(ops)]
    sources = _sources(graph.needed, nodes)
    live = dict.fromkeys(live_nodes(nodes, sources.values()))
    readers = Counter([*(tensor for node in live for tensor in node.inputs), *sources.values()])
    chooser, whole = Chooser(mesh, proposed, readers), Pin.replicated(mesh)

    def choose(ops: Iterable[Operator | External]) -> None:
        for op in ops:
            for tensor in op.results:
                chooser.place(tensor, whole.placement, whole.annotations)
            if isinstance(op, Annotate) and not op.glob:
                chooser.obey(op, pins[op.result])
            elif not isinstance(op, External):
                origin = origins.get(op.results[0], Origin("copy"))
                report = functools.partial(conflicts.in_rule, origin=origin)
                suggested = dict(chooser.suggest(rules[op], report))
                for node in filter(live.__contains__, expanded([op])):
                    chooser.choose(node, suggested)

    def delivered(output: Tensor) -> Delivery:
        return chooser.delivery(sources[output], pins.get(output))

    for tensor in graph.inputs:
        given = pins.get(tensor, whole)
        chooser.place(tensor, given.placement, given.annotations)
    choose(passes[0])
    for tangent, output in request.tangents.items():
        chooser.place(tangent, delivered(output).placement, delivered(output).annotations)
    choose(passes[1])
    free = [tensor for tensor in graph.inputs if tensor not in pins]
    chooser.narrow(list(live), list(map(delivered, graph.needed)), free)

    runs = [[Run(n, chooser.divisions[n]) for n in expanded(ops) if n in live] for ops in passes]
    reasons = (
        chooser.annotations,
        conflicts.messages,
        frozenset(conflicts.mesh_dims | chooser.contested),
    )
    deliveries = {tensor: delivered(tensor) for tensor in graph.needed}
    return Partition(
        request, pins, segments, routed, *reasons, runs, chooser.placements, deliveries
    )


def propose(
    edges: AxisGraph, pins: Mapping[Tensor, Pin], mesh: Mesh
) -> tuple[AxisCuts, list[Conflict]]:
    """Propagate the pins' cuts. Propagation stops at any axis that a pin leaves whole."""
    sources: AxisCuts = {}
    for tensor, each in pins.items():
        for dim, role in enumerate(each.placement):
            if isinstance(role, Shard) and role.is_chunked(tensor, mesh.shape[dim]):
                cut = Cut.chunks(tensor.shape[role.axis], mesh.shape[dim])
                sources[tensor, role.axis] = AnnotatedCut(dim, cut, each.annotations[dim])
    whole = [(t, axis) for t in pins for axis in range(len(t.shape)) if (t, axis) not in sources]
    return propagate(edges, sources, mesh, whole)


def _pins_in_code(operators: Iterable[Operator | External], mesh: Mesh) -> dict[Tensor, Pin]:
    pins = {}
    for node in operators:
        if isinstance(node, Annotate):
            shape, origin = shape_of(node.result), node.origins[0]
            name = f'"{node.glob}"' if node.glob else f"shard at {origin.location}"
            subject = f"the result for {name}" if node.glob else "the tensor"
            where = f"  shardings[{node.glob!r}]" if node.glob else origin.quoted
            pins[node.result] = pin(node.mesh_dims, shape, mesh, subject, name, where)
    return pins


def _passes(
    request: Request, operators: Sequence[Operator | External]
) -> list[list[Operator | External]]:
    """The live operators of the forward pass, and those of the backward pass."""
    late, early, gradients = set(request.tangents), [], set(request.gradients)
    for operator in operators:
        if late.isdisjoint(operator.inputs):
            early.append(operator)
        else:
            late.update(operator.results)
    forward = live_nodes(early, [t for t in request.graph.needed if t not in gradients])
    done = set(forward)
    return [forward, [op for op in live_nodes(operators, request.graph.needed) if op not in done]]


def _sources(outputs: Iterable[Tensor], nodes: list[Compute | External]) -> dict[Tensor, Tensor]:
    """Look through the copy that a front end makes of each output, so that it needs no reshard."""
    originals: dict[Tensor, Tensor] = {}
    for node in nodes:
        if type(node) is Map and isinstance(read := node.body, Read):
            is_copy = read.tensor.shape == node.result.shape and read.at == point_of(node.axes)
            if is_copy:
                originals[node.result] = originals.get(read.tensor, read.tensor)
    return {output: originals.get(output, output) for output in outputs}


def _origins(operators: Iterable[Operator]) -> dict[Tensor, Origin]:
    """The user's operation behind each tensor. A front end's copy takes that of its operand."""
    origins: dict[Tensor, Origin] = {}
    for operator in operators:
        own = (o for part in (operator, *expanded([operator])) for o in part.origins if o.operation)
        inherited = (origins[tensor] for tensor in operator.inputs if tensor in origins)
        if origin := next(own, None) or next(inherited, None):
            origins.update(dict.fromkeys(operator.results, origin))
    return origins


class _Conflicts:
    """Describes annotations that pull different ways. Under `strict`, the first is an error."""

    def __init__(self, request: Request) -> None:
        self._request, self._dims, self._counts = request, request.mesh.names, Counter[str]()
        self.mesh_dims = set[int]()

    @property
    def messages(self) -> tuple[str, ...]:
        return tuple(m if n == 1 else f"{m}  ({n} times)" for m, n in self._counts.items())

    def in_propagation(self, conflict: Conflict, origin: Origin | None) -> None:
        unnamed = f"the result of {origin.operation}" if origin else "an unnamed tensor"
        subject = self._request.names.get(conflict.tensor) or unnamed
        dims = [f'"{self._dims[s.mesh_dim]}" (from {s.annotation})' for s in conflict.sources]
        if conflict.kind == "tie":
            text = f"{' and '.join(dims)} have equal claims to axis {conflict.axes[0]}"
        else:
            text = " and ".join(f"{dim} reaches axis {k}" for dim, k in zip(dims, conflict.axes))
        self.mesh_dims.update(source.mesh_dim for source in conflict.sources)
        self._add(conflict.kind, f"{text} of {subject}", origin)

    def in_rule(self, conflict: RuleConflict, origin: Origin) -> None:
        dims = " and ".join(f'"{self._dims[dim]}"' for dim in conflict.mesh_dims)
        if conflict.kind in ("axis_conflict", "mesh_dim_conflict"):
            self.mesh_dims.update(conflict.mesh_dims)
        if conflict.kind == "axis_conflict":
            self._add(conflict.kind, f"{dims} cut the same axis of {origin.operation}", origin)
        elif conflict.kind == "mesh_dim_conflict":
            self._add(conflict.kind, f"{dims} cuts two axes of {origin.operation}", origin)

    def _add(self, kind: str, text: str, origin: Origin | None) -> None:
        where = f"\n{origin.quoted}" if origin and origin.file else ""
        message = f"{kind}: {text}.{where}"
        if self._request.strict:
            raise ShardingError(
                f"{message}\nAnnotate that tensor with axloom.shard, or drop one annotation. "
                'Without the option "strict", what communicates least is chosen.'
            )
        self._counts[message] += 1
