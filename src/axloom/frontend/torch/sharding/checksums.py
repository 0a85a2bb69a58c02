"""Checksums of the tensors that every rank should have alike."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Sequence

import torch
from torch.distributed.tensor import DTensor

from axloom.frontend.torch.sharding.processes import as_bytes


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
