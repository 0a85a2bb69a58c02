"""Winograd's F(2x2, 3x3): a 3x3 convolution in 16 multiplications for each 2x2 block, not 36.

    y[h, w, k] = sum over c, a, b of x[h + a, w + b, c] * g[k, c, a, b]

    =>  u[i, j, c, k] = the filter g[k, c], transformed
        m[i, j, t, k] = sum over c of (the 4x4 patch t of x[..., c], transformed)[i, j] * u[...]
        y[h, w, k] = the 4x4 products m[..., t, k], transformed; or the sum above, if not finite

Each transform is applied along both axes. Along one, for the pixels d and the taps g:

    m0 = (d0 - d2) * g0                 m2 = (d2 - d1) * (g0 - g1 + g2)     y0 = m0 + (m1 + m2) / 2
    m1 = (d1 + d2) * (g0 + g1 + g2)     m3 = (d3 - d1) * g2                 y1 = m3 + (m1 - m2) / 2

The gradient of the filter has the same products, with the block's gradient y in the filter's place.
They are summed over all the blocks, and only then transformed:

    m0 = (d0 - d2) * y0                 m2 = (d2 - d1) * (y0 - y1)          g0 = m0 + (m1 + m2) / 2
    m1 = (d1 + d2) * (y0 + y1)          m3 = (d3 - d1) * y1                 g1 = (m1 - m2) / 2
                                                                            g2 = m3 + (m1 + m2) / 2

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
from axloom.compiler.simplify.recomputation import or_direct_sum
from axloom.hardware import Target
from axloom.ir.axes import is_unguarded, offset, point_of, real_axes, ties
from axloom.ir.checks import can_raise
from axloom.ir.contraction import tiled_contraction
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read, Tensor, call, index_value, select, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, ceil_div, dense_strides, hint, stride_along
from axloom.ir.rewrite import Rewriter

_Line: TypeAlias = Callable[[Index], Expr]
"""The values along one axis."""
_Square: TypeAlias = Callable[[Sequence[Index]], Expr]
"""The values along both."""
_Transform: TypeAlias = Callable[[Index, _Line], Expr]
_Readers: TypeAlias = Mapping[Tensor, Sequence[Node]]

_MOST_CANCELLATION = 2.0**-18
"""An output that is a smaller part of its products is computed directly. With 2**-15, chance
cancellations made ResNet-50 a tenth slower."""


def with_winograd(
    graph: Graph,
    constants: Constants | None,
    target: Target,
    is_spared: Callable[[Compute], object],
) -> tuple[Graph, Constants | None, list[Tensor]]:
    """Rewrite the convolutions that gain. The filters of frozen weights join `constants`. The last
    result lists the filters that each call makes."""
    frozen = constants.tensors if constants else frozenset()
    readers: dict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    nodes: list[Node] = []
    folded: list[Compute] = []
    barriers, fresh = set(graph.barriers), list[Tensor]()
    for node in graph.nodes:
        found = _as_convolution(node, readers)
        is_frozen = found is not None and found.other.tensor in frozen
        if not found or is_spared(found.node) or not _pays(found, is_frozen, target):
            nodes.append(node)
            continue
        if found.is_gradient:
            steps = _filter_gradient(found)
        elif is_frozen:
            made, filters, _ = _filters(found, is_frozen)
            folded += made
            steps = _convolved(found, filters, found.other)
        else:
            made, filters, weight = _filters(found, is_frozen)
            steps = [*made, *_convolved(found, filters, weight)]
            fresh.append(filters)
        nodes += steps
        # A transposition is quick only in a kernel of its own, where it moves whole squares.
        barriers.update(each.result for each in steps if each.result.strides is not None)
    state = [each.result for each in folded if each.result.strides is not None]
    graph = replace(
        graph, inputs=(*graph.inputs, *state), nodes=tuple(nodes), barriers=frozenset(barriers)
    )
    return graph, constants and Constants(frozen.union(state), (*constants.nodes, *folded)), fresh


@dataclass(frozen=True)
class _Convolution:
    node: Reduce
    pixel: Expr
    other: Read
    """The weight, or the result's gradient if this is the weight's."""
    batch: tuple[Var, ...]
    area: tuple[Var, ...]
    taps: tuple[Var, ...]
    """One for each of the two axes of `area`."""
    inputs: Var
    outputs: Var
    """The loops over the channels."""
    is_channels_last: bool
    """Whether the result, and the maps that will be fused with it, lie with the channels last."""
    is_flipped: bool
    """Whether a tap reads the pixel at `axis - tap`, as in the gradient of the image."""

    @property
    def is_gradient(self) -> bool:
        return self.taps[0] in self.node.axes

    @property
    def blocks(self) -> list[Index]:
        return [ceil_div(axis.extent, 2) for axis in self.area]

    def shift(self, tap: Index) -> Index:
        """Where in its window a tap lies. The same function gives the tap that lies at a place."""
        return 2 - tap if self.is_flipped else tap

    def padded(self) -> Map:
        """The image with its padding, out to whole blocks, and with the channels last."""
        position = [Var(axis.name, 2 * count + 2) for axis, count in zip(self.area, self.blocks)]
        inside = [c for a, p in zip(self.area, position) for c in (a.extent + 1 - p, a.extent - 1)]
        moved = dict(zip((*self.area, *self.taps), (*position, self.shift(0), self.shift(0))))
        body = when(inside, Rewriter(moved)(self.pixel), 0)
        return self.map("padded", (*self.batch, *position, self.inputs), body, is_pinned=True)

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
    node = found.node
    for (image, rest), step in itertools.product((found.factors, found.factors[::-1]), (1, -1)):
        other, pixel = rest.stored, image.value
        if not (other and other.to(DType.FLOAT32) is rest.value and is_unguarded(other)):
            continue
        for pixels, filters in ((image.axes, found.terms), (found.terms, image.axes)):
            windows = {
                axis: tap
                for axis, tap in itertools.product(pixels, filters)
                if tap.extent == 3 and Rewriter({axis: axis + step * tap, tap: 0})(pixel) is pixel
            }
            if (
                len(windows) == len(set(windows.values())) == 2
                and len(filters) == 3
                and len(rest.axes) == 1
                and len(real_axes(node.axes)) == len(image.axes) + 1
                and all(isinstance(loop.extent, int) for loop in (*filters, *rest.axes))
            ):
                batch = tuple(axis for axis in pixels if axis not in windows)
                area, taps = tuple(windows), tuple(windows.values())
                (inputs,), (outputs,) = set(filters).difference(taps), rest.axes
                is_last = _stays_contiguous(node, outputs, readers)
                return _Convolution(
                    node, pixel, other, batch, area, taps, inputs, outputs, is_last, step < 0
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
    streaming = costs.WEIGHT_STREAM_CYCLES * each.other.dtype.itemsize / DType.FLOAT32.itemsize
    direct = 9 * inputs * outputs * max(pixels / (2 * lanes), streaming)
    cycles = 16 * pairs * max(blocks / (2 * lanes), costs.WEIGHT_STREAM_CYCLES)
    cycles += blocks * (inputs + outputs) * costs.WINOGRAD_BLOCK_CYCLES / lanes
    if not is_frozen:
        cycles += pairs * costs.WINOGRAD_FILTER_CYCLES
    if not (each.is_channels_last or each.is_gradient):
        cycles += pixels * (inputs + outputs) * costs.IMAGE_TRANSPOSE_CYCLES
    return outputs >= lanes and cycles * costs.WINOGRAD_MARGIN < direct


def _filters(each: _Convolution, is_frozen: bool) -> tuple[list[Map], Tensor, Read]:
    """The nodes that transform the weights, their result, and a read of the weights that is
    contiguous along the outputs."""
    c, k, (a, b), i, j = each.inputs, each.outputs, each.taps, Var("i", 4), Var("j", 4)
    nodes, weight = [], each.other
    if stride_along(offset(weight), k) != 1:
        nodes.append(each.map("taps", (c, a, b, k), weight, is_pinned=not is_frozen))
        weight = nodes[0].result[c, a, b, k]

    def tap(at: Sequence[Index]) -> Expr:
        return Rewriter(dict(zip(each.taps, map(each.shift, at))))(weight).to(DType.FLOAT32)

    body = _along_both(_filter_point, (i, j), tap)
    filters = each.map("filters", (i, j, c, k), body, is_pinned=True)
    return [*nodes, filters], filters.result, weight


def _convolved(each: _Convolution, filters: Tensor, weight: Read) -> list[Compute]:
    """The nodes that replace a convolution. Only a recomputation reads `weight`."""
    node, batch, inputs, outputs = each.node, each.batch, each.inputs, each.outputs
    points, blocks = (Var("i", 4), Var("j", 4)), [Var("block", count) for count in each.blocks]
    padded = each.padded()
    pixel = _in_block(padded.result[padded.axes], padded.axes[-3:-1], blocks)
    term = _along_both(_image_point, points, pixel) * filters[(*points, inputs, outputs)]
    products = _sum(each, (*points, *batch, *blocks, outputs), [inputs], term)

    within = [Var("within", 2) for _ in blocks]
    direct = pixel([at + each.shift(tap) for at, tap in zip(within, each.taps)])
    direct *= weight.to(DType.FLOAT32)
    value = _transformed(products, _result_point, _result_magnitude, within)
    value = or_direct_sum(value, (*each.taps, inputs), direct)

    # Where the blocks do not tile the result as it lies, they are stored before it is cut out.
    is_tiled = each.is_channels_last and all(axis.extent % 2 == 0 for axis in each.area)
    pairs = [loop for pair in zip(blocks, within) for loop in pair]
    whole = each.map("blocks", (*batch, *pairs, outputs), value, is_pinned=not is_tiled)
    cut = whole.result[(*batch, *(i for a in each.area for i in (a // 2, a % 2)), outputs)]
    return [padded, products, whole, Map(node.results, node.axes, (cut,), node.origins)]


def _filter_gradient(each: _Convolution) -> list[Compute]:
    """The nodes that replace the gradient of a convolution's weight."""
    node, batch, area, inputs, outputs = each.node, each.batch, each.area, each.inputs, each.outputs
    points, blocks = (Var("i", 4), Var("j", 4)), [Var("block", count) for count in each.blocks]
    nodes: list[Compute] = [padded := each.padded()]
    gradient: Expr = each.other
    position = area
    if stride_along(offset(each.other), outputs) != 1 or any(a.extent % 2 != 0 for a in area):
        position = tuple(Var(axis.name, 2 * count) for axis, count in zip(area, each.blocks))
        inside = [axis.extent - 1 - at for axis, at in zip(area, position)]
        body = when(inside, Rewriter(dict(zip(area, position)))(gradient), 0)
        nodes.append(each.map("gradient", (*batch, *position, outputs), body, is_pinned=True))
        gradient = nodes[-1].result[nodes[-1].axes]
    pixel = _in_block(padded.result[padded.axes], padded.axes[-3:-1], blocks)
    term = _along_both(_image_point, points, pixel)
    term *= _along_both(_gradient_point, points, _in_block(gradient, position, blocks))

    # Vectors lie along the inputs if the result does. Otherwise it is transposed afterwards.
    is_along_inputs = stride_along(offset(node.result[node.axes]), inputs) == 1
    rows, columns = (outputs, inputs) if is_along_inputs else (inputs, outputs)
    products = _sum(each, (*points, rows, columns), [*batch, *blocks], term)
    places = [each.shift(tap) for tap in each.taps]
    direct: Expr = padded.result[(*batch, area[0] + places[0], area[1] + places[1], inputs)]
    direct *= Rewriter(dict(zip(position, area)))(gradient).to(DType.FLOAT32)
    value = _transformed(products, _tap_point, _tap_magnitude, places)
    value = or_direct_sum(value, (*batch, *area), direct)
    taps = each.map("taps", (rows, *each.taps, columns), value, is_pinned=not is_along_inputs)
    last = Map(node.results, node.axes, (taps.result[taps.axes],), node.origins)
    return [*nodes, products, taps, last]


