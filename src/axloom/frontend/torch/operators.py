"""The operators and annotations that axloom adds to PyTorch's graphs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch.fx import GraphModule, Node, traceback
from torch.utils.checkpoint import CheckpointPolicy

# `axloom.barrier` for PyTorch tensors.
#
# It is traced as an annotated alias rather than as an operator of its own. So it shares memory with
# its argument as it does in eager, and autograd and every other back end already understand it.

_BARRIER = "axloom_barrier"


def barrier(tensor: torch.Tensor) -> torch.Tensor:
    """The same tensor. axloom fuses nothing that reads the result with what computes it."""
    if not torch.compiler.is_compiling() or tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_BARRIER: True}):
        alias: torch.Tensor = torch.ops.aten.alias.default(tensor)
    return alias


def is_barrier(node: Node) -> bool:
    return node.target is torch.ops.aten.alias.default and _BARRIER in node.meta.get("custom", ())


_MESH_DIMS = "axloom_mesh_dims"


def shard(tensor: torch.Tensor, mesh_dims: tuple[str | None, ...]) -> torch.Tensor:
    if tensor.layout is not torch.strided:
        return tensor
    with traceback.annotate({_MESH_DIMS: mesh_dims}):
        marked = torch.ops.aten.alias.default(tensor)
    # After a write, every view behind a tensor is made again with the marks of the last.
    alias: torch.Tensor = torch.ops.aten.alias.default(marked)
    return alias


def mesh_dims_of(node: Node) -> tuple[str | None, ...] | None:
    is_alias = node.target is torch.ops.aten.alias.default
    return node.meta.get("custom", {}).get(_MESH_DIMS) if is_alias else None


# Randomness as two operators: one draws a seed, and the other is a pure function of that seed.
#
#     y = rand(n)     =>     y = (random_words(seed(0), n)[0] & 0xFFFFFF) * 2**-24
#
# So random values fuse like any others, do not depend on which thread makes them, and can be
# recomputed in the backward pass from a saved seed. Each operator also runs in eager, where
# `random_words` gives the same bits as native code.

Word = TypeVar("Word", bound=Any)

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA

_library = torch.library.Library("axloom", "FRAGMENT")
_library.define(
    "seed(int number, Device device) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
)
_library.define("random_words(Tensor seed, SymInt[] size, SymInt[] stride) -> (Tensor, Tensor)")
SEED = torch.ops.axloom.seed.default
"""A new int64. `number` tells it from the others of its graph."""
RANDOM_WORDS = torch.ops.axloom.random_words.default
"""Two int32 tensors. Element `n` in row-major order depends on the seed and `n` alone."""


def threefry(
    key: tuple[Word, Word], counter: tuple[Word, Word], rotated: Callable[[Word, int], Word]
) -> tuple[Word, Word]:
    """Threefry-2x32-13, of Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

    It takes only additions, rotations and exclusive ors of uint32, which every vector unit has.
    """
    keys = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    low, high = counter[0] + key[0], counter[1] + key[1]
    for done in range(1, _ROUNDS + 1):
        low = low + high
        high = rotated(high, _ROTATIONS[(done - 1) % 8]) ^ low
        if done % 4 == 0:
            turn = done // 4
            low, high = low + keys[turn % 3], high + (keys[(turn + 1) % 3] + turn)
    return low, high


def seed_nodes(module: GraphModule) -> list[Node]:
    return list(module.graph.find_nodes(op="call_function", target=SEED))


def number_seeds(module: GraphModule) -> None:
    """In program order, so that a function gives the same values with gradients and without."""
    nodes = seed_nodes(module)
    for number, node in enumerate(nodes):
        node.args = (number, node.meta["val"].device)
        # Even inside a checkpoint: what is recomputed there has to come out the same.
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    if nodes:
        module.recompile()


def seed_source(seeds: Sequence[tuple[int, torch.device]]) -> Callable[[], Sequence[torch.Tensor]]:
    """Gives the seeds of one call, for one draw from PyTorch's generator for their device.

    Each is a tensor of its own, so that layers which differ only in their seed share their code.
    """
    numbers, devices = [number for number, _ in seeds], [device for _, device in seeds]
    if all(device.type == "cpu" for device in devices):
        offsets = np.array(numbers, np.int64)
        return lambda: (torch.from_numpy(offsets) + _draw(0, torch.device("cpu"))).unbind()
    count, distinct = max(numbers) + 1, tuple(dict.fromkeys(devices))

    def draw() -> list[torch.Tensor]:
        drawn = {d: torch.randint(1 << 62, (count,), device=d).unbind() for d in distinct}
        return [drawn[device][number] for number, device in seeds]

    return draw


def _draw(number: int, device: torch.device) -> torch.Tensor:
    return torch.randint(1 << 62, (), device=device)


def _words_in_eager(
    seed: torch.Tensor, size: Sequence[int], stride: Sequence[int]
) -> tuple[torch.Tensor, ...]:
    def halves(values: Any) -> tuple[Any, Any]:
        return values.astype(np.uint32), (values >> 32).astype(np.uint32)

    key, counter = halves(np.array([seed.item()])), halves(np.arange(math.prod(size)))
    words = threefry(key, counter, lambda word, bits: word << bits | word >> 32 - bits)
    values = (torch.from_numpy(word.view(np.int32)).view(size) for word in words)
    return tuple(map(torch.Tensor.copy_, _blank_words(seed, size, stride), values))


def _blank_words(
    seed: torch.Tensor, size: Sequence[int], stride: Sequence[int]
) -> tuple[torch.Tensor, ...]:
    return tuple(seed.new_empty_strided(size, stride, dtype=torch.int32) for _ in range(2))


def _blank_seed(number: int, device: torch.device) -> torch.Tensor:
    return torch.empty((), dtype=torch.int64, device=device)


_library.impl("seed", _draw, "CompositeExplicitAutograd")
_library.impl("random_words", _words_in_eager, "CPU")
_library.impl("random_words", _words_in_eager, "CUDA")
torch.library.register_fake(SEED, _blank_seed, lib=_library)
torch.library.register_fake(RANDOM_WORDS, _blank_words, lib=_library)


# A random permutation, as a function of each position alone, so that it needs no sort.
#
# It is the swap-or-not shuffle of Hoang, Morris and Rogaway. Each round pairs `x` with
# `pivot - x`, modulo the length, and a hash of the pair says whether the two change places.

ROUNDS = 48
"""Two positions keep their distance through a round with probability one half."""
LONGEST = 2**31 - 1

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
