"""A kernel's source: the device functions of its loop nests, whose blocks are laid end to end.

Its one parameter is a table: every nest's pointers, then where each nest's blocks end, then the
symbols. Nests that share a function find their own row of it at run time, so an optimiser's hundred
tensors need the code of only a few.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from axloom.runtime.cuda.launch import CudaKernel, DeviceFunction

MOST_WORDS = 500
"""The length of the table. Every driver takes 4 KiB of parameters."""
_LARGE_BLOCK = 1024


def cuda_kernel(operations: Iterable[str], functions: Sequence[DeviceFunction]) -> CudaKernel:
    """There is one function for each nest, and repeats of a function are adjacent.

    The kernel is named after `operations`, for profilers to show.
    """
    name = "_".join(["axloom", *re.findall("[A-Za-z0-9]+", " ".join(operations))])[:64]
    text = "\n".join(_lines(name, functions)) + "\n"
    shared_bytes = max(function.shared_bytes for function in functions)
    return CudaKernel(name, _prelude(), text, functions[0].threads, shared_bytes)


def _lines(name: str, functions: Sequence[DeviceFunction]) -> Iterator[str]:
    threads = functions[0].threads
    runs = [(f, len(list(same))) for f, same in itertools.groupby(functions)]
    for number, (function, _) in enumerate(runs):
        yield f"INLINE void nest{number}({', '.join(function.parameters)}) {{"
        yield from (function.body, "}", "")
    pointers, count = sum(len(f.pointers) for f in functions), len(functions)
    numbers = count + sum(len(function.symbols) for function in functions)
    yield f"struct Table {{ void* pointers[{pointers}]; i64 numbers[{numbers}]; }};\n"
    # Unless told that one is enough, ptxas spills registers for two large blocks to fit.
    bounds = f"{threads}, 1" if threads >= _LARGE_BLOCK else threads
    yield f'extern "C" __global__ void __launch_bounds__({bounds})'
    yield f"{name}(const __grid_constant__ Table table) {{"
    nest, pointer, symbol = 0, 0, count
    for number, (function, copies) in enumerate(runs):
        is_last = nest + copies == count
        yield "  {" if is_last else f"  if (blockIdx.x < table.numbers[{nest + copies - 1}]) {{"
        yield from _call(f"nest{number}", function, copies, nest, pointer, symbol)
        yield "  }" if is_last else "    return;\n  }"
        nest, pointer = nest + copies, pointer + copies * len(function.pointers)
        symbol += copies * len(function.symbols)
    yield "}"


def _call(
    name: str, function: DeviceFunction, copies: int, nest: int, pointer: int, symbol: int
) -> Iterator[str]:
    def entry(field: str, first: int, width: int, column: int) -> str:
        row = f" + {width} * row" if copies > 1 else ""
        return f"table.{field}[{first + column}{row}]"

    start = f"table.numbers[{nest - 1}]" if nest else "0"
    yield f"    i64 start = {start};"
    if copies > 1:
        end = entry("numbers", nest, 1, 0)
        yield "    int row = 0;"
        yield f"    for (; blockIdx.x >= {end}; ++row) start = {end};"
    width, symbols = len(function.pointers), len(function.symbols)
    arguments = [
        "blockIdx.x - start",
        *(f"({k}){entry('pointers', pointer, width, n)}" for n, k in enumerate(function.pointers)),
        *(entry("numbers", symbol, symbols, n) for n in range(symbols)),
    ]
    yield f"    {name}({', '.join(arguments)});"


def table_words(function: DeviceFunction) -> int:
    return len(function.pointers) + 1 + len(function.symbols)


@functools.cache
def _prelude() -> str:
    return Path(__file__).with_name("prelude.cuh").read_text()
