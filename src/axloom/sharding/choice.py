"""Choose how each mesh dim divides each node.

Going forward, an operator's rule suggests a loop to cut. Where the operands' shards agree they are
simply kept, and where they do not, the division that communicates least wins. Going back, work
that every device would repeat is narrowed to the shard that all its readers want.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Map, Origin
from axloom.ir.index import hint
from axloom.sharding.annotations import Pin
from axloom.sharding.division import (
    UNDIVIDED,
    Division,
    are_compatible,
    by_operand,
    by_result,
    carrying,
    operand_placement,
    result_placement,
)
from axloom.sharding.holdings import Holdings
from axloom.sharding.placement import (
    PARTIAL,
    REPLICATED,
    Placement,
    Role,
    Shard,
    is_chunked,
    is_possible,
    with_role,
)
from axloom.sharding.reshards import ALL_REDUCE, Reshard, cheapest_route

Divisions: TypeAlias = tuple[Division, ...]
"""One for each mesh dim."""
Wanted: TypeAlias = tuple[Placement, tuple[str, ...]]
"""A placement, and the annotation behind each of its roles."""


class Chooser:
    def __init__(self, holdings: Holdings, readers: Mapping[Tensor, int]) -> None:
        self.divisions: dict[Compute, Divisions] = {}
        self.summed_at: dict[tuple[Tensor, int], tuple[Origin, ...]] = {}
        """For a partial tensor and its mesh dim, the operations that left the sum unfinished."""
        self._holdings, self._mesh, self._readers = holdings, holdings.mesh, readers
        self._dims = range(len(self._mesh.shape))
        self._pinned: set[Compute] = set()

    def choose(self, node: Compute, suggested: Mapping[int, Division]) -> None:
        options = [self._options(node, dim, suggested.get(dim)) for dim in self._dims]
        chosen = tuple(each[0] for each in options)
        if any(len(each) > 1 for each in options) or not are_compatible(node, chosen):
            # A mesh dim that could go on for free is given up only to make room for another.
            possible = self._possible(node, options) or self._possible(
                node, [[*each, UNDIVIDED] for each in options]
            )
            chosen = min(possible, key=lambda divisions: self._cost(node, divisions))
        self._record(node, chosen)

    def obey(self, node: Compute, pin: Pin) -> None:
        """For a copy, which can have any placement."""
        divisions = [by_result(node, r) if isinstance(r, Shard) else None for r in pin.placement]
        self._pinned.add(node)
        self._record(
            node,
            tuple(d.because(why) if d else UNDIVIDED for d, why in zip(divisions, pin.annotations)),
        )

    def narrow(
        self,
        nodes: Sequence[Compute | External],
        outputs: Iterable[tuple[Tensor, Wanted]],
        free_inputs: Iterable[Tensor],
    ) -> None:
        """This never adds communication: a shard is at most as dear to get as a replica."""
        wanted: dict[Tensor, list[Wanted]] = defaultdict(list)
        for tensor, want in outputs:
            wanted[tensor].append(want)
        for node in reversed(nodes):
            divisions = (UNDIVIDED,) * len(self._dims)
            if isinstance(node, Compute):
                if node not in self._pinned:
                    self._narrow(node, [want for t in node.results for want in wanted[t]])
                divisions = self.divisions[node]
            annotations = tuple(division.annotation for division in divisions)
            for tensor in node.inputs:
                wanted[tensor].append((operand_placement(divisions, tensor), annotations))
        for tensor in free_inputs:
            placement, why = self._holdings.wanted_as_held(tensor)
            for dim, devices in enumerate(self._mesh.shape):
                shard = _common_shard(wanted[tensor], dim)
                if shard and is_chunked(shard, tensor, devices):
                    placement = with_role(placement, dim, shard)
                    why = (*why[:dim], wanted[tensor][0][1][dim], *why[dim + 1 :])
            self._holdings.place(tensor, placement, why)

    def _narrow(self, node: Compute, wanted: Sequence[Wanted]) -> None:
        divisions = self.divisions[node]
        for dim in self._dims:
            shard = _common_shard(wanted, dim) if divisions[dim] is UNDIVIDED else None
            if shard and (division := by_result(node, shard)):
                narrower = (*divisions[:dim], division.because(wanted[0][1][dim]))
                if are_compatible(node, narrower + divisions[dim + 1 :]):
                    divisions = narrower + divisions[dim + 1 :]
        if divisions is not self.divisions[node]:
            self._place_results(node, divisions)

    def _options(self, node: Compute, dim: int, suggested: Division | None) -> list[Division]:
        """The better ones first, as the first of equal costs wins."""
        roles = {tensor: self._holdings.placements[tensor][dim] for tensor in node.inputs}
        shards = {tensor: role for tensor, role in roles.items() if isinstance(role, Shard)}
        if not shards:
            # A map is cheap to repeat, so it is cut only if `narrow` finds that this is free.
            fallback = None if isinstance(node, Map) else suggested
            return [self._carrying(node, roles, dim) or fallback or UNDIVIDED]
        options = [suggested] if suggested else []
        for tensor, shard in shards.items():
            if division := by_operand(node, tensor, shard):
                division = division.because(self._holdings.annotations[tensor][dim])
                if all(division.role_of(other) == held for other, held in shards.items()):
                    return [division]
                options.append(division)
        return [*options, UNDIVIDED]

    def _carrying(self, node: Compute, roles: Mapping[Tensor, Role], dim: int) -> Division | None:
        """A sum stays unfinished while that makes its reduction neither larger nor repeated."""
        partials = [t for t, role in roles.items() if role is PARTIAL and self._readers[t] == 1]
        if not partials or _size(node.results) > _size(partials):
            return None
        division = carrying(node, partials)
        return division and division.because(self._holdings.annotations[partials[0]][dim])

    def _possible(self, node: Compute, options: Sequence[Sequence[Division]]) -> list[Divisions]:
        return [each for each in itertools.product(*options) if are_compatible(node, each)]

    def _cost(self, node: Compute, divisions: Divisions) -> float:
        holdings, made = self._holdings, result_placement(divisions)
        cost = sum(holdings.cost(t, operand_placement(divisions, t)) for t in node.inputs)
        for result in node.results:
            finished = tuple(REPLICATED if role is PARTIAL else role for role in made)
            for dim, division in enumerate(divisions):
                proposed = holdings.proposed_shard(result, dim)
                if proposed and is_possible(with_role(finished, dim, proposed)):
                    finished = with_role(finished, dim, proposed)
                if division.folds:
                    cost += Reshard(ALL_REDUCE, result, dim, made, made).cost(self._mesh)
            cost += cheapest_route(result, [made], finished, self._mesh)[0]
        return cost

    def _record(self, node: Compute, divisions: Divisions) -> None:
        for tensor in node.inputs:
            self._holdings.fetch(tensor, operand_placement(divisions, tensor))
        self._place_results(node, divisions)
        for dim, division in enumerate(divisions):
            if division.result is PARTIAL:
                earlier = (o for t in division.summands for o in self.summed_at.get((t, dim), ()))
                origins = tuple(dict.fromkeys(earlier)) or node.origins
                self.summed_at.update({(result, dim): origins for result in node.results})

    def _place_results(self, node: Compute, divisions: Divisions) -> None:
        self.divisions[node] = divisions
        annotations = tuple(division.annotation for division in divisions)
        for result in node.results:
            self._holdings.place(result, result_placement(divisions), annotations)


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(hint(tensor.size) for tensor in tensors)


def _common_shard(wanted: Sequence[Wanted], dim: int) -> Shard | None:
    roles = {placement[dim] for placement, _ in wanted}
    role = roles.pop() if len(roles) == 1 else None
    return role if isinstance(role, Shard) else None
