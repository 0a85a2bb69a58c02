"""The views that a custom operator writes to.

PyTorch's stand-in for such an operator cuts them from their bases, at positions that count from the
start of the storage as it was traced. Nothing guards where an argument lies in its storage, and a
computed tensor starts its own, so here they count from the base.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch.fx import Node


def relative_call(node: Node) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function that runs `node`, and its keyword arguments."""
    function = cast(Callable[..., Any], node.target)
    kwargs: dict[str, Any] = dict(node.kwargs)
    if function is not auto_functionalized_v2:
        return function, kwargs
    strided: dict[str, int] = {}
    for view in (key.removesuffix("_base_index") for key in kwargs if key.endswith("_base_index")):
        if (number := kwargs[f"{view}_base_index"]) is None:
            continue
        base = _example(kwargs["_all_bases"][number])
        if (key := f"{view}_storage_offset") in kwargs:
            kwargs[key], strided[key] = _example(kwargs[key]) - base.storage_offset(), number
        elif (axis := kwargs.get(f"{view}_slice_dim")) is not None:
            for key in (f"{view}_slice_start", f"{view}_slice_end"):
                kwargs[key] = _example(kwargs[key]) - base.storage_offset() // base.stride(axis)

    def call(*args: Any, **given: Any) -> Any:
        for key, number in strided.items():
            given[key] += given["_all_bases"][number].storage_offset()
        return function(*args, **given)

    return call, kwargs


def _example(argument: Any) -> Any:
    return argument.meta["val"] if isinstance(argument, Node) else argument
