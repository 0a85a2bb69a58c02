"""The price and the memory of every candidate, as tables for the solver.

A decision has a table over its candidates, and each tensor that passes between two decisions has
one over both of theirs: the reshards from what the first makes to what the second needs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from axloom import costs
from axloom.ir.expr import Tensor, example_bytes
from axloom.ir.graph import Compute
from axloom.sharding.division import UNDIVIDED, Division, Divisions
from axloom.sharding.lifetimes import is_view
from axloom.sharding.placement import PARTIAL, Placement
from axloom.sharding.prediction import Predictor
from axloom.sharding.search.decisions import Decision, Flow, Hub, Port
from axloom.sharding.search.solver import Table, Term

Choice: TypeAlias = tuple[int, ...]
"""The number of a decision's candidate along each mesh dim."""
Domains: TypeAlias = list[list[Choice]]

_TIE = 0.01
"""In touched bytes: a price that only decides between plans that are otherwise equal."""


@dataclass(frozen=True)
class Outcome:
    """A choice for every decision, and what that comes to."""

    choices: list[Choice]
    price: float
    memory: int
    live: Table
    """For each flow, how many of its tensors are live when memory is fullest."""


class _Entry(NamedTuple):
    divisions: Divisions
    price: float
    resident: int
    """The bytes of the graph's inputs and outputs."""
    placements: dict[Tensor | None, int]
    """The number of each operand's placement, and under None, that of the result's."""


class _Edge(NamedTuple):
    flow: int
    source: int
    target: int
    operand: Tensor
    times: int


