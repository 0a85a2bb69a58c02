"""The reference interpreter for loop nests: one element at a time, in program order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from axloom.ir.evaluate import Array, Evaluator, fold
from axloom.ir.expr import Tensor
from axloom.ir.index import Index, size_value
from axloom.ir.verify import require
from axloom.loops.ir import Block, For, If, LoopNest, Store


def interpret_nest(
    nest: LoopNest, inputs: Sequence[Array], sizes: Sequence[int] = ()
) -> list[Array]:
    """The outputs. Memory starts as NaN or another odd value, so that reading it early shows."""
    bindings: dict[Any, int] = dict(zip(nest.symbols, sizes, strict=True))
    arrays: dict[Tensor, Array] = dict(zip(nest.inputs, inputs, strict=True))
    for buffer in (*nest.outputs, *nest.temporaries):
        shape = [size_value(extent, bindings) for extent in buffer.shape]
        arrays[buffer] = np.full(shape, np.nan if buffer.dtype.is_float else 77, buffer.dtype.numpy)

    def holds(conditions: tuple[Index, ...]) -> bool:
        return all(size_value(condition, bindings) >= 0 for condition in conditions)

    def store(statement: Store) -> None:
        evaluator = Evaluator(arrays, bindings)
        values = [evaluator(value) for value in statement.values]
        if statement.combiner:
            state = [evaluator(target) for target in statement.targets]
            values = fold(statement.combiner, [t.dtype for t in statement.targets], state, values)
        for target, value in zip(statement.targets, values):
            array, at = arrays[target.tensor], tuple(int(evaluator.index(i)) for i in target.at)
            inside = all(0 <= index < extent for index, extent in zip(at, array.shape))
            require(inside, f"a write to {target.tensor.name} is out of bounds")
            array[at] = value

    def run(block: Block) -> None:
        for statement in block:
            if isinstance(statement, Store):
                store(statement)
            elif isinstance(statement, For):
                for step in range(size_value(statement.var.extent, bindings)):
                    bindings[statement.var] = step
                    if holds(statement.conditions):
                        run(statement.body)
            elif isinstance(statement, If):
                run(statement.then if holds(statement.conditions) else statement.otherwise)

    run(nest.body)
    return [arrays[output] for output in nest.outputs]
