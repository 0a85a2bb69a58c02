"""Choose how each mesh dim divides each node.

Going forward, an operator's rule suggests a loop to cut. Where the operands' shards agree they are
simply kept, and where they do not, the division that communicates least wins. Going back, work
that every device would repeat is narrowed to the shard that all its readers want.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from axloom.ir.axes import point_of
from axloom.ir.expr import Read, Tensor
from axloom.ir.graph import Annotate, Compute, External, Map, Origin
from axloom.ir.index import hint
from axloom.sharding import spmd_rules
from axloom.sharding.annotations import Pin
from axloom.sharding.axis_groups import AnnotatedCut, Axis
from axloom.sharding.division import (
    UNDIVIDED,
    Division,
    are_compatible,
    by_loop,
    by_operand,
    by_result,
    carrying,
    operand_placement,
    result_placement,
)
from axloom.sharding.labels import AxisLabels, Labelling
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import (
    PARTIAL,
    REPLICATED,
    Cut,
    Placement,
    Role,
    Shard,
    is_chunked,
    is_possible,
    shape_of,
    with_role,
)
from axloom.sharding.reshards import ALL_REDUCE, Reshard, cheapest_route
from axloom.sharding.spmd_rules import Answer, DimsMapping, RuleConflict


# Where each tensor is, while the partitioner goes through a graph, and where it is proposed.
class Holdings:
    def __init__(self, mesh: Mesh, arrivals: Mapping[Axis, AnnotatedCut]) -> None:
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


# How a graph's outputs are handed over: sharded where a DTensor can hold them so.
@dataclass(frozen=True)
class Delivery:
    source: Tensor
    """What the output is a copy of."""
    placement: Placement
    annotations: tuple[str, ...]
    is_pinned: bool


def sources_of(
    outputs: Iterable[Tensor], nodes: Sequence[Compute | External]
) -> dict[Tensor, Tensor]:
    """Front ends copy each output. Looking through that lets it be placed as its source ends up."""
    originals: dict[Tensor, Tensor] = {}
    for node in nodes:
        if type(node) is Map and isinstance(read := node.body, Read):
            is_copy = read.tensor.shape == node.result.shape and read.at == point_of(node.axes)
            if is_copy:
                originals[node.result] = originals.get(read.tensor, read.tensor)
    return {output: originals.get(output, output) for output in outputs}


def delivery(source: Tensor, pin: Pin | None, holdings: Holdings) -> Delivery:
    if pin:
        return Delivery(source, pin.placement, pin.annotations, is_pinned=True)
    roles: list[Role] = []
    annotations = []
    for dim, devices in enumerate(holdings.mesh.shape):
        shard, annotation = holdings.expectation(source, dim)
        taken = [role.axis for role in roles if isinstance(role, Shard)]
        if shard and shard.axis not in taken and is_chunked(shard, source, devices):
            roles.append(shard)
        else:
            roles.append(REPLICATED)
        annotations.append(annotation)
    return Delivery(source, tuple(roles), tuple(annotations), is_pinned=False)


# Apply an operator's rule to what its operands hold and its results are proposed to have.
_GivenCuts: TypeAlias = dict[tuple[Tensor, int], tuple[int, Cut, str]]
"""For an axis that is cut along its outermost factor: the mesh dim, the cut and its annotation."""


def suggest(
    rule: Labelling, holdings: Holdings, on_conflict: Callable[[RuleConflict], None]
) -> Mapping[Compute, Mapping[int, Division]]:
    """By node and mesh dim. The reverse rule speaks where the forward one is silent."""
    dims, shape = range(len(holdings.mesh.shape)), holdings.mesh.shape
    suggested: dict[Compute, dict[int, Division]] = defaultdict(dict)
    for apply, tensors, find in (
        (spmd_rules.reverse, rule.outputs, holdings.proposal),
        (spmd_rules.forward, rule.inputs, holdings.expectation),
    ):
        if given := _given(tensors, dims, find):
            try:
                answer = apply(rule, [_mapping(tensor, given) for tensor in tensors], shape)
            except RuleConflict as conflict:
                on_conflict(conflict)
            else:
                for node, dim, division in _divisions(answer, tensors, given):
                    suggested[node][dim] = division
    return suggested


def _given(
    tensors: Iterable[Tensor],
    dims: range,
    find: Callable[[Tensor, int], tuple[Shard | None, str]],
) -> _GivenCuts:
    given: _GivenCuts = {}
    for tensor in tensors:
        for dim in dims:
            shard, annotation = find(tensor, dim)
            if shard and shard.cut.period == shape_of(tensor)[shard.axis]:
                given.setdefault((tensor, shard.axis), (dim, shard.cut, annotation))
    return given


def _mapping(tensor: Tensor, given: _GivenCuts) -> DimsMapping:
    axes = ((tensor, axis) for axis in range(len(tensor.shape)))
    return tuple(given[axis][0] if axis in given else None for axis in axes)


def _divisions(
    answer: Answer, tensors: Mapping[Tensor, AxisLabels], given: _GivenCuts
) -> Iterable[tuple[Compute, int, Division]]:
    unmet = dict(answer.mesh_dims)
    for (tensor, axis), (dim, cut, annotation) in given.items():
        label = tensors[tensor][axis]
        if label is None or unmet.pop(label, None) is None:
            continue
        for node, loops in answer.labelling.loops.items():
            if loop := loops.get(label):
                block, rest = divmod(cut.block * hint(loop.extent), cut.period)
                if not rest and (division := by_loop(node, loop, Cut(hint(loop.extent), block))):
                    yield node, dim, division.because(annotation)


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
