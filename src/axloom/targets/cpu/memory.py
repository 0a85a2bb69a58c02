"""Loads and stores: scalar, contiguous, reversed, strided, gathered, and transposed in registers.

A lane that is masked off touches no memory outside its buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from axloom.ir.dtype import DType
from axloom.ir.index import Index, Var, hint, maximum, stride_along, terms_of
from axloom.ir.rewrite import substitute
from axloom.targets.cpu import narrow, transposing
from axloom.targets.cpu.function import (
    Function,
    Value,
    constant,
    constants,
    element_type,
    vector_type,
)
from axloom.targets.cpu.indices import Indices, Lanes

_LONGEST_STEP = 8
"""Beyond it, a register's worth holds too few lanes."""
_HAS_MASKS = 64
"""With narrower vectors, a masked store is no quicker than storing lane by lane."""


class Place(NamedTuple):
    """Elements of a buffer, one for each lane."""

    base: Value
    dtype: DType
    offset: Index
    floor: int = 0
    """A load may be hoisted as far as this scope."""
    is_constant: bool = False
    """The kernel never writes the buffer, so equal loads are one."""
    span: Index = 0
    """How many elements from `base` on can surely be read."""

    @property
    def element(self) -> str:
        return "i8" if self.dtype is DType.BOOL else element_type(self.dtype)


