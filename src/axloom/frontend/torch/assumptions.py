"""What compiled code assumes of a call and Dynamo does not guard. Other calls run in eager."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_PLAIN = (torch.Tensor, torch.nn.Parameter)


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
    """Whether an argument that is written may share memory with another.

    Addresses decide, since two storages can wrap one array. Those are quicker to measure.
    """
    with torch._C.DisableTorchFunctionSubclass():
        tensors = list(_in_memory(enumerate(args)))
        storages = [tensor.untyped_storage() for _, tensor in tensors]
        extents = sorted([(storage.data_ptr(), storage.nbytes()) for storage in storages])
        if all(start + size <= after for (start, size), (after, _) in pairwise(extents)):
            return False
        positions = set(written)
        spans = sorted((*_span(tensor), n in positions) for n, tensor in tensors if tensor.numel())
    any_end = written_end = 0
    for start, end, is_written in spans:
        if start < (any_end if is_written else written_end):
            return True
        any_end, written_end = max(any_end, end), max(written_end, end * is_written)
    return False


def _in_memory(args: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, torch.Tensor]]:
    """Each strided tensor with its position, and for a subclass that wraps others, those."""
    for position, arg in args:
        if type(arg) not in _PLAIN and is_traceable_wrapper_subclass(arg):
            names = arg.__tensor_flatten__()[0]
            yield from _in_memory((position, getattr(arg, name)) for name in names)
        elif isinstance(arg, torch.Tensor) and arg.layout is torch.strided:
            yield position, arg


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
