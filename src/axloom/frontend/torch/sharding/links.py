"""Move tensors within a process group: through shared memory on one machine, else gloo or NCCL."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from axloom import costs
from axloom.sharding import shared_memory
from axloom.sharding.exchanges import LEFT_UNFINISHED, Disconnected
from axloom.sharding.placement import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    HALO_EXCHANGE,
    REDUCE_SCATTER,
)
from axloom.sharding.shared_memory import SharedMemory

TIMEOUT = datetime.timedelta(minutes=10)
SILENCE_SECONDS = 30
"""A connection ends when the other machine's kernel has not answered for this long."""
_SUMS = ALL_REDUCE, REDUCE_SCATTER
_SUMMED_AS = {torch.float32: "f4", torch.float64: "f8", torch.int32: "i4", torch.int64: "i8"}
_Tensors = Sequence[torch.Tensor]
_open: list[SharedMemory | GroupLink] = []


class Link(Protocol):
    def start(
        self, kind: str, buffers: _Tensors, results: _Tensors, shifts: Sequence[int] = ()
    ) -> Callable[[], None]:
        """Begin a collective on dense tensors, and give the function that waits for its end.

        The ranks start their collectives in one order, but may wait at different points.
        """


@functools.cache
def link_of(group: Any, device_type: str = "cpu") -> Link:
    """The first call for a group is a collective."""
    with communicating():
        if device_type == "cpu" and group.size() > 1:
            if memory := _shared_memory(group):
                return SharedLink(memory)
            _end_connections_on_silence(group)
    return GroupLink(group, device_type)


