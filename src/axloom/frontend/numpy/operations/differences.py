"""Differences and sums of neighbours along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from axloom.frontend.numpy.arrays.number import is_host_scalar
from axloom.frontend.numpy.operations.joining import along
from axloom.frontend.numpy.operations.operands import as_array, axes_of, axis_of, converted
from axloom.frontend.numpy.operations.registry import lowers
from axloom.frontend.numpy.trace import Trace, require
from axloom.frontend.rearranging import replaced
from axloom.frontend.numpy.recording.failures import require
from axloom.frontend.numpy.recording.trace import Trace
from axloom.ops.rearranging import replaced


@lowers(np.diff)
def diff(
    trace: Trace, a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None
) -> Any:
    if n == 0:
        return a
    x: Any = as_array(trace, a)
    if n < 0:
        raise ValueError("order must be non-negative")
    axis = axis_of(axis, x.ndim)
    if prepend is not None or append is not None:
        parts: list[Any] = [as_array(trace, p) for p in (prepend, x, append) if p is not None]
        thin = replaced(x.shape, axis, 1)
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, thin) for p in parts], axis)
    subtract = np.not_equal if x.dtype == bool else np.subtract
    for _ in range(n):
        x = subtract(along(x, axis, 1, None), along(x, axis, None, -1))
    return x


@lowers(np.gradient)
def gradient(trace: Trace, f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    x = as_array(trace, f)
    x = x if x.dtype.kind == "f" else converted(x, float)
    axes = axes_of(axis, x.ndim)
    require(edge_order == 1 and all(map(is_host_scalar, spacings)), "its spacing is not uniform")
    steps = spacings if len(spacings) > 1 else (spacings or (1.0,)) * len(axes)
    slopes = []
    for dim, step in zip(axes, steps, strict=True):
        if x.shape[dim] < 2:
            raise ValueError("the axis is too short")
        first = (along(x, dim, 1, 2) - along(x, dim, 0, 1)) / step
        middle = (along(x, dim, 2, None) - along(x, dim, None, -2)) / (2.0 * step)
        last = (along(x, dim, -1, None) - along(x, dim, -2, -1)) / step
        slopes.append(np.concatenate([first, middle, last], dim, dtype=x.dtype))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


@lowers(np.trapezoid)
def trapezoid(trace: Trace, y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    heights = as_array(trace, y)
    dim = axis_of(axis, heights.ndim)
    if x is not None:
        points = as_array(trace, x)
        dx = diff(trace, points, axis=0 if points.ndim == 1 else axis)
        dx = dx[(..., *[None] * (heights.ndim - 1 - dim))] if points.ndim == 1 else dx
    return (dx * (along(heights, dim, 1, None) + along(heights, dim, None, -1)) / 2.0).sum(axis)


def _sliding_dot(trace: Trace, signal: Any, taps: Any, mode: str) -> Any:
    require(
        signal.ndim == taps.ndim == 1 and 0 < taps.shape[0] <= signal.shape[0],
        "its kernel is the longer",
    )
    require(mode in ("valid", "same", "full"), f"its mode is {mode}")
    length = taps.shape[0]
    if mode != "valid":
        margins = (length - 1,) * 2 if mode == "full" else (length // 2, (length - 1) // 2)
        # Padding would multiply its zeros by taps that NumPy skips, which may be infinite.
        real = np.lib.stride_tricks.sliding_window_view(
            np.pad(np.ones_like(signal, bool), margins), length
        )
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(signal, margins), length)
        terms = windows * taps
        return np.where(real, terms, terms.dtype.type(0)).sum(1, terms.dtype)
    return np.lib.stride_tricks.sliding_window_view(signal, length) @ taps


@lowers(np.correlate)
def correlate(trace: Trace, a: Any, v: Any, mode: str = "valid") -> Any:
    return _sliding_dot(trace, as_array(trace, a), as_array(trace, v), mode)


@lowers(np.convolve)
def convolve(trace: Trace, a: Any, v: Any, mode: str = "full") -> Any:
    return _sliding_dot(trace, as_array(trace, a), as_array(trace, v)[::-1], mode)
