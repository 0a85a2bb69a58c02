"""Giving memory back to the system."""

from __future__ import annotations

import ctypes
import mmap

_ADVICE = getattr(mmap, "MADV_DONTNEED", None)
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def release_pages(address: int, size: int) -> None:
    """Discards those that lie wholly inside. `free` alone may keep 64 MiB for each thread."""
    start, end = address + -address % mmap.PAGESIZE, (address + size) & -mmap.PAGESIZE
    if _libc is not None and start < end:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _ADVICE)