def timeout_of(group: Any) -> datetime.timedelta:
    backend = group._get_backend(group._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", TIMEOUT)


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    """After a failure this rank leaves its other groups too, whose ranks would wait for it."""
    try:
        yield
    except BaseException as error:
        while _open:
            _open.pop().close()
        if isinstance(error, Disconnected) or not isinstance(error, RuntimeError):
            raise
        raise Disconnected(f"another rank has died or stopped answering: {error}") from error


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory. Back ends differ in the dtypes they can move, but all move bytes."""
    return _flat(tensor).view(torch.uint8)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))


class SharedLink:
    """The rank's own core does the copying, so nothing can overlap it, and `start` does all."""

    def __init__(self, memory: SharedMemory) -> None:
        self._memory = memory
        _open.append(memory)

    def start(
        self, kind: str, buffers: _Tensors, results: _Tensors, shifts: Sequence[int] = ()
    ) -> Callable[[], None]:
        arrays = ([_as_array(t, kind in _SUMS) for t in each] for each in (buffers, results))
        with communicating():
            self._memory.run(kind, next(arrays), next(arrays), shifts)
        return lambda: None


def _as_array(tensor: torch.Tensor, is_summed: bool) -> NDArray[Any]:
    """`Tensor.numpy` would fix the storage's size for good, which keeps it from being recycled."""
    dtype, count = (
        (_SUMMED_AS[tensor.dtype], tensor.numel()) if is_summed else ("u1", tensor.nbytes)
    )
    if not count:
        return np.empty(0, dtype)
    layout = {"data": (tensor.data_ptr(), False), "shape": (count,), "typestr": f"={dtype}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _shared_memory(group: Any) -> SharedMemory | None:
    """None unless every rank of the group can map it."""
    rank, ranks, machine = group.rank(), group.size(), shared_memory.machine()
    descriptor = address = memory = None
    with contextlib.suppress(OSError, AttributeError):
        if machine and rank == 0:
            descriptor, address = shared_memory.create(ranks)
    machines, (address, *_) = zip(*_objects_of((machine, address), group))
    with contextlib.suppress(OSError):
        if address and set(machines) == {machine}:
            descriptor = shared_memory.opened(address) if descriptor is None else descriptor
            memory = SharedMemory(descriptor, rank, ranks, timeout_of(group).total_seconds())
    if all(_objects_of(memory is not None, group)):
        return memory
    if descriptor is not None:
        os.close(descriptor)
    return None


def _objects_of(own: object, group: Any) -> list[Any]:
    everyones: list[Any] = [None] * group.size()
    dist.all_gather_object(everyones, own, group)
    return everyones


class GroupLink:
    """The group's own back end, which works beside the program. Small buffers share a message."""

    def __init__(self, group: Any, device_type: str = "cpu") -> None:
        self._group, self._rank, self._ranks = group, group.rank(), group.size()
        self._is_nccl, self._is_open = device_type == "cuda", True
        _open.append(self)

    def close(self) -> None:
        """A back end would match this rank's next collective with one that it has skipped."""
        self._is_open = False

    def start(
        self, kind: str, buffers: _Tensors, results: _Tensors, shifts: Sequence[int] = ()
    ) -> Callable[[], None]:
        if not self._is_open:
            raise Disconnected(LEFT_UNFINISHED)
        flat = _flat if kind in _SUMS else as_bytes
        rows_sent = self._ranks if kind in (REDUCE_SCATTER, ALL_TO_ALL) else 1
        rows_received = self._ranks if kind in (ALL_GATHER, ALL_TO_ALL) else 1
        messages: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for k, (buffer, result) in enumerate(zip(buffers, results)):
            if buffer.numel():
                pair = flat(buffer).view(rows_sent, -1), flat(result).view(rows_received, -1)
                alone = k if buffer.nbytes >= costs.LONE_MESSAGE_BYTES else None
                key = shifts[k] if shifts else 0, pair[0].dtype, alone
                messages.setdefault(key, []).append(pair)
        with communicating():
            waits = [self._message(kind, key[0], *zip(*pairs)) for key, pairs in messages.items()]

        def wait() -> None:
            with communicating():
                while waits:
                    waits.pop(0)()

        return wait

    def _message(
        self, kind: str, shift: int, parts: _Tensors, targets: _Tensors
    ) -> Callable[[], None]:
        is_joined, settings = len(parts) > 1, {"group": self._group, "async_op": True}
        sent = torch.cat(list(parts), 1) if is_joined else parts[0]
        received = sent.new_empty(len(targets[0]), sent.shape[1]) if is_joined else targets[0]
        terms = None
        if kind == ALL_REDUCE:
            work = dist.all_reduce(received.copy_(sent), **settings)
        elif kind == ALL_GATHER:
            work = dist.all_gather(list(received.unbind()), sent[0], **settings)
        elif kind == HALO_EXCHANGE:
            rows_in, rows_out = (
                [int(rank == (self._rank + step) % self._ranks) for rank in range(self._ranks)]
                for step in (-shift, shift)
            )
            work = dist.all_to_all_single(received, sent, rows_in, rows_out, **settings)
        elif kind == ALL_TO_ALL:
            work = dist.all_to_all_single(received, sent, **settings)
        elif self._is_nccl:
            work = dist.reduce_scatter(received[0], list(sent.unbind()), **settings)
        else:  # Gloo's reduce-scatter is an all-reduce, which sends twice as much.
            work = dist.all_to_all_single(terms := torch.empty_like(sent), sent, **settings)

        def wait() -> None:
            work.wait()
            if terms is not None:
                torch.sum(terms, 0, keepdim=True, dtype=terms.dtype, out=received)
            if is_joined:
                for target, part in zip(targets, received.split([t.shape[1] for t in targets], 1)):
                    target.copy_(part)

        return wait


def _end_connections_on_silence(group: Any) -> None:
    """Turn on TCP keepalive between the group's ranks. Gloo does not, so it would notice a cut link
    only at its timeout. A rank that is merely slow is safe, since its kernel answers for it."""
    with contextlib.ExitStack() as stack:
        connections = list(_connections(stack))
        ends = set().union(*_objects_of({own for _, own, _ in connections}, group))
        for connection in (each for each, _, other in connections if other in ends):
            with contextlib.suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option, value in (
                    (socket.TCP_KEEPIDLE, SILENCE_SECONDS // 3),
                    (socket.TCP_KEEPINTVL, SILENCE_SECONDS // 6),
                    (socket.TCP_USER_TIMEOUT, SILENCE_SECONDS * 1000),
                ):
                    connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _connections(stack: contextlib.ExitStack) -> Iterator[tuple[socket.socket, Any, Any]]:
    """This process's TCP connections, each with the addresses of its two ends. Only on Linux."""
    folder = "/proc/self/fd"
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with contextlib.suppress(OSError):  # It may be closed by now, or not connected.
            if os.readlink(f"{folder}/{name}").startswith("socket:"):
                # SOCK_NONBLOCK only keeps Python's default timeout from changing the socket's mode.
                kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
                each = stack.enter_context(socket.socket(type=kind, fileno=os.dup(int(name))))
                if each.proto == socket.IPPROTO_TCP:
                    yield each, each.getsockname(), each.getpeername()