def _in_block(image: Expr, area: Sequence[Var], blocks: Sequence[Var]) -> _Square:
    def pixel(at: Sequence[Index]) -> Expr:
        position = (2 * block + index for block, index in zip(point_of(blocks), at))
        return Rewriter(dict(zip(area, position)))(image).to(DType.FLOAT32)

    return pixel


def _sum(each: _Convolution, axes: Sequence[Var], over: Sequence[Var], term: Expr) -> Reduce:
    # A gradient's sums are too deep for one task to hold the factors of all sixteen.
    results = each.map("products", axes, term, is_pinned=each.is_gradient).results
    return replace(each.node, results=results, axes=tuple(axes), bodies=(term,), over=tuple(over))


def _transformed(
    products: Reduce, transform: _Transform, magnitude: _Transform, points: Sequence[Index]
) -> Expr:
    """An element of the result, or NaN if cancellation has taken most of its bits."""

    def product(at: Sequence[Index]) -> Expr:
        return products.result[(*at, *point_of(products.axes[2:]))]

    value = _along_both(transform, points, product)
    largest = _along_both(magnitude, points, lambda at: abs(product(at)))
    return select(abs(value) < largest * _MOST_CANCELLATION, math.nan, value)


def _along_both(transform: _Transform, points: Sequence[Index], value: _Square) -> Expr:
    return transform(points[0], lambda row: transform(points[1], lambda at: value((row, at))))


