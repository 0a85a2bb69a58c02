"""Machine code for the CPU. Each distinct nest is compiled once, and loaded once while in use."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from axloom.hardware import Target
from axloom.runtime.abi import KERNEL, SCRATCH_BYTES
from axloom.runtime.cache import cache_key, cached, found, keep
from axloom.runtime.compiling import compilation_lock
from axloom.runtime.cpu.llvm import LLVM_LOCK, LoadedCode, compile_object
from axloom.runtime.forks import hold_during_forks, restoring

Job: TypeAlias = Callable[[], Any]

_ScratchBytes = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)
_SWITCH_SECONDS = 1e-4
"""LLVM's thread needs the GIL after each of its many calls, and by default would wait 5 ms."""

hold_during_forks(LLVM_LOCK)


@dataclass(frozen=True, eq=False)
class ObjectCode:
    key: str
    """Its name in the cache."""
    is_parallel: bool
    """Whether it claims tasks. If not, only one thread may call it."""
    image: bytes = field(repr=False)


class LoadedKernel:
    def __init__(self, code: ObjectCode) -> None:
        self.code, self._library = code, LoadedCode(code.image, [KERNEL, SCRATCH_BYTES])
        self.address = self._library.addresses[KERNEL]
        self.scratch_bytes: Callable[[int, int], int] = _ScratchBytes(
            self._library.addresses[SCRATCH_BYTES]
        )


_loaded: weakref.WeakValueDictionary[str, LoadedKernel] = weakref.WeakValueDictionary()


def loaded_kernel(code: ObjectCode) -> LoadedKernel:
    with compilation_lock:
        return _loaded.get(code.key) or _loaded.setdefault(code.key, LoadedKernel(code))


def known_code(key: str) -> ObjectCode | None:
    """From memory, or else from disk."""
    if kernel := _loaded.get(key):
        return kernel.code
    return ObjectCode(key, bool(entry[0]), entry[1:]) if (entry := found(key)) else None


def keep_code(code: ObjectCode) -> ObjectCode:
    keep(code.key, bytes([code.is_parallel]) + code.image)
    return code


def support_code(
    source: str, target: Target, names: Sequence[str], imports: Mapping[str, int] = {}
) -> LoadedCode:
    """The runtime's own functions, from LLVM IR."""
    with compilation_lock:
        key = cache_key(source, target)
        return LoadedCode(cached(key, lambda: compile_object(source, target)), names, imports)


@contextlib.contextmanager
def background(is_worth_it: bool) -> Iterator[Callable[[Job], Job]]:
    """A second thread for work that releases the GIL, as LLVM does, while this one runs Python.

    The function given starts a job, and returns a function that waits for the job's result.
    """
    if not is_worth_it:
        yield lambda job: job
        return
    pool, usual = ThreadPoolExecutor(1), sys.getswitchinterval()

    def start(job: Job) -> Job:
        try:
            return pool.submit(job).result
        except RuntimeError:  # No thread can start, as while the interpreter exits.
            return job

    try:
        with restoring(lambda: sys.setswitchinterval(usual)):
            sys.setswitchinterval(min(usual, _SWITCH_SECONDS))
            yield start
    finally:
        pool.shutdown(cancel_futures=True)
