"""Where each tensor is, while the partitioner goes through a graph, and where it is proposed."""

from __future__ import annotations

from collections.abc import Mapping

from axloom.ir.expr import Tensor
from axloom.sharding.groups import Axis
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import (
    REPLICATED,
    Cut,
    Placement,
    Shard,
    is_possible,
    shape_of,
    with_role,
)
from axloom.sharding.propagation import Source
from axloom.sharding.reshards import cheapest_route


class Holdings:
    def __init__(self, mesh: Mesh, arrivals: Mapping[Axis, Source]) -> None:
        self.mesh = mesh
        self.placements: dict[Tensor, Placement] = {}
        """As each is computed."""
        self.annotations: dict[Tensor, tuple[str, ...]] = {}
        """For each mesh dim, the one that its role goes back to."""
        self._copies: dict[Tensor, list[Placement]] = {}
        self._proposals: dict[tuple[Tensor, int], tuple[Shard, str]] = {}
        for (tensor, axis), source in arrivals.items():
            extent = shape_of(tensor)[axis]
            if (block := source.share * extent).denominator == 1:
                shard = Shard(axis, Cut(extent, int(block)))
                self._proposals[tensor, source.mesh_dim] = shard, source.annotation

    def place(self, tensor: Tensor, placement: Placement, annotations: tuple[str, ...]) -> None:
        self.placements[tensor], self.annotations[tensor] = placement, annotations
        self._copies[tensor] = [placement]

    def replicate(self, tensor: Tensor) -> None:
        dims = len(self.mesh.shape)
        self.place(tensor, (REPLICATED,) * dims, ("",) * dims)

    def narrow(self, tensor: Tensor, dim: int, shard: Shard, annotation: str) -> None:
        """Hold only `shard` of an input that was replicated along `dim`."""
        held, why = self.placements[tensor], self.annotations[tensor]
        if held[dim] is REPLICATED and is_possible(narrower := with_role(held, dim, shard)):
            self.place(tensor, narrower, (*why[:dim], annotation, *why[dim + 1 :]))

    def cost(self, tensor: Tensor, placement: Placement) -> float:
        """Of having it so as well. What earlier nodes have fetched is not paid for again."""
        return cheapest_route(tensor, self._copies[tensor], placement, self.mesh)[0]

    def fetch(self, tensor: Tensor, placement: Placement) -> None:
        _, steps = cheapest_route(tensor, self._copies[tensor], placement, self.mesh)
        self._copies[tensor] += [step.after for step in steps]

    def proposed_shard(self, tensor: Tensor, dim: int) -> Shard | None:
        return self.proposal(tensor, dim)[0]

    def proposal(self, tensor: Tensor, dim: int) -> tuple[Shard | None, str]:
        """With the annotation that it goes back to."""
        return self._proposals.get((tensor, dim), (None, ""))

    def expectation(self, tensor: Tensor, dim: int) -> tuple[Shard | None, str]:
        """The shard that is held, or else the one that is proposed."""
        role = self.placements[tensor][dim]
        if isinstance(role, Shard):
            return role, self.annotations[tensor][dim]
        return self.proposal(tensor, dim)