class Memory:
    def __init__(self, function: Function, indices: Indices, vector_bytes: int) -> None:
        self._f, self._indices, self._vector_bytes = function, indices, vector_bytes

    def load(self, place: Place, mask: Value | None) -> Value:
        """Masked lanes read as zero."""
        lanes, f = self._indices.lanes, self._f
        if lanes is None or not self._indices.varies(place.offset) or lanes.width == 1:
            value = self._load_uniform(place, mask and f.any_lane(mask))
        elif (step := stride_along(place.offset, lanes.var)) in (1, 2):
            start = self._pointer(place, place.offset, without=lanes.var)
            mask = mask and f.splat(mask, lanes.width)
            if step == 1 and mask and place.dtype.itemsize < 4:
                first = substitute(place.offset, {lanes.var: 0})
                fits = self._indices.holds([first, place.span - lanes.width - first])
                value = narrow.load_masked(f, start, mask, place.element, fits or constant(1, "i1"))
            elif step == 1:
                value = self._load_run(place, start, lanes.width, mask)
            else:
                value = self._load_alternate(place, start, lanes.width, mask)
        elif mask is None and self.is_interleaved(place):
            value = self._load_interleaved(place, lanes)
        elif step == -1 and not (mask and place.dtype.itemsize < 4):
            value = self._load_backwards(place, lanes, mask)
        else:
            value = self._gather(place, lanes.width, mask)
        return self._from_memory(place, value)

    def store(self, place: Place, value: Value, mask: Value | None, may_rewrite: bool) -> None:
        """With `may_rewrite`, masked lanes lie in the thread's own buffer and can be put back."""
        lanes, f = self._indices.lanes, self._f
        value = f.convert("zext", value, "i8") if place.dtype is DType.BOOL else value
        align = f"align {place.dtype.itemsize}"
        if lanes is None or lanes.width == 1:
            for taken in f.branch(mask) if mask else [True]:
                if taken:
                    f.do(f"store {value}, {self._pointer(place, place.offset)}, {align}")
            return
        value, mask = f.splat(value, lanes.width), mask and f.splat(mask, lanes.width)
        if mask is None and self._vector_bytes >= _HAS_MASKS and self.is_interleaved(place):
            self._store_interleaved(place, value, lanes)
            return
        if stride_along(place.offset, lanes.var) != 1:
            pointers = f.splat(self._pointer(place, place.offset), lanes.width)
            self._masked("scatter", place, [value, pointers, mask or self._all(lanes.width)])
            return
        start = self._pointer(place, place.offset, without=lanes.var)
        has_masks = self._vector_bytes >= _HAS_MASKS
        # A run of first lanes is copied. Others take a store each, unless the CPU has masks.
        is_by_hand = lanes.count is not None or not has_masks
        if mask and not may_rewrite and place.dtype.itemsize < 4 and is_by_hand:
            size = None if lanes.count is None else maximum(lanes.count, 0) * place.dtype.itemsize
            narrow.store_masked(
                f, start, value, mask, None if size is None else self._indices.value(size)
            )
            return
        is_slow = mask and not may_rewrite and not has_masks
        if is_slow and isinstance(lanes.count, int):
            self._store_first(place, value, lanes, lanes.count)
            return
        if mask and value.element in ("i8", "i16", "i32"):
            mask = self._opaque(mask)
        if mask and not may_rewrite:
            self._masked("store", place, [value, start, mask])
            return
        if mask:
            old = f.here(f"load {value.type}, {start}, {align}", value.element, value.width)
            value = f.select(mask, value, old)
        f.do(f"store {value}, {start}, {align}")

    def store_where(self, place: Place, value: Value, mask: Value) -> None:
        """As `store`, where the lanes that are on need not be the first ones."""
        lanes = self._indices.lanes
        self._indices.lanes = lanes and replace(lanes, count=None)
        self.store(place, value, mask, may_rewrite=False)
        self._indices.lanes = lanes

    def _store_first(self, place: Place, value: Value, lanes: Lanes, count: int) -> None:
        """The first `count` lanes, in pieces that need no mask."""
        done = 0
        while done < count:
            length = 1 << ((count - done).bit_length() - 1)
            piece = self._f.shuffle(value, None, range(done, done + length))
            pointer = self._pointer(place, substitute(place.offset, {lanes.var: done}))
            self._f.do(f"store {piece}, {pointer}, align {place.dtype.itemsize}")
            done += length

    def is_interleaved(self, place: Place) -> bool:
        """Whether the lanes lie so near each other, as a column of short rows does, that moving
        whole registers and shuffling them beats a gather or a scatter."""
        lanes = self._indices.lanes
        step = stride_along(place.offset, lanes.var) if lanes else None
        fills = lanes is not None and lanes.width * place.dtype.itemsize >= self._vector_bytes
        return fills and place.dtype.itemsize >= 4 and step in range(2, _LONGEST_STEP + 1)

    def transposed_rows(self, place: Place, rows: int) -> int:
        """How many of `rows` steps of the contiguous loop one call of `load_transposed` serves.

        A square of whole registers reads each cache line once, so lines may evict each other.
        """
        width, itemsize = (
            self._indices.lanes.width if self._indices.lanes else 0,
            place.dtype.itemsize,
        )
        is_square = itemsize >= 4 and width * itemsize == self._vector_bytes and rows % width == 0
        return width if is_square else transposing.BLOCK_BYTES // itemsize

    def load_transposed(self, place: Place, starts: Sequence[Value], count: int) -> list[Value]:
        """From a run of `count` at each lane's pointer, one vector for each step along it."""
        runs = [self._load_run(place, start, count, None) for start in starts]
        rows = transposing.transposed(self._f, runs, place.dtype.itemsize)
        return [self._from_memory(place, row) for row in rows]

    def lane_pointers(self, place: Place, conditions: Sequence[Index]) -> list[Value]:
        """A scalar pointer for each lane. One that `conditions` switch off repeats the first."""
        lanes = self._indices.lanes
        assert lanes is not None
        pointers: list[Value] = []
        for number in range(lanes.width):
            at = {lanes.var: number}
            pointer = self._pointer(place, substitute(place.offset, at))
            valid = self._indices.holds(substitute(c, at) for c in conditions) if number else None
            pointers.append(self._f.select(valid, pointer, pointers[0]) if valid else pointer)
        return pointers

    def prefetch(self, place: Place) -> None:
        arguments = [self._pointer(place, place.offset), *(constant(n, "i32") for n in (0, 2, 1))]
        self._f.do(self._f.declare("llvm.prefetch.p0", "void", arguments))

    def _pointer(self, place: Place, offset: Index, without: Var | None = None) -> Value:
        """`without` is a loop that `offset` is linear in, and that is taken at 0."""
        f, indices, element = self._f, self._indices, place.element
        uniform, varying = (offset, 0) if without else indices.split(offset)
        terms = [term for term in terms_of(uniform) if without not in term[0]]
        pointer = place.base
        for step in indices.terms(terms) + ([indices.value(varying)] if varying else []):
            text = f"getelementptr {element}, {pointer}, {step}"
            pointer = f.pure(text, "ptr", step.width, pointer, step)
        return pointer

    def _loaded(self, place: Place, text: str, width: int, *operands: Value) -> Value:
        emit = self._f.pure if place.is_constant else self._f.hoisted
        return emit(text, place.element, width, *operands, floor=place.floor)

    def _load_uniform(self, place: Place, wanted: Value | None) -> Value:
        pointer = self._pointer(place, place.offset)
        if wanted:
            pointer = self._or_zero(wanted, pointer)
        return self._load_run(place, pointer, 1, None)

    def _load_run(self, place: Place, start: Value, width: int, mask: Value | None) -> Value:
        if mask is None:
            text = (
                f"load {vector_type(place.element, width)}, {start}, align {place.dtype.itemsize}"
            )
            return self._loaded(place, text, width, start)
        return self._masked("load", place, [start, mask, self._zeros(place, width)])

    def _load_alternate(self, place: Place, start: Value, width: int, mask: Value | None) -> Value:
        f = self._f
        spread = [lane // 2 if lane % 2 == 0 else width for lane in range(2 * width)]
        wide = f.shuffle(mask, constants([0] * width, "i1"), spread) if mask else None
        run = self._load_run(
            place, start, 2 * width, wide or constants([1] * (2 * width - 1) + [0], "i1")
        )
        return f.shuffle(run, None, range(0, 2 * width, 2))

    def _load_backwards(self, place: Place, lanes: Lanes, mask: Value | None) -> Value:
        f, backwards = self._f, range(lanes.width - 1, -1, -1)
        start = self._pointer(place, substitute(place.offset, {lanes.var: lanes.width - 1}))
        mask = mask and f.shuffle(f.splat(mask, lanes.width), None, backwards)
        return f.shuffle(self._load_run(place, start, lanes.width, mask), None, backwards)

    def _registers(self, place: Place, lanes: Lanes) -> Iterator[tuple[Value, list[int]]]:
        """The registers' worth of memory that hold the lanes: a pointer to each, and for each of
        its elements the lane that it is, or -1. None reaches beyond the first or the last lane."""
        step, count = hint(stride_along(place.offset, lanes.var) or 0), self._count(place)
        first, reach = substitute(place.offset, {lanes.var: 0}), (count - 1) * step + 1
        for lane in range(0, lanes.width, count):
            for start in (min(at, reach - count) for at in range(0, reach, count)):
                held = [divmod(start + n, step) for n in range(count)]
                pointer = self._pointer(place, first + lane * step + start)
                if any(gap == 0 for _, gap in held):
                    yield pointer, [-1 if gap else lane + number for number, gap in held]

    def _count(self, place: Place) -> int:
        return self._vector_bytes // place.dtype.itemsize

    def _load_interleaved(self, place: Place, lanes: Lanes) -> Value:
        f, count = self._f, self._count(place)
        parts: dict[int, Value] = {}
        for pointer, held in self._registers(place, lanes):
            run, first = self._load_run(place, pointer, count, None), max(held) // count * count
            picks = [
                count + held.index(first + n) if first + n in held else n for n in range(count)
            ]
            parts[first] = f.shuffle(parts.get(first, run), run, picks)
        values = list(parts.values())
        while len(values) > 1:
            values = [
                f.shuffle(a, b, range(2 * a.width)) for a, b in zip(values[::2], values[1::2])
            ]
        return values[0]

    def _store_interleaved(self, place: Place, value: Value, lanes: Lanes) -> None:
        for pointer, held in self._registers(place, lanes):
            spread = self._f.shuffle(value, None, [max(held) if n < 0 else n for n in held])
            mask = constants([int(lane >= 0) for lane in held], "i1")
            mask = self._opaque(mask) if place.element == "i32" else mask
            self._masked("store", place, [spread, pointer, mask])

    def _gather(self, place: Place, width: int, mask: Value | None) -> Value:
        f = self._f
        pointers = f.splat(self._pointer(place, place.offset), width)
        if mask:  # Cheaper than a masked gather, which most CPUs do with a branch for each lane.
            pointers = self._or_zero(mask, pointers)
        return self._masked(
            "gather", place, [pointers, self._all(width), self._zeros(place, width)]
        )

    def _or_zero(self, mask: Value, pointers: Value) -> Value:
        """`pointers`, but to a constant zero where `mask` is off."""
        self._f.declarations["zero"] = "@zero = private constant i64 0"
        return self._f.select(mask, pointers, Value("@zero", "ptr"))

    def _opaque(self, mask: Value) -> Value:
        """`mask`, but no constant to LLVM. With AVX-512, it turns the store of one lane of a
        truncated vector into a store of that lane at its old width, over its neighbour."""
        f = self._f
        f.declarations["on"] = "@on = private constant i1 true"
        return f.binary("and", mask, f.here("load volatile i1, ptr @on", "i1"))

    def _masked(self, kind: str, place: Place, arguments: list[Value]) -> Value:
        reads = kind in ("load", "gather")
        data, pointer = (arguments[2], arguments[0]) if reads else arguments[:2]
        name = f"llvm.masked.{kind}.{data.mangled}.{pointer.mangled}"
        text = self._f.declare(name, data.type if reads else "void", arguments)
        text = text.replace(
            str(pointer), f"{pointer.type} align {place.dtype.itemsize} {pointer.ref}"
        )
        if reads:
            return self._loaded(place, text, data.width, *arguments)
        self._f.do(text)
        return data

    def _from_memory(self, place: Place, value: Value) -> Value:
        is_bool = place.dtype is DType.BOOL
        return self._f.binary("icmp ne", value, constant(0, "i8")) if is_bool else value

    def _all(self, width: int) -> Value:
        return self._f.splat(constant(1, "i1"), width)

    def _zeros(self, place: Place, width: int) -> Value:
        return Value("zeroinitializer", place.element, width)
