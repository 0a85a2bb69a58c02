"""A plan's time and memory on one device, worked out from its steps and from `costs.py`.

Nothing is measured, so every rank gets the same figures. Collectives are taken not to overlap work.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from axloom import costs
from axloom.ir.contraction import is_sum_of_products
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, External, Scatter
from axloom.ir.index import hint
from axloom.ir.work import example_work
from axloom.ops.experts import Grouped
from axloom.sharding.division import Divisions
from axloom.sharding.lifetimes import Lifetimes, is_view
from axloom.sharding.partition import Partition
from axloom.sharding.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    PARTIAL,
    SLICE,
    Placement,
    Reshard,
    cheapest_route,
)
from axloom.sharding.steps import Run


@dataclass(frozen=True)
class Prediction:
    """What one call of a plan is predicted to take, on each device."""

    seconds: float
    memory: int
    """In bytes: the inputs, the outputs with any gradients, and the most that is live besides."""
    sent: int
    """The bytes that a device sends, under the ring algorithms."""


class Prices(NamedTuple):
    work: float = 0
    """For an element-instruction."""
    touched: float = 0
    """For a byte that a node reads or writes."""
    packed: float = 0
    """For a byte that is copied into a collective's blocks and out again."""
    sent: float = 0
    collective: float = 0
    """For a collective between two devices, besides its bytes. Each doubling costs as much more."""
    least_gathered: int = 0
    """An all-gather of fewer bytes is priced as one of this many."""


SECONDS = Prices(
    costs.SECONDS_PER_WORK,
    costs.SECONDS_PER_TOUCHED_BYTE,
    costs.SECONDS_PER_TOUCHED_BYTE,
    costs.SECONDS_PER_SENT_BYTE,
    costs.SECONDS_PER_COLLECTIVE,
)
BYTES_SENT = Prices(sent=1)


class Fetch(NamedTuple):
    """The reshards that take a tensor from one placement to another."""

    price: float
    gathering: float
    """The part of the price that is for all-gathers."""
    bytes: int
    """The size of the largest copy that a collective takes or gives."""


class Predictor:
    def __init__(self, partition: Partition, prices: Prices) -> None:
        self.prices, self.lifetimes = prices, Lifetimes(partition)
        self._mesh = partition.request.mesh
        self._fetches: dict[Hashable, Fetch] = {}

    def price(self, partition: Partition, prices: Prices) -> float:
        """Of a partition of the same graph."""
        return math.fsum(
            self.run(step.node, step.divisions, prices)
            if isinstance(step, Run)
            else self._reshard(step.reshard, prices)
            for step in (*partition.forward, *partition.backward)
        )

    def memory(self, partition: Partition) -> int:
        needs: dict[Tensor, list[Placement]] = defaultdict(list)
        for run in (run for runs in partition.runs for run in runs):
            for tensor in run.node.inputs:
                needs[tensor].append(run.divisions.operand(tensor))
        placements, deliveries = partition.placements, partition.deliveries.values()
        for each in deliveries:
            needs[each.source].append(each.placement)
        sizes = [self.held(t, placements[t], needs[t]) for t in self.lifetimes.tensors]
        inputs = sum(placements[t].local_bytes(t) for t in partition.request.graph.inputs)
        outputs = sum(each.placement.local_bytes(each.source) for each in deliveries)
        return inputs + outputs + self.lifetimes.peak(sizes)[0]

    def held(self, tensor: Tensor, made: Placement, needs: Iterable[Placement]) -> int:
        """The bytes of a temporary, or of a tensor's resharded copy, whichever is larger."""
        own = made.local_bytes(tensor) if tensor in self.lifetimes.temporaries else 0
        return max([own, *(self.fetch(tensor, made, need).bytes for need in needs if need != made)])

    def fetch(self, tensor: Tensor, made: Placement, need: Placement) -> Fetch:
        key = tensor.shape, tensor.dtype.itemsize, made, need
        if (found := self._fetches.get(key)) is None:
            found = self._fetches[key] = self._fetch(tensor, made, need)
        return found

    def run(self, node: Compute | External, divisions: Divisions, prices: Prices) -> float:
        """The node's work and memory traffic, and the collective that it may end in."""
        price, made = 0.0, divisions.result
        for devices, division in zip(self._mesh.shape, divisions):
            if division.folds:
                size = sum(map(made.local_bytes, node.results))
                price += _collective(size * (devices - 1), devices, prices)
        if is_view(node) or not (prices.work or prices.touched):
            return price
        points, in_memory = math.inf, self.lifetimes.in_memory
        if isinstance(node, Compute):
            points = hint(node.iterations) * (share := _share(node, divisions))
            is_matmul = isinstance(node, Grouped) or is_sum_of_products(node)
            price += prices.work * (points if is_matmul else example_work(node) * share)
        operands = ((t, divisions.operand(t)) for t in node.inputs if t in in_memory)
        read = sum(min(held.local_bytes(t), points * t.dtype.itemsize) for t, held in operands)
        written = sum(made.local_bytes(t) for t in node.results if t in in_memory)
        return price + prices.touched * (read + written)

    def _fetch(self, tensor: Tensor, made: Placement, need: Placement) -> Fetch:
        if any(wanted is PARTIAL and held is not PARTIAL for held, wanted in zip(made, need)):
            return Fetch(math.inf, 0, 0)
        steps = [s for s in cheapest_route(tensor, [made], need, self._mesh)[1] if s.kind != SLICE]
        prices = [self._reshard(step, self.prices) for step in steps]
        gathering = sum(price for price, step in zip(prices, steps) if step.kind == ALL_GATHER)
        sizes = (each.local_bytes(tensor) for step in steps for each in (step.before, step.after))
        return Fetch(sum(prices), gathering, max(sizes, default=0))

    def _reshard(self, step: Reshard, prices: Prices) -> float:
        if step.kind == SLICE:
            return 0
        packing = 0 if step.kind == ALL_REDUCE else prices.packed * step.bytes
        sent = step.sent(self._mesh)
        if step.kind == ALL_GATHER and 0 < step.bytes < prices.least_gathered:
            sent *= prices.least_gathered / step.bytes
        return packing + _collective(sent, self._mesh.shape[step.mesh_dim], prices)


def predict(partition: Partition) -> Prediction:
    predictor = Predictor(partition, SECONDS)
    seconds, sent = (predictor.price(partition, prices) for prices in (SECONDS, BYTES_SENT))
    return Prediction(seconds, predictor.memory(partition), round(sent))


def _collective(sent: float, devices: int, prices: Prices) -> float:
    return prices.sent * sent + prices.collective * (devices - 1).bit_length()


def _share(node: Compute, divisions: Divisions) -> float:
    """The part of the node's iterations that the busiest device does."""
    whole = {loop: float(max(hint(loop.extent), 1)) for loop in node.loops}
    local = dict(whole)
    for loop, cut in (pair for division in divisions for pair in division.loops.items()):
        local[loop] *= hint(cut.block) / hint(cut.period)
    loops = node.loops[node.sums_rows :] if isinstance(node, Grouped) else node.loops
    nests = (node.axes, node.over) if isinstance(node, Scatter) else (loops,)
    part, total = (sum(math.prod(n[v] for v in nest) for nest in nests) for n in (local, whole))
    return part / total
