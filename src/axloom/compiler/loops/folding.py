"""Storage folding: an axis along which a window slides needs only the window's width.

    t[0] = a                          t[0] = a
    for i:                     =>     for i:
      t[i + 1] = f(i)                   t[(i + 1) % 2] = f(i)
      use(t[i], t[i + 1])               use(t[i % 2], t[(i + 1) % 2])

Let every access lie in a window of width w that only ever moves one way. An element that is still
to be read has been in the window ever since it was stored, so whatever else is stored meanwhile is
less than w from it, and takes another slot. What comes before the loop counts as part of its first
iteration, and what comes after as part of its last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from axloom.compiler.loops.accesses import Access, Loop
from axloom.compiler.loops.ir import Mark
from axloom.compiler.loops.shrinking import Slots, span_of
from axloom.compiler.loops.usage import Usage
from axloom.ir.index import Index, dot, is_nonnegative, maximum, stride_along, variables_of


def windows(usage: Usage, axis: int) -> Iterator[Slots]:
    """One for each nest of loops, right inside the closed ones, that slides along `axis`."""
    if any(_has_lanes(access, axis) for access in usage.accesses):
        return  # A vector that wrapped around would need a gather.
    for store in (access for access in usage.accesses if access.writes):
        loops: list[Loop] = []
        strides: list[int] = []
        for loop in store.place.in_turn[len(usage.closed) :]:
            stride = stride_along(store.at[axis], loop.var)
            if not (isinstance(stride, int) and stride and _can_slide(usage, loop)):
                break
            loops.append(loop)
            strides.append(stride)
            if not _moves_one_way(loops, strides):
                break
            origin = usage.origin(axis)
            span = span_of(
                access.at[axis] - origin - dot(_iteration(access, loops), strides)
                for access in usage.accesses
            )
            if span and isinstance(span.extent, int) and span.extent > 0:
                yield Slots(span.extent, origin, wraps=True)


def _has_lanes(access: Access, axis: int) -> bool:
    return not variables_of(access.at[axis]).isdisjoint(access.place.marked(Mark.VECTORIZE))


def _can_slide(usage: Usage, loop: Loop) -> bool:
    runs_in_order = loop.mark is not Mark.PARALLEL and (not usage.is_shared or loop in usage.fenced)
    return runs_in_order and any(a.reads and loop in a.place.loops for a in usage.accesses)


def _moves_one_way(loops: Sequence[Loop], strides: Sequence[int]) -> bool:
    """Whether a step of each loop makes up for those inside it starting again."""
    direction = 1 if strides[0] > 0 else -1
    covered: Index = 0
    for loop, stride in reversed(list(zip(loops, strides))):
        if not is_nonnegative(stride * direction - covered):
            return False
        covered += stride * direction * _last_iteration(loop)
    return True


def _iteration(access: Access, loops: Sequence[Loop]) -> Iterator[Index]:
    for loop in loops:
        if loop in access.place.loops:
            yield loop.var
        else:
            yield 0 if access.step < loop.first else _last_iteration(loop)


def _last_iteration(loop: Loop) -> Index:
    return maximum(loop.var.extent - 1, 0)
