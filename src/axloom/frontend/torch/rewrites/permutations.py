"""A random permutation, as a function of each position alone, so that it needs no sort.

It is the swap-or-not shuffle of Hoang, Morris and Rogaway. Each round pairs `x` with
`pivot - x`, modulo the length, and a hash of the pair says whether the two change places.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 48
"""Two positions keep their distance through a round with probability one half."""
LONGEST = 2**31 - 1

_library = torch.library.Library("axloom", "FRAGMENT")
_library.define("permutation(Tensor pivots, Tensor salts, SymInt length) -> Tensor")
PERMUTATION = torch.ops.axloom.permutation.default
"""In int32. It takes a pivot below `length`, and any salt, for each round."""


def after_round(
    position: Any,
    length: Any,
    pivot: Any,
    salt: Any,
    select: Callable[..., Any],
    shift_right: Callable[[Any, int], Any],
) -> Any:
    partner = pivot - position
    partner = select(partner < 0, partner + length, partner)
    mixed = (select(partner < position, position, partner) ^ salt) * 0x7FEB352D
    mixed = (mixed ^ shift_right(mixed, 15)) * 0x2C1B3C6D
    return select(mixed < 0, partner, position)


def _in_eager(pivots: torch.Tensor, salts: torch.Tensor, length: int) -> torch.Tensor:
    positions = torch.arange(length, dtype=torch.int32, device="cpu")
    for key in zip(pivots, salts):
        positions = after_round(positions, length, *key, torch.where, torch.bitwise_right_shift)
    return positions


def _blank(pivots: torch.Tensor, salts: torch.Tensor, length: int) -> torch.Tensor:
    return pivots.new_empty(length)


_library.impl("permutation", _in_eager, "CPU")
torch.library.register_fake(PERMUTATION, _blank, lib=_library)
