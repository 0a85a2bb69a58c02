"""Fresh memory in huge pages takes a few hundredths of the faults, and of the TLB's entries."""

from __future__ import annotations

import ctypes
import mmap

_HUGE_PAGE = 2 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)
_libc = None if _ADVICE is None else ctypes.CDLL(None)


def prefer_huge_pages(address: int, size: int) -> None:
    """For those that lie wholly inside, so that no more becomes resident. It is only a hint."""
    start, end = address + -address % _HUGE_PAGE, address + size - (address + size) % _HUGE_PAGE
    if _libc is not None and start < end:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _ADVICE)
