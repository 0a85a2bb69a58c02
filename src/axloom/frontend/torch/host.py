"""PyTorch as the runtime's host: its tensors, its threads, and memory recycled for outputs."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from axloom.ir.dtype import DType
from axloom.runtime.host import OpenMP

_OPENMP_FUNCTIONS = ("GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads")
_SMALLEST_RECYCLED = 128 << 10
"""From this size on, the C library may take fresh pages from the system for each allocation."""
_POOL_BYTES = 256 << 20

# What `torch.empty_strided` does, without the dispatcher.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class TorchHost:
    address = staticmethod(torch.Tensor.data_ptr)
    threads = staticmethod(torch.get_num_threads)

    @property
    def openmp(self) -> OpenMP | None:
        return _openmp()

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        torch_dtype = getattr(torch, dtype.label)
        span = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))
        size = span * dtype.itemsize
        if not _SMALLEST_RECYCLED <= size <= _POOL_BYTES:
            return functools.partial(_empty_strided, shape, strides, torch_dtype)
        return lambda: _empty_strided((0,), (1,), torch_dtype).set_(
            _pool.take(size), 0, shape, strides
        )


class _StoragePool:
    """Page faults on a fresh output cost more than computing it, so dead storage is used again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_size: dict[int, list[tuple[torch.UntypedStorage, int]]] = {}
        """With each storage, the address it was given. The size least recently used is first."""
        self._bytes = 0

    def take(self, size: int) -> torch.UntypedStorage:
        with self._lock:
            self._by_size[size] = entries = self._by_size.pop(size, [])
            for position, entry in enumerate(entries):
                if _is_unused(entry):
                    storage, address = entry
                    entries.append(entries.pop(position))
                    # Its last owner may have resized it or moved it to shared memory.
                    if (
                        storage.data_ptr() == address
                        and storage.nbytes() == size
                        and storage.resizable()
                    ):
                        return storage
                    entries.pop()
                    self._bytes -= size
                    break
            storage = torch.UntypedStorage(size, device="cpu")
            entries.append((storage, storage.data_ptr()))
            self._bytes += size
            while self._bytes > _POOL_BYTES:
                self._forget_oldest()
            return storage

    def _forget_oldest(self) -> None:
        size, entries = next(iter(self._by_size.items()))
        if entries:
            del entries[0]
            self._bytes -= size
        if not entries:
            del self._by_size[size]


def _holders(entry: tuple[torch.UntypedStorage, int]) -> tuple[int, int]:
    """How many tensors, and how many Python references, hold the storage."""
    return torch._C._storage_Use_Count(entry[0]._cdata), sys.getrefcount(entry[0])


_ONLY_THE_POOL = _holders((torch.UntypedStorage(1, device="cpu"), 0))


def _is_unused(entry: tuple[torch.UntypedStorage, int]) -> bool:
    return _holders(entry) == _ONLY_THE_POOL


_pool = _StoragePool()


@functools.cache
def _openmp() -> OpenMP | None:
    """The runtime that PyTorch itself is linked to, if it has GNU's entry points."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        functions = [getattr(library, name) for name in _OPENMP_FUNCTIONS]
    except (OSError, AttributeError):
        return None
    return OpenMP(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
