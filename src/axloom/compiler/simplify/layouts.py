"""Choose one layout for the images in a graph: as they are, or channels last.

    t[n, c, h, w] = conv(x)                 t[n, h, w, c] = conv(x)
    y[n, c, h, w] = relu(t[...])     =>     y[n, h, w, c] = relu(t[n, h, w, c])

Vectors along channels are full whatever the image's size, stride or border. The change is legal
because a tensor's axes and all reads of it are permuted alike. A pinned tensor keeps its layout, so
the kernel that reads or writes it transposes.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from axloom import costs
from axloom.compiler.simplify.axis_order import with_axes_last
from axloom.compiler.simplify.padding import with_padded_image
from axloom.hardware import Target
from axloom.ir.axes import is_window, offset, real_axes
from axloom.ir.builder import copy_into
from axloom.ir.contraction import is_sum_of_products, tiled_contraction, tiled_factors
from axloom.ir.expr import Expr, Read, Tensor, reads_in
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, hint, stride_along, variables_of
from axloom.ir.work import example_step

_Axis: TypeAlias = tuple[Tensor, int]
_Moved: TypeAlias = dict[Tensor, tuple[int, ...]]
"""The axes of each tensor that become its last."""


@dataclass(frozen=True)
class _Convolution:
    node: Reduce
    image: Read
    weight: Expr
    channel: Var
    """The result's channel axis."""
    is_depthwise: bool
    taps: tuple[Var, ...] = ()
    """The result's axes over the taps, if it is every window of a transposed convolution."""
    groups: tuple[Var, ...] = ()
    """The result's axis over the groups of channels, if there is one."""

    @property
    def channel_axes(self) -> Iterator[_Axis]:
        yield self.node.result, self.node.axes.index(self.channel)
        own = {self.channel} if self.is_depthwise else {*self.node.over, *self.groups}
        for number, index in enumerate(self.image.at):
            if variables_of(index) and variables_of(index) <= own:
                yield self.image.tensor, number


@dataclass(frozen=True)
class _WeightGradient:
    """A sum over pixels, of the products of an image's windows with another image."""

    node: Reduce
    image: Read
    channel_axes: tuple[_Axis, ...]


_Layer: TypeAlias = _Convolution | _WeightGradient


def choose_layouts(graph: Graph, constants: Container[Tensor], target: Target) -> Graph:
    found = (_as_weight_gradient(node) or _as_convolution(node, graph) for node in graph.nodes)
    layers: dict[Node, _Layer] = {each.node: each for each in found if each}
    if not layers:
        return graph
    moved, saved = _channels_last(graph, list(layers.values()), constants, target)
    moved = moved if saved > 0 else {}
    nodes: list[Node] = []
    for node in graph.nodes:
        each = layers.get(node)
        is_padded = each and _reads_in_place(each, saved > 0, constants, target)
        if not (each and is_padded and (padded := with_padded_image(each.node, each.image))):
            nodes.append(node)
            continue
        nodes += padded
        if saved > 0 or (isinstance(each, _Convolution) and not each.is_depthwise):
            numbers = ((n,) for tensor, n in each.channel_axes if tensor is each.image.tensor)
            moved.update(zip(padded[0].results, numbers))
    graph = with_axes_last(replace(graph, nodes=tuple(nodes)), lambda n: moved.get(n.result))
    return _with_gradients_in_order(graph) if saved > 0 else graph


def _with_gradients_in_order(graph: Graph) -> Graph:
    """Order the taps and channels of a weight's gradient as they lie in the image, so that a tile
    reads adjacent elements. A pinned one is transposed afterwards, if that is little work."""
    nodes: list[Node] = []
    moved: _Moved = {}
    for node in graph.nodes:
        nodes.append(node)
        each = _as_weight_gradient(node)
        if not (each and (factors := tiled_factors(each.node))):
            continue
        sums, at = each.node.result, offset(each.image)
        longest = max(factor.length for factor in factors)
        if sums.strides and example_count(each.node.over) >= costs.CHUNKED_DEPTH * longest:
            sums = replace(sums, strides=None)
            copy = copy_into(each.node.result, sums, node.origins)
            nodes[-1:] = replace(each.node, results=(sums,)), copy
        if sums.strides is None:
            own = next(f.axes for f in factors if each.image.variables.issuperset(f.axes))
            ordered = sorted(own, key=lambda axis: -example_step(at, axis))
            moved[sums] = tuple(map(each.node.axes.index, ordered))
    return with_axes_last(replace(graph, nodes=tuple(nodes)), lambda n: moved.get(n.result))


