"""Put the reshards between the nodes: each once, just before its first use."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Origin
from axloom.sharding.division import UNDIVIDED, Division, operand_placement
from axloom.sharding.mesh import Mesh
from axloom.sharding.outputs import Delivery
from axloom.sharding.placement import Placement, Shard
from axloom.sharding.reshards import Reshard, cheapest_route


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


Step: TypeAlias = Run | Move


def ordered_steps(
    passes: Sequence[Sequence[Compute | External]],
    outputs: Sequence[Sequence[Delivery]],
    divisions: Mapping[Compute, tuple[Division, ...]],
    placements: Mapping[Tensor, Placement],
    mesh: Mesh,
) -> list[tuple[Step, ...]]:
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

    def steps(runs: Sequence[Run], delivered: Sequence[Delivery]) -> Iterator[Step]:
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
