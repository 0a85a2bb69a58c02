"""Find the choices of least price, within a limit on memory.

One mesh dim is solved at a time while the others stand still, which keeps the tables small. Memory
enters as a *rent* for each byte, a Lagrange multiplier, raised until the plan fits. A small
problem is then finished exactly, by branch and bound over all mesh dims at once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from axloom import costs
from axloom.sharding.search.solver import Solver, Table, Term, elimination_order, improved, total
from axloom.sharding.search.tables import Choice, Domains, Outcome, Tables

_ROUNDING = 1e-13
"""A total must fall by this part of itself to count as lower."""


class Descent:
    def __init__(self, tables: Tables, decisions: int, dims: Sequence[int], rank: int) -> None:
        """`dims` are those of the mesh's `rank` dims along which there is anything to choose."""
        self._tables, self._dims = tables, list(dims)
        self._order = elimination_order(decisions, tables.pairs)
        self._starts = [(0,) * rank] * decisions, tables.undivided()
        self._held: dict[int, Choice] = {}
        """Decisions that are settled already."""
        self._fullest: list[Table] = [tables.outcome(self._starts[0]).live]
        """The tensors that were live at the peaks of earlier plans. Rent is paid on their mean."""

    def best(self, limit: float) -> Outcome:
        """If nothing fits `limit`, the outcome that takes the least memory."""
        found, rent = self._within(limit)
        if len(found.choices) <= costs.EXACT_DECISIONS:
            return self._exactly(found, rent, limit)
        if not rent or found.memory > limit:
            return found
        # The rent that cut the weights has cut much else too, which may fit as it was.
        self._starts = found.choices, self._starts[1]
        self._held = {number: found.choices[number] for number in self._tables.heavy_inputs()}
        return min(self._within(limit)[0], found, key=lambda outcome: _rank(outcome, limit))

    def _within(self, limit: float) -> tuple[Outcome, float]:
        """The best outcome at any rent, and the last rent that was tried."""
        rank = functools.partial(_rank, limit=limit)
        fast = min(self._minima(0), key=lambda outcome: outcome.price)
        if fast.memory <= limit:
            return fast, 0
        rent = costs.HIGHEST_RENT * (fast.price + 100 * costs.SECONDS_PER_COLLECTIVE) / fast.memory
        small, self._fullest = fast, [fast.live]
        for _ in range(costs.PEAKS_TRIED):
            small = min(small, latest := min(self._minima(rent), key=rank), key=rank)
            if small.memory <= limit or np.array_equal(latest.live, self._fullest[-1]):
                break
            self._fullest.append(latest.live)
        if small.memory > limit and len(small.choices) <= costs.EXACT_DECISIONS:
            small = self._exactly(small, rent, limit)
        if small.memory > limit:
            return small, rent
        # Try the rent at which the plan that is too large and the one that fits cost the same.
        for _ in range(costs.RENTS_TRIED):
            rent = max(small.price - fast.price, 0) / (fast.memory - small.memory)
            if small.price <= fast.price * (1 + costs.NEGLIGIBLE_SLOWDOWN):
                break
            found, before = list(self._minima(rent)), (small, fast)
            small = min(small, *found, key=rank)
            between = [each for each in found if limit < each.memory < fast.memory]
            fast = min(between, key=lambda each: each.price + rent * each.memory, default=fast)
            if small is before[0] and fast is before[1]:
                break
        return small, rent

    def _minima(self, rent: float) -> Iterator[Outcome]:
        """The mesh dim that goes first takes the best axes, so each has a turn at that."""
        given, whole = self._starts
        firsts = [(whole, first) for first in range(max(len(self._dims), 1))]
        for start, first in [(given, 0)] * (given != whole) + firsts:
            choices, settled = [self._held.get(*each) for each in enumerate(start)], 0
            turns = itertools.cycle(self._dims[first:] + self._dims[:first])
            for dim in itertools.islice(turns, costs.SEARCH_ROUNDS * len(self._dims)):
                domains = self._tables.domains(choices, [dim], self._held)
                terms, now = self._terms(domains, rent)
                values = improved(list(map(len, domains)), terms, self._order, [0] * len(domains))
                if total(terms, values) < now * (1 - _ROUNDING):
                    choices, settled = [own[k] for own, k in zip(domains, values)], 0
                if (settled := settled + 1) == len(self._dims):
                    break
            yield self._tables.outcome(choices)

    def _exactly(self, best: Outcome, rent: float, limit: float) -> Outcome:
        """Rent is paid on no more than the peak, so a better plan has a total below the ceiling."""
        domains, allowance = self._tables.domains(best.choices, self._dims), limit if rent else 0

        def ceiling() -> float:
            return (best.price + rent * max(best.memory, allowance)) * (1 - _ROUNDING)

        terms, _ = self._terms(domains, rent, rent * allowance)
        solver = Solver(list(map(len, domains)), terms, self._order)
        for values in solver.solutions(ceiling, costs.SEARCH_DETOURS):
            found = self._tables.outcome([own[k] for own, k in zip(domains, values)])
            best = min(best, found, key=lambda outcome: _rank(outcome, limit))
        return best

    def _terms(self, domains: Domains, rent: float, slack: float = 0) -> tuple[list[Term], float]:
        """With their total for the present choices. What is impossible costs more than that."""
        live = sum(self._fullest[1:], self._fullest[0]) / len(self._fullest)
        terms = self._tables.terms(domains, rent, live)
        now = math.fsum(table.flat[0] for _, table in terms)
        return [(own, np.minimum(table, 4 * (now + slack))) for own, table in terms], now


def _rank(outcome: Outcome, limit: float) -> tuple[float, float]:
    return max(outcome.memory, limit), outcome.price
