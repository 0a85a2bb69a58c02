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
from axloom.ir.graph import Annotate, Compute, External, Map, Origin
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
from axloom.sharding.outputs import Delivery
from axloom.sharding.placement import (
    PARTIAL,
    REPLICATED,
    Role,
    Shard,
    is_chunked,
    is_possible,
    with_role,
)
from axloom.sharding.reshards import ALL_REDUCE, Reshard, cheapest_route

Divisions: TypeAlias = tuple[Division, ...]
"""One for each mesh dim."""


class Chooser:
    def __init__(self, holdings: Holdings, readers: Mapping[Tensor, int]) -> None:
        self.divisions: dict[Compute, Divisions] = {}
        self.summed_at: dict[tuple[Tensor, int], tuple[Origin, ...]] = {}
        """For a partial tensor and its mesh dim, the operations that left the sum unfinished."""
        self._holdings, self._mesh, self._readers = holdings, holdings.mesh, readers
        self._dims = range(len(self._mesh.shape))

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
        self._record(
            node,
            tuple(d.because(why) if d else UNDIVIDED for d, why in zip(divisions, pin.annotations)),
        )

    def narrow(
        self,
        nodes: Sequence[Compute | External],
        outputs: Iterable[Delivery],
        free_inputs: Iterable[Tensor],
    ) -> None:
        """This never adds communication: a shard is at most as dear to get as a replica."""
        wants: dict[tuple[Tensor, int], dict[Role, str]] = defaultdict(dict)
        handed_over = set()
        for output in outputs:
            handed_over.add(output.source)
            for dim, role in enumerate(output.placement):
                # Unless it is pinned, an output that would be whole goes along with other readers.
                if output.is_pinned or role is not REPLICATED:
                    wants[output.source, dim][role] = output.annotations[dim]
        for node in reversed(nodes):
            divisions = (UNDIVIDED,) * len(self._dims)
            if isinstance(node, Compute):
                divisions = self._narrowed(node, wants, not handed_over.isdisjoint(node.results))
                self._place_results(node, divisions)
            for tensor, (dim, division) in itertools.product(node.inputs, enumerate(divisions)):
                wants[tensor, dim][division.role_of(tensor)] = division.annotation
        for tensor, dim in itertools.product(free_inputs, self._dims):
            shard, annotation = _only_shard(wants[tensor, dim])
            if shard and is_chunked(shard, tensor, self._mesh.shape[dim]):
                self._holdings.narrow(tensor, dim, shard, annotation)

    def _narrowed(
        self, node: Compute, wants: Mapping[tuple[Tensor, int], Mapping[Role, str]], is_output: bool
    ) -> Divisions:
        divisions = self.divisions[node]
        for dim in () if isinstance(node, Annotate) else self._dims:
            wanted = {role: why for t in node.results for role, why in wants[t, dim].items()}
            shard, annotation = _only_shard(wanted)
            if shard and is_output and not is_chunked(shard, node.result, self._mesh.shape[dim]):
                continue
            if shard and divisions[dim] is UNDIVIDED and (division := by_result(node, shard)):
                narrower = (*divisions[:dim], division.because(annotation), *divisions[dim + 1 :])
                divisions = narrower if are_compatible(node, narrower) else divisions
        return divisions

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


def _only_shard(wanted: Mapping[Role, str]) -> tuple[Shard | None, str]:
    """With the annotation behind it."""
    match list(wanted.items()):
        case [(Shard() as shard, annotation)]:
            return shard, annotation
    return None, ""