def _channels_last(
    graph: Graph, layers: Sequence[_Layer], constants: Container[Tensor], target: Target
) -> tuple[_Moved, float]:
    """The axes to move, and the cycles that moving them would save."""
    channels = _channel_axes(graph.nodes, (axis for each in layers for axis in each.channel_axes))
    plain = (node.results for node in graph.nodes if isinstance(node, Map | Reduce))
    free = {t for results in plain if all(t.strides is None for t in results) for t in results}
    others = (node for node in graph.nodes if not isinstance(node, Map | Reduce))
    fixed = {*graph.needed, *(tensor for node in others for tensor in node.inputs)}
    convolutions = [each for each in layers if isinstance(each, _Convolution)]
    free |= graph.barriers.intersection(each.node.result for each in convolutions) - fixed
    moved: _Moved = {tensor: (number,) for tensor, number in channels.items() if tensor in free}
    saved = sum(_cycles_saved(each, constants, target) for each in convolutions)
    for tensor in channels.keys() - moved.keys():
        if sum(extent != 1 for extent in tensor.shape) > 1:
            is_last = tensor.layout[channels[tensor]] == 1
            saved += hint(tensor.size) * (
                costs.IMAGE_TRANSPOSE_CYCLES if is_last else -costs.IMAGE_TRANSPOSE_CYCLES
            )
    for each in layers:
        if isinstance(each, _WeightGradient):
            moved.pop(each.node.result, None)
        elif each.node.result in moved:
            last = *each.groups, *each.taps, each.channel
            moved[each.node.result] = tuple(map(each.node.axes.index, last))
    return moved, saved


def _reads_in_place(
    each: _Layer, is_last: bool, constants: Container[Tensor], target: Target
) -> bool:
    """Whether its windows are best read from a padded image, rather than masked or copied out."""
    if isinstance(each, _WeightGradient):
        return tiled_contraction(each.node) is not None
    return is_last or _is_wide(each) or _suits_channel_vectors(each, constants, target)


def _as_convolution(node: Node, graph: Graph) -> _Convolution | None:
    """Match a sum of products with pixels on one side, and only channels and taps on the other."""
    if not is_sum_of_products(node):
        return None
    sides, axes = node.bodies[0].operands, real_axes(node.axes)
    for pixels, weight in (sides, sides[::-1]):
        own, reads = [axis for axis in axes if axis in weight.variables], reads_in([pixels])
        is_plain = len(reads) == len(reads_in([weight])) == 1 and not reads[0].children
        groups = own[:1] if len(own) == 2 and pixels.variables & {*own} == {own[0]} else []
        own = own[len(groups) :]
        has_taps = node.result in graph.barriers and pixels.variables.isdisjoint(own)
        if not (own and is_plain) or (len(own) > 1 and not has_taps) or axes[-1] in own:
            continue
        (channel, *taps), (image,) = own, reads
        spatial = (index for index in image.at if variables_of(index).isdisjoint(groups))
        has_window = any(is_window(index, node) for index in spatial)
        is_depthwise = channel in image.variables
        has_pixels = has_window or (len(axes) > 2 and not groups)
        is_dense = not is_depthwise and has_pixels and tiled_contraction(node)
        if is_dense or (is_depthwise and has_window):
            return _Convolution(
                node, image, weight, channel, is_depthwise, tuple(taps), tuple(groups)
            )
    return None


