"""Buffer compaction, after CINN's buffer-axis pass: each axis of a temporary keeps only the slices
that are live at one time.

    for i:                              for i:
      for j: t[i, j] = f(i, j)    =>      for j: t[0, j] = f(i, j)
      for j: use(t[i, j])                 for j: use(t[0, j])

A loop is *closed* for a buffer if no value passes from one of its iterations to another, which
`dependences.py` proves. Iterations of a closed loop can reuse memory, and every load still sees the
same store. So an axis that only closed loops index is *dropped*, as above. One whose indices share
a part made of closed loops is *shrunk* to the range of the rest. One that is used through a moving
window is *folded* into a ring buffer.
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
    map_statements,
    rewritten,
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
    """Drop, shrink and fold the axes of temporaries, and record their lifetimes."""
    nest, temporaries = _resized(nest, _fewest_slots)
    return replace(nest, lifetimes=_lifetimes(temporaries))


def drop_axes(nest: LoopNest) -> LoopNest:
    """Only drop axes: one that holds a single live slice gets extent 1."""
    return _resized(nest, _one_slot_or_all)[0]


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

    def change(statement: Statement) -> Statement | Block:
        # A prefetch is of a later slice, which no longer has an address of its own.
        is_stale = isinstance(statement, Prefetch) and statement.tensor in changed
        return () if is_stale else rewritten(statement, rewriter)

    buffers = {old: changed[old].buffer if old in changed else old for old in nest.temporaries}
    smaller = replace(
        nest,
        temporaries=tuple(buffers.values()),
        body=map_statements(nest.body, change) if changed else nest.body,
        shared=frozenset(buffers[old] for old in nest.shared),
        lifetimes=(),
    )
    return smaller, temporaries


@dataclass(frozen=True)
class Slots:
    """What is kept of an axis: `extent` elements from `start`, as a ring buffer if it `wraps`."""

    extent: Index
    start: Index = 0
    wraps: bool = False

    def slot_of(self, index: Index) -> Index:
        return (index - self.start) % self.extent if self.wraps else index - self.start

    def is_smaller(self, other: Slots) -> bool:
        """A constant extent counts as smaller than a symbolic one that may exceed it."""
        saving = other.extent - self.extent
        can_save = not is_nonnegative(-saving)
        return can_save and (isinstance(self.extent, int) or is_nonnegative(saving))


class Resized:
    """A temporary, and the smaller buffer that replaces it."""

    def __init__(self, usage: Usage, slots: Sequence[Slots]) -> None:
        self.usage, self._slots, old = usage, slots, usage.buffer
        is_same = all(each == Slots(extent) for each, extent in zip(slots, old.shape))
        shape = tuple(each.extent for each in slots)
        self.buffer = old if is_same else Tensor(old.name, shape, old.dtype)

    def position(self, at: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(each.slot_of(index) for each, index in zip(self._slots, at))


def _one_slot_or_all(usage: Usage, axis: int) -> Slots:
    """Drop the axis, if every access has the same index and only closed loops move it."""
    origin = usage.origin(axis)
    is_single = all(index == origin for index in usage.indices(axis))
    return Slots(1, origin) if is_single else Slots(usage.buffer.shape[axis])


def _fewest_slots(usage: Usage, axis: int) -> Slots:
    best, origin = _one_slot_or_all(usage, axis), usage.origin(axis)
    if best.extent == 1:
        return best
    span = None if origin == 0 else _span(index - origin for index in usage.indices(axis))
    shrunk = span and Slots(span.extent, origin + span.start)
    for slots in (shrunk, *_folds(usage, axis, origin)):
        best = slots if slots and slots.is_smaller(best) else best
    return best


def _span(indices: Iterable[Index]) -> Slots | None:
    """A range that holds every value of `indices`, if their bounds are known."""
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


def _folds(usage: Usage, axis: int, origin: Index) -> Iterator[Slots]:
    """Ring buffers for `axis`: one for each nest of loops that moves a window along it, starting
    just inside the closed loops."""
    if any(variables_of(a.at[axis]) & a.scope.marked(Mark.VECTORIZE) for a in usage.accesses):
        return  # A vector that wrapped around would need a gather.
    for store in (access for access in usage.accesses if access.writes):
        loops: list[EnclosingLoop] = []
        strides: list[int] = []
        for loop in store.scope.serial[len(usage.closed) :]:
            stride = stride_along(store.at[axis], loop.var)
            if not (isinstance(stride, int) and stride and _can_slide(usage, loop)):
                break
            loops.append(loop)
            strides.append(stride)
            if not _moves_one_way(loops, strides):
                break
            span = _span(
                access.at[axis] - origin - dot(_iteration(access, loops), strides)
                for access in usage.accesses
            )
            if span and isinstance(span.extent, int) and span.extent > 0:
                yield Slots(span.extent, origin, wraps=True)


def _can_slide(usage: Usage, loop: EnclosingLoop) -> bool:
    runs_in_order = loop.mark is not Mark.PARALLEL and (not usage.is_shared or loop in usage.fenced)
    return runs_in_order and any(a.reads and loop in a.scope.loops for a in usage.accesses)


def _moves_one_way(loops: Sequence[EnclosingLoop], strides: Sequence[int]) -> bool:
    """Whether the window never moves back: each stride covers the range of the inner loops."""
    direction = 1 if strides[0] > 0 else -1
    covered: Index = 0
    for loop, stride in reversed(list(zip(loops, strides))):
        if not is_nonnegative(stride * direction - covered):
            return False
        covered += stride * direction * _last_iteration(loop)
    return True


def _iteration(access: Access, loops: Sequence[EnclosingLoop]) -> Iterator[Index]:
    """The iteration of each loop at `access`. One before a loop counts as its first iteration, and
    one after it as its last."""
    for loop in loops:
        if loop in access.scope.loops:
            yield loop.var
        else:
            yield 0 if access.step < loop.first else _last_iteration(loop)


def _last_iteration(loop: EnclosingLoop) -> Index:
    return maximum(loop.var.extent - 1, 0)


def _lifetimes(temporaries: Sequence[Resized]) -> tuple[Lifetime, ...]:
    local = [each for each in temporaries if not each.usage.is_shared]
    lifetimes: dict[Resized, Lifetime] = {}  # Keyed by the latest buffer to use the memory.
    for new in sorted(local, key=lambda each: each.usage.accesses[0].step):
        spans = [_steps_around(access, new.usage) for access in new.usage.accesses]
        buffers: tuple[Tensor, ...] = (new.buffer,)
        first = spans[0][0]
        if old := next((each for each in lifetimes if _can_overwrite(new, each)), None):
            before = lifetimes.pop(old)
            buffers, first = (*before.buffers, new.buffer), before.first
        lifetimes[new] = Lifetime(buffers, first, spans[-1][-1])
    return tuple(lifetimes.values())


def _steps_around(access: Access, usage: Usage) -> range:
    """The steps of the outermost loop around `access` that is not closed, or else its own step."""
    for loop in access.scope.loops:
        if loop.var not in usage.fixed:
            return range(loop.first, loop.last + 1)
    return range(access.step, access.step + 1)


def _can_overwrite(new: Resized, old: Resized) -> bool:
    """Whether `new` can take over the memory of `old`, as in a last use `new[j] = f(old[j])`."""
    store, *later = new.usage.accesses
    if (
        store.reads
        or old.usage.accesses[-1].step != store.step
        or (old.buffer.shape, old.buffer.dtype) != (new.buffer.shape, new.buffer.dtype)
        or old.usage.fixed != new.usage.fixed
    ):
        return False
    steps, store = _steps_around(store, new.usage), replace(store, at=new.position(store.at))
    each_element_once = equal_variables(store, store, new.usage.fixed).issuperset(
        loop.var for loop in store.scope.loops
    )
    # A thread that comes back to an iteration of a parallel loop runs its statements again.
    may_be_repeated = not store.scope.marked(Mark.PARALLEL) <= new.usage.fixed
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
