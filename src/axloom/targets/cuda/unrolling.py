"""How many times a loop's body is written out. An array lies in registers only if every loop that
indexes it is unrolled whole."""

from __future__ import annotations

from collections.abc import Mapping

from axloom import costs
from axloom.compiler.loops.ir import Block, For, Mark, Store, blocks_of, is_collective, stores_in
from axloom.ir.expr import Tensor
from axloom.ir.work import instructions
from axloom.targets.cuda.storage import BufferPlace


def copies_of(loop: For, places: Mapping[Tensor, BufferPlace]) -> int:
    extent, size = loop.var.extent, _size(loop.body, places)
    if isinstance(extent, int):
        accesses = (each for s in stores_in(loop.body) for each in (*s.targets, *s.loads))
        indexes = any(places[a.tensor].is_private and loop.var in a.variables for a in accesses)
        most = costs.GPU_UNROLLED_FOR_REGISTERS if indexes else costs.GPU_UNROLLED
        if loop.mark in (Mark.UNROLL, Mark.VECTORIZE) or extent * size <= most:
            return max(extent, 1)
    is_light = size * costs.GPU_PARTIAL_UNROLL <= 4 * costs.GPU_UNROLLED and not is_collective(
        loop.body
    )
    return costs.GPU_PARTIAL_UNROLL if is_light else 1


def _size(block: Block, places: Mapping[Tensor, BufferPlace]) -> int:
    total = 0
    for statement in block:
        inner = sum(_size(child, places) for child in blocks_of(statement))
        if isinstance(statement, Store):
            total += instructions(statement.values) + 1
        elif isinstance(statement, For) and statement.mark in (None, Mark.UNROLL):
            extent = statement.var.extent
            is_whole = (
                isinstance(extent, int) and extent * inner <= costs.GPU_UNROLLED_FOR_REGISTERS
            )
            total += inner * (
                extent if is_whole and isinstance(extent, int) else costs.GPU_PARTIAL_UNROLL
            )
        else:
            total += inner
    return total
