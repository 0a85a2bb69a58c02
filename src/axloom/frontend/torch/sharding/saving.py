"""Between a sharded model's state and files that hold whole tensors."""

from __future__ import annotations

import contextlib
import datetime
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from axloom.errors import RankError, ShardingError
from axloom.frontend.torch.sharding import eager, processes
from axloom.frontend.torch.sharding.copies import require_alike
from axloom.frontend.torch.sharding.dtensors import is_cut, placed_like, whole_of
from axloom.frontend.torch.sharding.segmented import SegmentShard

_PATIENCE = datetime.timedelta(minutes=1)
"""How long the first rank waits for the others to start saving."""
_whole_saves = Counter[int]()
"""How many there have been since each exchange between all ranks. The first rank may save alone,
so a plain count would let the others take an earlier save for theirs."""


def accept_whole_tensors(model: torch.nn.Module) -> None:
    """Let `load_state_dict` take plain tensors. As in `parallelize`, the first rank's count."""
    for module in model.modules():
        if _own_dtensors(module):
            module._register_load_state_dict_pre_hook(_cut_given_tensors, with_module=True)


def _own_dtensors(module: torch.nn.Module) -> dict[str, DTensor]:
    state = module._parameters | module._buffers
    return {name: tensor for name, tensor in state.items() if isinstance(tensor, DTensor)}


@torch.no_grad()
@eager.suspended()
def _cut_given_tensors(
    module: torch.nn.Module, given: dict[str, Any], prefix: str, *_: Any
) -> None:
    for name, own in _own_dtensors(module).items():
        value = given.get(key := prefix + name)
        if isinstance(value, DTensor) and value._local_tensor.shape == value.shape:
            # Code that knows only PyTorch's placements, as PEFT's does, leaves segments uncut.
            value = value._local_tensor if SegmentShard in map(type, value.placements) else value
        if isinstance(value, DTensor):
            if is_cut(value) and _place(value) != _place(own):
                raise ShardingError(
                    f"{key} is another rank's shard, as when one rank saves its state_dict and all "
                    "load it.\nUse torch.distributed.checkpoint, or save each full_tensor()."
                )
        elif torch.is_tensor(value) and value.shape == own.shape and not value.is_meta:
            require_alike(f"loading {key} of {value.dtype}")
            given[key] = placed_like(processes.broadcast_from_first(value), own)


def _place(tensor: DTensor) -> object:
    return processes.coordinates_in(tensor.device_mesh)


@torch.no_grad()
def save_on_first_rank(state: Any, write: Callable[[Any], object]) -> None:
    """The first rank calls `write` with whole tensors in place of the DTensors in `state`.

    The others return once it has. They need not call this if nothing in `state` is cut.
    """
    is_first, store = dist.get_rank() == 0, dist.distributed_c10d._get_default_store()
    wholes: dict[Hashable, torch.Tensor | None] = {}

    def gathered(tensor: DTensor) -> torch.Tensor | None:
        part = tensor._local_tensor  # Tied weights stay one tensor.
        key = part.untyped_storage()._cdata, part.storage_offset(), tensor.shape, tensor.stride()
        if key not in wholes:
            whole = whole_of(tensor).contiguous()
            wholes[key] = whole if is_first else None
        return wholes[key]

    if any(isinstance(leaf, DTensor) and is_cut(leaf) for leaf in tree_leaves(state)):
        _meet(store)
        state = tree_map_only(DTensor, gathered, state)
        with processes.reporting_failure():
            if is_first:
                write(state)
        require_alike("the end of a save")
        return
    _whole_saves[now := processes.exchanges] += 1
    key, outcome = f"axloom/save {now} {_whole_saves[now]}", "failed"
    if not is_first:
        with contextlib.suppress(dist.DistNetworkError):  # The first rank has finished and left.
            if store.get(key) != b"saved":
                raise RankError("rank 0 failed; its own error says why")
        return
    try:
        write(tree_map_only(DTensor, gathered, state))
        outcome = "saved"
    finally:
        store.set(key, outcome)


def _meet(store: Any) -> None:
    """Scripts often save on the first rank alone. A collective would then wait for the others
    until the group timed out, or would meet the barrier at which they wait."""
    keys = [f"axloom/rank {rank} is saving" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], "")
    if dist.get_rank():
        return
    try:
        store.wait(keys, _PATIENCE)
    except RuntimeError as error:
        raise RankError(
            "only rank 0 has started to save the model, but each rank holds a part of it.\nMake "
            "the call on every rank. Only rank 0 writes."
        ) from error
    for key in keys:
        store.delete_key(key)
