"""The OpenMP runtime that another library has loaded.

Its threads spin for milliseconds after each region, on the cores that a second pool would need.
"""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

from axloom.runtime.host import OpenMP

_FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40
"""Linux's `PF_FORKNOEXEC`."""


@functools.cache
def linked_openmp(library_path: str) -> OpenMP | None:
    """The runtime that the library is linked to, if it has GNU's entry points."""
    try:
        library = ctypes.CDLL(library_path)
        functions = [getattr(library, name) for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return None
    return OpenMP(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))


def fork_safe_openmp(library_path: str) -> OpenMP | None:
    """`linked_openmp`, provided that using it can hang neither this process nor a child.

    After a fork, GNU's runtime waits for ever for the threads that the parent had.
    """
    if _may_be_forked() or not stop_threads_before_forks(library_path):
        return None
    return linked_openmp(library_path)


@functools.cache
def stop_threads_before_forks(library_path: str) -> bool:
    """Whether that could be arranged. The threads start again when they are next needed."""
    try:
        stop_threads = ctypes.CDLL(library_path).omp_pause_resource_all
    except (OSError, AttributeError):
        return False
    os.register_at_fork(before=functools.partial(stop_threads, _PAUSE_SOFT))
    return True


def _may_be_forked() -> bool:
    """Asks the kernel, since the fork may have come before this module was imported."""
    try:
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2]
        return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, ValueError, IndexError):
        return True
