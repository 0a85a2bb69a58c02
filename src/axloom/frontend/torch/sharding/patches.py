"""Repairs to PyTorch's DTensor code. They act only on the tensors of a sharded model's mesh."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.distributed import _state_dict_utils
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding.dtensors import placed_like
from axloom.frontend.torch.sharding.segmented import SegmentedDTensor, SegmentShard

_DATA: Any = vars(torch._C.TensorBase)["data"]
_meshes: set[DeviceMesh] = set()


def accept_new_data(mesh: DeviceMesh) -> None:
    """PyTorch ignores `weight.data = weight.data.clamp(-1, 1)`, as it keeps the old local part."""
    _meshes.add(mesh)
    DTensor.data = property(_DATA.__get__, _set_data)  # type: ignore[assignment]


def _set_data(tensor: DTensor, value: Any) -> None:
    if not isinstance(value, DTensor) or tensor.device_mesh not in _meshes:
        _DATA.__set__(tensor, value)
        return
    require_same_shape(tensor, value)
    with torch.no_grad(), torch._C.DisableTorchFunction():
        if value.placements != tensor.placements or value.stride() != tensor.stride():
            value = torch.empty_like(tensor, dtype=value.dtype).copy_(value)
    _DATA.__set__(tensor, value)
    tensor._local_tensor, tensor._spec = value._local_tensor.detach(), value._spec


def require_same_shape(tensor: DTensor, value: torch.Tensor) -> None:
    if value.shape != tensor.shape:
        raise ShardingError(
            f"a sharded tensor of {tuple(tensor.shape)} is given data of {tuple(value.shape)}.\n"
            "Resize the model before `parallelize`."
        )


@functools.cache
def accept_segments() -> None:
    """These functions know only PyTorch's placements, and have no hook for another."""
    redistribute = DTensor.redistribute
    distribute, from_first = distributed.distribute_tensor, _state_dict_utils._distribute_tensors

    @functools.wraps(distribute)
    def distribute_tensor(
        tensor: torch.Tensor, device_mesh: Any = None, placements: Any = None, **settings: Any
    ) -> Any:
        if isinstance(tensor, DTensor) or SegmentShard not in map(type, placements or ()):
            return distribute(tensor, device_mesh, placements, **settings)
        whole = distribute(tensor.detach().clone(), device_mesh, **settings)
        return SegmentedDTensor.cut_from(whole, placements).requires_grad_(tensor.requires_grad)

    @functools.wraps(redistribute)
    def redistributed(
        tensor: DTensor, device_mesh: Any = None, placements: Any = None, **settings: Any
    ) -> Any:
        if SegmentShard not in map(type, placements or ()):
            return redistribute(tensor, device_mesh, placements, **settings)
        whole = redistribute(tensor, device_mesh, [Replicate()] * len(placements), **settings)
        return SegmentedDTensor.cut_from(whole, placements)

    def _distribute_tensors(state: dict[str, Any], keys: list[str], *args: Any) -> None:
        for key in keys:
            if isinstance(pair := state.get(key), tuple) and type(pair[0]) is SegmentedDTensor:
                state[key] = placed_like(pair[1], pair[0])
        from_first(state, keys, *args)

    DTensor.redistribute = redistributed  # type: ignore[assignment]
    _state_dict_utils._distribute_tensors = _distribute_tensors  # type: ignore[assignment]
    for module in list(sys.modules.values()):  # Most have imported it by name.
        if (names := getattr(module, "__dict__", {})).get("distribute_tensor") is distribute:
            names["distribute_tensor"] = distribute_tensor
