"""PyTorch as the runtime's host: its tensors, its threads, and memory recycled for outputs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from axloom.errors import OutOfMemoryError
from axloom.frontend.torch.uncounted_writes import Watch
from axloom.ir.dtype import DType
from axloom.runtime.cpu.huge_pages import prefer_huge_pages
from axloom.runtime.cpu.recycling import POOL_BYTES, SMALLEST_RECYCLED, RecyclingPool
from axloom.runtime.cpu.shared_openmp import linked_openmp, stop_threads_before_forks
from axloom.runtime.cpu.thread_pool import own_threads
from axloom.runtime.host import OpenMP, span

# What `torch.empty_strided` does, without the dispatcher.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_use_count = torch._C._storage_Use_Count


class TorchHost:
    address = staticmethod(torch.Tensor.data_ptr)
    threads = staticmethod(torch.get_num_threads)
    most_recycled = POOL_BYTES
    torch_device = torch.device("cpu")

    @property
    def openmp(self) -> OpenMP | None:
        stop_threads_before_forks(torch._C.__file__)
        return linked_openmp(torch._C.__file__) or own_threads()

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        torch_dtype = getattr(torch, dtype.label)
        size = span(shape, strides) * dtype.itemsize
        if size < SMALLEST_RECYCLED:
            return functools.partial(_empty_strided, shape, strides, torch_dtype)
        take = _pool.take if size <= self.most_recycled else _new_storage
        return lambda: _empty_strided((0,), (1,), torch_dtype).set_(take(size), 0, shape, strides)

    def version(self, tensor: torch.Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def watch(self, tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
        return Watch(tensors).saw_a_write

    def memory_of(self, tensor: torch.Tensor) -> object:
        return tensor.untyped_storage()

    def for_constants(self) -> TorchHost:
        return _ConstantsHost()


class _ConstantsHost(TorchHost):
    """Its tensors would never return to the pool, so they do not come from it."""

    most_recycled = 0


def _new_storage(size: int) -> torch.UntypedStorage:
    try:
        storage = torch.UntypedStorage(size, device="cpu")
    except (RuntimeError, TypeError) as error:
        raise OutOfMemoryError(f"cannot allocate a tensor of {size:,} bytes") from error
    prefer_huge_pages(storage.data_ptr(), size)
    return storage


class _StorageBlock:
    def __init__(self, size: int) -> None:
        self.memory = _new_storage(size)
        self._address, self._size, self._handle = self.memory.data_ptr(), size, self.memory._cdata

    def holders(self) -> tuple[int, int]:
        """How many tensors, and how many Python references, hold the storage."""
        return _use_count(self._handle), sys.getrefcount(self.memory)

    def is_intact(self) -> bool | None:
        """Its last owner may have resized it or moved it to shared memory."""
        if self.holders() != _ONLY_THE_BLOCK:
            return None
        storage = self.memory
        return (
            storage.data_ptr() == self._address
            and storage.nbytes() == self._size
            and storage.resizable()
        )


_ONLY_THE_BLOCK = _StorageBlock(1).holders()
_pool = RecyclingPool(_StorageBlock)
