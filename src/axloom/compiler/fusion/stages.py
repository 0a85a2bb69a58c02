"""The stages of clustering in order, after CINN's. Each is a matcher and an action."""

from __future__ import annotations

from axloom.compiler.fusion import profit, substitution
from axloom.compiler.fusion.actions import (
    MergeEdges,
    MergeSiblings,
    Relabel,
    Rewrite,
    Stage,
    Substitute,
)
from axloom.compiler.fusion.factors import factor_axes
from axloom.compiler.fusion.long_reductions import split_long_reductions
from axloom.compiler.fusion.mapping import along_edges, with_halo
from axloom.compiler.fusion.matchers import (
    both,
    either,
    fans_out,
    first,
    is_output,
    is_scan,
    kind,
    reads_with_offsets,
    second,
)
from axloom.compiler.fusion.patterns import Kind
from axloom.hardware import Gpu, Target

_trivial, _tree, _contraction = kind(Kind.TRIVIAL), kind(Kind.TREE), kind(Kind.CONTRACTION)
_streaming = kind(Kind.TRIVIAL, Kind.REDUCE, Kind.TREE, Kind.TREE_TRIVIAL, Kind.ANCHOR)
_tiled = kind(Kind.CONTRACTION, Kind.TILE)
_stencil = kind(Kind.STENCIL)

_anchor = MergeEdges(both(_streaming), Kind.ANCHOR, along_edges, profit.of_shared_loops)

SPLIT: Stage = Rewrite(lambda graph, target: factor_axes(split_long_reductions(graph, target)))

STAGES: tuple[tuple[str, Stage], ...] = (
    ("sink", Substitute(_trivial & ~is_output, substitution.beats_a_cached_copy)),
    ("split", SPLIT),
    ("lift", Relabel(kind(Kind.REDUCE) & ~fans_out, Kind.TREE)),
    (
        "grow",
        MergeEdges(both(_tree) & first(~is_output), Kind.TREE, along_edges, profit.of_shared_loops),
    ),
    (
        "contraction epilogue",
        MergeEdges(
            first(_contraction) & second(_trivial | _contraction),
            Kind.CONTRACTION,
            along_edges,
            profit.of_epilogue,
        ),
    ),
    (
        "tree epilogue",
        MergeEdges(
            first(_tree & ~is_output) & second(_trivial),
            Kind.TREE_TRIVIAL,
            along_edges,
            profit.of_shared_loops,
        ),
    ),
    (
        "scan epilogue",
        MergeEdges(
            first(is_scan) & second(_trivial), Kind.OPAQUE, along_edges, profit.of_shared_loops
        ),
    ),
    ("anchor", _anchor),
    ("recompute", Substitute(_trivial & ~is_output, substitution.beats_a_trip_to_memory)),
    ("anchor again", _anchor),
    (
        "tile",
        MergeEdges(
            either(_tiled) & both(_tiled | _streaming), Kind.TILE, along_edges, profit.of_tile
        ),
    ),
    (
        "stencil",
        MergeEdges(
            first(_streaming & ~is_output & ~fans_out)
            & (second(_stencil) | second(_streaming) & reads_with_offsets),
            Kind.STENCIL,
            with_halo,
            profit.of_halo,
            backwards=True,
        ),
    ),
    ("horizontal", MergeSiblings(both(_streaming), Kind.ANCHOR, profit.of_shared_loops)),
    (
        "sibling contractions",
        MergeSiblings(both(_contraction), Kind.CONTRACTION, profit.of_epilogue),
    ),
)
_FOR_CACHES = ("tile", "stencil")
"""A GPU's block has no room for their tiles of whole rows."""


def stages_for(target: Target) -> list[tuple[str, Stage]]:
    left_out = _FOR_CACHES if isinstance(target, Gpu) else ()
    return [(name, stage) for name, stage in STAGES if name not in left_out]
