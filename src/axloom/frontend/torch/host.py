"""PyTorch as the runtime's host: its tensors, its threads, and memory recycled for outputs."""

from __future__ import annotations

import contextlib
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch

from axloom.errors import OutOfMemoryError
from axloom.ir.dtype import DType
from axloom.runtime.host import OpenMP, span
from axloom.runtime.recycling import POOL_BYTES, SMALLEST_RECYCLED, Memory, RecyclingPool
from axloom.runtime.shared_openmp import linked_openmp, stop_threads_before_forks
from axloom.runtime.thread_pool import own_threads

# What `torch.empty_strided` does, without the dispatcher.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_HUGE_PAGE = 2 << 20


class TorchHost:
    address = staticmethod(torch.Tensor.data_ptr)
    threads = staticmethod(torch.get_num_threads)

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
        if size > POOL_BYTES:
            return lambda: _allocated(size, lambda: _empty_strided(shape, strides, torch_dtype))
        return lambda: _empty_strided((0,), (1,), torch_dtype).set_(
            _pool.take(size), 0, shape, strides
        )

    def version(self, tensor: torch.Tensor) -> int:
        return 0 if tensor.is_inference() else tensor._version

    def memory_of(self, tensor: torch.Tensor) -> object:
        return tensor.untyped_storage()

    def for_constants(self) -> TorchHost:
        return _ConstantsHost()


class _ConstantsHost(TorchHost):
    """Only kernels read its tensors. They lie outside the pool, and in huge pages if they can."""

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        size = span(shape, strides) * dtype.itemsize
        if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            return lambda: _allocated(size, lambda: _in_huge_pages(size))
        return lambda: _allocated(size, lambda: _empty_strided((size,), (1,), torch.uint8))


def _in_huge_pages(size: int) -> torch.Tensor:
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    whole = torch.frombuffer(memory, dtype=torch.uint8)
    start = -whole.data_ptr() % _HUGE_PAGE
    with contextlib.suppress(OSError):  # The system may have been built without them.
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return whole[start:]


def _allocated(size: int, allocate: Callable[[], Memory]) -> Memory:
    try:
        return allocate()
    except (RuntimeError, OSError) as error:
        raise OutOfMemoryError(f"cannot allocate a tensor of {size:,} bytes") from error


class _StorageBlock:
    def __init__(self, size: int) -> None:
        self.memory = _allocated(size, lambda: torch.UntypedStorage(size, device="cpu"))
        self._address, self._size = self.memory.data_ptr(), size

    def holders(self) -> tuple[int, int]:
        """How many tensors, and how many Python references, hold the storage."""
        return torch._C._storage_Use_Count(self.memory._cdata), sys.getrefcount(self.memory)

    def is_unused(self) -> bool:
        return self.holders() == _ONLY_THE_BLOCK

    def is_intact(self) -> bool:
        """Its last owner may have resized it or moved it to shared memory."""
        storage = self.memory
        return (
            storage.data_ptr() == self._address
            and storage.nbytes() == self._size
            and storage.resizable()
        )


_ONLY_THE_BLOCK = _StorageBlock(1).holders()
_pool = RecyclingPool(_StorageBlock)
