"""The sizes of an array's stand-in, as the user's code sees them."""

from __future__ import annotations

from typing import Any

from axloom.frontend.numpy.arrays.number import size_number
from axloom.frontend.numpy.recording.trace import Trace
from axloom.ir.builder import Point
from axloom.ir.index import product


class Shaped:
    owner: Trace
    extents: Point

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(size_number(self.owner, extent) for extent in self.extents)

    @property
    def size(self) -> Any:
        return size_number(self.owner, product(self.extents))

    def __len__(self) -> int:
        if not self.extents:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])
