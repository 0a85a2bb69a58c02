"""Choose how each mesh dim divides each node, greedily.

A forward sweep keeps the operands' shards where they agree. Where they do not, it takes the
division that communicates least. A backward sweep then narrows work that every device would repeat
to the shard that all its readers want, which is how a weight without an annotation comes to be cut.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.expr import Tensor
from axloom.ir.graph import Annotate, Compute, External, Map
from axloom.ir.index import Var, hint
from axloom.ops.experts import Grouped
from axloom.sharding import division, spmd_rules
from axloom.sharding.annotations import Pin
from axloom.sharding.axis_groups import AxisCuts
from axloom.sharding.cuts import Cut, is_in_blocks
from axloom.sharding.division import UNDIVIDED, Division, Divisions
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import (
    ALL_REDUCE,
    PARTIAL,
    REPLICATED,
    Placement,
    Reshard,
    Role,
    Shard,
    cheapest_route,
    route_of,
)
from axloom.sharding.segments import joined_shard

_AnnotatedShard: TypeAlias = tuple[Shard | None, str]
"""A shard, if there is one, and the user's annotation that led to it."""


@dataclass(frozen=True)
class Delivery:
    """The placement in which an output of the graph is returned."""

    source: Tensor
    """The tensor that the output is a copy of."""
    placement: Placement
    annotations: tuple[str, ...]
    is_pinned: bool


