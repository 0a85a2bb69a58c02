"""Sorting, the best few of a row, running extremes, and binary search.

The graph sorts only signed integers. Each element becomes a *key*, an integer that is ordered as
the element is. Its *tag*, which holds its position, goes into the low bits, or into a second key if
there is no room. So equal elements keep their order, and the results are decoded with no gather.

NaN is the greatest value, and the two zeros are equal. A NaN keeps its sign, but not its payload.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

from axloom import costs
from axloom.ir.builder import GraphBuilder, Point, Shape
from axloom.ir.combiners import MAX, Combiner
from axloom.ir.dtype import DType
from axloom.ir.expr import Expr, Tensor, call, const, index_value, lookup, select, when
from axloom.ir.index import Index, is_nonnegative
from axloom.ops import axis_of, require
from axloom.ops.scalars import ElementAt, widened

GoesAfter: TypeAlias = Callable[[Expr, Expr], Expr]
"""Given a value and an entry of a sorted row, whether the value belongs after that entry."""

_SIGNED = {1: DType.INT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}
_FRACTION_BITS = {DType.BFLOAT16: 7, DType.FLOAT16: 10, DType.FLOAT32: 23, DType.FLOAT64: 52}
_LONGEST_SEARCHED = (1 << 31) - 1
"""Both ends of a search's range then fit one int64."""
_STEPS_AT_ONCE = 4
"""Halvings in one map. A row of symbolic length skips the maps that it is too short to need."""


def sort(
    build: GraphBuilder, x: Tensor, axis: int, descending: bool = False, count: Index | None = None
) -> tuple[Tensor, Tensor]:
    """The first `count` elements of each row in stable order, by default all, and their
    positions."""
    axis, dtype = axis_of(axis, len(x.shape)), x.dtype
    if not x.shape:
        return x, build.map((), lambda _: index_value(0))
    length, narrow = x.shape[axis], _SIGNED[dtype.itemsize]
    wide, shift = _packing(build, dtype, length)

    def keys(i: Point) -> list[Expr]:
        key, tag = _key(x[i]), _tag(x[i], i[axis], wide)
        key = (~key if descending else key).to(wide)
        return [call("shift_left", key, shift) | tag] if shift else [key, tag]

    ordered = build.sort(x.shape, axis, length if count is None else count, keys)

    def value(i: Point) -> Expr:
        key = call("shift_right", ordered[0][i], shift) if shift else ordered[0][i]
        key = ~key.to(narrow) if descending else key.to(narrow)
        if not dtype.is_float:
            return _from_key(key, dtype)
        return (abs(key) | _sign(ordered[-1][i], dtype)).bitcast(dtype)

    def position(i: Point) -> Expr:
        return _position(ordered[0][i] & (1 << shift) - 1 if shift else ordered[1][i], dtype)

    return build.map(ordered[0].shape, value), build.map(ordered[0].shape, position)


def sorted_values(build: GraphBuilder, x: Tensor, axis: int) -> Tensor:
    """Each row in ascending order, with -0.0 before 0.0. With no positions, keys are narrower."""
    narrow = _SIGNED[x.dtype.itemsize]
    wide = DType.INT64 if narrow is DType.INT64 else DType.INT32

    def keys(i: Point) -> list[Expr]:
        return [_key(x[i], tells_zeros_apart=True).to(wide)]

    (ordered,) = build.sort(x.shape, axis, x.shape[axis], keys)
    return build.map(x.shape, lambda i: _from_key(ordered[i].to(narrow), x.dtype))


def _tag(value: Expr, position: Index, dtype: DType) -> Expr:
    """The position of `value`. For a float, the lowest bit keeps the sign of a zero or a NaN."""
    if not value.dtype.is_float:
        return index_value(position).to(dtype)
    is_negative = value.bitcast(_SIGNED[value.dtype.itemsize]) < 0
    return index_value(2 * position).to(dtype) | is_negative.to(dtype)


def _position(tag: Expr, dtype: DType) -> Expr:
    """The position in the tag of a value of `dtype`."""
    return (call("shift_right", tag, 1) if dtype.is_float else tag).to(DType.INT64)


def _sign(tag: Expr, dtype: DType) -> Expr:
    """The sign in a tag, as the bits of a float of `dtype`."""
    return call("shift_left", tag.to(_SIGNED[dtype.itemsize]), 8 * dtype.itemsize - 1)


def _packing(build: GraphBuilder, dtype: DType, length: Index) -> tuple[DType, int]:
    """The keys' dtype, and their low bits that hold the tag: none if it needs a second key."""
    spare, signs = 32 - 8 * dtype.itemsize, int(dtype.is_float)
    if spare > 0 and is_nonnegative((1 << spare - signs) - length):
        return DType.INT32, spare
    fits = spare >= 0 and build.at_most(length, 1 << min(32 + spare - signs, 48))
    return DType.INT64, 32 + spare if fits else 0


