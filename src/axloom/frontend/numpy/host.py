"""NumPy as the runtime's host."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from axloom.ir.dtype import DType
from axloom.runtime.host import OpenMP


class NumpyHost:
    @property
    def openmp(self) -> OpenMP | None:
        return None

    @staticmethod
    def address(array: Any) -> int:
        return int(array.ctypes.data)

    def threads(self) -> int:
        return 1

    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        if 0 in shape:
            return functools.partial(np.empty, shape, dtype.numpy)
        span = 1 + sum((n - 1) * step for n, step in zip(shape, strides))
        in_bytes = tuple(step * dtype.itemsize for step in strides)
        return lambda: np.ndarray(shape, dtype.numpy, np.empty(span, dtype.numpy), 0, in_bytes)
