"""The size of a stencil's tiles. Each computes the rows of its producers that it needs.

A row in two tiles is computed twice by the same arithmetic, so results keep their bits.
"""

from __future__ import annotations

from axloom.compiler.fusion.patterns import Pattern
from axloom.costs import PARALLEL_WORK
from axloom.hardware import Target
from axloom.ir.graph import example_count
from axloom.ir.index import hint
from axloom.ir.work import example_bytes

_ROWS_FOR_EACH_IN_THE_HALO = 16
"""Longer tiles would save little more."""


def halo_width(pattern: Pattern) -> int:
    assert pattern.halo is not None
    return max(high - low for low, high in pattern.halo.windows.values())


def tile_length(pattern: Pattern, target: Target) -> int:
    """As many rows as stay in cache and leave every thread a few tiles."""
    assert pattern.halo is not None
    loop, root, width = pattern.halo.loop, pattern.nodes[-1], halo_width(pattern)
    row_bytes = 1 + sum(
        example_bytes(tensor) // max(example_count([loop[node], *pattern.shared_axes(node)]), 1)
        for node in pattern.halo.windows
        for tensor in node.results
    )
    rows, other_tasks = hint(loop[root].extent), max(example_count(pattern.shared_axes(root)), 1)
    tasks = 2 * target.cores if pattern.work >= PARALLEL_WORK else 1
    wanted = max(_ROWS_FOR_EACH_IN_THE_HALO * width, target.l1_bytes // 2 // row_bytes)
    fitting = target.l2_bytes // 2 // row_bytes - width
    length = min(wanted, fitting, rows // 2, rows * other_tasks // tasks)
    # A long tile is of single elements and should fill vectors; rows are unrolled in fours.
    unit = target.vector_bytes if length >= target.vector_bytes else 4 if length >= 12 else 1
    return length - length % unit
