"""Python code runs only while it is traced. What it does besides computing is refused."""

from __future__ import annotations

import contextlib
import gc
import pickle
import random
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from axloom.errors import ShardingError
from axloom.frontend.torch.sharding.reads import unwatched

_SETS_DATA = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
_GRADIENT: Any = torch._C.TensorBase.grad
_READS_MEMORY = torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__


class Effects(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers_read: list[tuple[torch.Tensor, Any]] = []
        """Tensors from outside the call that the code took Python numbers from, with those."""
        self._scalars: dict[int, torch.Tensor] = {}
        self._traced: list[weakref.ref[torch.Tensor]] = []

    @contextlib.contextmanager
    def watching(self, arguments: Iterable[torch.Tensor]) -> Iterator[None]:
        self._traced += map(weakref.ref, arguments)
        before = _python_generators()
        with _Undispatched(self.numbers_read), self:
            yield
        if _python_generators() != before:
            raise ShardingError(
                "the call draws from `random` or `numpy.random`, so every sharded call would get "
                "the same numbers.\nDraw them with torch, or pass them as a tensor."
            )

    def require_nothing_kept(self) -> None:
        """Once the trace is over, only the user's code can still hold one of its tensors."""
        torch.clear_autocast_cache()
        for generation in range(3):  # Only the last walks the whole heap.
            if any(each() is not None for each in self._traced):
                gc.collect(generation)
        for kept in (each() for each in self._traced):
            if kept is not None:
                raise ShardingError(
                    f"the call stores a tensor of shape {tuple(kept.shape)} in an object that "
                    "outlives it, as a hook that records activations does. A sharded call cannot "
                    "repeat that.\nReturn the tensor, or copy it into a buffer."
                )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A higher-order operator runs functions of the user's.
        with unwatched() if isinstance(func, OpOverload) else contextlib.nullcontext():
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        if args and _is_real(args[0]) and torch.Tag.inplace in getattr(func, "tags", ()):
            raise ShardingError(
                f"{func} writes to a tensor that is no parameter, buffer or argument.\nRegister "
                "it as a buffer."
            )
        if any(_is_real(x) and x.is_meta for x in args):
            raise ShardingError(
                f"{func} reads a tensor on the meta device that is no parameter, buffer or "
                "argument.\nRegister it as a buffer, or make it on the CPU."
            )
        result = func(*args, **(kwargs or {}))
        self._scalars |= {id(x): x for x in args if _is_real(x) and x.numel() == 1}
        if func is torch.ops.aten._local_scalar_dense.default:
            # PyTorch folds arithmetic on such scalars, so the number may come from any of them.
            self.numbers_read += [(each, _numbers(each)) for each in self._scalars.values()]
            self._scalars.clear()
        results = result if isinstance(result, tuple | list) else [result]
        self._traced += [weakref.ref(t) for t in results if isinstance(t, FunctionalTensor)]
        return result


class _Undispatched(TorchFunctionMode):
    """Watches what reaches no dispatch mode."""

    def __init__(self, numbers_read: list[tuple[torch.Tensor, Any]]) -> None:
        self._numbers_read = numbers_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _SETS_DATA:
            raise ShardingError(
                "the call assigns to a tensor's `data`, which cannot be traced.\nWrite "
                "`x.data.copy_(value)`."
            )
        if func in (_GRADIENT.__get__, _GRADIENT.__set__):
            raise ShardingError(
                "the call uses a tensor's `grad`, which cannot be traced.\nPass the gradient as an "
                "argument."
            )
        if func in _READS_MEMORY and _is_real(args[0]):
            self._numbers_read.append((args[0], _numbers(args[0])))
        return func(*args, **(kwargs or {}))


def _is_real(value: object) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter)


def _numbers(tensor: torch.Tensor) -> Any:
    with _disable_current_modes():
        return tensor.tolist()


def _python_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
