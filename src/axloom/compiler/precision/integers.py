"""Rewrites a layer as a sum of int8 products, with scales outside the sum and no calibration.

    y[i, j] = sum over k of x[i, k] * w[j, k]
    =>  y[i, j] = float32(sum over k of int32(qx[i, k]) * int32(qw[j, k])) * sw[j] * sx[i]

Each row has one scale, from its greatest magnitude. A transformer's rows have a few channels far
larger than the rest, which would leave the others no bits. So both factors are first *rotated* by
the same Hadamard matrix, in blocks of up to 128 channels. That changes no dot product, and spreads
each large channel over its block. Before that, the channels are *balanced*: one whose weights are
small is scaled down in the data, and up in the weights. An image that cannot be negative is neither
balanced nor rotated, and is unsigned.

The rows of a vocabulary have much in common. Their mean is taken out before they are rounded, and
its product with the data is computed apart, in float32.

Only exactly rounded operations make the weights, so every machine gives the same bits.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from axloom import costs
from axloom.compiler.precision.layers import Layer
from axloom.compiler.precision.levels import GROUP, MIDDLE, Levels, whole
from axloom.ir.axes import point_of
from axloom.ir.builder import GraphBuilder, Point
from axloom.ir.combiners import MAX, SUM
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Read, Tensor, call, select, when
from axloom.ir.graph import Map, Node, example_count
from axloom.ir.index import Index, Var, ceil_div, hint, product, unflatten, variables_of
from axloom.ir.rewrite import Rewriter

_Element: TypeAlias = Callable[[Point], Expr]
_Packing: TypeAlias = Callable[[Levels, GraphBuilder], tuple[Tensor, _Element]]

_LEAST_PEAK = 1e-35
"""A row of zeros gets a scale whose inverse is still finite."""
_LEAST_BALANCE = 0.25
"""A channel shrinks at most this far, since its weights in the other siblings grow as much."""
_LEAST_CENTRED = 0.25
"""A row's peak, over the mean's. Centring a smaller row would make it much larger."""


@dataclass(frozen=True)
class _Windows:
    """Which pixels of its tensor a layer reads. The others may hold anything."""

    rows: tuple[Var, ...]
    loops: tuple[Var, ...]
    pixel: tuple[Index, ...]
    inside: tuple[Index, ...]

    @staticmethod
    def of(layer: Layer) -> _Windows | None:
        """None if the layer reads them all."""
        loops = tuple(loop for loop in layer.node.loops if loop in layer.windowed | layer.guarding)
        windows = _Windows(layer.rows, loops, layer.pixel, layer.inside)
        return None if layer.reads_every_pixel else windows


@dataclass(frozen=True)
class _Rows:
    """A factor as a tensor of (*rows, *others, block, channel), before it is rounded."""

    shape: tuple[Index, ...]
    rank: int
    """How many leading axes are rows, which each have a scale."""
    element: _Element
    windows: _Windows | None


@dataclass(frozen=True, eq=False)
class _Rounded:
    integer: _Element
    scales: Tensor
    stored: Mapping[str, Tensor]
    bias: int = 0
    """How much greater each integer is than the value that it stands for."""


@dataclass(frozen=True)
class _Unrounded:
    """A factor as a layer reads it. Layers with equal factors share the rounded copy."""

    read: Read
    rows: tuple[Var, ...]
    others: tuple[Var, ...]
    channels: tuple[Var, ...]
    block: int
    is_rotated: bool
    windows: _Windows | None = None
    is_centred: bool = False

    def in_blocks(self) -> _Rows:
        """The last block is filled with zeros."""
        loops, count = (*self.rows, *self.others), example_count(self.channels)

        def element(i: Point) -> Expr:
            channel = i[-2] * self.block + i[-1]
            own = unflatten(channel, [each.extent for each in self.channels])
            value = Rewriter(dict(zip((*loops, *self.channels), (*i[:-2], *own))))(self.read)
            return when([count - 1 - channel], value.to(DType.FLOAT32), 0)

        shape = (*(loop.extent for loop in loops), ceil_div(count, self.block), self.block)
        return _Rows(shape, len(self.rows), element, self.windows)


class _Centre(NamedTuple):
    """What is taken out of a weight before it is rounded: `mean`, from the rows that are marked."""

    mean: Tensor
    marks: Tensor

    def at(self, i: Point) -> Expr:
        return self.mean[i[-2:]] * self.marks[i[:-2]].to(DType.FLOAT32)


class Quantiser:
    def __init__(
        self,
        build: GraphBuilder,
        precisions: Mapping[Layer, str],
        nonnegative: Container[Tensor],
        last: Container[Node],
    ) -> None:
        """Every weight of the layers in `precisions` must be in `build` before any is rewritten."""
        self._build, self._precisions, self._nonnegative = build, precisions, nonnegative
        self._last, self._centre = last, functools.cache(self._centre_of)
        self._table = functools.cache(_as_weight)
        self._matrices = functools.cache(self._round_matrices)
        self._pixel_loop = functools.cache(lambda axis, extent: Var(f"p{axis}", extent))
        self._row_sums = functools.cache(self._summed_rows)
        self._rounded = functools.cache(self._round)
        self._balance = functools.cache(self._balance_of)
        self._siblings: dict[_Unrounded, list[_Unrounded]] = defaultdict(list)
        """The weights that meet each data."""
        for data, weight in map(self._factors, precisions):
            self._siblings[data].append(weight)

    def rewrite(self, layer: Layer) -> Mapping[str, Tensor]:
        """Add the nodes that compute the layer's result. Returns their weights, by role."""
        build, node, (x, w) = self._build, layer.node, self._factors(layer)
        balance = self._balance(tuple(self._siblings[x])) if x.is_rotated else None
        data = self._rounded(x, balance, None)
        weight = self._rounded(w, balance, self._precisions[layer])
        taps = [tap.extent for tap in layer.taps]

        def term(i: Point, r: Point) -> list[Expr]:
            at = Rewriter(dict(zip((*node.axes, *layer.taps), (*i, *r))))
            left = data.integer((*at.indices(layer.pixel), *r[-2:])).to(DType.INT32)
            right = weight.integer((*at.indices(layer.columns), *r)).to(DType.INT32)
            return [when(at.indices(layer.inside), left, 0) * right]

        over = (*taps, *x.in_blocks().shape[-2:])
        (sums,) = build.reduce(node.result.shape, over, SUM, term)
        total: Expr = sums[point_of(node.axes)]
        if weight.bias:
            total -= self._row_sums(data)[layer.rows] * weight.bias
        scaled = total.to(DType.FLOAT32) * weight.scales[layer.columns] * data.scales[layer.rows]
        if w.is_centred:
            (mean, marks), rows = self._centre(w), x.in_blocks()
            (offsets,) = build.reduce(
                rows.shape[:-2], mean.shape, SUM, lambda i, r: [rows.element((*i, *r)) * mean[r]]
            )
            scaled += offsets[layer.rows] * marks[layer.columns].to(DType.FLOAT32)
        build.extend([Map(node.results, node.axes, (scaled,), node.origins)])
        return weight.stored

    def looked_up(self, read: Read, axes: Sequence[Var]) -> tuple[Expr, Mapping[str, Tensor]]:
        """What replaces a read of a table's row, in a map over `axes`, and its weights."""
        build, table, (row, channel) = self._build, self._table(read.tensor), read.at
        balance = self._balance((table,))
        weight = self._rounded(table, balance, "int8")
        loops = [axis for axis in axes if axis in variables_of(row)]

        def picked(i: Point) -> Point:
            return Rewriter(dict(zip(loops, i))).index(row), *i[-2:]

        shape = (*(loop.extent for loop in loops), *balance.shape)
        integers = build.map(shape, lambda i: weight.integer(picked(i)).to(DType.FLOAT32))
        # Rotating twice multiplies by the block's length, which the weight was divided by.
        rows = self._rotated(_Rows(shape, len(loops), integers.__getitem__, None))

        def restored(i: Point) -> Expr:
            value = rows.element(i) * balance[i[-2:]] * weight.scales[picked(i)[0]]
            return value + self._centre(table).at(picked(i)) if table.is_centred else value

        value = build.map(shape, restored)[(*loops, channel // table.block, channel % table.block)]
        return value.to(read.dtype), weight.stored

    def picked(self, read: Read, precision: str) -> tuple[Expr, Mapping[str, Tensor]]:
        """What replaces a read of a matrix that data picks, and its weights. Only those are
        rounded: the read is decoded to float32, so the data needs no rotation."""
        weight, (*row, channel) = self._matrices(read.tensor, precision), read.at
        block = GROUP if precision == "int4" else read.tensor.shape[-1]
        value = weight.integer((*row, channel // block, channel % block)).to(DType.FLOAT32)
        return (value * weight.scales[tuple(row)]).to(read.dtype), weight.stored

    def _round_matrices(self, weight: Tensor, precision: str) -> _Rounded:
        *rows, channel = loops = [Var("w", extent) for extent in weight.shape]
        block = GROUP if precision == "int4" else hint(channel.extent)
        plain = _Unrounded(weight[point_of(loops)], tuple(rows), (), (channel,), block, False)
        if precision == "int4":
            return self._nibbles(plain.in_blocks(), Levels.in_bytes)
        return self._bytes(plain.in_blocks(), DType.INT8)

    def _factors(self, layer: Layer) -> tuple[_Unrounded, _Unrounded]:
        tensor, channels = layer.data.tensor, layer.channels
        is_rotated = not (layer.is_convolution and tensor in self._nonnegative)
        count = example_count(channels)
        block = _block_length(count, self._precisions[layer]) if is_rotated else count
        at, pixels = list(layer.data.at), list[Var]()
        for axis, place in layer.places.items():
            pixels.append(self._pixel_loop(axis, place.extent))
            at[axis] = place.start + pixels[-1]
        read, windows = tensor[tuple(at)], _Windows.of(layer)
        data = _Unrounded(read, layer.rows, tuple(pixels), channels, block, is_rotated, windows)
        weight = _Unrounded(layer.weight, layer.columns, layer.taps, channels, block, is_rotated)
        scores = layer.node in self._last and not layer.is_convolution
        return data, _centred_if_long(weight) if scores else weight

    def _round(self, factor: _Unrounded, balance: Tensor | None, precision: str | None) -> _Rounded:
        """Only a weight has a `precision`. The data is multiplied by `balance`, and a weight is
        divided by it."""
        rows = plain = self._in_blocks(factor)
        if balance and precision:
            # The rotation multiplies a dot product by the block's length.
            rows = replace(
                rows, element=lambda i: plain.element(i) / (balance[i[-2:]] * factor.block)
            )
        elif balance:
            rows = replace(rows, element=lambda i: plain.element(i) * balance[i[-2:]])
        rows = self._rotated(rows) if balance else rows
        if precision == "int4":
            rounded = self._nibbles(rows)
        else:
            rounded = self._bytes(rows, DType.INT8 if balance or precision else DType.UINT8)
        more = {"balance": balance} if balance else {}
        more |= self._centre(factor)._asdict() if factor.is_centred else {}
        return replace(rounded, stored={**rounded.stored, **more})

    def _in_blocks(self, factor: _Unrounded) -> _Rows:
        rows = factor.in_blocks()
        if not factor.is_centred:
            return rows
        centre = self._centre(factor)
        return replace(rows, element=lambda i: rows.element(i) - centre.at(i))

    def _centre_of(self, weight: _Unrounded) -> _Centre:
        """Integers make the mean exact. It leaves out what is not finite, and a row that is far
        smaller than it, such as one of zeros, is not marked."""
        build, rows = self._build, weight.in_blocks()
        outer, channels = rows.shape[:-2], rows.shape[-2:]

        def finite(i: Point) -> Expr:
            value = rows.element((*i[2:], *i[:2]))
            return select(abs(value) < math.inf, value, 0)

        scales, scaled = self._scales(_Rows((*channels, *outer), 2, finite, None), 127)
        (sums,) = build.reduce(
            channels, outer, SUM, lambda i, r: [call("rint", scaled((*i, *r))).to(DType.INT32)]
        )
        count = hint(product(outer))
        mean = build.map(channels, lambda i: sums[i].to(DType.FLOAT32) / count * scales[i])
        peak, peaks = self._peaks(_Rows(channels, 0, mean.__getitem__, None)), self._peaks(rows)

        def is_large(i: Point) -> Expr:
            own, common = (each.bitcast(DType.FLOAT32) for each in (peaks[i], peak[()]))
            return (common * _LEAST_CENTRED < own).to(DType.UINT8)

        return _Centre(mean, build.map(outer, is_large))

    def _balance_of(self, weights: Sequence[_Unrounded]) -> Tensor:
        """A factor for each channel of the data, over the block's length so that no sum overflows.

        A model ignores a huge channel by giving it tiny weights, which rounding would swamp. So a
        channel shrinks by as much as its weights in any sibling are below their mean.
        """
        shares = [self._shares(self._in_blocks(weight)) for weight in weights]
        *_, blocks, block = weights[0].in_blocks().shape

        def factor(i: Point) -> Expr:
            least = functools.reduce(functools.partial(call, "min"), (each(i) for each in shares))
            return call("max", call("min", least, 1), _LEAST_BALANCE) / hint(block)

        return self._build.map((blocks, block), factor)

    def _shares(self, rows: _Rows) -> _Element:
        """Each channel's mean magnitude, over that of all. Integers make the sums exact."""
        build, channels, (_, scaled) = self._build, rows.shape[-2:], self._scales(rows, 127)

        def magnitude(i: Point, r: Point) -> list[Expr]:
            return [whole(abs(scaled((*r, *i)))) & 127]

        (sums,) = build.reduce(channels, rows.shape[:-2], SUM, magnitude)
        (total,) = build.reduce((), channels, SUM, lambda _, r: [sums[r].to(DType.INT64)])
        mean = call("max", total[()], 1).to(DType.FLOAT32) / hint(product(channels))
        return lambda i: sums[i].to(DType.FLOAT32) / mean

    def _rotated(self, rows: _Rows) -> _Rows:
        """Times Kronecker powers of the 4x4 Hadamard matrix with -1 on its diagonal. Its rows have
        equal sums, so a mean, such as a GELU's results have, stays spread out too."""
        values, distance = self._build.map(rows.shape, rows.element), 1
        while distance < hint(rows.shape[-1]):
            values = self._build.map(rows.shape, functools.partial(_mixed, values, distance))
            distance *= 4
        return replace(rows, element=values.__getitem__)

    def _peaks(self, rows: _Rows) -> Tensor:
        """The bits of each row's greatest magnitude. As integers, floats keep their order, and NaN
        is the greatest."""
        build, windows = self._build, rows.windows

        def magnitude(i: Point, r: Point) -> list[Expr]:
            return [rows.element((*i, *r)).bitcast(DType.INT32) & DType.INT32.highest]

        rank = len(windows.pixel) if windows else rows.rank
        (peaks,) = build.reduce(rows.shape[:rank], rows.shape[rank:], MAX, magnitude)
        if windows is None:
            return peaks

        def of_pixel(i: Point, r: Point) -> list[Expr]:
            at = Rewriter(dict(zip((*windows.rows, *windows.loops), (*i, *r))))
            return [when(at.indices(windows.inside), peaks[at.indices(windows.pixel)], 0)]

        over = [loop.extent for loop in windows.loops]
        return build.reduce(rows.shape[: rows.rank], over, MAX, of_pixel)[0]

    def _scales(self, rows: _Rows, highest: float) -> tuple[Tensor, _Element]:
        """Each row's scale, and the elements divided by it. A NaN or an infinity spreads to the
        scale, and from there to every result of its row."""
        build, kept, peaks = self._build, rows.shape[: rows.rank], self._peaks(rows)
        scales = build.map(
            kept, lambda i: call("max", peaks[i].bitcast(DType.FLOAT32), _LEAST_PEAK) / highest
        )
        inverse = build.map(kept, lambda i: 1 / scales[i])
        return scales, lambda i: rows.element(i) * inverse[i[: rows.rank]]

    def _bytes(self, rows: _Rows, dtype: DType) -> _Rounded:
        scales, scaled = self._scales(rows, dtype.highest)
        values = self._build.map(rows.shape, lambda i: whole(scaled(i)).to(dtype))
        return _Rounded(values.__getitem__, scales, {"int8": values, "scales": scales})

    def _nibbles(self, rows: _Rows, pack: _Packing = Levels.in_words) -> _Rounded:
        scales, scaled = self._scales(rows, DType.INT8.highest)
        levels = Levels.of(self._build, self._build.map(rows.shape, lambda i: scaled(i) + MIDDLE))
        packed, decoded = pack(levels, self._build)
        stored = {"int4": packed, "starts": levels.starts, "steps": levels.steps, "scales": scales}
        return _Rounded(decoded, scales, stored, bias=MIDDLE)

    def _summed_rows(self, data: _Rounded) -> Tensor:
        shape, rank = data.stored["int8"].shape, len(data.scales.shape)
        return self._build.reduce(
            shape[:rank], shape[rank:], SUM, lambda i, r: [data.integer((*i, *r)).to(DType.INT32)]
        )[0]


def _as_weight(table: Tensor) -> _Unrounded:
    """The table as an output layer would read it."""
    row, channel = (Var(name, extent) for name, extent in zip("jk", table.shape))
    block = _block_length(hint(channel.extent), "int8")
    return _centred_if_long(_Unrounded(table[row, channel], (row,), (), (channel,), block, True))


def _centred_if_long(weight: _Unrounded) -> _Unrounded:
    is_long = len(weight.rows) == 1 and example_count(weight.rows) >= costs.FEWEST_CENTRED_OUTPUTS
    return replace(weight, is_centred=is_long)


def _block_length(channels: int, precision: str) -> int:
    """The longest whose padding adds little work. int4's groups are blocks too, and stay short."""
    if precision == "int4":
        return GROUP
    is_wasteful = -channels % 64 * costs.PADDED_CHANNEL_SHARE > channels
    return 128 if channels % 128 == 0 else 16 if is_wasteful else 64


def _mixed(values: Tensor, distance: int, i: Point) -> Expr:
    """The three other members of a group of four that lie `distance` apart, less the own. If the
    block has room for only two, their sum and their difference."""
    if values.shape[-1] == 2 * distance:
        other = values[(*i[:-1], (i[-1] + distance) % (2 * distance))]
        return when([distance - 1 - i[-1]], other + values[i], other - values[i])
    group = 4 * distance
    others = (i[-1] // group * group + (i[-1] + step * distance) % group for step in (1, 2, 3))
    first, second, third = (values[(*i[:-1], position)] for position in others)
    return (first + second) + (third - values[i])
