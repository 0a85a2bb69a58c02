"""Orders a row of integer keys with Batcher's bitonic network, generated for the target's vectors.

To merge two sorted halves, each key is first compared with its mirror image. Then keys a quarter of
the run apart are compared, then an eighth, and so on. Every comparison puts the lesser key first,
so the keys beyond the end of a row count as the highest, and the row may have any length.

A *block* is sorted and merged in registers. Longer runs are merged by passes that each do three
stages, depth first so that most passes stay in cache. Nothing branches on a key, except that when
few keys are wanted, a bound discards most of the others first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from axloom import costs
from axloom.compiler.loops.ir import SortPlan, SortRow
from axloom.hardware import Target
from axloom.ir.dtype import DType
from axloom.targets.cpu.function import LlvmFunction, Value, constant, element_type

_Keys: TypeAlias = list[Value]
"""One vector for each of a row's buffers. They are compared in order, as the parts of a tuple."""
_Buffers: TypeAlias = Sequence[Value]
"""A pointer into each of those buffers."""

_MOST_STAGES_IN_A_PASS = 3
"""The eight vectors of such a pass lie a power of two apart, and fill one set of the L1 cache."""


def sort_row(
    f: LlvmFunction, sort: SortRow, target: Target, row: _Buffers, length: Value, wanted: Value
) -> None:
    plan, dtype = sort.plan, sort.keys[0].dtype
    sorter = _Sorter(plan, dtype, len(row), target)
    if sort.var.extent == plan.block:
        sorter.in_registers(f, row, is_bitonic=False)
    elif plan.selects:
        sorter.select(f, row, length, wanted)
    elif len(row) == 1:
        sorter.sort(f, row, length, plan.run)
    else:
        _Pairs(sorter, _Sorter(plan, dtype, 1, target)).sort(f, row, length, plan.run)


