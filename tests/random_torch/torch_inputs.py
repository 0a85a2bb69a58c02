"""Seeded input tensors. A printed program holds a copy of this file."""

import math
from dataclasses import dataclass

import torch

SPECIAL_VALUES = (math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, 6e-8, -6e4, 1e10, 1.0, 0.5)


@dataclass(frozen=True)
class Input:
    shape: tuple
    dtype: torch.dtype = torch.float32
    values: str = "plain"
    """Or `whole` (many ties), `shifted` (a large mean), `wide`, `special`, or a kind of index."""
    seed: int = 0
    below: int = 0
    """The extent that `index`, `signed index` and `distinct` values point into."""
    order: tuple = ()
    """The axes from outermost in memory to innermost, unless that is their own order."""
    step: int = 1
    gap: int = 0
    """Unused elements after each innermost run."""
    offset: int = 0
    expanded: tuple = ()
    requires_grad: bool = False

    def make(self, device=None):
        strides, length = [0] * len(self.shape), self.step
        stored = [axis for axis in self.order or range(len(strides)) if axis not in self.expanded]
        for axis in reversed(stored):
            strides[axis] = length
            length = length * max(self.shape[axis], 1) + self.gap * (axis == stored[-1])
        memory = self._elements(self.offset + length).to(device, self.dtype)
        tensor = memory.new_empty(0)
        tensor.set_(memory.untyped_storage(), self.offset, self.shape, strides)
        return tensor.requires_grad_(self.requires_grad)

    def _elements(self, count):
        generator = torch.Generator().manual_seed(self.seed)

        def between(low, high):
            return torch.randint(low, high, (count,), generator=generator)

        if self.values == "distinct":
            return torch.randperm(self.below, generator=generator).repeat(count)[:count]
        if self.below:
            return between(-self.below * (self.values == "signed index"), self.below)
        if self.dtype is torch.bool:
            return between(0, 2 if self.values == "plain" else 12) > 0
        if not self.dtype.is_floating_point:
            limits = torch.iinfo(self.dtype)
            if self.values == "wide":
                return between(limits.min, limits.max)
            elements = between(max(-9, limits.min), 10)
            special = torch.tensor([limits.min, limits.max])
        else:
            elements = torch.randn(count, generator=generator, dtype=torch.float64)
            special = torch.tensor(SPECIAL_VALUES, dtype=torch.float64)
            if self.values == "whole":
                return (elements * 4).round() / 2
            if self.values == "shifted":
                return elements + 100
            if self.values == "wide":
                return elements * 2.0 ** between(-12, 12)
        if self.values != "special":
            return elements
        # Few enough that most rows of a reduction stay finite.
        is_special = between(0, 2 + math.isqrt(count) // 2) == 0
        return torch.where(is_special, special[between(0, len(special))], elements)
