"""Collectives, as host calls in a device's graph.

They hold only data, so the compiled program can be stored, and find their `Transport` when it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from axloom.errors import RankError
from axloom.ir.dtype import DType
from axloom.ir.graph import Graph, HostFunction
from axloom.ir.index import Index, Symbol, hint, size_value


class Transport(Protocol):
    """One device's connection to the others, for one run of a program."""

    def start(self, exchange: Exchange, buffers: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Begin the collective. The function waits for it, and gives new tensors."""

    def call_alike(self, call: HostFunction, inputs: Sequence[Any], sizes: Any) -> Sequence[Any]:
        """Make a host call so that every device gets the same results, even random ones."""


TRANSPORT: ContextVar[Transport] = ContextVar("TRANSPORT")
DISAGREEMENT = (
    "Every rank must make the same calls, with the same model, mesh, shardings, shapes and "
    "gradient mode."
)
LEFT_UNFINISHED = "an earlier collective was left unfinished. Start the processes again."


class Disconnected(RankError):
    """The ranks can no longer communicate, so this one cannot report its failure to the others."""


@dataclass(frozen=True, eq=False)
class Exchange:
    """The host call of a collective on several buffers, among the devices along one mesh dim.

    `all_gather` adds a first axis over those devices, `reduce_scatter` takes it away, and
    `all_to_all` keeps it. `halo_exchange` sends each buffer to one neighbour. Buffers and results
    are dense, and may have any other shape of the same size.
    """

    kind: str
    mesh_dim: int
    dtypes: tuple[DType, ...]
    shapes: tuple[tuple[Index, ...], ...]
    result_shapes: tuple[tuple[Index, ...], ...]
    shifts: tuple[int, ...] = ()
    """For a halo exchange, how many devices further along each buffer goes, in a ring."""
    bucket: int = 0
    """Independent exchanges that may become one share a number other than 0, on every device."""
    is_ragged: bool = False
    """Whether data decides the second extent of its one buffer. The result's may be larger."""

    def at(self, sizes: Mapping[Symbol, int]) -> Exchange:
        if not sizes:
            return self
        shapes, results = (
            tuple(tuple(size_value(extent, sizes) for extent in shape) for shape in each)
            for each in (self.shapes, self.result_shapes)
        )
        return replace(self, shapes=shapes, result_shapes=results)

    def __call__(self, buffers: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        return TRANSPORT.get().start(self.at(sizes), buffers)()


@dataclass(frozen=True, eq=False)
class Start:
    """The first half of an exchange. Its one result is opaque, and `Wait` takes that."""

    exchange: Exchange

    def __call__(self, buffers: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        return [TRANSPORT.get().start(self.exchange.at(sizes), buffers)]


@dataclass(frozen=True, eq=False)
class Wait:
    def __call__(self, pending: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        results: Sequence[Any] = pending[0]()
        return results


@dataclass(frozen=True, eq=False)
class RowExchange:
    """An all-to-all that sends each row of a tensor where a table says, and gives `count` rows.

    All the devices have the same table. For each row it has the sender, the row's place there, the
    receiver and the place there. Only rows that change their device are sent.
    """

    exchange: Exchange
    device: int
    count: Index

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        rows, table, exchange = inputs[0], np.asarray(inputs[1]), self.exchange.at(sizes)
        sender, source, receiver, target = table[table[:, 0] != table[:, 2]].T
        devices, is_sent, is_due = (
            hint(exchange.shapes[0][0]),
            sender == self.device,
            receiver == self.device,
        )
        lanes = sender * devices + receiver
        order, counts = np.argsort(lanes, kind="stable"), np.bincount(lanes, minlength=1)
        slots = np.empty_like(order)
        slots[order] = np.arange(len(order)) - (np.cumsum(counts) - counts)[lanes[order]]
        outgoing = np.zeros((devices, max(counts.max(), 1)), np.int64)
        outgoing[receiver[is_sent], slots[is_sent]] = source[is_sent]
        shapes = (tuple((buffer := rows[outgoing]).shape),)
        wait = TRANSPORT.get().start(
            replace(exchange, shapes=shapes, result_shapes=shapes), [buffer]
        )
        incoming = np.zeros((2, size_value(self.count, sizes)), np.int64)
        incoming[:, target[is_due]] = sender[is_due], slots[is_due]
        return [wait()[0][incoming[0], incoming[1]]]


def exchanges_in(graph: Graph) -> list[Exchange]:
    """In the order in which they start."""
    calls = (node.call for node in graph.externals)
    inner = (call.exchange if isinstance(call, Start | RowExchange) else call for call in calls)
    return [call for call in inner if isinstance(call, Exchange)]


@dataclass(frozen=True, eq=False)
class ReplicatedCall:
    """A host call of the original graph. It runs on whole tensors."""

    call: HostFunction

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[Symbol, int]) -> Sequence[Any]:
        return TRANSPORT.get().call_alike(self.call, inputs, sizes)
