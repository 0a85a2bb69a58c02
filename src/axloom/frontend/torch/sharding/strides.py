"""Trace with strides like the real ones: they decide whether `reshape` copies, and `view` works."""

from __future__ import annotations

import torch

from axloom.frontend.torch.aten.layouts import IR_DTYPES


def essential_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """The order of the axes and where there are gaps, but not how wide. None if row-major.

    So slices of batches of different lengths share a trace.
    """
    if tensor.is_contiguous():
        return None
    strides, step, dense = [0] * tensor.ndim, 1, 1
    for axis in sorted(range(tensor.ndim), key=tensor.stride):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if size == 1:
            strides[axis] = step
        elif stride:
            strides[axis] = step = step if stride == dense else step * 2
            step, dense = step * size, stride * size
    return tuple(strides)


def laid_out_like(traced: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    strides = essential_strides(real)
    if strides is None or real.dtype not in IR_DTYPES:
        return traced
    distinct = traced[tuple(slice(None if stride else 1) for stride in strides)]
    stored = traced.new_empty_strided(distinct.shape, strides).copy_(distinct)
    return stored if stored.shape == traced.shape else stored.expand(traced.shape)
