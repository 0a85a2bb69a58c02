"""One kernel at given sizes: its table of parameters, and the variant of its code that fits."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from axloom.errors import DeviceError
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, size_value
from axloom.ir.kernel import Cluster, Kernel
from axloom.runtime.cuda.host import Device, Stream
from axloom.runtime.faults import source_lines
from axloom.targets.cuda.indices import fit_32_bits
from axloom.targets.cuda.program import Program, Variant
from axloom.targets.cuda.storage import ALIGNMENT

_MOST_BLOCKS = 2**31 - 1


def own_sizes(
    kernel: Kernel, program: Program, sizes: Mapping[Symbol, int]
) -> list[dict[Symbol, int]]:
    """For each nest, in terms of the symbols of the cluster that its function was made for."""
    return [
        {own: sizes[symbol] for own, symbol in zip(function.symbols, cluster.signature[1])}
        for function, cluster in zip(program.functions, kernel.clusters)
    ]


def usual_variant(program: Program, sizes: Sequence[Mapping[Symbol, int]]) -> Variant:
    distinct = {(f, *own.values()): (f, own) for f, own in zip(program.functions, sizes)}
    return Variant(is_narrow=all(fit_32_bits(f.indices, own) for f, own in distinct.values()))


class GpuKernelLaunch:
    """For one call at a time. It is given the addresses of `tensors`, and then of its scratch."""

    def __init__(
        self, kernel: Kernel, program: Program, sizes: Mapping[Symbol, int], device: Device
    ) -> None:
        self._program, self._device = program, device
        own = own_sizes(kernel, program, sizes)
        self._variant = usual_variant(program, own)
        self.tensors: list[Tensor] = []
        self.scratch_bytes: list[int] = []
        self.fallible: list[Cluster] = []
        self._flag_words: list[int] = []
        words: list[int] = []
        scratch_words: list[int] = []
        aligned: list[int] = []
        free = itertools.count()
        for cluster, function, values in zip(kernel.clusters, program.functions, own):
            aligned += (len(self.tensors) + number for number in function.vectorized)
            self.tensors += (tensor.storage for tensor in cluster.arguments)
            words += itertools.islice(free, len(cluster.arguments))
            if function.scratch_bytes != 0:
                self.scratch_bytes.append(size_value(function.scratch_bytes, values))
                scratch_words.append(next(free))
            if function.can_fail:
                self.fallible.append(cluster)
                self._flag_words.append(next(free))
        blocks = (size_value(f.blocks, values) for f, values in zip(program.functions, own))
        ends = list(itertools.accumulate(blocks))
        self._blocks = ends[-1]
        if self._blocks > _MOST_BLOCKS:
            advice = "It is past the GPU's limit, so call it on parts of its tensors:"
            lines = [f"a kernel needs {self._blocks:,} blocks.", advice]
            raise DeviceError("\n".join([*lines, *source_lines(kernel.clusters[0])]))
        symbols = [value for values in own for value in values.values()]
        self._table = np.array([0] * next(free) + ends + symbols, np.int64)
        self._parameters = np.array([self._table.ctypes.data], np.uint64)
        self._write = _writer(self._table, [*words, *scratch_words])
        self._pick_aligned = operator.itemgetter(*aligned, aligned[0]) if aligned else None
        self._launch = self._launcher(self._variant)
        self._launch_unaligned: Callable[[Stream], None] | None = None

    def report_to(self, addresses: Sequence[int]) -> None:
        """Those of a flag for each of `fallible`, or zeros for a fault to stop the GPU."""
        self._table[self._flag_words] = addresses

    def __call__(self, addresses: Sequence[int], stream: Stream) -> None:
        self._write(addresses)
        pick = self._pick_aligned
        if not pick or not functools.reduce(operator.or_, pick(addresses)) % ALIGNMENT:
            return self._launch(stream)
        if self._launch_unaligned is None:
            self._launch_unaligned = self._launcher(Variant(self._variant.is_narrow, False))
        return self._launch_unaligned(stream)

    def _launcher(self, variant: Variant) -> Callable[[Stream], None]:
        if self._blocks == 0:
            return lambda stream: None
        program = self._program
        (function,) = self._device.load([(program.name, program.source(variant))])
        shape = self._blocks, program.threads, program.shared_bytes
        return self._device.launcher(function, *shape, self._parameters.ctypes.data)


def _writer(table: Any, words: Sequence[int]) -> Callable[[Sequence[int]], None]:
    if list(words) == list(range(len(words))):
        pack, memory = struct.Struct(f"{len(words)}Q").pack_into, table.data
        return lambda addresses: pack(memory, 0, *addresses)
    return functools.partial(table.__setitem__, np.array(words))
