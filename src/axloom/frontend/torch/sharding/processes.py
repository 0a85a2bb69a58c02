"""The processes of a mesh, and the collectives between them, on torch.distributed."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from axloom.errors import RankError, ShardingError
from axloom.frontend.torch.aten.layouts import TORCH_DTYPES
from axloom.ir.graph import Graph, HostCall
from axloom.ir.index import dense_strides, hint
from axloom.sharding.exchanges import Communication, Exchange
from axloom.sharding.mesh import Mesh, as_mesh
from axloom.sharding.placement import REPLICATED, Cut, Placement, Shard, is_possible, shape_of
from axloom.sharding.reshards import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER

Result = TypeVar("Result")

_TIMEOUT = datetime.timedelta(minutes=10)
FAILED, FINISHED = -1, -2
"""What a rank says in place of a plan's fingerprint, which is never negative."""


def require_world(mesh: Mesh) -> None:
    """Needs no communication."""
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


def device_mesh_for(mesh: Mesh) -> DeviceMesh:
    return _device_mesh(mesh, dist.group.WORLD)


@functools.cache
def _device_mesh(mesh: Mesh, world: object) -> DeviceMesh:
    return init_device_mesh("cpu", mesh.shape, mesh_dim_names=mesh.names)


@contextlib.contextmanager
def communicating() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise _Disconnected(f"another rank has died or stopped answering: {error}") from error


class _Disconnected(RankError):
    """Nothing more can be sent."""


def agree(fingerprint: int, checksum: int = 0, seed: int = 0) -> int:
    """Check that every rank is about to do the same, and return the first one's seed.

    Collectives that do not match would hang, or abort the process.
    """
    mine = torch.tensor([fingerprint, checksum, seed], dtype=torch.int64, device="cpu")
    everyone = mine.new_empty((dist.get_world_size(), 3))
    with communicating():
        dist.all_to_all_single(everyone, mine.repeat(len(everyone), 1))
    fingerprints, checksums, seeds = everyone.T.tolist()
    if fingerprint == FAILED:
        return 0
    if FAILED in fingerprints:
        raise RankError(f"rank {fingerprints.index(FAILED)} failed; its own error says why")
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
def telling_of_failure() -> Iterator[None]:
    """For code that the other ranks follow with `agree`."""
    try:
        yield
    except Exception:
        with contextlib.suppress(RankError):
            agree(FAILED)
        raise


def broadcast_from_first(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    with communicating():
        dist.broadcast(as_bytes(copy), src=0)
    return copy


class ProcessTransport:
    def __init__(self, mesh: DeviceMesh) -> None:
        self._groups = [mesh.get_group(dim) for dim in range(mesh.ndim)]
        self._done = self._seed = 0

    def run(
        self, program: Callable[[], Result], exchanges: Sequence[Exchange], seed: int
    ) -> Result:
        """A rank that fails halfway sends zeros to the end, and then all of them raise."""
        self._done, self._seed = 0, seed
        try:
            result = program()
        except _Disconnected:
            raise
        except Exception:
            with contextlib.suppress(RankError):
                for exchange in exchanges[self._done :]:
                    layouts = ((shape_of(t), TORCH_DTYPES[t.dtype]) for t in exchange.buffers)
                    self.exchange(exchange, [torch.zeros(s, dtype=dtype) for s, dtype in layouts])
                agree(FAILED)
            raise
        agree(FINISHED)
        return result

    def exchange(self, exchange: Exchange, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        group, pairs = self._groups[exchange.mesh_dim], zip(buffers, exchange.results)
        results = [buffer.new_empty(shape) for buffer, shape in pairs]
        self._done += 1
        with communicating():
            started = [_start(exchange.kind, *pair, group) for pair in zip(buffers, results)]
            for work in started:
                work.wait()
        return results

    def agreeing(self, call: HostCall) -> HostCall:
        def seeded(inputs: Sequence[Any], sizes: Any) -> Sequence[Any]:
            generator, self._seed = torch.default_generator, self._seed + 1
            state = generator.get_state()
            try:
                generator.manual_seed(self._seed)
                return call(inputs, sizes)
            finally:
                generator.set_state(state)

        return seeded


def exchanges_in(graph: Graph) -> list[Exchange]:
    calls = (node.call for node in graph.externals)
    return [call.exchange for call in calls if isinstance(call, Communication)]


def _start(kind: str, buffer: torch.Tensor, result: torch.Tensor, group: Any) -> Any:
    settings = {"group": group, "async_op": True}
    if kind == ALL_REDUCE:
        return dist.all_reduce(result.copy_(buffer), **settings)
    if kind == REDUCE_SCATTER:
        return dist.reduce_scatter(result, list(buffer.unbind()), **settings)
    if kind == ALL_GATHER:
        rows = as_bytes(result).view(len(result), result[0].nbytes)
        return dist.all_gather(list(rows.unbind()), as_bytes(buffer), **settings)
    return dist.all_to_all_single(as_bytes(result), as_bytes(buffer), **settings)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Back ends differ in the dtypes that they can move."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


# Checksums of the tensors that every rank should have alike.
def checksum(tensors: Sequence[torch.Tensor | None]) -> int:
    """Of which are there, and of every element of those that are no DTensors."""
    total = zlib.crc32(bytes(tensor is None for tensor in tensors))
    for tensor in tensors:
        if tensor is not None and not isinstance(tensor, DTensor):
            dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
            total = zlib.crc32(as_bytes(dense).numpy().data, total)
    return total


class BufferChecksum:
    """A buffer may be large, and seldom changes, so it is read again only when it has."""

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


# Between axloom's placements and PyTorch's DTensors.
def placement_of(tensor: DTensor, name: str, mesh: Mesh) -> Placement:
    theirs = tensor.device_mesh
    if not theirs.mesh_dim_names or as_mesh(theirs) != mesh:
        raise ShardingError(f"{name} is a DTensor on {theirs}, but a plan has one mesh: {mesh}")
    roles = [
        Shard(each.dim, Cut.chunks(tensor.shape[each.dim], devices))
        if type(each) is distributed.Shard and devices > 1 and tensor.shape[each.dim]
        else REPLICATED
        for each, devices in zip(tensor.placements, mesh.shape)
    ]
    is_plain = all(type(p) in (distributed.Shard, distributed.Replicate) for p in tensor.placements)
    if not is_plain or not is_possible(roles):
        raise ShardingError(
            f"{name} is a DTensor placed as {tensor.placements}.\nRedistribute it to Replicate and "
            "Shard, with at most one mesh dim on an axis."
        )
    return tuple(roles)


def torch_placements(placement: Placement) -> tuple[distributed.Placement, ...]:
    return tuple(
        distributed.Shard(role.axis) if isinstance(role, Shard) else distributed.Replicate()
        for role in placement
    )


def as_dtensor(
    part: torch.Tensor, shape: Sequence[int], placement: Placement, mesh: DeviceMesh
) -> DTensor:
    strides, placements = tuple(map(hint, dense_strides(shape))), torch_placements(placement)
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)
