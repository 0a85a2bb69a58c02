"""What is proved about two accesses, at times when they touch the same element."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from axloom.compiler.loops.accesses import Access, common_loops
from axloom.ir.expr import lookups_in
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
