"""Trace past a model's graph breaks, to see where its weights should go.

Each traced operator also runs on the example's values. Where the tracer cannot go on, it takes the
real answer:

    rows = (h.sum(1) > 0).nonzero()   =>   rows = zeros(3, 1), and the operand becomes an output

The graph is right only for that example, so it is never run. It lets the globs propagate across the
break. Any placement gives right results, so a branch that the example skips can only cost time.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding.calls import ModelCall, restorer
from axloom.frontend.torch.sharding.planning import Planner, PlanningJob
from axloom.frontend.torch.sharding.reads import unwatched


def rehearsed(
    model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any], planner: Planner
) -> PlanningJob:
    forward = model.forward
    real = ModelCall(model, forward, args, kwargs)

    def past_breaks(*args: Any, **kwargs: Any) -> Any:
        restore, tolist = restorer(model), FunctionalTensor.tolist
        # The tracer's own version works on a tensor's insides, where no mode sees it.
        FunctionalTensor.tolist = torch.Tensor.tolist  # type: ignore[method-assign]
        try:
            with _Example(real, ModelCall(model, forward, args, kwargs)) as example:
                return forward(*args, **kwargs), example.read
        finally:
            FunctionalTensor.tolist = tolist  # type: ignore[method-assign]
            restore()

    def call_of(function: Callable[..., Any]) -> ModelCall:
        return ModelCall(model, functools.wraps(forward)(function), args, kwargs)

    for job_for in (planner.placing, planner.first):  # Only the forward pass is followed.
        with contextlib.suppress(ShardingError):
            return job_for(call_of(past_breaks))
    # Eager code may do what no trace can. Then nothing propagates.
    return planner.first(call_of(lambda *args, **kwargs: None))


class _Example(TorchFunctionMode):
    def __init__(self, real: ModelCall, traced: ModelCall) -> None:
        self.read: list[torch.Tensor] = []
        """The operands at the breaks. Without these, the code before a break would be dead."""
        self._given = dict(zip(map(id, traced.tensors), real.tensors))
        self._computed = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            result = func(*args, **kwargs)
        except Exception:
            self.read += _tensors_in((args, kwargs))
            real = self._for_real(func, args, kwargs)
            result = tree_map_only(torch.Tensor, _zeros_like, real)
        else:
            if not _tensors_in(result) and func is not torch.Tensor.__setitem__:
                return result
            real = self._for_real(func, args, kwargs)
        self._computed.update(zip(_tensors_in(result), _tensors_in(real)))
        return result

    def _for_real(self, func: Any, args: Any, kwargs: Any) -> Any:
        with unwatched(), _disable_current_modes(), torch._C.DisableTorchFunction():
            args, kwargs = tree_map_only(torch.Tensor, self._value, (args, kwargs))
            return func(*args, **kwargs)

    def _value(self, traced: torch.Tensor) -> Any:
        """The caller's tensors are copied, so that nothing writes to them."""
        if traced in self._computed:
            return self._computed[traced]
        given = self._given.get(id(traced), traced)
        if isinstance(given, FunctionalTensor) or torch._is_functional_tensor(given):
            raise ShardingError("a traced tensor was made out of sight, so it has no value")
        if given.is_meta or isinstance(given, DTensor):
            return _zeros_like(given)
        return given.detach().to("cpu", copy=True)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
