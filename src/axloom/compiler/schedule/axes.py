"""Loop axes that are made by splitting and merging others. An original axis is a *root*.

Derived axes are interned. Two tensors whose loops come from the same roots by the same steps
therefore hold the same objects, and `is` tests whether loops correspond.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from functools import lru_cache
from typing import Any

from axloom.ir.index import Index, Var, ceil_div


class Derived(Var):
    def __init__(self, name: str, extent: Index, *parents: Var) -> None:
        super().__init__(name, extent)
        self.parents = parents
        # Without duplicates, or merging an axis's own pieces would double the list each time.
        self.ancestors = tuple(dict.fromkeys(a for parent in parents for a in lineage(parent)))
        self.roots = tuple(axis for axis in self.ancestors if not isinstance(axis, Derived))

    @staticmethod
    def identity(*args: Any) -> Any:
        return args

    def made_from(self, *parents: Var) -> Var:
        """The result of the same split or merge on other axes."""
        raise NotImplementedError


class Outer(Derived):
    def __init__(self, whole: Var, factor: int) -> None:
        super().__init__(f"{whole.name}o", ceil_div(whole.extent, factor), whole)
        self.whole, self.factor = whole, factor

    def made_from(self, *parents: Var) -> Var:
        return Outer(parents[0], self.factor)


class Inner(Derived):
    def __init__(self, whole: Var, factor: int) -> None:
        super().__init__(f"{whole.name}i", factor, whole)
        self.whole, self.factor = whole, factor

    def made_from(self, *parents: Var) -> Var:
        return Inner(parents[0], self.factor)


class Merged(Derived):
    def __init__(self, outer: Var, inner: Var) -> None:
        super().__init__(f"{outer.name}_{inner.name}", outer.extent * inner.extent, outer, inner)
        self.outer, self.inner = outer, inner

    def made_from(self, *parents: Var) -> Var:
        return Merged(*parents)


def lineage(axis: Var) -> tuple[Var, ...]:
    """`axis` and all its ancestors, nearest first."""
    return (axis, *axis.ancestors) if isinstance(axis, Derived) else (axis,)


def sources(axis: Var, among: Iterable[Var]) -> set[Var]:
    """Those of `among` that `axis` is, or is made from."""
    return set(lineage(axis)).intersection(among)


def roots(axis: Var) -> tuple[Var, ...]:
    return axis.roots if isinstance(axis, Derived) else (axis,)


def restricted(axis: Var, kept: Container[Var]) -> Var | None:
    """What `axis` would be if only the roots `kept` existed, or None if it has none of them."""
    if axis in kept or all(root in kept for root in roots(axis)):
        return axis
    if not isinstance(axis, Derived):
        return None
    parents = [part for parent in axis.parents if (part := restricted(parent, kept))]
    if len(parents) == len(axis.parents):
        return axis.made_from(*parents)
    return parents[0] if parents else None


def replaced(axis: Var, new: Mapping[Var, Var]) -> Var:
    """`axis`, derived by the same steps after some of its ancestors are replaced."""
    if axis in new or not isinstance(axis, Derived):
        return new.get(axis, axis)
    return axis.made_from(*(replaced(parent, new) for parent in axis.parents))


def unsplit(axis: Var) -> Var:
    """The axis that `axis` was cut from by splits alone."""
    while isinstance(axis, (Outer, Inner)):
        axis = axis.whole
    return axis


def significance(axis: Var) -> tuple[bool, ...]:
    """A sort key that orders the pieces of a split axis from outermost to innermost."""
    if isinstance(axis, (Outer, Inner)):
        return (*significance(axis.whole), isinstance(axis, Inner))
    return ()


def values_of(loops: Iterable[Var]) -> Mapping[Var, Index]:
    """The value of every ancestor of `loops` in terms of them. A missing piece counts as 0."""
    return _values_of(tuple(loops))


@lru_cache(maxsize=256)
def _values_of(loops: tuple[Var, ...]) -> Mapping[Var, Index]:
    values: dict[Var, Index] = {loop: 0 if loop.extent == 1 else loop for loop in loops}
    derived = {axis for loop in values for axis in lineage(loop) if isinstance(axis, Derived)}
    # An axis is created after its parents, so in this order each value is complete before its use.
    for axis in sorted(derived, key=lambda axis: -axis.serial):
        if isinstance(axis, Merged):
            values[axis.outer] = values[axis] // axis.inner.extent
            values[axis.inner] = values[axis] % axis.inner.extent
        elif isinstance(axis, (Outer, Inner)):
            step = axis.factor if isinstance(axis, Outer) else 1
            values[axis.whole] = values.get(axis.whole, 0) + values[axis] * step
    return values


def position_along(axis: Var, known: dict[Var, Index]) -> Index:
    """The value of `axis`, given the values of its ancestors."""
    if axis in known:
        return known[axis]
    if isinstance(axis, Merged):
        outer, inner = (position_along(parent, known) for parent in axis.parents)
        return outer * axis.inner.extent + inner
    assert isinstance(axis, (Outer, Inner))
    whole = position_along(axis.whole, known)
    return whole // axis.factor if isinstance(axis, Outer) else whole % axis.factor