def _as_weight_gradient(node: Node) -> _WeightGradient | None:
    """It has the form of a convolution, with the parts of the batch and the channels exchanged, and
    those of the pixels and the taps. So only the sizes and the order of the axes tell it apart."""
    if not is_sum_of_products(node) or len(node.reads) != 2 or any(r.children for r in node.reads):
        return None
    groups = frozenset(node.axes).intersection(*(read.variables for read in node.reads))

    def windows(read: Read) -> list[Index]:
        return [i for i in read.at if is_window(i, node) and groups.isdisjoint(variables_of(i))]

    other, image = sorted(node.reads, key=lambda read: len(windows(read)))
    sliding = {loop for index in windows(image) for loop in variables_of(index)}
    taps, pixels = sliding.intersection(node.axes), sliding.intersection(node.over)
    batch = variables_of(image.at[0]) if len(image.at) - len(windows(image)) > 1 else ()
    if batch and sliding.isdisjoint(batch):
        is_gradient = sliding and set(node.over).issuperset(batch)
    else:
        is_gradient = example_count(pixels) > example_count(taps)
    channels = tuple(
        (read.tensor, number)
        for read in (image, other)
        for number, index in enumerate(read.at)
        if variables_of(index) and variables_of(index) <= set(node.axes) - taps
    )
    return _WeightGradient(node, image, channels) if is_gradient else None


def _is_wide(each: _Convolution) -> bool:
    """Whether it is depthwise, with large windows that move along a row a pixel at a time."""
    step = stride_along(offset(each.image), real_axes(each.node.axes)[-1])
    return each.is_depthwise and step == 1 and example_count(each.node.over) >= costs.WIDE_WINDOW


def _suits_channel_vectors(
    each: _Convolution, constants: Container[Tensor], target: Target
) -> bool:
    """Whether vectors along channels win even if the image and the result must be transposed."""
    sizes = each.node.result.size + each.image.tensor.size
    transposing = costs.IMAGE_TRANSPOSE_CYCLES * hint(sizes)
    return (
        not (each.is_depthwise or each.taps)
        and _cycles_saved(each, constants, target) > transposing
    )


def _cycles_saved(each: _Convolution, constants: Container[Tensor], target: Target) -> float:
    """The estimated gain from vectors along channels, over vectors along pixels."""
    node, lanes = each.node, target.lanes(each.node.result.dtype.itemsize)
    axes, depth = real_axes(node.axes), example_count(node.over)
    pixels = example_count(axes[axes.index(each.channel) + len(each.taps) + 1 :])
    step = stride_along(offset(each.image), axes[-1])

    def multiplying(length: int) -> float:
        return hint(node.iterations) / max(length, 1) * math.ceil(length / lanes) * lanes / 16

    channels, row = example_count((each.channel, *each.taps)), hint(axes[-1].extent)
    if each.is_depthwise:
        # Each load is unaligned, and many are masked. But a wide window uses each many times.
        along_rows = (1.5 if _is_wide(each) else 3) * multiplying(row)
        return (
            along_rows
            - 1.5 * multiplying(channels)
            - costs.IMAGE_COPY_CYCLES * hint(each.image.tensor.size)
        )
    windows = hint(node.iterations) / max(channels, 1)
    saved = multiplying(pixels) - multiplying(channels)
    saved += windows * (costs.IMAGE_COPY_CYCLES if step == 1 else costs.IMAGE_GATHER_CYCLES)
    is_frozen = all(read.tensor in constants for read in reads_in([each.weight]))
    return saved if is_frozen else saved - costs.IMAGE_TRANSPOSE_CYCLES * channels * depth


def _channel_axes(nodes: Iterable[Node], seeds: Iterable[_Axis]) -> dict[Tensor, int]:
    """Propagate `seeds` along unit-stride loops. Returns the axis of each tensor that gets one."""
    loops_at: dict[_Axis, list[list[_Axis]]] = {}
    for node in nodes:
        if not isinstance(node, Compute):
            continue
        walked: dict[Var, list[_Axis]] = {
            axis: [(result, number) for result in node.results]
            for number, axis in enumerate(node.axes)
        }
        for read in node.reads:
            for number, index in enumerate(read.at):
                for loop in (v for v in variables_of(index) if stride_along(index, v) == 1):
                    walked.setdefault(loop, []).append((read.tensor, number))
        for together in walked.values():
            for axis in together:
                loops_at.setdefault(axis, []).append(together)
    pending = list(seeds)
    reached: dict[Tensor, set[int]] = {}
    while pending:
        tensor, number = axis = pending.pop()
        reached.setdefault(tensor, set()).add(number)
        pending += (other for together in loops_at.pop(axis, ()) for other in together)
    return {tensor: min(numbers) for tensor, numbers in reached.items() if len(numbers) == 1}
