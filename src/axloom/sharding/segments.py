"""Find the axes that are split or joined, so that they can be cut by segments.

    y[t, j] = sum over k of x[t, k] * w[k, j];    q, k, v = y[:, 0:8], y[:, 8:12], y[:, 12:16]

Blocks of `j` would put the queries on one device and their keys on another. If `j` is cut within
each of the segments (8, 4, 4), every slice finds its shard where it is. The borders hold for all
axes in the group of the sliced one, as fractions, so they reach `w` through any reshape.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import TypeAlias, TypeVar

from axloom import costs
from axloom.ir.axes import links_of, with_loops
from axloom.ir.expr import Tensor
from axloom.ir.graph import Compute, Map
from axloom.ir.index import Index, Var, variables_of
from axloom.sharding.annotations import Pin
from axloom.sharding.axis_groups import Axis, AxisGraph, group_of
from axloom.sharding.cuts import Cut, Halo, Segments, segmented
from axloom.sharding.mesh import Mesh
from axloom.sharding.placement import Placement, Role, Shard

SegmentLengths: TypeAlias = Mapping[Axis, tuple[int, ...]]
_Span: TypeAlias = tuple[Fraction, Fraction]
_AnyNode = TypeVar("_AnyNode")


@dataclass(frozen=True, eq=False, repr=False)
class SegmentedLoop(Var):
    """A loop of a node that joins parts. A slice's gradient shows only two of the borders."""

    lengths: tuple[int, ...]


def segments_of(
    nodes: Iterable[Compute], edges: AxisGraph, results: Collection[Tensor]
) -> SegmentLengths:
    """The lengths of the segments of each axis whose group is sliced without gap or overlap.

    A group that reaches one of `results` is left out, since callers expect those in blocks.
    """
    spans: dict[Axis, set[_Span]] = defaultdict(set)
    for sliced, span in itertools.chain.from_iterable(map(_spans, nodes)):
        spans[sliced].add(span)
    found, seen = dict[Axis, tuple[int, ...]](), set[Axis]()
    for group in (group_of(first, edges, seen) for first in spans if first not in seen):
        ordered = sorted(set().union(*(spans.get(axis, ()) for axis in group)))
        borders = [0, *(stop for _, stop in ordered)]
        is_tiled = ordered == list(itertools.pairwise(borders)) and borders[-1] == 1
        is_returned = any(tensor in results for tensor, _ in group)
        if is_tiled and 1 < len(ordered) <= costs.MOST_SEGMENTS and not is_returned:
            for tensor, axis in group:
                if isinstance(extent := tensor.shape[axis], int):
                    lengths = [(stop - start) * extent for start, stop in ordered]
                    if all(length.denominator == 1 for length in lengths):
                        found[tensor, axis] = tuple(map(int, lengths))
    return found


def cut_of(tensor: Tensor, axis: int, devices: int, segments: SegmentLengths) -> Cut | Segments:
    """By segments if the axis has them and they all divide evenly, and otherwise in blocks."""
    lengths = segments.get((tensor, axis), ())
    if lengths and not any(length % devices for length in lengths):
        return segmented(lengths, devices)
    return Cut.chunks(tensor.shape[axis], devices)


def fitted_pins(
    pins: Mapping[Tensor, Pin], segments: SegmentLengths, mesh: Mesh
) -> dict[Tensor, Pin]:
    """Each pin with cuts that follow its tensor's symbolic sizes and, if it is open, its segments.

    An input and its new value share one pin, and must go on doing so.
    """

    def role(tensor: Tensor, is_open: bool, given: Role, devices: int) -> Role:
        if isinstance(given, Shard) and (is_open or not isinstance(tensor.shape[given.axis], int)):
            return Shard(given.axis, cut_of(tensor, given.axis, devices, segments))
        return given

    fitted: dict[int, Pin] = {}
    for tensor, pin in pins.items():
        if id(pin) not in fitted:
            roles = (role(tensor, pin.is_open, *pair) for pair in zip(pin.placement, mesh.shape))
            fitted[id(pin)] = replace(pin, placement=Placement(roles))
    return {tensor: fitted[id(pin)] for tensor, pin in pins.items()}


def joined_shard(roles: Collection[Role], devices: int) -> Shard | None:
    """The shard that is exactly what a tensor's readers want: all the same, or a segment each."""
    shards = [role for role in roles if isinstance(role, Shard)]
    if len(shards) < len(roles) or len({shard.axis for shard in shards}) != 1:
        return None
    halos = [shard.cut for shard in shards if isinstance(shard.cut, Halo)]
    if len(halos) < len(shards):
        return shards[0] if len(shards) == 1 else None
    if not isinstance(halos[0].period, int):
        return None
    halos.sort(key=lambda halo: halo.windows)
    cut = Segments(tuple(halo.block * devices for halo in halos), devices)
    is_exact = cut.period == halos[0].period and all(
        cut.ranges(cut.period, device) == [halo.window(device) for halo in halos]
        for device in range(devices)
    )
    is_few = 0 not in cut.lengths and len(halos) <= costs.MOST_SEGMENTS
    return Shard(shards[0].axis, segmented(cut.lengths, devices)) if is_exact and is_few else None


def with_segmented_loops(node: _AnyNode, segments: SegmentLengths) -> _AnyNode | Compute:
    """If `node` joins parts along an axis that has segments, its loop says what they are."""
    if not isinstance(node, Map):
        return node
    joined = {axis for (tensor, axis), _ in _spans(node) if tensor is node.result}
    loops = {loop: loop for loop in node.axes}
    for axis, loop in enumerate(node.axes):
        if axis in joined and (lengths := segments.get((node.result, axis))):
            loops[loop] = SegmentedLoop(loop.name, loop.extent, lengths)
    return node if [*loops] == [*loops.values()] else with_loops(node, loops)


def shifted_loop(index: Index) -> tuple[Var, int] | None:
    """`index` as a loop plus a constant."""
    match tuple(variables_of(index)):
        case (loop,) if isinstance(shift := index - loop, int):
            return loop, shift
    return None


def _spans(node: Compute) -> Iterator[tuple[Axis, _Span]]:
    """The parts that `node` takes of its operands' axes, and those that it fills of its result's.

    A read that is neither a slice nor a link spans the whole axis, which overlaps any other span.
    """
    for read in node.reads:
        for axis, (index, extent) in enumerate(zip(read.at, read.tensor.shape)):
            is_tied = isinstance(index, Var) and index.extent == extent
            if is_tied or not isinstance(extent, int) or extent < 2:
                continue
            loop, shift = shifted_loop(index) or (None, index)
            length = loop.extent if loop else 1
            if not (isinstance(shift, int) and isinstance(length, int)):
                if not links_of([index], [extent]):
                    yield (read.tensor, axis), (Fraction(0), Fraction(1))
            elif loop in node.axes and length > extent:
                span = Fraction(-shift, length), Fraction(extent - shift, length)
                yield (node.result, node.axes.index(loop)), span
            else:
                span = Fraction(shift, extent), Fraction(shift + length, extent)
                yield (read.tensor, axis), span
