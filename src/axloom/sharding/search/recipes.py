"""Turn a plan that the search found into the few globs that reproduce it.

Each recipe is tried before it is offered. The shortest has a glob for each connected region of
cuts, and leaves the rest to propagation. Where the search chose what no glob can say, such as the
place of a reduce-scatter, the recipe leaves the rest to the search again.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from axloom import costs
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.graph import Annotate
from axloom.sharding.annotations import AUTO, Goal, MeshDims, Pin, pin_by_name
from axloom.sharding.partition import Partition, Request
from axloom.sharding.placement import ALL_GATHER, SLICE, Shard, shape_of
from axloom.sharding.prediction import Prediction, predict
from axloom.sharding.search.revision import planned
from axloom.sharding.spmd_rules import DisjointSets
from axloom.sharding.steps import Move

Recipe: TypeAlias = dict[str, Any]
"""Keyword arguments of `plan` and `parallelize`."""
_Globs: TypeAlias = dict[str, MeshDims]
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass(frozen=True)
class Recipes:
    exact: Recipe | None = None
    """None if nothing but the same call gives the plan."""
    by_hand: Recipe | None = None
    """If the exact one needs the search: one that does not, and that fits."""
    slowdown: float = 0
    """Of `by_hand`, as a part of the plan's time."""


def recipes_for(found: Partition, predicted: Prediction) -> Recipes:
    request, mesh = found.request, found.request.mesh
    nodes = (run.node for run in found.runs[0])
    marks = {n.glob: n.mesh_dims for n in nodes if isinstance(n, Annotate) and n.glob}

    def tried(tensors: Iterable[Tensor], fsdp: int | None, goal: Goal) -> tuple[Recipe, Partition]:
        globs = _globs(tensors, _mesh_dims(found, fsdp), request.names)
        rest = {"*": AUTO} if goal.is_automatic else {}
        more = {"fsdp": None if fsdp is None else mesh.names[fsdp], "memory": goal.memory}
        recipe = {"shardings": {**globs, **marks, **rest}} | {k: v for k, v in more.items() if v}
        return recipe, _planned(replace(request, fsdp=fsdp, goal=goal), globs)

    def slowdown(made: Partition) -> float:
        its = predict(made)
        fits = its.memory <= (request.goal.memory or math.inf)
        return (its.seconds - predicted.seconds) / (predicted.seconds or 1) if fits else math.inf

    fsdp, outline = _gathering_dim(found), _outline(found)
    few = _leaders(found, _cut_inputs(found, fsdp))
    recipe, made = tried(few, fsdp, Goal())
    lost, named = slowdown(made), (t for t in request.graph.inputs if t in request.names)
    misplaced = [t for t in named if made.placements[t] != found.placements[t]]
    if 0 < len(misplaced) <= len(few) + 2:
        recipe, made = tried([*few, *misplaced], fsdp, Goal())
        lost = slowdown(made)
    if lost < 0.01 and _outline(made) == outline:
        return Recipes(recipe)
    near = Recipes(None, recipe, lost) if lost < costs.NEAR_SLOWDOWN else Recipes()
    cut, goal = _cut_inputs(found, None), replace(request.goal, must_fit=False)
    least = costs.LIGHT_INPUT_SHARE * max(map(example_bytes, cut), default=0)
    heavy = [t for t in cut if example_bytes(t) >= least or t not in request.parameters]
    asked = (t for t in request.graph.inputs if t in request.pins and request.pins[t].is_open)
    recipe, made = tried([*asked, *heavy], None, goal)
    if _outline(made) == outline and slowdown(made) < 0.01:
        return replace(near, exact=recipe)
    return near


def _planned(request: Request, globs: _Globs) -> Partition:
    """As a front end plans: by hand, the forward pass alone decides where the parameters go."""
    graph, pins = request.graph, {t: pin for t, pin in request.pins.items() if not pin.is_open}
    for tensor in (t for t in graph.inputs if t in request.names and t not in pins):
        if pin := pin_by_name(globs, [request.names[tensor]], shape_of(tensor), request.mesh):
            pins.update(dict.fromkeys((tensor, *request.parameters.get(tensor, ())), pin))
    named = (t for t in request.parameters if t in pins and request.fsdp is not None)
    exempt = frozenset(t for t in named if isinstance(pins[t].placement[request.fsdp or 0], Shard))
    request = replace(request, pins=pins, exempt=exempt, strict=False)
    if request.gradients and not request.goal.is_automatic:
        forward = replace(graph, outputs=graph.outputs[: -len(request.gradients)])
        parameters = dict.fromkeys(request.parameters, ())
        first = planned(replace(request, graph=forward, gradients=(), parameters=parameters))
        for tensor, outputs in request.parameters.items():
            pin = Pin(first.placements[tensor], first.annotations[tensor])
            pins.update(dict.fromkeys((tensor, *outputs), pin))
    return planned(request)


