"""A long variance in the same read as its mean.

Each chunk finds its own mean `c` and deviations while it is in cache, and is moved to `m` after:

    sum of (x - m)^2  =  sum of (x - c)^2  +  n * (c - m)^2;    sum of (x - m)  =  n * (c - m)

This is Chan, Golub and LeVeque's update, and is as accurate as two passes.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from axloom.compiler.fusion.chunks import Chunks
from axloom.compiler.simplify.canonical import element_at
from axloom.ir.axes import point_of
from axloom.ir.combiners import SUM
from axloom.ir.expr import Call, Expr, Read, Tensor, index_value, reads_in, select
from axloom.ir.graph import Compute, Map, Reduce
from axloom.ir.moments import estimated_mean, squared_deviations


@dataclass(frozen=True)
class ChunkedSum:
    whole: Reduce
    chunks: Chunks
    partial: Tensor


def variance_by_chunks(
    node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, ChunkedSum]
) -> list[Compute] | None:
    """The nodes that replace `node`, if it sums the squared distances from what follows from one
    of `sums`, and perhaps the distances as well."""
    match node.bodies:
        case (Call("mul", (Call("sub", (wide, mean)) as distance, right)), *others) if (
            right is distance and all(other is distance for other in others)
        ):
            source = _sum_behind(mean, node, maps, sums)
        case _:
            return None
    if source is None or node.combiner is not SUM or not distance.dtype.is_float:
        return None
    value, dtype = source.whole.bodies[0], distance.dtype
    if source.whole.loops != node.loops or value.to(dtype) is not wide:
        return None
    chunks, count = source.chunks, index_value(source.chunks.terms)
    estimate = estimated_mean(source.partial[chunks.point], count.to(value.dtype), dtype)
    centres = Map((chunks.tensor("centre", wide),), chunks.axes, (estimate,), node.origins)
    centre = centres.result[chunks.point]
    near = chunks.moved(wide) - centre
    partial = chunks.partial(node, [near * near, near])
    squares, drift = (result[chunks.point] for result in partial.results)
    offset = drift / count.to(dtype)
    own = squared_deviations(squares, drift, offset)
    # The mean of a constant chunk is that constant, which rounding restores.
    constant = (centre + offset).to(value.dtype).to(dtype)
    shift = select(own.eq(0), constant - mean, centre - mean + offset)
    moved = count.to(dtype) * shift
    return [centres, partial, chunks.total(node, [own + moved * shift, *[moved] * len(others)])]


def _sum_behind(
    mean: Expr, node: Reduce, maps: Mapping[Tensor, Map], sums: Mapping[Tensor, ChunkedSum]
) -> ChunkedSum | None:
    """The one sum that `mean` follows from, at the element that `node` computes."""
    if isinstance(mean, Read) and mean.tensor in maps:
        mean = element_at(maps[mean.tensor], mean.at)
    match reads_in([mean]):
        case [Read(tensor, at)] if at == point_of(node.axes):
            return sums.get(tensor) if mean.variables.isdisjoint(node.over) else None
    return None