class Chooser:
    def __init__(self, mesh: Mesh, proposed: AxisCuts, readers: Mapping[Tensor, int]) -> None:
        self.divisions: dict[Compute | External, Divisions] = {}
        self.placements: dict[Tensor, Placement] = {}
        """The placement in which each tensor is given or computed."""
        self.annotations: dict[Tensor, tuple[str, ...]] = {}
        """For each tensor and mesh dim, the user's annotation that led to its role."""
        self.contested = set[int]()
        """The mesh dims along which two annotations' shards met, and one had to give way."""
        self._mesh, self._dims, self._readers = mesh, range(len(mesh.shape)), readers
        self._copies: dict[Tensor, list[Placement]] = {}
        """Every placement of a tensor that earlier nodes have paid for."""
        self._routes: dict[tuple[Tensor, int], tuple[Shard, str]] = {}
        """How the first grouped matmul with each tensor of groups has its rows routed."""
        self._proposals: dict[tuple[Tensor, int], _AnnotatedShard] = {}
        for (tensor, axis), source in proposed.items():
            if cut := source.cut.stretched(tensor.shape[axis]):
                self._proposals[tensor, source.mesh_dim] = Shard(axis, cut), source.annotation

    def place(self, tensor: Tensor, placement: Placement, annotations: tuple[str, ...]) -> None:
        self.placements[tensor], self.annotations[tensor] = placement, annotations
        self._copies[tensor] = [placement]

    def obey(self, node: Annotate, pin: Pin) -> None:
        self._record(node, obeying(node, pin))

    def choose(self, node: Compute, suggested: Mapping[tuple[Compute, int], Division]) -> None:
        def possible(options: Iterable[Sequence[Division]]) -> list[Divisions]:
            combinations = map(Divisions, itertools.product(*options))
            return [each for each in combinations if each.are_compatible(node)]

        options = [self._options(node, dim, suggested.get((node, dim))) for dim in self._dims]
        # A mesh dim that could stay cut for free is given up only to make room for another.
        found = possible(options) or possible([*each, UNDIVIDED] for each in options)
        self._record(node, min(found, key=lambda d: self._cost(node, d)) if found[1:] else found[0])

    def suggest(
        self, rule: spmd_rules.Labelling, on_conflict: Callable[[spmd_rules.RuleConflict], None]
    ) -> Iterator[tuple[tuple[Compute, int], Division]]:
        """Divisions by node and mesh dim. The forward rule's come last, so they take precedence."""
        for apply, tensors, find in (
            (spmd_rules.reverse, rule.outputs, self._proposal),
            (spmd_rules.forward, rule.inputs, self._expectation),
        ):
            # The rules know only of cuts along the outermost factor of an axis.
            given: dict[tuple[Tensor, int], tuple[int, Cut, str]] = {}
            for tensor, dim in itertools.product(tensors, self._dims):
                shard, annotation = find(tensor, dim)
                if shard and is_in_blocks(cut := shard.cut, tensor.shape[shard.axis]):
                    given.setdefault((tensor, shard.axis), (dim, cut, annotation))
            dims = {axis: dim for axis, (dim, _, _) in given.items()}
            mappings = [tuple(dims.get((t, k)) for k in range(len(t.shape))) for t in tensors]
            try:
                granted = apply(rule, mappings, self._mesh.shape) if given else {}
            except spmd_rules.RuleConflict as conflict:
                on_conflict(conflict)
                continue
            for (tensor, axis), (dim, cut, annotation) in given.items():
                label = tensors[tensor][axis]
                if label is not None and granted.pop(label, None) is not None:
                    for node, loops in rule.loops.items():
                        if label in loops and (made := _by_share(node, loops[label], cut)):
                            yield (node, dim), made.because(annotation)

    def delivery(self, source: Tensor, pin: Pin | None) -> Delivery:
        """An output that is not pinned stays sharded wherever a DTensor can represent that."""
        if pin:
            return Delivery(source, pin.placement, pin.annotations, is_pinned=True)
        shards, annotations = zip(*(self._expectation(source, dim) for dim in self._dims))
        roles: list[Role] = []
        for shard, devices in zip(shards, self._mesh.shape):
            taken = [role.axis for role in roles if isinstance(role, Shard)]
            stays = shard and shard.axis not in taken and shard.is_chunked(source, devices)
            roles.append(shard if stays else REPLICATED)
        return Delivery(source, Placement(roles), annotations, is_pinned=False)

    def narrow(
        self, nodes: Sequence[Compute | External], outputs: list[Delivery], inputs: list[Tensor]
    ) -> None:
        """The backward sweep. It adds no communication, as a shard costs no more than a replica.

        `inputs` are those that no annotation pins.
        """
        wants: dict[tuple[Tensor, int], dict[Role, str]] = defaultdict(dict)
        returned = {output.source for output in outputs}

        def wanted(
            tensors: Sequence[Tensor], dim: int, fits: Callable[[Shard, Tensor, int], bool] | None
        ) -> _AnnotatedShard:
            roles = {role: why for t in tensors for role, why in wants[t, dim].items()}
            shard = joined_shard(roles, devices := self._mesh.shape[dim])
            if shard and (not fits or fits(shard, tensors[0], devices)):
                return shard, next(iter(roles.values()))
            return None, ""

        for output, dim in itertools.product(outputs, self._dims):
            # An output that would be whole follows the tensor's other readers, unless it is pinned.
            if output.is_pinned or output.placement[dim] is not REPLICATED:
                wants[output.source, dim][output.placement[dim]] = output.annotations[dim]
        for node in reversed(nodes):
            chosen = self.divisions.get(node) or Divisions(UNDIVIDED for _ in self._dims)
            if isinstance(node, Compute) and not isinstance(node, Annotate):
                for dim in (dim for dim in self._dims if chosen[dim] is UNDIVIDED):
                    fits = Shard.is_chunked if returned & {*node.results} else None
                    shard, annotation = wanted(node.results, dim, fits)
                    if shard and (cut := division.by_result(node, shard)):
                        new = Divisions(
                            (*chosen[:dim], cut.because(annotation), *chosen[dim + 1 :])
                        )
                        chosen = new if new.are_compatible(node) else chosen
            self._place_results(node, chosen)
            for (tensor, needed), dim in itertools.product(chosen.needs(node), self._dims):
                wants[tensor, dim][needed[dim]] = chosen[dim].annotation
        for tensor, dim in itertools.product(inputs, self._dims):
            shard, annotation = wanted([tensor], dim, Shard.can_be_stored)
            held, why = self.placements[tensor], self.annotations[tensor]
            if shard and held[dim] is REPLICATED and held.with_role(dim, shard).is_possible:
                why = (*why[:dim], annotation, *why[dim + 1 :])
                self.place(tensor, held.with_role(dim, shard), why)

    def _proposal(self, tensor: Tensor, dim: int) -> _AnnotatedShard:
        return self._proposals.get((tensor, dim), (None, ""))

    def _expectation(self, tensor: Tensor, dim: int) -> _AnnotatedShard:
        """The shard that the tensor has, or else the one that propagation proposed."""
        if isinstance(role := self.placements[tensor][dim], Shard):
            return role, self.annotations[tensor][dim]
        return self._proposal(tensor, dim)

    def _options(self, node: Compute, dim: int, suggested: Division | None) -> list[Division]:
        """The candidates along one mesh dim. Of those that cost the same, the first wins."""
        roles = {tensor: self.placements[tensor][dim] for tensor in node.inputs}
        shards = {tensor: role for tensor, role in roles.items() if isinstance(role, Shard)}
        if isinstance(node, Grouped) and (settled := self._by_experts(node, dim)):
            return [settled]
        options = [suggested] if suggested else []
        for tensor, shard in shards.items():
            if cut := division.by_operand(node, tensor, shard):
                options.append(cut.because(self.annotations[tensor][dim]))
                if all(cut.role_of(other) == held for other, held in shards.items()):
                    return options[-1:]
        if len({self.annotations[tensor][dim] for tensor in shards}) > 1:
            self.contested.add(dim)
        if shards:
            return [*options, UNDIVIDED]
        # A sum stays partial as long as that makes its reduction neither larger nor repeated.
        partials = {t: r for t, r in roles.items() if r is PARTIAL and self._readers[t] == 1}
        is_worthwhile = partials and _size(node.results) <= _size(partials)
        if is_worthwhile and (carried := division.by_summands(node, partials)):
            return [carried.because(self.annotations[carried.summands[0]][dim])]
        # A map is cheap to repeat, so it is cut only if `narrow` finds that this is free.
        return options if options and not isinstance(node, Map) else [UNDIVIDED]

    def _by_experts(self, node: Grouped, dim: int) -> Division | None:
        """Tokens go to experts that are cut, or else stay where an earlier matmul had them."""
        matrices, key = node.factors[1], (node.numbers, dim)
        if not node.sums_rows and isinstance(shard := self.placements[matrices][dim], Shard):
            found = division.by_operand(node, matrices, shard)
            return found and found.because(self.annotations[matrices][dim])
        earlier = self._routes.get(key)
        found = earlier and division.by_operand(node, node.factors[0], earlier[0])
        return found and earlier and found.because(earlier[1])

    def _cost(self, node: Compute, divisions: Divisions) -> float:
        """The bytes to fetch the operands, and to bring the results to their proposed shards."""
        mesh, made, copies = self._mesh, divisions.result, self._copies
        cost = sum(cheapest_route(t, copies[t], divisions.operand(t), mesh)[0] for t in node.inputs)
        for result in node.results:
            goal = Placement(REPLICATED if role is PARTIAL else role for role in made)
            for dim in self._dims:
                proposed, _ = self._proposal(result, dim)
                if proposed and goal.with_role(dim, proposed).is_possible:
                    goal = goal.with_role(dim, proposed)
                if divisions[dim].folds:
                    cost += Reshard(ALL_REDUCE, result, dim, made, made).cost(mesh)
            cost += cheapest_route(result, [made], goal, mesh)[0]
        return cost

    def _record(self, node: Compute, divisions: Divisions) -> None:
        for tensor in node.inputs:
            copies = self._copies[tensor]
            _, steps = cheapest_route(tensor, copies, divisions.operand(tensor), self._mesh)
            copies += [step.after for step in steps]
        self._place_results(node, divisions)
        for dim, each in enumerate(divisions):
            if isinstance(node, Grouped) and (route := route_of(each.result)):
                self._routes.setdefault((node.numbers, dim), (Shard(0, route), each.annotation))

    def _place_results(self, node: Compute | External, divisions: Divisions) -> None:
        self.divisions[node] = divisions
        for result in node.results:
            self.place(result, divisions.result, tuple(each.annotation for each in divisions))


def obeying(node: Annotate, pin: Pin) -> Divisions:
    """The division of the copy that an annotation makes, which can have any placement."""
    cuts = (division.by_result(node, r) if isinstance(r, Shard) else None for r in pin.placement)
    return Divisions(
        cut.because(why) if cut else UNDIVIDED for cut, why in zip(cuts, pin.annotations)
    )


def _by_share(node: Compute, loop: Var, cut: Cut) -> Division | None:
    """Cut `loop` in the same proportion as `cut`, if that gives blocks of a whole length."""
    stretched = cut.stretched(loop.extent)
    return division.by_loop(node, loop, stretched) if stretched else None


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(hint(tensor.size) for tensor in tensors)
