"""Repairs to PyTorch's DTensor code. They act only on a sharded model's tensors and mesh."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from typing import Any

import torch
from torch.distributed import _state_dict_utils
from torch.distributed import tensor as distributed
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from axloom.frontend.torch.sharding import eager
from axloom.frontend.torch.sharding.dtensors import placed_like, placement_of, require_same_shape
from axloom.frontend.torch.sharding.segmented import SegmentedDTensor, SegmentShard
from axloom.sharding.mesh import as_mesh

_DATA: Any = vars(torch._C.TensorBase)["data"]
_meshes: set[DeviceMesh] = set()
_models: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


def keep_writes(model: torch.nn.Module, mesh: DeviceMesh) -> None:
    """PyTorch drops these writes without an error:

    weight.data = weight.data.clamp(-1, 1)   # It keeps the old local part.
    weight.data[0].zero_()                   # An index along a cut axis gives a copy.
    """
    _meshes.add(mesh)
    _models.add(model)
    kind: Any = DTensor
    kind.data = property(_DATA.__get__, _set_data)
    kind.__getitem__, kind.__setitem__ = _get_item, _set_item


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


def _get_item(tensor: DTensor, index: Any) -> Any:
    result = torch.Tensor.__getitem__(tensor, index)
    if type(result) is not DTensor or not result._is_view() or _memory(result) == _memory(tensor):
        return result
    if not _may_write_to_state(tensor) or any(each.is_partial() for each in tensor.placements):
        return result
    mesh = tensor.device_mesh  # That was a copy, but this class's views write through.
    placement = placement_of(tensor, "a parameter", as_mesh(mesh))
    return SegmentedDTensor.of(tensor._local_tensor.detach(), tensor.shape, placement, mesh)[index]


def _set_item(tensor: DTensor, index: Any, value: Any) -> None:
    with eager.gathering() if _may_write_to_state(tensor) else contextlib.nullcontext():
        torch.Tensor.__setitem__(tensor, index, value)


def _may_write_to_state(tensor: DTensor) -> bool:
    """Whether it is a sharded model's parameter, gradient or buffer, or a view of one."""
    if torch.compiler.is_compiling() or (tensor.requires_grad and torch.is_grad_enabled()):
        return False
    state = (each for model in _models for each in (*model.parameters(), *model.buffers()))
    held = (each for own in state for each in (own, own.grad) if isinstance(each, DTensor))
    return _memory(tensor) in map(_memory, held)


def _memory(tensor: DTensor) -> object:
    return tensor._local_tensor.untyped_storage()._cdata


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
