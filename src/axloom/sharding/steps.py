"""The order of a partition's steps: its nodes, and the reshards between them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Origin
from axloom.sharding.choice import Delivery
from axloom.sharding.division import Divisions
from axloom.sharding.halos import joint_halos
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import Placement, Reshard, Shard, cheapest_route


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
    def origin(self) -> Origin | None:
        return self.reader.origins[0] if self.reader and self.reader.origins else None


PartitionStep: TypeAlias = Run | Move


def with_reshards(
    passes: Sequence[Sequence[Run]],
    outputs: Sequence[Sequence[Delivery]],
    placements: Mapping[Tensor, Placement],
    mesh: Mesh,
) -> list[tuple[PartitionStep, ...]]:
    """The steps of each pass. Each reshard is made once, just before its first use."""
    needs = [
        (t, run.divisions.operand(t)) for runs in passes for run in runs for t in run.node.inputs
    ]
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
            for t in run.node.inputs:
                yield from (Move(each, run.node) for each in fetch(t, run.divisions.operand(t)))
            yield run
        # The outputs' reshards are grouped by kind, so that the transport can overlap them.
        ranked = [pair for d in delivered for pair in enumerate(fetch(d.source, d.placement))]
        ranked.sort(key=lambda pair: (pair[0], pair[1].mesh_dim, pair[1].kind))
        yield from (Move(reshard, None) for _, reshard in ranked)

    return [tuple(steps(*pair)) for pair in zip(passes, outputs)]
