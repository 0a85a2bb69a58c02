"""What it takes to run a failed call again in NumPy, with each effect made once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from axloom.ir.axes import can_raise
from axloom.ir.graph import Compute, Graph


def may_fail_after_drawing(graph: Graph) -> bool:
    """Saving a legacy generator is slow. A lone draw checks its arguments before it draws."""
    return sum(not isinstance(node, Compute) or can_raise(node) for node in graph.nodes) > 1


def saved_generators(*methods: Any) -> list[tuple[Any, Any]]:
    """Each random generator that has one of these methods, with its state."""
    return [
        (each, each.get_state(False) if _is_legacy(each) else each.bit_generator.state)
        for each in {method.__self__ for method in methods}
    ]


def restore_generators(saved: Sequence[tuple[Any, Any]]) -> None:
    for generator, state in saved:
        if _is_legacy(generator):
            generator.set_state(state)
        else:
            generator.bit_generator.state = state


def _is_legacy(generator: Any) -> bool:
    return type(generator) is np.random.RandomState
