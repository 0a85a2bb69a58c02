"""What compiled code assumes of a call and Dynamo does not guard. Other calls run in eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad


def checked(
    compiled: Callable[[Sequence[Any]], Any], eager: Callable[..., Any], written: Sequence[int]
) -> Callable[..., Any]:
    """`written` has the positions of the arguments that the graph may update in place."""

    def run(*args: Any) -> Any:
        # Native code would drop the tangents of forward-mode differentiation.
        if forward_ad._current_level >= 0 or (written and _overlaps(args, written)):
            return eager(*args)
        return compiled(args)

    return run


def _overlaps(args: Sequence[Any], written: Sequence[int]) -> bool:
    """Whether an argument that is written may share memory with another."""
    starts = {
        position: arg.untyped_storage().data_ptr()
        for position, arg in enumerate(args)
        if type(arg) in (torch.Tensor, torch.nn.Parameter) and arg.layout is torch.strided
    }
    if len(set(starts.values())) == len(starts):
        return False
    spans = sorted((*_span(args[n]), n in written) for n in starts if args[n].numel())
    any_end = written_end = 0
    for start, end, is_written in spans:
        if start < (any_end if is_written else written_end):
            return True
        any_end, written_end = max(any_end, end), max(written_end, end * is_written)
    return False


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
