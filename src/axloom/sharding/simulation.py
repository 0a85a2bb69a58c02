"""Every device's program in one process, each on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, HostCall
from axloom.ir.index import dense_strides, hint
from axloom.runtime.forks import fork_safe_lock
from axloom.runtime.host import Host
from axloom.sharding.exchanges import Exchange
from axloom.sharding.mesh import Coordinates, devices_of
from axloom.sharding.partition import Partition
from axloom.sharding.placement import is_whole, local_slices, shape_of
from axloom.sharding.programs import device_program
from axloom.sharding.reshards import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER

Runnable: TypeAlias = Callable[[Sequence[Any], tuple[int, ...]], Sequence[Any]]


class Simulation:
    """Takes the graph's whole inputs and gives its whole outputs, as an executable does."""

    def __init__(
        self, partition: Partition, compile_graph: Callable[[Graph], Runnable], host: Host
    ) -> None:
        self._partition, self._graph, self._host = partition, partition.request.graph, host
        self._devices = devices_of(partition.request.mesh)
        self._groups: dict[tuple[int | None, ...], _Rendezvous] = {
            (): _Rendezvous(len(self._devices))
        }
        self._lock = fork_safe_lock()
        self._programs = [
            compile_graph(device_program(partition, device, self._transport(rank, device)))
            for rank, device in enumerate(self._devices)
        ]

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        given, count = dict(zip(self._graph.inputs, inputs)), len(self._graph.outputs)
        # Only NumPy's graphs have updates. Of those, the elements that change are stored.
        before = {target: np.copy(given[target]) for target, _ in self._graph.updates}
        by_device = self.on_each_device(inputs, sizes)
        results = [self._joined(*pair) for pair in zip(self._graph.needed, zip(*by_device))]
        for (target, old), new in zip(before.items(), results[count:]):
            bits = f"u{old.itemsize}"
            np.copyto(given[target], new, where=new.view(bits) != old.view(bits))
        return results[:count]

    def on_each_device(
        self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()
    ) -> list[Sequence[Any]]:
        def run(device: Coordinates, program: Runnable) -> Sequence[Any]:
            try:
                return program([self._part(*p, device) for p in zip(tensors, inputs)], sizes)
            except BaseException:
                for group in self._groups.values():
                    group.barrier.abort()
                raise

        tensors = self._graph.inputs
        with self._lock, ThreadPoolExecutor(len(self._devices)) as threads:
            for group in self._groups.values():
                group.barrier.reset()
            runs = [threads.submit(run, *pair) for pair in zip(self._devices, self._programs)]
        for error in (each.exception() for each in runs):
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        return [each.result() for each in runs]

    def _transport(self, rank: int, device: Coordinates) -> _InProcess:
        peers = [
            self._groups.setdefault((*device[:dim], None, *device[dim + 1 :]), _Rendezvous(size))
            for dim, size in enumerate(self._partition.request.mesh.shape)
        ]
        return _InProcess(device, rank, self._groups[()], peers, self._host)

    def _part(self, tensor: Tensor, whole: Any, device: Coordinates) -> Any:
        placement = self._partition.placements[tensor]
        if is_whole(placement):
            return whole
        view = whole[local_slices(shape_of(tensor), placement, device)]
        part = _new(self._host, tuple(view.shape), tensor.dtype)
        part[...] = view
        return part

    def _joined(self, tensor: Tensor, parts: Sequence[Any]) -> Any:
        placement, shape = self._partition.deliveries[tensor].placement, shape_of(tensor)
        if is_whole(placement):
            return parts[-1]
        whole = self._host.allocator(shape, tuple(map(hint, tensor.layout)), tensor.dtype)()
        for device, part in zip(self._devices, parts):
            whole[local_slices(shape, placement, device)] = part
        return whole


class _Rendezvous:
    """Devices that make the same sequence of calls, and meet at each."""

    def __init__(self, devices: int) -> None:
        self.barrier = threading.Barrier(devices)
        self._offers: list[Any] = [None] * devices

    def meet(self, member: int, offer: Any) -> list[Any]:
        self._offers[member] = offer
        self.barrier.wait()
        offers = list(self._offers)
        self.barrier.wait()
        return offers


@dataclass(frozen=True)
class _InProcess:
    device: Coordinates
    rank: int
    world: _Rendezvous
    peers: Sequence[_Rendezvous]
    """For each mesh dim."""
    host: Host

    def exchange(self, exchange: Exchange, buffers: Sequence[Any]) -> list[Any]:
        kind, own, results = exchange.kind, self.device[exchange.mesh_dim], []
        offers = self.peers[exchange.mesh_dim].meet(own, list(buffers))
        for tensor, shape, parts in zip(exchange.buffers, exchange.results, zip(*offers)):
            results.append(result := _new(self.host, shape, tensor.dtype))
            for sender, sent in enumerate(parts):
                part = sent if kind in (ALL_REDUCE, ALL_GATHER) else sent[own]
                if kind in (ALL_REDUCE, REDUCE_SCATTER):
                    with np.errstate(all="ignore"):
                        result[...] = result + part if sender else part
                else:
                    result[sender] = part
        return results

    def agreeing(self, call: HostCall) -> HostCall:
        """The first device alone makes the call, which may print or draw random numbers."""

        def once(inputs: Sequence[Any], sizes: Any) -> Any:
            return self.world.meet(self.rank, None if self.rank else call(inputs, sizes))[0]

        return once


def _new(host: Host, shape: tuple[int, ...], dtype: DType) -> Any:
    return host.allocator(shape, tuple(map(hint, dense_strides(shape))), dtype)()
