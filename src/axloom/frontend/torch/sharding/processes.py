"""The processes of a mesh, and the collectives between them, on torch.distributed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.constants import default_pg_nccl_timeout, default_pg_timeout
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor

from axloom.errors import RankError, ShardingError
from axloom.frontend.torch.cuda_host import host_on
from axloom.frontend.torch.host import TorchHost
from axloom.frontend.torch.sharding.links import (
    TIMEOUT,
    Link,
    as_bytes,
    communicating,
    link_of,
    timeout_of,
)
from axloom.frontend.torch.sharding.turns import turn
from axloom.ir.dtype import DType
from axloom.ir.graph import HostFunction
from axloom.ir.index import dense_strides, hint
from axloom.runtime.host import span
from axloom.sharding.exchanges import DISAGREEMENT, TRANSPORT, Disconnected, Exchange
from axloom.sharding.mesh import Coordinates, Mesh
from axloom.sharding.placement import ALL_GATHER

_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}
_FAILED, _FINISHED = -1, -2
"""A rank sends these in place of a plan's fingerprint, which is never negative."""
exchanges = 0
"""How often the ranks have called `gathered`. It is a clock that they all share."""


def require_usable(mesh: Mesh, given: DeviceMesh | None) -> None:
    """Check the mesh, and the user's DeviceMesh if there is one, without any communication."""
    if given and given.device_type not in _BACKENDS:
        raise ShardingError(f"the mesh is of {given.device_type} devices, not of cpu or cuda")
    # A process group sorts its ranks, so shards would be gathered in another order than the mesh's.
    if given and any((given.mesh.diff(dim=dim) < 0).any() for dim in range(given.ndim)):
        raise ShardingError(
            f"the ranks of the DeviceMesh must rise along each dim, but are {given.mesh.tolist()}"
        )
    world = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))
    if world != mesh.size:
        raise ShardingError(
            f"{mesh} has {mesh.size} devices, but the world has {world} "
            f"process{'es' * (world != 1)}.\nStart the script with "
            f"`torchrun --nproc-per-node {mesh.size}`, or change the mesh."
        )


def join_world(tensors: Iterable[torch.Tensor], given: DeviceMesh | None) -> str:
    """Start the default process group if there is none, and give the type of the mesh's devices."""
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    if gpu:
        torch.cuda.set_device(gpu)
    device_type = given.device_type if given else "cuda" if gpu else "cpu"
    if not dist.is_initialized():
        alone: dict[str, Any] = {"store": HashStore(), "rank": 0, "world_size": 1}
        settings = {} if "WORLD_SIZE" in os.environ else alone
        dist.init_process_group(_BACKENDS[device_type], timeout=TIMEOUT, **settings)
    return device_type


@functools.cache
def device_mesh_for(mesh: Mesh, world: object, device_type: str = "cpu") -> DeviceMesh:
    """`world` is the default process group. A new one needs a new DeviceMesh."""
    made = init_device_mesh(device_type, mesh.shape, mesh_dim_names=mesh.names)
    links_along(made)
    return made


def host_of(mesh: DeviceMesh) -> TorchHost:
    is_gpu = mesh.device_type == "cuda"
    return host_on(torch.device("cuda", torch.cuda.current_device())) if is_gpu else TorchHost()


@functools.cache
def _on_cpus(world: Any) -> Any:
    """A group of every rank for tensors on the CPU, which NCCL does not take."""
    if torch.device("cpu") in world._device_types:
        return world
    return dist.new_group(backend="gloo", timeout=timeout_of(world))


def links_along(mesh: DeviceMesh) -> list[Link]:
    """A link for each mesh dim. The first call for a mesh is a collective."""
    return [_link(mesh.get_group(dim), mesh.device_type) for dim in range(mesh.ndim)]


@functools.cache
def _link(group: Any, device_type: str) -> Link:
    # PyTorch gives a mesh dim's group its own default timeout, whatever the world's is.
    if timeout_of(group) in (default_pg_timeout, default_pg_nccl_timeout):
        _set_pg_timeout(timeout_of(dist.group.WORLD), group)
    return link_of(group, device_type)


def coordinates_in(mesh: DeviceMesh) -> Coordinates:
    return tuple(mesh.get_coordinate() or ())


def gathered(numbers: Sequence[int]) -> list[list[int]]:
    """Each rank's `numbers`. Every rank must give equally many."""
    global exchanges
    exchanges += 1
    if dist.get_world_size() == 1:
        return [list(numbers)]
    own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
    everyones = own.new_empty((dist.get_world_size(), len(numbers)))
    with turn:
        link_of(_on_cpus(dist.group.WORLD), "cpu").start(ALL_GATHER, [own], [everyones])()
    return everyones.tolist()


def agree(fingerprint: int, checksum: int = 0, seed: int = 0) -> int:
    """Check that every rank is about to do the same, and return the first rank's seed."""
    return polled(fingerprint, checksum, seed)[0]


def polled(fingerprint: int, checksum: int, number: int) -> Sequence[int]:
    """Each rank's `number`, once all are known to have the same `fingerprint` and `checksum`.

    Collectives that do not match would hang, or abort the process.
    """
    fingerprints, checksums, numbers = zip(*gathered([fingerprint, checksum, number]))
    if fingerprint == _FAILED:
        return numbers
    if _FAILED in fingerprints:
        raise RankError(f"rank {fingerprints.index(_FAILED)} failed; its own error says why")
    for rank, (theirs, their_checksum) in enumerate(zip(fingerprints, checksums)):
        pair = f"ranks {dist.get_rank()} and {rank}"
        if theirs != fingerprint:
            raise RankError(f"{pair} disagree on the plan. {DISAGREEMENT}")
        if their_checksum != checksum:
            raise RankError(
                f"{pair} have different values in a tensor that is no DTensor: an argument, a "
                "buffer, a module's plain attribute, or a result's gradient. Every rank must have "
                "the same whole tensor, so give each the same seed for a random one. To pass only "
                "a rank's own part, wrap that with DTensor.from_local."
            )
    return numbers


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    """For code that is followed by `agree`. If it raises, the other ranks' `agree` raises too."""
    try:
        with turn.stoppable():
            yield
    except (Exception, KeyboardInterrupt):
        with contextlib.suppress(RankError):
            agree(_FAILED)
        raise


