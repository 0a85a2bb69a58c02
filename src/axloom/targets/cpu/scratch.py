"""Where a thread keeps its temporaries: small ones on the stack, the others in one arena."""

from __future__ import annotations

from axloom.compiler.loops.ir import Lifetime, LoopNest
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, ceil_div, hint, is_nonnegative, maximum
from axloom.ir.work import example_bytes
from axloom.runtime.abi import ALIGNMENT

_STACK_BYTES = 2048
"""Temporaries up to this size go on the stack, from where LLVM lifts them into registers."""
_FRAME_BYTES = 64 << 10
"""And no more than this in all, the smallest first, since a thread's stack may be small."""


def scratch_layout(nest: LoopNest) -> tuple[dict[Tensor, Index], Index]:
    """Where each large temporary lies in a thread's scratch, and the bytes that they take.

    Each takes the lowest place that is proved free for its lifetime, at every size.
    """
    placed: list[tuple[Lifetime, Index, Index]] = []
    total: Index = 0
    for lifetime in sorted(_large_lifetimes(nest), key=lambda t: -example_bytes(t.buffers[0])):
        size = ceil_div(_bytes(lifetime.buffers[0]), ALIGNMENT) * ALIGNMENT
        taken = [(start, end) for other, start, end in placed if other.overlaps(lifetime)]
        free = (
            place
            for place in sorted([0, *(end for _, end in taken)], key=hint)
            if all(is_nonnegative(place - b) or is_nonnegative(a - place - size) for a, b in taken)
        )
        start = next(free, total)
        placed.append((lifetime, start, start + size))
        total = maximum(total, start + size)
    return {buffer: start for lifetime, start, _ in placed for buffer in lifetime.buffers}, total


def example_scratch_bytes(nest: LoopNest) -> int:
    """All that one thread holds at the example sizes, on the stack too."""
    offsets, total = scratch_layout(nest)
    return hint(total) + sum(example_bytes(t) for t in nest.temporaries if t not in offsets)


def _large_lifetimes(nest: LoopNest) -> list[Lifetime]:
    known = {buffer for lifetime in nest.lifetimes for buffer in lifetime.buffers}
    end = max((lifetime.last for lifetime in nest.lifetimes), default=0)
    lasting = (Lifetime((buffer,), 0, end) for buffer in nest.temporaries if buffer not in known)
    lifetimes = [*nest.lifetimes, *lasting]
    small = (each for each in lifetimes if _fits_stack(each.buffers[0]))
    on_stack, room = set(), _FRAME_BYTES
    for lifetime in sorted(small, key=lambda each: example_bytes(each.buffers[0])):
        room -= sum(map(example_bytes, lifetime.buffers))
        if room >= 0:
            on_stack.add(lifetime.buffers[0])
    return [each for each in lifetimes if each.buffers[0] not in on_stack]


def _fits_stack(buffer: Tensor) -> bool:
    size = _bytes(buffer)
    return isinstance(size, int) and size <= _STACK_BYTES


def _bytes(buffer: Tensor) -> Index:
    return buffer.size * buffer.dtype.itemsize
