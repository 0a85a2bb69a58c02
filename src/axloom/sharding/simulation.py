"""Run every device's program in one process, each on a thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from axloom.errors import ShardingError
from axloom.ir.dtype import DType
from axloom.ir.expr import Tensor
from axloom.ir.graph import Graph, HostFunction, SymbolValues
from axloom.ir.index import dense_strides, hint, size_value
from axloom.runtime.host import Host
from axloom.sharding.exchanges import TRANSPORT, Exchange
from axloom.sharding.mesh import Coordinates, devices_of
from axloom.sharding.partition import Partition
from axloom.sharding.placement import ALL_REDUCE, ALL_TO_ALL, HALO_EXCHANGE, REDUCE_SCATTER
from axloom.sharding.programs import device_program
from axloom.sharding.sizes import values_of

Runnable: TypeAlias = Callable[[Sequence[Any], tuple[int, ...]], Sequence[Any]]


class Simulation:
    """Takes the graph's whole inputs and gives its whole outputs, as a compiled program does."""

    def __init__(
        self, partition: Partition, compile_graph: Callable[[Graph], Runnable], host: Host
    ) -> None:
        self._partition, self._graph, self._host = partition, partition.request.graph, host
        devices = devices_of(partition.request.mesh)
        graphs = {each: device_program(partition, each) for each in devices}
        self._programs = {each: compile_graph(graph) for each, graph in graphs.items()}
        self._symbols = graphs[devices[0]].symbols

    def __call__(self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        given, count = dict(zip(self._graph.inputs, inputs)), len(self._graph.outputs)
        # Only NumPy's graphs have updates. Only the elements that change are written back.
        before = {target: np.copy(given[target]) for target, _ in self._graph.updates}
        by_device = self.on_each_device(inputs, sizes)
        known = dict(zip(self._graph.symbols, sizes))
        results = [self._joined(*pair, known) for pair in zip(self._graph.needed, zip(*by_device))]
        for (target, old), new in zip(before.items(), results[count:]):
            bits = f"u{old.itemsize}"
            np.copyto(given[target], new, where=new.view(bits) != old.view(bits))
        return results[:count]

    def on_each_device(self, inputs: Sequence[Any], sizes: tuple[int, ...] = ()) -> list[Any]:
        known = dict(zip(self._graph.symbols, sizes))
        if (values := values_of(self._symbols, known)) is None:
            raise ShardingError("the plan is for longer axes: some device would hold none of one")
        groups = {(): _Rendezvous(len(self._programs))} | {
            _peers(device, dim): _Rendezvous(size)
            for device in self._programs
            for dim, size in enumerate(self._partition.request.mesh.shape)
        }

        def run(device: Coordinates) -> Sequence[Any]:
            TRANSPORT.set(_InProcess(device, groups, self._host))
            try:
                parts = [
                    self._part(*pair, device, known) for pair in zip(self._graph.inputs, inputs)
                ]
                return self._programs[device](parts, values)
            except BaseException:
                for group in groups.values():
                    group.abort()
                raise

        with ThreadPoolExecutor(len(self._programs)) as threads:
            runs = [threads.submit(run, device) for device in self._programs]
        for error in (each.exception() for each in runs):
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        return [each.result() for each in runs]

    def _part(self, tensor: Tensor, whole: Any, device: Coordinates, sizes: SymbolValues) -> Any:
        if (placement := self._partition.placements[tensor]).is_whole:
            return whole
        view = whole[placement.at(sizes).local_slices(whole.shape, device)]
        part = _new(self._host, tuple(view.shape), tensor.dtype)
        part[...] = view
        return part

    def _joined(self, tensor: Tensor, parts: Sequence[Any], sizes: SymbolValues) -> Any:
        placement = self._partition.deliveries[tensor].placement.at(sizes)
        if placement.is_whole:
            return parts[-1]
        shape, strides = (
            tuple(size_value(n, sizes) for n in each) for each in (tensor.shape, tensor.layout)
        )
        whole = self._host.allocator(shape, strides, tensor.dtype)()
        for device, part in zip(self._programs, parts):
            whole[placement.local_slices(shape, device)] = part
        return whole


class _Rendezvous(threading.Barrier):
    """A group of devices that make the same sequence of calls, and wait for each other at each."""

    def __init__(self, devices: int) -> None:
        super().__init__(devices)
        self._offers: dict[Coordinates, Any] = {}

    def meet(self, device: Coordinates, offer: Any) -> list[Any]:
        """What every member offered, in the order of their ranks."""
        self._offers[device] = offer
        self.wait()
        offers = [self._offers[member] for member in sorted(self._offers)]
        self.wait()
        return offers


@dataclass(frozen=True)
class _InProcess:
    device: Coordinates
    groups: Mapping[tuple[int | None, ...], _Rendezvous]
    """By `_peers`. The group of all devices is under `()`."""
    host: Host

    def start(self, exchange: Exchange, buffers: Sequence[Any]) -> Callable[[], list[Any]]:
        kind, dim, at = exchange.kind, exchange.mesh_dim, self.device[exchange.mesh_dim]
        offers = self.groups[_peers(self.device, dim)].meet(self.device, list(buffers))
        shapes = (tuple(map(hint, shape)) for shape in exchange.result_shapes)
        results, count = [_new(self.host, *p) for p in zip(shapes, exchange.dtypes)], len(offers)
        for k, result in enumerate(results):
            if 0 in result.shape:
                continue
            parts, flat = [offer[k].reshape(-1) for offer in offers], result.reshape(-1)
            if kind in (REDUCE_SCATTER, ALL_TO_ALL):
                parts = [part.reshape(count, -1)[at] for part in parts]
            if kind == HALO_EXCHANGE:
                flat[...] = parts[(at - exchange.shifts[k]) % count]
            elif kind in (ALL_REDUCE, REDUCE_SCATTER):
                with np.errstate(all="ignore"):
                    flat[...] = sum(parts[1:], parts[0])
            else:
                for sender, part in enumerate(parts):
                    flat.reshape(count, -1)[sender] = part
        return lambda: results

    def call_alike(self, call: HostFunction, inputs: Sequence[Any], sizes: Any) -> Any:
        """Only the first device makes the call, since it may print or draw random numbers."""
        results = None if any(self.device) else call(inputs, sizes)
        return self.groups[()].meet(self.device, results)[0]


def _peers(device: Coordinates, dim: int) -> tuple[int | None, ...]:
    """A name for the devices that differ from `device` only along one mesh dim."""
    return (*device[:dim], None, *device[dim + 1 :])


def _new(host: Host, shape: tuple[int, ...], dtype: DType) -> Any:
    return host.allocator(shape, tuple(map(hint, dense_strides(shape))), dtype)()
