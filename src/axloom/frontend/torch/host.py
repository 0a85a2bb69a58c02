"""PyTorch as the runtime's host: its tensors, its threads, and memory recycled for outputs."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim.optimizer import register_optimizer_step_post_hook

from axloom.errors import OutOfMemoryError
from axloom.frontend.torch.aten.nodes import PLAIN_TYPES, tensors_in_memory
from axloom.ir.dtype import DType
from axloom.runtime.cpu.threads import linked_openmp, own_threads, stop_threads_before_forks
from axloom.runtime.host import OpenMP, span
from axloom.runtime.memory import (
    POOL_BYTES,
    SMALLEST_RECYCLED,
    RecyclingPool,
    lasting_memory,
    prefer_huge_pages,
)

# What `torch.empty_strided` does, without the dispatcher.
_empty_strided = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_on_storage_of = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
_use_count = torch._C._storage_Use_Count

_version = operator.attrgetter("_version")

_WORD = 8
_SAMPLES = np.sort(np.arange(32) * (5**0.5 - 1) / 2 % 1)
"""Where a matrix is sampled, as fractions of its memory. Multiples of the golden ratio spread
evenly over both its rows and its columns."""
_watches: weakref.WeakSet[Watch] = weakref.WeakSet()


class TorchHost:
    address = staticmethod(torch.Tensor.data_ptr)
    threads = staticmethod(torch.get_num_threads)
    torch_device = torch.device("cpu")
    replays = False
    """Whether calls are replayed as CUDA graphs where they can be."""
    _smallest_kept = 2 * SMALLEST_RECYCLED
    """Recycling a storage takes about 3 us, as long as writing a smaller tensor does."""

    @property
    def openmp(self) -> OpenMP | None:
        stop_threads_before_forks(torch._C.__file__)
        return linked_openmp(torch._C.__file__) or own_threads()

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        torch_dtype = getattr(torch, dtype.label)
        size = span(shape, strides) * dtype.itemsize
        if size < self._smallest_kept:
            return functools.partial(_empty_strided, shape, strides, torch_dtype)
        take = self._storage_source(size)
        return lambda: _on_storage_of(take(size)[torch_dtype], shape, strides, 0)

    def versions(self, tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
        try:
            return tuple(map(_version, tensors))
        except RuntimeError:  # A tensor made under `inference_mode` has no counter.
            return tuple([0 if tensor.is_inference() else tensor._version for tensor in tensors])

    def watch(self, tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
        return Watch(tensors).saw_a_write

    def memory_of(self, tensor: torch.Tensor) -> object:
        return tensor.untyped_storage()

    def for_constants(self) -> TorchHost:
        return _ConstantsHost()

    def _storage_source(self, size: int) -> Callable[[int], _Handles]:
        return _pool.take if size <= POOL_BYTES else lambda n: _Handles(_new_storage(n))


class _ConstantsHost(TorchHost):
    """Allocates constants outside the pool, since they would never return to it."""

    _smallest_kept = SMALLEST_RECYCLED

    def _storage_source(self, size: int) -> Callable[[int], _Handles]:
        return lambda n: _Handles(
            torch.frombuffer(lasting_memory(n), dtype=torch.uint8).untyped_storage()
        )


class _Handles(dict[torch.dtype, torch.Tensor]):
    """A tensor of each dtype on one storage. Making another from one skips the dispatcher."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage

    def __missing__(self, dtype: torch.dtype) -> torch.Tensor:
        self[dtype] = _empty_strided((0,), (1,), dtype).set_(self.storage, 0, (0,), (1,))
        return self[dtype]


def _new_storage(size: int) -> torch.UntypedStorage:
    try:
        storage = torch.UntypedStorage(size, device="cpu")
    except (RuntimeError, TypeError) as error:
        raise OutOfMemoryError(f"cannot allocate a tensor of {size:,} bytes") from error
    prefer_huge_pages(storage.data_ptr(), size)
    return storage