class Tables:
    def __init__(
        self,
        decisions: Sequence[Decision],
        flows: Sequence[Flow],
        candidates: Sequence[Sequence[Sequence[Division]]],
        predictor: Predictor,
    ) -> None:
        """`candidates` is by decision, and then by mesh dim."""
        self._decisions, self._flows, self._candidates = decisions, flows, candidates
        self._predictor, self._lifetimes = predictor, predictor.lifetimes
        self._edges = [edge for k, flow in enumerate(flows) for edge in self._edges_of(k, flow)]
        self._read = {edge.source for edge in self._edges}
        flow_of = {tensor: k for k, flow in enumerate(flows) for tensor in flow.tensors}
        self._spans = np.array([flow_of[tensor] for tensor in self._lifetimes.tensors], np.int64)
        # Placements are numbered, since they are slow to hash.
        self._numbers: dict[Placement, int] = {}
        self._placements: list[Placement] = []
        self._entries: dict[tuple[int, Choice], _Entry | None] = {}
        self._kinds: dict[Hashable, int] = {}
        self._edge_kinds = [self._kind(edge) for edge in self._edges]
        self._fetches: dict[tuple[int, int, int], tuple[float, int]] = {}

    @property
    def pairs(self) -> Iterator[tuple[int, int]]:
        """The decisions that share a table, and both have a choice."""
        is_open = [any(len(each) > 1 for each in own) for own in self._candidates]
        return ((e.source, e.target) for e in self._edges if is_open[e.source] & is_open[e.target])

    def divisions(self, number: int, choice: Choice) -> Divisions:
        return self._entry(number, choice).divisions

    def undivided(self) -> list[Choice]:
        """The choices that leave whole all that may be."""
        return [
            tuple(next((k for k, d in enumerate(each) if d is UNDIVIDED), 0) for each in own)
            for own in self._candidates
        ]

    def heavy_inputs(self) -> list[int]:
        sites = ((k, each.site) for k, each in enumerate(self._decisions))
        sizes = {k: example_bytes(s.tensor) for k, s in sites if isinstance(s, Port) and s.is_input}
        least = max(sizes.values(), default=0) * costs.LIGHT_INPUT_SHARE
        return [number for number, size in sizes.items() if size >= least]

    def domains(
        self, choices: Sequence[Choice], dims: Collection[int], held: Collection[int] = ()
    ) -> Domains:
        """The choices that differ from `choices` only along `dims`. The present one comes first.

        An input may change along any, so that it can free an axis for another mesh dim to cut. The
        decisions that are `held` may not change.
        """
        found = []
        for number, (choice, own) in enumerate(zip(choices, self._candidates)):
            is_input = isinstance(site := self._decisions[number].site, Port) and site.is_input
            ranges = (
                range(len(own[dim])) if (is_input or dim in dims) and number not in held else [now]
                for dim, now in enumerate(choice)
            )
            others = (each for each in itertools.product(*ranges) if each != choice)
            found.append([choice, *(each for each in others if self._possible(number, each))])
        return found

    def terms(self, domains: Domains, rent: float, live: Table) -> list[Term]:
        """The price, plus `rent` for each byte of inputs, outputs and `live` tensors."""
        entries = [[self._entry(k, choice) for choice in own] for k, own in enumerate(domains)]
        terms: list[Term] = [
            ((k,), np.array([each.price + rent * each.resident for each in own]))
            for k, own in enumerate(entries)
        ]
        made = [[each.placements[None] for each in own] for own in entries]
        for number, edge in enumerate(self._edges):
            needs = [each.placements[edge.operand] for each in entries[edge.target]]
            times, held, sources = edge.times, rent * float(live[edge.flow]), made[edge.source]
            pairs = (self._fetch(number, source, need) for source in sources for need in needs)
            table = np.array([times * price + held * size for price, size in pairs])
            table = table.reshape(len(sources), len(needs))
            is_loop = edge.source == edge.target
            ends = (edge.source,) if is_loop else (edge.source, edge.target)
            terms.append((ends, table.diagonal() if is_loop else table))
        return terms

    def outcome(self, choices: list[Choice]) -> Outcome:
        entries = list(itertools.starmap(self._entry, enumerate(choices)))
        prices = [entry.price for entry in entries]
        for number, (_, source, target, operand, times) in enumerate(self._edges):
            ends = entries[source].placements[None], entries[target].placements[operand]
            prices.append(times * self._fetch(number, *ends)[0])
        held, placements = [], self._placements
        for flow in self._flows:
            made = entries[flow.producer].placements[None]
            needs = {entries[k].placements[operand] for k, operand in flow.readers} - {made}
            others = map(placements.__getitem__, needs)
            held.append(self._predictor.held(flow.tensors[0], placements[made], others))
        peak, is_live = self._lifetimes.peak(np.array(held, np.int64)[self._spans])
        live = np.bincount(self._spans, is_live, len(self._flows)).astype(np.float64)
        return Outcome(choices, math.fsum(prices), sum(e.resident for e in entries) + peak, live)

    def _edges_of(self, number: int, flow: Flow) -> Iterator[_Edge]:
        count = len(flow.tensors)
        if flow.hub is not None:
            yield _Edge(number, flow.producer, flow.hub, flow.tensors[0], count)
        source = flow.producer if flow.hub is None else flow.hub
        for (reader, operand), times in flow.readers.items():
            yield _Edge(number, source, reader, operand, count * times)

    def _kind(self, edge: _Edge) -> int:
        """Edges of one kind have the same entries for the same placements."""
        flow, lives = self._flows[edge.flow], self._lifetimes
        tensor, is_from_hub = flow.tensors[0], edge.source == flow.hub
        traits = tensor in lives.temporaries, tensor in lives.gathered_twice, is_from_hub
        return self._kinds.setdefault((tensor.shape, tensor.dtype, traits), len(self._kinds))

    def _fetch(self, number: int, source: int, target: int) -> tuple[float, int]:
        """The price of an edge between two placements, and the bytes that it adds to its tensor."""
        if (found := self._fetches.get(key := (self._edge_kinds[number], source, target))) is None:
            edge, made, need = (
                self._edges[number],
                self._placements[source],
                self._placements[target],
            )
            tensor = (flow := self._flows[edge.flow]).tensors[0]
            fetch = self._predictor.fetch(tensor, made, need)
            price = fetch.price + fetch.gathering * (tensor in self._lifetimes.gathered_twice)
            size = self._predictor.held(tensor, made, [need])
            if edge.source == flow.hub:
                size = max(fetch.bytes - made.local_bytes(tensor), 0)
            found = self._fetches[key] = price, size
        return found

    def _entry(self, number: int, choice: Choice) -> _Entry:
        entry = self._possible(number, choice)
        assert entry is not None
        return entry

    def _possible(self, number: int, choice: Choice) -> _Entry | None:
        if (key := (number, choice)) not in self._entries:
            divisions = Divisions(own[k] for own, k in zip(self._candidates[number], choice))
            site = self._decisions[number].site
            fits = (
                divisions.are_compatible(site)
                if isinstance(site, Compute)
                else divisions.result.is_possible
            )
            self._entries[key] = self._priced(number, divisions) if fits else None
        return self._entries[key]

    def _priced(self, number: int, divisions: Divisions) -> _Entry:
        """Where it is all the same, an input that is read is cut, and all else is whole."""
        decision = self._decisions[number]
        site, count, prices = decision.site, len(decision.sites), self._predictor.prices
        cuts = sum(division is not UNDIVIDED for division in divisions)
        if isinstance(site, Port):
            copies = 0 if isinstance(site, Hub) else len(site.results) + len(site.outputs)
            price, resident = 0.0, copies * divisions.result.local_bytes(site.tensor)
            ties = 100 * (len(divisions) - cuts) if site.is_input and number in self._read else cuts
        else:
            price, resident = self._predictor.run(site, divisions, prices), 0
            ties = sum(d.result is not PARTIAL for d in divisions if d is not UNDIVIDED) * is_view(
                site
            )
        placements = {None: divisions.result} | {t: divisions.operand(t) for t in site.inputs}
        numbers = {tensor: self._number(each) for tensor, each in placements.items()}
        return _Entry(
            divisions, count * (price + ties * _TIE * prices.touched), count * resident, numbers
        )

    def _number(self, placement: Placement) -> int:
        if (number := self._numbers.setdefault(placement, len(self._numbers))) == len(
            self._placements
        ):
            self._placements.append(placement)
        return number
