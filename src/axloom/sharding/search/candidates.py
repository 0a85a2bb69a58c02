"""The divisions that the search may choose among, along one mesh dim.

Every cut spreads through its axis group, by the rules in `division.py`. A node that can keep a
shard of an operand or of its result has that division as a candidate, and passes on the shards of
its other tensors. So the candidates include inner factors, segments and halos wherever those arise.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence

from axloom import costs
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute
from axloom.ir.index import hint
from axloom.sharding.cuts import Routed
from axloom.sharding.division import UNDIVIDED, Division, by_operand, by_result, by_summands
from axloom.sharding.placement import PARTIAL, Shard
from axloom.sharding.search.decisions import Decision, Flow, Hub, Port, is_block, roles_in
from axloom.sharding.segments import SegmentLengths, cut_of

THE_SEARCH = "the search"
"""Stands for the annotation behind a cut that nobody asked for."""


class Candidates:
    def __init__(
        self,
        decisions: Sequence[Decision],
        flows: Sequence[Flow],
        births: Mapping[Tensor, int],
        dim: int,
        devices: int,
    ) -> None:
        """`births` has the place of each tensor's node in the program."""
        self._decisions, self._flows, self._dim, self._devices = decisions, flows, dim, devices
        self._births = births
        self._found: list[dict[Hashable, Division]] = [{} for _ in decisions]
        self._shards: list[dict[Shard, str]] = [{} for _ in flows]
        """For each flow, the shards that have reached it, each with the annotation behind it."""
        self._waiting: deque[tuple[int, Shard]] = deque()
        self._flows_at: list[list[tuple[int, Tensor | None]]] = [[] for _ in decisions]
        """The flows that each decision reads, as an operand, or makes, with None."""
        for number, flow in enumerate(flows):
            self._flows_at[flow.producer].append((number, None))
            for reader, operand in flow.readers:
                self._flows_at[reader].append((number, operand))

    def find(self, segments: SegmentLengths, invents_cuts: bool) -> list[list[Division]]:
        """For each decision, its start and then its other candidates.

        The cuts are those of the start and, if it `invents_cuts`, those that a glob could ask for.
        """
        for number, decision in enumerate(self._decisions):
            self._add(number, decision.start[self._dim])
            self._add(number, UNDIVIDED)
        self._spread()
        ports = [(k, d.site) for k, d in enumerate(self._decisions) if type(d.site) is Port]
        stored = [(k, port, shard) for k, port in ports for shard in self._storable(port, segments)]
        for number, port, shard in stored if invents_cuts else ():
            self._add(number, port.division(shard, self._reaching(number, shard) or THE_SEARCH))
            self._spread()
        for number, port, shard in stored:
            if annotation := self._reaching(number, shard):
                self._add(number, port.division(shard, annotation))
        for flow, shards in zip(self._flows, self._shards):
            if flow.hub is not None and isinstance(hub := self._decisions[flow.hub].site, Hub):
                for shard in shards:
                    self._add(flow.hub, hub.division(shard))
        self._carry_sums()
        return [
            list(found.values()) if decision.is_free[self._dim] else [decision.start[self._dim]]
            for decision, found in zip(self._decisions, self._found)
        ]

    def _add(self, number: int, division: Division | None) -> bool:
        found, site = self._found[number], self._decisions[number].site
        if division is None or len(found) == costs.MOST_CANDIDATES:
            return False
        if (key := roles_in(division, site)) in found:
            return False
        if found and not self._can_follow(number, division):
            return False
        found[key] = division
        for flow, operand in self._flows_at[number]:
            role = division.role_of(operand) if operand else division.result
            if is_block(role) and role not in self._shards[flow]:
                self._shards[flow][role] = division.annotation or THE_SEARCH
                self._waiting.append((flow, role))
        return True

    def _can_follow(self, number: int, division: Division) -> bool:
        """Whether the indices of any route are the site's own, and are computed before it."""
        keys = [
            t for cut in division.loops.values() if isinstance(cut, Routed) for t in cut.tensors
        ]
        first, *twins = self._decisions[number].sites
        return all(not twins and self._births[key] < self._births[first.results[0]] for key in keys)

    def _spread(self) -> None:
        while self._waiting:
            number, shard = self._waiting.popleft()
            flow, annotation = self._flows[number], self._shards[number][shard]
            for decision, operand in ((flow.producer, None), *flow.readers):
                if isinstance(node := self._decisions[decision].site, Compute):
                    made = by_operand(node, operand, shard) if operand else by_result(node, shard)
                    self._add(decision, made and made.because(annotation))

    def _storable(self, port: Port, segments: SegmentLengths) -> Iterator[Shard]:
        """The shards that a glob could ask for."""
        for axis, extent in enumerate(port.tensor.shape):
            if hint(extent) >= self._devices > 1:
                yield Shard(axis, cut_of(port.tensor, axis, self._devices, segments))

    def _reaching(self, number: int, shard: Shard) -> str:
        reached = (self._shards[flow].get(shard) for flow, _ in self._flows_at[number])
        return next(filter(None, reached), "")

    def _carry_sums(self) -> None:
        """A partial sum may pass through its only reader, if that is linear and no larger."""
        partial: dict[int, dict[Tensor, str]] = defaultdict(dict)
        waiting = deque(range(len(self._decisions)))
        while waiting:
            number = waiting.popleft()
            sums = [each for each in self._found[number].values() if each.result is PARTIAL]
            made = (self._flows[k] for k, operand in self._flows_at[number] if sums and not operand)
            for reader, operand in (
                use for flow in made if flow.hub is None for use in flow.readers
            ):
                node, operands = self._decisions[reader].site, partial[reader]
                if isinstance(node, Compute) and operand not in operands:
                    operands[operand] = sums[0].annotation
                    carried = (d.because(sums[0].annotation) for d in _carrying(node, [*operands]))
                    if sum(self._add(reader, each) for each in carried):
                        waiting.append(reader)


def _carrying(node: Compute, partial: list[Tensor]) -> Iterator[Division]:
    """With all the operands that may be partial, or with one or two of them."""
    few = (each for count in (2, 1) for each in itertools.combinations(partial, count))
    for summands in (partial, *few):
        if sum(hint(t.size) for t in node.results) <= sum(hint(t.size) for t in summands):
            ordered = {tensor: PARTIAL for tensor in node.inputs if tensor in summands}
            if division := by_summands(node, ordered):
                yield division
