"""Winograd's F(2x2, 3x3): a 3x3 convolution in 16 multiplications for each 2x2 block, not 36.

    y[h, w, k] = sum over c, a, b of x[h + a, w + b, c] * g[k, c, a, b]

    =>  u[i, j, c, k] = the filter g[k, c], transformed
        m[i, j, t, k] = sum over c of (the 4x4 patch t of x[..., c], transformed)[i, j] * u[...]
        y[h, w, k] = the 4x4 products m[..., t, k], transformed; or the sum above, if not finite

Each transform is applied along both axes. Along one, for the pixels d and the taps g:

    m0 = (d0 - d2) * g0                 m2 = (d2 - d1) * (g0 - g1 + g2)     y0 = m0 + (m1 + m2) / 2
    m1 = (d1 + d2) * (g0 + g1 + g2)     m3 = (d3 - d1) * g2                 y1 = m3 + (m1 - m2) / 2

This keeps the numerics contract. The only factors are 1 and 1/2, so small integers stay exact, and
an output depends on no pixel outside its own window, even through rounding. Larger blocks have
neither property. Every pixel and tap of a window reaches its output through sums and products, so
where the direct sum has a term that is not finite, that output is recomputed. So is one that has
lost most of its bits to cancellation, as where a huge pixel lies under a tap of zero.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from axloom import costs
from axloom.compiler.simplify.constants import Constants
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, offset, point_of, real_axes, ties
from axloom.ir.checks import can_raise
from axloom.ir.contraction import tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, FiniteOr, Read, Tensor, call, index_value, select, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, ceil_div, dense_strides, hint, stride_along
from axloom.ir.rewrite import Rewriter

_Line: TypeAlias = Callable[[Index], Expr]
"""The values along one axis."""
_Readers: TypeAlias = Mapping[Tensor, Sequence[Node]]

_MOST_CANCELLATION = 2.0**-18
"""An output that is a smaller part of its products is computed directly. With 2**-15, chance
cancellations made ResNet-50 a tenth slower."""


def with_winograd(
    graph: Graph,
    constants: Constants | None,
    target: Target,
    is_spared: Callable[[Compute], object],
) -> tuple[Graph, Constants | None]:
    """Rewrite the convolutions that gain. The filters of frozen weights join `constants`."""
    frozen = constants.tensors if constants else frozenset()
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    nodes: list[Node] = []
    folded: list[Compute] = []
    barriers = set(graph.barriers)
    for node in graph.nodes:
        found = _as_convolution(node, readers)
        is_frozen = found is not None and found.weight.tensor in frozen
        if not found or is_spared(found.node) or not _pays(found, is_frozen, target):
            nodes.append(node)
            continue
        taps, half, filters = _filters(found, is_frozen)
        if is_frozen:
            folded += taps, half, filters
            steps = _rewritten(found, filters.result, found.weight)
        else:
            steps = _rewritten(found, filters.result, taps.result[taps.axes])
            steps[:0] = taps, half, filters
        nodes += steps
        # A transposition is quick only in a kernel of its own, where it moves whole squares.
        barriers.update(each.result for each in steps if each.result.strides is not None)
    made = [each.result for each in folded if each.result.strides is not None]
    graph = replace(
        graph, inputs=(*graph.inputs, *made), nodes=tuple(nodes), barriers=frozenset(barriers)
    )
    return graph, constants and Constants(frozen.union(made), (*constants.nodes, *folded))


@dataclass(frozen=True)
class _Convolution:
    node: Reduce
    pixel: Expr
    weight: Read
    batch: tuple[Var, ...]
    area: tuple[Var, ...]
    taps: tuple[Var, ...]
    """One for each of the two axes of `area`."""
    inputs: Var
    outputs: Var
    """The loops over the channels."""
    is_channels_last: bool
    """Whether the result, and the maps that will be fused with it, lie with the channels last."""

    @property
    def blocks(self) -> list[Index]:
        return [ceil_div(axis.extent, 2) for axis in self.area]

    def pixel_at(self, position: Sequence[Index]) -> Expr:
        """The padded image, at a position up to two past the end of each axis of `area`."""
        moved: dict[Var, Index] = {**dict(zip(self.area, position)), **dict.fromkeys(self.taps, 0)}
        return Rewriter(moved)(self.pixel)

    def map(self, name: str, axes: Sequence[Var], body: Expr, is_pinned: bool = False) -> Map:
        shape = tuple(axis.extent for axis in axes)
        strides = dense_strides(shape) if is_pinned else None
        result = Tensor(f"{self.node.result.name}_{name}", shape, body.dtype, strides)
        return Map((result,), tuple(axes), (body,), self.node.origins)


def _as_convolution(node: Node, readers: _Readers) -> _Convolution | None:
    """Match a contraction whose pixels depend on two of its axes only as `axis + tap`."""
    found = tiled_contraction(node) if isinstance(node, Reduce) else None
    if not found or can_raise(found.node):
        return None
    is_float = all(read.dtype.computed_as is DType.FLOAT32 for read in found.node.reads)
    if not is_float or found.accumulator is not DType.FLOAT32:
        return None
    for image, filters in (found.factors, found.factors[::-1]):
        weight, pixel = filters.stored, image.value
        windows = {
            axis: tap
            for axis, tap in itertools.product(image.axes, found.terms)
            if tap.extent == 3 and Rewriter({axis: axis + tap, tap: 0})(pixel) is pixel
        }
        channels = [term for term in found.terms if term not in windows.values()]
        if (
            weight is not None
            and weight.to(DType.FLOAT32) is filters.value
            and is_unguarded(weight)
            and all(isinstance(loop.extent, int) for loop in weight.variables)
            and len(windows) == 2
            and len(found.terms) == 3
            and len(channels) == len(filters.axes) == 1
            and len(real_axes(found.node.axes)) == len(image.axes) + 1
        ):
            batch = tuple(axis for axis in image.axes if axis not in windows)
            area, taps = tuple(windows), tuple(windows.values())
            (inputs,), (outputs,) = channels, filters.axes
            is_last = _stays_contiguous(found.node, outputs, readers)
            return _Convolution(
                found.node, pixel, weight, batch, area, taps, inputs, outputs, is_last
            )
    return None


def _stays_contiguous(first: Compute, channels: Var, readers: _Readers) -> bool:
    """Whether `channels` has a stride of 1 in the result of `first`, and in the maps after it."""
    pending = [(first, channels)]
    for node, axis in pending:
        accesses = [node.result[node.axes], *(node.reads if node is not first else ())]
        if any(stride_along(offset(access), axis) not in (0, 1) for access in accesses):
            return False
        following = readers[node.result]
        maps = [each for each in following if isinstance(each, Map)]
        for each in maps if len(maps) == len(following) else ():
            tied = ties(each, node.result).get(node.axes.index(axis))
            pending += [(each, tied)] if tied and (each, tied) not in pending else []
    return True


def _pays(each: _Convolution, is_frozen: bool, target: Target) -> bool:
    """Compares the cycles of both ways. Frozen filters come from memory, and are 16/9 as large."""
    lanes = target.lanes(DType.FLOAT32.itemsize)
    inputs, outputs = hint(each.inputs.extent), hint(each.outputs.extent)
    pixels = example_count((*each.batch, *each.area))
    blocks = example_count(each.batch) * math.prod(map(hint, each.blocks))
    pairs = inputs * math.ceil(outputs / lanes) * lanes
    streaming = costs.WEIGHT_STREAM_CYCLES * each.weight.dtype.itemsize / DType.FLOAT32.itemsize
    direct = 9 * inputs * outputs * max(pixels / (2 * lanes), streaming)
    cycles = 16 * pairs * max(blocks / (2 * lanes), costs.WEIGHT_STREAM_CYCLES)
    cycles += blocks * (inputs + outputs) * costs.WINOGRAD_BLOCK_CYCLES / lanes
    if not is_frozen:
        cycles += pairs * costs.WINOGRAD_FILTER_CYCLES
    if not each.is_channels_last:
        cycles += pixels * (inputs + outputs) * costs.IMAGE_TRANSPOSE_CYCLES
    return outputs >= lanes and cycles * costs.WINOGRAD_MARGIN < direct


def _filters(each: _Convolution, is_frozen: bool) -> list[Map]:
    """The nodes that transpose the weights, and transform them along one axis after the other."""
    c, k, (a, b), i, j = each.inputs, each.outputs, each.taps, Var("i", 4), Var("j", 4)
    taps = each.map("taps", (c, a, b, k), each.weight.to(DType.FLOAT32), is_pinned=not is_frozen)
    half = each.map("half", (c, i, b, k), _filter_point(i, lambda at: taps.result[c, at, b, k]))
    body = _filter_point(j, lambda at: half.result[c, i, at, k])
    return [taps, half, each.map("filters", (i, j, c, k), body, is_pinned=True)]


def _rewritten(each: _Convolution, filters: Tensor, weight: Read) -> list[Compute]:
    """The nodes that replace the convolution. Only a recomputation reads `weight`."""
    node, batch, inputs, outputs = each.node, each.batch, each.inputs, each.outputs
    position = [Var(axis.name, 2 * count + 2) for axis, count in zip(each.area, each.blocks)]
    inside = [c for a, p in zip(each.area, position) for c in (a.extent + 1 - p, a.extent - 1)]
    body = when(inside, each.pixel_at(position), 0)
    padded = each.map("padded", (*batch, *position, inputs), body, is_pinned=True)

    points, blocks = (Var("i", 4), Var("j", 4)), [Var("block", count) for count in each.blocks]
    corner = [2 * block for block in point_of(blocks)]

    def pixel(at: Sequence[Index], channel: Var = inputs) -> Expr:
        return padded.result[(*batch, corner[0] + at[0], corner[1] + at[1], channel)]

    term = _along_both(_image_point, points, pixel) * filters[(*points, inputs, outputs)]
    axes = (*points, *batch, *blocks, outputs)
    products = each.map("products", axes, term).result
    nodes: list[Compute] = [
        padded,
        replace(node, results=(products,), axes=axes, bodies=(term,), over=(inputs,)),
    ]

    within = [Var("within", 2) for _ in blocks]
    over = [Var(loop.name, loop.extent) for loop in (*each.taps, inputs)]
    direct = pixel([within[0] + over[0], within[1] + over[1]], over[2])
    direct *= Rewriter(dict(zip((*each.taps, inputs), over)))(weight).to(DType.FLOAT32)

    def product(at: Sequence[Index]) -> Expr:
        return products[(*at, *point_of(axes[2:]))]

    value = _along_both(_result_point, within, product)
    magnitude = _along_both(_result_magnitude, within, lambda at: abs(product(at)))
    has_cancelled = abs(value) < magnitude * _MOST_CANCELLATION
    value = FiniteOr(select(has_cancelled, math.nan, value), tuple(over), direct)

    # Where the blocks do not tile the result as it lies, they are stored before it is cut out.
    is_tiled = each.is_channels_last and all(axis.extent % 2 == 0 for axis in each.area)
    pairs = [loop for pair in zip(blocks, within) for loop in pair]
    whole = each.map("blocks", (*batch, *pairs, outputs), value, is_pinned=not is_tiled)
    cut = whole.result[(*batch, *(i for a in each.area for i in (a // 2, a % 2)), outputs)]
    return [*nodes, whole, Map(node.results, node.axes, (cut,), node.origins)]


def _along_both(
    transform: Callable[[Var, _Line], Expr],
    points: Sequence[Var],
    value: Callable[[Sequence[Index]], Expr],
) -> Expr:
    return transform(points[0], lambda row: transform(points[1], lambda at: value((row, at))))


def _image_point(i: Var, d: _Line) -> Expr:
    return call("fma", _table(i, (-1, 1, -1, -1)), d((5 - i) // 2), d(i))


def _filter_point(i: Var, g: _Line) -> Expr:
    ends = call("fma", _table(i, (1, 1, 1, 0)), g(0), _table(i, (0, 1, 1, 1)) * g(2))
    return call("fma", _table(i, (0, 1, -1, 0)), g(1), ends)


def _result_point(i: Var, m: _Line) -> Expr:
    return call("fma", 0.5, call("fma", _table(i, (1, -1)), m(2), m(1)), m(3 * i))


def _result_magnitude(i: Var, m: _Line) -> Expr:
    return m(1) + m(2) + m(3 * i)


def _table(i: Var, values: Sequence[int]) -> Expr:
    """`values[i]` in float32, for values from -1 to 2. Each takes two bits of a constant."""
    bits = sum((value + 1) << (2 * number) for number, value in enumerate(values))
    return ((call("shift_right", bits, index_value(2 * i)) & 3) - 1).to(DType.FLOAT32)
