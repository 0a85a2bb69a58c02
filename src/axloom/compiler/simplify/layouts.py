"""Choose one layout for the images in a graph: as they are, or channels last.

    t[n, c, h, w] = conv(x)                 t[n, h, w, c] = conv(x)
    y[n, c, h, w] = relu(t[...])     =>     y[n, h, w, c] = relu(t[n, h, w, c])

Vectors along channels are full whatever the image's size, stride or border. The change is legal
because a tensor's axes and all reads of it are permuted alike. A pinned tensor keeps its layout, so
the kernel that reads or writes it transposes.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

from axloom import costs
from axloom.hardware import Target
from axloom.ir.axes import is_window, offset, point_of, real_axes
from axloom.ir.checks import may_raise
from axloom.ir.contraction import is_sum_of_products, narrowed, tiled_contraction
from axloom.ir.expr import Expr, Read, Tensor, When, reads_in, walk, when
from axloom.ir.graph import Compute, Graph, Map, Node, Reduce, example_count
from axloom.ir.index import Index, Var, bounds_of, hint, is_within, stride_along, variables_of
from axloom.ir.rewrite import Rewriter, redirecting

_Axis: TypeAlias = tuple[Tensor, int]
_T = TypeVar("_T")


@dataclass(frozen=True)
class _Convolution:
    node: Reduce
    image: Read
    weight: Expr
    channel: Var
    """The result's channel axis."""
    is_depthwise: bool

    @property
    def channel_axes(self) -> Iterator[_Axis]:
        yield self.node.result, self.node.axes.index(self.channel)
        own = {self.channel} if self.is_depthwise else set(self.node.over)
        for number, index in enumerate(self.image.at):
            if variables_of(index) and variables_of(index) <= own:
                yield self.image.tensor, number


def choose_layouts(graph: Graph, constants: Container[Tensor], target: Target) -> Graph:
    convolutions = {node: found for node in graph.nodes if (found := _as_convolution(node))}
    if not convolutions:
        return graph
    seeds = (axis for each in convolutions.values() for axis in each.channel_axes)
    channels = _channel_axes(graph.nodes, seeds)
    plain = (node.results for node in graph.nodes if isinstance(node, Map | Reduce))
    free = {t for results in plain if all(t.strides is None for t in results) for t in results}
    moved = {tensor: number for tensor, number in channels.items() if tensor in free}
    saved = sum(_cycles_saved(each, constants, target) for each in convolutions.values())
    for tensor in channels.keys() - moved.keys():
        if sum(extent != 1 for extent in tensor.shape) > 1:
            is_last = tensor.layout[channels[tensor]] == 1
            saved += hint(tensor.size) * (
                costs.IMAGE_TRANSPOSE_CYCLES if is_last else -costs.IMAGE_TRANSPOSE_CYCLES
            )
    moved = moved if saved > 0 else {}
    nodes: list[Node] = []
    for node in graph.nodes:
        found = convolutions.get(node)
        is_across = found and (saved > 0 or _suits_channel_vectors(found, constants, target))
        if found and is_across and (padded := with_padded_image(found.node, found.image)):
            nodes += padded
            if saved > 0:
                own = (n for tensor, n in found.channel_axes if tensor is found.image.tensor)
                moved.update(zip(padded[0].results, own))
        else:
            nodes.append(node)
    return replace(graph, nodes=tuple(_with_axes_last(nodes, moved)))


def _as_convolution(node: Node) -> _Convolution | None:
    """Match a sum of products with pixels on one side, and only channels and taps on the other."""
    if not is_sum_of_products(node):
        return None
    sides, axes = node.bodies[0].operands, real_axes(node.axes)
    for pixels, weight in (sides, sides[::-1]):
        own, reads = weight.variables.intersection(axes), reads_in([pixels])
        is_plain = len(reads) == len(reads_in([weight])) == 1 and not reads[0].children
        if len(own) != 1 or axes[-1] in own or not is_plain:
            continue
        (channel,), (image,) = own, reads
        has_window = any(is_window(index, node) for index in image.at)
        is_depthwise = channel in image.variables
        is_dense = not is_depthwise and (has_window or len(axes) > 2) and tiled_contraction(node)
        if is_dense or (is_depthwise and has_window):
            return _Convolution(node, image, weight, channel, is_depthwise)
    return None


