"""Gathers whose elements lie close together, as in resizing.

If a register's elements are all within two registers of memory, two loads and a permutation replace
the gather. NEON needs none of this: it has four lanes, and loads them one by one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from axloom.hardware import Target
from axloom.targets.cpu.function import LlvmFunction, Value, constant, vector_type

_FAR = 1 << 30
"""Stands for the position of a masked lane, so that it is not the least."""


class Row(NamedTuple):
    """The place in a buffer from which a gather's positions count. All sizes are in elements."""

    pointer: Value
    element: str
    offset: Value
    starts: Value
    """How many of the buffer's elements have a whole window from there on."""
    latest: Value
    """The last position at which a window need start."""


@dataclass(frozen=True)
class Window:
    """Two registers of memory, which are permuted in words of 32 or 64 bits."""

    itemsize: int
    vector_bytes: int

    @staticmethod
    def of(itemsize: int, target: Target) -> Window | None:
        """None unless the CPU can permute such elements."""
        if target.vector_bytes == 64 and target.has("avx512bw"):
            return Window(itemsize, 64)
        has_avx2 = target.vector_bytes >= 32 and target.has("avx2")
        return Window(itemsize, 32) if has_avx2 and itemsize <= 4 else None

    @property
    def lanes(self) -> int:
        return self.vector_bytes // max(self.itemsize, 4)

    @property
    def reach(self) -> int:
        """The number of elements that it holds."""
        return 2 * self.vector_bytes // self.itemsize

    def load(
        self,
        f: LlvmFunction,
        row: Row,
        positions: Value,
        mask: Value | None,
        gather: Callable[[Value, Value | None], Value],
    ) -> Value:
        """The elements at `positions`, with anything in masked lanes. If they lie too far apart, or
        the window would leave the buffer, `gather` loads them from their pointers."""
        word, is_narrow = "i64" if self.itemsize == 8 else "i32", self.itemsize < 4
        first, picks = _from_least(f, positions, mask, row.latest)
        is_far = f.any_lane(f.binary("icmp uge", picks, constant(self.reach, picks.element)))
        fits = f.binary("icmp ult", f.binary("add", row.offset, first), row.starts)

        def permute() -> Value:
            start, kind = f.offset(row.pointer, row.element, first), vector_type(word, self.lanes)
            pointers = start, f.offset(start, word, constant(self.lanes, "i64"))
            low, high = (f.here(f"load {kind}, {at}, align 1", word, self.lanes) for at in pointers)
            if not is_narrow:
                return _words(f, low, high, _resized(f, picks, word))
            bits = f.binary("mul", _resized(f, picks, word), constant(8 * self.itemsize, word))
            words = _words(f, low, high, f.binary("lshr", bits, constant(5, word)))
            return f.binary("lshr", words, f.binary("and", bits, constant(31, word)))

        def far() -> Value:
            text = f"getelementptr {row.element}, {row.pointer}, {positions}"
            value = gather(f.here(text, "ptr", self.lanes), mask)
            return f.convert("zext" if is_narrow else "bitcast", value, word)

        is_near = f.binary("and", f.binary("xor", is_far, constant(1, "i1")), fits)
        words = f.usually(is_near, permute, far)
        return f.convert("trunc" if is_narrow else "bitcast", words, row.element)


def _from_least(
    f: LlvmFunction, positions: Value, mask: Value | None, latest: Value
) -> tuple[Value, Value]:
    """The least of the active `positions`, but at most `latest`, and their distances from that."""
    element = positions.element
    active = f.select(mask, positions, constant(_FAR, element)) if mask else positions
    first = f.intrinsic("smin", _resized(f, f.across("smin", active), "i64"), latest)
    distances = f.binary("sub", positions, _resized(f, first, element))
    return first, f.select(mask, distances, constant(0, element)) if mask else distances


def _resized(f: LlvmFunction, value: Value, element: str) -> Value:
    """A signed integer, in 32 or in 64 bits."""
    if value.element == element:
        return value
    return f.convert("sext" if element == "i64" else "trunc", value, element)


def _words(f: LlvmFunction, low: Value, high: Value, picks: Value) -> Value:
    def intrinsic(name: str, *arguments: Value) -> Value:
        text = f.declare(f"llvm.x86.{name}", low.type, arguments)
        return f.pure(text, low.element, low.width, *arguments)

    if low.element == "i64" or low.width == 16:
        size = "q" if low.element == "i64" else "d"
        return intrinsic(f"avx512.vpermi2var.{size}.512", low, picks, high)
    is_high = f.binary("icmp uge", picks, constant(low.width, "i32"))
    return f.select(is_high, *(intrinsic("avx2.permd", half, picks) for half in (high, low)))