def _key(value: Expr, tells_zeros_apart: bool = False) -> Expr:
    """A signed integer as wide as `value`. Floats of one sign are ordered as their bits are."""
    dtype, signed = value.dtype, _SIGNED[value.dtype.itemsize]
    if not dtype.is_float:
        is_unsigned = dtype.is_integer and not dtype.is_signed
        return value.to(signed) ^ signed.lowest if is_unsigned else value.to(signed)
    bits, fraction = value.bitcast(signed), _FRACTION_BITS[dtype]
    size, infinity = bits & signed.highest, int(signed.highest) >> fraction << fraction
    number = select(bits < 0, ~size if tells_zeros_apart else -size, size)
    return select(size > infinity, infinity | 1 << fraction - 1, number)


def _from_key(key: Expr, dtype: DType) -> Expr:
    """The inverse of a `_key` that tells zeros apart."""
    if dtype.is_float:
        return select(key < 0, key ^ key.dtype.highest, key).bitcast(dtype)
    is_unsigned = dtype.is_integer and not dtype.is_signed
    return (key ^ key.dtype.lowest if is_unsigned else key).to(dtype)


def running_extreme(
    build: GraphBuilder, x: Tensor, axis: int, combiner: Combiner
) -> tuple[Tensor, Tensor]:
    """The extreme so far under MAX or MIN, and the last position that has it.

    A fold may keep either of two zeros, so a float's sign is carried in a bit below its position.
    """
    axis = axis_of(axis, len(x.shape))
    if not x.shape:
        return x, build.map((), lambda _: index_value(0))
    (best,) = build.scan(x.shape, axis, combiner, lambda i: [widened(x[i])])
    signs = int(x.dtype.is_float)
    fits = build.at_most(x.shape[axis], int(DType.INT32.highest) >> signs)

    def record(i: Point) -> list[Expr]:
        tag = _tag(x[i], i[axis], DType.INT32 if fits else DType.INT64)
        value = widened(x[i])
        return [select(value.eq(best[i]) | value.ne(value), tag, 0)]

    (tags,) = build.scan(x.shape, axis, MAX, record)

    def extreme(i: Point) -> Expr:
        if not signs:
            return best[i]
        return call("copysign", best[i], _sign(tags[i], best.dtype).bitcast(best.dtype)).to(x.dtype)

    return build.map(x.shape, extreme), build.map(x.shape, lambda i: _position(tags[i], x.dtype))


def search(
    build: GraphBuilder, rows: Tensor, shape: Shape, value: ElementAt, goes_after: GoesAfter
) -> Tensor:
    """For each point of `shape`, where its `value` belongs in a sorted row. `rows` has one row, or
    one for each row of `shape`.

    The entries that decide are those that a textbook bisection visits, sorted or not.
    """
    length = rows.shape[-1]

    def is_after(i: Point, position: Index) -> Expr:
        return goes_after(value(i), rows[(*i[: len(rows.shape) - 1], position)])

    if isinstance(length, int) and length <= costs.LONGEST_COMPARED_ROW:
        return build.map(shape, lambda i: _chosen(functools.partial(is_after, i), length))
    require(build.at_most(length, _LONGEST_SEARCHED), "its rows may be too long")
    require(is_nonnegative(length - 1), "its rows may be empty")

    def narrowed(ranges: Tensor | None, steps: Sequence[int], i: Point) -> Expr:
        """A range has its start in the high half. Step `s` serves rows of 2**s or more."""
        before = ranges[i] if ranges else index_value(length)
        start, end = call("shift_right", before, 32), before & _LONGEST_SEARCHED
        for _ in steps:
            middle = call("shift_right", start + end, 1)
            probe = lookup(call("min", middle, index_value(length - 1)), length)
            moves_on = is_after(i, probe) & (start < end)
            start, end = select(moves_on, middle + 1, start), select(moves_on, end, middle)
        after = call("shift_left", start, 32) | end
        return when([length - (1 << steps[0])], after, index_value(length))

    ranges = None
    steps = range((length if isinstance(length, int) else _LONGEST_SEARCHED).bit_length())
    for first in reversed(steps[::_STEPS_AT_ONCE]):
        some = steps[first : first + _STEPS_AT_ONCE]
        ranges = build.map(shape, functools.partial(narrowed, ranges, some))
    assert ranges
    return build.map(shape, lambda i: ranges[i] & _LONGEST_SEARCHED)


def _chosen(is_after: Callable[[int], Expr], length: int) -> Expr:
    """A bisection as a tree of choices, which compares with every entry but gathers none."""

    def tree(start: int, end: int) -> Expr:
        if start == end:
            return const(start, DType.INT32)
        middle = (start + end) // 2
        return select(is_after(middle), tree(middle + 1, end), tree(start, middle))

    return tree(0, length).to(DType.INT64)
