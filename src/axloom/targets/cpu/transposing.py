"""Transposing in registers: first whole blocks across the vectors, then within each block."""

from __future__ import annotations

from collections.abc import Sequence

from axloom.targets.cpu.function import Function, Value

BLOCK_BYTES = 16
"""Shuffles within blocks of this size are cheap on every CPU."""


def transposed(f: Function, runs: Sequence[Value], itemsize: int) -> list[Value]:
    """A vector for each position along `runs`. Each is one block, or they make a square."""
    block = BLOCK_BYTES // itemsize
    if runs[0].width == block:
        return _within_blocks(f, [_concatenated(f, runs[row::block]) for row in range(block)])
    moved = [_of_blocks(f, runs[row::block], block) for row in range(block)]
    return [row for rows in zip(*moved) for row in _within_blocks(f, list(rows))]


def _concatenated(f: Function, parts: Sequence[Value]) -> Value:
    while len(parts) > 1:
        lanes = range(2 * parts[0].width)
        parts = [f.shuffle(a, b, lanes) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def _of_blocks(f: Function, vectors: Sequence[Value], block: int) -> Sequence[Value]:
    both = range(2 * vectors[0].width)
    alternate = [[lane for lane in both if lane // block % 2 == side] for side in (0, 1)]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [f.shuffle(a, b, lanes) for lanes in alternate for a, b in pairs]
    return vectors


def _within_blocks(f: Function, rows: list[Value]) -> list[Value]:
    count, width = len(rows), rows[0].width
    half = count // 2
    interleavings = [
        [start + k + side for start in range(0, width, count) for k in steps for side in (0, width)]
        for steps in (range(half), range(half, count))
    ]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(rows[:half], rows[half:]))
        rows = [f.shuffle(a, b, lanes) for a, b in pairs for lanes in interleavings]
    return rows
