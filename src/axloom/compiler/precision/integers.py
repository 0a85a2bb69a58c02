"""Rewrites a layer as a sum of int8 products, with scales outside the sum and no calibration.

    y[i, j] = sum over k of x[i, k] * w[j, k]
    =>  y[i, j] = float32(sum over k of int32(qx[i, k]) * int32(qw[j, k])) * sw[j] * sx[i]

Each row has one scale, from its greatest magnitude. A transformer's rows have a few channels far
larger than the rest, which would leave the others no bits. So both factors are first *rotated* by
the same Hadamard matrix, in blocks of 64 channels. That changes no dot product, and spreads each
large channel over its block. An image that cannot be negative is not rotated, and is unsigned.

For int4, each block of a weight keeps 16 evenly spaced levels of the 256. Its step and its lowest
level are integers too, so a block decodes to bytes, and no scale enters the sum.

Only exactly rounded operations make the weights, so every machine gives the same bits.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from axloom import costs
from axloom.compiler.precision.layers import Layer
from axloom.ir.axes import point_of
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import MAX, MIN, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read, Tensor, call, index_value, when
from axloom.ir.graph import Map, example_count
from axloom.ir.index import Index, Var, ceil_div, unflatten
from axloom.ir.rewrite import Rewriter

_Element: TypeAlias = Callable[[Point], Expr]

_LEAST_PEAK = 1e-35
"""A row of zeros gets a scale whose inverse is still finite."""
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, which the low bits of the sum then hold."""
_EACH_BYTE = 0x01010101
_MIDDLE = 128


@dataclass(frozen=True)
class _Rows:
    """A factor as a tensor of (*rows, *others, block, channel), before it is rounded."""

    shape: tuple[Index, ...]
    rank: int
    """How many leading axes are rows, which each have a scale."""
    element: _Element


@dataclass(frozen=True, eq=False)
class _Rounded:
    integer: _Element
    scales: Tensor
    stored: Mapping[str, Tensor]
    bias: int = 0
    """How much greater each integer is than the value that it stands for."""


