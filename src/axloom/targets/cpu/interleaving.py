"""Stores along a short last axis, such as a pixel's colours, as whole registers.

    unroll c < 3: vectorize i < 16: y[i, c] = ...

Each of the three vectors alone would be scattered. Together they cover 48 adjacent elements, so
they are shuffled into three vectors that are contiguous.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from axloom import costs
from axloom.compiler.loops.ir import For, Mark, Store
from axloom.ir.axes import offset
from axloom.ir.index import stride_along, variables_of
from axloom.targets.cpu.function import LlvmFunction, Value


def interleaving_store(unrolled: For) -> tuple[For, Store] | None:
    """The vector loop inside `unrolled` and its store, if the copies fill each other's gaps."""
    match unrolled.body:
        case (For(mark=Mark.VECTORIZE, body=(Store(targets=(target,)) as store,)) as lanes,):
            at, count = offset(target), unrolled.var.extent
        case _:
            return None
    is_dense = stride_along(at, unrolled.var) == 1 and stride_along(at, lanes.var) == count
    is_prefix = all(
        stride_along(c, lanes.var) == -1 and unrolled.var not in variables_of(c)
        for c in lanes.conditions
    )
    reads_own = any(load.tensor is target.tensor for load in store.loads)
    is_plain = not (store.combiner or unrolled.conditions or target.children or reads_own)
    is_short = count in range(2, costs.MOST_INTERLEAVED + 1) and lanes.var.extent != 1
    return (lanes, store) if is_dense and is_prefix and is_plain and is_short else None


def interleaved(f: LlvmFunction, rows: Sequence[Value]) -> Iterator[Value]:
    """As many vectors as `rows`, which hold one element of each row in turn."""
    width = rows[0].width
    for start in range(0, len(rows) * width, width):
        places = [divmod(start + n, len(rows)) for n in range(width)]
        vector, held = rows[0], [lane for lane, _ in places]
        for number, row in enumerate(rows[1:], 1):
            picks = [width + lane if k == number else n for n, (lane, k) in zip(held, places)]
            vector, held = f.shuffle(vector, row, picks), list(range(width))
        yield vector
