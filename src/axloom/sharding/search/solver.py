"""Minimise a sum of tables, each over a few variables. Nothing here knows of sharding.

Variable elimination adds up the tables that mention one variable, and keeps the least entry for
each value of the others:

    f(a, b) + g(b, c)     =>     h(a, c) = min over b of f(a, b) + g(b, c)

That is exact. Where such a sum would be too large, it is split into *mini-buckets*, which give a
lower bound instead. A depth-first search then reads the values back, guided by those bounds.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from axloom import costs

Table: TypeAlias = NDArray[np.float64]
Term: TypeAlias = tuple[tuple[int, ...], Table]
"""Distinct variables, and a table with an axis for each."""


def elimination_order(count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Next is always the variable whose elimination joins the fewest others that were apart."""
    near: list[set[int]] = [set() for _ in range(count)]
    for a, b in pairs:
        if a != b:
            near[a].add(b)
            near[b].add(a)

    def rank(v: int) -> tuple[int, int, int]:
        others = near[v]
        return sum(len(others - near[o]) - 1 for o in others), len(others), v

    ranks: dict[int, tuple[int, int, int]] = {v: rank(v) for v in range(count)}
    waiting, order = sorted(ranks.values()), []
    while waiting:
        entry = heapq.heappop(waiting)
        if ranks.get(v := entry[-1]) == entry:
            del ranks[v]
            order.append(v)
            for other in near[v]:
                near[other] |= near[v]
                near[other] -= {v, other}
            for other in near[v]:
                ranks[other] = rank(other)
                heapq.heappush(waiting, ranks[other])
    return order


class Solver:
    """Variable `v` takes the values in `range(sizes[v])`. All entries are finite."""

    def __init__(self, sizes: Sequence[int], terms: Iterable[Term], order: Sequence[int]) -> None:
        self.is_exact = True
        """Whether no sum was split, so that the first solution is the least."""
        self._count, self._order = len(sizes), [v for v in order if sizes[v] > 1]
        self._sizes = [sizes[v] for v in self._order]
        # From here on, a variable is known by its place in the order, and axes are sorted by it.
        places = {v: place for place, v in enumerate(self._order)}
        self._buckets: list[list[Term]] = [[] for _ in self._order]
        self._bound = 0.0
        for variables, table in terms:
            own = [places[v] for v in variables if v in places]
            axes = sorted(range(len(own)), key=own.__getitem__)
            self._add(tuple(sorted(own)), table.squeeze().transpose(axes))
        self._sums = [self._eliminate(bucket) for bucket in self._buckets]

    def solutions(self, ceiling: Callable[[], float], detours: int) -> Iterator[list[int]]:
        """Assignments whose totals are below `ceiling`, which may fall between one and the next.

        It gives all of them, unless that takes more than `detours` steps beyond the first descent.
        """
        values, last = [0] * (len(self._order) + 1), len(self._order)
        waiting = [(self._bound, last, 0)]
        for _ in range(last + 1 + detours):
            while waiting and waiting[-1][0] >= ceiling():
                waiting.pop()
            if not waiting:
                return
            bound, place, values[place] = waiting.pop()
            if place == 0:
                chosen = dict(zip(self._order, values))
                yield [chosen.get(v, 0) for v in range(self._count)]
                continue
            bounds = np.full(self._sizes[place - 1], bound)
            for others, table in self._sums[place - 1]:
                at: tuple[slice | int, ...] = (slice(None), *(values[v] for v in others))
                row = table[at]
                bounds += row - row.min()
            ranked = sorted(zip(bounds.tolist(), itertools.count()), reverse=True)
            waiting += [(each, place - 1, value) for each, value in ranked]

    def first(self) -> list[int]:
        return next(self.solutions(lambda: math.inf, 0))

    def _add(self, variables: tuple[int, ...], table: Table) -> None:
        if variables:
            self._buckets[variables[0]].append((variables, table))
        else:
            self._bound += float(table)

    def _eliminate(self, bucket: list[Term]) -> list[Term]:
        """The bucket's sums, each with its variables but the first, which is eliminated."""
        groups: list[tuple[set[int], list[Term]]] = []
        for term in sorted(bucket, key=lambda term: -term[1].size):
            for variables, members in groups:
                joined = variables.union(term[0])
                if math.prod(self._sizes[v] for v in joined) <= costs.LARGEST_SEARCH_TABLE:
                    variables |= joined
                    members.append(term)
                    break
            else:
                groups.append((set(term[0]), [term]))
        sums = [self._sum(tuple(sorted(variables)), members) for variables, members in groups]
        if len(sums) > 1:
            self.is_exact, sums = False, _balanced(sums)
        for scope, table in sums:
            self._add(scope[1:], table.min(0))
        bucket.clear()
        return [(scope[1:], table) for scope, table in sums]

    def _sum(self, scope: tuple[int, ...], terms: list[Term]) -> Term:
        first, *others = (
            table.reshape([self._sizes[v] if v in own else 1 for v in scope])
            for own, table in reversed(terms)
        )
        return scope, sum(others, first)


def _balanced(sums: list[Term]) -> list[Term]:
    """Move costs between mini-buckets, so that they agree on the variables that they all have.

    Their total stays the same, and the bound gets tighter.
    """
    shared = set.intersection(*(set(scope) for scope, _ in sums))
    least = [
        table.min(tuple(k for k, v in enumerate(scope) if v not in shared), keepdims=True)
        for scope, table in sums
    ]
    mean = sum((each.ravel() for each in least[1:]), least[0].ravel()) / len(sums)
    return [(s, table + (mean.reshape(own.shape) - own)) for (s, table), own in zip(sums, least)]


def improved(
    sizes: Sequence[int], terms: Sequence[Term], order: Sequence[int], start: Sequence[int]
) -> list[int]:
    """The least assignment, or else the best mixture of `start` and an approximate one."""
    solver = Solver(sizes, terms, order)
    if solver.is_exact:
        return solver.first()
    kept = [list(dict.fromkeys(pair)) for pair in zip(start, solver.first())]
    narrow = ((own, table[np.ix_(*(kept[v] for v in own))]) for own, table in terms)
    mixture = Solver(list(map(len, kept)), narrow, order).first()
    return [values[k] for values, k in zip(kept, mixture)]


def total(terms: Iterable[Term], values: Sequence[int]) -> float:
    return math.fsum(table[tuple(values[v] for v in own)] for own, table in terms)