class _Sorter:
    """Writes the code for rows whose keys have this many `parts`."""

    def __init__(self, plan: SortPlan, dtype: DType, parts: int, target: Target) -> None:
        self._block, self._parts, self.dtype = plan.block, parts, dtype
        self._element, self._itemsize = element_type(dtype), dtype.itemsize
        self._highest = constant(dtype.highest, self._element)
        self.width = min(target.lanes(dtype.itemsize), self._block // 2)
        self._stages = min(_MOST_STAGES_IN_A_PASS, (self._block // self.width).bit_length())

    def select(self, f: LlvmFunction, row: _Buffers, length: Value, wanted: Value) -> None:
        """Deal the keys into groups, and move the least of each group to the front. The `wanted`
        least of those bound the answer, so of the other keys only the few below it are sorted."""
        few = f.binary("udiv", length, _i64(costs.MOST_KEYS_PER_GROUP))
        enough = f.binary("mul", wanted, _i64(costs.GROUPS_PER_WANTED_KEY))
        groups = f.intrinsic("smax", f.intrinsic("smax", few, enough), _i64(1))
        groups = f.intrinsic("smin", self._whole_blocks(f, groups), length)
        with _steps(f, groups, length, f.intrinsic("smax", groups, _i64(1))) as start:
            count = f.intrinsic("smin", groups, f.binary("sub", length, start))
            with _steps(f, _i64(0), count, _i64(self.width)) as position:
                front = self.at(f, row, position)
                places = front, self.at(f, front, start)
                for place, keys in zip(places, _ordered(f, *(self.load(f, p) for p in places))):
                    self.store(f, place, keys)
        self.sort(f, row, groups)
        for has_others in f.branch(f.binary("icmp slt", groups, length)):
            if has_others:
                count = self._keep_lesser(f, row, groups, length, wanted)
                for has_found in f.branch(f.binary("icmp sgt", count, wanted)):
                    if has_found:
                        # Keys that are left in the first blocks are above the bound, so harmless.
                        end = self._whole_blocks(f, count)
                        with _steps(f, f.intrinsic("smax", count, groups), end, _i64(1)) as at:
                            self.store(f, self.at(f, row, at), [self._highest] * self._parts)
                        self.sort(f, row, end)

    def _keep_lesser(
        self, f: LlvmFunction, row: _Buffers, start: Value, end: Value, wanted: Value
    ) -> Value:
        """After the first `wanted` keys, put those from `start` on that are less than the last of
        them. Returns how many keys there are then."""
        last = f.intrinsic("smax", f.binary("sub", wanted, _i64(1)), _i64(0))
        bound = [f.load(pointer, self._element) for pointer in self.at(f, row, last)]
        kept = f.alloca("i64")
        f.do(f"store {wanted}, {kept}")
        with _steps(f, start, end, _i64(self.width)) as position:
            keys = self.load(f, self.at(f, row, position))
            is_less = _is_less(f, keys, bound)
            for has_any in f.branch(f.any_lane(is_less)):
                if has_any:
                    count, steps = f.load(kept, "i64"), f.convert("zext", is_less, "i64")
                    for lane in range(self.width):
                        one = [f.shuffle(part, None, [lane]) for part in keys]
                        self.store(f, self.at(f, row, count), one)
                        count = f.binary("add", count, f.shuffle(steps, None, [lane]))
                    f.do(f"store {count}, {kept}")
        return f.load(kept, "i64")

    def sort(self, caller: LlvmFunction, row: _Buffers, length: Value, run: int = 1) -> None:
        """Sort each block, unless it lies in a sorted `run`, and merge the runs that it ends."""
        for f, own, (end,) in self._call(caller, f"sort{run}", row, length):
            block, size = _i64(max(self._block, run)), f.alloca("i64")
            with _steps(f, _i64(0), end, block) as start:
                if run < self._block:
                    self.in_registers(f, self.at(f, own, start), is_bitonic=False)
                done = f.binary("add", start, block)
                # As carries do in binary counting, each trailing 1 bit of the block's number
                # merges two runs of that bit's size. For the last block, every 1 bit does.
                trailing = f.binary("and", start, f.binary("xor", done, _i64(-1)))
                halves = f.select(f.binary("icmp eq", done, end), start, trailing)
                f.do(f"store {halves}, {size}")
                with f.counted_loop(f.intrinsic("ctpop", halves)):
                    left = f.load(size, "i64")
                    half = f.binary("and", left, f.binary("sub", _i64(0), left))
                    f.do(f"store {f.binary('xor', left, half)}, {size}")
                    whole = f.binary("add", half, half)
                    first = f.binary("and", start, f.binary("sub", _i64(0), whole))
                    count = f.binary("sub", done, first)
                    self._merge(f, self.at(f, own, first), count, whole, mirrors=True)

    def _merge(
        self, f: LlvmFunction, run: _Buffers, length: Value, size: Value, mirrors: bool
    ) -> None:
        """A run of `size` keys, of which `length` exist, has sorted halves or else is bitonic.

        The pass may go on into the stages within a block. Doing those twice changes nothing.
        """
        part = f.binary("lshr", size, _i64(self._stages))
        self._pass(f, run, length, part, mirrors)
        part = f.intrinsic("smax", part, _i64(self._block))
        with _steps(f, _i64(0), length, part) as start:
            rest = f.intrinsic("smin", f.binary("sub", length, start), part)
            self._finish(f, self.at(f, run, start), rest, part)

    def _finish(self, caller: LlvmFunction, run: _Buffers, length: Value, size: Value) -> None:
        """Sort a bitonic run."""
        for f, own, sizes in self._call(caller, "finish", run, length, size):
            for is_block in f.branch(f.binary("icmp eq", sizes[1], _i64(self._block))):
                if is_block:
                    self.in_registers(f, own, is_bitonic=True)
                else:
                    self._merge(f, own, sizes[0], sizes[1], mirrors=False)

    def _pass(
        self, f: LlvmFunction, run: _Buffers, length: Value, part: Value, mirrors: bool
    ) -> None:
        """The first stages of a merge, on one vector from each `part` of the run at a time."""
        count, width = 1 << self._stages, self.width
        beyond = [f.alloca(self._element, width) for _ in run]
        self.store(f, beyond, [f.splat(self._highest, width)] * self._parts)
        with _steps(f, _i64(0), part, _i64(width)) as ahead:
            back = f.binary("sub", f.binary("sub", part, _i64(width)), ahead)
            places, vectors = [], []
            for number in range(count):
                is_mirrored = mirrors and 2 * number >= count
                start = f.binary("mul", part, _i64(number))
                position = f.binary("add", start, back if is_mirrored else ahead)
                place, exists = self.at(f, run, position), f.binary("icmp slt", position, length)
                if not mirrors or is_mirrored:  # The first of two sorted halves is whole.
                    place = [f.select(exists, *pair) for pair in zip(place, beyond)]
                places.append((place, is_mirrored))
                vectors.append(_reversed_if(f, is_mirrored, self.load(f, place)))
            for mask in _merge_masks(count, mirrors):
                for low in (number for number in range(count) if number < number ^ mask):
                    pair = _ordered(f, vectors[low], vectors[low ^ mask])
                    vectors[low], vectors[low ^ mask] = pair
            for (place, is_mirrored), keys in zip(places, vectors):
                self.store(f, place, _reversed_if(f, is_mirrored, keys))

    def in_registers(self, f: LlvmFunction, block: _Buffers, is_bitonic: bool) -> None:
        """Sort one block. If it `is_bitonic`, the stages of one merge are enough."""
        places = [self.at(f, block, _i64(at)) for at in range(0, self._block, self.width)]
        sizes = (2 << level for level in range(self._block.bit_length() - 1))
        masks = [mask for size in sizes for mask in _merge_masks(size, mirrors=True)]
        network = _Network(f, [self.load(f, place) for place in places], is_bitonic)
        ordered = network.run(_merge_masks(self._block, mirrors=False) if is_bitonic else masks)
        for place, keys in zip(places, ordered):
            self.store(f, place, keys)

    def _call(
        self, caller: LlvmFunction, role: str, buffers: _Buffers, *sizes: Value
    ) -> Iterator[tuple[LlvmFunction, _Buffers, Sequence[Value]]]:
        """Call a function of the module. If that is new, yields it and its parameters, so that its
        body can be written."""
        name, given = f"{role}.{self._parts}x{self._block}x{self._element}", (*buffers, *sizes)
        if name not in caller.declarations:
            with caller.subroutine(name, [value.element for value in given]) as (f, own):
                yield f, own[: self._parts], own[self._parts :]
        caller.do(f"call void @{name}({', '.join(map(str, given))})")

    def _whole_blocks(self, f: LlvmFunction, count: Value) -> Value:
        return f.binary("and", f.binary("add", count, _i64(self._block - 1)), _i64(-self._block))

    def at(self, f: LlvmFunction, buffers: _Buffers, position: Value) -> _Buffers:
        return [f.offset(pointer, self._element, position) for pointer in buffers]

    def load(self, f: LlvmFunction, place: _Buffers) -> _Keys:
        kind, align = f"<{self.width} x {self._element}>", f"align {self._itemsize}"
        return [f.here(f"load {kind}, {p}, {align}", self._element, self.width) for p in place]

    def store(self, f: LlvmFunction, place: _Buffers, keys: _Keys) -> None:
        for pointer, part in zip(place, keys):
            f.do(f"store {part}, {pointer}, align {self._itemsize}")


class _Pairs:
    """Sorts pairs of keys. Where their ranges are narrow enough, as those of most int64 data and
    its positions are, each pair is packed into one key, which sorts four times as fast."""

    def __init__(self, pairs: _Sorter, singles: _Sorter) -> None:
        self._pairs, self._singles, dtype = pairs, singles, pairs.dtype
        self._element, self._bits = element_type(dtype), 8 * dtype.itemsize
        self._lowest = constant(dtype.lowest, self._element)
        self._highest = constant(dtype.highest, self._element)

    def sort(self, f: LlvmFunction, row: _Buffers, length: Value, run: int) -> None:
        (first, first_bits), (second, shift) = self._ranges(f, row, length)
        room = constant(self._bits - 2, self._element)
        for fits in f.branch(f.binary("icmp sle", f.binary("add", first_bits, shift), room)):
            if not fits:
                self._pairs.sort(f, row, length, run)
                continue
            for place, keys in self._vectors(f, row, length):
                high = f.binary("shl", f.binary("sub", keys[0], first), shift)
                packed = f.binary("or", high, f.binary("sub", keys[1], second))
                self._pairs.store(f, place, [f.select(self._is_padding(f, keys), keys[0], packed)])
            self._singles.sort(f, row[:1], length, run)
            for place, (packed, _) in self._vectors(f, row, length):
                high, is_padding = f.binary("lshr", packed, shift), self._is_padding(f, [packed])
                low = f.binary("xor", packed, f.binary("shl", high, shift))
                keys = [f.binary("add", high, first), f.binary("add", low, second)]
                self._pairs.store(f, place, [f.select(is_padding, packed, key) for key in keys])

    def _ranges(self, f: LlvmFunction, row: _Buffers, length: Value) -> list[tuple[Value, Value]]:
        """For each part, its least value and the bits that its range needs."""
        width, ends = self._pairs.width, {"smin": self._highest, "smax": self._lowest}
        slots = [{op: f.alloca(self._element, width) for op in ends} for _ in row]
        for op, slot in (item for own in slots for item in own.items()):
            f.do(f"store {f.splat(ends[op], width)}, {slot}")
        for _, keys in self._vectors(f, row, length):
            for own, key in zip(slots, keys):
                for op, slot in own.items():
                    counted = f.select(self._is_padding(f, keys), ends[op], key)
                    best = f.intrinsic(op, f.load(slot, self._element, width), counted)
                    f.do(f"store {best}, {slot}")
        found = []
        for own in slots:
            least, most = (f.across(op, f.load(own[op], self._element, width)) for op in ends)
            span = [f.binary("sub", most, least), constant(0, "i1")]
            zeros = f.here(
                f.declare(f"llvm.ctlz.{self._element}", self._element, span), self._element
            )
            found.append((least, f.binary("sub", constant(self._bits, self._element), zeros)))
        return found

    def _vectors(
        self, f: LlvmFunction, row: _Buffers, length: Value
    ) -> Iterator[tuple[_Buffers, _Keys]]:
        with _steps(f, _i64(0), length, _i64(self._pairs.width)) as position:
            place = self._pairs.at(f, row, position)
            yield place, self._pairs.load(f, place)

    def _is_padding(self, f: LlvmFunction, keys: _Keys) -> Value:
        return f.binary("icmp eq", f.intrinsic("smin", keys[0], keys[-1]), self._highest)


class _Network:
    """The keys of one block, in registers. Each is known by its position in the network.

    Some bits of a position choose the lane, and the others the register. Only whole registers are
    compared, so a stage that pairs lanes first trades that bit for one of a register's.
    """

    def __init__(self, f: LlvmFunction, vectors: Sequence[_Keys], keeps_places: bool) -> None:
        """Unless it `keeps_places`, the low bits, which most stages pair, choose the register."""
        self._f, self._width = f, vectors[0][0].width
        self._size = self._width * len(vectors)
        self._bits = [1 << number for number in range(self._size.bit_length() - 1)]
        self._in_order = self._bits[: self._width.bit_length() - 1]
        self._lanes = [bit * (1 if keeps_places else len(vectors)) for bit in self._in_order]
        self._held = dict(zip(self._layout(), vectors))

    def run(self, masks: Sequence[int]) -> list[_Keys]:
        """Each stage compares the key at `p` with that at `p ^ mask`. Gives the keys in order."""
        tops = [1 << (mask.bit_length() - 1) for mask in masks]
        for stage, (mask, top) in enumerate(zip(masks, tops)):
            layout = list(self._held)
            if top in self._lanes:
                later = [*tops[stage:], *self._bits[::-1]]
                spare = max((b for b in self._bits if b not in self._lanes), key=later.index)
                self._lanes[self._lanes.index(top)] = spare
                layout = self._layout()
            held: dict[tuple[int, ...], _Keys] = {}
            for lows in (positions for positions in layout if not positions[0] & top):
                highs = tuple(position ^ mask for position in lows)
                held[lows], held[highs] = _ordered(self._f, self._take(lows), self._take(highs))
            self._held = held
        while len(missing := [bit for bit in self._in_order if bit not in self._lanes]) > 1:
            self._lanes[self._lanes.index(max(self._lanes))] = missing[0]
            self._held = {positions: self._take(positions) for positions in self._layout()}
        self._lanes = self._in_order
        return list(map(self._take, self._layout()))

    def _layout(self) -> list[tuple[int, ...]]:
        """The positions in each register, for the current choice of the lanes' bits."""
        lanes = [
            sum(bit for number, bit in enumerate(self._lanes) if lane >> number & 1)
            for lane in range(self._width)
        ]
        firsts = (position for position in range(self._size) if not position & lanes[-1])
        return [tuple(first + lane for lane in lanes) for first in firsts]

    def _take(self, positions: tuple[int, ...]) -> _Keys:
        """The keys at `positions`, which lie in one or two registers."""
        if positions in self._held:
            return self._held[positions]
        first, *other = (own for own in self._held if not set(own).isdisjoint(positions))
        picks = list(map((*first, *(other[0] if other else ())).index, positions))
        seconds = self._held[other[0]] if other else [None] * len(self._held[first])
        return [self._f.shuffle(a, b, picks) for a, b in zip(self._held[first], seconds)]


def _merge_masks(size: int, mirrors: bool) -> list[int]:
    """The stages that merge a run: each compares the key at `p` with that at `p ^ mask`."""
    distances = [size >> level for level in range(1, size.bit_length())]
    return [size - 1, *distances[1:]] if mirrors else distances


def _is_less(f: LlvmFunction, a: _Keys, b: _Keys) -> Value:
    is_less = f.binary("icmp slt", a[0], b[0])
    if len(a) == 1:
        return is_less
    is_tied = f.binary("icmp eq", a[0], b[0])
    return f.binary("or", is_less, f.binary("and", is_tied, _is_less(f, a[1:], b[1:])))


def _ordered(f: LlvmFunction, a: _Keys, b: _Keys) -> tuple[_Keys, _Keys]:
    """In each lane, the lesser key and the greater."""
    if len(a) == 1:
        return [f.intrinsic("smin", *a, *b)], [f.intrinsic("smax", *a, *b)]
    stays = _is_less(f, a, b)
    return [f.select(stays, *p) for p in zip(a, b)], [f.select(stays, *p) for p in zip(b, a)]


def _reversed_if(f: LlvmFunction, is_wanted: bool, keys: _Keys) -> _Keys:
    return [f.shuffle(part, None, range(part.width)[::-1]) for part in keys] if is_wanted else keys


@contextmanager
def _steps(f: LlvmFunction, start: Value, end: Value, step: Value) -> Iterator[Value]:
    """A loop over `range(start, end, step)`."""
    reach = f.binary("add", f.binary("sub", end, start), f.binary("sub", step, _i64(1)))
    with f.counted_loop(f.binary("sdiv", reach, step)) as number:
        yield f.binary("add", start, f.binary("mul", number, step))


def _i64(number: int) -> Value:
    return constant(number, "i64")
