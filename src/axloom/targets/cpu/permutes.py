"""Picking lanes out of two registers, at positions that are known only at run time.

Where a gather's elements lie close together, as in resizing, two loads and such a permutation take
a tenth of the time. NEON needs none of this: it has four lanes, and loads them one by one.
"""

from __future__ import annotations

from axloom.targets.cpu.function import LlvmFunction, Value, constant


def word_bytes(itemsize: int, vector_bytes: int) -> int | None:
    """The size of the words in which the CPU permutes such elements, if it can."""
    size = max(itemsize, 4)
    return size if vector_bytes == 64 or (vector_bytes, size) == (32, 4) else None


def permuted(f: LlvmFunction, low: Value, high: Value, picks: Value, itemsize: int) -> Value:
    """A word for each of `picks`, which count elements of `itemsize` bytes through the words of
    `low` and then `high`. A narrow element is in the low bits of its word."""
    if itemsize >= 4:
        return _words(f, low, high, picks)
    bits = f.binary("shl", picks, constant(2 + itemsize, "i32"))
    words = _words(f, low, high, f.binary("lshr", bits, constant(5, "i32")))
    return f.binary("lshr", words, f.binary("and", bits, constant(31, "i32")))


def _words(f: LlvmFunction, low: Value, high: Value, picks: Value) -> Value:
    def intrinsic(name: str, *arguments: Value) -> Value:
        text = f.declare(f"llvm.x86.{name}", low.type, arguments)
        return f.pure(text, low.element, low.width, *arguments)

    if low.element == "i64" or low.width == 16:
        size = "q" if low.element == "i64" else "d"
        return intrinsic(f"avx512.vpermi2var.{size}.512", low, picks, high)
    is_high = f.binary("icmp uge", picks, constant(low.width, "i32"))
    return f.select(is_high, *(intrinsic("avx2.permd", half, picks) for half in (high, low)))
