"""How far a temporary's values travel, which is what every way of shrinking it rests on.

A loop is *closed* for a buffer if it stands around all its accesses, and each load gets a value
that was stored in the same iteration of that loop and of those around it. Each iteration may then
lay the buffer out in its own way, and between iterations it holds nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom.compiler.loops.accesses import Access, Loop, Place, Survey, common_loops
from axloom.compiler.loops.dependences import equal_variables, is_stored_anew, reads_memory
from axloom.compiler.loops.ir import LoopNest, Mark
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Var, from_terms, terms_of


@dataclass(frozen=True, eq=False)
class Usage:
    buffer: Tensor
    accesses: Sequence[Access]
    is_shared: bool
    barriers: Mapping[int, Place]

    @cached_property
    def closed(self) -> tuple[Loop, ...]:
        """Outermost first."""
        loops = self.fenced if self.is_shared else common_loops(self.accesses)
        stores = [access for access in self.accesses if not access.reads]
        loads = [access for access in self.accesses if access.reads]
        for store, load in itertools.product(stores, loads):
            equal = equal_variables(store, load, self._owners)
            crossed = [depth for depth, loop in enumerate(loops) if loop.var not in equal]
            if crossed and not is_stored_anew(store, load, equal):
                loops = loops[: crossed[0]]
        return loops

    @cached_property
    def fenced(self) -> tuple[Loop, ...]:
        """The loops in which a barrier parts one iteration's accesses from the next one's."""
        first, last = self.accesses[0].step, self.accesses[-1].step
        fences = [
            place.in_turn
            for step, place in self.barriers.items()
            if not first < step < last and all(_encloses(place, a.place) for a in self.accesses)
        ]
        return max(fences, key=len, default=())

    @cached_property
    def still(self) -> frozenset[Var]:
        """The variables that do not change while one copy of the buffer holds a value."""
        return self._owners.union(loop.var for loop in self.closed)

    @cached_property
    def _owners(self) -> frozenset[Var]:
        """The loops each of whose iterations has a copy to itself."""
        marks = (Mark.BLOCK,) if self.is_shared else (Mark.BLOCK, Mark.THREAD)
        return frozenset(set.intersection(*(a.place.marked(*marks) for a in self.accesses)))

    def indices(self, axis: int) -> list[Index]:
        return [access.at[axis] for access in self.accesses]

    def origin(self, axis: int) -> Index:
        """The terms that every index of `axis` has, and that stand still."""
        first, *others = map(terms_of, self.indices(axis))
        return from_terms(
            term
            for term in first
            if all(term in other for other in others)
            and all(atom.variables <= self.still for atom in term[0])
            and not reads_memory(term[0])
        )


def usages_of(nest: LoopNest) -> list[Usage]:
    """Of the temporaries that are used at all."""
    survey = Survey(nest.body)
    return [
        Usage(buffer, survey.accesses[buffer], buffer in nest.shared, survey.barriers)
        for buffer in nest.temporaries
        if buffer in survey.accesses
    ]


def _encloses(outer: Place, inner: Place) -> bool:
    return (
        set(outer.loops) <= set(inner.loops)
        and set(outer.guards) <= set(inner.guards)
        and not any(reads_memory(guard.conditions) for guard in outer.guards)
    )
