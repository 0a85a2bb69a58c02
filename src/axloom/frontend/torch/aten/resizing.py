"""The operators behind `interpolate`, which `composites.py` keeps whole while PyTorch traces them.

Left alone, PyTorch traces them as gathers, whose gradients are scatters. Those gathers also pick
other pixels than eager does, and their sizes go through floats, which an exported file cannot hold.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import statically_known_true

from axloom.frontend.torch.aten.layouts import whole_ratio

_RANKS = "the image and the size of its result differ in rank"


@dataclass(frozen=True)
class Resizing:
    name: str
    rank: int
    radius: int = 0
    """1 for a linear filter and 2 for a cubic one. With 0, it takes the nearest pixel."""

    @property
    def keeps_layout(self) -> bool:
        """Whether eager's gradient is channels last if that of the result is."""
        return self.radius == 1 or (self.radius == 0 and self.rank == 2)

    @property
    def is_exact(self) -> bool:
        return "exact" in self.name

    @property
    def is_antialiased(self) -> bool:
        return self.name.endswith("_aa")

    @property
    def forward(self) -> Any:
        return getattr(torch.ops.aten, self.name).default

    @property
    def by_factors(self) -> Any:
        """The overload that `interpolate` calls, with either a size or scale factors."""
        return getattr(torch.ops.aten, self.name).vec

    @property
    def backward(self) -> Any:
        return getattr(torch.ops.aten, f"{self.name}_backward").default


RESIZINGS = (
    *(Resizing(f"upsample_nearest{rank}d", rank) for rank in (1, 2, 3)),
    *(Resizing(f"_upsample_nearest_exact{rank}d", rank) for rank in (1, 2, 3)),
    Resizing("upsample_linear1d", 1, radius=1),
    Resizing("upsample_bilinear2d", 2, radius=1),
    Resizing("upsample_trilinear3d", 3, radius=1),
    Resizing("upsample_bicubic2d", 2, radius=2),
    Resizing("_upsample_bilinear2d_aa", 2, radius=1),
    Resizing("_upsample_bicubic2d_aa", 2, radius=2),
)


def _scaled(length: Any, factor: float) -> Any:
    """`int(length * factor)`, without floats if that gives the same at every length."""
    if isinstance(factor, int | float) and (ratio := whole_ratio(factor)):
        return length * ratio.numerator // ratio.denominator
    return torch.sym_int(length * factor)


def _by_factors(kind: Resizing, x: Tensor, size: Any, *options: Any) -> Any:
    *corners, factors = options
    problem = "Must specify exactly one of output_size and scale_factors"
    torch._check((size is None) != (factors is None), lambda: problem)
    torch._check(len(size or factors) == kind.rank == x.dim() - 2, lambda: _RANKS)
    size = size or [_scaled(length, factor) for length, factor in zip(x.shape[2:], factors)]
    options = size, *corners, *(factors or [None] * kind.rank)
    if statically_known_true(x.shape[0] == 0):  # PyTorch's rule for nearest resizing fails there.
        return kind.forward(x.sum(0, keepdim=True, dtype=x.dtype), *options)[:0].clone()
    return kind.forward(x, *options)


def _gradient_like(
    kind: Resizing, grad: Tensor, size: Any, image: Sequence[Any], *_: Any
) -> Tensor:
    torch._check(grad.dim() == len(image) == len(size) + 2 == kind.rank + 2, lambda: _RANKS)
    for own, wanted in zip(grad.shape, (*image[:2], *size)):
        torch._check(own == wanted, lambda: "Expected grad_output to have the same shape as output")
    layout = suggest_memory_format(grad) if kind.keeps_layout else torch.contiguous_format
    return torch.empty(image, dtype=grad.dtype, device=grad.device, memory_format=layout)


# PyTorch's own rules for these shapes take no symbolic sizes. Compiled autograd has Dynamo trace a
# backward pass later, so the new rules stay.
for each in RESIZINGS:
    if DispatchKey.Meta not in each.backward.py_kernels:
        each.backward.py_impl(DispatchKey.Meta)(functools.partial(_gradient_like, each))

BY_FACTORS: dict[OpOverload, Callable[..., Any]] = {
    kind.by_factors: functools.partial(_by_factors, kind) for kind in RESIZINGS
}
