"""Compiled kernels. Each distinct one is compiled once, and loaded once while anything uses it."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable, Sequence

from axloom.hardware import Target
from axloom.runtime.abi import KERNEL, SCRATCH_BYTES
from axloom.runtime.cache import cache_key, cached, found, keep
from axloom.runtime.compilation_lock import compilation_lock
from axloom.runtime.cpu.llvm import LLVM_LOCK, LoadedCode, compile_object
from axloom.runtime.forks import hold_during_forks

_ScratchBytes = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)

hold_during_forks(LLVM_LOCK)


class KernelCode:
    def __init__(self, is_parallel: bool, object_code: bytes, key: str = "") -> None:
        self.key = key
        """What `known_code` finds it by."""
        self.is_parallel = is_parallel
        """Whether it claims tasks. If not, only one thread may call it."""
        self._code = LoadedCode(object_code, [KERNEL, SCRATCH_BYTES])
        self.address = self._code.addresses[KERNEL]
        self.scratch_bytes: Callable[[int, int], int] = _ScratchBytes(
            self._code.addresses[SCRATCH_BYTES]
        )


_loaded: weakref.WeakValueDictionary[str, KernelCode] = weakref.WeakValueDictionary()


def known_code(key: str) -> KernelCode | None:
    """From memory, or from disk."""
    with compilation_lock:
        code = _loaded.get(key)
        return code or (_load(key, entry) if (entry := found(key)) else None)


def new_code(key: str, is_parallel: bool, object_code: bytes) -> KernelCode:
    with compilation_lock:
        return _load(key, keep(key, bytes([is_parallel]) + object_code))


def _load(key: str, entry: bytes) -> KernelCode:
    _loaded[key] = code = KernelCode(bool(entry[0]), entry[1:], key)
    return code


def support_code(source: str, target: Target, names: Sequence[str]) -> LoadedCode:
    """The runtime's own functions, from LLVM IR."""
    with compilation_lock:
        key = cache_key(source, target)
        return LoadedCode(cached(key, lambda: compile_object(source, target)), names)
