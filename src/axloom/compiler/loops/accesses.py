"""Every access of a nest that has no bindings, with the loops and guards around it.

A *step* is a statement's number in the order of `statements_in`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom.compiler.loops.ir import Barrier, Block, For, If, Mark, Statement, Store, loads_of
from axloom.ir.expr import Tensor
from axloom.ir.guards import Guard, Guards
from axloom.ir.index import Index, Var

_AT_ONCE = (Mark.VECTORIZE, Mark.THREAD, Mark.BLOCK)


@dataclass(eq=False)
class Loop:
    """One place where a loop stands: a variable, and even a statement, can serve in several."""

    var: Var
    mark: Mark | None
    first: int
    last: int = 0
    """The steps that it spans."""


@dataclass(frozen=True, eq=False)
class Place:
    loops: tuple[Loop, ...] = ()
    guards: Guards = ()

    @cached_property
    def in_turn(self) -> tuple[Loop, ...]:
        """The loops whose iterations a thread takes one after another."""
        return tuple(loop for loop in self.loops if loop.mark not in _AT_ONCE)

    def marked(self, *marks: Mark) -> set[Var]:
        return {loop.var for loop in self.loops if loop.mark in marks}

    def under(self, conditions: tuple[Index, ...]) -> Place:
        return Place(self.loops, (*self.guards, *(Guard((each,)) for each in conditions)))


@dataclass(frozen=True, eq=False)
class Access:
    """A combiner's target both reads and writes."""

    at: tuple[Index, ...]
    place: Place
    step: int
    reads: bool
    writes: bool


class Survey:
    def __init__(self, body: Block) -> None:
        self.accesses: dict[Tensor, list[Access]] = defaultdict(list)
        """In the order of their steps. A prefetch is not among them, as it observes nothing."""
        self.barriers: dict[int, Place] = {}
        self._step = -1
        self._visit_all(body, Place())

    def _visit_all(self, block: Block, place: Place) -> None:
        for statement in block:
            self._step += 1
            self._visit(statement, place)

    def _visit(self, statement: Statement, place: Place) -> None:
        if isinstance(statement, For) and statement.mark is Mark.COMBINE:
            self._visit_combination(statement, place)
            return
        if isinstance(statement, For):
            place = Place(
                (*place.loops, Loop(statement.var, statement.mark, self._step)), place.guards
            )
        for load in loads_of(statement):
            self.accesses[load.tensor].append(Access(load.at, place, self._step, True, False))
        if isinstance(statement, Store):
            for target in statement.targets:
                access = Access(target.at, place, self._step, statement.combiner is not None, True)
                self.accesses[target.tensor].append(access)
        elif isinstance(statement, Barrier):
            self.barriers[self._step] = place
        elif isinstance(statement, For):
            self._visit_all(statement.body, place.under(statement.conditions))
            place.loops[-1].last = self._step
        elif isinstance(statement, If):
            self._visit_all(statement.then, place.under(statement.conditions))
            fails = Guard(statement.conditions, holds=False)
            self._visit_all(statement.otherwise, Place(place.loops, (*place.guards, fails)))

    def _visit_combination(self, loop: For, place: Place) -> None:
        """Each thread loads its own term, and every one of them stores the result."""
        (store,) = loop.body
        assert isinstance(store, Store)
        threads = Loop(loop.var, Mark.THREAD, self._step, self._step + 1)
        inside = Place((*place.loops, threads), place.guards).under(loop.conditions)
        self._step += 1
        for load in store.loads:
            self.accesses[load.tensor].append(Access(load.at, inside, self._step, True, False))
        for target in store.targets:
            self.accesses[target.tensor].append(Access(target.at, place, self._step, True, True))


def common_loops(accesses: Sequence[Access]) -> tuple[Loop, ...]:
    """The loops, taken in turn, that stand around them all."""
    first, *others = (access.place.in_turn for access in accesses)
    return tuple(loop for loop in first if all(loop in other for other in others))
