"""Ranks that give their own parts of a batch may have padded them to different lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from axloom.errors import RankError
from axloom.frontend.torch.sharding import processes
from axloom.frontend.torch.sharding.calls import ModelCall

_SHAPES = 0x5AA9E5 << 32
"""With the number of extents added, the fingerprint of a poll about them."""


def poll(call: ModelCall, number: int) -> Sequence[int]:
    return processes.polled(_SHAPES + call.extent_count, 0, number)


def everyones_numbers(call: ModelCall) -> list[list[Any]]:
    """`call.numbers` with each device's extents, for a call in which those differ."""
    count = call.extent_count
    by_rank = processes.gathered(call.numbers[:count])
    mesh = None
    for tensor, positions in zip(call.arguments, call.extents):
        for k in positions:
            if len(extents := sorted({each[k] for each in by_rank})) == 1:
                continue
            problem = f"the ranks disagree on the plan, as {call.number_names[k]} is "
            problem += f"{' or '.join(map(str, extents))} long.\n"
            if call.cut_extents.isdisjoint(positions):
                raise RankError(
                    f"{problem}Every rank must have the same whole tensor. To pass only a rank's "
                    "own part, wrap that with DTensor.from_local."
                )
            if k in call.cut_extents:
                raise RankError(
                    f"{problem}Give the ranks equally many rows, or cut them as torch.chunk does "
                    "and tell DTensor.from_local the whole shape."
                )
            assert isinstance(tensor, DTensor)
            mesh = tensor.device_mesh
    ranks = mesh.mesh.flatten().tolist() if mesh else [0]
    return [[*by_rank[rank], *call.numbers[count:]] for rank in ranks]


def example_among(call: ModelCall, everyone: Sequence[Sequence[Any]]) -> ModelCall:
    """The call with the largest rank's shapes. All trace that one, so that they plan alike."""
    if len(everyone) == 1:
        return call
    numbers = max(everyone, key=lambda each: math.prod(each[: call.extent_count]))
    shapes = ([numbers[k] for k in positions] for positions in call.extents)
    return call.with_arguments(list(map(_resized, call.arguments, shapes)))


def common_example(call: ModelCall) -> ModelCall:
    """For the example that `parallelize` is given."""
    if not call.cut_extents:
        return call
    digests = poll(call, hash(tuple(call.numbers[: call.extent_count])))
    return example_among(call, everyones_numbers(call)) if len(set(digests)) > 1 else call


def _resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A stand-in with no values. It is dense, as the ranks' strides may differ too."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh = tensor.device_mesh
    blank = torch.distributed.tensor.empty(
        shape, dtype=tensor.dtype, device_mesh=mesh, placements=tensor.placements
    )
    vars(blank).update(vars(tensor))
    return blank.requires_grad_(tensor.requires_grad)
