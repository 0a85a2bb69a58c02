"""Buffer compaction: each axis of a temporary keeps only the slices that are live at one time.

    for i:                              for i:
      for j: t[i, j] = f(i, j)    =>      for j: t[0, j] = f(i, j)
      for j: use(t[i, j])                 for j: use(t[0, j])

`usage.py` proves which loops no value crosses. `shrinking.py` and `folding.py` say from that what
an axis can be cut down to, and `liveness.py` which temporaries can share memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from axloom.compiler.loops.dependences import (
    Access,
    EnclosingLoop,
    Usage,
    equal_variables,
    reads_memory,
    usages_of,
)
from axloom.compiler.loops.ir import (
    Block,
    Lifetime,
    LoopNest,
    Mark,
    Prefetch,
    Statement,
    blocks_of,
    rewritten,
    with_blocks,
    without_bindings,
)
from axloom.ir.expr import Expr, Read, Tensor
from axloom.ir.index import (
    Index,
    bounds_of,
    dot,
    is_nonnegative,
    maximum,
    minimum,
    stride_along,
    variables_of,
)
from axloom.ir.rewrite import Rewriter


def compact(nest: LoopNest) -> LoopNest:
    """Drop, shrink and fold axes, and record the temporaries' lifetimes."""
    nest, temporaries = _resized(nest, _fewest_slots)
    return replace(nest, lifetimes=lifetimes_of(temporaries))


def drop_axes(nest: LoopNest) -> LoopNest:
    """The first step of `compact` alone: an axis that holds one live slice gets extent 1."""
    return _resized(nest, _one_slot_or_all)[0]


def _one_slot_or_all(usage: Usage, axis: int) -> Slots:
    return single_slice(usage, axis) or Slots(usage.buffer.shape[axis])


def _fewest_slots(usage: Usage, axis: int) -> Slots:
    best = _one_slot_or_all(usage, axis)
    if best.extent != 1:
        for slots in (live_part(usage, axis), *windows(usage, axis)):
            best = slots if slots and slots.is_smaller(best) else best
    return best


def _resized(
    nest: LoopNest, choose: Callable[[Usage, int], Slots]
) -> tuple[LoopNest, list[Resized]]:
    nest = without_bindings(nest)
    temporaries = [
        Resized(usage, [choose(usage, axis) for axis in range(len(usage.buffer.shape))])
        for usage in usages_of(nest)
    ]
    changed = {t.usage.buffer: t for t in temporaries if t.buffer is not t.usage.buffer}

    def moved(expr: Expr) -> Expr:
        if isinstance(expr, Read) and (resized := changed.get(expr.tensor)):
            return resized.buffer[resized.position(expr.at)]
        return expr

    rewriter = Rewriter(replace=moved)

    def visit(block: Block) -> Iterator[Statement]:
        for statement in block:
            # A prefetch names a later slice, which no longer has a place of its own.
            if not (isinstance(statement, Prefetch) and statement.tensor.storage in changed):
                inner = [tuple(visit(child)) for child in blocks_of(statement)]
                yield with_blocks(rewritten(statement, rewriter), inner)

    buffers = {old: changed[old].buffer if old in changed else old for old in nest.temporaries}
    smaller = replace(
        nest,
        temporaries=tuple(buffers.values()),
        body=tuple(visit(nest.body)) if changed else nest.body,
        shared=frozenset(buffers[old] for old in nest.shared),
        lifetimes=(),
    )
    return smaller, temporaries


@dataclass(frozen=True)
class Slots:
    """What is kept of an axis: `extent` elements from `start`, or from anywhere if they wrap."""

    extent: Index
    start: Index = 0
    wraps: bool = False

    def slot_of(self, index: Index) -> Index:
        return (index - self.start) % self.extent if self.wraps else index - self.start

    def is_smaller(self, other: Slots) -> bool:
        """A constant counts as smaller than a size that may grow past it."""
        saving = other.extent - self.extent
        can_save = not is_nonnegative(-saving)
        return can_save and (isinstance(self.extent, int) or is_nonnegative(saving))


class Resized:
    """A temporary with what is kept of each axis."""

    def __init__(self, usage: Usage, slots: Sequence[Slots]) -> None:
        self.usage, self._slots, old = usage, slots, usage.buffer
        is_same = all(each == Slots(extent) for each, extent in zip(slots, old.shape))
        shape = tuple(each.extent for each in slots)
        self.buffer = old if is_same else Tensor(old.name, shape, old.dtype)

    def position(self, at: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(each.slot_of(index) for each, index in zip(self._slots, at))


def single_slice(usage: Usage, axis: int) -> Slots | None:
    """One slot, if all accesses have one index that stands still."""
    origin = usage.origin(axis)
    return Slots(1, origin) if all(index == origin for index in usage.indices(axis)) else None


def live_part(usage: Usage, axis: int) -> Slots | None:
    origin = usage.origin(axis)
    span = None if origin == 0 else span_of(index - origin for index in usage.indices(axis))
    return span and Slots(span.extent, origin + span.start)


def span_of(indices: Iterable[Index]) -> Slots | None:
    """A range that holds every value that they can take."""
    lows, highs = [], []
    for index in dict.fromkeys(indices):
        low, high = bounds_of(index)
        if low is None or high is None or reads_memory([index]):
            return None
        lows.append(low)
        highs.append(high)
    start = functools.reduce(minimum, lows)
    extent = functools.reduce(maximum, highs) - start + 1
    return Slots(extent, start) if is_nonnegative(extent) else None


def windows(usage: Usage, axis: int) -> Iterator[Slots]:
    """One for each nest of loops, right inside the closed ones, that slides along `axis`."""
    if any(_has_lanes(access, axis) for access in usage.accesses):
        return  # A vector that wrapped around would need a gather.
    for store in (access for access in usage.accesses if access.writes):
        loops: list[EnclosingLoop] = []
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


def _can_slide(usage: Usage, loop: EnclosingLoop) -> bool:
    runs_in_order = loop.mark is not Mark.PARALLEL and (not usage.is_shared or loop in usage.fenced)
    return runs_in_order and any(a.reads and loop in a.place.loops for a in usage.accesses)


def _moves_one_way(loops: Sequence[EnclosingLoop], strides: Sequence[int]) -> bool:
    """Whether a step of each loop makes up for those inside it starting again."""
    direction = 1 if strides[0] > 0 else -1
    covered: Index = 0
    for loop, stride in reversed(list(zip(loops, strides))):
        if not is_nonnegative(stride * direction - covered):
            return False
        covered += stride * direction * _last_iteration(loop)
    return True


def _iteration(access: Access, loops: Sequence[EnclosingLoop]) -> Iterator[Index]:
    for loop in loops:
        if loop in access.place.loops:
            yield loop.var
        else:
            yield 0 if access.step < loop.first else _last_iteration(loop)


def _last_iteration(loop: EnclosingLoop) -> Index:
    return maximum(loop.var.extent - 1, 0)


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
