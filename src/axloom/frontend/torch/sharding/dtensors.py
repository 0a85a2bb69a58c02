"""Between axloom's placements and PyTorch's DTensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from axloom.errors import ShardingError
from axloom.ir.index import dense_strides, hint
from axloom.sharding.cuts import Cut
from axloom.sharding.mesh import Mesh, as_mesh
from axloom.sharding.placement import PARTIAL, REPLICATED, Placement, Shard


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def placement_of(tensor: DTensor, name: str, mesh: Mesh) -> Placement:
    theirs = tensor.device_mesh
    if not theirs.mesh_dim_names or as_mesh(theirs) != mesh:
        raise ShardingError(f"{name} is a DTensor on {theirs}, but a plan has one mesh: {mesh}")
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
    strides, placements = tuple(map(hint, dense_strides(shape))), torch_placements(placement)
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)
