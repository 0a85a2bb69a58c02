"""PyTorch's sizes, dtypes and strides in the IR's terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from axloom.errors import AxloomError
from axloom.frontend.torch.aten.sizes import Sizes
from axloom.ir.dtype import DType
from axloom.ir.index import Index, Symbol, hint, size_value
from axloom.ops import Unsupported, require

# PyTorch has few operations and no promotion for the wide unsigned types, so they are left to it.
_NOT_COMPILED = (DType.OPAQUE, DType.UINT16, DType.UINT32, DType.UINT64)
TORCH_DTYPES: dict[DType, torch.dtype] = {
    dtype: getattr(torch, dtype.label) for dtype in DType if dtype not in _NOT_COMPILED
}
IR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


class Layout(NamedTuple):
    shape: tuple[Index, ...]
    dtype: DType
    strides: tuple[Index, ...]

    @property
    def may_overlap(self) -> bool:
        """Whether two elements may share an address. PyTorch has guarded the strides' order."""
        span = 1
        for stride, extent in sorted(zip(map(hint, self.strides), map(hint, self.shape))):
            if extent > 1:
                if stride < span:
                    return 0 not in self.shape
                span += stride * (extent - 1)
        return False


OPAQUE = Layout((), DType.OPAQUE, ())


def is_compiled_for(device: torch.device) -> bool:
    """PyTorch also calls AMD's GPUs "cuda"."""
    return device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)


@dataclass(frozen=True)
class Layouts:
    """Those of one graph's tensors."""

    sizes: Sizes
    device: torch.device
    """Kernels can use only the tensors that lie there."""

    def of(self, example: Any) -> Layout:
        """The layout of `example`, if native code can read it. Otherwise raises `Unsupported`."""
        if not isinstance(example, torch.Tensor):
            raise Unsupported("it makes a Python value from a tensor's contents")
        require(example.device == self.device, f"a tensor is on the {example.device} device")
        is_strided = example.layout is torch.strided and not example.is_nested
        require(is_strided, "a tensor is not strided")
        require(example.dtype in IR_DTYPES, f"a tensor is of {example.dtype}")
        require(not (example.is_neg() or example._is_zerotensor()), "a tensor's values are lazy")
        shape, strides = self.sizes.indices(example.shape), self.sizes.indices(example.stride())
        return Layout(shape, IR_DTYPES[example.dtype], strides)


def conform(value: torch.Tensor, layout: Layout, sizes: Mapping[Symbol, int]) -> torch.Tensor:
    """`value` laid out as promised, for PyTorch's kernels can disagree with its predictions."""
    dtype = TORCH_DTYPES[layout.dtype]
    shape, strides = values_of(layout.shape, sizes), values_of(layout.strides, sizes)
    if value.shape != shape:
        raise AxloomError(f"PyTorch predicted the shape {shape} but made {tuple(value.shape)}")
    same_order = all(n < 2 or a == b for n, a, b in zip(shape, strides, value.stride()))
    if same_order and value.dtype is dtype and not (value.is_neg() or value._is_zerotensor()):
        return value
    result = torch.empty_strided(shape, strides, dtype=dtype, device=value.device)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    result[distinct].copy_(value[distinct])
    return result


def conformer(layout: Layout) -> Callable[[Any, Mapping[Symbol, int]], Any]:
    """`conform`, but quick for a value that is as promised."""
    if layout is OPAQUE:
        return lambda value, sizes: value
    dtype, geometry = (
        TORCH_DTYPES[layout.dtype],
        remembered_values((*layout.shape, *layout.strides)),
    )

    def conformed(value: torch.Tensor, sizes: Mapping[Symbol, int]) -> torch.Tensor:
        is_laid_out = (*value.shape, *value.stride()) == geometry(sizes) and value.dtype is dtype
        is_plain = is_laid_out and not (value.is_neg() or value._is_zerotensor())
        return value if is_plain else conform(value, layout, sizes)

    return conformed


def remembered_values(
    indices: Sequence[Index],
) -> Callable[[Mapping[Symbol, int]], tuple[int, ...]]:
    """`values_of`, computed anew only when it is given another mapping than last time."""
    last: tuple[object, tuple[int, ...]] = None, ()

    def values(sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
        nonlocal last
        given, known = last
        if given is not sizes:
            last = _, known = sizes, values_of(indices, sizes)
        return known

    return values


def values_of(indices: Sequence[Index], sizes: Mapping[Symbol, int]) -> tuple[int, ...]:
    return tuple([size_value(index, sizes) for index in indices])
