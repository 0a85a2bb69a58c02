"""Running Dynamo's graph in eager, so that a call that fails leaves what eager would.

Compiled code that fails has written nothing, so eager runs the call again, up to the same error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule
from torch.fx._lazy_graph_module import _LazyGraphModule

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError
from axloom.frontend.torch.operators.seeds import SEED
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


def draws_numbers(aten: GraphModule) -> bool:
    targets = (node.target for each in graphs_in(aten) for node in each.graph.nodes)
    return any(
        target is SEED or torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        for target in targets
    )


def repeating_failures(
    compiled: Callable[[Sequence[Any]], Any], eager: Callable[..., Any], is_random: bool
) -> Callable[[Sequence[Any]], Any]:
    def run(args: Sequence[Any]) -> Any:
        drawn = torch.get_rng_state() if is_random else None
        try:
            return compiled(args)
        except Exception as failure:
            if not is_failure(failure):
                raise
            if drawn is not None:
                torch.set_rng_state(drawn)
            try:
                return eager(*args)
            except (IndexError, RuntimeError) as error:
                reraise_interruption(error)
                # A kernel's error names the user's lines, and is of both of eager's classes.
                if isinstance(failure, IndexOutOfRangeError | IntegerDivisionError):
                    raise failure from error
                raise error from None

    return run


def as_written(module: GraphModule) -> Callable[..., Any]:
    """Dynamo's graph in eager. It has a `with` block as two calls, so an error skips the second."""

    def run(*args: Any) -> Any:
        # A lazy module's `forward` would print every error that passes through it.
        _LazyGraphModule.force_recompile(module)
        restore_modes = _saved_modes()
        try:
            return module.forward(*args)
        except BaseException:
            restore_modes()
            raise

    return run


def _saved_modes() -> Callable[[], None]:
    has_gradients, depth = torch.is_grad_enabled(), torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    casts = [
        (d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")
    ]

    def restore() -> None:
        torch.set_grad_enabled(has_gradients)
        for device, is_enabled, dtype in casts:
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)
        for _ in range(torch.autocast_increment_nesting() - depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()

    return restore
