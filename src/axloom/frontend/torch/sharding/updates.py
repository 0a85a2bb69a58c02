"""A sharded program gives the whole new value of a tensor that the code writes to."""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch

from axloom.frontend.torch.sharding.processes import as_bytes


def with_snapshots(tensors: Sequence[torch.Tensor], updated: Container[int]) -> list[torch.Tensor]:
    """What the program is to read: a copy of each tensor that it updates."""
    return [t.detach().clone() if k in updated else t for k, t in enumerate(tensors)]


def store_changes(target: torch.Tensor, before: torch.Tensor, after: torch.Tensor) -> None:
    """The other elements are left alone, since another thread may have written to them."""
    old, new = (as_bytes(t.contiguous()).view(*t.shape, t.itemsize) for t in (before, after))
    changed = (old != new).any(-1)
    target[changed] = after[changed]
