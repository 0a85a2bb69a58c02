"""Loop axes made by splitting and merging others.

They are interned: two tensors whose axes are built by the same steps from the same roots hold
the very same variables, so "these loops correspond" is `is`.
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
        # Once each: an axis merged again from its own pieces would else double them every time.
        self.ancestors = tuple(dict.fromkeys(a for parent in parents for a in lineage(parent)))
        self.roots = tuple(axis for axis in self.ancestors if not isinstance(axis, Derived))

    @staticmethod
    def identity(*args: Any) -> Any:
        return args

    def made_from(self, *parents: Var) -> Var:
        """The result of the same step on other axes."""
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
    """`axis` and all that it is made from, nearest first."""
    return (axis, *axis.ancestors) if isinstance(axis, Derived) else (axis,)


def sources(axis: Var, among: Iterable[Var]) -> set[Var]:
    """Those of `among` that `axis` is, or is made from."""
    return set(lineage(axis)).intersection(among)


def roots(axis: Var) -> tuple[Var, ...]:
    return axis.roots if isinstance(axis, Derived) else (axis,)


def restricted(axis: Var, kept: Container[Var]) -> Var | None:
    """`axis`, had it been made from `kept` alone: merging with anything else is no step."""
    if axis in kept or all(root in kept for root in roots(axis)):
        return axis
    if not isinstance(axis, Derived):
        return None
    parents = [part for parent in axis.parents if (part := restricted(parent, kept))]
    if len(parents) == len(axis.parents):
        return axis.made_from(*parents)
    return parents[0] if parents else None


def replaced(axis: Var, new: Mapping[Var, Var]) -> Var:
    """`axis`, made by the same steps from the replacements of some of its ancestors."""
    if axis in new or not isinstance(axis, Derived):
        return new.get(axis, axis)
    return axis.made_from(*(replaced(parent, new) for parent in axis.parents))


def unsplit(axis: Var) -> Var:
    """The axis that `axis` was cut from by splits alone."""
    while isinstance(axis, Outer | Inner):
        axis = axis.whole
    return axis


def significance(axis: Var) -> tuple[bool, ...]:
    """Sorts the pieces of one axis from the outermost to the innermost."""
    if isinstance(axis, Outer | Inner):
        return (*significance(axis.whole), isinstance(axis, Inner))
    return ()


def values_of(loops: Iterable[Var]) -> Mapping[Var, Index]:
    """Every axis that `loops` are made from, in terms of them. An absent piece counts as 0."""
    return _values_of(tuple(loops))


@lru_cache(maxsize=256)
def _values_of(loops: tuple[Var, ...]) -> Mapping[Var, Index]:
    values: dict[Var, Index] = {loop: 0 if loop.extent == 1 else loop for loop in loops}
    derived = {axis for loop in values for axis in lineage(loop) if isinstance(axis, Derived)}
    # An axis is younger than its parents, so this order finishes each before it is used.
    for axis in sorted(derived, key=lambda axis: -axis.serial):
        if isinstance(axis, Merged):
            values[axis.outer] = values[axis] // axis.inner.extent
            values[axis.inner] = values[axis] % axis.inner.extent
        elif isinstance(axis, Outer | Inner):
            step = axis.factor if isinstance(axis, Outer) else 1
            values[axis.whole] = values.get(axis.whole, 0) + values[axis] * step
    return values


def position_along(axis: Var, known: dict[Var, Index]) -> Index:
    """The value of `axis`, from those of axes that it is made from."""
    if axis in known:
        return known[axis]
    if isinstance(axis, Merged):
        outer, inner = (position_along(parent, known) for parent in axis.parents)
        return outer * axis.inner.extent + inner
    assert isinstance(axis, Outer | Inner)
    whole = position_along(axis.whole, known)
    return whole // axis.factor if isinstance(axis, Outer) else whole % axis.factor
