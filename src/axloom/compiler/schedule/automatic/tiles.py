"""The sizes of a contraction's tiles and blocks, from the target's registers and caches."""

from __future__ import annotations

import math
from dataclasses import dataclass

from axloom.hardware import Target

MOST_PACKED_COLUMNS = 256
_MOST_ROWS = 8
"""Rows a power of two apart fall in one set of the L1 cache, which may hold no more."""
_CHAINS = 10
"""Independent accumulators that keep two multiply-add units busy."""


@dataclass(frozen=True)
class Tile:
    """A block of accumulators that fills the vector registers."""

    rows: int
    width: int
    itemsize: int
    depth: int
    """How many terms are summed in registers before they join the total. Twice as many would be
    a few percent quicker on a thin panel, but would double the drift of equal terms."""


def register_tile(columns: int, itemsize: int, target: Target, is_narrow: bool = False) -> Tile:
    lanes = target.lanes(itemsize)

    def rows(vectors: int) -> int:
        return min((target.vector_registers - vectors - 1) // vectors, _MOST_ROWS)

    def time(vectors: int) -> float:
        """Per term and row: bound by multiply-adds, by their latency, or by loads."""
        height = rows(vectors)
        step = max(height * vectors, _CHAINS, 1.5 * (height + vectors)) / height
        return math.ceil(columns / (vectors * lanes)) * step

    vectors = min((2, 1) if is_narrow else (4, 2, 1), key=time)
    return Tile(rows(vectors), vectors * lanes, itemsize, 2048 // itemsize)


def block_panels(
    columns: int, depth: int, copies: int, tile: Tile, target: Target, longest: int
) -> int:
    """How many panels are packed together. One block of their terms, for each of the
    `copies` that siblings pack, fills half the L2 cache."""
    panels = max(math.ceil(columns / tile.width), 1)
    panel_bytes = copies * min(depth, tile.depth) * tile.width * tile.itemsize
    most = max(min(target.l2_bytes // 2 // panel_bytes, longest // tile.width), 1)
    return math.ceil(panels / math.ceil(panels / most))


def band_width(columns: int, longest: int, other_tasks: int, tile: Tile, target: Target) -> int:
    """How many columns a band has, for each core to get as many bands as the next."""
    step = target.cores // math.gcd(target.cores, other_tasks)
    bands = math.ceil(columns / longest)
    if bands * other_tasks < 4 * target.cores:
        bands = step * math.ceil(bands / step)
    return tile.width * math.ceil(columns / (bands * tile.width))


def block_rows(
    rows: int, depth: int, other_tasks: int, unit: int, tile: Tile, target: Target
) -> int:
    """How many rows go through a block of packed panels as one task."""
    wanted = min(48, rows * other_tasks // (4 * target.cores))
    return unit * max(wanted // unit, 1)


def streamed_rows(
    rows: int, depth: int, other_tasks: int, unit: int, tile: Tile, target: Target
) -> int:
    """How many rows go through a streamed panel as one task. They stay in the L2 cache,
    unless so few would that reading the panels again costs more."""
    most = min(max(target.l2_bytes // 3 // (depth * tile.itemsize), 144), 288)
    blocks = max(math.ceil(rows / most - 0.4), math.ceil(4 * target.cores / max(other_tasks, 1)))
    return unit * math.ceil(rows / (blocks * unit))
