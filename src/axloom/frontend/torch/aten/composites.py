"""Replaces the kernels that PyTorch would trace some composite operators into."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.fx.experimental.symbolic_shapes import statically_known_true

from axloom.frontend.torch.aten.resizing import BY_FACTORS, RESIZINGS

_AUTOGRAD, _COMPOSITE = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd
_CUMPROD_GRADIENT = torch.ops.aten.cumprod_backward.default
_lock = threading.Lock()
_tracers: set[object] = set()
_originals: dict[OpOverload, dict[Any, Any]] = {}


@contextlib.contextmanager
def replacing_composites() -> Iterator[None]:
    """Replaces the kernels of PyTorch's Python dispatcher, which only tracing uses.

    They serve all threads, so the first tracer replaces them and the last restores them.
    """
    tracer = object()
    try:
        with _lock:
            _tracers.add(tracer)
            if len(_tracers) == 1:
                _replace_kernels()
        yield
    finally:
        with _lock:
            _tracers.discard(tracer)
            while _originals and not _tracers:
                _set_kernels(*_originals.popitem())


def _replace_kernels() -> None:
    """An operator that was composite stays so, since `torch.export` remembers which ones are."""
    for op, kernel in {**BY_FACTORS, _CUMPROD_GRADIENT: _cumprod_gradient}.items():
        _originals[op] = op.py_kernels
        _set_kernels(op, op.py_kernels | dict.fromkeys((_AUTOGRAD, _COMPOSITE), kernel))
    for whole in (kind.forward for kind in RESIZINGS):
        _originals[whole] = whole.py_kernels
        kept = {key: kernel for key, kernel in whole.py_kernels.items() if key != _AUTOGRAD}
        _set_kernels(whole, kept | ({_COMPOSITE: _stays_whole} if _COMPOSITE in kept else {}))


def _stays_whole(*args: Any, **options: Any) -> Any:
    return NotImplemented


def _set_kernels(op: OpOverload, kernels: dict[Any, Any]) -> None:
    op.py_kernels = kernels
    op._dispatch_cache.clear()


def _cumprod_gradient(grad: Tensor, x: Tensor, dim: int, products: Tensor) -> Any:
    """Before a row's first zero, the gradient is a quotient. At that zero it is a sum of products
    that ends at the second zero, and after it there is none.

    This is eager's arithmetic. But PyTorch traces a count of the zeros for every element, and
    several masks, where two positions for each row will do.
    """
    is_plain = x.is_floating_point() and x.dtype == products.dtype and x.dim() > 0
    is_long = is_plain and statically_known_true(x.shape[dim] > 1)
    if torch.is_grad_enabled() or not is_long:  # Only PyTorch's form has a right second gradient.
        return _CUMPROD_GRADIENT._op_dk(_COMPOSITE, grad, x, dim, products)
    length, trailing = x.shape[dim], x.dim() - 1 - dim % x.dim()
    at = torch.arange(length, device=x.device).view(length, *[1] * trailing)
    first = torch.where(x == 0, at, length).amin(dim, keepdim=True)
    second = torch.where((x == 0) & (at > first), at, length).amin(dim, keepdim=True)
    before = torch.where(at < first, grad * products, 0).flip(dim).cumsum(dim).flip(dim) / x
    later = torch.where((at > first) & (at < second), x, 1).cumprod(dim)
    total = (later * torch.where((at >= first) & (at < second), grad, 0)).sum(dim, keepdim=True)
    earlier = torch.where(first == 0, 1, products.gather(dim, (first - 1).clamp_min(0)))
    return torch.where(at < first, before, torch.where(at == first, total * earlier, 0))
