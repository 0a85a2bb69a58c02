"""Giving the loops that are tied to each other one variable."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, TypeVar

from axloom.ir.graph import Compute
from axloom.ir.index import Var
from axloom.ir.rewrite import Rewriter

Owner = TypeVar("Owner", bound=Hashable)


class LoopGroups(Generic[Owner]):
    """Sets of loops that are to be one. A loop is known by its owner and its variable there."""

    def __init__(self, loops: Iterable[tuple[Owner, Var]]) -> None:
        self.groups = {(owner, loop): {owner: loop} for owner, loop in loops}

    def tie(self, first: tuple[Owner, Var], second: tuple[Owner, Var]) -> bool:
        """Whether the two are now one. They cannot be if that would make two loops of one owner
        the same, or give a loop two extents other than 1."""
        kept, other = self.groups[first], self.groups[second]
        if kept is other:
            return True
        extents = {loop.extent for group in (kept, other) for loop in group.values()}
        if len(extents - {1}) > 1 or not kept.keys().isdisjoint(other):
            return False
        kept.update(other)
        self.groups.update(dict.fromkeys(other.items(), kept))
        return True


def with_loops(node: Compute, new: Mapping[Var, Var]) -> Compute:
    """`node` with other variables for its loops."""
    bindings = {old: 0 if old.extent == 1 else var for old, var in new.items()}
    return node.rewritten_over(tuple(new[loop] for loop in node.loops), Rewriter(bindings))
