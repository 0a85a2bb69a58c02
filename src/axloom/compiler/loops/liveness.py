"""When each local temporary holds values, so that others can have its memory for the rest.

A buffer is live from its first access to its last, and all through any loop that is not closed
for it. One whose last use is to give another, element for element, is overwritten in place:

    for j: b[j] = exp(a[j] - m)    # `b` takes over the memory of `a`
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from axloom.compiler.loops.accesses import Access
from axloom.compiler.loops.dependences import equal_variables
from axloom.compiler.loops.ir import Lifetime, Mark
from axloom.compiler.loops.shrinking import Resized
from axloom.compiler.loops.usage import Usage


def lifetimes_of(temporaries: Sequence[Resized]) -> tuple[Lifetime, ...]:
    local = [each for each in temporaries if not each.usage.is_shared]
    lifetimes: dict[Resized, Lifetime] = {}  # Each under the latest of its buffers.
    for new in sorted(local, key=lambda each: each.usage.accesses[0].step):
        lifetime = _own_lifetime(new)
        if old := next((each for each in lifetimes if _can_overwrite(new, each)), None):
            before = lifetimes.pop(old)
            lifetime = Lifetime((*before.buffers, new.buffer), before.first, lifetime.last)
        lifetimes[new] = lifetime
    return tuple(lifetimes.values())


def _own_lifetime(temporary: Resized) -> Lifetime:
    spans = [_steps_around(access, temporary.usage) for access in temporary.usage.accesses]
    return Lifetime((temporary.buffer,), spans[0][0], spans[-1][-1])


def _steps_around(access: Access, usage: Usage) -> range:
    """Those of the outermost loop around `access` that is not closed, or else its own."""
    for loop in access.place.loops:
        if loop.var not in usage.still:
            return range(loop.first, loop.last + 1)
    return range(access.step, access.step + 1)


def _can_overwrite(new: Resized, old: Resized) -> bool:
    store, *later = new.usage.accesses
    if (
        store.reads
        or old.usage.accesses[-1].step != store.step
        or (old.buffer.shape, old.buffer.dtype) != (new.buffer.shape, new.buffer.dtype)
        or old.usage.still != new.usage.still
    ):
        return False
    steps, store = _steps_around(store, new.usage), replace(store, at=new.position(store.at))
    each_element_once = equal_variables(store, store, new.usage.still).issuperset(
        loop.var for loop in store.place.loops
    )
    # A thread that comes back to an iteration of a parallel loop runs its statements again.
    may_be_repeated = not store.place.marked(Mark.PARALLEL) <= new.usage.still
    return (
        each_element_once
        and not may_be_repeated
        and not any(access.writes and access.step in steps for access in later)
        and all(
            access.step == store.step and not access.writes and old.position(access.at) == store.at
            for access in old.usage.accesses
            if access.step in steps
        )
    )
