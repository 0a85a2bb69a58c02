"""What is proved about two accesses, at times when they touch the same element."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from axloom.compiler.loops.flat import FlatView
from axloom.compiler.loops.ir import (
    Barrier,
    Block,
    For,
    If,
    LoopNest,
    Mark,
    Statement,
    Store,
    loads_of,
)
from axloom.ir.expr import Guard, Guards, Tensor, lookups_in
from axloom.ir.index import (
    Atom,
    Index,
    Var,
    atoms_of,
    bounds_of,
    from_terms,
    is_nonnegative,
    terms_of,
    variables_of,
)
from axloom.ir.verify import require

_AT_ONCE = (Mark.VECTORIZE, Mark.THREAD, Mark.BLOCK)


@dataclass(eq=False)
class EnclosingLoop:
    """One place where a loop stands: a variable, and even a statement, can serve in several."""

    var: Var
    mark: Mark | None
    first: int
    last: int = 0
    """The steps that it spans."""


@dataclass(frozen=True, eq=False)
class Scope:
    loops: tuple[EnclosingLoop, ...] = ()
    guards: Guards = ()

    @cached_property
    def in_turn(self) -> tuple[EnclosingLoop, ...]:
        """The loops whose iterations a thread takes one after another."""
        return tuple(loop for loop in self.loops if loop.mark not in _AT_ONCE)

    def marked(self, *marks: Mark) -> set[Var]:
        return {loop.var for loop in self.loops if loop.mark in marks}

    def under(self, conditions: tuple[Index, ...]) -> Scope:
        return Scope(self.loops, (*self.guards, *(Guard((each,)) for each in conditions)))


@dataclass(frozen=True, eq=False)
class Access:
    """A combiner's target both reads and writes."""

    at: tuple[Index, ...]
    place: Scope
    step: int
    reads: bool
    writes: bool


class AccessTable:
    def __init__(self, body: Block) -> None:
        self.accesses: dict[Tensor, list[Access]] = defaultdict(list)
        """In the order of their steps. A prefetch is not among them, as it observes nothing."""
        self.barriers: dict[int, Scope] = {}
        self._step = -1
        self._visit_all(body, Scope())
        is_flat = any(isinstance(tensor, FlatView) for tensor in self.accesses)
        require(not is_flat, "flat indices must be recovered before accesses are compared")

    def _visit_all(self, block: Block, place: Scope) -> None:
        for statement in block:
            self._step += 1
            self._visit(statement, place)

    def _visit(self, statement: Statement, place: Scope) -> None:
        if isinstance(statement, For) and statement.mark is Mark.COMBINE:
            self._visit_combination(statement, place)
            return
        if isinstance(statement, For):
            place = Scope(
                (*place.loops, EnclosingLoop(statement.var, statement.mark, self._step)),
                place.guards,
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
            self._visit_all(statement.otherwise, Scope(place.loops, (*place.guards, fails)))

    def _visit_combination(self, loop: For, place: Scope) -> None:
        """Each thread loads its own term, and every one of them stores the result."""
        (store,) = loop.body
        assert isinstance(store, Store)
        threads = EnclosingLoop(loop.var, Mark.THREAD, self._step, self._step + 1)
        inside = Scope((*place.loops, threads), place.guards).under(loop.conditions)
        self._step += 1
        for load in store.loads:
            self.accesses[load.tensor].append(Access(load.at, inside, self._step, True, False))
        for target in store.targets:
            self.accesses[target.tensor].append(Access(target.at, place, self._step, True, True))


def common_loops(accesses: Sequence[Access]) -> tuple[EnclosingLoop, ...]:
    """The loops, taken in turn, that stand around them all."""
    first, *others = (access.place.in_turn for access in accesses)
    return tuple(loop for loop in first if all(loop in other for other in others))


def reads_memory(indices: Iterable[Index]) -> bool:
    return any(lookups_in(indices))


def equal_variables(first: Access, second: Access, given: Collection[Var] = ()) -> set[Var]:
    """Those that have one value at both accesses, if `given` do.

    `t[i]` and `t[i]` agree on `i`. `t[8*o + a]` and `t[8*o + b]` agree on `o` if a, b < 8.
    """
    equal: set[Atom] = set(given)
    equal.update(a for a, b in zip(first.at, second.at) if a is b and isinstance(a, Var))
    axes = [pair for pair in zip(first.at, second.at) if not reads_memory(pair)]
    while found := {
        atom
        for left, right in axes
        for atom in atoms_of(left)
        if not _is_known(atom, equal)
        and atom in atoms_of(right)
        and _is_leading_digit(atom, left, right, equal)
    }:
        equal |= found
    return {atom for atom in equal if isinstance(atom, Var)}


def is_stored_anew(
    store: Access, load: Access, equal: Collection[Var], also: Collection[Var] = ()
) -> bool:
    """Whether each element that `store` ever gives `load` is stored again before `load`, in the
    same iteration of the loops that the two share and of `also`.

    It is, if moving the store into the load's iteration changes neither the element nor whether
    the store runs. `equal` are the variables that need not move.
    """
    moved = {loop.var for loop in common_loops([store, load])}.union(also).difference(equal)
    as_at_load = moved.union(equal)

    def is_unaffected(indices: tuple[Index, ...], load_has_them: bool) -> bool:
        used = {variable for index in indices for variable in variables_of(index)}
        is_safe = used.isdisjoint(moved) or (load_has_them and used <= as_at_load)
        return is_safe and not reads_memory(indices)

    return (
        store.step < load.step
        and all(is_unaffected((own,), own == other) for own, other in zip(store.at, load.at))
        and all(is_unaffected(g.conditions, g in load.place.guards) for g in store.place.guards)
    )


def _is_known(atom: Atom, equal: set[Atom]) -> bool:
    return atom in equal or atom.variables <= equal


def _is_leading_digit(atom: Atom, left: Index, right: Index, equal: set[Atom]) -> bool:
    """Whether one step of `atom` moves both indices further than all else can make up for."""
    known, steps = [], []
    for monomial, coefficient in terms_of(left):
        if all(_is_known(factor, equal) for factor in monomial):
            known.append((monomial, coefficient))
        elif [factor for factor in monomial if factor.variables] == [atom]:
            steps.append((tuple(f for f in monomial if f is not atom), coefficient))
    stride = from_terms(steps)
    alike = from_terms(known) + stride * atom
    (low, high), (other_low, other_high) = bounds_of(left - alike), bounds_of(right - alike)
    if low is None or high is None or other_low is None or other_high is None:
        return False
    distance = stride if is_nonnegative(stride) else -stride
    return all(is_nonnegative(distance - 1 - gap) for gap in (high - other_low, other_high - low))


@dataclass(frozen=True, eq=False)
class Usage:
    buffer: Tensor
    accesses: Sequence[Access]
    is_shared: bool
    barriers: Mapping[int, Scope]

    @cached_property
    def closed(self) -> tuple[EnclosingLoop, ...]:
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
    def fenced(self) -> tuple[EnclosingLoop, ...]:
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
    survey = AccessTable(nest.body)
    return [
        Usage(buffer, survey.accesses[buffer], buffer in nest.shared, survey.barriers)
        for buffer in nest.temporaries
        if buffer in survey.accesses
    ]


def _encloses(outer: Scope, inner: Scope) -> bool:
    return (
        set(outer.loops) <= set(inner.loops)
        and set(outer.guards) <= set(inner.guards)
        and not any(reads_memory(guard.conditions) for guard in outer.guards)
    )
