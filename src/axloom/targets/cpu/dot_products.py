"""The operations on words that `compiler/contraction/words.py` makes, as LLVM instructions.

Each dot-product instruction has a *twin* in plain IR. It serves where the CPU lacks the
instruction, and for vectors that are shorter than a register.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from axloom.hardware import Target
from axloom.targets.cpu.function import LlvmFunction, Value, constant, vector_type, zeros

_INTRINSICS = {
    ("vpdpbusd", 64): "llvm.x86.avx512.vpdpbusd.512",
    ("vpdpbusd", 32): "llvm.x86.avx512.vpdpbusd.256",
    ("vdpbf16ps", 64): "llvm.x86.avx512bf16.dpbf16ps.512",
    ("vdpbf16ps", 32): "llvm.x86.avx512bf16.dpbf16ps.256",
    ("vpmaddwd", 64): "llvm.x86.avx512.pmaddw.d.512",
    ("vpmaddwd", 32): "llvm.x86.avx2.pmadd.wd",
    **{(n, 16): f"llvm.aarch64.neon.{n}.v4i32.v16i8" for n in ("sdot", "udot", "smmla", "ummla")},
    ("bfdot", 16): "llvm.aarch64.neon.bfdot.v4f32.v8bf16",
    ("bfmmla", 16): "llvm.aarch64.neon.bfmmla",
}
"""By instruction and the bytes of a vector."""
_WITHOUT_ACCUMULATOR = {"vpmaddwd"}
_ELEMENTS = {"int8": "i8", "uint8": "i8", "int16": "i16", "bfloat16": "bfloat"}
_BITS = {"i8": 8, "i16": 16, "bfloat": 16, "i32": 32}


class DotEmitter:
    def __init__(self, function: LlvmFunction, target: Target) -> None:
        self._f, self._target = function, target

    def accumulate(self, op: str, total: Value, left: Value, right: Value) -> Value:
        """`total`, plus the products of the terms in two words."""
        f, instruction = self._f, self._target.instruction(op)
        width = max(each.width for each in (total, left, right))
        lanes = min(width, self._target.lanes(4))
        name = _INTRINSICS.get((instruction.name, 4 * lanes))
        if not (name and self._target.has(instruction.feature)):
            return twin(f, instruction.operands, total, left, right)

        def on_a_register(total: Value, *words: Value) -> Value:
            terms = [_as(f, w, _ELEMENTS[label]) for w, label in zip(words, instruction.operands)]
            if instruction.name in _WITHOUT_ACCUMULATOR:
                return f.binary("add", total, _called(f, name, total.element, lanes, terms))
            return _called(f, name, total.element, lanes, [total, *terms])

        return _by_registers(f, on_a_register, [total, left, right], lanes)

    def on_blocks(self, op: str, total: Value, rows: Value, columns: Value) -> Value:
        """`total`, a 2x2 matrix, plus the products of two rows and two columns of two words."""
        f, instruction = self._f, self._target.instruction(op)
        matrix, labels = instruction.matrix, instruction.operands
        if matrix and self._target.has(matrix.feature):
            terms = [_as(f, w, _ELEMENTS[label]) for w, label in zip((rows, columns), labels)]
            return _called(f, _INTRINSICS[matrix.name, 16], total.element, 4, [total, *terms])
        for n in range(2):
            left = f.shuffle(rows, None, [n, n, 2 + n, 2 + n])
            total = twin(f, labels, total, left, f.shuffle(columns, None, [n, 2 + n, n, 2 + n]))
        return total

    def joined(self, parts: Sequence[Value]) -> Value:
        """A word of narrow `parts`, the first lowest."""
        f, bits = self._f, 32 // len(parts)
        wide = [f.convert("zext", part, "i32") for part in parts]
        moved = (f.binary("shl", w, constant(bits * n, "i32")) for n, w in enumerate(wide) if n)
        return functools.reduce(functools.partial(f.binary, "or"), moved, wide[0])

    def rounded_pair(self, low: Value, high: Value) -> Value | None:
        """A word of two float32 values rounded to bfloat16, if one instruction does that.

        It flushes subnormals to zero, as the dot product that reads the word would.
        """
        f, lanes = self._f, self._target.lanes(4)
        if not self._target.has("avx512bf16") or max(low.width, high.width) < lanes or lanes < 8:
            return None

        def on_a_register(low: Value, high: Value) -> Value:
            name = f"llvm.x86.avx512bf16.cvtne2ps2bf16.{32 * lanes}"
            halves = _as(f, _called(f, name, "bfloat", 2 * lanes, [high, low]), "i16")
            paired = [lane + side for lane in range(lanes) for side in (0, lanes)]
            return _as(f, f.shuffle(halves, None, paired), "i32")

        return _by_registers(f, on_a_register, [low, high], lanes)

    def widened(self, pair: Value, is_signed: bool) -> Value:
        """A word of two int16, from two bytes."""
        f = self._f
        return _as(f, f.convert("sext" if is_signed else "zext", _as(f, pair, "i8"), "i16"), "i32")

    def low_pair_widened(self, four: Value) -> Value:
        """A word of two int16, from the low two of four unsigned bytes. It takes one shuffle."""
        f, count = self._f, 4 * four.width
        order = [n for first in range(0, count, 4) for n in (first, count, first + 1, count)]
        return _as(f, f.shuffle(_as(f, four, "i8"), zeros("i8", count), order), "i32")


def twin(f: LlvmFunction, labels: Sequence[str], total: Value, *words: Value) -> Value:
    """A dot-product instruction in plain IR. `labels` are the dtypes of its terms."""
    bits = _BITS[_ELEMENTS[labels[0]]]

    def term(word: Value, label: str, number: int) -> Value:
        top = f.binary("shl", word, constant(32 - bits * (number + 1), "i32"))
        if label == "bfloat16":
            return f.convert("bitcast", f.binary("and", top, constant(-1 << 16, "i32")), "float")
        return f.binary("lshr" if label == "uint8" else "ashr", top, constant(32 - bits, "i32"))

    for number in range(32 // bits):
        left, right = (term(w, label, number) for w, label in zip(words, labels))
        if total.element == "float":
            total = f.intrinsic("fmuladd", left, right, total)
        else:
            total = f.binary("add", total, f.binary("mul", left, right))
    return total


def _by_registers(
    f: LlvmFunction, operation: Callable[..., Value], values: Sequence[Value], lanes: int
) -> Value:
    """An intrinsic takes exactly one register, so LLVM cannot split a wider vector for it."""

    def register(value: Value, start: int) -> Value:
        is_whole = value.width in (1, lanes)
        return (
            f.splat(value, lanes)
            if is_whole
            else f.shuffle(value, None, range(start, start + lanes))
        )

    starts = range(0, max(value.width for value in values), lanes)
    return f.concatenate([operation(*(register(v, start) for v in values)) for start in starts])


def _called(f: LlvmFunction, name: str, element: str, width: int, args: Sequence[Value]) -> Value:
    return f.pure(f.declare(name, vector_type(element, width), args), element, width, *args)


def _as(f: LlvmFunction, value: Value, element: str) -> Value:
    """The same bits, as a vector of other elements."""
    width = value.width * _BITS[value.element] // _BITS[element]
    return f.pure(f"bitcast {value} to {vector_type(element, width)}", element, width, value)
