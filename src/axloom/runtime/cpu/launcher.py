"""One native call for a segment: the tables that `launcher.ll` walks."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from axloom.errors import OutOfMemoryError
from axloom.ir.expr import Tensor
from axloom.ir.index import Symbol, size_value
from axloom.ir.kernel import Cluster
from axloom.runtime.abi import ALIGNMENT
from axloom.runtime.cpu.code import KernelCode, support_code
from axloom.runtime.cpu.llvm import LoadedCode
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.plan import Segment
from axloom.runtime.cpu.teams import deal
from axloom.runtime.faults import Fault, fault_error
from axloom.runtime.host import OpenMP

_MOST_WORK = 1 << 56
"""Beyond this, the 64-bit arithmetic that sizes a kernel's scratch could wrap around."""


class SegmentLayout:
    """What does not depend on sizes: which slot holds each argument of each cluster.

    The slots are the framework's tensors, then those in the arena, then the symbols.
    """

    def __init__(
        self, segment: Segment, code: Mapping[Cluster, KernelCode], hosted: Container[Tensor]
    ) -> None:
        self.segment, self.clusters = segment, segment.clusters
        self.code = [code[cluster] for cluster in self.clusters]
        tensors = dict.fromkeys(t.storage for c in self.clusters for t in c.arguments)
        self.hosted = [tensor for tensor in tensors if tensor in hosted]
        self.in_arena = [tensor for tensor in tensors if tensor not in hosted]
        self.symbols = list(dict.fromkeys(s for c in self.clusters for s in c.signature[1]))
        slot = {item: n for n, item in enumerate([*self.hosted, *self.in_arena, *self.symbols])}
        self._tables = [
            _words([*(slot[t.storage] for t in c.arguments), *(slot[s] for s in c.signature[1])])
            for c in self.clusters
        ]
        self.arguments = [table.ctypes.data for table in self._tables]


class SegmentCall:
    """A segment at given sizes, for one call at a time."""

    def __init__(self, layout: SegmentLayout, sizes: Mapping[Symbol, int], threads: int) -> None:
        self.layout = layout
        self.faulty_cluster = 0
        """The position of the one that raised last."""
        work = [size_value(cluster.work, sizes) for cluster in layout.clusters]
        if max(work) > _MOST_WORK:
            raise OutOfMemoryError(
                f"tensors are too large: a kernel would take {max(work):.1e} steps"
            )
        addresses = len(layout.hosted) + len(layout.in_arena)
        self._slots = _words([0] * addresses + [sizes[symbol] for symbol in layout.symbols])
        self._write_addresses = functools.partial(
            struct.Struct(f"{len(layout.hosted)}Q").pack_into, self._slots.data, 0
        )
        teams = deal(layout.segment, work, [code.is_parallel for code in layout.code], threads)
        self._threads = threads if any(team.size > 1 or team.first for team in teams) else 1
        rows = zip(layout.code, layout.arguments, teams)
        self._steps = _words([field for c, a, team in rows for field in (c.address, a, *team)])
        slots = self._slots.ctypes.data
        self._scratch_each = max(
            c.scratch_bytes(slots, a) for c, a in zip(layout.code, layout.arguments)
        )
        self._counter_bytes = len(teams) * self._threads * ALIGNMENT
        self.scratch_bytes = self._counter_bytes + self._threads * self._scratch_each

    def place(self, addresses: Mapping[Tensor, int], scratch: int, openmp: OpenMP | None) -> None:
        """Say where the arena's tensors and `scratch_bytes` of working memory are."""
        layout, start = self.layout, len(self.layout.hosted)
        self._slots[start : start + len(layout.in_arena)] = [addresses[t] for t in layout.in_arena]
        self._run = _words(
            [
                *(self._steps.ctypes.data, len(layout.code), self._slots.ctypes.data),
                *(scratch + self._counter_bytes, self._scratch_each, scratch, self._threads, 0),
                *dataclasses.astuple(openmp or OpenMP()),
            ]
        )
        # Threads that race to load the launcher each get a copy, and only one is cached.
        self._launcher_code, launch = _launcher()
        self._launch = functools.partial(launch, self._run.ctypes.data)

    def __call__(self, *hosted_addresses: int) -> None:
        self._write_addresses(*hosted_addresses)
        if status := self._launch():
            self.faulty_cluster, fault = divmod(status, 256)
            raise fault_error(self.layout.clusters[self.faulty_cluster], Fault(fault))


def _words(values: Sequence[int]) -> np.ndarray[Any, np.dtype[np.int64]]:
    return np.array(values, np.int64)


@functools.cache
def _launcher() -> tuple[LoadedCode, Callable[[int], int]]:
    source, target = Path(__file__).with_suffix(".ll").read_text(), host_target(cores=1)
    code = support_code(source, target, ["launch"])
    # CFUNCTYPE releases the GIL for the call.
    return code, ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(code.addresses["launch"])
