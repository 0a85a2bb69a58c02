"""Where a nest's buffers lie: in registers, in shared memory, or else in global scratch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from axloom import costs
from axloom.compiler.loops.ir import LoopNest
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, ceil_div, hint
from axloom.runtime.cuda.launch import VECTOR_ALIGNMENT
from axloom.targets.cuda.scalars import type_of

_BANKS_BYTES, _BANK_BYTES = 128, 4


@dataclass(frozen=True)
class BufferPlace:
    name: str
    strides: tuple[Index, ...]
    is_private: bool = False
    """An array of a thread's own. It lies in registers if all its indices become constants."""


class Storage:
    def __init__(self, nest: LoopNest, threads: int, shared_bytes: int) -> None:
        """`shared_bytes` is how much of a block's shared memory the temporaries may take."""
        arguments = enumerate((*nest.inputs, *nest.outputs))
        self.places = {tensor: BufferPlace(f"a{n}", tensor.layout) for n, tensor in arguments}
        self.declarations: list[str] = []
        self.shared_bytes = 0
        self.scratch: list[tuple[str, Index]] = []
        """The start of a declaration, and where in a block's scratch the buffer begins."""
        self.scratch_bytes: Index = 0
        """For one block."""
        self._threads, self._most_shared = threads, shared_bytes
        for number, buffer in enumerate(nest.temporaries):
            self.places[buffer] = self._place(buffer, f"t{number}", buffer in nest.shared)

    def _place(self, buffer: Tensor, name: str, is_shared: bool) -> BufferPlace:
        kind, size = type_of(buffer.dtype), buffer.size * buffer.dtype.itemsize
        if isinstance(size, int) and not is_shared and size <= costs.GPU_PRIVATE_BYTES:
            self.declarations.append(f"{kind} {name}[{max(hint(buffer.size), 1)}];")
            return BufferPlace(name, buffer.layout, is_private=True)
        if isinstance(size, int) and is_shared:
            *strides, count = _padded(list(map(hint, buffer.shape)), buffer.dtype.itemsize)
            end = self.shared_bytes + hint(_aligned(count * buffer.dtype.itemsize))
            if end <= self._most_shared:
                start = f"(char*)shared_memory + {self.shared_bytes}"
                self.declarations.append(f"{kind}* {name} = ({kind}*)({start});")
                self.shared_bytes = end
                return BufferPlace(name, tuple(reversed(strides)))
        self.scratch.append((f"{kind}* {name} = ({kind}*)", self.scratch_bytes))
        if is_shared:
            self.scratch_bytes += _aligned(size)
            return BufferPlace(name, buffer.layout)
        # The threads' copies are interleaved, so that neighbours' accesses lie together.
        self.scratch_bytes += _aligned(size * self._threads)
        strides_apart = tuple(stride * self._threads for stride in buffer.layout)
        return BufferPlace(f"({name} + threadIdx.x)", strides_apart)


def _aligned(size: Index) -> Index:
    return ceil_div(size, VECTOR_ALIGNMENT) * VECTOR_ALIGNMENT


def _padded(shape: Sequence[int], itemsize: int) -> list[int]:
    """The strides from the last axis to the first, and then the size. Rows that would start in
    one bank are moved apart, so that a column can be read at once."""
    strides = [1]
    for extent in reversed(shape):
        if extent > 1 and strides[-1] * itemsize % _BANKS_BYTES == 0:
            strides[-1] += max(_BANK_BYTES // itemsize, 1)
        strides.append(strides[-1] * extent)
    return strides
