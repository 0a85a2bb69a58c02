"""Dependence analysis: what can be proved about two accesses whenever they touch the same element.

Statements are numbered in program order, and a statement's number is its *step*.
"""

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
    SortRow,
    Store,
    loads_of,
)
from axloom.ir.expr import Guard, Guards, Read, Tensor, lookups_in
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

_CONCURRENT = (Mark.VECTORIZE, Mark.THREAD, Mark.BLOCK)


@dataclass(eq=False)
class EnclosingLoop:
    """One occurrence of a loop, since a variable or even a `For` can occur several times."""

    var: Var
    mark: Mark | None
    first: int
    last: int = 0
    """The loop spans the steps from `first` to `last`."""


@dataclass(frozen=True, eq=False)
class Scope:
    """The loops and conditions around a statement, outermost first."""

    loops: tuple[EnclosingLoop, ...] = ()
    guards: Guards = ()

    @cached_property
    def serial(self) -> tuple[EnclosingLoop, ...]:
        """The loops whose iterations one thread runs one after another."""
        return tuple(loop for loop in self.loops if loop.mark not in _CONCURRENT)

    def marked(self, *marks: Mark) -> set[Var]:
        return {loop.var for loop in self.loops if loop.mark in marks}

    def inside(self, loop: EnclosingLoop) -> Scope:
        return Scope((*self.loops, loop), self.guards)

    def under(self, conditions: tuple[Index, ...]) -> Scope:
        return Scope(self.loops, (*self.guards, *(Guard((each,)) for each in conditions)))


@dataclass(frozen=True, eq=False)
class Access:
    """A load or a store. The target of a combiner both reads and writes."""

    at: tuple[Index, ...]
    scope: Scope
    step: int
    reads: bool
    writes: bool


class AccessTable:
    def __init__(self, body: Block) -> None:
        self.accesses: dict[Tensor, list[Access]] = defaultdict(list)
        """In program order. Prefetches are left out, since they observe nothing."""
        self.barriers: dict[int, Scope] = {}
        self._step = -1
        self._visit(body, Scope())
        is_flat = any(isinstance(tensor, FlatView) for tensor in self.accesses)
        require(not is_flat, "flat indices must be recovered before accesses are compared")

    def _visit(self, block: Block, outside: Scope) -> None:
        for statement in block:
            self._step, scope = self._step + 1, outside
            if isinstance(statement, For) and statement.mark is Mark.COMBINE:
                self._visit_combination(statement, scope)
                continue
            if isinstance(statement, For):
                scope = scope.inside(EnclosingLoop(statement.var, statement.mark, self._step))
            self._add(loads_of(statement), scope, reads=True, writes=False)
            if isinstance(statement, Store):
                self._add(statement.targets, scope, statement.combiner is not None, writes=True)
            elif isinstance(statement, SortRow):
                at_once = EnclosingLoop(statement.var, Mark.VECTORIZE, self._step, self._step)
                self._add(statement.keys, scope.inside(at_once), reads=True, writes=True)
            elif isinstance(statement, Barrier):
                self.barriers[self._step] = scope
            elif isinstance(statement, For):
                self._visit(statement.body, scope.under(statement.conditions))
                scope.loops[-1].last = self._step
            elif isinstance(statement, If):
                self._visit(statement.then, scope.under(statement.conditions))
                fails = Guard(statement.conditions, holds=False)
                self._visit(statement.otherwise, Scope(scope.loops, (*scope.guards, fails)))

    def _visit_combination(self, loop: For, scope: Scope) -> None:
        """Each thread loads its own term, and every one of them stores the result."""
        (store,) = loop.body
        assert isinstance(store, Store)
        threads = EnclosingLoop(loop.var, Mark.THREAD, self._step, self._step + 1)
        self._step += 1
        self._add(store.loads, scope.inside(threads).under(loop.conditions), True, writes=False)
        self._add(store.targets, scope, reads=True, writes=True)

    def _add(self, elements: Iterable[Read], scope: Scope, reads: bool, writes: bool) -> None:
        for each in elements:
            self.accesses[each.tensor].append(Access(each.at, scope, self._step, reads, writes))


def common_loops(accesses: Sequence[Access]) -> tuple[EnclosingLoop, ...]:
    """The serial loops that enclose all of `accesses`."""
    first, *others = (access.scope.serial for access in accesses)
    return tuple(loop for loop in first if all(loop in other for other in others))


def reads_memory(indices: Iterable[Index]) -> bool:
    return any(lookups_in(indices))


def equal_variables(first: Access, second: Access, given: Collection[Var] = ()) -> set[Var]:
    """The variables that must be equal at both accesses for them to touch one element, assuming
    that those `given` are equal.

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
    """Whether every element that `load` gets from `store` is stored again before the load, in the
    same iteration of the loops around both and of the loops `also`.

    That holds if moving the store into the load's iteration changes neither its element nor its
    guards. The variables in `equal` are known to agree already.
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
        and all(is_unaffected(g.conditions, g in load.scope.guards) for g in store.scope.guards)
    )


def _is_known(atom: Atom, equal: set[Atom]) -> bool:
    return atom in equal or atom.variables <= equal


def _is_leading_digit(atom: Atom, left: Index, right: Index, equal: set[Atom]) -> bool:
    """Whether `left == right` forces `atom` to be equal on both sides, because one step of it moves
    the index further than all the unknown terms together can."""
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
    """All the accesses to one temporary, and what follows from them."""

    buffer: Tensor
    accesses: Sequence[Access]
    is_shared: bool
    barriers: Mapping[int, Scope]

    @cached_property
    def closed(self) -> tuple[EnclosingLoop, ...]:
        """The loops around all accesses that carry no value between iterations, outermost first."""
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
        """The loops in which a barrier separates one iteration's accesses from the next one's."""
        first, last = self.accesses[0].step, self.accesses[-1].step
        fences = [
            scope.serial
            for step, scope in self.barriers.items()
            if not first < step < last and all(_encloses(scope, a.scope) for a in self.accesses)
        ]
        return max(fences, key=len, default=())

    @cached_property
    def fixed(self) -> frozenset[Var]:
        """The variables that do not change while one copy of the buffer holds a live value."""
        return self._owners.union(loop.var for loop in self.closed)

    @cached_property
    def _owners(self) -> frozenset[Var]:
        """The GPU loops in which each iteration has its own copy of the buffer."""
        marks = (Mark.BLOCK,) if self.is_shared else (Mark.BLOCK, Mark.THREAD)
        return frozenset(set.intersection(*(a.scope.marked(*marks) for a in self.accesses)))

    def indices(self, axis: int) -> list[Index]:
        return [access.at[axis] for access in self.accesses]

    def origin(self, axis: int) -> Index:
        """The terms that every index of `axis` has, and that use only fixed variables."""
        first, *others = map(terms_of, self.indices(axis))
        return from_terms(
            term
            for term in first
            if all(term in other for other in others)
            and all(atom.variables <= self.fixed for atom in term[0])
            and not reads_memory(term[0])
        )


def usages_of(nest: LoopNest) -> list[Usage]:
    """One for each temporary that the nest accesses."""
    table = AccessTable(nest.body)
    return [
        Usage(buffer, table.accesses[buffer], buffer in nest.shared, table.barriers)
        for buffer in nest.temporaries
        if buffer in table.accesses
    ]


def _encloses(outer: Scope, inner: Scope) -> bool:
    return (
        set(outer.loops) <= set(inner.loops)
        and set(outer.guards) <= set(inner.guards)
        and not any(reads_memory(guard.conditions) for guard in outer.guards)
    )
