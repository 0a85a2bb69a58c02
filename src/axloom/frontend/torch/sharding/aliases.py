"""Code may reach a parameter or a buffer by another way than its module, as through a list."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding.holders import current
from axloom.frontend.torch.sharding.snapshot import Snapshot


class StateAliases(TorchFunctionMode):
    """Gives each operation the traced tensor in place of the real one."""

    def __init__(
        self, state: Sequence[torch.Tensor], traced: Sequence[torch.Tensor], snapshot: Snapshot
    ) -> None:
        self._positions = {id(tensor): position for position, tensor in enumerate(state)}
        self._traced, self._snapshot = traced, snapshot

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._snapshot.tensors:
            args, kwargs = tree_map_only(torch.Tensor, self._replaced, (args, kwargs))
        return func(*args, **kwargs)

    def _replaced(self, tensor: torch.Tensor) -> torch.Tensor:
        real = current(tensor)
        if (position := self._positions.get(id(real))) is None:
            if isinstance(real, DTensor):
                raise ShardingError(
                    "the model uses a DTensor that is none of its parameters, buffers or arguments."
                    "\nRegister it, or pass it."
                )
            return tensor
        guards, traced = self._snapshot.guards, self._traced[position]
        guards.require(f"args[{position}] is {guards.constant(real)}", "a parameter or a buffer")
        if traced.requires_grad and not torch._C._is_fwd_grad_enabled():
            # Only `autograd.Function` switches that off, and it has seen the real tensor already.
            raise ShardingError(
                "an autograd.Function is given a parameter that was not read from its module.\n"
                "Pass the module's attribute."
            )
        return traced
