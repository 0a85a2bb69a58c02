"""Collectives, as host calls in a device's graph.

They hold only data, so the compiled program can be stored, and find their `Transport` when it runs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

from axloom.ir.dtype import DType
from axloom.ir.graph import HostFunction
from axloom.ir.index import Index, Symbol, size_value


class Transport(Protocol):
    """One device's connection to the others, for one run of a program."""

    def exchange(self, exchange: Exchange, buffers: Sequence[Any]) -> Sequence[Any]:
        """Run the collective into new tensors, leaving `buffers` unchanged."""

    def call_alike(self, call: HostFunction, inputs: Sequence[Any], sizes: Any) -> Sequence[Any]:
        """Make a host call so that every device gets the same results, even random ones."""


TRANSPORT: ContextVar[Transport] = ContextVar("TRANSPORT")


@dataclass(frozen=True, eq=False)
class Exchange:
    """The host call of a collective on several buffers, among the devices along one mesh dim.

    `all_gather` adds a first axis over those devices, `reduce_scatter` takes it away, and
    `all_to_all` keeps it. `halo_exchange` sends each buffer to one neighbour.
    """

    kind: str
    mesh_dim: int
    dtypes: tuple[DType, ...]
    shapes: tuple[tuple[Index, ...], ...]
    result_shapes: tuple[tuple[Index, ...], ...]
    shifts: tuple[int, ...] = ()
    """For a halo exchange, how many devices further along each buffer goes, in a ring."""

    def at(self, sizes: Mapping[Symbol, int]) -> Exchange:
        shapes, results = (
            tuple(tuple(size_value(extent, sizes) for extent in shape) for shape in each)
            for each in (self.shapes, self.result_shapes)
        )
        return replace(self, shapes=shapes, result_shapes=results)

    def __call__(self, buffers: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        return TRANSPORT.get().exchange(self.at(sizes), buffers)


@dataclass(frozen=True, eq=False)
class ReplicatedCall:
    """A host call of the original graph. It runs on whole tensors."""

    call: HostFunction

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        return TRANSPORT.get().call_alike(self.call, inputs, sizes)
