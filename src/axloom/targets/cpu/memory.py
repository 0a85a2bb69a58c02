"""Loads and stores: scalar, contiguous, reversed, strided, gathered, shuffled and transposed.

A lane that is masked off touches no memory outside its buffer. Most CPUs cannot mask loads and
stores of one- and two-byte elements, and LLVM would branch on every lane, so those are emulated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from axloom import costs
from axloom.compiler.loops.owners import SCATTERED_LANES
from axloom.hardware import Target
from axloom.ir.dtype import DType
from axloom.ir.expr import lookups_in
from axloom.ir.index import (
    Index,
    Var,
    bounds_of,
    hint,
    is_nonnegative,
    maximum,
    nested_atoms,
    next_power_of_two,
    stride_along,
    terms_of,
)
from axloom.ir.rewrite import substitute
from axloom.targets.cpu.function import (
    LlvmFunction,
    Value,
    constant,
    constants,
    element_type,
    vector_type,
    zeros,
)
from axloom.targets.cpu.indices import IndexEmitter, Lanes
from axloom.targets.cpu.permutes import Row, Window
from axloom.targets.cpu.scatters import store_active_lanes

_BLOCK_BYTES = 16
"""Every CPU has cheap shuffles within aligned blocks of this size."""


class Address(NamedTuple):
    """Elements of a buffer, one for each lane."""

    base: Value
    dtype: DType
    offset: Index
    floor: int = 0
    """A load may be hoisted out of loops as far as this depth."""
    is_constant: bool = False
    """The kernel never writes the buffer, so a repeated load can reuse the first."""
    span: Index = 0
    """How many elements from `base` on are known to be readable."""

    @property
    def element(self) -> str:
        return "i8" if self.dtype is DType.BOOL else element_type(self.dtype)


class MemoryEmitter:
    def __init__(self, function: LlvmFunction, indices: IndexEmitter, target: Target) -> None:
        self._f, self._indices, self._target = function, indices, target
        self._vector_bytes = target.vector_bytes
        self._has_masks = target.vector_bytes >= costs.MASKED_STORE_VECTOR_BYTES
        self.load_masks: dict[Value, Value] = {}
        """The mask of each masked load. Its other lanes are zero."""

    def load(self, place: Address, mask: Value | None) -> Value:
        """Masked lanes read as zero."""
        lanes, f = self._indices.lanes, self._f
        if lanes is None or not self._indices.varies(place.offset) or lanes.width == 1:
            value = self._load_uniform(place, mask and f.any_lane(mask))
        elif mask is None and (self.is_interleaved(place) or _is_part_of_pair(place, lanes)):
            value = self._load_interleaved(place, lanes)
        elif (step := stride_along(place.offset, lanes.var)) in (1, 2):
            start = self._pointer(place, place.offset, without=lanes.var)
            mask = mask and f.splat(mask, lanes.width)
            if step == 1 and mask and place.dtype.itemsize < 4 and not self._has_masks:
                first = substitute(place.offset, {lanes.var: 0})
                fits = self._indices.holds([first, place.span - lanes.width - first])
                value = _load_narrow(f, start, mask, place.element, fits or constant(1, "i1"))
            elif step == 1:
                value = self._load_run(place, start, lanes.width, mask)
            else:
                value = self._load_alternate(place, lanes, mask)
        elif step == -1 and not (mask and place.dtype.itemsize < 4):
            value = self._load_backwards(place, lanes, mask)
        else:
            near = self._load_shuffled(place, lanes, mask) or self._load_near(place, lanes, mask)
            value = near or self._gather(place, self._pointers(place, lanes.width), mask)
        return self._from_memory(place, value)

    def store(self, place: Address, value: Value, mask: Value | None, may_rewrite: bool) -> None:
        """With `may_rewrite`, the masked lanes lie in a buffer private to the thread, so storing
        their old values back is safe."""
        lanes, f = self._indices.lanes, self._f
        value = f.convert("zext", value, "i8") if place.dtype is DType.BOOL else value
        align = f"align {place.dtype.itemsize}"
        if lanes is None or lanes.width == 1:
            for taken in f.branch(mask) if mask else [True]:
                if taken:
                    f.do(f"store {value}, {self._pointer(place, place.offset)}, {align}")
            return
        value, mask = f.splat(value, lanes.width), mask and f.splat(mask, lanes.width)
        is_wide = place.dtype.itemsize >= 4
        if mask is None and is_wide and self._has_masks and self.is_interleaved(place):
            self._store_interleaved(place, value, lanes)
            return
        if stride_along(place.offset, lanes.var) != 1:
            pointers = f.splat(self._pointer(place, place.offset), lanes.width)
            self._masked("scatter", place, [value, pointers, mask or self._all(lanes.width)])
            return
        start = self._pointer(place, place.offset, without=lanes.var)
        is_emulated = isinstance(lanes.count, int) or not self._has_masks
        if mask and not may_rewrite and place.dtype.itemsize < 4 and is_emulated:
            self._store_narrow(place, start, value, mask, lanes.count)
            return
        if mask and not may_rewrite and not self._has_masks and isinstance(lanes.count, int):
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

    def store_where(self, place: Address, value: Value, mask: Value) -> None:
        """Like `store`, for a mask whose active lanes need not be the first ones."""
        lanes = self._indices.lanes
        if lanes and lanes.width == SCATTERED_LANES and self.is_scattered(place):
            pointers = self._pointers(place, lanes.width)
            store_active_lanes(self._f, pointers, value, mask, place.dtype.itemsize)
            return
        self._indices.lanes = lanes and replace(lanes, count=None)
        self.store(place, value, mask, may_rewrite=False)
        self._indices.lanes = lanes

    def is_scattered(self, place: Address) -> bool:
        """Whether each lane looks up its own number."""
        is_number = place.dtype is not DType.BOOL
        return is_number and any(map(self._indices.varies, lookups_in([place.offset])))

    def update_each(
        self,
        place: Address,
        terms: Value,
        mask: Value | None,
        fold: Callable[[Value, Value], Value],
    ) -> None:
        """Fold each lane's term into its element. A masked lane updates a spare one."""
        f, lanes, align = self._f, self._indices.lanes, f"align {place.dtype.itemsize}"
        assert lanes is not None
        pointers = self._pointers(place, lanes.width)
        if mask:
            pointers = f.select(mask, pointers, f.alloca(place.element))
        for lane in range(lanes.width):
            at, term = (f.shuffle(v, None, [lane]) if v.width > 1 else v for v in (pointers, terms))
            old = f.here(f"load {place.element}, {at}, {align}", place.element)
            f.do(f"store {fold(old, term)}, {at}, {align}")

    def _store_narrow(
        self, place: Address, start: Value, value: Value, mask: Value, count: Index | None
    ) -> None:
        """The first `count` lanes are one `memcpy`. Without a count, each lane is a store."""
        f, itemsize = self._f, place.dtype.itemsize
        size = None if count is None else self._indices.value(maximum(count, 0) * itemsize)
        slot = f.alloca(value.element, value.width)
        f.do(f"store {value}, {slot}")
        if size is None:
            _copy_lanes(f, slot, start, mask, value.element)
        else:
            f.do(f.declare("llvm.memcpy.p0.p0.i64", "void", [start, slot, size, constant(0, "i1")]))

    def _store_first(self, place: Address, value: Value, lanes: Lanes, count: int) -> None:
        """Store the first `count` lanes, in power-of-two pieces that need no mask."""
        done = 0
        while done < count:
            length = 1 << ((count - done).bit_length() - 1)
            piece = self._f.shuffle(value, None, range(done, done + length))
            pointer = self._pointer(place, substitute(place.offset, {lanes.var: done}))
            self._f.do(f"store {piece}, {pointer}, align {place.dtype.itemsize}")
            done += length

    def is_interleaved(self, place: Address) -> bool:
        """Whether the lanes' stride is so small, as along a column of short rows, that moving
        whole registers and shuffling them beats a gather or a scatter."""
        lanes = self._indices.lanes
        step = stride_along(place.offset, lanes.var) if lanes else None
        fills = (
            lanes is not None and lanes.width * max(place.dtype.itemsize, 4) >= self._vector_bytes
        )
        return fills and step in range(2, costs.SHUFFLED_STRIDE + 1)

    def transposed_rows(self, place: Address, rows: int) -> int:
        """How many of `rows` steps of the contiguous loop one call of `load_transposed` serves.

        A square of whole registers is preferred. It reads each cache line only once, so it does
        not matter if the lines evict each other.
        """
        lanes, itemsize = self._indices.lanes, place.dtype.itemsize
        width = lanes.width if lanes else 0
        is_square = itemsize >= 4 and width * itemsize == self._vector_bytes and rows % width == 0
        return width if is_square else _BLOCK_BYTES // itemsize

    def load_transposed(
        self, place: Address, starts: Sequence[Value | None], count: int
    ) -> list[Value]:
        """Load `count` adjacent elements at each lane's pointer, and return `count` vectors."""
        absent = zeros(place.element, count)
        runs = [self._load_run(place, start, count, None) if start else absent for start in starts]
        rows = _transposed(self._f, runs, place.dtype.itemsize)
        return [self._from_memory(place, row) for row in rows]

    def lane_pointers(self, place: Address, conditions: Sequence[Index]) -> list[Value | None]:
        """A scalar pointer for each lane. A lane that may fail `conditions` then gets the first's.

        A lane that is known to fail gets None. Were it to repeat the first lane's load, LLVM 22
        would see a broadcast, and with AVX-512 it miscompiles some shuffles of that.
        """
        lanes = self._indices.lanes
        assert lanes is not None
        first = self._pointer(place, substitute(place.offset, {lanes.var: 0}))

        def pointer_of(number: int) -> Value | None:
            own = [substitute(condition, {lanes.var: number}) for condition in conditions]
            if any(is_nonnegative(-1 - condition) for condition in own):
                return None
            pointer = self._pointer(place, substitute(place.offset, {lanes.var: number}))
            valid = self._indices.holds(own)
            return self._f.select(valid, pointer, first) if valid else pointer

        return [first, *map(pointer_of, range(1, lanes.width))]

    def address(self, place: Address) -> Value:
        return self._pointer(place, place.offset)

    def prefetch(self, place: Address, is_near: bool) -> None:
        """A stream is fetched far ahead, into the L2 cache. A looked-up row is wanted at once."""
        nearness = 3 if is_near or lookups_in([place.offset]) else 2
        arguments = [self.address(place), *(constant(n, "i32") for n in (0, nearness, 1))]
        self._f.do(self._f.declare("llvm.prefetch.p0", "void", arguments))

    def _pointer(self, place: Address, offset: Index, without: Var | None = None) -> Value:
        """`without` is a loop that `offset` is linear in, and that is taken at 0."""
        f, indices, element = self._f, self._indices, place.element
        uniform, varying = (offset, 0) if without else indices.split(offset)
        terms = [term for term in terms_of(uniform) if without not in term[0]]
        pointer = place.base
        for step in indices.terms(terms) + ([indices.value(varying)] if varying else []):
            text = f"getelementptr {element}, {pointer}, {step}"
            pointer = f.pure(text, "ptr", step.width, pointer, step)
        return pointer

    def _loaded(self, place: Address, text: str, width: int, *operands: Value) -> Value:
        # Deeper than its floor, the load lies in a scope that never writes the buffer.
        is_unchanging = place.is_constant or any(each.depth > place.floor for each in operands)
        emit = self._f.pure if is_unchanging else self._f.hoisted
        return emit(text, place.element, width, *operands, floor=place.floor)

    def _load_uniform(self, place: Address, wanted: Value | None) -> Value:
        pointer = self._pointer(place, place.offset)
        if wanted:
            pointer = self._or_zero(wanted, pointer)
        return self._load_run(place, pointer, 1, None)

    def _load_run(self, place: Address, start: Value, width: int, mask: Value | None) -> Value:
        if mask:
            run = self._masked("load", place, [start, mask, zeros(place.element, width)])
            run = self._fenced(run, width * place.dtype.itemsize)
            self.load_masks[run] = mask
            return run
        text = f"load {vector_type(place.element, width)}, {start}, align {place.dtype.itemsize}"
        return self._loaded(place, text, width, start)

    def _load_alternate(self, place: Address, lanes: Lanes, mask: Value | None) -> Value:
        """Whole pairs are loaded where the buffer has them, so both parts share the loads."""
        f, width, member = self._f, lanes.width, _member_of_group(place, lanes)
        start = self._pointer(place, place.offset - (member or 0), without=lanes.var)
        spread = [width if n % 2 and member is None else n // 2 for n in range(2 * width)]
        all_but_last = constants([1] * (2 * width - 1) + [0], "i1")
        wide = f.shuffle(mask, constants([0] * width, "i1"), spread) if mask else all_but_last
        run = self._load_run(place, start, 2 * width, wide)
        return f.shuffle(run, None, range(member or 0, 2 * width, 2))

    def _load_shuffled(self, place: Address, lanes: Lanes, mask: Value | None) -> Value | None:
        """Load a run of elements and permute it, if a constant pattern picks the lanes from it."""
        f, (uniform, varying) = self._f, self._indices.split(place.offset)
        atoms = (atom for atom in nested_atoms(varying) if not atom.operands)
        if any(atom is not lanes.var for atom in atoms):
            return None
        shift = dict(terms_of(uniform)).get((), 0)
        picks = [shift + hint(substitute(varying, {lanes.var: n})) for n in range(lanes.width)]
        first = min(picks) // lanes.width * lanes.width
        start = uniform - shift + first
        is_readable = is_nonnegative(start) and is_nonnegative(place.span - lanes.width - start)
        if max(picks) < first + lanes.width and is_readable:
            run = self._load_run(place, self._pointer(place, start), lanes.width, None)
            return _cleared(f, f.shuffle(run, None, [pick - first for pick in picks]), mask)
        if mask is None and (value := self._load_picked(place, uniform - shift, picks)):
            return value
        return self._load_whole_run(place, uniform - shift, picks, mask)

    def _load_whole_run(
        self, place: Address, origin: Index, picks: Sequence[int], mask: Value | None
    ) -> Value | None:
        """Needs no mask where the run lies inside the buffer, which is nearly everywhere."""
        f, first = self._f, min(picks)
        start, length = origin + first, next_power_of_two(max(max(picks) - first + 1, 2))
        if length > 2 * len(picks):
            return None
        fits = self._indices.holds([start, place.span - length - start]) or constant(1, "i1")
        pointer, pointers = self._pointer(place, start), self._pointers(place, len(picks))

        def load() -> Value:
            run = self._load_run(place._replace(floor=f.depth), pointer, length, None)
            return f.shuffle(run, None, [pick - first for pick in picks])

        value = f.usually(fits, load, lambda: self._gather(place, pointers, mask))
        return _cleared(f, value, mask)

    def _load_near(self, place: Address, lanes: Lanes, mask: Value | None) -> Value | None:
        """Gather through a `Window`. Its test pays where that is hoisted out of a loop, or where
        nothing is looked up and the first vector passes it."""
        f, indices = self._f, self._indices
        window = Window.of(place.dtype.itemsize, self._target)
        if window is None or lanes.width < window.lanes:
            return None
        uniform, varying = indices.split(place.offset)
        positions = indices.narrowest(varying)
        if lookups_in([varying]):
            pays = max(positions.depth, mask.depth if mask else 0) < f.depth
        else:
            picks = [hint(substitute(varying, {lanes.var: n})) for n in range(window.lanes)]
            pays = max(picks) - min(picks) < window.reach
        if not pays:
            return None
        # A window that ends with its row lies inside the buffer even in the last row.
        low, high = bounds_of(varying)
        latest = (
            place.span if low is None or high is None else maximum(high - window.reach + 1, low)
        )
        sizes = uniform, maximum(place.span - window.reach + 1, 0), latest
        row = Row(self._pointer(place, uniform), place.element, *map(indices.value, sizes))
        gather, parts = functools.partial(self._gather, place), []
        for lane in range(0, lanes.width, window.lanes):
            numbers = range(lane, lane + window.lanes)
            own = f.shuffle(f.splat(positions, lanes.width), None, numbers)
            wanted = mask and f.shuffle(f.splat(mask, lanes.width), None, numbers)
            parts.append(window.load(f, row, own, wanted, gather))
        return _cleared(f, f.concatenate(parts), mask)

    def _load_picked(self, place: Address, start: Index, picks: Sequence[int]) -> Value | None:
        """Fill each register from the run between its own first and last pick, if that fits one."""
        count, parts = min(self._vector_bytes // place.dtype.itemsize, len(picks)), []
        groups = [picks[lane : lane + count] for lane in range(0, len(picks), count)]
        if place.dtype.itemsize < 4 or any(max(g) - min(g) >= count for g in groups):
            return None
        for own in groups:
            pointer, last = self._pointer(place, start + min(own)), max(own) - min(own)
            if last == 0:
                parts.append(self._f.splat(self._load_run(place, pointer, 1, None), count))
                continue
            mask = constants([int(lane <= last) for lane in range(count)], "i1")
            run = self._load_run(place, pointer, count, mask)
            parts.append(self._f.shuffle(run, None, [pick - min(own) for pick in own]))
        return self._f.concatenate(parts)

    def _load_backwards(self, place: Address, lanes: Lanes, mask: Value | None) -> Value:
        f, backwards = self._f, range(lanes.width - 1, -1, -1)
        start = self._pointer(place, substitute(place.offset, {lanes.var: lanes.width - 1}))
        mask = mask and f.shuffle(f.splat(mask, lanes.width), None, backwards)
        return f.shuffle(self._load_run(place, start, lanes.width, mask), None, backwards)

    def _registers(
        self, place: Address, lanes: Lanes, member: int | None = None
    ) -> Iterator[tuple[Value, list[int]]]:
        """Cover the lanes with register-sized runs of memory. Yields each run's pointer, and each
        element's lane or -1. No run reaches beyond the first or the last lane, or beyond their
        groups if each lane is that `member` of one."""
        step, count = hint(stride_along(place.offset, lanes.var) or 0), self._count(place, lanes)
        first, reach = substitute(place.offset, {lanes.var: 0}), (count - 1) * step + 1
        starts = [min(at, reach - count) for at in range(0, reach, count)]
        if member is not None:
            starts = [count * run - member for run in range(step)]
        for lane in range(0, lanes.width, count):
            for start in starts:
                held = [divmod(start + n, step) for n in range(count)]
                pointer = self._pointer(place, first + lane * step + start)
                if any(gap == 0 for _, gap in held):
                    yield pointer, [-1 if gap else lane + number for number, gap in held]

    def _count(self, place: Address, lanes: Lanes) -> int:
        return min(self._vector_bytes // place.dtype.itemsize, lanes.width)

    def _load_interleaved(self, place: Address, lanes: Lanes) -> Value:
        f, count = self._f, self._count(place, lanes)
        parts: dict[int, Value] = {}
        for pointer, held in self._registers(place, lanes, _member_of_group(place, lanes)):
            run, first = self._load_run(place, pointer, count, None), max(held) // count * count
            picks = [
                count + held.index(first + n) if first + n in held else n for n in range(count)
            ]
            parts[first] = f.shuffle(parts.get(first, run), run, picks)
        return f.concatenate(list(parts.values()))

    def _store_interleaved(self, place: Address, value: Value, lanes: Lanes) -> None:
        for pointer, held in self._registers(place, lanes):
            spread = self._f.shuffle(value, None, [max(held) if n < 0 else n for n in held])
            mask = constants([int(lane >= 0) for lane in held], "i1")
            mask = self._opaque(mask) if place.element == "i32" else mask
            self._masked("store", place, [spread, pointer, mask])

    def _pointers(self, place: Address, width: int) -> Value:
        return self._f.splat(self._pointer(place, place.offset), width)

    def _gather(self, place: Address, pointers: Value, mask: Value | None) -> Value:
        width = pointers.width
        if mask:  # Cheaper than a masked gather, which most CPUs do with a branch for each lane.
            pointers = self._or_zero(mask, pointers)
        arguments = [pointers, self._all(width), zeros(place.element, width)]
        return self._masked("gather", place, arguments)

    def _or_zero(self, mask: Value, pointers: Value) -> Value:
        """`pointers`, with those of masked lanes redirected to a constant zero."""
        self._f.declarations["zero"] = "@zero = private constant i64 0"
        return self._f.select(mask, pointers, Value("@zero", "ptr"))

    def _opaque(self, mask: Value) -> Value:
        """Hide from LLVM that `mask` is constant. With AVX-512, LLVM miscompiles a store of one
        lane of a truncated vector: it stores the untruncated lane, overwriting its neighbour."""
        f = self._f
        f.declarations["on"] = "@on = private constant i1 true"
        return f.binary("and", mask, f.here("load volatile i1, ptr @on", "i1"))

    def _fenced(self, run: Value, size: int) -> Value:
        """Keep a masked load of `size` bytes an instruction of its own.

        With AVX-512, LLVM 22 folds it into an operation under the same mask. It may then take the
        two apart again, and the load loses its mask. The fence takes only floats.
        """
        f = self._f
        if run.element in ("float", "double"):
            return f.intrinsic("arithmetic.fence", run)
        if size < 4:
            return run
        floats = f.pure(
            f"bitcast {run} to {vector_type('float', size // 4)}", "float", size // 4, run
        )
        fenced = f.intrinsic("arithmetic.fence", floats)
        return f.pure(f"bitcast {fenced} to {run.type}", run.element, run.width, fenced)

    def _masked(self, kind: str, place: Address, arguments: list[Value]) -> Value:
        reads = kind in ("load", "gather")
        data, pointer = (arguments[2], arguments[0]) if reads else arguments[:2]
        name = f"llvm.masked.{kind}.{data.mangled}.{pointer.mangled}"
        text = self._f.declare(name, data.type if reads else "void", arguments)
        aligned = f"{pointer.type} align {place.dtype.itemsize} {pointer.ref}"
        text = text.replace(str(pointer), aligned)
        if reads:
            return self._loaded(place, text, data.width, *arguments)
        self._f.do(text)
        return data

    def _from_memory(self, place: Address, value: Value) -> Value:
        is_bool = place.dtype is DType.BOOL
        return self._f.binary("icmp ne", value, constant(0, "i8")) if is_bool else value

    def _all(self, width: int) -> Value:
        return self._f.splat(constant(1, "i1"), width)


def _cleared(f: LlvmFunction, value: Value, mask: Value | None) -> Value:
    return f.select(mask, value, zeros(value.element, value.width)) if mask else value


def _load_narrow(f: LlvmFunction, start: Value, mask: Value, element: str, fits: Value) -> Value:
    """`fits` says that the whole vector lies in its buffer, so that reading it all is harmless."""
    kind, slot = vector_type(element, mask.width), f.alloca(element, mask.width)
    for is_at_the_edge in f.branch(f.binary("xor", fits, constant(1, "i1")), rare=True):
        if is_at_the_edge:
            # If this shared `slot`, LLVM would keep the usual case in memory too.
            lanes = f.alloca(element, mask.width)
            _copy_lanes(f, start, lanes, mask, element)
        source = lanes if is_at_the_edge else start
        f.do(f"store {f.here(f'load {kind}, {source}, align 1', element, mask.width)}, {slot}")
    return f.select(mask, f.load(slot, element, mask.width), zeros(element, mask.width))


def _member_of_group(place: Address, lanes: Lanes) -> int | None:
    """If the buffer is all groups as long as the lanes' stride, which element of one a lane reads.
    Whole groups may then be loaded, so the parts of complex numbers share aligned loads."""
    step = stride_along(place.offset, lanes.var)
    if not isinstance(step, int) or step < 2 or place.span == 0 or place.span % step != 0:
        return None
    member = place.offset % step
    return member if isinstance(member, int) else None


def _is_part_of_pair(place: Address, lanes: Lanes) -> bool:
    return stride_along(place.offset, lanes.var) == 2 and _member_of_group(place, lanes) is not None


def _copy_lanes(f: LlvmFunction, source: Value, target: Value, mask: Value, element: str) -> None:
    """A masked lane is copied within a spare slot, since a branch would often be mispredicted."""
    flags, spare = f.alloca("i8", mask.width), f.alloca(element)
    f.do(f"store {f.convert('zext', mask, 'i8')}, {flags}")
    with f.counted_loop(constant(mask.width, "i64")) as lane:
        is_on = f.binary("icmp ne", f.load(f.offset(flags, "i8", lane), "i8"), constant(0, "i8"))
        old, new = (f.select(is_on, f.offset(p, element, lane), spare) for p in (source, target))
        f.do(f"store {f.here(f'load {element}, {old}, align 1', element)}, {new}, align 1")


def _transposed(f: LlvmFunction, runs: Sequence[Value], itemsize: int) -> list[Value]:
    """Transpose `runs`, which are one block wide or form a square. Whole blocks are moved across
    the vectors first, and then elements within each block."""
    block = _BLOCK_BYTES // itemsize
    if runs[0].width == block:
        return _within_blocks(f, [f.concatenate(runs[row::block]) for row in range(block)])
    moved = [_of_blocks(f, runs[row::block], block) for row in range(block)]
    return [row for rows in zip(*moved) for row in _within_blocks(f, list(rows))]


def _of_blocks(f: LlvmFunction, vectors: Sequence[Value], block: int) -> Sequence[Value]:
    both = range(2 * vectors[0].width)
    alternate = [[lane for lane in both if lane // block % 2 == side] for side in (0, 1)]
    for _ in range(len(vectors).bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2]))
        vectors = [f.shuffle(a, b, lanes) for lanes in alternate for a, b in pairs]
    return vectors


def _within_blocks(f: LlvmFunction, rows: list[Value]) -> list[Value]:
    count, width = len(rows), rows[0].width
    half = count // 2
    interleavings = [
        [start + k + side for start in range(0, width, count) for k in steps for side in (0, width)]
        for steps in (range(half), range(half, count))
    ]
    for _ in range(count.bit_length() - 1):
        pairs = list(zip(rows[:half], rows[half:]))
        rows = [f.shuffle(a, b, lanes) for a, b in pairs for lanes in interleavings]
    return rows
