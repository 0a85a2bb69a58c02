"""Say a nest in the terms that a CPU has: a group is unrolled, and one core takes the blocks and
threads of a GPU in turn."""

from __future__ import annotations

from dataclasses import replace

from axloom.compiler.loops.ir import (
    Barrier,
    Block,
    For,
    LoopNest,
    Mark,
    Statement,
    blocks_of,
    has_barrier,
    with_blocks,
)
from axloom.ir.verify import require

_ON_A_CPU = {Mark.GROUP: Mark.UNROLL, Mark.BLOCK: None, Mark.THREAD: None}


def for_cpu(nest: LoopNest) -> LoopNest:
    """It must run before compaction, which counts on each thread having its own temporaries."""
    return replace(nest, body=_block(nest.body), shared=frozenset())


def _block(block: Block) -> Block:
    return tuple(_statement(each) for each in block if not isinstance(each, Barrier))


def _statement(statement: Statement) -> Statement:
    if isinstance(statement, For) and statement.mark in _ON_A_CPU:
        waits = statement.mark is Mark.THREAD and has_barrier(statement.body)
        require(not waits, f"the threads {statement.var} wait for each other, so cannot take turns")
        statement = replace(statement, mark=_ON_A_CPU[statement.mark])
    return with_blocks(statement, [_block(child) for child in blocks_of(statement)])
