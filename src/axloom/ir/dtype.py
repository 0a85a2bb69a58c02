"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
from numpy.typing import NDArray


class DType(enum.Enum):
    """The 16-bit floats are storage types: they are only read, selected, cast and written."""

    BOOL = "bool", 1
    UINT8 = "uint8", 1
    UINT16 = "uint16", 2
    UINT32 = "uint32", 4
    UINT64 = "uint64", 8
    INT8 = "int8", 1
    INT16 = "int16", 2
    INT32 = "int32", 4
    INT64 = "int64", 8
    FLOAT16 = "float16", 2
    BFLOAT16 = "bfloat16", 2
    FLOAT32 = "float32", 4
    FLOAT64 = "float64", 8
    OPAQUE = "opaque", 0
    """A framework's value that only external calls can use, such as a sparse tensor."""

    def __init__(self, label: str, itemsize: int) -> None:
        self.label = label
        self.itemsize = itemsize
        self.is_float = "float" in label
        self.is_integer = "int" in label
        self.is_signed = label.startswith("int")
        self.is_half = self.is_float and itemsize == 2

    def __str__(self) -> str:
        return self.label

    @property
    def computed_as(self) -> DType:
        """The type in which arithmetic on this one is done."""
        return DType.FLOAT32 if self.is_half else self

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy has no bfloat16, so its values are held in float32."""
        return np.dtype("float32" if self is DType.BFLOAT16 else self.label)

    @property
    def lowest(self) -> float:
        if self.is_float:
            return -np.inf
        return int(np.iinfo(self.numpy).min) if self.is_integer else False

    @property
    def highest(self) -> float:
        if self.is_float:
            return np.inf
        return int(np.iinfo(self.numpy).max) if self.is_integer else True


def convert(values: Any, dtype: DType) -> NDArray[Any]:
    """Cast as PyTorch does: integers wrap, and 16-bit floats are rounded by way of float32."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype.is_half:
            array = array.astype(np.float32)
        elif dtype is DType.UINT64 and array.dtype.kind == "f":
            # A negative value wraps, which NumPy leaves to the platform.
            signed = np.where(array >= np.float64(2**63), array - np.float64(2**64), array)
            array = signed.astype(np.int64)
        elif dtype.is_integer and dtype is not DType.INT32 and array.dtype.kind == "f":
            array = array.astype(np.int64)
        if dtype is not DType.BFLOAT16:
            return array.astype(dtype.numpy)
        bits = array.view(np.uint32)
        rounded = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) & np.uint32(0xFFFF0000)
        return np.where(np.isnan(array), array, np.asarray(rounded).view(np.float32))


FLOATS = frozenset(dtype for dtype in DType if dtype.is_float)
