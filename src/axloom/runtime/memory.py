"""Memory for outputs and arenas: reuse of dead blocks, and advice to the operating system.

The page faults on a fresh output cost more than computing it, which is why blocks are recycled.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from axloom.errors import OutOfMemoryError
from axloom.runtime.abi import ALIGNMENT

SMALLEST_RECYCLED = 128 << 10
"""From this size on, the C library may take fresh pages from the system for each allocation."""
POOL_BYTES = 256 << 20
_MOST_SIZES = 64
"""Where sizes keep changing, the pool would otherwise fill with blocks that never fit again."""
_MOST_TRIES = 32
"""Bounds the search for a free block when a program keeps all its outputs."""
_HUGE_PAGE = 2 << 20
_BLOCK_BYTES = 16 * _HUGE_PAGE
_libc = ctypes.CDLL(None) if hasattr(mmap, "MADV_DONTNEED") else None

Held = TypeVar("Held", covariant=True)


class PooledBlock(Protocol[Held]):
    @property
    def memory(self) -> Held:
        """Holding this, or anything made from it, keeps the block in use."""

    def is_intact(self) -> bool | None:
        """Whether its last user left it as it was given, or None while it is in use."""


class RecyclingPool(Generic[Held]):
    """Tracks blocks, in use or not, up to twice a capacity. Others are freed with their last user.

    It grows only while no more than the capacity is idle. So sizes that keep changing hold that
    much, while a training step may keep its activations and its gradients. Were those freed at
    each step, the C library's heap would fragment.
    """

    def __init__(self, new_block: Callable[[int], PooledBlock[Held]], capacity: int = POOL_BYTES):
        self._new_block, self._capacity = new_block, capacity
        self._lock = threading.Lock()
        self._by_size: OrderedDict[int, deque[PooledBlock[Held]]] = OrderedDict()
        """The size least recently used is first."""
        self._bytes = 0

    def take(self, size: int) -> Held:
        # Never wait: the holder may be the code that a signal interrupted, or lost in a fork.
        if size > self._capacity or not self._lock.acquire(False):
            return self._new_block(size).memory
        try:
            # The block that was given out last is the likeliest to be in cache.
            if (blocks := self._by_size.get(size)) and (last := blocks[-1]).is_intact():
                self._by_size.move_to_end(size)
                return last.memory
            return (self._unused(size) or self._added(size)).memory
        finally:
            self._lock.release()

    def for_native_code(self, size: int) -> tuple[object, object, Callable[[], bool]]:
        """A dict, its key for the blocks of `size` bytes, and a test of whether `take` is running.
        While that is not, code that keeps the GIL may take an intact block's memory itself."""
        return self._by_size, size, self._lock.locked

    def _unused(self, size: int) -> PooledBlock[Held] | None:
        """The search starts at the block that was given out longest ago, which is seldom in use."""
        self._by_size[size] = blocks = self._by_size.pop(size, None) or deque()
        for _ in range(min(len(blocks), _MOST_TRIES)):
            blocks.rotate(-1)
            if is_intact := blocks[-1].is_intact():
                return blocks[-1]
            if is_intact is not None:
                blocks.pop()
                self._bytes -= size
        return None

    def _added(self, size: int) -> PooledBlock[Held]:
        if self._bytes + size > self._capacity:
            self._limit_idle(self._capacity - size)
        block = self._new_block(size)
        self._by_size[size].append(block)
        self._bytes += size
        while self._bytes > 2 * self._capacity or len(self._by_size) > _MOST_SIZES:
            self._forget_oldest()
        return block

    def _limit_idle(self, most: int) -> None:
        oldest = (
            (n, b) for n, blocks in self._by_size.items() for b in islice(blocks, _MOST_TRIES)
        )
        idle = [(size, block) for size, block in oldest if block.is_intact() is not None]
        for size, block in reversed(idle):
            most -= size
            if most < 0:
                self._by_size[size].remove(block)
                self._bytes -= size

    def _forget_oldest(self) -> None:
        size, blocks = next(iter(self._by_size.items()))
        if blocks:
            blocks.popleft()
            self._bytes -= size
        if not blocks:
            del self._by_size[size]


def lasting_memory(size: int) -> mmap.mmap:
    """Pages for a tensor that is kept between calls, such as a packed weight.

    Most are smaller than a huge page. Mappings that are made in a row adjoin, so they share huge
    pages, and yet each can be freed alone. SmolLM2 is then 3% to 5% faster.
    """
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"cannot allocate a tensor of {size:,} bytes") from error
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    _advise("MADV_HUGEPAGE", address, size + -size % mmap.PAGESIZE, mmap.PAGESIZE)
    return memory


def zeroed_arrays(layouts: Sequence[tuple[tuple[int, ...], np.dtype[Any]]]) -> Iterator[Any]:
    """Arrays of these shapes and dtypes, made as they are asked for. Neighbours share huge pages,
    without which attention reads a key-value cache 1.5 times as slowly on a Zen 5."""
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in layouts]
    sizes = [size + -size % ALIGNMENT for size in sizes]
    memory, start, end = mmap.mmap(-1, 1), 0, 0
    for number, ((shape, dtype), size) in enumerate(zip(layouts, sizes)):
        if start + size > end:
            totals = list(accumulate(sizes[number:]))
            start, end = 0, next((n for n in totals if n >= _BLOCK_BYTES), totals[-1])
            # Linux aligns a mapping to huge pages only if its length is a multiple of theirs.
            memory = lasting_memory(end + -end % _HUGE_PAGE if end >= _HUGE_PAGE else end)
        yield np.ndarray(shape, dtype, memory, start)
        start += size


def release_pages(address: int, size: int) -> None:
    """Give the pages back to the system. `free` alone may keep 64 MiB for each thread."""
    _advise("MADV_DONTNEED", address, size, mmap.PAGESIZE)


def trim_heap() -> None:
    """The GNU C library keeps what is freed between blocks that are still in use."""
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))  # type: ignore[union-attr]


def prefer_huge_pages(address: int, size: int) -> None:
    """Huge pages take a few hundredths of the page faults, and of the TLB's entries."""
    _advise("MADV_HUGEPAGE", address, size, _HUGE_PAGE)


def _advise(advice: str, address: int, size: int, page_bytes: int) -> None:
    """Only whole pages inside the range are affected."""
    start, end = address + -address % page_bytes, (address + size) & -page_bytes
    if _libc and hasattr(mmap, advice) and start < end:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), getattr(mmap, advice))
