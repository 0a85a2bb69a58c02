"""A call that fails leaves in its arguments what eager would: the writes ahead of the error.

Compiled code that fails has written nothing, so eager runs the call again, up to the same error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError
from axloom.frontend.torch.rewrites.examples import graphs_in
from axloom.interruptions import reraise_interruption
from axloom.runtime.runner import is_failure

_KNOWN = ("aten", "prims", "higher_order", "axloom")


def can_be_repeated(aten: GraphModule) -> bool:
    """A custom operator may have effects of its own, and a GPU's writes are not undone."""
    for node in (node for each in graphs_in(aten) for node in each.graph.nodes):
        for op in (node.target, *node.args):
            if isinstance(op, OpOverload | HigherOrderOperator) and (
                op.namespace not in _KNOWN or "print" in str(op)
            ):
                return False
        if isinstance(example := node.meta.get("val"), torch.Tensor) and not example.is_cpu:
            return False
    return True


def repeating_failures(
    compiled: Callable[[Sequence[Any]], Any], eager: Callable[..., Any]
) -> Callable[[Sequence[Any]], Any]:
    def run(args: Sequence[Any]) -> Any:
        try:
            return compiled(args)
        except (IndexOutOfRangeError, IntegerDivisionError) as fault:
            try:
                return eager(*args)
            except (IndexError, RuntimeError) as error:
                reraise_interruption(error)
                raise fault from error  # It names the lines, and is of both of eager's classes.
        except Exception as error:
            if not is_failure(error):
                raise
        return eager(*args)

    return run