def _outline(partition: Partition) -> Hashable:
    """What a user can see of a plan: where its inputs and outputs lie, and its collectives."""
    request = partition.request
    moves = (s.reshard for s in (*partition.forward, *partition.backward) if isinstance(s, Move))
    return (
        tuple(partition.placements[t] for t in request.graph.inputs if t in request.names),
        tuple(delivery.placement for delivery in partition.deliveries.values()),
        frozenset(Counter((m.kind, m.mesh_dim, m.bytes) for m in moves if m.kind != SLICE).items()),
    )


def _gathering_dim(found: Partition) -> int | None:
    """The mesh dim along which the most parameters are gathered, as under FSDP."""
    moves = (step.reshard for step in found.forward if isinstance(step, Move))
    gathers = (m for m in moves if m.kind == ALL_GATHER and m.tensor in found.request.parameters)
    dims = Counter(move.mesh_dim for move in gathers)
    return max(dims, key=dims.__getitem__, default=None)


def _shards(found: Partition, tensor: Tensor, fsdp: int | None) -> dict[int, Shard]:
    """By mesh dim, without the cut that FSDP makes."""
    left_out = fsdp if tensor in found.request.parameters else None
    roles = enumerate(found.placements[tensor])
    return {dim: role for dim, role in roles if isinstance(role, Shard) and dim != left_out}


def _mesh_dims(found: Partition, fsdp: int | None) -> dict[Tensor, MeshDims]:
    request, dims = found.request, {}
    for tensor in (t for t in request.graph.inputs if t in request.names):
        names = {s.axis: request.mesh.names[d] for d, s in _shards(found, tensor, fsdp).items()}
        dims[tensor] = tuple(map(names.get, range(len(tensor.shape))))
    return dims


def _cut_inputs(found: Partition, fsdp: int | None) -> dict[Tensor, Collection[int]]:
    """Each with the mesh dims that cut it."""
    named = (t for t in found.request.graph.inputs if t in found.request.names)
    return {t: dims for t in named if (dims := _shards(found, t, fsdp))}


def _leaders(found: Partition, cut: Mapping[Tensor, Collection[int]]) -> list[Tensor]:
    """The first input of each region in which a cut passes from node to node unchanged."""
    regions = DisjointSets()
    for run, (dim, _) in itertools.product(found.runs[0], enumerate(found.request.mesh.shape)):
        division = run.divisions[dim]
        kept = [t for t in run.node.inputs if division.role_of(t) == found.placements[t][dim]]
        for tensor in (*kept, *run.node.results):
            if isinstance(found.placements[tensor][dim], Shard):
                regions.join((tensor, dim), (run.node, dim))
    leaders, reached = [], set[int]()
    # An argument that is cut says more than the table of positions that follows it.
    for tensor in sorted(cut, key=lambda t: (len(t.shape) < 2, t in found.request.parameters)):
        if new := {regions.number((tensor, dim)) for dim in cut[tensor]} - reached:
            leaders.append(tensor)
            reached |= new
    return leaders


def _globs(
    tensors: Iterable[Tensor], dims: Mapping[Tensor, MeshDims], names: Mapping[Tensor, str]
) -> _Globs:
    """For each tensor, the shortest glob that matches none that is cut in another way."""
    globs: _Globs = {}
    by_end: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in dims:
        by_end[names[tensor].rpartition(".")[2]].append(tensor)
    covered = set[Tensor]()
    for tensor in (t for t in tensors if t not in covered):
        name, parts = names[tensor], _NUMBER.sub("*", names[tensor]).split(".")
        ends = (".".join(["*", *parts[-count:]]) for count in range(2, len(parts)))
        globs[name] = dims[tensor]
        for glob in (*ends, ".".join(parts)):
            matches = [t for t in by_end[parts[-1]] if fnmatchcase(names[t], glob)]
            if len(matches) > 1 and all(dims[t] == dims[tensor] for t in matches):
                globs[glob] = globs.pop(name)
                covered.update(matches)
                break
    return globs
