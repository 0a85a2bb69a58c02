"""A long variance in the same read as its mean.

Each chunk is centred on its own mean `c` while it is in cache, and moved to the mean `m` after:

    sum of (x - m)^2  =  sum of (x - c)^2  +  (c - m) * (2 * sum of (x - c)  +  n * (c - m))

This is Chan, Golub and LeVeque's update. The sum of `x - c` would be zero but for the rounding of
`c`; with it, the result is as accurate as that of two passes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from axloom.fusion.chunks import Chunks
from axloom.ir.axes import point_of
from axloom.ir.combiners import SUM
from axloom.ir.expr import Call, Expr, Read, Tensor, call, index_value, reads_in
from axloom.ir.graph import Compute, Map, Reduce
from axloom.simplify.canonical import element_at


@dataclass(frozen=True)
class ChunkedSum:
    whole: Reduce
    chunks: Chunks
    partial: Tensor


def variance_by_chunks(
    node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, ChunkedSum]
) -> list[Compute] | None:
    """The nodes that replace `node`, if it is the variance around the mean of one of `sums`."""
    match node.bodies:
        case (Call("mul", (left, right)),) if left is right and node.combiner is SUM:
            distance = left.args[0] if isinstance(left, Call) and left.op == "cast" else left
        case _:
            return None
    if not (isinstance(distance, Call) and distance.op == "sub" and left.dtype.is_float):
        return None
    value, mean = distance.args
    source = _sum_behind(mean, node, maps, sums)
    if source is None or (source.whole.loops, source.whole.bodies) != (node.loops, (value,)):
        return None
    chunks, count = source.chunks, index_value(source.chunks.terms)
    average = source.partial[chunks.point] / count.to(value.dtype)
    centres = Map((chunks.tensor("centre", value),), chunks.axes, (average,), node.origins)
    centre = centres.result[chunks.point]
    near = (chunks.moved(value) - centre).to(left.dtype)
    partial = chunks.partial(node, [near * near, near])
    squares, drift = (result[chunks.point] for result in partial.results)
    shift = (centre - mean).to(left.dtype)
    moved = squares + shift * (2 * drift + count.to(left.dtype) * shift)
    # For constant data, rounding could leave it just below zero.
    return [centres, partial, chunks.total(node, [call("max", moved, 0)])]


def _sum_behind(
    mean: Expr, node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, ChunkedSum]
) -> ChunkedSum | None:
    """The sum that `mean` is a quotient of, at the element that `node` computes."""
    if isinstance(mean, Read) and mean.tensor in maps:
        mean = element_at(maps[mean.tensor], mean.at)
    match mean:
        case Call("div", (Read(tensor, at), count)) if not reads_in([count]):
            is_own = at == point_of(node.axes) and not count.variables
            return sums.get(tensor) if is_own else None
    return None
