"""NumPy as the host of a loaded model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from axloom.ir.dtype import DType
from axloom.runtime.cpu.numpy_host import NumpyHost
from axloom.shipping.vocabulary import held_as


class ModelHost(NumpyHost):
    def allocator(
        self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType
    ) -> Callable[[], Any]:
        return super().allocator(shape, strides, held_as(dtype))
