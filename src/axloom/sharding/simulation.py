"""Every device's program in one process, each on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, HostCall
from axloom.ir.index import dense_strides, hint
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
        self._room, self._lock = _Room(len(self._devices)), threading.Lock()
        self._programs = [
            compile_graph(device_program(partition, device, self._transport(device)))
            for device in self._devices
        ]

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        by_device = self.on_each_device(inputs, sizes)
        results = [self._joined(*pair) for pair in zip(self._graph.needed, zip(*by_device))]
        given, count = dict(zip(self._graph.inputs, inputs)), len(self._graph.outputs)
        for (target, _), value in zip(self._graph.updates, results[count:]):
            given[target][...] = value
        return results[:count]

    def on_each_device(
        self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()
    ) -> list[Sequence[Any]]:
        def run(device: Coordinates, program: Runnable) -> Sequence[Any]:
            try:
                return program([self._part(*p, device) for p in zip(tensors, inputs)], sizes)
            except BaseException:
                self._room.barrier.abort()
                raise

        tensors = self._graph.inputs
        with self._lock, ThreadPoolExecutor(len(self._devices)) as threads:
            self._room.barrier.reset()
            runs = [threads.submit(run, *pair) for pair in zip(self._devices, self._programs)]
        for error in (each.exception() for each in runs):
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        return [each.result() for each in runs]

    def _transport(self, device: Coordinates) -> _InProcess:
        return _InProcess(self._room, self._partition.request.mesh.shape, device, self._host)

    def _part(self, tensor: Tensor, whole: Any, device: Coordinates) -> Any:
        placement = self._partition.placements[tensor]
        if is_whole(placement):
            return whole
        view = whole[local_slices(shape_of(tensor), placement, device)]
        part = _new(self._host, tuple(view.shape), tensor.dtype)
        part[...] = view
        return part

    def _joined(self, tensor: Tensor, parts: Sequence[Any]) -> Any:
        placement, shape = self._partition.delivered[tensor], shape_of(tensor)
        if is_whole(placement):
            return parts[-1]
        whole = self._host.allocator(shape, tuple(map(hint, tensor.layout)), tensor.dtype)()
        for device, part in zip(self._devices, parts):
            whole[local_slices(shape, placement, device)] = part
        return whole


class _Room:
    """Where all devices meet. They make the same sequence of calls."""

    def __init__(self, devices: int) -> None:
        self.barrier = threading.Barrier(devices)
        self._offers: dict[Coordinates, Any] = {}

    def meet(self, device: Coordinates, offer: Any, wanted: Sequence[Coordinates]) -> list[Any]:
        self._offers[device] = offer
        self.barrier.wait()
        taken = [self._offers[other] for other in wanted]
        self.barrier.wait()
        return taken


class _InProcess:
    def __init__(self, room: _Room, mesh: Sequence[int], device: Coordinates, host: Host) -> None:
        self._room, self._mesh, self._device, self._host = room, mesh, device, host

    def exchange(self, exchange: Exchange, buffers: Sequence[Any]) -> list[Any]:
        dim, device, kind = exchange.mesh_dim, self._device, exchange.kind
        peers = [(*device[:dim], at, *device[dim + 1 :]) for at in range(self._mesh[dim])]
        offers, results = self._room.meet(device, list(buffers), peers), []
        for tensor, shape, parts in zip(exchange.buffers, exchange.results, zip(*offers)):
            received = (
                parts if kind in (ALL_REDUCE, ALL_GATHER) else [p[device[dim]] for p in parts]
            )
            results.append(result := _new(self._host, shape, tensor.dtype))
            for at, part in enumerate(received):
                if kind not in (ALL_REDUCE, REDUCE_SCATTER):
                    result[at] = part
                else:
                    with np.errstate(all="ignore"):
                        result[...] = result + part if at else part
        return results

    def agreeing(self, call: HostCall) -> HostCall:
        """The first device alone makes the call, which may print or draw random numbers."""

        def once(inputs: Sequence[Any], sizes: Any) -> Any:
            results = None if any(self._device) else call(inputs, sizes)
            return self._room.meet(self._device, results, [(0,) * len(self._device)])[0]

        return once


def _new(host: Host, shape: tuple[int, ...], dtype: DType) -> Any:
    return host.allocator(shape, tuple(map(hint, dense_strides(shape))), dtype)()
