"""Between axloom's placements and PyTorch's DTensors."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence

import torch
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding import processes, segmented
from axloom.frontend.torch.sharding.segmented import SegmentedDTensor
from axloom.ir.index import dense_strides, hint
from axloom.sharding.cuts import Cut
from axloom.sharding.mesh import Mesh, as_mesh
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_cut(tensor: DTensor) -> bool:
    sizes = tensor.device_mesh.shape
    return any(size > 1 and not each.is_replicate() for each, size in zip(tensor.placements, sizes))


def whole_of(tensor: DTensor) -> torch.Tensor:
    """`full_tensor`, which raises RankError if another rank is about to do something else."""
    if not is_cut(tensor):
        return tensor.to_local()
    processes.agree(zlib.crc32(repr((tensor.shape, tensor.dtype, tensor.placements)).encode()))
    return tensor.full_tensor()


def placed_like(whole: torch.Tensor, other: DTensor) -> torch.Tensor:
    """Each rank keeps its part of `whole`, with no communication."""
    given = DTensor.from_local(whole.to(other.device), other.device_mesh)
    return torch.empty_like(other, dtype=whole.dtype).copy_(given)


def require_same_shape(tensor: DTensor, value: torch.Tensor) -> None:
    if value.shape != tensor.shape:
        raise ShardingError(
            f"a sharded tensor of {tuple(tensor.shape)} is given data of {tuple(value.shape)}.\n"
            "Resize the model before `parallelize`."
        )


def storable(placement: Placement, shape: Sequence[int], mesh: DeviceMesh) -> Placement:
    """`placement`, or chunks in place of its segments if this PyTorch cannot hold those."""
    if _is_in_chunks(placement, shape, mesh) or segmented.is_dispatched(mesh):
        return placement
    chunked = _in_chunks(placement, shape, mesh)
    return chunked if chunked.is_possible else Placement([REPLICATED] * mesh.ndim)


def _in_chunks(placement: Placement, shape: Sequence[int], mesh: DeviceMesh) -> Placement:
    return Placement(
        Shard(role.axis, Cut.chunks(shape[role.axis], devices)) if isinstance(role, Shard) else role
        for role, devices in zip(placement, mesh.shape)
    )


def _is_in_chunks(placement: Placement, shape: Sequence[int], mesh: DeviceMesh) -> bool:
    return placement == _in_chunks(placement, shape, mesh)


def placement_of(tensor: DTensor, name: str, mesh: Mesh) -> Placement:
    theirs = tensor.device_mesh
    if not theirs.mesh_dim_names or as_mesh(theirs) != mesh:
        raise ShardingError(f"{name} is a DTensor on {theirs}, but a plan has one mesh: {mesh}")
    if isinstance(tensor, SegmentedDTensor) and PARTIAL not in tensor.placement:
        return tensor.placement
    placement = Placement(
        Shard(each.dim, Cut.chunks(tensor.shape[each.dim], devices))
        if type(each) is distributed.Shard and devices > 1 and tensor.shape[each.dim]
        else REPLICATED
        for each, devices in zip(tensor.placements, mesh.shape)
    )
    is_plain = all(type(p) in (distributed.Shard, distributed.Replicate) for p in tensor.placements)
    if not is_plain or not placement.is_possible:
        raise ShardingError(
            f"{name} is a DTensor placed as {tensor.placements}.\nRedistribute it to Replicate and "
            "Shard, with at most one mesh dim on an axis."
        )
    return placement


def torch_placements(placement: Placement) -> tuple[distributed.Placement, ...]:
    return tuple(
        distributed.Shard(role.axis)
        if isinstance(role, Shard)
        else distributed.Partial()
        if role is PARTIAL
        else distributed.Replicate()
        for role in placement
    )


def as_dtensor(
    part: torch.Tensor, shape: Sequence[int], placement: Placement, mesh: DeviceMesh
) -> DTensor:
    """Autograd does not follow it back to `part`."""
    if (spec := _spec(tuple(shape), part.dtype, placement, mesh, id(mesh))) is None:
        return SegmentedDTensor.of(part, shape, placement, mesh)
    return DTensor(part.detach().to(mesh.device_type), spec, requires_grad=False)


@functools.lru_cache(maxsize=1024)
def _spec(
    shape: tuple[int, ...], dtype: torch.dtype, placement: Placement, mesh: DeviceMesh, _: int
) -> DTensorSpec | None:
    """Making one costs more than a small gradient does. The last argument is the mesh's id, since
    meshes of two worlds can be equal."""
    if not _is_in_chunks(placement, shape, mesh):
        return None
    meta = TensorMeta(torch.Size(shape), tuple(map(hint, dense_strides(shape))), dtype)
    return DTensorSpec(mesh, torch_placements(placement), tensor_meta=meta)