def _image_point(i: Index, d: _Line) -> Expr:
    return call("fma", _table(i, (-1, 1, -1, -1)), d((5 - i) // 2), d(i))


def _filter_point(i: Index, g: _Line) -> Expr:
    ends = call("fma", _table(i, (1, 1, 1, 0)), g(0), _table(i, (0, 1, 1, 1)) * g(2))
    return call("fma", _table(i, (0, 1, -1, 0)), g(1), ends)


def _result_point(i: Index, m: _Line) -> Expr:
    return call("fma", 0.5, call("fma", _table(i, (1, -1)), m(2), m(1)), m(3 * i))


def _result_magnitude(i: Index, m: _Line) -> Expr:
    return m(1) + m(2) + m(3 * i)


def _gradient_point(i: Index, y: _Line) -> Expr:
    return call("fma", _table(i, (0, 1, -1, 0)), y(1), y(i // 3))


def _tap_point(i: Index, m: _Line) -> Expr:
    middle = call("fma", _table(i, (1, -1, 1)), m(2), m(1))
    return call("fma", _table(i, (1, 0, 1)), m(3 * (i // 2)), middle * 0.5)


def _tap_magnitude(i: Index, m: _Line) -> Expr:
    return m(1) + m(2) + m(3 * (i // 2))


def _table(i: Index, values: Sequence[int]) -> Expr:
    """`values[i]` in float32, for values from -1 to 2. Each takes two bits of a constant."""
    bits = sum((value + 1) << (2 * number) for number, value in enumerate(values))
    return ((call("shift_right", bits, index_value(2 * i)) & 3) - 1).to(DType.FLOAT32)
