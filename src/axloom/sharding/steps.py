"""The order of a partition's steps: its nodes, and the reshards between them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom import costs
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Map, Origin
from axloom.sharding.choice import Delivery
from axloom.sharding.division import Divisions
from axloom.sharding.halos import joint_halos
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    REDUCE_SCATTER,
    SLICE,
    Placement,
    Reshard,
    Shard,
    cheapest_route,
)


@dataclass(frozen=True)
class Run:
    node: Compute | External
    divisions: Divisions


@dataclass(frozen=True)
class Move:
    reshard: Reshard
    reader: Compute | External | None
    """The first node that needs the resharded tensor, or None if only an output does."""

    @property
    def lane(self) -> tuple[int, str]:
        """Adjacent moves in one lane travel as one collective."""
        return self.reshard.mesh_dim, self.reshard.kind

    @property
    def origin(self) -> Origin | None:
        return self.reader.origins[0] if self.reader and self.reader.origins else None


PartitionStep: TypeAlias = Run | Move


def with_reshards(
    passes: Sequence[Sequence[Run]],
    outputs: Sequence[Sequence[Delivery]],
    placements: Mapping[Tensor, Placement],
    mesh: Mesh,
    parameters: Collection[Tensor] = (),
) -> list[tuple[PartitionStep, ...]]:
    """The steps of each pass. Each reshard is made once, but a parameter is gathered in each pass.

    Only constant sizes decide the order, so that ranks with other lengths find the same one.
    """
    needs = [need for runs in passes for run in runs for need in _needs(run)]
    needs += [(output.source, output.placement) for each in outputs for output in each]
    needs[:0] = joint_halos(needs)
    # Copies with fewer shards are planned first, since the others are then free slices of them.
    needs.sort(key=lambda need: sum(isinstance(role, Shard) for role in need[1]))
    copies: dict[Tensor, list[Placement]] = {}
    pending: dict[tuple[Tensor, Placement], Reshard] = {}
    for tensor, goal in needs:
        held = copies.setdefault(tensor, [placements[tensor]])
        for step in cheapest_route(tensor, held, goal, mesh)[1]:
            if step.after not in held:
                held.append(step.after)
                pending[tensor, step.after] = step

    def fetch(tensor: Tensor, placement: Placement) -> list[Reshard]:
        last = pending.pop((tensor, placement), None)
        return [*fetch(tensor, last.before), last] if last else []

    def steps(runs: Sequence[Run], delivered: Sequence[Delivery]) -> Iterator[PartitionStep]:
        for run in runs:
            for need in _needs(run):
                yield from (Move(each, run.node) for each in fetch(*need))
            yield run
        for each in delivered:
            yield from (Move(reshard, None) for reshard in fetch(each.source, each.placement))

    forward, backward = (list(steps(*pair)) for pair in zip(passes, outputs))
    backward = list(_gathering_again(forward, backward, parameters))
    return [
        tuple(_prefetching(list(_delivering_early(_reducing_early(each))), parameters))
        for each in (forward, backward)
    ]


def from_parameters(
    nodes: Iterable[Compute | External], parameters: Iterable[Tensor]
) -> set[Tensor]:
    """The parameters, their views and their casts. Gathered copies of these are never saved."""
    found = set(parameters)
    for node in nodes:
        if isinstance(node, Map) and node.inputs and found.issuperset(node.inputs):
            found.add(node.result)
    return found


def _gathering_again(
    forward: Sequence[PartitionStep],
    backward: Sequence[PartitionStep],
    parameters: Iterable[Tensor],
) -> Iterator[PartitionStep]:
    """`backward`, with the forward steps repeated that it would need a gathered parameter from."""
    weights = from_parameters((s.node for s in forward if isinstance(s, Run)), parameters)
    repeatable: dict[tuple[Tensor, Placement], PartitionStep] = {}
    for step in forward:
        gathers = isinstance(step, Move) and step.reshard.kind == ALL_GATHER
        if gathers or any(need in repeatable for need in _needs(step)):
            repeatable.update((made, step) for made in _makes(step) if made[0] in weights)

    def with_operands(step: PartitionStep) -> Iterator[PartitionStep]:
        for need in _needs(step):
            if earlier := repeatable.pop(need, None):
                yield from with_operands(earlier)
        yield step

    return (each for step in backward for each in with_operands(step))


def _reducing_early(steps: Sequence[PartitionStep]) -> list[PartitionStep]:
    """A large reduction starts as soon as its terms exist, so that other work can overlap it."""
    made_at: dict[tuple[Tensor, Placement], int] = {}
    places = []
    for position, step in enumerate(steps):
        place = position
        if isinstance(step, Move) and step.reader and _is_large_reduction(step.reshard):
            place = made_at.get(_needs(step)[0], position)
        made_at.update(dict.fromkeys(_makes(step), place))
        places.append((place, position))
    return [steps[position] for _, position in sorted(places)]


def _delivering_early(steps: Sequence[PartitionStep]) -> Iterator[PartitionStep]:
    """Outputs, such as gradients, are resharded as soon as they fill a bucket."""
    routes: dict[Tensor, list[Move]] = {}
    body = []
    for step in steps:
        if isinstance(step, Move) and step.reader is None:
            routes.setdefault(step.reshard.tensor, []).append(step)
        else:
            body.append(step)
    ready_at = {tensor: k for k, step in enumerate(body) for tensor, _ in _makes(step)}

    def in_lanes(tensors: Iterable[Tensor]) -> list[Move]:
        ranked = [pair for tensor in tensors for pair in enumerate(routes.pop(tensor))]
        return [move for _, move in sorted(ranked, key=lambda pair: (pair[0], pair[1].lane))]

    bucket: list[Tensor] = []
    size = 0
    for position, step in enumerate(body):
        yield step
        for tensor, _ in _makes(step):
            if ready_at[tensor] == position and tensor in routes and isinstance(tensor.size, int):
                bucket.append(tensor)
                size += sum(m.reshard.bytes for m in routes[tensor] if m.reshard.kind != SLICE)
        if size >= costs.BUCKET_BYTES:
            yield from in_lanes(bucket)
            bucket, size = [], 0
    yield from in_lanes(list(routes))


def _prefetching(
    steps: Sequence[PartitionStep], parameters: Collection[Tensor]
) -> list[PartitionStep]:
    """Parameters are gathered in buckets. Each starts where the one before it is first needed."""
    moved: set[Tensor] = set()
    firsts: list[int] = []
    places, size = [], 0
    for position, step in enumerate(steps):
        place = position, len(steps)
        if isinstance(step, Move) and (tensor := step.reshard.tensor) not in moved:
            moved.add(tensor)
            if tensor in parameters and step.reshard.kind == ALL_GATHER:
                if not firsts or size + step.reshard.bytes > costs.BUCKET_BYTES:
                    firsts.append(position)
                    size = 0
                size += step.reshard.bytes
                place = firsts[max(len(firsts) - 2, 0)], len(firsts)
        places.append((place, position))
    return [steps[position] for _, position in sorted(places)]


def _is_large_reduction(reshard: Reshard) -> bool:
    is_small = isinstance(reshard.tensor.size, int) and reshard.bytes < costs.LONE_MESSAGE_BYTES
    return reshard.kind in (ALL_REDUCE, REDUCE_SCATTER) and not is_small


def _needs(step: PartitionStep) -> list[tuple[Tensor, Placement]]:
    if isinstance(step, Move):
        return [(step.reshard.tensor, step.reshard.before)]
    return step.divisions.needs(step.node)


def _makes(step: PartitionStep) -> list[tuple[Tensor, Placement]]:
    if isinstance(step, Move):
        return [(step.reshard.tensor, step.reshard.after)]
    return [(tensor, step.divisions.result) for tensor in step.node.results]
