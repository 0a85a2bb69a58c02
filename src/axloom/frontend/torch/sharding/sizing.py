"""From a call's numbers to the values of its plan's symbols."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from axloom import pipeline
from axloom.frontend.torch.aten.layouts import ArgumentSize, ComputedSize, SizeSource
from axloom.frontend.torch.sharding.symbols import Conditions
from axloom.frontend.torch.sharding.tracing import TracedCall
from axloom.ir.graph import Graph
from axloom.ir.index import Symbol
from axloom.sharding.partition import Partition, Request
from axloom.sharding.ragged import Computed, Ragged, ragged_partition

_PRODUCT = re.compile(r"\w+(?:\*\w+)*")
_DIGESTS = 1 << 55
"""A digest is mixed into a plan's fingerprint, which must stay a nonnegative int64."""


@dataclass(frozen=True)
class SizeRule:
    conditions: Conditions
    sources: tuple[tuple[Symbol, SizeSource], ...]
    ragged: Ragged | str
    """Which symbols may differ between the ranks, or else why none may."""

    def values(
        self, numbers: Sequence[Any], everyone: Sequence[Sequence[Any]]
    ) -> tuple[dict[Symbol, int], int] | None:
        """This rank's sizes, and a digest of every rank's. None if the plan does not serve them."""
        if not all(map(self.conditions.hold, everyone)):
            return None
        try:
            by_device = [self._sizes(each) for each in everyone]
        except (ArithmeticError, ValueError):  # The user's own code will raise, when it is traced.
            return None
        own = by_device[0] if len(everyone) == 1 else self._sizes(numbers)
        digest = hash(tuple([tuple(each.values()) for each in by_device])) % _DIGESTS
        if isinstance(self.ragged, str):
            return (own, digest) if all(each == own for each in by_device) else None
        totals = self.ragged.totals_at(by_device)
        if totals is None:
            return None
        for symbol, source in self.sources:
            if symbol in totals and isinstance(source, ComputedSize):
                first, *others = (name for name, _ in source.operands)
                totals[symbol] = source.evaluate({first: totals[symbol]} | dict.fromkeys(others, 1))
        return own | totals, digest

    def _sizes(self, numbers: Sequence[Any]) -> dict[Symbol, int]:
        return {symbol: source(numbers) for symbol, source in self.sources}


def planned_for_sizes(
    traced: TracedCall, request_for: Callable[[Graph], Request], own_parts: Sequence[int]
) -> tuple[Partition, SizeRule]:
    """If ranks give their `own_parts` of some inputs, the plan allows them their own lengths where
    it can. So it need not be made again when their lengths first differ."""
    graph, sources = traced.translated()
    request, first_seed = request_for(graph), len(graph.inputs) - len(traced.constants)
    seeds = graph.inputs[first_seed - len(traced.seeds) : first_seed]
    given = [graph.inputs[position] for position in own_parts]
    partition, ragged = ragged_partition(request, given, _derived(sources), seeds, pipeline.shard)
    if isinstance(ragged, Ragged) and _counts_in_python(traced, ragged, sources):
        ragged = "the code returns or branches on a number that follows from it and the batch."
    return partition, SizeRule(traced.symbols.guarded(), tuple(sources.items()), ragged)


def _counts_in_python(
    traced: TracedCall, ragged: Ragged, sources: Mapping[Symbol, SizeSource]
) -> bool:
    """Python would compute that from this rank's length alone."""
    read = {s.position: k for k, s in sources.items() if isinstance(s, ArgumentSize)}
    used = ([read[k] for k in each if k in read] for each in traced.outline.in_python)
    return any(ragged.axes.varies(each) and ragged.axes.has_batch(each) for each in used)


def _derived(sources: Mapping[Symbol, SizeSource]) -> dict[Symbol, Computed]:
    read = {s.position: symbol for symbol, s in sources.items() if isinstance(s, ArgumentSize)}
    derived = {}
    for symbol, source in sources.items():
        if isinstance(source, ComputedSize):
            names = sorted(name for name, _ in source.operands)
            operands = [read[each.position] for _, each in source.operands if each.position in read]
            products = (each.split("*") for each in _PRODUCT.findall(source.expression))
            factors = (sorted(name for name in each if name in names) for each in products)
            is_of_product = len(operands) == len(names) and all(f in ([], names) for f in factors)
            derived[symbol] = Computed(operands, is_of_product)
    return derived
