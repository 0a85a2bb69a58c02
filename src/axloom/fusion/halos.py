"""Stencils in tiles: each tile computes the rows of its producers that it needs, halo and all.

    e[i] = exp(x[i])              e[t, w] = exp(x[8*t + w])                  for w < 8 + 2
    y[i] = e[i] + e[i + 2]   =>   y[i] = e[i // 8, i % 8] + e[i // 8, i % 8 + 2]

A row in two tiles is computed twice by the same arithmetic, so results keep their bits.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from axloom.fusion.factors import spliced
from axloom.fusion.patterns import Pattern, Window
from axloom.ir.cost import PARALLEL_WORK, example_bytes
from axloom.ir.expr import Expr, Read, Tensor, const, when
from axloom.ir.graph import Compute, example_count
from axloom.ir.index import Index, Var, ceil_div, hint
from axloom.ir.kernel import Tiling
from axloom.ir.rewrite import Rewriter
from axloom.targets.description import Target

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
    # A long tile is of single elements, and should fill whole vectors.
    return length if length < target.vector_bytes else length - length % target.vector_bytes


def in_tiles(
    nodes: Sequence[Compute], haloed: Mapping[Compute, tuple[Var, Window]], axis: Var, length: int
) -> tuple[tuple[Compute, ...], Tiling]:
    """`haloed` has the producers, each with its own counterpart of `axis` and its window."""
    tile = Var("tile", ceil_div(axis.extent, length))
    tiles: dict[Tensor, tuple[Tensor, int, int]] = {}
    """For each of their results: its tiled form, which axis was cut, and the first offset."""

    def reading_tiles(own_tile: Index, bindings: Mapping[Var, Index]) -> Rewriter:
        def reindex(expr: Expr) -> Expr:
            if not isinstance(expr, Read) or expr.tensor not in tiles:
                return expr
            tiled, number, low = tiles[expr.tensor]
            within = expr.at[number] - own_tile * length - low
            return tiled[spliced(expr.at, number, (own_tile, within))]

        return Rewriter(bindings, reindex)

    rewritten = []
    for node in nodes:
        if node not in haloed:
            rewritten.append(node.rewritten(reading_tiles(axis // length, {})))
            continue
        own, (low, high) = haloed[node]
        row, number = Var("row", length + high - low), node.axes.index(own)
        position = tile * length + row + low
        exists, rewriter = (
            (position, own.extent - 1 - position),
            reading_tiles(tile, {own: position}),
        )
        bodies = tuple(when(exists, rewriter(body), const(0, body.dtype)) for body in node.bodies)
        axes = spliced(node.axes, number, (tile, row))
        results = tuple(replace(t, shape=tuple(a.extent for a in axes)) for t in node.results)
        tiles.update({old: (new, number, low) for old, new in zip(node.results, results)})
        rewritten.append(replace(node, results=results, axes=axes, bodies=bodies))
    return tuple(rewritten), Tiling(tile, axis, length)
