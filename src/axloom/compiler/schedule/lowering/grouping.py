"""Which stages must stand in one loop, and in which order such groups run."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

Member = TypeVar("Member", bound=Hashable)


def ordered_groups(
    members: Sequence[Member],
    readers: Mapping[Member, Sequence[Member]],
    joins: Iterable[Sequence[Member]],
) -> list[list[Member]]:
    """Put the members of each of `joins` together, with whatever lies on a path between them.

    `members` are in dependency order, and the groups keep to it where they are free to.
    """
    bits = {member: 1 << number for number, member in enumerate(members)}
    reach = {m: sum({bits[m], *(bits[r] for r in readers[m] if r in bits)}) for m in members}
    is_joined = False
    for join in joins:
        is_joined, together = True, sum({bits[member] for member in join})
        for member in join:
            reach[member] |= together
    if not is_joined:
        return [[member] for member in members]
    for via in members:
        for member in members:
            if reach[member] & bits[via]:
                reach[member] |= reach[via]
    # Members that reach each other reach the same.
    groups: dict[int, list[Member]] = {}
    for member in members:
        groups.setdefault(reach[member], []).append(member)
    waiting = sorted(groups.values(), key=lambda group: bits[group[-1]])
    ordered = []
    while waiting:
        ready = next(
            group
            for group in waiting
            if not any(reach[other[0]] & bits[group[0]] for other in waiting if other is not group)
        )
        waiting.remove(ready)
        ordered.append(ready)
    return ordered
