"""The processes of a mesh, and the collectives between them, on torch.distributed."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from axloom.errors import RankError, ShardingError
from axloom.frontend.torch.aten.layouts import TORCH_DTYPES
from axloom.ir.graph import HostFunction
from axloom.ir.index import hint
from axloom.sharding.exchanges import TRANSPORT, Exchange
from axloom.sharding.mesh import Coordinates, Mesh
from axloom.sharding.placement import ALL_GATHER, ALL_REDUCE, HALO_EXCHANGE, REDUCE_SCATTER

_TIMEOUT = datetime.timedelta(minutes=10)
_FAILED, _FINISHED = -1, -2
"""A rank sends these in place of a plan's fingerprint, which is never negative."""


def require_usable(mesh: Mesh, given: DeviceMesh | None) -> None:
    """Check the mesh, and the user's DeviceMesh if there is one, without any communication."""
    if given and given.device_type != "cpu":
        raise ShardingError(f"the mesh is of {given.device_type} devices; only cpu is built")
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


def join_world() -> None:
    if dist.is_initialized():
        return
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    else:
        dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)


@functools.cache
def device_mesh_for(mesh: Mesh, world: object) -> DeviceMesh:
    """`world` is the default process group. A new one needs a new DeviceMesh."""
    return init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.names)


def coordinates_in(mesh: DeviceMesh) -> Coordinates:
    return tuple(mesh.get_coordinate() or ())


@contextlib.contextmanager
def _communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _Disconnected(f"another rank has died or stopped answering: {error}") from error


class _Disconnected(RankError):
    """The process group is broken, so this rank cannot report its failure to the others."""


def agree(fingerprint: int, checksum: int = 0, seed: int = 0) -> int:
    """Check that every rank is about to do the same, and return the first rank's seed.

    Collectives that do not match would hang, or abort the process.
    """
    mine = torch.tensor([fingerprint, checksum, seed], dtype=torch.int64, device="cpu")
    everyone = mine.new_empty((dist.get_world_size(), 3))
    with _communicating():
        dist.all_to_all_single(everyone, mine.repeat(len(everyone), 1))
    fingerprints, checksums, seeds = everyone.T.tolist()
    if fingerprint == _FAILED:
        return 0
    if _FAILED in fingerprints:
        raise RankError(f"rank {fingerprints.index(_FAILED)} failed; its own error says why")
    for rank, (theirs, their_checksum) in enumerate(zip(fingerprints, checksums)):
        pair = f"ranks {dist.get_rank()} and {rank}"
        if theirs != fingerprint:
            raise RankError(
                f"{pair} disagree on the plan. Every rank must make the same calls, with the same "
                "model, mesh, shardings, shapes and gradient mode."
            )
        if their_checksum != checksum:
            raise RankError(
                f"{pair} have different values in a tensor that is no DTensor: an argument, a "
                "buffer, a module's plain attribute, or a result's gradient. Every rank must have "
                "the same whole tensor, so give each the same seed for a random one. To pass only "
                "a rank's own part, wrap that with DTensor.from_local."
            )
    return int(seeds[0])


@contextlib.contextmanager
def reporting_failure() -> Iterator[None]:
    """For code that is followed by `agree`. If it raises, the other ranks' `agree` raises too."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RankError):
            agree(_FAILED)
        raise


def broadcast_from_first(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    with _communicating():
        dist.broadcast(as_bytes(copy), src=0)
    return copy


class ProcessTransport:
    """The `Transport` for one run of a program that makes `exchanges`, in that order.

    Their shapes are at the run's sizes: see `Exchange.at`.
    """

    def __init__(self, groups: Sequence[Any], exchanges: Sequence[Exchange], seed: int) -> None:
        self._groups, self._exchanges, self._seed, self._done = groups, exchanges, seed, 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A rank that fails sends zeros in its remaining collectives, and then all ranks raise."""
        token = TRANSPORT.set(self)
        try:
            yield
        except _Disconnected:
            raise
        except Exception:
            with contextlib.suppress(RankError):
                for each in self._exchanges[self._done :]:
                    shapes = (tuple(map(hint, shape)) for shape in each.shapes)
                    layouts = zip(shapes, map(TORCH_DTYPES.__getitem__, each.dtypes))
                    self.exchange(each, [torch.zeros(shape, dtype=d) for shape, d in layouts])
                agree(_FAILED)
            raise
        finally:
            TRANSPORT.reset(token)
        agree(_FINISHED)

    def exchange(self, exchange: Exchange, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        group = self._groups[exchange.mesh_dim]
        shapes = (tuple(map(hint, shape)) for shape in exchange.result_shapes)
        results = [buffer.new_empty(shape) for buffer, shape in zip(buffers, shapes)]
        each = zip(buffers, results, exchange.shifts or [0] * len(buffers))
        self._done += 1
        with _communicating():
            for work in [_start(exchange.kind, *parts, group) for parts in each]:
                work.wait()
        return results

    def call_alike(self, call: HostFunction, inputs: Sequence[Any], sizes: Any) -> Sequence[Any]:
        """Every rank makes the call, from the same state of the random generator."""
        self._seed += 1
        state = torch.default_generator.get_state()
        try:
            torch.default_generator.manual_seed(self._seed)
            return call(inputs, sizes)
        finally:
            torch.default_generator.set_state(state)


def _start(kind: str, buffer: torch.Tensor, result: torch.Tensor, shift: int, group: Any) -> Any:
    settings = {"group": group, "async_op": True}
    if kind == ALL_REDUCE:
        return dist.all_reduce(result.copy_(buffer), **settings)
    if kind == REDUCE_SCATTER:
        return dist.reduce_scatter(result, list(buffer.unbind()), **settings)
    if kind == ALL_GATHER:
        rows = as_bytes(result).view(len(result), result[0].nbytes)
        return dist.all_gather(list(rows.unbind()), as_bytes(buffer), **settings)
    if kind == HALO_EXCHANGE:
        received, sent = [0] * group.size(), [0] * group.size()
        received[(group.rank() - shift) % group.size()] = buffer.nbytes
        sent[(group.rank() + shift) % group.size()] = buffer.nbytes
        return dist.all_to_all_single(
            as_bytes(result), as_bytes(buffer), received, sent, **settings
        )
    return dist.all_to_all_single(as_bytes(result), as_bytes(buffer), **settings)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's memory. Back ends differ in the dtypes they can move, but all move bytes."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def checksum(tensors: Sequence[torch.Tensor | None]) -> int:
    """Covers which of `tensors` are None, and every element of those that are not DTensors."""
    total = zlib.crc32(bytes(tensor is None for tensor in tensors))
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, DTensor):
            dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
            total = zlib.crc32(as_bytes(dense).numpy().data, total)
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
