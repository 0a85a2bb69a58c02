"""NumPy as the runtime's host: its arrays, threads to run on, and memory recycled for outputs."""

from __future__ import annotations

import copy
import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from axloom.ir.dtype import DType
from axloom.ir.index import dense_strides
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.cpu.threads import (
    OWN_VARIABLE,
    count_despite,
    fork_safe_openmp,
    own_threads,
    thread_count,
)
from axloom.runtime.host import OpenMP, span
from axloom.runtime.memory import SMALLEST_RECYCLED, RecyclingPool, lasting_memory

# NumPy's binary interface puts the data pointer right after the object's header. This views all
# of memory so that word `id(array) / 8` is that pointer: ten times as fast as `array.ctypes.data`.
_first_fields = (
    memoryview((ctypes.c_char * (sys.maxsize & -8)).from_address(object.__basicsize__))
    .cast("B")
    .cast("Q")
)


def _address(array: Any) -> int:
    if isinstance(array, ndarray):
        return _first_fields[id(array) >> 3]
    raise TypeError(f"a kernel needs a NumPy array, not {type(array).__name__}")


class NumpyHost:
    """Chooses its threads at first use: PyTorch's if it is loaded by then, or else axloom's."""

    address = staticmethod(_address)
    _recycles = True

    @property
    def openmp(self) -> OpenMP | None:
        return self._torch_openmp or own_threads()

    def threads(self) -> int:
        # OpenMP ends and starts threads whenever the size of a team changes, so PyTorch's is kept.
        if self._torch_openmp:
            return sys.modules["torch._C"].get_num_threads()  # type: ignore[no-any-return]
        try:
            return thread_count()
        except ValueError as error:
            bad_setting = str(error)
        return count_despite(bad_setting)

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        layout = output_layout(shape, strides, dtype)
        if layout.block_bytes and not self._recycles:
            return lambda: layout.inside(lasting_memory(layout.size))
        return layout.allocator()

    def versions(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        return ()

    def memory_of(self, tensor: Any) -> object:
        return tensor

    def for_constants(self) -> NumpyHost:
        """The pool would hold on to them after their model has gone."""
        host = copy.copy(self)
        host._recycles = False
        return host

    @functools.cached_property
    def _torch_openmp(self) -> OpenMP | None:
        library_path = getattr(sys.modules.get("torch._C"), "__file__", None)
        if library_path is None or os.environ.get(OWN_VARIABLE, "").strip():
            return None
        return fork_safe_openmp(library_path)


class OutputLayout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    dtype: np.dtype[Any]
    size: int
    """In bytes."""
    order: Literal["C", "F"] | None = None
    """If the array owns its data, the order of that."""
    block_bytes: int = 0
    """If it lies in a block of the pool, the size of that."""

    def inside(self, memory: Any, offset: int = 0) -> Any:
        return ndarray(self.shape, self.dtype, memory, offset, self.strides)

    def allocator(self) -> Callable[[], Any]:
        def recycled() -> Any:
            memory = _pool.take(self.block_bytes)
            return self.inside(memory, -_first_fields[id(memory) >> 3] % ALIGNMENT)

        if self.order:
            return functools.partial(np.empty, self.shape, self.dtype, self.order)
        return recycled if self.block_bytes else lambda: self.inside(np.empty(self.size, np.uint8))


def output_layout(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> OutputLayout:
    size = span(shape, strides) * dtype.itemsize
    layout = shape, tuple(step * dtype.itemsize for step in strides), dtype.numpy, size
    if size >= SMALLEST_RECYCLED:
        return OutputLayout(*layout, block_bytes=_size_class(size))
    if size == 0 or _is_row_major(shape, strides):
        return OutputLayout(*layout, "C")
    return OutputLayout(*layout, "F" if _is_row_major(shape[::-1], strides[::-1]) else None)


def output_pool() -> RecyclingPool[Any]:
    return _pool


def _is_row_major(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, dense_strides(shape)))


def _size_class(size: int) -> int:
    """At most an eighth more, so that outputs whose size varies a little share their memory."""
    return size + -size % (1 << size.bit_length() - 4)


class _ArrayBlock:
    """Every view of an output refers to `memory`, itself or through the output."""

    def __init__(self, size: int) -> None:
        self._size = size + ALIGNMENT
        self.memory: NDArray[np.uint8] = np.empty(self._size, np.uint8)

    def is_intact(self) -> bool | None:
        """Its last user could have resized or locked it, through the output's `base`.
        `extension/direct.ll` takes a block under stricter conditions."""
        if sys.getrefcount(self.memory) != _ONLY_THE_BLOCK:
            return None
        return self.memory.nbytes == self._size and self.memory.flags.carray


_unused_block = _ArrayBlock(0)
_ONLY_THE_BLOCK = sys.getrefcount(_unused_block.memory)
_pool = RecyclingPool(_ArrayBlock)