def broadcast_from_first(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    with communicating():
        dist.broadcast(as_bytes(copy), 0, _on_cpus(dist.group.WORLD) if copy.is_cpu else None)
    return copy


class ProcessTransport:
    """The `Transport` for one run of a program that makes `exchanges`, in that order.

    Their shapes are at the run's sizes: see `Exchange.at`.
    """

    def __init__(
        self, links: Sequence[Link], host: TorchHost, exchanges: Iterable[Exchange], seed: int
    ) -> None:
        self._links, self._host, self._exchanges, self._seed = links, host, exchanges, seed
        self._started = 0
        self._unfinished: dict[Callable[[], None], None] = {}

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A rank that fails sends zeros in its remaining collectives, and then all ranks raise."""
        token = TRANSPORT.set(self)
        try:
            yield
        except Disconnected:
            raise
        except (Exception, KeyboardInterrupt):
            with contextlib.suppress(RankError):
                for wait in self._unfinished:
                    wait()
                for each in itertools.islice(self._exchanges, self._started, None):
                    self._start(each, [t.zero_() for t in self._new(each.shapes, each.dtypes)])()
                agree(_FAILED)
            raise
        finally:
            TRANSPORT.reset(token)
        agree(_FINISHED)

    def start(
        self, exchange: Exchange, buffers: Sequence[torch.Tensor]
    ) -> Callable[[], list[torch.Tensor]]:
        turn.stop_if_asked()
        return self._start(exchange, buffers)

    def _start(
        self, exchange: Exchange, buffers: Sequence[torch.Tensor]
    ) -> Callable[[], list[torch.Tensor]]:
        if exchange.is_ragged:
            exchange, buffers = self._at_one_size(exchange, buffers[0])
        results = self._new(exchange.result_shapes, exchange.dtypes)
        wait = self._links[exchange.mesh_dim].start(
            exchange.kind, buffers, results, exchange.shifts
        )
        self._started += 1
        self._unfinished[wait] = None

        def finished() -> list[torch.Tensor]:
            del self._unfinished[wait]
            wait()
            return results

        return finished

    def _at_one_size(
        self, exchange: Exchange, buffer: torch.Tensor
    ) -> tuple[Exchange, list[torch.Tensor]]:
        """Pad a ragged buffer to the longest. They differ only after some rank has failed."""
        own, lengths = torch.tensor([buffer.shape[1]]), torch.empty(len(buffer), dtype=torch.int64)
        self._links[exchange.mesh_dim].start(ALL_GATHER, [own], [lengths])()
        if missing := int(lengths.max() - own):
            filler = buffer.new_zeros((len(buffer), missing, *buffer.shape[2:]))
            buffer = torch.cat([buffer, filler], 1)
        shapes = (tuple(buffer.shape),)
        return replace(exchange, shapes=shapes, result_shapes=shapes), [buffer]

    def _new(self, shapes: Sequence[Any], dtypes: Sequence[DType]) -> list[torch.Tensor]:
        allocator = self._host.allocator
        return [allocator(s, _row_major(s), dtype)() for s, dtype in zip(shapes, dtypes)]

    def call_alike(self, call: HostFunction, inputs: Sequence[Any], sizes: Any) -> Sequence[Any]:
        """Every rank makes the call, from the same state of the random generator."""
        self._seed += 1
        state = torch.default_generator.get_state()
        try:
            torch.default_generator.manual_seed(self._seed)
            if (device := self._host.torch_device).type == "cpu":
                return call(inputs, sizes)
            # The graph was traced for the CPU.
            return moved(call(moved(inputs, torch.device("cpu")), sizes), device)
        finally:
            torch.default_generator.set_state(state)


def moved(values: Iterable[Any], device: torch.device) -> list[Any]:
    """Native code relies on the strides, which `Tensor.to` keeps only for a dense tensor."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        memory = tensor.as_strided([span(tuple(tensor.shape), tensor.stride())], [1])
        return memory.to(device).as_strided(tensor.shape, tensor.stride())

    return [copy(v) if isinstance(v, torch.Tensor) and v.device != device else v for v in values]


@functools.lru_cache(maxsize=1024)
def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(hint, dense_strides(shape)))


def checksum(tensors: Sequence[torch.Tensor | None]) -> int:
    """Covers which of `tensors` are None, and every element of those that are not DTensors."""
    total = zlib.crc32(bytes(tensor is None for tensor in tensors))
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, DTensor):
            dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
            total = zlib.crc32(as_bytes(dense).cpu().numpy().data, total)
    return total


class BufferChecksum:
    """A buffer may be large and seldom changes, so it is read again only after a change."""

    def __init__(self) -> None:
        self._known: tuple[weakref.ref[torch.UntypedStorage], int, int] | None = None
        self._checksum = 0

    def of(self, tensor: torch.Tensor) -> int:
        if tensor.is_inference():  # It has no version.
            return checksum([tensor])
        now = weakref.ref(tensor.untyped_storage()), tensor.data_ptr(), tensor._version
        if now != self._known:
            self._known, self._checksum = now, checksum([tensor])
        return self._checksum
