"""A CUDA kernel as data, and its launch at given sizes: parameters, variant and fault flags."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from axloom.errors import DeviceError
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, Symbol, size_value
from axloom.ir.magnitudes import Magnitudes
from axloom.runtime.abi import Fault
from axloom.runtime.cuda.host import Device, GpuHost, Stream
from axloom.runtime.program import CompiledNest, KernelLaunch

VECTOR_ALIGNMENT = 16
_MOST_BLOCKS = 2**31 - 1


@dataclass(frozen=True, eq=False)
class DeviceFunction:
    """The CUDA C of one loop nest. Its parameters are its block's number, the nest's arguments,
    scratch and a fault flag if it needs them, and the symbols."""

    parameters: tuple[str, ...]
    body: str
    pointers: tuple[str, ...]
    """The types of the parameters that are addresses."""
    symbols: tuple[Symbol, ...]
    """The sizes below are in terms of these, whichever nest calls it."""
    threads: int
    blocks: Index
    shared_bytes: int
    scratch_bytes: Index
    can_fail: bool
    vectorized: frozenset[int]
    """The arguments whose addresses it takes to be aligned."""
    magnitudes: Magnitudes
    """Of every index that it computes."""
    skips_bad_indices: bool = False
    """Whether it is a scatter that checks its own indices, and stores nothing for a bad one."""


@dataclass(frozen=True, eq=False)
class CudaKernel:
    name: str
    prelude: str = field(repr=False)
    """The helpers that every kernel starts with."""
    text: str = field(repr=False)
    threads: int
    shared_bytes: int

    def source(self, is_narrow: bool = True, is_aligned: bool = True) -> str:
        """The variant with 32-bit indices or 64, and with aligned vector accesses or not."""
        index = "int" if is_narrow else "long long"
        return f"#define INDEX {index}\n#define ALIGNED {is_aligned:d}\n{self.prelude}\n{self.text}"


def function_sizes(launch: KernelLaunch, sizes: Mapping[Symbol, int]) -> list[dict[Symbol, int]]:
    """For each nest, the values of its function's own symbols."""
    return [{own: sizes[s] for own, s in zip(n.code.symbols, n.symbols)} for n in launch.nests]


def fits_32_bits(launch: KernelLaunch, sizes: Mapping[Symbol, int]) -> bool:
    calls = zip((nest.code for nest in launch.nests), function_sizes(launch, sizes))
    distinct = {(function, *own.values()): (function, own) for function, own in calls}
    return all(function.magnitudes.are_below(2**31, own) for function, own in distinct.values())


class BoundLaunch:
    """Serves one call at a time. It takes the addresses of `tensors`, and then of its scratch."""

    def __init__(self, launch: KernelLaunch, sizes: Mapping[Symbol, int], device: Device) -> None:
        self._kernel: CudaKernel = launch.code
        self._device, self._is_narrow = device, fits_32_bits(launch, sizes)
        own = function_sizes(launch, sizes)
        self.tensors: list[Tensor] = []
        self.scratch_bytes: list[int] = []
        self.fallible: list[CompiledNest] = []
        self._flag_words: list[int] = []
        words: list[int] = []
        scratch_words: list[int] = []
        aligned: list[int] = []
        free = itertools.count()
        for nest, values in zip(launch.nests, own):
            function: DeviceFunction = nest.code
            aligned += (len(self.tensors) + number for number in function.vectorized)
            self.tensors += nest.arguments
            words += itertools.islice(free, len(nest.arguments))
            if function.scratch_bytes != 0:
                self.scratch_bytes.append(size_value(function.scratch_bytes, values))
                scratch_words.append(next(free))
            if function.can_fail:
                self.fallible.append(nest)
                self._flag_words.append(next(free))
        blocks = (size_value(n.code.blocks, values) for n, values in zip(launch.nests, own))
        ends = list(itertools.accumulate(blocks))
        self._blocks = ends[-1]
        if self._blocks > _MOST_BLOCKS:
            advice = "It is past the GPU's limit, so call it on parts of its tensors:"
            source = launch.nests[0].source
            raise DeviceError(f"a kernel needs {self._blocks:,} blocks.\n{advice}\n{source}")
        symbols = [value for values in own for value in values.values()]
        self._table = np.array([0] * next(free) + ends + symbols, np.int64)
        self._parameters = np.array([self._table.ctypes.data], np.uint64)
        self._write = _writer(self._table, [*words, *scratch_words])
        self._pick_aligned = operator.itemgetter(*aligned, aligned[0]) if aligned else None
        self._launch = self._launcher(is_aligned=True)
        self._launch_unaligned: Callable[[Stream], None] | None = None

    def report_to(self, addresses: Sequence[int]) -> None:
        """Give the address of each fallible nest's flag, or 0 to have a fault stop the GPU."""
        self._table[self._flag_words] = addresses

    def __call__(self, addresses: Sequence[int], stream: Stream) -> None:
        self._write(addresses)
        pick = self._pick_aligned
        if not pick or not functools.reduce(operator.or_, pick(addresses)) % VECTOR_ALIGNMENT:
            return self._launch(stream)
        if self._launch_unaligned is None:
            self._launch_unaligned = self._launcher(is_aligned=False)
        return self._launch_unaligned(stream)

    def _launcher(self, is_aligned: bool) -> Callable[[Stream], None]:
        if self._blocks == 0:
            return lambda stream: None
        kernel = self._kernel
        (function,) = self._device.load([(kernel.name, kernel.source(self._is_narrow, is_aligned))])
        shape = self._blocks, kernel.threads, kernel.shared_bytes
        return self._device.launcher(function, *shape, self._parameters.ctypes.data)


class FaultWatch:
    """Raises a bad index or a zero divisor from the call that met it.

    A kernel sets a flag in the host's memory and runs on. The call waits for the last kernel that
    can fail, but as late as possible, so that the GPU has the rest of the call to work on.
    """

    def __init__(self, launches: Sequence[BoundLaunch], host: GpuHost) -> None:
        self._launches = launches
        self._nests = [nest for launch in launches for nest in launch.fallible]
        self._flags, self._marker = host.flags(len(self._nests)), host.device.marker()
        self.record = self._marker.record
        self.arm(True)

    def arm(self, is_watching: bool) -> None:
        """A fault that is not watched for stops the GPU, as it does in eager PyTorch."""
        address, step = self._flags.ctypes.data * is_watching, self._flags.itemsize * is_watching
        for launch in self._launches:
            launch.report_to([address + step * n for n in range(len(launch.fallible))])
            address += step * len(launch.fallible)

    def check(self) -> None:
        """Wait for what has been recorded, and raise the first fault."""
        self._marker.wait()
        if any(self._flags.data):
            first = int(self._flags.nonzero()[0][0])
            fault = Fault(self._flags[first])
            self._flags.fill(0)
            raise fault.error(self._nests[first].source)

    def forget(self, stream: Stream) -> None:
        """Clear the faults of a call that has failed in another way."""
        self.record(stream)
        self._marker.wait()
        self._flags.fill(0)


def _writer(table: Any, words: Sequence[int]) -> Callable[[Sequence[int]], None]:
    if list(words) == list(range(len(words))):
        pack, memory = struct.Struct(f"{len(words)}Q").pack_into, table.data
        return lambda addresses: pack(memory, 0, *addresses)
    return functools.partial(table.__setitem__, np.array(words))