def _suits_channel_vectors(
    each: _Convolution, constants: Container[Tensor], target: Target
) -> bool:
    """Whether vectors along channels win even if the result must then be transposed."""
    transposing = costs.IMAGE_TRANSPOSE_CYCLES * hint(each.node.result.size)
    return not each.is_depthwise and _cycles_saved(each, constants, target) > transposing


def _cycles_saved(each: _Convolution, constants: Container[Tensor], target: Target) -> float:
    """The estimated gain from vectors along channels, over vectors along pixels."""
    node, lanes = each.node, target.lanes(each.node.result.dtype.itemsize)
    axes, depth = real_axes(node.axes), example_count(node.over)
    pixels = example_count(axes[axes.index(each.channel) + 1 :])
    step = stride_along(offset(each.image), axes[-1])

    def multiplying(length: int) -> float:
        return hint(node.iterations) / max(length, 1) * math.ceil(length / lanes) * lanes / 16

    channels, row = hint(each.channel.extent), hint(axes[-1].extent)
    if each.is_depthwise:
        along_rows = 3 * multiplying(row)  # Each load is unaligned, and many are masked.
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


def _with_axes_last(nodes: Iterable[Node], moved: dict[Tensor, int]) -> Iterator[Node]:
    new: dict[Tensor, Tensor] = {}
    numbers: dict[Tensor, int] = {}
    reindex = redirecting(new, lambda read: _with_last(read.at, numbers[read.tensor]))
    for node in nodes:
        if isinstance(node, Compute) and not new.keys().isdisjoint(node.inputs):
            node = node.rewritten(Rewriter(replace=reindex))
        if isinstance(node, Compute) and (number := moved.get(node.result)) is not None:
            results = tuple(replace(t, shape=_with_last(t.shape, number)) for t in node.results)
            new.update(zip(node.results, results))
            numbers.update(dict.fromkeys(node.results, number))
            node = replace(node, results=results, axes=_with_last(node.axes, number))
        yield node


def _with_last(items: tuple[_T, ...], number: int) -> tuple[_T, ...]:
    return (*items[:number], *items[number + 1 :], items[number])


def with_padded_image(node: Reduce, image: Read) -> tuple[Map, Reduce] | None:
    """Pad a convolution's image beforehand, so that its windows can be read without guards.

        y[i] = sum over k of (x[i + k - 1] if inside else 0) * w[k]
        =>  p[j] = x[j - 1] if inside else 0;    y[i] = sum over k of p[i + k] * w[k]

    Returns None unless the only guard is a test of the image's own indices, with one fill for all.
    """
    choices = [expr for expr in walk(node.bodies) if isinstance(expr, When)]
    if len(choices) != 1 or choices[0].otherwise.variables:
        return None
    (choice,) = choices
    if choice.then is not image.to(choice.dtype) or may_raise([choice.otherwise]):
        return None
    _, fill = narrowed(choice).operands  # The copy is as narrow as the image, if the fill allows.
    axes: list[Var] = []
    at: list[Index] = []
    source: list[Index] = []
    conditions: dict[Index, Index] = {}
    for number, (index, extent) in enumerate(zip(image.at, image.tensor.shape)):
        low, high = bounds_of(index)
        if low is None or high is None:
            return None
        axes.append(Var(f"i{number}", high - low + 1))
        at.append(index - low)
        source.append(position := point_of(axes[-1:])[0] + low)
        for condition in choice.conditions if variables_of(index) else ():
            for sign in (1, -1):
                if not variables_of(rest := condition - sign * index):
                    conditions[condition] = rest + sign * position
        # The copy also reads between the windows, so it must not rely on their bounds.
        if not is_within(position, extent):
            conditions |= {position: position, extent - 1 - position: extent - 1 - position}
    if not all(condition in conditions for condition in choice.conditions):
        return None
    padded = Tensor(f"{image.tensor.name}_padded", tuple(a.extent for a in axes), fill.dtype)
    body = when(conditions.values(), image.tensor[tuple(source)].to(fill.dtype), fill)
    read = padded[tuple(at)].to(choice.dtype)
    rewriter = Rewriter(replace=lambda expr: read if expr is choice else expr)
    return Map((padded,), tuple(axes), (body,), node.origins), node.rewritten(rewriter)
