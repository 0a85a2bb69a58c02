"""From one placement of a tensor to another, a mesh dim at a time, and what that costs."""

from __future__ import annotations

from dataclasses import dataclass

from axloom.ir.expr import Tensor
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import (
    PARTIAL,
    REPLICATED,
    Placement,
    Role,
    Shard,
    is_possible,
    local_bytes,
    with_role,
)

SLICE, REDUCE_SCATTER, ALL_REDUCE = "slice", "reduce_scatter", "all_reduce"
ALL_TO_ALL, ALL_GATHER = "all_to_all", "all_gather"
_SHRINKING_FIRST = (SLICE, REDUCE_SCATTER, ALL_REDUCE, ALL_TO_ALL, ALL_GATHER)

LATENCY_BYTES = 4096
"""Added to each collective, so that of two ways with about equal bytes the shorter wins."""


@dataclass(frozen=True)
class Reshard:
    kind: str
    tensor: Tensor
    mesh_dim: int
    before: Placement
    after: Placement

    @property
    def bytes(self) -> int:
        """The larger of what a device has before and after."""
        return max(local_bytes(self.tensor, placement) for placement in (self.before, self.after))

    def cost(self, mesh: Mesh) -> float:
        """The bytes that a device sends, by the ring algorithms."""
        if self.kind == SLICE:
            return 0
        devices = mesh.shape[self.mesh_dim]
        passes = 2 if self.kind == ALL_REDUCE else 1
        return LATENCY_BYTES + passes * self.bytes * (devices - 1) / devices


def route(tensor: Tensor, start: Placement, goal: Placement) -> list[Reshard] | None:
    """None if `goal` is partial where `start` is not."""
    if any(wanted is PARTIAL and held is not PARTIAL for held, wanted in zip(start, goal)):
        return None
    steps: list[Reshard] = []
    while start != goal:
        moves = [
            Reshard(kind, tensor, dim, start, with_role(start, dim, role))
            for dim, (held, wanted) in enumerate(zip(start, goal))
            if held != wanted
            for role in (wanted, REPLICATED)
            if (kind := _kind(held, role)) and is_possible(with_role(start, dim, role))
        ]
        # A detour by way of a replica is taken only when nothing leads straight on.
        steps.append(
            min(
                moves,
                key=lambda move: (
                    move.after[move.mesh_dim] != goal[move.mesh_dim],
                    _SHRINKING_FIRST.index(move.kind),
                ),
            )
        )
        start = steps[-1].after
    return steps


def _kind(held: Role, wanted: Role) -> str | None:
    if not isinstance(wanted, Shard):
        return None if held is REPLICATED else ALL_REDUCE if held is PARTIAL else ALL_GATHER
    if isinstance(held, Shard):
        return ALL_TO_ALL if held.axis != wanted.axis else None
    return REDUCE_SCATTER if held is PARTIAL else SLICE


def cheapest_route(
    tensor: Tensor, held: list[Placement], goal: Placement, mesh: Mesh
) -> tuple[float, list[Reshard]]:
    """From whichever of the placements in which `tensor` is already `held`."""
    if goal in held:
        return 0, []
    routes = (steps for start in held if (steps := route(tensor, start, goal)) is not None)
    costed = ((sum(step.cost(mesh) for step in steps), steps) for steps in routes)
    return min(costed, key=lambda pair: pair[0])