class Quantiser:
    def __init__(self, build: GraphBuilder, nonnegative: Container[Tensor]) -> None:
        self._build, self._nonnegative = build, nonnegative
        self._made: dict[object, _Rounded] = {}
        """Siblings share their data, and a layer that runs twice shares its weight."""
        self._row_sums = functools.cache(self._summed_rows)
        self._pixel_loop = functools.cache(lambda axis, extent: Var(f"p{axis}", extent))

    def rewrite(self, layer: Layer, precision: str) -> Mapping[str, Tensor]:
        """Add the nodes that compute the layer's result. Returns their weights, by role."""
        build, node = self._build, layer.node
        is_unsigned = layer.is_convolution and layer.data.tensor in self._nonnegative
        channels = example_count(layer.channels)
        block = channels if is_unsigned else _block_length(channels, precision)
        data = self._data(layer, block, is_unsigned)
        weight = self._weight(layer, block, not is_unsigned, precision)
        taps = [tap.extent for tap in layer.taps]

        def term(i: Point, r: Point) -> list[Expr]:
            at = Rewriter(dict(zip((*node.axes, *layer.taps), (*i, *r))))
            pixel = (layer.data.at[axis] for axis in layer.windows)
            x = data.integer((*at.indices((*layer.rows, *pixel)), *r[-2:])).to(DType.INT32)
            w = weight.integer((*at.indices(layer.columns), *r)).to(DType.INT32)
            return [when(at.indices(layer.inside), x, 0) * w]

        over = (*taps, ceil_div(channels, block), block)
        (sums,) = build.reduce(node.result.shape, over, SUM, term)
        total: Expr = sums[point_of(node.axes)]
        if weight.bias:
            total -= self._row_sums(data)[layer.rows] * weight.bias
        scaled = total.to(DType.FLOAT32) * weight.scales[layer.columns] * data.scales[layer.rows]
        build.extend([Map(node.results, node.axes, (scaled,), node.origins)])
        return weight.stored

    def _data(self, layer: Layer, block: int, is_unsigned: bool) -> _Rounded:
        tensor = layer.data.tensor
        pixels = {axis: self._pixel_loop(axis, tensor.shape[axis]) for axis in layer.windows}
        read = tensor[tuple(pixels.get(axis, index) for axis, index in enumerate(layer.data.at))]
        key = read, layer.rows, layer.channels, block, is_unsigned
        if key not in self._made:
            rows = _in_blocks(read, layer.rows, list(pixels.values()), layer.channels, block)
            # The rotation multiplies a dot product by the block's length.
            rows = rows if is_unsigned else self._rotated(rows, 1 / block)
            self._made[key] = self._bytes(rows, DType.UINT8 if is_unsigned else DType.INT8)
        return self._made[key]

    def _weight(self, layer: Layer, block: int, rotates: bool, precision: str) -> _Rounded:
        key = layer.weight, layer.columns, layer.taps, layer.channels, block, rotates, precision
        if key not in self._made:
            rows = _in_blocks(layer.weight, layer.columns, layer.taps, layer.channels, block)
            rows = self._rotated(rows, 1) if rotates else rows
            is_int4 = precision == "int4"
            self._made[key] = self._nibbles(rows) if is_int4 else self._bytes(rows, DType.INT8)
        return self._made[key]

    def _rotated(self, rows: _Rows, factor: float) -> _Rows:
        """Times Kronecker powers of the 4x4 Hadamard matrix with -1 on its diagonal. Its rows have
        equal sums, so a mean, such as a GELU's results have, stays spread out too."""
        values = self._build.map(rows.shape, lambda i: rows.element(i) * factor)
        distance = 1
        while distance != rows.shape[-1]:
            values = self._build.map(rows.shape, functools.partial(_mixed, values, distance))
            distance *= 4
        return replace(rows, element=values.__getitem__)

    def _scales(self, rows: _Rows, highest: float) -> tuple[Tensor, _Element]:
        """Each row's scale, and the elements divided by it. A NaN or an infinity spreads to the
        scale, and from there to every result of its row."""
        build, kept = self._build, rows.shape[: rows.rank]

        def magnitude(i: Point, r: Point) -> list[Expr]:
            """As integers, floats keep their order, and NaN is the greatest."""
            return [rows.element((*i, *r)).bitcast(DType.INT32) & DType.INT32.highest]

        (peaks,) = build.reduce(kept, rows.shape[rows.rank :], MAX, magnitude)
        scales = build.map(
            kept, lambda i: call("max", peaks[i].bitcast(DType.FLOAT32), _LEAST_PEAK) / highest
        )
        inverse = build.map(kept, lambda i: 1 / scales[i])
        return scales, lambda i: rows.element(i) * inverse[i[: rows.rank]]

    def _bytes(self, rows: _Rows, dtype: DType) -> _Rounded:
        scales, scaled = self._scales(rows, dtype.highest)
        values = self._build.map(rows.shape, lambda i: _whole(scaled(i)).to(dtype))
        return _Rounded(values.__getitem__, scales, {"int8": values, "scales": scales})

    def _nibbles(self, rows: _Rows) -> _Rounded:
        """A uint32 holds four neighbours of one block in its bytes' low halves, and those of the
        next block in their high halves. So a few operations on it decode four bytes at once."""
        build, (*outer, blocks, block) = self._build, rows.shape
        scales, scaled = self._scales(rows, DType.INT8.highest)
        values = build.map(rows.shape, lambda i: scaled(i) + _MIDDLE)
        low, high = (
            build.reduce(rows.shape[:-1], [block], extreme, lambda i, r: [values[(*i, *r)]])[0]
            for extreme in (MIN, MAX)
        )
        steps = build.map(low.shape, lambda i: _byte((high[i] - low[i]) / 16, 1, 17))

        def lowest(i: Point) -> Expr:
            reach = steps[i].to(DType.FLOAT32) * 15
            return _byte((low[i] + high[i] - reach) / 2, 0, 255 - reach)

        starts = build.map(low.shape, lowest)

        def level(i: Point) -> Expr:
            start, step = (each[i[:-1]].to(DType.FLOAT32) for each in (starts, steps))
            return _byte((values[i] - start) / step, 0, 15)

        levels = build.map(rows.shape, level)

        def packed(i: Point) -> Expr:
            def field(half: int, byte: int) -> Expr:
                own = 2 * i[-2] + half
                value = when([blocks - 1 - own], levels[(*i[:-2], own, 4 * i[-1] + byte)], 0)
                return call("shift_left", value.to(DType.UINT32), 8 * byte + 4 * half)

            fields = (field(half, byte) for half in range(2) for byte in range(4))
            return functools.reduce(operator.or_, fields)

        words = build.map((*outer, ceil_div(blocks, 2), block // 4), packed)

        def decoded(i: Point) -> Expr:
            word = _shifted(words[(*i[:-2], i[-2] // 2, i[-1] // 4)], 4 * (i[-2] % 2))
            start, step = (each[i[:-1]].to(DType.UINT32) for each in (starts, steps))
            four = (word & 15 * _EACH_BYTE) * step + start * _EACH_BYTE
            return _shifted(four, 8 * (i[-1] % 4)).to(DType.UINT8)

        stored = {"int4": words, "starts": starts, "steps": steps, "scales": scales}
        return _Rounded(decoded, scales, stored, bias=_MIDDLE)

    def _summed_rows(self, data: _Rounded) -> Tensor:
        shape, rank = data.stored["int8"].shape, len(data.scales.shape)
        return self._build.reduce(
            shape[:rank], shape[rank:], SUM, lambda i, r: [data.integer((*i, *r)).to(DType.INT32)]
        )[0]


def _block_length(channels: int, precision: str) -> int:
    """64, or 16 where padding the last block would add much work."""
    is_wasteful = -channels % 64 * costs.PADDED_CHANNEL_SHARE > channels
    return 16 if is_wasteful and precision == "int8" else 64


def _in_blocks(
    read: Read, rows: Sequence[Var], others: Sequence[Var], channels: Sequence[Var], block: int
) -> _Rows:
    """The last block is filled with zeros."""
    loops, count = (*rows, *others), example_count(channels)
    shape: Shape = (*(loop.extent for loop in loops), ceil_div(count, block), block)

    def element(i: Point) -> Expr:
        channel = i[-2] * block + i[-1]
        own = unflatten(channel, [each.extent for each in channels])
        value = Rewriter(dict(zip((*loops, *channels), (*i[:-2], *own))))(read)
        return when([count - 1 - channel], value.to(DType.FLOAT32), 0)

    return _Rows(tuple(shape), len(rows), element)


def _mixed(values: Tensor, distance: int, i: Point) -> Expr:
    """The three other members of a group of four that lie `distance` apart, less the own."""
    group = 4 * distance
    others = (i[-1] // group * group + (i[-1] + step * distance) % group for step in (1, 2, 3))
    first, second, third = (values[(*i[:-1], position)] for position in others)
    return (first + second) + (third - values[i])


def _whole(value: Expr) -> Expr:
    """An int32 whose low bits are `value`, rounded to nearest even."""
    return (value + _ROUNDER).bitcast(DType.INT32)


def _byte(value: Expr, least: float, most: Expr | float) -> Expr:
    return _whole(call("min", call("max", value, least), most)).to(DType.UINT8)


def _shifted(word: Expr, count: Index) -> Expr:
    return call("shift_right", word, index_value(count).to(DType.UINT32))