class _StorageBlock:
    def __init__(self, size: int) -> None:
        self.memory = _Handles(storage := _new_storage(size))
        self._address, self._size, self._handle = storage.data_ptr(), size, storage._cdata

    def holders(self) -> tuple[int, int, int]:
        """How many other tensors hold the storage, and how many Python references hold either."""
        handles, count = self.memory, sys.getrefcount
        return _use_count(self._handle) - len(handles), count(handles), count(handles.storage)

    def is_intact(self) -> bool | None:
        """None while it is in use. False if its last owner resized it or moved it."""
        if self.holders() != _ONLY_THE_BLOCK:
            return None
        storage = self.memory.storage
        return (
            storage.data_ptr() == self._address
            and storage.nbytes() == self._size
            and storage.resizable()
        )


def _holders_when_unused() -> tuple[int, int, int]:
    block = _StorageBlock(1)
    block.memory[torch.uint8]  # PyTorch may hold a storage's Python object for its tensors.
    return block.holders()


_ONLY_THE_BLOCK = _holders_when_unused()
_pool = RecyclingPool(_StorageBlock)


class Watch:
    """Notices the writes to frozen weights that do not advance their version counters.

    Fused optimisers, batch norm's running statistics, observers of quantisation and collectives
    make such writes, as does anything under `inference_mode` or through `.data` or NumPy. A watch
    is told of each optimiser's step. On the CPU it also compares the whole of each vector, and a
    sample of each other weight, with what they held.
    """

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self.addresses = {weight.untyped_storage().data_ptr() for weight in weights}
        self.was_stepped = False
        in_memory = [weight for weight in weights if weight.is_cpu and weight.numel()]
        self._vectors = [_memory_of(weight) for weight in in_memory if _is_compared_whole(weight)]
        self._copies = list(map(bytes, self._vectors))
        found = [_sampled_words(weight) for weight in in_memory if not _is_compared_whole(weight)]
        words = np.concatenate([np.empty(0, np.intp), *found])
        first, last = (int(words.min()), int(words.max())) if found else (0, -1)
        # One array spans all the weights, so that one gather reads the words of them all.
        memory = (ctypes.c_uint64 * (last + 1 - first)).from_address(first * _WORD)
        self._read = functools.partial(np.ctypeslib.as_array(memory).take, words - first)
        self._contents = self._read().tobytes()
        _hear_of_steps()
        _watches.add(self)

    def saw_a_write(self) -> bool:
        """Call only while the weights still lie where they did."""
        are_same = all(map(bytes.startswith, self._copies, self._vectors))  # It copies nothing.
        return self.was_stepped or not are_same or self._read().tobytes() != self._contents


def _bytes_spanned(weight: torch.Tensor) -> int:
    return span(tuple(weight.shape), weight.stride()) * weight.element_size()


def _is_compared_whole(weight: torch.Tensor) -> bool:
    size, is_vector = _bytes_spanned(weight), weight.numel() == max(weight.shape, default=1)
    return size <= len(_SAMPLES) * _WORD or (is_vector and size <= weight.nbytes)


def _memory_of(weight: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * _bytes_spanned(weight)).from_address(weight.data_ptr()))


def _sampled_words(weight: torch.Tensor) -> NDArray[np.intp]:
    start = weight.data_ptr()
    first, last = start // _WORD, (start + _bytes_spanned(weight) - 1) // _WORD
    return np.array(first + (_SAMPLES * (last + 1 - first)).astype(np.intp))


@functools.cache
def _hear_of_steps() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_note_step))


def _note_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    if watches := [watch for watch in list(_watches) if not watch.was_stepped]:
        parameters = (each for group in optimiser.param_groups for each in group["params"])
        tensors = (tensor for each in parameters for tensor in tensors_in_memory(each))
        stepped = {t.untyped_storage().data_ptr() for t in tensors if type(t) in PLAIN_TYPES}
        for watch in watches:
            if not stepped.isdisjoint(watch.addresses):
                watch.was_stepped = True
